"""`--from git:REVISION`, and the action and the hook that use it."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from support.commands import CHECKOUT
from support.repositories import LISTED, NO_POD, PLAIN, TYPO, check, commit, git, save, service, under

BROKEN = "! " + NO_POD.format("wbe")


@pytest.fixture(autouse=True)
def _checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(save(tmp_path / "checkout", {}))
    git("init", "--quiet", "--initial-branch=main")


def test_the_working_tree_is_compared_with_a_revision_and_left_alone():
    commit(under("manifests", PLAIN) | {".gitignore": "rendered"})
    save(Path("manifests"), TYPO | {"rendered/all.yaml": service(more="ports: []")})
    status, said, _ = check("--from", "git:main", "-f", "manifests/")
    assert (status, said, git("status", "--short").stdout) == (1, [BROKEN], " M manifests/service.yaml\n")


def test_what_main_has_gained_since_is_not_taken_for_deleted():
    commit(PLAIN)
    git("branch", "feature")
    commit({"api.yaml": service("api")})
    git("switch", "feature")
    status, said, (remark,) = check("--from", "git:main", "-f", ".")
    assert (status, said, remark.endswith("where this branch left main")) == (0, [], True)


def test_an_overlay_reaches_its_base_outside_the_directory(builders):
    commit(under("base", PLAIN | {"kustomization.yaml": LISTED}) | {"prod/kustomization.yaml": "resources: [../base]"})
    save(Path("base"), TYPO)
    assert check("--from", "git:HEAD", "-f", "prod").said == ["! [prod] " + NO_POD.format("wbe")]


def test_a_directory_may_be_new_and_a_revision_must_exist(caplog):
    commit({"README": ""})
    save(Path("manifests"), PLAIN)
    assert [check("--from", it, "-f", "manifests").status for it in ("git:main", "git:mian", "git:--all")] == [0, 2, 2]
    assert "git has no commit 'mian'" in caplog.text


def test_the_hook_stops_a_commit_that_breaks_traffic():
    (hook,) = yaml.safe_load((CHECKOUT / ".pre-commit-hooks.yaml").read_text())
    script = save(Path(".git/hooks"), {"pre-commit": f"#!/bin/sh\n{Path(sys.executable).parent}/{hook['entry']} "})
    (script := script / "pre-commit").write_text(script.read_text() + shlex.join(hook["args"]))
    script.chmod(0o755)
    assert commit(PLAIN).returncode == 0
    refused = commit(TYPO)
    assert (refused.returncode, BROKEN in refused.stderr) == (1, True)
    git("reset", "--quiet")
    assert BROKEN in git("commit", "--all", "--message=change").stderr


def test_only_what_is_staged_is_judged():
    commit(PLAIN)
    save(Path(), TYPO | {"draft.yaml": service(more="ports: []")})
    assert check("--from=git:HEAD", "--staged", "-f=.") == (0, [], [])
    git("add", "service.yaml")
    save(Path(), PLAIN)
    assert check("--from=git:HEAD", "--staged", "-f=.") == (1, [BROKEN], [])


def test_the_hook_obeys_pre_commits_range(monkeypatch):
    for files in PLAIN, TYPO, PLAIN:
        commit(files)
    monkeypatch.setenv("PRE_COMMIT_FROM_REF", "HEAD~2")
    monkeypatch.setenv("PRE_COMMIT_TO_REF", "HEAD~")
    assert check("--from=git:HEAD", "--staged", "-f=.").said == [BROKEN]
    monkeypatch.setenv("PRE_COMMIT_TO_REF", "HEAD~2")
    monkeypatch.setenv("PRE_COMMIT_FROM_REF", "HEAD~2")
    commit(TYPO | {"api.yaml": service("api")})
    assert check("--from=git:HEAD", "--staged", "-f=.").said == []


def test_converted_line_endings_are_no_change():
    template = service("{{ name }}")
    commit({"template.yaml": template})
    save(Path(), {"template.yaml": template.replace("\n", "\r\n")})
    assert check("--from=git:HEAD", "-f=.").remarks[0].startswith("Not changed")


def test_a_changed_file_in_lfs_is_not_checked():
    commit({"all.yaml": "version https://git-lfs.github.com/spec/v1\n"})
    save(Path(), {"all.yaml": service()})
    assert check("--from=git:HEAD", "-f=.") == (0, [], ["Not checked: all.yaml: it is encrypted or in Git LFS"])


def test_a_breakage_is_accepted_at_the_root_of_the_checkout():
    commit(under("manifests", PLAIN))
    commit(under("manifests", TYPO) | {".vipline-accept": "default/web"})
    assert check("--from=git:HEAD~", "-f=manifests") == (0, [], [])


def test_the_action_installs_itself_and_fails_a_pull_request_that_breaks_traffic(tmp_path):
    (step,) = yaml.safe_load((CHECKOUT / "action.yml").read_text())["runs"]["steps"]
    variables = {
        "MANIFESTS": "manifests",
        "FLAGS": "--exclude *.draft.yaml",
        "GITHUB_ACTION_PATH": str(CHECKOUT),
        "GITHUB_EVENT_PATH": str(tmp_path / "event"),
        "GITHUB_BASE_REF": "main",
        "GITHUB_STEP_SUMMARY": str(tmp_path / "summary"),
        "RUNNER_TEMP": str(tmp_path),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CC": "false",
    }

    def run(event):
        environment = os.environ | variables | {"GITHUB_EVENT_NAME": event}
        return subprocess.run(["bash", "-eo", "pipefail", "-c", step["run"]], env=environment, check=False).returncode

    commit(under("manifests", PLAIN))
    git("update-ref", "refs/remotes/origin/main", "HEAD")
    commit(under("manifests", TYPO | {"web.draft.yaml": service(more="ports: []")}))
    assert (run("pull_request_target"), run("pull_request")) == (2, 1)
    assert BROKEN in (tmp_path / "summary").read_text()
    # Installing takes seconds, and has been tested.
    step["run"] = re.sub(r"(?m)^.*(-m venv|pip. install).*$", "", step["run"])
    for base, status, text in (git("rev-parse", "HEAD~").stdout.strip(), 1, BROKEN), ("gone", 2, "git has no commit"):
        save(tmp_path, {"event": json.dumps({"merge_group": {"base_sha": base}}), "summary": ""})
        assert (run("merge_group"), text in (tmp_path / "summary").read_text()) == (status, True)


def test_a_manifest_that_becomes_ignored_is_deleted():
    commit(PLAIN)
    git("rm", "--cached", "service.yaml")
    commit({".gitignore": "service.yaml"})
    assert check("--from=git:HEAD~", "-f=.").status == 1
