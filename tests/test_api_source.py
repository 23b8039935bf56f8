"""Listing and watching, against a server that misbehaves on demand."""

import json
import time

import pytest

from support.following import Following
from support.manifests import service
from support.scripted_api import ScriptedApi, raw, silence, status
from support.tracking import settings
from support.waiting import eventually
from vipline.sources.api import ApiSource, client
from vipline.sources.api.wire import EventSplitter

A, B, C = (service(name, "10.96.0.1") for name in "abc")
OK = b"HTTP/1.1 200 OK\r\n"


@pytest.fixture
def api():
    with ScriptedApi() as server:
        server.put(A, B)
        yield server


def follow(api, **fields):
    return Following(ApiSource(settings(master=api.url, **fields)))


def watching(api):
    eventually(lambda: bool(api.watches["services"]))


def test_a_paged_list_and_then_one_watch_for_each_resource(api):
    api.page_size = 1
    with follow(api) as following:
        eventually(following.complete.is_set)
        assert following.services() == {"a", "b"}
        api.put(service("new\u0085line", "10.96.0.1"))
        api.delete(A)
        eventually(following.services, {"b", "new\u0085line"})
    first, second = api.seen("services", "list")
    assert (first["resourceVersion"], second["continue"], "resourceVersion" in second) == ("0", "1", False)
    assert [query["allowWatchBookmarks"] for query in api.seen("services", "watch")] == ["true"]
    assert api.seen("nodes", "list")[0]["fieldSelector"] == "metadata.name=node-1"
    assert api.seen("pods", "list") == []


def test_nothing_is_complete_until_every_list_is(api):
    api.faults["endpointslices", "list"] += [status(500), status(403), status(429, Retry_After=1)]
    with follow(api) as following:
        eventually(lambda: len(api.seen("endpointslices", "list")), 3)
        assert not following.complete.is_set()
        eventually(following.complete.is_set)


def test_an_expired_page_token_starts_the_list_again(api):
    api.page_size = 1
    api.faults["services", "list"] += [None, status(410)]
    with follow(api) as following:
        eventually(following.services, {"a", "b"})


def test_a_watch_that_ends_goes_on_from_its_bookmark_without_a_list(api):
    with follow(api):
        watching(api)
        api.send_raw("services", b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"77"}}}\n')
        api.end_watches()
        eventually(lambda: api.seen("services", "watch")[-1]["resourceVersion"], "77")
    assert len(api.seen("services", "list")) == 1


@pytest.mark.parametrize(
    "event",
    [
        b'{"type":"ERROR","object":{"kind":"Status","code":410}}\n',
        b"not json\n",
        b'{"type":"SURPRISE","object":{}}\n',
        b'{"type":"ADDED","object":null}\n',
        b'{"type":"ADDED","object":{"metadata":{"name":"\xff"}}}\n',
        b'{"type":"ADDED","object":' + b"[" * 100_000 + b"\n",
        b'{"type":"ADDED","obj',
    ],
    ids=lambda event: repr(event[:40]),
)
def test_after_a_bad_event_a_new_list_finds_what_was_missed(api, event):
    with follow(api) as following:
        watching(api)
        api.delete(A, quietly=True)
        api.send_raw("services", event)
        api.end_watches()
        eventually(following.services, {"b"})
    assert "resourceVersion" not in api.seen("services", "list")[-1]


@pytest.mark.parametrize(
    "fault",
    [
        status(503),
        status(401),
        raw(b""),
        raw(b"junk\r\n\r\n"),
        raw(OK + b"Content-Length: 99\r\n\r\n{"),
        raw(OK + b"\r\n{}"),
        raw(OK + b'\r\n{"metadata":{},"items":[]}'),
        silence,
    ],
)
def test_a_bad_answer_removes_nothing(api, fault, monkeypatch):
    monkeypatch.setattr(client, "SILENCE_SECONDS", 0.5)  # so each watch goes silent, and a list follows
    with follow(api) as following:
        watching(api)
        api.faults["services", "list"].append(fault)
        api.put(C, quietly=True)
        seen = []
        eventually(
            lambda: seen.append(following.services()) or (seen[-1], len(api.faults["services", "list"])),
            ({"a", "b", "c"}, 0),
        )
        assert all(it >= {"a", "b"} for it in seen)


def test_an_object_that_cannot_be_read_stays_as_it_was_and_blocks_no_other(api, caplog):
    with follow(api) as following:
        watching(api)
        api.put(A | {"spec": {"ports": "many"}}, C)
        eventually(following.services, {"a", "b", "c"})
        api.delete(B, quietly=True)
        api.send_raw("services", b"junk\n")
        eventually(following.services, {"a", "c"})
    assert "Service default/a is left as it was" in caplog.text


def test_a_cluster_without_service_cidrs_is_served(api):
    api.faults["servicecidrs", "list"].append(status(404))
    with follow(api) as following:
        eventually(following.complete.is_set)
        time.sleep(0.5)
    assert len(api.seen("servicecidrs", "list")) == 1


def test_a_refusal_of_pods_says_what_is_needed(api):
    api.faults["pods", "list"].append(status(403))
    with follow(api, watch_pods=True) as following:
        eventually(lambda: "--watch-pods needs list and watch on pods" in str(following.error()))


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_events_are_the_same_however_the_stream_is_cut(size):
    objects = [{"n": "\u2028\u0085\r" * n} for n in range(5)]
    stream = b"".join(
        json.dumps({"type": "ADDED", "object": it}, ensure_ascii=False).encode() + b"\r\n\n" for it in objects
    )
    splitter = EventSplitter()
    events = [event for start in range(0, len(stream), size) for event in splitter.feed(stream[start : start + size])]
    splitter.end()
    assert [json.loads(bytes(event.object)) for event in events] == objects
