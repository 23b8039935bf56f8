"""A UDP client that keeps sending follows its Service."""

import contextlib
import socket
import sys

import pytest

from lab import traffic
from lab.network import V4, V6
from lab.proxy import IPVS, MODES, NFTABLES
from support.manifests import endpoint, endpoint_slice, service, service_cidr, serving
from support.waiting import eventually

BOTH = V4, V6
# These scenarios are about the core, and each needs starts of its own, which are slow where IPVS has to be emulated.
WITHOUT_IPVS = [mode for mode in MODES if mode != IPVS]
# An entry must not go by itself while a test waits for vipline to delete it, or checks that it stays.
LONG_TIMEOUT = "--conntrack-udp-timeout=10m"
RANGES = service_cidr("10.96.0.0/16", "fd00:96::/112")
FLUSH = """
nft flush ruleset
for iptables in iptables-legacy ip6tables-legacy; do $iptables -t nat -F; $iptables -F; done
"""
# This is vipline, killed at the moment that the first rules have been removed.
KILLED_AFTER_A_REMOVAL = """
import os
from vipline.cli import main
from vipline.daemon.conntrack.cleaner import FlowCleaner
synced = FlowCleaner.synced
FlowCleaner.synced = lambda self, it: synced(self, it) if all(change.new for change in it.changes) else os._exit(9)
main()
"""


def dns(at, endpoints):
    return serving(
        "dns",
        at.cluster + "1",
        endpoints,
        node_port=30053,
        ingress=[at.balancer + "1"],
        externalIPs=[at.external + "1"],
    )


def dual(name, number, endpoint_name, **fields):
    """A Service of both families, whose endpoint is the lab's address of that name."""
    slices = [endpoint_slice(name, [getattr(at, endpoint_name)]) for at in BOTH]
    return [service(name, *(f"{at.cluster}{number}" for at in BOTH), **fields), *slices]


def dual_dns(endpoint_name):
    ingress, external = [at.balancer + "1" for at in BOTH], [at.external + "1" for at in BOTH]
    return dual("dns", 1, endpoint_name, node_port=30053, ingress=ingress, externalIPs=external)


def translate(lab, table, targets, priority=0):
    """Another program's DNAT, from each address and port to the lab's endpoint `s`."""
    for at, ip in (V4, "ip"), (V6, "ip6"):
        endpoint = at.s if at is V4 else f"[{at.s}]"
        rules = "".join(f"{ip} daddr {to} udp dport {port} dnat to {endpoint}:8080;" for to, port in targets(at))
        lab.sh(f"nft 'table {ip} {table} {{ chain in {{ type nat hook prerouting priority {priority}; {rules} }}; }}'")


def entry_ids(lab, port):
    listing = lab.sh(f"for f in ipv4 ipv6; do conntrack -L -f $f -p udp --orig-port-dst {port} -o id; done")
    return {line.split()[-1] for line in listing.splitlines()}


def sweeps(lab):
    with contextlib.suppress(TypeError):  # The metric appears with the first sweep.
        return lab.metric('kubeproxy_conntrack_reconciler_sync_duration_seconds_count{ip_family="IPv6"}')
    return 0


def flows_to(lab, at):
    targets = (at.cluster + "1", 80), (at.node, 30053), (at.balancer + "1", 80), (at.external + "1", 80)
    flows = [lab.flow(*target) for target in targets]
    return lambda: {flow() for flow in flows}


def test_flows_follow_every_change(proxy, at):
    answers = flows_to(proxy.lab, at)
    assert at.r not in answers()  # these flows are older than the Service
    for endpoints in [at.r], [at.s], [], [at.a]:
        proxy.serve(*dns(at, endpoints))
        eventually(answers, set(endpoints) or {traffic.REFUSED})
    proxy.serve()
    eventually(lambda: at.a in answers(), False)


def test_a_flow_follows_its_endpoint_to_another_port(proxy):
    proxy.serve(*dns(V4, [V4.r]))
    with traffic.dial(proxy.lab, "client", "10.96.0.1", 80, "udp") as sock:
        assert traffic.exchange([sock])[0].port == 8080
        proxy.serve(dns(V4, [])[0], endpoint_slice("dns", [V4.r], port=8081))
        eventually(lambda: traffic.exchange([sock])[0].port, 8081)


def test_flows_that_are_valid_or_unrelated_are_never_touched(proxy):
    lab = proxy.lab
    proxy.serve(*dns(V4, [V4.r, V4.s]))
    flows = [lab.flow("10.96.0.1") for _ in range(24)]
    before = [flow() for flow in flows]
    other_flows = [lab.flow(V4.outside, 30053), lab.flow(V4.s, 8080), lab.flow("10.96.0.1", 80, "tcp")]
    with lab.inside("outside"):
        lab.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("", 30053))
    for flow in other_flows:
        flow()

    def entries():
        lines = lab.sh("conntrack -L -o id 2>/dev/null").splitlines()
        desired = f"dst={V4.outside} ", f"src={V4.client} dst={V4.s} ", f"ESTABLISHED src={V4.client}"
        return {line.split()[-1] for line in lines if any(text in line for text in desired)}

    known = entries()
    proxy.serve(*dns(V4, [endpoint(V4.r, "draining"), V4.a]))
    eventually(lambda: [flow() for flow in flows], [V4.r if who == V4.r else V4.a for who in before])
    assert len(known) >= 3
    assert entries() >= known


