"""How many connections the client makes, and what it does when they fail."""

import asyncio
import contextlib
import logging
import socket
import threading
import time
from itertools import pairwise

import pytest

from support.following import Following
from support.manifests import endpoint_slice
from support.scripted_api import ScriptedApi, silence
from support.served_api import (
    PROTOCOLS,
    A,
    C,
    await_watches,
    connection_count,
    cut,
    follow,
    load,
    served_api,
    source,
    warnings_in,
)
from support.tracking import settings, tracked
from support.waiting import eventually
from vipline.errors import SourceError
from vipline.sources.api import ApiSource, backoff, client
from vipline.sources.api.events import Event
from vipline.sources.api.transport import dialer, http2

over_both_protocols = pytest.mark.parametrize("api", PROTOCOLS, indirect=True)


@pytest.fixture
def api(request, tmp_path):
    with served_api(tmp_path, getattr(request, "param", "http2")) as server:
        yield server


@pytest.mark.parametrize(
    ("api", "most", "seconds"), [("http1", 4, range(24, 29)), ("http2", 1, range(300, 600))], indirect=["api"]
)
def test_a_watch_that_ends_needs_no_new_connection(api, most, seconds):
    with follow(api):
        await_watches(api)
        api.end_watches()
        eventually(lambda: [verb for _, verb, _ in api.requests].count("watch"), 8)
    assert connection_count(api) == most
    assert all(int(query["timeoutSeconds"]) in seconds for _, verb, query in api.requests if verb == "watch")


def test_http2_can_be_turned_off(api, monkeypatch):
    monkeypatch.setenv("DISABLE_HTTP2", "1")
    with served_api(api.directory, "http1") as plain:
        plain.tls.set_alpn_protocols(["h2", "http/1.1"])
        assert load(source(plain)) == {"a", "b"}


def test_a_silent_connection_is_found_within_35_seconds():
    assert http2.QUIET_SECONDS + http2.PING_SECONDS < 35
    assert max(client.HTTP1_WATCH_SECONDS) < client.HTTP1_SILENCE_SECONDS < 35


def test_pings_keep_a_quiet_connection_and_find_a_silent_one(api, monkeypatch, caplog):
    monkeypatch.setattr(http2, "QUIET_SECONDS", 0.1)
    with follow(api) as following:
        await_watches(api)
        since, pings = time.time(), api.front.pings
        eventually(lambda: api.front.pings > pings + 3)
        assert (connection_count(api), following.source.status.last_contact > since) == (1, True)
        monkeypatch.setattr(http2, "PING_SECONDS", 0.5)
        eventually(lambda: api.front.pings > pings + 6)
        api.front.tell_links("freeze")
        api.put(C)
        eventually(following.services, {"a", "b", "c"})
    assert "the server was silent" in warnings_in(caplog)[0]
    assert len(api.seen("services", "list")) == 1


@pytest.mark.parametrize("api", ["http1"], indirect=True)
def test_a_silent_http1_watch_is_resumed(api, monkeypatch):
    monkeypatch.setattr(client, "HTTP1_SILENCE_SECONDS", 1)
    api.faults["services", "watch"].append(silence)
    with follow(api) as following:
        eventually(lambda: bool(api.seen("services", "watch")))
        api.put(C)
        eventually(following.services, {"a", "b", "c"})


@pytest.mark.parametrize("api", ["http1"], indirect=True)
def test_a_connection_that_the_server_closes_after_each_response_is_no_failure(api):
    def answer_and_close(handler):
        handler.reply(200, {"metadata": {"resourceVersion": "1", "continue": "1"}, "items": [A]})
        handler.close_connection = True

    api.faults["services", "list"] += [answer_and_close] * 10
    assert load(source(api)) == {"a", "b"}


