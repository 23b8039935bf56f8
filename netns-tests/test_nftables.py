"""What is particular to the packet's way through nftables mode."""

import collections
import socket
from ipaddress import ip_address

import pytest

from lab import traffic
from lab.background import repeating
from lab.network import V4
from lab.proxy import IPVS, NFTABLES, USERSPACE
from support.manifests import service, service_cidr, serving
from support.tracking import settings, tracked
from support.waiting import eventually
from vipline.kernel.nftables.messages import Nftables, Table
from vipline.model import Change
from vipline_backends.kit.nft import affinity, elements, requests
from vipline_backends.nftables import NftablesBackend

pytestmark = pytest.mark.modes(NFTABLES)


def sticky(endpoints):
    return serving("sticky", "10.96.0.1", endpoints, sessionAffinity="ClientIP")


def test_no_first_packet_is_dropped_or_left_untranslated_while_pools_shrink(lab, mode):
    pools = [V4.a, *(f"10.244.2.{n}" for n in range(40, 100))], [V4.a, V4.r], [V4.a]
    local = {"ingress": ["203.0.113.1"], "externalTrafficPolicy": "Local", "protocols": ["UDP"]}
    rulesets = collections.deque(tracked(*serving("web", "10.96.0.1", pool, **local)).ruleset for pool in pools)
    backend = NftablesBackend(settings())
    lab.callback(backend.stop)
    with lab.inside():
        backend.apply(backend.plan(rulesets[0], backend.read()))
    lab.sh(
        "nft -f -",
        stdin="""table ip judge {
            counter before {}; counter after {}
            chain first { type filter hook prerouting priority -150; udp dport 80 counter name before; }
            chain last { type filter hook prerouting priority 0; udp dport 8080 counter name after; }
            chain end { type filter hook prerouting priority 1; udp dport { 80, 8080 } drop; }
        }""",
    )
    changes = []

    def change():
        rulesets.rotate(-1)
        old, new = rulesets[-1].frontends, rulesets[0].frontends
        backend.apply(backend.plan_changes(rulesets[0], [Change(old[key], new[key]) for key in new]))
        changes.append(None)

    # A datagram that is dropped leaves no conntrack entry, so every one is a first packet.
    senders = [
        lab.enter_context(traffic.dial(lab, origin, address, 80, "udp"))
        for origin, address in (("client", "10.96.0.1"), ("outside", "203.0.113.1"))
    ]
    sent = 0
    with repeating(change, 0):
        while len(changes) < 300 or sent < 100_000:
            sent += sum(sender.send(b"?") for sender in senders)
    before, after = (
        lab.sh(f"nft list counter ip judge {it}").split("packets ")[1].split()[0] for it in ("before", "after")
    )
    assert after == before != "0"


@pytest.mark.modes(NFTABLES, IPVS)
def test_the_priority_is_cleared_on_every_way_out_and_other_packets_keep_theirs(lab, mode):
    lab.proxy(mode).start().serve(
        *sticky([V4.r]),
        *serving("empty", "10.96.0.2", []),
        *serving("itself", "10.96.0.3", [V4.r], port=8080, externalIPs=[V4.r]),
    )
    lab.sh(
        "nft -f -",
        stdin="""table ip judge {
            set seen { type ipv4_addr . classid; flags dynamic; }
            chain after {
                type filter hook output priority -50
                udp sport 5000 add @seen { ct original ip daddr . meta priority }
            }
        }""",
    )
    with lab.inside(), socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, 0x70010002)
        sock.bind(("", 5000))
        for target in (V4.s, 8080), ("10.96.0.1", 80), (V4.r, 8080):
            sock.sendto(b"?", target)
        with pytest.raises(PermissionError):
            sock.sendto(b"?", ("10.96.0.2", 80))
    seen = lab.sh("nft list set ip judge seen").partition("elements = {")[2].partition("}")[0]
    assert {it.strip() for it in seen.split(",")} == {
        f"{V4.s} . 7001:2",
        *(f"{it} . none" for it in ("10.96.0.1", "10.96.0.2", V4.r)),
    }


