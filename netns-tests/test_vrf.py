"""Node ports on an interface that is in a VRF. Where the host has no IPVS, these run in the guest, which has both."""

import pytest

from lab.network import V4, V6
from lab.proxy import USERSPACE
from lab.traffic import REFUSED
from support.manifests import serving
from support.waiting import eventually

pytestmark = pytest.mark.ipvs
# As the operator of such a node must, it leaks routes between the VRF and the Pods' network.
_INTO_VRF = f"""
ip link add blue up type vrf table 10
ip link set uplink master blue
ip route add {V4.outside} dev uplink table 10
ip route add {V6.outside} dev uplink table 10
ip route add {V4.outside} dev blue
ip route add {V6.outside} dev blue
ip route add {V4.a} dev pod-a table 10
ip route add {V6.a} dev pod-a table 10
"""


def test_node_ports_answer_in_a_vrf_on_the_addresses_that_are_named(lab, mode):
    lab.sysctl("ipv6/conf/uplink/keep_addr_on_down", 1)
    proxy = lab.proxy(mode, "--nodeport-addresses=192.168.50.0/25,fd00:50::2/128").start()
    local = {"externalTrafficPolicy": "Local", "healthCheckNodePort": 30090, "ingress": ["203.0.113.1"]}
    proxy.serve(
        *serving("four", "10.96.0.1", [V4.a], node_port=30080),
        *serving("six", "fd00:96::1", [V6.a], node_port=30080),
        *serving("local", "10.96.0.2", [V4.a], node_port=30081, **local),
    )
    lab.sh(_INTO_VRF)
    lab.sh("ip address add 192.168.50.200 dev uplink")
    if mode == USERSPACE:
        lab.sysctl("ipv4/tcp_l3mdev_accept", 1)
    for at in V4, V6:
        eventually(lambda at=at: lab.reached(at.node, 30080, origin="outside", times=2), {at.a}, seconds=5)
    assert lab.reached(V4.node, 30081, origin="outside", times=2) == {V4.a}
    assert lab.reached("192.168.50.200", 30080, origin="outside", times=2) == {REFUSED}
    eventually(lambda: lab.status(V4.node, 30090, origin="outside"), 200, seconds=3)
