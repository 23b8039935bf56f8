"""Kustomizations and charts, built by the real programs."""

import functools
import http.server
import subprocess
import threading
from pathlib import Path

import pytest

from support.repositories import LISTED, NO_POD, PLAIN, TYPO, chart, check, invoke, save, service, under, workload

pytestmark = pytest.mark.usefixtures("builders")

BASE = under("base", PLAIN | {"kustomization.yaml": LISTED})


def overlay(name, replicas):
    patch = f"apiVersion: apps/v1\nkind: Deployment\nmetadata: {{name: web}}\nspec: {{replicas: {replicas}}}\n"
    return under(name, {"kustomization.yaml": "resources: [../base]\npatches: [{path: size.yaml}]", "size.yaml": patch})


def stub(directory, name, script):
    save(directory, {name: f"#!/bin/sh\n{script}\n"})
    (directory / name).chmod(0o755)


def test_each_overlay_is_compared_with_its_earlier_self(pull_request):
    both = BASE | overlay("prod", 5) | overlay("test", 1)
    assert pull_request(both, both | overlay("prod", 0)) == (1, ["! [prod] " + NO_POD.format("web")], [])
    assert invoke("diff", "-R", "--from=main", "-f=branch").stdout.startswith("! [prod] default/web:80 now refuses")


def test_a_base_is_seen_only_through_its_overlays(pull_request):
    both = BASE | overlay("prod", 5) | overlay("test", 1)
    said = pull_request(both, both | under("base", TYPO)).said
    assert said == [f"! [{it}] {NO_POD.format('wbe')}" for it in ("prod", "test")]


def test_a_file_that_is_no_longer_listed_is_deleted(pull_request):
    status, said, remarks = pull_request(BASE, BASE | {"base/kustomization.yaml": "resources: [deployment.yaml]"})
    assert (status, "the Service is deleted" in said[0]) == (1, True)
    assert remarks == ["Not checked: base/service.yaml: no kustomization lists it"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (BASE | overlay("prod", 2), BASE | overlay("live", 2)),
        (under("base", PLAIN), BASE),
        (BASE, BASE | overlay("prod", 2)),
        (PLAIN, chart("web")),
    ],
    ids=["renamed", "plain files become a kustomization", "a root becomes a base", "plain files become a chart"],
)
def test_rearranging_breaks_nothing(pull_request, old, new):
    assert pull_request(old, new)[:2] == (0, [])


def test_a_typo_in_a_charts_value(pull_request):
    other = chart("web", "blog")
    assert pull_request(chart("web") | other, chart("wbe") | other) == (1, ["! [shop] " + NO_POD.format("wbe")], [])


def test_a_local_dependency_is_part_of_its_chart_and_nothing_is_written(pull_request, tmp_path):
    head = "apiVersion: v2\nname: all\nversion: 1.0.0\n"
    umbrella = {"all/Chart.yaml": head + "dependencies: [{name: shop, version: 1.0.0, repository: 'file://../shop'}]"}
    found = pull_request(chart("web") | umbrella, chart("wbe") | umbrella)
    assert (found.said, len(list(tmp_path.glob("*/all/*")))) == (
        [f"! [{it}] {NO_POD.format('wbe')}" for it in ("all", "shop")],
        2,
    )


@pytest.mark.parametrize("name", ["values-prod.yaml", "ci/test.yaml", "prod.yaml", "values/a,b.yaml"])
def test_each_values_file_is_an_environment(pull_request, name):
    old, new = (chart("web") | {f"shop/{name}": f"app: {app}"} for app in ("web", "wbe"))
    assert pull_request(old, new) == (1, [f"! [shop/{name}] " + NO_POD.format("wbe")], [])


def test_a_chart_that_stands_for_the_cluster_has_its_default_values(tmp_path):
    save(tmp_path, chart("web") | {"shop/values-prod.yaml": "app: wbe"} | under("new", TYPO))
    assert check("-f", "shop", "--overlay", "new").said == ["! " + NO_POD.format("wbe")]


@pytest.mark.parametrize(
    "files",
    [{"kustomization.yaml": "labels:\n- pairs:\xa0a"}, chart("web") | {"shop/values-prod.yaml": "app:\xa0web"}],
    ids=["kustomization", "values"],
)
def test_a_no_break_space_is_named(pull_request, caplog, files):
    assert (pull_request({}, files).status, "no-break space" in caplog.text) == (2, True)


def test_a_required_value_may_come_from_a_values_file(pull_request):
    files = chart("") | {"shop/templates/service.yaml": service(app="{{ required `no app` .Values.app }}")}
    new = files | {"shop/values-prod.yaml": "app: web", "shop/templates/deployment.yaml": workload(app="wbe")}
    found = pull_request(files | {"shop/values-prod.yaml": "app: web"}, new)
    assert found == (1, ["! [shop/values-prod.yaml] " + NO_POD.format("web")], [])
    assert pull_request({}, {"shop/values-prod.yaml": "other: web"}).status == 2


