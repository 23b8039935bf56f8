"""Which kubeconfig, and which context of it, each command uses."""

import json
import os

import pytest

from support.certificates import kubeconfig
from support.commands import vipline
from support.manifests import service
from support.scripted_api import ScriptedApi
from support.tracking import settings
from vipline.errors import ConfigError
from vipline.sources.api import access
from vipline.sources.api.access import find_access


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(access, "SERVICE_ACCOUNT", tmp_path / "account")
    for name in "KUBECONFIG", "KUBERNETES_SERVICE_HOST":
        monkeypatch.delenv(name, raising=False)

    def write(name, config):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(config))
        return str(tmp_path / name)

    return write


def server_of(read_only=True, **fields):
    return find_access(settings(**fields), read_only).cluster.server


def test_the_flag_then_the_variable_then_the_home_directory_then_the_pod(write, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "fd00::1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    assert server_of() == "https://[fd00::1]:443"
    write(".kube/config", kubeconfig("home"))
    assert server_of() == "home"
    monkeypatch.setenv("KUBECONFIG", write("variable", kubeconfig("variable")))
    assert server_of() == "variable"
    assert server_of(kubeconfig=write("flag", kubeconfig("flag"))) == "flag"
    assert server_of(read_only=False) == "https://[fd00::1]:443"


def test_master_takes_a_persons_credentials_only_to_look_and_only_over_tls(write):
    write(".kube/config", kubeconfig("home", {"token": "mine"}))
    cases = ("https://it", True), ("https://it", False), ("HTTP://it", True)
    found = [find_access(settings(master=master), read_only) for master, read_only in cases]
    assert [(it.cluster.server, it.user.token) for it in found] == [
        ("https://it", "mine"),
        ("https://it", None),
        ("HTTP://it", None),
    ]


def test_several_files_are_merged_and_each_keeps_its_own_directory(write, monkeypatch, tmp_path):
    first = write("one/config", {"users": [{"name": "u", "user": {"tokenFile": "token"}}], "current-context": ""})
    second, third = write("two/config", kubeconfig("two", {"token": "two"})), write("three", kubeconfig("three"))
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["", first, str(tmp_path / "absent"), second, third]))
    cluster, user = find_access(settings(), read_only=True)
    assert (cluster.server, cluster.certificate_authority) == ("two", str(tmp_path / "two/ca.crt"))
    assert (user.token, user.token_file) == (None, str(tmp_path / "one/token"))


def test_a_context_can_be_chosen(write):
    path = write("config", kubeconfig("chosen") | {"current-context": "other"})
    assert server_of(kubeconfig=path, context="it") == "chosen"
    for fields, message in (
        ({"kubeconfig": path}, "its current-context names no cluster"),
        ({"kubeconfig": path, "context": "typo"}, "there is no context 'typo', only it, other"),
        ({"master": "https://it", "context": "it"}, "--context needs a kubeconfig"),
    ):
        with pytest.raises(ConfigError, match=message):
            server_of(**fields)


def test_explain_finds_a_persons_kubeconfig_and_run_does_not(write, monkeypatch):
    with ScriptedApi() as api:
        api.put(service("web", "10.96.0.1"))
        monkeypatch.setenv("KUBECONFIG", write(".kube/config", kubeconfig(api.url) | {"current-context": None}))
        refused = vipline("run", "--dry-run", "--once")
        assert (refused.returncode, api.requests) == (1, [])
        assert "$KUBECONFIG is read only by the commands that change nothing" in refused.stderr
        assert "10.96.0.1:80" in vipline("explain", "default/web", "--context=it").stdout
