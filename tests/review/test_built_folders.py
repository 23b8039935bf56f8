"""Kustomizations and charts, built by the real programs."""

import functools
import http.server
import subprocess
import threading
from pathlib import Path

import pytest

from support.repositories import LISTED, NO_POD, PLAIN, TYPO, invoke, save, service, under, workload

pytestmark = pytest.mark.usefixtures("builders")

BASE = under("base", PLAIN | {"kustomization.yaml": LISTED})


def overlay(name, replicas):
    patch = f"apiVersion: apps/v1\nkind: Deployment\nmetadata: {{name: web}}\nspec: {{replicas: {replicas}}}\n"
    return under(name, {"kustomization.yaml": "resources: [../base]\npatches: [{path: size.yaml}]", "size.yaml": patch})


def chart(app, name="shop", more=""):
    templates = under("templates", PLAIN | {"service.yaml": service(app="{{ .Values.app }}")})
    head = f"apiVersion: v2\nname: {name}\nversion: 1.0.0\n{more}"
    return under(name, templates | {"Chart.yaml": head, "values.yaml": f"app: {app}\n"})


def stub(folder, name, script):
    save(folder, {name: f"#!/bin/sh\n{script}\n"})
    (folder / name).chmod(0o755)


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
    assert remarks == ["branch/base/service.yaml is in no kustomization, so is not read"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (BASE | overlay("prod", 2), BASE | overlay("live", 2)),
        (under("base", PLAIN), BASE),
        (BASE, BASE | overlay("prod", 2)),
        (PLAIN, chart("web")),
    ],
    ids=["renamed", "plain files become a kustomization", "a top becomes a base", "plain files become a chart"],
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
    assert (found.said, len(list(tmp_path.glob("*/all/*")))) == (["! [all] " + NO_POD.format("wbe")], 2)


def test_a_change_to_other_values_is_a_remark(pull_request):
    (remark,) = pull_request(chart("web"), chart("web") | {"shop/values-prod.yaml": "app: wbe"}).remarks
    assert remark.startswith("branch/shop/values-prod.yaml is not read")


def test_status_shows_each_environment(tmp_path):
    save(tmp_path, BASE | overlay("prod", 5) | chart("web"))
    rows = [it.split() for it in invoke("status", "-R", "-f", ".").stdout.splitlines() if it.startswith("[")]
    assert [(it[0], it[4]) for it in rows] == [("[prod]", "5"), ("[shop]", "2")]


def test_without_the_programs_it_says_so_once_and_reads_what_it_can(pull_request, monkeypatch):
    monkeypatch.setenv("PATH", "")
    rest = overlay("prod", 5) | overlay("test", 1) | chart("web", "shop") | chart("web", "blog")
    status, said, remarks = pull_request(BASE | rest, BASE | under("base", TYPO) | rest)
    assert (status, NO_POD.format("wbe") in said[0]) == (1, True)
    assert [sum(it in remark for remark in remarks) for it in ("nor kubectl is installed", "helm is not")] == [1, 1]


def test_kubectl_builds_where_kustomize_is_missing(pull_request, monkeypatch, builders, tmp_path):
    stub(tmp_path / "bin", "kubectl", f'[ "$1" = kustomize ] && shift && exec {builders}/kustomize build "$@"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    assert pull_request(BASE | overlay("prod", 1), BASE | overlay("prod", 0))[::2] == (1, [])


UNBUILDABLE = {
    "a missing file": ({"app/kustomization.yaml": "resources: [gone.yaml]\n"}, "there is no file or folder gone.yaml"),
    "a cycle": ({"app/kustomization.yaml": "resources: [../app]\n"}, "cycle"),
    "a bad template": (chart("web", "app") | {"app/templates/bad.yaml": "{{ fail `no image` }}"}, "no image"),
    "outside": ({"app/kustomization.yaml": "resources: [../../private.yaml]\n"}, "leads out of the tree"),
    "outside, in a patch": ({"app/kustomization.yaml": "patches: [{Path: ../../private.yaml}]\n"}, "leads out of"),
    "a link": (
        {"app/kustomization.yaml": "resources: [web.yaml]\n", "app/web.yaml": Path("../../private.yaml")},
        "leads out of the tree",
    ),
    "a link in a chart": (chart("web", "app") | {"app/notes": Path("../../private.yaml")}, "leads out of the tree"),
    "a plug-in": (
        {"app/kustomization.yaml": "generators: [run.yaml]\n", "app/run.yaml": "apiVersion: x/v1\nkind: Run\n"},
        "plug-ins are never enabled",
    ),
    "Helm in kustomize": ({"app/kustomization.yaml": "helmCharts: [{name: web}]\n"}, "plug-ins are never enabled"),
    "a tag": ({"app/kustomization.yaml": "resources: [!!binary d2ViLnlhbWw=]\n"}, "a reference could hide"),
}


@pytest.mark.parametrize(("files", "cause"), UNBUILDABLE.values(), ids=UNBUILDABLE)
def test_what_cannot_be_built_is_a_remark_until_it_changes(pull_request, tmp_path, caplog, files, cause):
    save(tmp_path, {"private.yaml": service("private")})
    status, said, (remark,) = pull_request(files, files)
    assert (status, said, "branch/app cannot be built" in remark, cause in remark) == (0, [], True, True)
    name = next(it for it in files if it.endswith(("kustomization.yaml", "Chart.yaml")))
    assert pull_request({}, {name: files[name] + "# edited\n"}).status == 2
    assert cause in caplog.text


def test_a_change_that_repairs_a_build_passes(pull_request):
    old = BASE | {"base/kustomization.yaml": "resources: [gone.yaml]"}
    assert pull_request(old, BASE).status == 0


@pytest.fixture
def server(tmp_path):
    """Serves the folder `served`, and notes what is asked of it."""

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            server.asked.append(self.path)

    folder = save(tmp_path / "served", {"pods.yaml": workload()})
    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_remote_resource_is_fetched_only_on_request(pull_request, server, caplog):
    def files(app):
        listed = f"resources: [web.yaml, '{server.url}/pods.yaml']"
        return {"kustomization.yaml": listed, "web.yaml": service(app=app)}

    assert (pull_request(files("web"), files("wbe")).status, server.asked) == (2, [])
    assert "which only --allow-remote fetches" in caplog.text
    assert pull_request({}, {}, "--allow-remote").said == ["! " + NO_POD.format("wbe")]


def test_a_chart_fetches_neither_a_dependency_nor_a_schema(pull_request, server):
    needy = chart("web", "blog", f"dependencies: [{{name: db, version: 1.0.0, repository: '{server.url}'}}]")
    rest = needy | {"shop/values.schema.json": f'{{"$ref": "{server.url}/schema.json"}}'}
    status, _, (remark,) = pull_request(chart("web") | rest, chart("wbe") | rest)
    assert (status, "--allow-remote" in remark, server.asked) == (1, True, [])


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
