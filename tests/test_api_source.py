"""Listing and watching, against a server that misbehaves on demand."""

import json
import random
import time

import pytest
import uvloop

from support.manifests import service, service_cidr
from support.scripted_api import TOO_NEW, error_event, raw, silence, status
from support.served_api import PROTOCOLS, A, B, C, await_watches, cut, follow, load, served_api, source, warnings_in
from support.tracking import tracked
from support.waiting import eventually
from vipline.errors import SourceError
from vipline.sources.api import backoff, client, reflector

OK = b"HTTP/1.1 200 OK\r\n"
over_both_protocols = pytest.mark.parametrize("api", PROTOCOLS, indirect=True)


@pytest.fixture
def api(request, tmp_path):
    with served_api(tmp_path, getattr(request, "param", "http2")) as server:
        yield server


@pytest.fixture
def following(api):
    with follow(api) as running:
        await_watches(api)
        yield running


def expire(api):
    api.forget_history()
    api.send_raw("services", error_event(410))


@over_both_protocols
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


def test_headless_services_and_their_slices_are_not_asked_for(api, following):
    for verb in "list", "watch":
        assert api.seen("services", verb)[0]["fieldSelector"] == "spec.clusterIP!=None"
        assert "labelSelector" not in api.seen("services", verb)[0]
        assert api.seen("endpointslices", verb)[0]["labelSelector"] == "!service.kubernetes.io/headless"


@pytest.mark.parametrize("verb", ["list", "watch"])
def test_a_server_that_refuses_the_field_selector_is_asked_without_it(api, caplog, verb):
    """A watch is the first to be refused where a balancer has servers of two releases behind it."""
    refusal = status(400, {"message": '"spec.clusterIP" is not a known field selector'})
    api.faults["services", verb].append(refusal)
    with follow(api) as following:
        await_watches(api)
        api.put(C)
        eventually(following.services, {"a", "b", "c"})
    assert ["fieldSelector" in it for it in api.seen("services", verb)] == [True, False]
    api.faults["services", "list"].append(refusal)
    assert (load(source(api)), warnings_in(caplog)) == ({"a", "b", "c"}, [])


@over_both_protocols
def test_a_large_list_comes_compressed_unless_the_kubeconfig_says_not(api):
    api.put(*(service(f"s{number}", "10.96.0.1") for number in range(4000)), quietly=True)
    assert len(load(source(api))) == 4002
    compressed, api.list_bytes = api.list_bytes, 0
    assert len(load(source(api, **{"disable-compression": True}))) == 4002
    assert api.list_bytes > max(10 * compressed, 1 << 20)  # That is more than one stream's window, too.
    tracker = tracked()
    uvloop.run(source(api, **{"disable-compression": True}).load(tracker))  # The daemon's loop pauses reading itself.
    assert len(tracker.services()) == 4002


def test_nothing_is_complete_until_every_list_is(api):
    api.faults["endpointslices", "list"] += [status(500), status(403), status(429, Retry_After=1)]
    with follow(api) as following:
        eventually(lambda: len(api.seen("endpointslices", "list")), 3)
        assert not following.complete.is_set()
        eventually(following.complete.is_set)


def test_what_only_a_broken_first_list_had_is_gone_when_it_is_complete(api):
    api.faults["services", "list"].append(raw(OK + b"\r\n" + json.dumps({"items": [C, A]}).encode()[:-9]))
    with follow(api) as following:
        eventually(following.complete.is_set)
        assert following.services() == {"a", "b"}


def test_an_expired_page_token_starts_the_list_again_without_pages(api):
    api.page_size = 1
    api.faults["services", "list"] += [None, status(410)]
    assert load(source(api)) == {"a", "b"}
    assert "limit" not in api.seen("services", "list")[-1]


@pytest.mark.parametrize("fault", [status(503), raw(OK + b"Content-Length: 99\r\n\r\n{")])
def test_a_list_goes_on_from_the_page_that_failed(api, fault):
    api.page_size = 1
    api.faults["services", "list"] += [None, fault]
    with follow(api) as following:
        eventually(following.complete.is_set)
        assert following.services() == {"a", "b"}
    assert [query.get("continue") for query in api.seen("services", "list")] == [None, "1", "1"]


