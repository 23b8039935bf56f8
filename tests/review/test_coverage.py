"""A change is blamed only for its own errors, and what was not read is never reported as unchanged."""

import pytest

from support.repositories import NO_POD, PLAIN, TYPO, invoke, service, under, workload

BROKEN = ["! " + NO_POD.format("wbe")]
INVALID = service("relic", more="ports: []")


def resource(version, kind, spec):
    return f"apiVersion: {version}\nkind: {kind}\nmetadata: {{name: app}}\nspec: {{{spec}}}\n"


def text(*flags):
    return invoke("diff", "-R", "--from=main", "-f=branch", *flags).stdout


def test_untouched_errors_are_one_remark(pull_request):
    attic = {f"attic/{number}.yaml": INVALID for number in range(9)}
    status, _, (remark,) = pull_request(PLAIN | attic, PLAIN | attic)
    assert (status, "and 4 more" in remark) == (0, True)
    assert text().endswith("Checked 1 Service.\nNo changes (nftables).\n")


def test_an_error_in_another_document_of_the_file_is_untouched(pull_request):
    old, new = (PLAIN | {"service.yaml": f"{service(app=app)}---\n{INVALID}"} for app in ("web", "wbe"))
    assert pull_request(old, new)[:2] == (1, BROKEN)


def test_an_edited_document_that_cannot_be_read_fails(pull_request):
    assert pull_request({"a.yaml": INVALID}, {"a.yaml": INVALID.replace("8080", "81")}).status == 2


def test_a_new_error_is_in_the_report_and_is_no_deletion(pull_request):
    assert pull_request(PLAIN, PLAIN | {"service.yaml": service(more="ports: []")}) == (2, [], [])
    markdown = text("-o", "markdown")
    assert ("Error: branch/service.yaml:9" in markdown, "No changes" in markdown) == (True, False)


@pytest.mark.parametrize("kind", ["\uff33ervice", "\uff33\uff45\uff52\uff56\uff49\uff43\uff45"])
def test_a_kind_in_full_width_letters_is_an_error(pull_request, caplog, kind):
    assert pull_request({}, {"a.yaml": service().replace("Service", kind)}).status == 2
    assert "did you mean 'Service'" in caplog.text


UNREAD = {
    "release.yaml": resource("helm.toolkit.fluxcd.io/v2", "HelmRelease", "values: {port: 80}"),
    "invalid-release.yaml": resource("helm.toolkit.fluxcd.io/v2", "HelmRelease", "port: 80, port: 1"),
    "argo.yaml": resource("argoproj.io/v1alpha1", "Application", "source: {targetRevision: v80}"),
    "prod/values.yaml": "port: 80",
    "main.jsonnet": "{port: 80}",
    "template.yaml": service("{{ name }}"),
}


@pytest.mark.parametrize("name", UNREAD)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_a_change_that_is_not_understood_is_named(pull_request, name, is_deleted):
    new = {} if is_deleted else {name: UNREAD[name].replace("80", "81")}
    status, _, (line,) = pull_request(PLAIN | {name: UNREAD[name]}, PLAIN | new)
    assert (status, line.startswith(f"Not checked: {name}: "), "No changes" in text()) == (0, True, False)


def test_a_release_that_only_moves_is_no_change(pull_request):
    assert pull_request({"a.yaml": UNREAD["release.yaml"]}, {"b.yaml": UNREAD["release.yaml"]}) == (0, [], [])


@pytest.mark.parametrize("duplicate", ["a.yaml", "twin.yaml", "backup/service.yaml"])
def test_removing_a_duplicate_deletes_nothing(pull_request, duplicate):
    assert pull_request(PLAIN | {duplicate: service()}, PLAIN) == (0, [], [])


def test_removing_a_service_from_one_environment_is_a_deletion(pull_request):
    both = under("prod", PLAIN) | under("test", PLAIN)
    assert pull_request(both, under("prod", PLAIN)).status == 1


def test_a_deleted_service_is_one_line_and_rules_come_on_request(pull_request):
    wide = service(port="name: a, port: 80}, {name: b, port: 81", more="type: LoadBalancer")
    said = pull_request(PLAIN | {"service.yaml": wide}, {"deployment.yaml": workload()}).said
    assert said == ["! default/web no longer answers on any port (the Service is deleted)"]
    assert ["\n- " in text(*flags) for flags in ((), ("--rules",))] == [False, True]


def flux(team):
    spec = f"path: ./{team}, targetNamespace: {team}"
    return {f"flux/{team}.yaml": resource("kustomize.toolkit.fluxcd.io/v1", "Kustomization", spec)}


def test_flux_gives_the_namespace(pull_request):
    files = flux("a") | flux("b") | under("a", PLAIN) | under("b/web", PLAIN)
    assert pull_request(files, files | under("b/web", TYPO)).said == [BROKEN[0].replace("default/", "b/")]


def test_handing_a_directory_to_flux_moves_nothing(pull_request):
    assert pull_request(under("a", PLAIN), under("a", PLAIN) | flux("a")).said == []


def test_a_new_target_namespace_moves_the_service(pull_request):
    moved = {name: content.replace("targetNamespace: a", "targetNamespace: b") for name, content in flux("a").items()}
    status, said, _ = pull_request(under("a", PLAIN) | flux("a"), under("a", PLAIN) | moved)
    assert (status, said[0].startswith("! a/web:80 no longer answers")) == (1, True)


def test_a_different_service_in_a_subdirectory_is_no_duplicate(pull_request):
    assert pull_request(PLAIN | {"prod/service.yaml": service(port="port: 81")}, PLAIN).status == 1
