"""Files as people have them."""

import json
import os
import random
import subprocess
import sys
import threading
from concurrent.futures import CancelledError

import pytest
import yaml

from support.commands import CHECKOUT
from support.tracking import tracked
from vipline.config import stream
from vipline.errors import SourceError
from vipline.sources.files.manifests import read_manifests

EXAMPLE = (CHECKOUT / "examples/shop.yaml").read_text()
AS_JSON = json.dumps(
    {"apiVersion": "v1", "items": list(yaml.safe_load_all(EXAMPLE)), "kind": "List"}, indent="\t", default=str
)
WEB = "apiVersion: v1\nkind: Service\nmetadata:\n  name: web\n"
SLICE = "apiVersion: discovery.k8s.io/v1\nkind: EndpointSlice\nmetadata: {name: web}\n"


def read(tmp_path, content, name="in.yaml"):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return {identity: found.object for identity, found in read_manifests(str(tmp_path / name)).items()}


@pytest.mark.parametrize(
    ("text", "name"),
    [(EXAMPLE, "in.yaml"), (AS_JSON, "in.json"), (AS_JSON, "json-as.yaml")],
    ids=["yaml", "json", "json-as-yaml"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_however_it_was_saved_it_reads_the_same(tmp_path, text, name, encoding, newline):
    assert read(tmp_path, text.replace("\n", newline).encode(encoding), name) == read(tmp_path, EXAMPLE) != {}


def test_what_tools_print_around_the_objects_is_passed_over(tmp_path):
    others = (
        "---\n# Source: chart/templates/empty.yaml\n---\n"
        "apiVersion: serving.knative.dev/v1\nkind: Service\nmetadata: {name: web}\n---\n"
        "apiVersion: v1\nkind: ConfigMap\ndata: {a: !custom 1, '=': =}\n---\n"
        "apiVersion: v1\nkind: Pod\nmetadata: {generateName: hook-}\n---\n"
        "apiVersion: v1\nkind: List\nitems: null\n---\n"
        "resources: [a.yaml]\n---\n"
    )
    assert read(tmp_path, others + WEB + "  creationTimestamp: null\n") == read(tmp_path, WEB)


def test_a_list_as_the_api_serves_it(tmp_path):
    assert read(tmp_path, "apiVersion: v1\nkind: ServiceList\nitems:\n- metadata: {name: web}\n") == read(tmp_path, WEB)


def test_anchors_and_merges(tmp_path):
    clean = WEB + "spec:\n  ports: [{name: a, port: 80}, {name: b, port: 80}]\n"
    assert read(tmp_path, WEB + "spec:\n  ports: [&p {name: a, port: 80}, {<<: *p, name: b}]\n") == read(
        tmp_path, clean
    )


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (SLICE + "endpoints: [{addresses: [10.0.0.1]}]\n", "addressType: IPv4"),
        (SLICE + "endpoints: [{addresses: ['fd00::1']}]\n", "addressType: IPv6"),
    ],
)
def test_a_missing_address_type_follows_from_the_addresses(tmp_path, written, meant):
    assert read(tmp_path, written) == read(tmp_path, written + meant)


@pytest.mark.parametrize(
    ("template", "value"),
    [
        (SLICE + "addressType: %s", "IPv4"),
        (SLICE + "addressType: %s", "IPv6"),
        (SLICE + "ports: [{protocol: %s}]", "UDP"),
        (WEB + "spec: {type: %s}", "NodePort"),
        (WEB + "spec: {externalTrafficPolicy: %s}", "Local"),
        (WEB + "spec: {sessionAffinity: %s}", "ClientIP"),
        (WEB + "spec: {ipFamilies: [%s]}", "IPv6"),
    ],
)
def test_an_enumerated_value_may_be_in_any_letter_case(tmp_path, template, value):
    assert read(tmp_path, template % value.lower()) == read(tmp_path, template % value.upper())
    assert read(tmp_path, template % value.lower()) == read(tmp_path, template % value)