@pytest.mark.parametrize("fault", [status(429, Retry_After=1), status(429, {"details": {"retryAfterSeconds": 1}})])
def test_retry_after_is_obeyed_in_the_middle_of_a_list(api, fault, monkeypatch):
    monkeypatch.setattr(backoff, "MAX_DELAY", 0.1)
    api.page_size = 1
    api.faults["services", "list"] += [None, fault]
    assert load(source(api)) == {"a", "b"}
    assert [query.get("continue") for query in api.seen("services", "list")] == [None, "1", "1"]
    times = [at for at, request in zip(api.request_times, api.requests, strict=True) if request[0] == "services"]
    assert times[2] - times[1] >= 1


@pytest.mark.parametrize("fault", [status(429, Retry_After=3600), status(500)])
def test_a_command_that_lists_once_does_not_wait_long(api, fault):
    api.faults["services", "list"].append(fault)
    with pytest.raises(SourceError, match=r"cannot read services from https://.*: \d+ scripted"):
        load(source(api))


def test_a_watch_that_ends_goes_on_from_its_bookmark_without_a_list(api, following):
    api.send_raw("services", b'{"type":"BOOKMARK","object":{"metadata":{"resourceVersion":"77"}}}\n')
    api.end_watches()
    eventually(lambda: api.seen("services", "watch")[-1]["resourceVersion"], "77")
    assert len(api.seen("services", "list")) == 1


@over_both_protocols
@pytest.mark.parametrize(
    "fault",
    [None, status(503), status(403), status(401), raw(b"junk\r\n\r\n"), raw(OK + b"\r\n" + error_event(500))],
)
def test_after_a_failure_the_watch_is_resumed_and_misses_no_deletion(api, following, fault):
    api.faults["services", "watch"].append(fault)
    cut(api)
    api.delete(A)
    eventually(following.services, {"b"})
    assert [verb for _, verb, _ in api.requests].count("list") == 4


GARBLED = [
    b"not json\n",
    b'{"type":"SURPRISE","object":{}}\n',
    b'{"type":"ADDED","object":null}\n',
    b'{"type":"ERROR","object":[]}\n',
    b'{"type":"ADDED","object":{"metadata":{"name":"\xff"}}}\n',
    b'{"type":"ADDED","object":' + b"[" * 100_000 + b"\n",
]


@pytest.mark.parametrize("event", [*GARBLED, b'{"type":"ADDED","obj'], ids=lambda event: repr(event[:40]))
def test_an_event_that_was_garbled_on_the_way_is_asked_for_again(api, following, event):
    api.send_raw("services", event)
    api.send_raw("services", None)
    api.delete(A)
    eventually(following.services, {"b"})
    assert len(api.seen("services", "list")) == 1


def test_an_event_that_is_garbled_every_time_is_passed_by_a_list(api, following):
    api.history.append(("services", b"not json\n"))
    api.send_raw("services", b"not json\n")
    api.delete(A)
    eventually(following.services, {"b"})
    assert len(api.seen("services", "list")) == 2


@pytest.mark.parametrize("as_event", [True, False])
def test_a_version_that_is_too_old_gets_one_list_from_the_cache(api, following, as_event, caplog):
    api.put(C)
    eventually(following.services, {"a", "b", "c"})
    api.delete(A, quietly=True)
    api.faults["services", "watch"] += [] if as_event else [status(410)]
    api.send_raw("services", error_event(410) if as_event else None)
    eventually(following.services, {"b", "c"})
    _, again = api.seen("services", "list")
    del again["fieldSelector"]
    assert again == {"resourceVersion": str(api.version), "resourceVersionMatch": "NotOlderThan"}
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("event", "list_fault"),
    [
        (error_event(504, **TOO_NEW), None),
        (error_event(504, message="Timeout: Too large resource version: 9, current: 1"), None),
        (error_event(410), status(410)),
        (error_event(410), status(504, TOO_NEW)),
    ],
)
def test_a_version_that_the_server_cannot_list_at_gets_its_newest_state(api, following, event, list_fault):
    api.delete(A, quietly=True)
    api.faults["services", "list"].append(list_fault)
    api.send_raw("services", event)
    eventually(following.services, {"b"})
    assert "resourceVersion" not in api.seen("services", "list")[-1]


