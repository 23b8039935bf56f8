"""`--service-metrics`: every new connection is counted once, for its Service."""

import re

import pytest

from lab import traffic
from lab.network import V4, V6
from lab.proxy import MODES, USERSPACE
from support.manifests import endpoint_slice, service, serving
from support.waiting import eventually

pytestmark = pytest.mark.modes(*MODES)
_LABELS = 'namespace="default",service="(.*)",port="80",protocol="(.*)",outcome="(.*)"'
_SERIES = rf"^vipline_service_connections_total{{{_LABELS}}} (\d+)"


def counts(lab):
    found = re.findall(_SERIES, lab.get("127.0.0.1", 10249, "/metrics").text, re.M)
    return {" ".join(labels): int(count) for *labels, count in found if count != "0"}


def test_connections_are_counted_by_outcome_and_across_changes(lab, mode):
    web = service("web", "10.96.0.1", "fd00:96::1", node_port=30080), endpoint_slice("web", [V6.r])
    others = (
        *serving("empty", "10.96.0.2", []),
        *serving("elsewhere", "10.96.0.3", [V4.r], internalTrafficPolicy="Local"),
    )
    proxy = lab.proxy(mode, "--service-metrics").start()
    proxy.serve(*web, endpoint_slice("web", [V4.r, V4.s]), *others)
    lab.ask("10.96.0.1", times=5)
    lab.ask("fd00:96::1", times=3, origin="node")
    flow = lab.flow("10.96.0.1")
    assert flow() == flow()
    proxy.serve(*web, endpoint_slice("web", [V4.a]), *others)
    lab.ask(V4.node, 30080, origin="outside", times=2)
    lab.ask("10.96.0.2", times=4)
    lab.ask("10.96.0.3", protocol="udp", times=6)
    desired = {"web tcp forwarded": 10, "web udp forwarded": 1, "empty tcp rejected": 4, "elsewhere udp dropped": 6}
    eventually(lambda: counts(lab), desired)
    assert proxy.ask("diff").returncode == 0
    proxy.serve(*others)
    eventually(lambda: counts(lab), {key: count for key, count in desired.items() if not key.startswith("web")})


def test_failed_connections_are_counted_by_reason(lab, mode):
    closed = service("closed", "10.96.0.2"), endpoint_slice("closed", [V4.r], port=9)
    lost, empty = serving("lost", "10.96.0.3", ["10.244.9.9"]), serving("empty", "10.96.0.4", [])
    proxy = lab.proxy(mode, "--service-metrics").start()
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]), *closed, *lost, *empty)
    eventually(
        lambda: "failures_total counter" in lab.get("127.0.0.1", 10249, "/metrics").text.partition("vipline_service")[2]
    )
    lab.ask("10.96.0.1", times=5)
    lab.ask("10.96.0.2", times=3)
    lab.ask("10.96.0.4", times=4)
    expected = {("empty", "no_endpoints"): "4"}
    if mode == USERSPACE:  # The relay accepts the client first, and then has to reset it.
        expected["closed", "reset"] = "3"
    else:
        traffic.dial(lab, "client", "10.96.0.3", 80, "tcp").close()
        lab.sh("conntrack -D -d 10.96.0.3")  # As its expiry would.
        expected |= {("closed", "refused"): "3", ("lost", "unanswered"): "1"}

    def failures():
        series = r'^vipline_service_connection_failures_total{.*service="(\w+)".*reason="(\w+)"} (\d+)'
        found = re.findall(series, lab.get("127.0.0.1", 10249, "/metrics").text, re.M)
        return {(name, reason): count for name, reason, count in found}

    eventually(failures, expected)


def test_it_is_off_by_default(proxy):
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]))
    proxy.lab.ask("10.96.0.1")
    assert "vipline_service_connections_total" not in proxy.lab.get("127.0.0.1", 10249, "/metrics").text
