"""What is particular to IPVS mode."""

import contextlib
import re
import socket
import subprocess
from functools import partial

import pytest

from lab import traffic
from lab.hammer import hammering
from lab.network import V4, V6
from lab.proxy import IPVS, NFTABLES
from lab.traffic import REFUSED, SILENT
from support.manifests import annotated, endpoint_slice, service, serving
from support.waiting import SLOWDOWN, eventually
from vipline.backend import load_backend
from vipline.config.settings import Settings
from vipline.model import Forward, FrontendKey, Scheduler
from vipline_backends.ipvs.schedulers import recorded_missing_schedulers, server_options
from vipline_backends.ipvs.servers import Step
from vipline_backends.ipvs.wire import Ipvs
from vipline_backends.kit import routes

pytestmark = pytest.mark.modes(IPVS)
LOCAL_BALANCER = {"ingress": ["203.0.113.7"], "externalTrafficPolicy": "Local"}
MARKING_POLICY = """
table ip guard {
    chain note {
        type filter hook input priority 0
        ct state new iifname { "uplink", "pod-client" } meta mark set meta mark | 0x80100000
    }
    chain judge {
        type filter hook output priority 0
        meta mark & 0xfff00000 == 0x80100000 drop
    }
}
"""


def web(*endpoints):
    return serving("web", "10.96.0.1", endpoints, protocols=["TCP"])


def weighted(name, weight, *endpoints):
    return annotated(endpoint_slice(name, endpoints, name=f"{name}-{weight}"), weight=str(weight))


def removable(lab, removal):
    with lab.inside():
        return list(load_backend("ipvs", Settings()).removable(removal))


def weights(lab, address="10.96.0.1"):
    lines = (line.split() for line in lab.sh("ipvsadm -Sn").splitlines() if line.startswith(f"-a -t {address}:80"))
    return {words[4].partition(":")[0]: int(words[words.index("-w") + 1]) for words in lines}


def test_a_server_drains_through_a_restart_and_comes_back_at_full_weight(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*web(V4.r, V4.s))
    flow = lab.flow("10.96.0.1", 80, "tcp")
    busy = flow()
    proxy.serve(*web(V4.a))
    eventually(lambda: weights(lab), {V4.a: 1, busy: 0})
    proxy.kill()
    proxy.start()
    assert (weights(lab), flow(), lab.reached("10.96.0.1")) == ({V4.a: 1, busy: 0}, busy, {V4.a})
    proxy.serve(*web(V4.a, busy))
    assert (weights(lab), flow()) == ({V4.a: 1, busy: 1}, busy)


@pytest.mark.flags(
    f"--ipvs-drain-timeout={SLOWDOWN:g}s",
    "--ipvs-scheduler=mh",
    "--ipvs-strict-arp",
    "--ipvs-tcp-timeout=10m",
    "--ipvs-udp-timeout=20s",
    "--nodeport-addresses=192.168.50.0/24",
)
def test_the_settings_take_effect(proxy):
    lab = proxy.lab
    proxy.serve(*web(V4.r, V4.s))
    assert lab.reached("10.96.0.1") == {V4.r, V4.s}  # from one client, so the source port is in the hash
    assert " -s mh " in lab.sh("ipvsadm -Sn")
    assert lab.sh("ipvsadm -L --timeout").split()[-3:] == ["600", "120", "20"]
    assert [
        lab.sysctl(f"ipv4/{name}") for name in ("conf/all/arp_ignore", "conf/all/arp_announce", "vs/conntrack")
    ] == ["1", "2", "1"]
    proxy.serve(*serving("web", "10.96.0.1", [V4.a, V4.r], node_port=30080, externalTrafficPolicy="Local"))
    assert [lab.reached(it, 30080, origin="outside") for it in (V4.node, "192.168.60.2")] == [{V4.a}, {REFUSED}]


@pytest.mark.flags(f"--ipvs-drain-timeout={SLOWDOWN / 3:g}s")
def test_the_drain_timeout_resets_its_clients_and_spares_weight_0(proxy):
    lab, both = proxy.lab, (V4, V6)
    leaving = service("web", "10.96.0.1", "fd00:96::1", node_port=30080, externalIPs=[it.external + "1" for it in both])
    staying = service("kept", "10.96.0.2")
    proxy.serve(leaving, staying, *(endpoint_slice("web", [at.r]) for at in both), endpoint_slice("kept", [V4.r]))
    targets = [
        (origin, address, port)
        for at in both
        for origin in ("client", "node", "outside")
        for address, port in ((at.cluster + "1", 80), (at.external + "1", 80), (at.node, 30080))
    ]
    sockets = [lab.enter_context(traffic.dial(lab, *target, "tcp")) for target in targets]
    closing, kept = lab.enter_context(traffic.dial(lab, *targets[0], "tcp")), lab.flow("10.96.0.2", 80, "tcp")
    assert {answer.who for answer in traffic.exchange([*sockets, closing])} | {kept()} == {V4.r, V6.r}

    slices = *(endpoint_slice("web", [at.a]) for at in both), weighted("kept", 0, V4.r), weighted("kept", 1, V4.a)
    proxy.serve(leaving, staying, *slices)
    eventually(lambda: [lab.sh("ipvsadm -Sn").count(it) for it in (f"{V4.r}:", f"{V6.r}]")], [2, 0])
    answers = dict(zip(targets, (answer.who for answer in traffic.exchange(sockets, 5)), strict=True))
    assert answers == dict.fromkeys(targets, REFUSED)
    closing.shutdown(socket.SHUT_WR)
    eventually(lambda: closing.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0, seconds=2)
    assert (weights(lab, "10.96.0.2"), kept()) == ({V4.a: 1, V4.r: 0}, V4.r)


