"""From each earlier release to this one under traffic, and back."""

import pytest

from lab import old_releases
from lab.hammer import hammering
from lab.network import V4, V6
from lab.proxy import IPTABLES_NFT, MODES, NFTABLES, USERSPACE
from support.manifests import endpoint_slice, service, service_cidr, serving
from support.waiting import eventually

pytestmark = pytest.mark.modes(*MODES)
EDGE = {"node_port": 30080, "ingress": ["203.0.113.1"], "loadBalancerSourceRanges": ["192.168.50.0/24"]}
OBJECTS = [
    service_cidr("10.96.0.0/16"),
    *serving("web", "10.96.0.1", [V4.a, V4.r], externalTrafficPolicy="Local", **EDGE),
    service("sticky", "10.96.0.2", "fd00:96::2", sessionAffinity="ClientIP"),
    endpoint_slice("sticky", [f"10.244.2.{n}" for n in range(40, 70)]),
    endpoint_slice("sticky", [f"fd00:244:2::{n}" for n in range(40, 70)]),
    *serving("six", "fd00:96::1", [V6.r]),
]
TARGETS = (
    "10.96.0.1",
    "fd00:96::1",
    ("outside", V4.node, 30080),
    ("outside", "203.0.113.1", 80),
    ("node", "10.96.0.1", 80),
)


@pytest.fixture(params=old_releases.COMMITS)
def releases(request, lab, mode):
    old, new = lab.proxy(mode), lab.proxy(mode)
    old.program = old_releases.install(request.param)
    return old, new


def sticky_choices(lab, times):
    origins = "client", "pod-b", "outside", "node"
    return [lab.reached(it, origin=origin, times=times) for it in ("10.96.0.2", "fd00:96::2") for origin in origins]


@pytest.mark.beyond(USERSPACE, "keep connections across a restart")
def test_an_upgrade_fails_no_connection_and_moves_no_flow_and_no_client(lab, releases):
    old, new = releases
    old.start().serve(*OBJECTS)
    flows = [lab.flow("10.96.0.1", 80, protocol) for protocol in ("tcp", "udp") for _ in range(4)]
    before, chosen = [flow() for flow in flows], sticky_choices(lab, times=1)
    with hammering(lab, *TARGETS) as seen:
        old.stop()
        new.start()
    assert seen <= {V4.a, V4.r, V6.r} >= set(before)
    assert [flow() for flow in flows] == before
    assert sticky_choices(lab, times=3) == chosen
    assert new.agrees()


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, USERSPACE)
def test_no_new_connection_fails_from_the_last_release_and_back(lab, mode):
    old, new = lab.proxy(mode), lab.proxy(mode)
    old.program = old_releases.install("0.3.0")
    old.start().serve(*OBJECTS)
    with hammering(lab, *TARGETS) as seen:
        for running, successor in (old, new), (new, old):
            running.stop()
            successor.start()
    assert seen == {V4.a, V4.r, V6.r}
    assert "sync failed" not in old.log() + new.log()


def test_each_release_starts_over_what_the_other_left_and_serves(lab, releases):
    old, new = releases
    # The table that an upgrade took over keeps layout 1's comment, and the first release treats it differently.
    for proxy, address in (new, V4.r), (old, V4.s), (new, V4.r), (old, V4.s):
        proxy.write(*OBJECTS, *serving("moving", "10.96.0.3", [address]))
        proxy.start()
        assert lab.reached("10.96.0.3") | lab.reached("fd00:96::1") == {address, V6.r}
        assert lab.reached("203.0.113.1", origin="outside") == {V4.a}
        proxy.kill()
    assert "sync failed" not in old.log() + new.log()


def test_a_flow_to_a_service_that_went_during_the_upgrade_is_ended(lab, releases):
    old, new = releases
    old.start().serve(*serving("doomed", "10.96.0.1", [V4.r]))
    flow = lab.flow("10.96.0.1")
    assert flow() == V4.r
    old.kill()
    new.write()
    new.start()
    eventually(lambda: flow() == V4.r, False)