def test_after_goaway_open_watches_go_on_and_new_ones_move(api, caplog):
    with follow(api) as following:
        await_watches(api)
        (old,) = api.front.links
        api.front.tell_links("go_away")
        api.put(C)
        eventually(following.services, {"a", "b", "c"})
        assert connection_count(api) == 1
        api.end_watches()
        api.delete(A)
        eventually(following.services, {"b", "c"})
        eventually(lambda: old in api.front.links, False)
    assert (connection_count(api), warnings_in(caplog)) == (2, [])


@pytest.mark.parametrize("setting", [{"always_goes_away": True}, {"most_streams": 2}], ids=str)
def test_a_server_that_takes_few_requests_on_a_connection_gets_more_connections(api, setting):
    vars(api.front).update(setting)
    assert load(source(api)) == {"a", "b"}
    with follow(api) as following:
        await_watches(api)
        api.put(C)
        eventually(following.services, {"a", "b", "c"})


def test_garbage_in_place_of_http2_costs_only_the_connection(api):
    with follow(api) as following:
        await_watches(api)
        api.front.tell_links("send_raw", b"\0\0\1\6\0\0\0\0\0!")  # This is a PING of the wrong length.
        api.put(C)
        eventually(following.services, {"a", "b", "c"})
    assert connection_count(api) == 2


def test_a_list_that_is_not_being_read_holds_up_no_watch_and_fills_no_memory(api):
    api.put(*(endpoint_slice(f"s{number}", ["10.244.2.31"] * 20) for number in range(1500)), quietly=True)
    made = source(api, **{"disable-compression": True}).client

    async def watch_beside_a_list():
        watch = {"watch": "true", "resourceVersion": "1"}
        async with made.session(set), made.request("GET", "/endpointslices", {}) as listing:
            async with made.request("GET", "/services", watch) as events:
                await asyncio.sleep(0.5)
                api.put(C)
                assert b"MODIFIED" in await events.read()
            assert sum(size for _, size in listing._exchange._frames) <= http2.STREAM_WINDOW
            size = 0
            while chunk := await listing.read():
                size += len(chunk)
            return size

    assert asyncio.run(watch_beside_a_list()) == api.list_bytes > 3 * http2.STREAM_WINDOW


