"""The log's lines about Services, and what `status SERVICE` remembers."""

import logging

from support.manifests import annotated, endpoint_slice, serving
from support.tracking import feed, tracked
from vipline.daemon.history import EVENTS_PER_SERVICE, History
from vipline.daemon.sync.observer import SyncReport

A, R = "10.244.1.11", "10.244.2.31"


def following(*objects):
    tracker = tracked(*objects)
    history = History(tracker)

    def sync(*changed):
        for obj in changed:
            feed(tracker, obj)
        changes = tracker.collect().changes
        history.synced(SyncReport(tracker.ruleset, changes, {}, [], None, 0))

    sync()
    return history, sync


def test_one_line_names_a_service_that_loses_its_last_endpoint_or_gets_one_back(caplog):
    caplog.set_level(logging.INFO)
    _, sync = following(*serving("web", "10.96.0.1", [A, R], node_port=30080, externalTrafficPolicy="Local"))
    for endpoints in [R], [], [A], [A, R]:
        sync(endpoint_slice("web", endpoints))
    assert caplog.messages == [
        "Service default/web has lost its last endpoint on this node, for outside clients",
        "Service default/web has lost its last endpoint here, for port 80/tcp, 80/udp",
        "Service default/web has an endpoint here again, for port 80/tcp, 80/udp",
    ]


def test_a_port_range_is_logged_as_a_range(caplog):
    web, its_slice = serving("web", "10.96.0.1", [R], protocols=["UDP"])
    _, sync = following(annotated(web, port_range="udp=80-1000"), its_slice)
    sync(endpoint_slice("web", []))
    assert caplog.messages == ["Service default/web has lost its last endpoint here, for port 80-1000/udp"]


def test_a_service_that_flaps_floods_neither_the_log_nor_the_memory(caplog):
    caplog.set_level(logging.INFO)
    history, sync = following(*serving("web", "10.96.0.1", [R], protocols=["TCP"]))
    for turn in range(200):
        sync(endpoint_slice("web", [R] * (turn % 2)))
    events = [text for _, text in history.events["default/web"]]
    assert (len(caplog.messages), len(events)) == (30, EVENTS_PER_SERVICE)
    assert events[-2:] == ["default/web:80 now refuses all connections", "default/web:80 now serves, with 1 endpoint"]
