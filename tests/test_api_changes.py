"""The server is unhealthy, moves, or gets a new CA."""

import json
import socket

import pytest

from support.certificates import kubeconfig, make_bare_certificate
from support.following import Following
from support.scripted_api import ScriptedApi, status
from support.served_api import (
    PROTOCOLS,
    C,
    await_watches,
    connection_count,
    follow,
    load,
    served_api,
    source,
    warnings_in,
)
from support.tracking import settings
from support.waiting import eventually
from vipline.errors import SourceError
from vipline.sources.api import ApiSource, backoff, kubeconfig_watch

BOTH = {"a", "b"}


@pytest.fixture(autouse=True)
def _hurry(monkeypatch):
    monkeypatch.setattr(kubeconfig_watch, "CHECK_SECONDS", 0.02)
    monkeypatch.setattr(backoff, "MAX_DELAY", 0.02)


@pytest.mark.parametrize(("errors", "connections"), [(2, 1), (3, 2), (23, 5)])
def test_repeated_server_errors_get_a_new_connection_less_and_less_often(tmp_path, errors, connections):
    with served_api(tmp_path, "http2") as api:
        api.faults["services", "watch"].extend([status(503)] * errors)
        with follow(api):
            await_watches(api)
            assert connection_count(api) == connections


def test_the_address_of_an_unhealthy_server_is_tried_last(monkeypatch):
    with ScriptedApi() as sick, ScriptedApi(address="127.0.0.2", port=sick.server_port) as well:
        found = [socket.getaddrinfo(*it.server_address, type=socket.SOCK_STREAM)[0] for it in (sick, well)]
        monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: found)
        sick.faults["services", "list"].extend([status(500)] * 10_000)
        well.put(C)
        with Following(ApiSource(settings(master=f"http://api.test:{sick.server_port}"))) as following:
            eventually(following.services, {"c"})


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_new_server_in_the_kubeconfig_is_followed_and_listed_afresh(tmp_path, protocol):
    (directory := tmp_path / "new").mkdir()
    with served_api(tmp_path, protocol) as old, served_api(directory, protocol) as new, follow(old) as following:
        await_watches(old)
        # Its versions are those of the old server, so a watch would see nothing amiss.
        new.objects["services"].clear()
        new.put(C, quietly=True)
        moved = kubeconfig(new.front.url, **{"certificate-authority": "new/ca.crt"})
        (tmp_path / "kubeconfig").write_text(json.dumps(moved))
        eventually(following.services, {"c"})
        await_watches(new)
        assert new.front.url in following.source.status.description


def test_a_broken_kubeconfig_changes_nothing_and_a_new_token_needs_no_list(tmp_path, caplog):
    path = tmp_path / "kubeconfig"

    def replace(text):
        (tmp_path / "draft").write_text(text)
        (tmp_path / "draft").replace(path)

    with served_api(tmp_path, "http2") as api, follow(api, {"token": "old"}) as following:
        await_watches(api)
        replace("clusters: [")
        eventually(lambda: len(warnings_in(caplog)), 1)
        replace(json.dumps(kubeconfig(api.front.url, {"tokenFile": "token"})))
        eventually(lambda: len(warnings_in(caplog)), 2)
        api.put(C)
        eventually(following.services, BOTH | {"c"})
        assert connection_count(api) == 1
        (tmp_path / "token").write_text("new")
        eventually(lambda: api.last_headers["watch"]["Authorization"], "Bearer new")
        assert len(api.seen("services", "list")) == 1
    assert all("the last good one stays" in it for it in warnings_in(caplog))


def trusting(api, *names):
    (api.directory / "ca.crt").write_text("".join((api.directory / f"{name}.crt").read_text() for name in names))
    return source(api)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_any_of_several_cas_of_one_name_may_have_signed(tmp_path, protocol):
    for name in "old", "new", "other":
        make_bare_certificate(tmp_path, name, "kubernetes")
    make_bare_certificate(tmp_path, "server", "kube-apiserver", issuer="new")
    with served_api(tmp_path, protocol, "server") as api:
        assert load(trusting(api, "old", "new")) == load(trusting(api, "new", "old")) == BOTH
        with pytest.raises(SourceError, match="not trusted: certificate signature failure"):
            load(trusting(api, "old", "other"))
        trusting(api, "old", "new")
        with pytest.raises(SourceError, match="not trusted: Hostname mismatch"):
            load(source(api, **{"tls-server-name": "wrong.test"}))


def test_a_certificate_with_its_cas_subject_gets_a_remedy_that_works(tmp_path):
    make_bare_certificate(tmp_path, "authority", "kubernetes")
    make_bare_certificate(tmp_path, "server", "kubernetes", issuer="authority")
    with served_api(tmp_path, "http2", "server") as api:
        with pytest.raises(SourceError, match=r"has its authority's subject.*make that very certificate the"):
            load(trusting(api, "authority"))
        assert load(trusting(api, "server")) == BOTH