def test_an_outage_is_one_line_and_one_series_of_attempts(api, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(backoff, "MAX_DELAY", 0.4)
    with follow(api) as following:
        await_watches(api)
        api.front.is_down = True
        cut(api)
        api.delete(A)
        eventually(lambda: connection_count(api) > 6)
        assert following.services() == {"a", "b"}
        api.front.is_down = False
        eventually(following.services, {"b"})
        eventually(lambda: f"following {api.front.url} again" in caplog.text)
    # Four resources that each tried by themselves would make these attempts in a quarter of the time.
    assert sum(later - earlier for earlier, later in pairwise(api.front.attempt_times[1:7])) > 0.7
    assert 1 <= len(warnings_in(caplog)) <= 2  # The kernel reports the refusal as a reset or as a close.
    assert [verb for _, verb, _ in api.requests].count("list") == 4


def test_delays_double_up_to_five_seconds():
    delays = backoff.Backoff(0.5)
    assert all(highest / 2 <= delays.next() <= highest for highest in (0.5, 1, 2, 4, 5, 5))


def test_the_status_follows_a_server_that_is_killed_and_comes_back(caplog):
    with contextlib.ExitStack() as first_life:
        api = first_life.enter_context(ScriptedApi())
        made = ApiSource(settings(master=api.url))
        assert made.status[1:] == (None, None)
        with Following(made):
            await_watches(api)
            assert (made.status.is_reachable, made.status.failure) == (True, None)
            first_life.close()
            eventually(lambda: str(made.status.failure).endswith(f"from {api.url}: connection refused"))
            down = made.status
            assert not down.is_reachable
            with ScriptedApi(port=api.server_port):
                eventually(lambda: made.status.is_reachable)
                assert (made.status.failure, made.status.last_contact > down.last_contact) == (None, True)
    assert sum("connection refused; the rules stay" in line for line in warnings_in(caplog)) == 1


def test_the_status_shows_a_lost_connection_before_any_retry(api, monkeypatch):
    monkeypatch.setattr(backoff.Backoff, "next", lambda *_: 3600)
    with follow(api) as following:
        await_watches(api)
        cut(api)
        eventually(lambda: following.source.status.is_reachable, False)


@over_both_protocols
def test_refused_credentials_are_one_line_and_no_contact(api, caplog):
    api.token = "another"
    with follow(api, {"token": "mine"}) as following:
        eventually(lambda: len(api.requests) >= 12)
        assert following.source.status.last_contact is None
    (line,) = warnings_in(caplog)
    assert "the credentials were refused (401 scripted)" in line


def test_an_error_page_of_a_balancer_is_named_by_its_status(api):
    api.faults["services", "list"].append(lambda handler: handler.reply(502, b"<html>\n" * 100_000))
    with pytest.raises(SourceError, match=r": 502 Bad Gateway$"):
        load(source(api))


@pytest.fixture
def names(monkeypatch):
    """What each name resolves to. No other name is looked up."""
    names, real = {}, socket.getaddrinfo

    def resolve(host, port, *arguments, **options):
        host = host.decode() if isinstance(host, bytes) else host
        if host.endswith(".test") and host not in names:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return [info for address in names.get(host, [host]) for info in real(address, port, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return names


@over_both_protocols
@pytest.mark.parametrize("first", ["refuses", "drops", "accepts and is silent"])
def test_a_dead_first_address_is_passed_over(api, names, first, monkeypatch):
    monkeypatch.setattr(dialer, "HANDSHAKE_SECONDS", 1.5 if "silent" in first else 7)
    names["api.test"], port = ["127.0.0.2", "127.0.0.1"], int(api.front.url.rpartition(":")[2])
    with contextlib.ExitStack() as stack:
        if first != "refuses":
            stack.enter_context(socket.create_server(("127.0.0.2", port), backlog=0))
        if first == "drops":  # A full queue makes the kernel ignore further SYNs.
            stack.enter_context(socket.create_connection(("127.0.0.2", port)))
        assert load(source(api, server=f"https://api.test:{port}")) == {"a", "b"}


def test_a_name_that_does_not_resolve_is_reported(api, names):
    with pytest.raises(SourceError, match=r"cannot resolve api\.test: Name or service not known"):
        load(source(api, server="https://api.test"))


def test_a_name_server_that_hangs_does_not_hold_up_a_stop(api, monkeypatch):
    asked, answered = threading.Event(), threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: (asked.set(), answered.wait()))

    async def start_and_stop():
        loading = asyncio.create_task(source(api, server="https://api.test").load(tracked()))
        await asyncio.to_thread(asked.wait)
        return loading.cancel()

    assert asyncio.run(start_and_stop())
    answered.set()


@pytest.mark.parametrize("way", ["load", "follow"])
def test_the_sink_learns_every_address_before_any_is_connected_to(api, names, way, monkeypatch):
    told = []
    monkeypatch.setattr(type(tracked()), "set_api_addresses", lambda _, it: told.append((it, connection_count(api))))
    names["api.test"] = ["127.0.0.1", "127.0.0.3"]
    made = source(api, server=api.front.url.replace("127.0.0.1", "api.test"))
    if way == "load":
        load(made)
    else:
        with Following(made):
            await_watches(api)
            names["api.test"] = ["127.0.0.4", "127.0.0.1"]
            cut(api)
            eventually(lambda: told[1:2], [({"127.0.0.4", "127.0.0.1"}, 1)])
    assert told[0] == ({"127.0.0.1", "127.0.0.3"}, 0)


@over_both_protocols
def test_an_event_is_posted(api):
    made = source(api)

    async def post():
        async with made.client.session(set):
            await made.post_event(Event("Warning", "Because", "Listen", "\N{SNOWMAN}" * 5000, "shop/web"))

    asyncio.run(post())
    (event,) = api.seen("events", "create")
    assert (event["regarding"]["name"], made.client.request_counts) == ("web", {("201", "POST"): 1})
    assert len(event["note"].encode()) <= 1024