@pytest.mark.parametrize("was_restored", [True, False])
def test_a_watch_that_stays_quiet_after_a_failure_has_its_version_checked(api, following, was_restored, monkeypatch):
    monkeypatch.setattr(reflector, "BOOKMARK_SECONDS", 0.5)
    api.put(C)
    eventually(following.services, {"a", "b", "c"})
    if was_restored:
        api.history.clear()
        api.delete(C, quietly=True)
    cut(api)
    eventually(lambda: len(api.seen("services", "peek")) == 1 and bool(api.watches["services"]))
    assert following.services() == ({"a", "b"} if was_restored else {"a", "b", "c"})
    assert len(api.seen("services", "list")) == 1 + was_restored


def test_the_time_of_a_new_list_is_spread_by_the_size_of_the_last():
    assert [backoff.relist_window(size) for size in (0, 2_000_000, 10**9)] == [0.5, 3.5, 30]


def test_changes_keep_coming_while_a_large_list_waits_for_its_turn(api, following, monkeypatch):
    monkeypatch.setattr(reflector, "WATCH_AHEAD_SECONDS", 0.1)
    monkeypatch.setattr(reflector, "relist_window", lambda _: 3)
    monkeypatch.setattr(random, "uniform", lambda _, highest: highest)
    api.delete(A, quietly=True)
    api.faults["services", "list"] += [status(503)] * 1000  # So only a watch can bring the next change.
    expire(api)
    eventually(lambda: len(api.seen("services", "watch")), 2)
    api.put(C)
    eventually(following.services, {"a", "b", "c"})
    api.faults.clear()
    eventually(following.services, {"b", "c"})
    assert api.seen("services", "list")[-1]["resourceVersion"] == str(api.version)


@pytest.mark.parametrize("api", ["http1"], indirect=True)
@pytest.mark.parametrize(
    "fault",
    [
        status(503),
        raw(b""),
        raw(OK + b"Content-Length: 99\r\n\r\n{"),
        raw(OK + b"Content-Encoding: gzip\r\n\r\n{}"),
        raw(OK + b"\r\n{}"),
        raw(OK + b'\r\n{"metadata":{},"items":[]}'),
        raw(OK + b"\r\n" + json.dumps({"items": [service("half", "10.96.0.1"), A]}).encode()[:-9]),
        silence,
    ],
)
def test_a_bad_list_changes_nothing(api, following, fault, monkeypatch):
    monkeypatch.setattr(client, "HTTP1_SILENCE_SECONDS", 1)
    api.faults["services", "list"].append(fault)
    api.put(C, quietly=True)
    expire(api)
    eventually(following.services, {"a", "b", "c"})
    assert (following.tracker.event_counts["Service"], len(api.faults["services", "list"])) == (3, 0)


def test_an_object_that_cannot_be_read_stays_as_it_was_and_blocks_no_other(api, following, caplog):
    api.put(A | {"spec": {"ports": "many"}}, C)
    eventually(following.services, {"a", "b", "c"})
    api.delete(B, quietly=True)
    expire(api)
    eventually(following.services, {"a", "c"})
    assert "Service default/a is left as it was" in caplog.text


def test_a_cluster_without_service_cidrs_is_served(api):
    api.faults["servicecidrs", "list"].append(status(404))
    with follow(api) as following:
        eventually(following.complete.is_set)
        time.sleep(0.5)
        assert following.source.status.is_reachable
    assert len(api.seen("servicecidrs", "list")) == 1


def test_a_later_403_is_a_server_that_is_starting_and_not_an_absent_resource(api):
    api.put(service_cidr("10.96.0.0/16"))
    with follow(api) as following:
        eventually(lambda: len(api.watches["servicecidrs"]), 1)
        api.faults["servicecidrs", "watch"].append(status(403))
        api.end_watches()
        api.put(service_cidr("10.97.0.0/16"))
        eventually(lambda: list(map(str, following.tracker.route_ranges)), ["10.97.0.0/16"])
    assert len(api.seen("servicecidrs", "list")) == 1


def test_a_refusal_of_pods_says_what_is_needed(api):
    api.faults["pods", "list"].append(status(403))
    with follow(api, watch_pods=True) as following:
        eventually(lambda: "--watch-pods needs list and watch on pods" in str(following.error()))