def test_a_removed_values_file_may_have_been_an_example(pull_request):
    status, (line,), _ = pull_request(chart("web") | {"shop/ci/a.yaml": "app: web"}, chart("web"))
    assert (status, line[:19]) == (0, "? [shop/ci/a.yaml] ")


@pytest.mark.parametrize("allowed", [">=1.40.0-0", "<1.22.0", "~1.28.3", ">1.40.0 <1.42.0"])
def test_a_chart_gets_a_kubernetes_version_that_it_allows(pull_request, allowed):
    old, new = (chart(app, more=f"kubeVersion: '{allowed}'") for app in ("web", "wbe"))
    assert pull_request(old, new).said == ["! [shop] " + NO_POD.format("wbe")]


def test_a_subchart_that_its_umbrella_disables_is_checked_by_itself(pull_request):
    head = (
        "apiVersion: v2\nname: all\nversion: 1.0.0\ndependencies: [{name: shop, version: 1.0.0, condition: shop.use}]"
    )
    umbrella = {"Chart.yaml": head, "values.yaml": "shop: {use: false}"}
    old, new = (umbrella | under("charts", chart(app)) for app in ("web", "wbe"))
    assert pull_request(old, new).said == ["! [charts/shop] " + NO_POD.format("wbe")]


def test_a_change_to_a_component_that_nothing_uses_is_not_checked(pull_request):
    component = {"extra/kustomization.yaml": f"kind: Component\n{LISTED}"}
    _, said, (line,) = pull_request(component | under("extra", PLAIN), component | under("extra", TYPO))
    assert (said, line.startswith("Not checked: extra/service.yaml: it is in a component")) == ([], True)


def test_a_directory_that_cannot_be_built_does_not_hide_the_others(pull_request):
    found = pull_request(BASE | chart("web"), BASE | chart("wbe") | {"base/kustomization.yaml": "resources: [gone]"})
    assert found[:2] == (2, ["! [shop] " + NO_POD.format("wbe")])


@pytest.mark.parametrize("generator", ["secretGenerator", "configMapGenerator"])
def test_a_generators_env_file_may_be_missing(pull_request, generator):
    listed = {"kustomization.yaml": f"{LISTED}{generator}: [{{name: env, envs: [.env]}}]"}
    assert pull_request(PLAIN | listed, TYPO | listed)[:2] == (1, ["! " + NO_POD.format("wbe")])


def test_a_base_and_a_file_may_be_links_inside_the_tree(pull_request):
    links = {"prod/shared": Path("../base"), "base/web.yaml": Path("service.yaml")}
    listed = {
        "prod/kustomization.yaml": "resources: [shared]",
        "base/kustomization.yaml": LISTED.replace("service", "web"),
    }
    found = pull_request(BASE | links | listed, BASE | under("base", TYPO) | links | listed)
    assert found == (1, ["! [prod] " + NO_POD.format("wbe")], [])


def test_a_kustomization_keeps_its_types_and_anchors(pull_request):
    more = "replicas: [{<<: &web {name: web}, count: COUNT}]\nimages: [{<<: *web, newTag: '8e123'}]\n"
    more += "labels: [{pairs: {a: 'y'}, includeSelectors: false}]\nnamePrefix:"
    old, new = (PLAIN | {"kustomization.yaml": LISTED + more.replace("COUNT", count)} for count in "10")
    assert pull_request(old, new) == (1, ["! " + NO_POD.format("web")], [])


def test_status_shows_each_environment(tmp_path):
    save(tmp_path, BASE | overlay("prod", 5) | chart("web"))
    rows = [line.split() for line in invoke("status", "-R", "-f", ".").stdout.splitlines() if line.startswith("[")]
    assert [(row[0], row[4]) for row in rows] == [("[prod]", "5"), ("[shop]", "2")]


@pytest.mark.parametrize(
    ("change", "cause"), [(under("base", TYPO), "nor kubectl is installed"), (chart("wbe"), "helm is not installed")]
)
def test_a_missing_program_fails_only_a_change_that_needs_it(pull_request, monkeypatch, caplog, change, cause):
    monkeypatch.setenv("PATH", "")
    files = BASE | overlay("prod", 5) | chart("web")
    status, _, (remark,) = pull_request(files, files)
    assert (status, "not fully read: prod, shop" in remark, cause in remark) == (0, True, True)
    assert (pull_request({}, change).status, cause in caplog.text) == (2, True)


