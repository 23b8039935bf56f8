"""Every way of logging in, over real TLS."""

import asyncio
import base64
import json
import ssl
import subprocess

import pytest

from support.following import Following
from support.manifests import service
from support.scripted_api import ScriptedApi
from support.tracking import settings, tracked
from support.waiting import eventually
from vipline.errors import ConfigError, SourceError
from vipline.sources.api import ApiSource, kubeconfig


@pytest.fixture
def api(tmp_path):
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=api"
    command += " -keyout tls.key -out ca.crt"
    subprocess.run(
        [*command.split(), "-addext", "subjectAltName=IP:127.0.0.1,DNS:api.test"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "ca.crt", tmp_path / "tls.key")
    tls.load_verify_locations(tmp_path / "ca.crt")
    with ScriptedApi(tls) as server:
        server.put(service("a", "10.96.0.1"))
        server.folder = tmp_path
        yield server


def source(api, user, **cluster):
    config = {
        "current-context": "it",
        "contexts": [{"name": "other", "context": {}}, {"name": "it", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": api.url, "certificate-authority": "ca.crt", **cluster}}],
        "users": [{"name": "u", "user": user}],
    }
    (api.folder / "kubeconfig").write_text(json.dumps(config))
    return ApiSource(settings(kubeconfig=str(api.folder / "kubeconfig")))


def load(source):
    tracker = tracked()
    asyncio.run(source.load(tracker))
    return tracker.services()


def test_a_client_certificate_from_files_or_inline(api):
    api.tls.verify_mode = ssl.CERT_REQUIRED
    files = {"client-certificate": "ca.crt", "client-key": "tls.key"}
    inline = {
        f"{field}-data": base64.b64encode((api.folder / name).read_bytes()).decode() for field, name in files.items()
    }
    assert load(source(api, files)) == load(source(api, inline)) == ["default/a"]
    with pytest.raises(SourceError):
        load(source(api, {}))


def test_the_servers_name_is_checked(api):
    assert load(source(api, {}, **{"tls-server-name": "api.test"})) == ["default/a"]
    with pytest.raises(SourceError, match="CERTIFICATE_VERIFY_FAILED"):
        load(source(api, {}, **{"tls-server-name": "other.test"}))


def plugin(script):
    return {"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}}


@pytest.mark.parametrize("way", ["tokenFile", "plugin", "in-cluster"])
def test_a_token_that_rotates(api, way, monkeypatch):
    token = api.folder / "token"
    monkeypatch.setattr(kubeconfig, "SERVICE_ACCOUNT", api.folder)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(api.server_port))
    user = (
        {"tokenFile": "token"}
        if way == "tokenFile"
        else plugin(f"""printf '{{"status":{{"token":"%s"}}}}' $(cat {token})""")
    )
    api.token = "first"
    token.write_text("first\n")
    with Following(ApiSource(settings()) if way == "in-cluster" else source(api, user)) as following:
        eventually(lambda: bool(api.watches["services"]))
        api.token = "second"
        token.write_text("second\n")
        api.end_watches()
        api.put(service("b", "10.96.0.2"))
        eventually(following.services, {"a", "b"})


@pytest.mark.parametrize(
    ("user", "cluster", "message"),
    [
        ({"token": "a\r\nHost: elsewhere"}, {}, "characters that a header cannot hold"),
        ({"tokenFile": "absent"}, {}, "No such file"),
        (plugin("exit 3"), {}, "exec plugin sh failed: exit status 3"),
        ({"auth-provider": {"name": "oidc"}}, {}, "auth-provider is not supported"),
        ({}, {"proxy-url": "http://127.0.0.1:1"}, "proxy-url is not supported"),
        ({}, {"server": ""}, "names no cluster with a server"),
        ({}, {"server": "ftp://127.0.0.1"}, "not an http or https URL"),
    ],
)
def test_what_cannot_work_is_said(api, user, cluster, message):
    with pytest.raises((ConfigError, SourceError), match=message):
        load(source(api, user, **cluster))
