"""Manifests among the files of other tools."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support.commands import VIPLINE
from support.repositories import NO_POD, PLAIN, TYPO, invoke, save, service, under, workload

BROKEN = ["! " + NO_POD.format("wbe")]
CONFIG_MAP = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: web}\ndata:\n  mode: a\n  mode: b\n"
OTHERS = {
    "workflow": "name: ci\non: {push: {}}\njobs: {test: {steps: [{run: kind create cluster}]}}\n",
    "values": "kind: Deployment\nservice: {port: 80}\n",
    "list": "- hosts: all\n  tasks: [{name: kind}]\n",
    "patch": "- {op: replace, path: /metadata/name, value: web}\n",
    "deleting patch": "$patch: delete\napiVersion: v1\nkind: Service\nmetadata: {name: web}\n",
    "text": "a kind word\n",
    "tags": "Resources: {Bucket: !Ref metadata}\n",
    "a key twice": CONFIG_MAP,
    "empty": "",
    "binary": b"\x89PNG\xff\x00kind",
}


@pytest.mark.parametrize("text", OTHERS.values(), ids=OTHERS)
def test_another_tools_file_is_passed_over(pull_request, text):
    assert pull_request(PLAIN, TYPO | {"other.yaml": text}) == (1, BROKEN, [])


def test_run_stays_strict(tmp_path, caplog):
    save(tmp_path, PLAIN | {"other.yaml": CONFIG_MAP})
    assert (invoke("render", "-f", ".").exit_code, "other.yaml:6" in caplog.text) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_service_is_read_beside_a_invalid_object(pull_request, encoding, newline):
    old, new = (f"{CONFIG_MAP}---\n{service(app=it)}".replace("\n", newline).encode(encoding) for it in ("web", "wbe"))
    assert pull_request(PLAIN | {"service.yaml": old}, PLAIN | {"service.yaml": new}) == (1, BROKEN, [])


ERRORS = {
    "a misspelt field": (service().replace("targetPort", "targetport"), "did you mean 'targetPort'"),
    "a misspelt kind": (service().replace("Service", "service"), "did you mean 'Service'"),
    "no kind": (service().replace("kind: Service\n", ""), "kind"),
    "no version": (workload().replace("apiVersion: apps/v1\n", ""), "has no apiVersion"),
    "a key twice": (service(more="ports: []"), "new.yaml:9"),
    "a tab": (service().replace("  name", "\tname"), "new.yaml:4"),
    "cut short": (workload()[:-5], "new.yaml:"),
    "a fence": (f"```yaml\n{service()}```\n", "Markdown"),
    "after a invalid object": (f"{CONFIG_MAP}---\n{service(more='ports: []')}", "new.yaml:16"),
    "a template": (service("{{ name }}"), "it looks like a template"),
    "a second definition": (service(), "Service default/web is already defined"),
}


@pytest.mark.parametrize(("text", "cause"), ERRORS.values(), ids=ERRORS)
def test_a_mistake_in_what_may_be_a_service_or_a_workload_is_an_error(pull_request, caplog, text, cause):
    assert pull_request(PLAIN, PLAIN | {"new.yaml": text}).status == 2
    assert cause in caplog.text


def test_a_template_that_did_not_change_is_a_remark(pull_request):
    template = {"template.yaml": service("{{ name }}")}
    status, said, (remark,) = pull_request(PLAIN | template, TYPO | template)
    assert (status, said, remark.startswith("Not changed, and not fully read: template.yaml")) == (1, BROKEN, True)


@pytest.mark.parametrize("name", PLAIN)
def test_a_repair_passes(pull_request, name):
    status, _, (remark,) = pull_request(PLAIN | {name: PLAIN[name] + "  {"}, PLAIN)
    assert (status, remark.startswith(f"Not compared with the old revision, where main/{name}")) == (0, True)


@pytest.mark.parametrize("pattern", ["drafts", "drafts/", "branch/drafts", "*.draft.yaml", "**/drafts/*"])
def test_what_is_excluded_is_not_read(pull_request, pattern):
    drafts = {"drafts/web.draft.yaml": service(more="ports: []")}
    assert pull_request(PLAIN, TYPO | drafts, "--exclude", pattern) == (1, BROKEN, [])


def test_directories_with_the_same_names_are_environments(pull_request):
    found = pull_request(under("prod", PLAIN) | under("test", PLAIN), under("prod", PLAIN) | under("test", TYPO))
    assert found.said == ["! [test/] " + NO_POD.format("wbe")]


def test_a_file_that_moves_changes_nothing(pull_request):
    assert pull_request(under("a", PLAIN), {"all.yml": "---\n".join(PLAIN.values())}) == (0, [], [])


def test_a_link_is_followed_only_inside_the_tree(pull_request, tmp_path, caplog):
    inside = PLAIN | {"service.yaml": Path(".shared/web"), ".shared/web": service(app="wbe")}
    assert pull_request(PLAIN, inside).said == BROKEN
    save(tmp_path, {"outside.yaml": service("private")})
    assert pull_request({}, {"link.yaml": Path("../outside.yaml")}).status == 2
    assert "branch/link.yaml leads out of the tree branch" in caplog.text


def test_status_follows_a_link_as_run_does(tmp_path):
    save(tmp_path, {"outside.yaml": service(more="clusterIP: 10.96.0.7"), "served/web.yaml": Path("../outside.yaml")})
    assert "10.96.0.7:80/tcp" in invoke("explain", "default/web", "-f", "served").stdout


def test_status_and_explain_have_placeholders(tmp_path):
    save(tmp_path, under("prod", PLAIN) | under("test", TYPO))
    status = json.loads(invoke("status", "-R", "-f", ".", "-o", "json").stdout)
    counts = {it["environment"]: len(it["frontends"][0]["endpoints"]) for it in status["services"]}
    assert (counts, status["kernel"]["agrees"]) == ({"prod/": 2, "test/": 0}, None)
    text = invoke("explain", "default/web", "-R", "-f", ".").stdout
    assert all(it in text for it in ("[prod/] 240.", "[test/] 240.", "is a placeholder for Pod default/web-1."))


def test_a_name_is_printed_in_an_ascii_locale(tmp_path):
    save(tmp_path, under("main", PLAIN) | under("branch", PLAIN | {"service.yaml": service(app="w\xebb")}))
    variables = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = subprocess.run(
        [*VIPLINE, "diff", "--from=main", "-f=branch"], env=variables, capture_output=True, check=False
    )
    assert (done.returncode, "app=w\xebb".encode() in done.stdout) == (1, True)
