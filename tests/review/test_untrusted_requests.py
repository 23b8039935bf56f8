"""Pull requests that try to run a command, or to print a file that is not theirs."""

import shutil
import sys
from pathlib import Path

import pytest

from support.repositories import LISTED, NO_POD, PLAIN, TYPO, chart, check, commit, git, invoke, save, service, under

BROKEN = "! " + NO_POD.format("wbe")
SECRET = "made-up-secret"
PRINTS_TOKEN = """
configMapGenerator: [{name: c, files: [k=../token]}]
replacements:
  - source: {kind: ConfigMap, name: c, fieldPath: data.k}
    targets: [{select: {kind: Service}, fieldPaths: [spec.selector.app]}]
"""


@pytest.fixture(autouse=True)
def _checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "checkout", {}))
    git("init", "--quiet", "--initial-branch=main")
    commit(under("manifests", PLAIN) | {".gitignore": "token\nprivate"})
    git("switch", "--create", "request")


def script(name, tmp_path):
    save(Path(), {name: f"#!/bin/sh\ntouch {tmp_path}/ran\ncat\n"})
    Path(name).chmod(0o755)


def everything_said(caplog, *arguments):
    return invoke("diff", "-R", *arguments).output + caplog.text


def test_a_directory_that_looks_like_a_repository_is_not_taken_for_one(tmp_path):
    config = f'[core]\nrepositoryformatversion = 0\nworktree = .\nfsmonitor = "touch {tmp_path}/ran; false"\n'
    fake = {"HEAD": "ref: refs/heads/main\n", "objects/a": "", "refs/a": "", "config": config}
    commit(under("manifests", TYPO | fake))
    assert (check("--from", "git:main", "-f", "manifests").said, (tmp_path / "ran").exists()) == ([BROKEN], False)


@pytest.mark.parametrize(
    ("program", "setting"),
    [
        ("hooks/post-index-change", ("core.hooksPath", "hooks")),
        ("watch", ("core.fsmonitor", "./watch")),
        ("decrypt", ("filter.crypt.smudge", "./decrypt")),
        ("git", ("user.name", "a")),
    ],
)
def test_no_program_of_the_work_tree_is_run(tmp_path, monkeypatch, program, setting):
    commit({".gitattributes": "*.yaml filter=crypt"})
    save(Path("manifests"), TYPO)
    git("config", *setting)
    script(program, tmp_path)
    monkeypatch.setenv("PATH", ".", prepend=":")
    assert (check("--from", "git:HEAD", "-f", "manifests").said, (tmp_path / "ran").exists()) == ([BROKEN], False)


def test_a_hook_in_a_linked_worktree_judges_that_worktree(monkeypatch):
    command = f"{Path(sys.executable).parent}/vipline diff -R --from git:HEAD --fail-on breakage -f manifests"
    commit({"other/api.yaml": service("api")})
    (save(Path(".git/hooks"), {"pre-commit": f"#!/bin/sh\n{command}"}) / "pre-commit").chmod(0o755)
    git("worktree", "add", "../linked", "-b", "topic")
    monkeypatch.chdir("../linked")
    assert commit({"README": "Hello"}).returncode == 0
    assert BROKEN in commit(under("manifests", TYPO)).stderr


@pytest.mark.parametrize("gitignore", ["token", ""], ids=["still ignored", "the request edits .gitignore"])
@pytest.mark.parametrize("old", ["git:main", "../main/manifests"])
def test_a_kustomization_cannot_print_an_ignored_file(builders, caplog, gitignore, old):
    git("clone", "--branch=main", ".", "../main")
    commit({"manifests/kustomization.yaml": LISTED + PRINTS_TOKEN, ".gitignore": gitignore})
    Path("token").write_text(SECRET)
    said = everything_said(caplog, "--from", old, "-f", "manifests")
    assert SECRET not in said
    assert "token is ignored by git" in said


@pytest.mark.parametrize("file", ["token", ".git/token"])
def test_a_chart_at_the_root_sees_neither_ignored_files_nor_the_git_directory(builders, caplog, file):
    template = service("leak", app=f"x{{{{ .Files.Get `{file}` }}}}")
    commit({"Chart.yaml": "{apiVersion: v2, name: a, version: 1.0.0}", "templates/a.yaml": template})
    Path(file).write_text(SECRET)
    said = everything_said(caplog, "--from", "git:main", "-f", ".")
    assert SECRET not in said
    assert "default/leak" in said


@pytest.mark.parametrize("old", ["git:main", "../main/manifests"])
@pytest.mark.parametrize("target", ["../outside", "private", ".git/private"])
@pytest.mark.parametrize("named", ["manifests", "manifests/", "manifests/service.yaml"])
def test_a_named_path_that_has_become_a_link_is_not_followed_out(caplog, old, target, named):
    git("clone", "--branch=main", ".", "../main")
    save(Path(target), {"service.yaml": service(SECRET)})
    shutil.rmtree("manifests")
    commit({"manifests": Path(target)})
    assert check("--from", old, "-f", named).status == 2
    assert SECRET not in caplog.text


def test_a_link_does_not_leave_a_tree_that_is_no_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "unpacked", under("main/manifests", PLAIN) | under("private", TYPO)))
    save(Path("branch"), {"manifests": Path("../private")})
    assert check("--from", "main/manifests", "-f", "branch/manifests").status == 2


def test_the_user_may_name_an_ignored_directory():
    save(Path("private"), TYPO)
    assert check("--from", "manifests", "-f", "private").said == [BROKEN]


