"""The node's addresses and families change under a running proxy."""

import pytest

from lab.network import V4, V6
from lab.proxy import NFTABLES
from lab.traffic import REFUSED
from support.manifests import node, serving
from support.waiting import eventually

WEB = serving("web", "10.96.0.1", [V4.r], node_port=30080)


@pytest.mark.flags("--nodeport-addresses=192.168.50.0/24")
def test_node_ports_answer_on_addresses_as_they_come_inside_the_ranges_only(proxy):
    proxy.serve(*WEB)
    proxy.lab.sh("ip address add 192.168.50.3 dev uplink")
    eventually(lambda: proxy.lab.reached("192.168.50.3", 30080, origin="outside"), {V4.r})
    assert proxy.lab.reached("192.168.60.2", 30080, origin="remote") == {REFUSED}
    assert proxy.lab.reached("127.0.0.1", 30080, origin="node") == {REFUSED}
    proxy.lab.sh("ip address del 192.168.50.3/32 dev uplink")
    eventually(proxy.agrees)


@pytest.mark.flags("--nodeport-addresses=primary")
def test_primary_follows_the_node_object(proxy):
    for primary, other in (V4.node, "192.168.60.2"), ("192.168.60.2", V4.node):
        proxy.serve(node(addresses=[primary]), *WEB)
        assert proxy.lab.reached(primary, 30080) == {V4.r}
        assert proxy.lab.reached(other, 30080) == {REFUSED}
    proxy.serve(node(addresses=()), *WEB)
    assert proxy.lab.reached(primary, 30080) == proxy.lab.reached(other, 30080) == {REFUSED}


@pytest.mark.flags("--nodeport-addresses=primary,localhost,fd00:60::/64")
def test_keywords_mix_with_ranges_and_a_mode_without_localhost_says_so(proxy):
    proxy.serve(node(addresses=[V4.node]), *WEB)
    assert proxy.lab.reached(V4.node, 30080) == {V4.r}
    assert proxy.lab.reached("192.168.60.2", 30080) == {REFUSED}
    is_served = proxy.mode.name == "iptables"
    assert proxy.lab.reached("127.0.0.1", 30080, origin="node") == {V4.r if is_served else REFUSED}
    assert ("cannot serve node ports on localhost" in proxy.log()) != is_served


def test_a_host_without_ipv6_serves_ipv4_and_takes_ipv6_up_later(lab, mode):
    lab.sysctl("ipv6/conf/all/disable_ipv6", 1)
    proxy = lab.proxy(mode).start()
    proxy.serve(*WEB, *serving("six", "fd00:96::1", [V6.r]))
    assert lab.reached("10.96.0.1") == {V4.r}
    assert "fd00:96::1 is not served: this host has no IPv6" in proxy.log()
    lab.sysctl("ipv6/conf/all/disable_ipv6", 0)
    eventually(lambda: "fd00:96::1" in lab.kernel_state())
    eventually(proxy.agrees)


@pytest.mark.modes(NFTABLES)
@pytest.mark.flags("--conntrack-udp-timeout=45s", "--conntrack-min=999999")
def test_only_the_namespaces_own_conntrack_settings_are_set(proxy):
    assert proxy.lab.sysctl("netfilter/nf_conntrack_udp_timeout") == "45"
    assert proxy.lab.sysctl("netfilter/nf_conntrack_tcp_timeout_established") == "86400"
    assert proxy.lab.sysctl("netfilter/nf_conntrack_max") != "999999"