def test_without_the_programs_status_reads_what_it_can(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    save(tmp_path, BASE | overlay("prod", 5) | overlay("test", 1))
    text = invoke("status", "-R", "-f", ".").stdout
    assert ("default/web" in text, text.count("nor kubectl is installed")) == (True, 1)


def test_kubectl_builds_where_kustomize_is_missing(pull_request, monkeypatch, builders, tmp_path):
    stub(tmp_path / "bin", "kubectl", f'[ "$1" = kustomize ] && shift && exec {builders}/kustomize build "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert pull_request(BASE | overlay("prod", 1), BASE | overlay("prod", 0))[::2] == (1, [])


UNBUILDABLE = {
    "a missing file": (
        {"app/kustomization.yaml": "resources: [gone.yaml]\n"},
        "there is no file or directory gone.yaml",
    ),
    "a cycle": ({"app/kustomization.yaml": "resources: [../app]\n"}, "cycle"),
    "a bad template": (chart("web", "app") | {"app/templates/bad.yaml": "{{ fail `no image` }}"}, "no image"),
    "outside": ({"app/kustomization.yaml": "resources: [../../private.yaml]\n"}, "leads out of the tree"),
    "outside, in a patch": ({"app/kustomization.yaml": "patches: [{Path: ../../private.yaml}]\n"}, "leads out of"),
    "a link": (
        {"app/kustomization.yaml": "resources: [web.yaml]\n", "app/web.yaml": Path("../../private.yaml")},
        "leads out of the tree",
    ),
    "a link in a chart": (chart("web", "app") | {"app/notes": Path("../../private.yaml")}, "leads out of the tree"),
    "an absolute path": ({"app/kustomization.yaml": "resources: [/nowhere.yaml]\n"}, "is absolute"),
    "out and back": ({"app/kustomization.yaml": "resources: [../../branch/app]\n"}, "leads out of the tree"),
    "a tag in a transformer": (
        {"app/kustomization.yaml": "transformers: [t.yaml]\n", "app/t.yaml": "path: !!binary d2ViLnlhbWw=\n"},
        "a reference could hide",
    ),
}


@pytest.mark.parametrize(("files", "cause"), UNBUILDABLE.values(), ids=UNBUILDABLE)
def test_a_build_error_fails_only_the_change_that_brings_it(pull_request, tmp_path, caplog, files, cause):
    save(tmp_path, {"private.yaml": service("private")})
    assert (pull_request({}, files).status, cause in caplog.text) == (2, True)
    status, said, (remark,) = pull_request(files, {})
    assert (status, said, remark.startswith("Not changed, and not fully read: app")) == (0, [], True)


def test_a_change_beside_an_old_build_error_passes_as_not_checked(pull_request):
    broken = {"base/kustomization.yaml": "resources: [service.yaml, gone.yaml]"}
    status, _, (line,) = pull_request(BASE | broken, BASE | under("base", TYPO) | broken)
    assert (status, line.startswith("Not checked: base/service.yaml: branch/base cannot be built")) == (0, True)
    assert pull_request({}, {"base/kustomization.yaml": "resources: [service.yaml, other.yaml]"}).status == 2


REMOTE = "resources: [service.yaml, deployment.yaml, 'https://example.test/all.yaml']\n"
LEFT_OUT = {
    "a plug-in": (LISTED + "generators: [run.yaml]", {"run.yaml": "apiVersion: x/v1\nkind: Run\n"}),
    "Helm in kustomize": (LISTED + "helmCharts: [{name: web}]", {}),
    "a patch of a remote object": (REMOTE + "patches: [{path: p.yaml}]", {"p.yaml": service("remote")}),
    "an old-style patch": (REMOTE + "patchesStrategicMerge: [p.yaml]", {"p.yaml": service("remote")}),
    "a merge into a remote object": (REMOTE + "configMapGenerator: [{name: c, behavior: merge, literals: [a=b]}]", {}),
}


@pytest.mark.parametrize(("kustomization", "files"), LEFT_OUT.values(), ids=LEFT_OUT)
def test_the_rest_of_a_kustomization_is_checked(pull_request, kustomization, files):
    files = files | {"kustomization.yaml": kustomization}
    status, said, (line,) = pull_request(PLAIN | files, TYPO | files)
    assert (status, said, "is built without" in line) == (1, ["! " + NO_POD.format("wbe")], True)


def test_a_local_patch_still_applies_beside_a_remote_resource(pull_request):
    files = PLAIN | {"kustomization.yaml": REMOTE + "patches: [{path: p.yaml}]"}
    old, new = (files | {"p.yaml": service(app=app)} for app in ("web", "wbe"))
    assert pull_request(old, new).said == ["! " + NO_POD.format("wbe")]


def test_a_build_that_needs_its_remote_resource_is_not_checked(pull_request):
    new = {"kustomization.yaml": REMOTE + "replicas: [{name: remote, count: 1}]"}
    status, said, remarks = pull_request(PLAIN | {"kustomization.yaml": REMOTE}, PLAIN | new)
    assert (status, said, "cannot be built" in remarks[0]) == (0, [], True)


def test_a_remote_resource_may_replace_local_objects(pull_request):
    new = {"kustomization.yaml": "resources: ['https://example.test/all.yaml']"}
    status, (line,), _ = pull_request(PLAIN | {"kustomization.yaml": LISTED}, new)
    assert (status, line[0]) == (0, "?")


def test_a_change_that_repairs_a_build_passes(pull_request):
    old = BASE | {"base/kustomization.yaml": "resources: [gone.yaml]"}
    assert pull_request(old, BASE).status == 0


@pytest.fixture
def server(tmp_path):
    """Serves the directory `served`, and notes what is asked of it."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.asked.append(self.path)

    directory = save(tmp_path / "served", {"pods.yaml": workload()})
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=directory)) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_remote_resource_is_fetched_only_on_request(pull_request, server):
    def files(app):
        listed = f"resources: [web.yaml, '{server.url}/pods.yaml']"
        return {"kustomization.yaml": listed, "web.yaml": service(app=app)}

    status, _, (line,) = pull_request(files("web"), files("wbe"))
    assert (status, "which only --allow-remote fetches" in line, server.asked) == (0, True, [])
    assert pull_request({}, {}, "--allow-remote").said == ["! " + NO_POD.format("wbe")]


def test_a_chart_fetches_neither_a_dependency_nor_a_schema(pull_request, server):
    needy = chart("web", "blog", f"dependencies: [{{name: db, version: 1.0.0, repository: '{server.url}'}}]")
    rest = needy | {"shop/values.schema.json": f'{{"$ref": "{server.url}/schema.json"}}'}
    _, said, (line,) = pull_request(chart("web") | rest, chart("wbe") | rest | {"blog/values.yaml": "app: wbe"})
    assert said == [f"! [{it}] {NO_POD.format('wbe')}" for it in ("blog", "shop")]
    assert ("--allow-remote" in line, server.asked) == (True, [])


def test_a_charts_dependency_is_fetched_on_request(pull_request, server, tmp_path):
    save(tmp_path, chart("web"))
    subprocess.run("helm package shop -d served && helm repo index served", shell=True, check=True)
    head = "apiVersion: v2\nname: all\nversion: 1.0.0\n"
    old = {"Chart.yaml": head + f"dependencies: [{{name: shop, version: 1.0.0, repository: '{server.url}'}}]"}
    found = pull_request(old, old | {"values.yaml": "shop: {app: wbe}"}, "--allow-remote")
    assert found == (1, ["! " + NO_POD.format("wbe")], [])


def test_a_build_has_a_bare_environment_and_a_deadline(pull_request, monkeypatch, tmp_path, caplog):
    stub(tmp_path / "bin", "kustomize", f"env >{tmp_path}/seen; sleep 600")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    monkeypatch.setenv("CI_TOKEN", "secret")
    monkeypatch.setattr("vipline.review.repository.building.BUILD_SECONDS", 2)
    assert (pull_request({}, BASE).status, "kustomize took over 2 s" in caplog.text) == (2, True)
    seen = (tmp_path / "seen").read_text()
    assert ("CI_TOKEN" in seen, f"HOME={Path.home()}\n" in seen) == (False, False)


def test_a_loop_of_links_in_a_chart_is_not_followed(pull_request):
    loop = {"shop/files/again": Path("..")}
    assert pull_request(chart("web") | loop, chart("wbe") | loop).said == ["! [shop] " + NO_POD.format("wbe")]


def test_a_repair_is_not_blamed_for_what_the_build_then_shows(pull_request):
    old = BASE | under("base", TYPO) | {"base/kustomization.yaml": "resources: [gone.yaml]"}
    status, said, _ = pull_request(old, BASE | under("base", TYPO))
    assert (status, said[0].startswith("? [base] default/web can never work")) == (0, True)


def test_defaults_that_stop_building_are_not_checked(pull_request):
    old = chart("web") | {"shop/values-prod.yaml": "port: 80"}
    status, said, (line,) = pull_request(
        old, old | {"shop/templates/a.yaml": "# {{ required `no port` .Values.port }}"}
    )
    assert (status, said, line.startswith("Not checked: shop/templates/a.yaml"), "no port" in line) == (
        0,
        [],
        True,
        True,
    )


def test_deleting_a_chart_needs_helm(pull_request, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert pull_request(chart("web"), {}).status == 2
