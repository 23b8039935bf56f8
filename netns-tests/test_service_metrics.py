"""`--service-metrics`: every new connection is counted once, for its Service."""

import re

import pytest

from lab.network import V4, V6
from lab.proxy import MODES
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


def test_it_is_off_by_default(proxy):
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]))
    proxy.lab.ask("10.96.0.1")
    assert "vipline_service_connections_total" not in proxy.lab.get("127.0.0.1", 10249, "/metrics").text