def test_a_client_whose_endpoint_left_sticks_to_its_next_one(proxy, at):
    def pool(numbers):
        return serving("sticky", at.cluster + "1", [f"{at.r[:-2]}{n}" for n in numbers], sessionAffinity="ClientIP")

    proxy.serve(*pool([40]))
    assert len(proxy.lab.reached(at.cluster + "1")) == 1
    proxy.serve(*pool(range(41, 70)))
    moved_to = proxy.lab.reached(at.cluster + "1", times=1)
    proxy.serve(*pool(range(40, 70)))
    assert proxy.lab.reached(at.cluster + "1") == moved_to != {f"{at.r[:-2]}40"}
    assert "delete @affinity" not in proxy.lab.kernel_state()
    assert "elements" not in proxy.lab.sh(f"nft list set {'ip' if at is V4 else 'ip6'} vipline affinity-full")


def test_a_full_affinity_map_is_reported_and_is_never_listed(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*sticky([V4.a, V4.b]))
    assert len(lab.reached("10.96.0.1")) == 1
    clients = (ip_address("100.64.0.0") + n for n in range(affinity.MAX_REMEMBERED_CLIENTS - 1))
    crowd = [elements.element(client.packed + bytes(4), elements.value(bytes(4))) for client in clients]
    with lab.inside(), Nftables() as nftables:
        for start in range(0, len(crowd), 20_000):
            nftables.commit(
                requests.change_elements(Table(4, "vipline"), (), [{"affinity": crowd[start : start + 20_000]}])
            )
    lab.reached("10.96.0.1", origin="node", times=1)  # The first overflow turns the hash on.
    sources = [f"10.244.2.{n}" for n in range(100, 108)]
    chosen = [lab.reached("10.96.0.1", origin="remote", source=source, times=8) for source in sources]
    assert [len(endpoints) for endpoints in chosen] == [1] * 8
    assert set().union(*chosen) == {V4.a, V4.b}
    eventually(lambda: lab.metric("vipline_affinity_overflows_total"), 65)
    assert proxy.log().count("the session affinity table is full") == 1
    proxy.serve(*sticky([V4.s]))
    assert lab.reached("10.96.0.1") == {V4.s}
    backend = NftablesBackend(settings())
    lab.callback(backend.stop)
    with lab.inside():
        assert "affinity" not in backend.read().tables[4].elements


@pytest.mark.modes(NFTABLES, USERSPACE)
def test_what_is_somebody_elses_in_a_service_cidr_is_spared_as_it_comes_and_goes(lab, mode, at):
    theirs = service("theirs", at.cluster + "2", labels={"service.kubernetes.io/service-proxy-name": "other"})
    route = "10.96.0.4/30 via 192.168.50.100" if at is V4 else "fd00:96::4/126 via fd00:50::100"
    lab.add_addresses("outside", *(f"{at.cluster}{n}" for n in (2, 3, 5)))
    proxy = lab.proxy(mode).start()
    proxy.serve(service_cidr("10.96.0.0/16", "fd00:96::/112"), theirs)

    def answering(*numbers):
        found = (
            lab.reached(f"{at.cluster}{n}", 8080, origin=origin, times=1)
            for n in numbers
            for origin in ("client", "node")
        )
        return set().union(*found)

    assert answering(2) == {at.cluster + "2"}
    assert lab.reached(at.cluster + "5", 8080, times=1) == {traffic.SILENT}
    lab.sh(f"ip route add {route}; ip address add {at.cluster}9 dev lo")
    eventually(lambda: answering(5, 9), {at.cluster + "5", at.cluster + "9"})
    assert lab.reached(at.cluster + "3", 8080, times=1) == {traffic.SILENT}
    assert proxy.agrees()
    lab.sh(f"ip route del {route}")
    eventually(lambda: lab.reached(at.cluster + "5", 8080, times=1), {traffic.SILENT})