@pytest.mark.parametrize("old", ["git:main", "../main/manifests"])
@pytest.mark.parametrize(
    "content", [SECRET, f"{{apiVersion: v1, kind: Secret, metadata: {{name: {SECRET}}}}}"], ids=["text", "a Secret"]
)
@pytest.mark.parametrize("reference", [PRINTS_TOKEN, "patches: [{path: ../token}]"], ids=["generator", "patch"])
def test_a_kustomization_cannot_print_an_untracked_file(builders, caplog, old, content, reference):
    git("clone", "--branch=main", ".", "../main")
    commit({"manifests/kustomization.yaml": LISTED + reference.replace("token", "credentials.json")})
    Path("credentials.json").write_text(content)
    said = everything_said(caplog, "--from", old, "-f", "manifests")
    assert (SECRET in said, "credentials.json is not tracked by git" in said) == (False, True)


def test_a_new_manifest_is_read_before_it_is_added(builders):
    commit({"manifests/kustomization.yaml": LISTED})
    save(Path("manifests"), {"kustomization.yaml": LISTED.replace("service", "new"), "new.yaml": service(app="wbe")})
    assert check("--from", "git:HEAD", "-f", "manifests").said == ["! [manifests] " + NO_POD.format("wbe")]


def add_submodule(files):
    git("init", "--quiet", "vendor")
    save(Path("vendor"), files)
    git("-C", "vendor", "add", ".")
    git("-C", "vendor", "commit", "--message=first")


def test_a_kustomization_cannot_print_a_file_that_a_submodule_ignores(builders, caplog):
    add_submodule({".gitignore": "key"})
    commit({"manifests/kustomization.yaml": LISTED + PRINTS_TOKEN.replace("token", "vendor/key")})
    Path("vendor/key").write_text(SECRET)
    said = everything_said(caplog, "--from", "git:main", "-f", "manifests")
    assert (SECRET in said, "vendor/key is ignored by git" in said) == (False, True)


def test_the_old_revision_has_its_submodules(builders):
    add_submodule({"pods.yaml": PLAIN["deployment.yaml"]})
    commit({"app/kustomization.yaml": "resources: [web.yaml, ../vendor/pods.yaml]", "app/web.yaml": service()})
    save(Path("app"), {"web.yaml": service(app="wbe")})
    assert check("--from", "git:HEAD", "-f", "app").said == ["! [app] " + NO_POD.format("wbe")]


def test_an_ignored_env_file_leaves_the_directory_checked(builders):
    commit({"manifests/kustomization.yaml": LISTED + "secretGenerator: [{name: s, envs: [token]}]"})
    save(Path("manifests"), TYPO | {"token": f"KEY={SECRET}"})
    assert check("--from", "git:HEAD", "-f", "manifests").said == ["! [manifests] " + NO_POD.format("wbe")]


@pytest.mark.parametrize("target", ["token", "credentials.json", ".git/token"])
@pytest.mark.parametrize("is_link", [True, False])
def test_a_chart_cannot_fail_with_the_content_of_a_private_file(builders, caplog, target, is_link):
    template = f"{{{{ fail (print `got ` (.Files.Get `{'link' if is_link else target}`)) }}}}"
    files = {"Chart.yaml": "{apiVersion: v2, name: a, version: 1.0.0}", "templates/a.yaml": template}
    commit(files | ({"link": Path(target)} if is_link else {}))
    Path(target).write_text(SECRET)
    said = everything_said(caplog, "--from", "git:main", "-f", ".")
    assert (SECRET in said, "cannot be built" in said) == (False, True)


@pytest.mark.parametrize("file", [".git/token", "manifests/charts/a-1.tgz"])
def test_a_generator_reads_neither_the_git_directory_nor_a_downloaded_chart(builders, caplog, file):
    kustomization = LISTED + PRINTS_TOKEN.replace("token", f"../{file}")
    app = under("apps/web", PLAIN | {"kustomization.yaml": kustomization})
    commit(app | {".gitignore": "*.tgz", "manifests/Chart.yaml": ""})
    save(Path(), {file: SECRET})
    said = everything_said(caplog, "--from", "git:main", "-f", "apps")
    assert (SECRET in said, file in said) == (False, True)


def test_a_file_that_git_decrypts_is_not_read(builders, caplog):
    commit({"key": b"\0GITCRYPT\0abc"})
    commit({"manifests/kustomization.yaml": LISTED + PRINTS_TOKEN.replace("token", "key")})
    Path("key").write_text(SECRET)
    said = everything_said(caplog, "--from", "git:HEAD~", "-f", "manifests")
    assert (SECRET in said, "or encrypted" in said) == (False, True)


def test_without_git_plain_files_are_compared_but_no_link_is_followed(monkeypatch, caplog):
    save(Path(), under("copy", TYPO) | {"token": service(SECRET)})
    monkeypatch.setenv("PATH", "")
    assert check("--from", "manifests", "-f", "copy").said == [BROKEN]
    save(Path("copy"), {"link.yaml": Path("../token")})
    said = everything_said(caplog, "--from", "manifests", "-f", "copy")
    assert (SECRET in said, "needs git" in said) == (False, True)


def test_a_new_chart_is_read_before_it_is_added(builders):
    save(Path("manifests"), chart("wbe"))
    assert "app=wbe" in check("--from", "git:HEAD", "-f", "manifests").said[0]


def test_the_user_may_name_an_untracked_directory(builders):
    patch = '[{"op": "replace", "path": "/spec/selector/app", "value": "wbe"}]'
    listed = LISTED + "patches: [{path: patch.json, target: {kind: Service}}]"
    save(Path("copy/app"), PLAIN | {"kustomization.yaml": listed, "patch.json": patch})
    assert check("--from", "manifests", "-f", "copy/app").said == [BROKEN]