def test_what_only_resembles_a_mistake_is_read(tmp_path):
    text = (
        WEB + "  labels: {app.kubernetes.io/service-name: x, selctor: y}\n"
        "spec: {selector: {prot: a}, ports: [{port: 80, appProtocol: http}], ipFamilyPolicy: SingleStack,"
        " trafficDistribution: SomethingNew, aFieldOfTomorrow: 1}\n"
    )
    assert len(read(tmp_path, text)) == 1


def chain(levels, length):
    """Each anchor nests the one before it `levels` deeper."""
    lines = [f"- &a{n} {'[' * levels}{f'*a{n - 1}' if n else ''}{']' * levels}\n" for n in range(length)]
    return "".join(lines)


def wide(item, count):
    return f"[&it{count} {item}{f', *it{count}' * count}]"


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (WEB + "---\n" + WEB, "in.yaml", r"in.yaml:6: Service default/web is already defined at .*in.yaml:1"),
        (WEB + WEB, "in.yaml", r"in.yaml:5: the key 'apiVersion' comes twice"),
        (
            WEB + "spec:\n  ports:\n  - port: eighty\n",
            "in.yaml",
            r"in.yaml:1: Service web: .*got `str` - at `spec.ports\[0\].port`",
        ),
        (WEB + "spec:\n\tports: []\n", "in.yaml", r"in.yaml:6: .*tab"),
        (WEB.replace("web", "{{ .Name }}"), "in.yaml", "in.yaml:4: .*template"),
        ("apiVersion: v1\nitems: []\n", "in.yaml", "has no kind"),
        ("just words", "in.yaml", "expected a Kubernetes object"),
        (b"name: caf\xe9 noir\n", "in.yaml", "save it as UTF-8"),
        (AS_JSON[:-9], "in.json", r"in.json:\d+: not valid JSON"),
        ("&a [*a]", "in.yaml", "no complete anchor"),
        ("a: 0x_", "in.yaml", "in.yaml"),
        ("[" * 101 + "]" * 101, "in.yaml", "nested deeper than the limit of 100"),
        ("[" * 100_000, "in.yaml", "nest"),
        ("[" * 100_000, "in.json", "nested too deeply"),
        (BOMB, "in.yaml", "aliases expand past the limit"),
        (chain(90, 12), "in.yaml", "in.yaml:2: nested deeper than the limit of 100"),
        ("[" * 800 + "]" * 800, "in.json", "nested"),
        ('{"kind": "List", "items": ' * 400 + "[]" + "}" * 400, "in.json", "nested"),
        (wide(wide(wide("{}", 300), 301), 302), "in.yaml", "aliases expand past the limit"),
        (wide("x" * 100_000, 1000), "in.yaml", "aliases expand past the limit"),
        (
            SLICE + f"ports: {wide('{port: 1}', 600)}\nendpoints: {wide('{addresses: [10.0.0.1]}', 601)}",
            "in.yaml",
            "EndpointSlice web: its ports times its addresses are more than the limit",
        ),
        ('{"apiVersion": "v1", "kind": "Service", "metadata": {"name": "\\ud800"}}', "in.json", "surrogate"),
        ('{"apiVersion": "v1", "kind": "Service", "metadata": {"\\ud800": 1, "name": "a"}}', "in.json", "surrogate"),
        (WEB.replace("web", '"\\ud800"'), "in.yaml", "in.yaml:4: .*Unicode"),
        (WEB.encode("utf-32"), "in.yaml", "save it as UTF-8"),
        ('{"kind": "List", "kind": "Pod"}', "in.json", "the key 'kind' comes twice"),
        ('{"a": ' + "9" * 5000 + "}", "in.json", "in.json: .*digits"),
        (f"```yaml\n{WEB}```\n", "in.yaml", r"in.yaml:1: [a-z ]* \(there is a Markdown code fence[a-z: ]*\)$"),
        (f"Apply this:\n\n~~~\n{WEB}~~~\n", "in.yaml", "Markdown code fence"),
        (f"```json\n{AS_JSON}\n```\n", "in.json", "Markdown code fence"),
        (
            WEB + "spec: {selctor: {}}",
            "in.yaml",
            "in.yaml:1: Service web: .*'selctor': did you mean 'selector'.*`spec`",
        ),
        (WEB + "spec: {ports: [{}, {targetport: 1}]}", "in.yaml", r"mean 'targetPort'\? - at `spec.ports\[1\]`"),
        (WEB + "spec: {ports: [{prot: 1}]}", "in.yaml", "did you mean 'port'"),
        (WEB + "spec: {cluster_ip: 10.96.0.1}", "in.yaml", "did you mean 'clusterIP'"),
        (WEB + "spec: {loadBalancerSourceRange: []}", "in.yaml", "did you mean 'loadBalancerSourceRanges'"),
        (WEB + "spec: {internalTrafficPolicy: Locl}", "in.yaml", "did you mean 'Local'"),
        (WEB + "spec:\nports: []", "in.yaml", "'ports': should it be indented under 'spec'"),
        (WEB + "  labels: {kubernetes.io/servicename: a}", "in.yaml", "did you mean 'kubernetes.io/service-name'"),
        (WEB.replace(": ", ":\xa0").replace(":\n", ":\xa0\n"), "in.yaml", "no-break space"),
        (WEB.replace("kind: ", "kind:\xa0"), "in.yaml", "no-break space"),
        (WEB + "spec:\n\xa0\xa0ports: []", "in.yaml", "no-break space"),
        (WEB.replace("Service", "service"), "in.yaml", "did you mean 'Service'"),
        (SLICE.replace("discovery.k8s.io/", ""), "in.yaml", "apiVersion discovery.k8s.io/v1, not v1"),
        ("apiVersion: v1\nkind: List\nItems: []", "in.yaml", "did you mean 'items'"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_a_mistake_is_named(tmp_path, content, name, message):
    with pytest.raises(SourceError, match=message):
        read(tmp_path, content, name)


def test_a_file_past_the_limit_is_refused_unread(tmp_path):
    (tmp_path / "huge.json").touch()
    os.truncate(tmp_path / "huge.json", stream.MAX_BYTES + 1)
    with pytest.raises(SourceError, match="larger than the limit of 1024 MiB"):
        read_manifests(str(tmp_path / "huge.json"))


ODD_VALUES = None, True, -1, 10**30, 1.5, "", "x" * 300, "\0", "\ud800", "::", "\u0663", [], [None], [[]], {}, {"": {}}


def places_in(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(item)


def test_any_value_in_any_place_is_either_named_or_served(tmp_path):
    rng, outcomes = random.Random(1), set()
    for _ in range(400):
        document = json.loads(AS_JSON)
        parent, key = rng.choice(list(places_in(document)))
        parent[key] = rng.choice(ODD_VALUES)
        try:
            objects = read(tmp_path, json.dumps(document), "in.json")
        except SourceError as error:
            outcomes.add("by luck" if "cannot be read" in str(error) else "named")
        else:
            tracker = tracked()
            for obj in objects.values():
                tracker.put(obj)
            tracker.collect()
            outcomes.add("served")
    assert outcomes == {"named", "served"}


def test_an_unforeseen_exception_becomes_an_error_about_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("msgspec.convert", lambda *_: 1 / 0)
    with pytest.raises(SourceError, match=r"in\.yaml:1: cannot be read: ZeroDivisionError"):
        read(tmp_path, WEB)


@pytest.mark.parametrize("name", ["in.json", "in.yaml"])
def test_a_stop_is_noticed_in_the_middle_of_parsing(tmp_path, name):
    """The stop comes at the hundredth check. If the parser made none, it would reach the syntax error instead."""

    class Soon(threading.Event):
        checks = iter(range(100))

        def is_set(self):
            return next(self.checks, None) is None

    (tmp_path / name).write_text("[" + f'{{"a": "{"x" * 1000}"}},' * 3000 + "}")
    with pytest.raises(CancelledError):
        read_manifests(str(tmp_path / name), Soon())


def test_reading_json_does_not_import_yaml(tmp_path):
    (tmp_path / "in.json").write_text(AS_JSON)
    program = (
        "import sys, vipline.cli.app, vipline.cli.daemon, vipline.daemon.monitoring.monitor;"
        "from vipline.sources.files.manifests import read_manifests;"
        "print(bool(read_manifests(sys.argv[1])), 'yaml' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "in.json"]) == b"True False\n"