def test_clients_that_hash_to_a_draining_server_get_another(proxy):
    hashed = annotated(service("web", "10.96.0.5"), scheduler="source-hash")
    proxy.serve(hashed, endpoint_slice("web", [V4.r, V4.s]))
    flow = proxy.lab.flow("10.96.0.5", 80, "tcp")
    (other,) = {V4.r, V4.s} - {first := flow()}
    assert proxy.lab.reached("10.96.0.5") == {first}
    proxy.serve(hashed, endpoint_slice("web", [other]))
    assert (proxy.lab.reached("10.96.0.5"), flow()) == ({other}, first)


def test_syns_to_a_dead_node_reach_a_live_one_through_every_kind_of_virtual_server(proxy):
    lab, dead = proxy.lab, {V4: "10.250.0.1", V6: "fd00:250::1"}  # These are routed to a neighbour that ignores them.
    watched = annotated(service("web", "10.96.0.6", "fd00:96::6", node_port=30086), health_check="passive")

    def is_ejected(port, origin, *frontend):
        # A slow machine can miss a few retransmissions, so more clients keep coming.
        lab.reached(*frontend, origin=origin, times=2)
        return f":{port} (on node-2) is ejected" in proxy.log()

    # Each has a dead endpoint of its own, so that each must notice by itself.
    for port, (at, *target) in enumerate(
        [(V4, "client", "10.96.0.6", 80), (V6, "node", "fd00:96::6", 80), (V4, "outside", V4.node, 30086)], 9001
    ):
        proxy.serve(watched, endpoint_slice("web", [at.r]), endpoint_slice("web", [dead[at]], name="dead", port=port))
        sockets = [lab.enter_context(traffic.dial(lab, *target, "tcp")) for _ in range(4)]
        eventually(partial(is_ejected, port, *target))
        assert {answer.who for answer in traffic.exchange(sockets, 20)} == {at.r}


def test_a_policy_that_works_as_calicos_does_sees_every_connection(proxy):
    """While kube-ipvs0 exists, Calico marks a new connection before IPVS, and judges it by that mark afterwards."""
    lab = proxy.lab
    proxy.serve(*serving("web", "10.96.0.7", [V4.a, V4.r], node_port=30087, **LOCAL_BALANCER))
    assert "inet" not in lab.sh("ip address show kube-ipvs0")
    targets = ("client", "10.96.0.7", 80), ("outside", "203.0.113.7", 80), ("outside", V4.node, 30087)
    lab.sh("nft -f -", stdin=MARKING_POLICY)
    with contextlib.ExitStack() as stack:
        stack.callback(lab.sh, "nft delete table ip guard")
        sockets = [stack.enter_context(traffic.dial(lab, *target, "tcp")) for target in targets]
        assert {answer.who for answer in traffic.exchange(sockets, 0.3)} == {SILENT}
        assert lab.reached("10.96.0.7", origin="pod-b") == {V4.a, V4.r}
        lab.sh("nft flush chain ip guard judge")
        assert [answer.who for answer in traffic.exchange(sockets, 20)][1:] == [V4.a, V4.a]


def test_the_steering_moves_to_another_bit_and_table_under_traffic_but_never_to_another_programs(lab, mode):
    first, second = lab.proxy(mode), lab.proxy(mode, "--ipvs-steering-bit=3", "--ipvs-routing-table=70000")
    first.write(*web(V4.r))
    assert first.command("run", "--once").returncode == 0
    lab.sh("ip route add 10.9.0.0/16 dev lo table 70000")
    refusal = second.command("run", "--once")
    assert (refusal.returncode, "table 70000 (a route to 10.9.0.0/16)" in refusal.stderr) == (1, True)
    lab.sh("ip route flush table 70000")
    with hammering(lab, "10.96.0.1") as seen:
        assert second.command("run", "--once").returncode == 0
    assert seen == {V4.r}
    assert [line.split()[3:7] for line in lab.sh("ip rule show priority 8").splitlines()] == [
        ["fwmark", "0x8/0x8", "lookup", "70000"]
    ]
    assert removable(lab, "cleanup") == [
        "vipline's 1 IPVS virtual server",
        "vipline's nftables table ip vipline-ipvs",
        "vipline's nftables table ip6 vipline-ipvs",
        "vipline's routes and rules for routing table 70000",
        "vipline's empty device kube-ipvs0",
    ]
    assert first.command("cleanup").returncode == 0
    assert (removable(lab, "cleanup"), "proto 118" in lab.kernel_state()) == ([], False)


