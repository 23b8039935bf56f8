"""Another program has put a client's flows in a conntrack zone."""

from lab import traffic
from lab.network import V4, V6
from support.manifests import endpoint_slice, service
from support.waiting import eventually

BOTH = V4, V6
# Pod a has a zone for both directions, Pod b one for the original direction, and the client one for replies.
ZONES = "".join(
    f"""
table {ip} zones {{
    chain sort {{
        meta l4proto != {{ tcp, udp }} accept
        {ip} saddr {at.a} ct zone set 7
        {ip} daddr {at.a} ct zone set 7
        {ip} saddr {at.b} ct original zone set 8
        {ip} saddr {at.client} ct reply zone set 9
        {ip} daddr {at.client} ct reply zone set 9
    }}
    chain in {{ type filter hook prerouting priority -300; jump sort; }}
    chain out {{ type filter hook output priority -300; jump sort; }}
}}
"""
    for ip, at in (("ip", V4), ("ip6", V6))
)


def test_flows_in_zones_are_served_and_follow_their_service(lab, mode):
    def web(name, last, *addresses):
        return [
            service(name, *(at.cluster + last for at in BOTH)),
            *(endpoint_slice(name, [address]) for address in addresses),
        ]

    lab.sh("nft -f -", stdin=ZONES)
    proxy = lab.proxy(mode)
    proxy.write(*web("dns", "1", V4.r, V6.r), *web("web", "2", "10.250.0.1", "fd00:250::1"))
    proxy.start()
    clients = [(origin, at) for origin in ("pod-a", "pod-b", "client") for at in BOTH]
    flows = [lab.flow(at.cluster + "1", origin=origin) for origin, at in clients]
    assert [flow() for flow in flows] == [at.r for _, at in clients]
    for origin, at in clients:
        assert lab.reached(at.cluster + "1", origin=origin, times=2) == {at.r}
    listing = lab.sh("conntrack -L -p udp")
    assert all(zone in listing for zone in ("zone=7", "zone-orig=8", "zone-reply=9"))

    waiting = [lab.enter_context(traffic.dial(lab, origin, at.cluster + "2", 80, "tcp")) for origin, at in clients]
    proxy.serve(*web("dns", "1", V4.s, V6.s), *web("web", "2", V4.s, V6.s))
    eventually(lambda: [flow() for flow in flows], [at.s for _, at in clients])
    assert [answer.who for answer in traffic.exchange(waiting, 40)] == [at.s for _, at in clients]
