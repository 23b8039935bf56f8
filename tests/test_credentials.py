"""Every way of logging in, over real TLS."""

import base64
import json
import os
import shutil
import ssl

import pytest

from support.certificates import make_certificate
from support.following import Following
from support.scripted_api import status
from support.served_api import PROTOCOLS, C, await_watches, connection_count, follow, load, served_api, source
from support.tracking import settings
from support.waiting import eventually
from vipline.errors import ConfigError, SourceError
from vipline.sources.api import ApiSource, access, credentials

BOTH = {"a", "b"}
FILES = {"client-certificate": "ca.crt", "client-key": "ca.key"}


@pytest.fixture
def api(request, tmp_path):
    with served_api(tmp_path, getattr(request, "param", "http2")) as server:
        server.front.tls.load_verify_locations(tmp_path / "ca.crt")
        yield server


def plugin(script, **fields):
    command = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh", "args": ["-c", script]}
    return {"exec": command | fields}


@pytest.mark.parametrize("api", PROTOCOLS, indirect=True)
def test_a_client_certificate_from_files_inline_or_a_plugin_needs_no_memfd(api, monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    api.front.tls.verify_mode = ssl.CERT_REQUIRED
    certificate, key = ((api.directory / name).read_text() for name in FILES.values())
    inline = {
        "client-certificate-data": base64.b64encode(("# a long comment\n" * 5000 + certificate).encode()).decode(),
        "client-key-data": base64.b64encode(key.encode()).decode(),
    }
    issued = {"status": {"clientCertificateData": certificate, "clientKeyData": key}}
    (api.directory / "issued").write_text(json.dumps(issued))
    for user in FILES, inline, plugin(f"cat {api.directory}/issued"):
        assert load(source(api, user)) == BOTH
    with pytest.raises(SourceError):
        load(source(api))


def test_a_new_client_certificate_gets_a_new_connection_and_a_new_token_does_not(api):
    make_certificate(api.directory, "next", "ca")
    for suffix in "crt", "key":
        shutil.copy(api.directory / f"ca.{suffix}", api.directory / f"client.{suffix}")
    with follow(api, {"client-certificate": "client.crt", "client-key": "client.key"}):
        for connections in 1, 2:
            await_watches(api)
            watches = len(api.seen("services", "watch"))
            api.faults["services", "watch"].append(status(401))
            api.send_raw("services", None)
            eventually(lambda watches=watches: len(api.seen("services", "watch")) >= watches + 2)
            assert connection_count(api) == connections
            for suffix in "crt", "key":
                shutil.copy(api.directory / f"next.{suffix}", api.directory / f"client.{suffix}")


def test_the_servers_name_is_checked(api):
    assert load(source(api, **{"tls-server-name": "api.test"})) == BOTH
    with pytest.raises(SourceError, match=r"its certificate is not trusted: Hostname mismatch"):
        load(source(api, **{"tls-server-name": "other.test"}))
    assert load(source(api, **{"tls-server-name": "other.test", "insecure-skip-tls-verify": True})) == BOTH


def test_an_intermediate_ca_is_enough_and_another_one_is_not(tmp_path):
    for name, issuer in ("root", None), ("ca", "root"), ("sibling", "root"), ("server", "ca"):
        make_certificate(tmp_path, name, issuer)
    with served_api(tmp_path, "http2", "server") as api:
        assert load(source(api)) == BOTH
        with pytest.raises(SourceError, match="its certificate is not trusted"):
            load(source(api, **{"certificate-authority": "sibling.crt"}))


@pytest.mark.parametrize("written", ["HTTPS://{}", "{}", " https://{}/\n", "https://someone:secret@{}/k8s/c-1"])
def test_ways_to_write_the_server(api, written):
    api.token = "mine"
    assert load(source(api, {"token": "mine"}, server=written.format(api.front.url.partition("//")[2]))) == BOTH


def test_a_name_and_a_password(api):
    load(source(api, {"username": "Aladdin", "password": "open sesame"}))
    assert api.last_headers["list"]["Authorization"] == "Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="


@pytest.mark.parametrize("api", PROTOCOLS, indirect=True)
def test_impersonation(api):
    load(source(api, {"as": "jane", "as-groups": ["ops"], "as-user-extra": {"example.test/scope": ["view"]}}))
    sent = [api.last_headers["list"][f"Impersonate-{it}"] for it in ("User", "Group", "Extra-example.test%2fscope")]
    assert sent == ["jane", "ops", "view"]


def test_a_token_file_is_read_again_before_the_server_refuses_it(api, monkeypatch):
    monkeypatch.setattr(credentials, "_REREAD_SECONDS", 0)
    (api.directory / "token").write_text("first")
    with follow(api, {"tokenFile": "token"}):
        await_watches(api)
        (api.directory / "token").write_text("second")
        api.end_watches()
        eventually(lambda: api.last_headers["watch"]["Authorization"], "Bearer second")


def test_no_token_is_sent_over_plain_http(api):
    load(source(api, {"token": "mine"}, server=api.url))
    assert "Authorization" not in api.last_headers["list"]


@pytest.mark.parametrize("way", ["tokenFile", "plugin", "in a Pod", "in a Pod with --master"])
def test_a_token_that_rotates(api, way, monkeypatch):
    token = api.directory / "token"
    api.token = "first"
    token.write_text("first\n")
    monkeypatch.setattr(access, "SERVICE_ACCOUNT", api.directory)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", api.front.url.rpartition(":")[2])
    if way == "tokenFile":
        made = source(api, {"tokenFile": "token"})
    elif way == "plugin":
        made = source(api, plugin(f"""printf '{{"status":{{"token":"%s"}}}}' $(cat {token})"""))
    else:
        made = ApiSource(settings(master=api.front.url if "master" in way else ""))
    with Following(made) as following:
        await_watches(api)
        token.write_text("second\n")
        api.token = "second"
        api.end_watches()
        api.put(C)
        eventually(following.services, {"a", "b", "c"})
    assert connection_count(api) == 1


def test_a_plugin_is_told_of_the_cluster_and_runs_once(api):
    script = f"""echo "$KUBERNETES_EXEC_INFO" >> {api.directory}/told; echo '{{"status":{{"token":"it"}}}}'"""
    extensions = [{"name": "client.authentication.k8s.io/exec", "extension": {"audience": "us"}}]
    load(source(api, plugin(script, provideClusterInfo=True), extensions=extensions))
    assert json.loads((api.directory / "told").read_text())["spec"]["cluster"] == {
        "server": api.front.url,
        "certificate-authority-data": base64.b64encode((api.directory / "ca.crt").read_bytes()).decode(),
        "config": {"audience": "us"},
    }


@pytest.mark.parametrize(
    ("user", "cluster", "message"),
    [
        ({"token": "a\r\nHost: elsewhere"}, {}, "characters that a header cannot hold"),
        ({"tokenFile": "absent"}, {}, "/absent: No such file"),
        ({"client-certificate": "ca.crt"}, {}, "not an unencrypted pair in PEM"),
        ({"client-certificate-data": "ab\N{SNOWMAN}"}, {}, "client-certificate-data is not base64"),
        (plugin("exit 3"), {}, "exec plugin sh failed: exit status 3"),
        (plugin("yes"), {}, "printed more than 1 MiB"),
        (plugin("""echo '{"status": {}}'"""), {}, "neither a token nor a certificate"),
        (plugin("", command="./absent", installHint="Ask\nBob"), {}, "absent is not installed: Ask Bob"),
        ({"auth-provider": {"name": "oidc"}}, {}, "auth-provider is not supported"),
        ({}, {"certificate-authority": "ca.key"}, "certificate-authority is not a certificate"),
        ({}, {"certificate-authority": "/dev/null"}, "certificate-authority is empty"),
        ({}, {"tls-server-name": ".odd"}, "is not a host name"),
        ({}, {"server": "https://a..test"}, "not an http or https URL"),
        ({}, {"server": ""}, "names no cluster with a server"),
        ({}, {"server": "ftp://127.0.0.1"}, "not an http or https URL"),
        ({}, {"server": "https://me:secret@127.0.0.1:99999"}, "address '127.0.0.1:99999' is not"),
    ],
)
def test_unusable_credentials_are_reported(api, user, cluster, message):
    with pytest.raises((ConfigError, SourceError), match=message):
        load(source(api, user, **cluster))