@pytest.mark.parametrize("table", [118, 70000])
def test_our_routes_and_rules_are_told_from_other_programs(lab, table):
    ours = {
        routes.LocalRoute(4, table, "0.0.0.0", 0),
        routes.LocalRoute(6, table, "::", 0),
        routes.MarkRule(6, table, 8, 8),
    }
    relay = routes.LocalRoute(4, routes.LOCAL_TABLE, "169.254.86.76", 32)
    with lab.inside():
        routes.SteeringPlan.between((), {*ours, relay}).apply()
        assert routes.read_steering(table) == routes.read_steering_by_mark() == ours
        assert routes.foreign_use(table) is None
        lab.sh(f"ip -6 rule add from fd00:9::/64 table {table} priority 77")
        assert routes.foreign_use(table) == "an IPv6 rule at priority 77"
        lab.sh(f"ip route add 10.9.0.0/16 dev lo table {table}")
        routes.remove_steering(table)
        assert (routes.read_steering_by_mark(), routes.read_steering(routes.LOCAL_TABLE)) == (set(), {relay})
        assert routes.foreign_use(table) == "a route to 10.9.0.0/16"


def test_an_unknown_scheduler_is_refused_by_name(lab, mode):
    result = lab.proxy(mode, "--ipvs-scheduler=fastest").command("run", "--once")
    assert (result.returncode, lab.sh("ipvsadm -Sn")) == (1, "")
    assert "no IPVS scheduler 'fastest'" in result.stderr


def test_the_hosts_own_ports_cannot_be_reached_through_a_service_address(proxy):
    proxy.serve(*serving("web", "10.96.0.1", [V4.r], externalIPs=["198.51.100.1"]))
    assert proxy.lab.reached("10.96.0.1", 8080, times=1) == {REFUSED}
    assert "198.51.100.1" not in proxy.lab.reached("198.51.100.1", 8080, times=1)


def test_kube_proxys_servers_are_taken_over_or_removed_and_other_programs_stay(lab, mode):
    lab.sh(
        "ip link add kube-ipvs0 type dummy; for n in 1 2 3; do ip address add 10.96.0.$n dev kube-ipvs0; done;"
        " ipset create KUBE-NODE-PORT-TCP bitmap:port range 0-65535; ipset add KUBE-NODE-PORT-TCP 30001;"
        " ipset create KUBE-6-CLUSTER-IP hash:ip,port family inet6; ipset create THEIRS hash:ip;"
        f" for it in 10.96.0.1:80 10.96.0.2:80 10.96.0.3:80 {V4.node}:30001 {V4.node}:443; do ipvsadm -A -t $it; done;"
        f" ipvsadm -a -t 10.96.0.1:80 -r {V4.r}:8080 -m; sysctl -qw net.ipv4.vs.conntrack=1"
    )
    flow = lab.flow("10.96.0.1", 80, "tcp")
    assert flow() == V4.r
    proxy = lab.proxy(mode, "--ipvs-exclude-cidrs=10.96.0.3/32")
    assert removable(lab, "kube-proxy") == [
        "kube-proxy's 3 addresses on kube-ipvs0",
        "kube-proxy's 4 IPVS virtual servers",
        "kube-proxy's 2 ipsets",
    ]
    device = lab.sh("ip -o link show kube-ipvs0")
    proxy.write(*web(V4.r))
    proxy.start()
    servers = {line.split()[2] for line in lab.sh("ipvsadm -Sn").splitlines()}
    assert servers == {"10.96.0.1:80", "10.96.0.3:80", f"{V4.node}:443"}
    assert (lab.sh("ipset list -n"), removable(lab, "kube-proxy"), flow()) == ("THEIRS\n", [], V4.r)
    assert lab.sh("ip -o link show kube-ipvs0; ip -o address show kube-ipvs0") == device


@pytest.mark.modes(NFTABLES)
def test_the_mode_works_or_else_refuses_in_one_line(lab, mode):
    has_ipvs = subprocess.run(["ip", "netns", "exec", lab.name(), "ipvsadm", "-L"], capture_output=True).returncode == 0
    before, result = lab.kernel_state(), lab.proxy(IPVS).command("run", "--once")
    assert (result.returncode, lab.kernel_state() == before) == ((0, False) if has_ipvs else (1, True))
    assert re.fullmatch(
        "" if has_ipvs else "error: this kernel has no IPVS.* use --proxy-mode nftables\n", result.stderr
    )


def test_the_kernel_keeps_the_flag_that_tells_commands_of_a_missing_scheduler(lab, mode):
    server, options = FrontendKey("10.96.0.1", "tcp", 80), server_options(None, "rr", ())
    hashed = server_options(Forward((), scheduler=Scheduler.SOURCE_HASH), "rr", {"mh"})
    with lab.inside(), contextlib.closing(Ipvs()) as ipvs:
        assert not ipvs.write([Step("A", server, None, options), Step("E", server, None, hashed)])
        assert recorded_missing_schedulers(ipvs.virtual_servers().values()) == {"mh"}