def test_flows_follow_what_changed_while_we_were_down(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*dns(V4, [V4.r]), *serving("doomed", "10.96.0.2", [V4.r]))
    answers, doomed = flows_to(lab, V4), lab.flow("10.96.0.2")
    assert answers() == {doomed()} == {V4.r}
    proxy.kill()
    proxy.write(*dns(V4, [V4.s]))
    proxy.start()
    eventually(answers, {V4.s})
    eventually(lambda: doomed() == V4.r, False)


@pytest.mark.modes(*WITHOUT_IPVS)
def test_flows_end_though_we_were_killed_just_after_their_rules_went(lab, mode, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("lab.proxy.VIPLINE", [sys.executable, "-c", KILLED_AFTER_A_REMOVAL])
        proxy = lab.proxy(mode, LONG_TIMEOUT)
        proxy.write(*dual_dns("r"))
        proxy.start()
    answers = [flows_to(lab, at) for at in BOTH]
    assert [answer() for answer in answers] == [{V4.r}, {V6.r}]
    proxy.write()
    assert proxy.process.wait(60) == 9
    # Four frontends in each family, each with a flow and a marker.
    assert len(entry_ids(lab, 80) | entry_ids(lab, 30053)) == 16
    proxy.start()
    eventually(lambda: entry_ids(lab, 80) | entry_ids(lab, 30053), set())


@pytest.mark.modes(*WITHOUT_IPVS)
def test_after_a_flush_while_we_were_down_our_flows_end_and_other_programs_stay(lab, mode):
    theirs = dual("theirs", 3, "s", labels={"service.kubernetes.io/service-proxy-name": "other"})
    proxy = lab.proxy(mode, LONG_TIMEOUT)
    proxy.write(RANGES, *theirs, *dual("moved", 1, "r"), *dual("doomed", 2, "r", port=81))
    proxy.start()
    moved, doomed = ([lab.flow(at.cluster + last, port) for at in BOTH] for last, port in (("1", 80), ("2", 81)))
    assert [flow() for flow in moved + doomed] == [V4.r, V6.r] * 2
    proxy.kill()
    lab.sh(FLUSH)
    translate(lab, "other", lambda at: [(at.cluster + "3", 82), (at.node, 82)])
    others = [lab.flow(address, 82) for at in BOTH for address in (at.cluster + "3", at.node)]
    assert [flow() for flow in others] == [V4.s, V4.s, V6.s, V6.s]
    known = entry_ids(lab, 82)
    proxy.write(RANGES, *theirs, *dual("moved", 1, "a"))
    proxy.start()
    eventually(lambda: [flow() for flow in moved], [V4.a, V6.a])
    eventually(lambda: entry_ids(lab, 81), set())
    assert entry_ids(lab, 82) == known


@pytest.mark.modes(*WITHOUT_IPVS)
def test_flows_begun_under_kube_proxys_stale_rules_during_the_takeover_end(lab, mode, monkeypatch):
    """The removal waits for a file, so that the flows begin after our first sweep and before it."""
    translate(lab, "kube-proxy", lambda at: [(at.cluster + "1", 80), (at.cluster + "2", 81)], priority=-110)
    late_removal = f"""
import os, time
from vipline.cli import main
from vipline.daemon import takeover
remove = takeover._remove
def late(*arguments):
    while not os.path.exists("{lab.directory}/go"):
        time.sleep(0.05)
    return remove(*arguments)
takeover._remove = late
main()
"""
    monkeypatch.setattr("lab.proxy.VIPLINE", [sys.executable, "-c", late_removal])
    proxy = lab.proxy(mode, LONG_TIMEOUT)
    proxy.write(RANGES, *dual("moved", 1, "r"))
    proxy.launch()
    eventually(lambda: "serving" in proxy.log(), seconds=30)
    eventually(lambda: sweeps(lab) >= 1)
    moved, doomed = ([lab.flow(at.cluster + last, port) for at in BOTH] for last, port in (("1", 80), ("2", 81)))
    assert [flow() for flow in moved + doomed] == [V4.s, V6.s] * 2
    (lab.directory / "go").touch()
    eventually(lambda: [flow() for flow in moved], [V4.r, V6.r])
    eventually(lambda: entry_ids(lab, 81), set())


@pytest.mark.modes(*WITHOUT_IPVS)
@pytest.mark.flags(LONG_TIMEOUT, "--nodeport-addresses=192.168.50.0/24,fd00:50::/64")
def test_flows_to_an_endpoint_that_is_the_frontend_itself_are_kept(proxy):
    lab = proxy.lab

    gate = dual("gate", 1, "r", port=8080, externalIPs=[V4.r, V6.r])
    proxy.serve(*gate)
    eventually(lambda: sweeps(lab) >= 2)
    flows = [lab.flow(at.r, 8080) for at in BOTH]
    assert [flow() for flow in flows] == [V4.r, V6.r]
    known = entry_ids(lab, 8080)
    before = sweeps(lab)
    # A new host address has every flow checked.
    lab.sh("ip address add 192.168.50.9 dev uplink; ip address add fd00:50::9 dev uplink")
    eventually(lambda: sweeps(lab) > before)
    assert entry_ids(lab, 8080) == known != set()


@pytest.mark.modes(NFTABLES)
def test_many_flows_are_all_deleted_and_counted(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*dns(V4, [V4.r]))
    with lab.inside("client"):
        for port in range(10_000, 22_000):
            with socket.socket(type=socket.SOCK_DGRAM) as sock:
                sock.bind(("", port))
                sock.sendto(b"?", ("10.96.0.1", 80))
    proxy.serve(*dns(V4, [V4.s]))
    eventually(lambda: lab.metric('kubeproxy_conntrack_reconciler_deleted_entries_total{ip_family="IPv4"}'), 12_000)
