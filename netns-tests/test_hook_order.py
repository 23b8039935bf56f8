"""Who goes first in the nat hooks: Services, host ports, network plug-ins, a mesh, or a proxy that came back."""

import itertools
import json
import subprocess

import pytest

from lab import debian, traffic
from lab.network import V4, V6
from lab.others import iptables, leave_kube_proxy_rules
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, IPVS, NFTABLES, USERSPACE
from support.manifests import serving
from support.waiting import eventually

with_a_lease = pytest.mark.modes(NFTABLES, IPVS, USERSPACE)
TABLES = {NFTABLES: "vipline", IPVS: "vipline-ipvs", USERSPACE: "vipline-userspace"}
ORIGINS = "outside", "client", "node"
NO_API = ["--master=http://127.0.0.1:1"]


def front(at):
    return serving("front", at.cluster + "1", [at.r], node_port=30080, ingress=[at.balancer + "1"])


def add_host_ports(lab, mode, at):
    """Appended for every local address, as the portmap plug-in does. The load balancer's is local, as on GCE."""
    program, pod = iptables(lab, mode.variant or "nft", 4 if at is V4 else 6), at.b if at is V4 else f"[{at.b}]"
    lab.sh(f"ip route add local {at.balancer}1 dev uplink table local")
    for hook in "PREROUTING", "OUTPUT":
        match = "-m addrtype --dst-type LOCAL -p tcp -m multiport --dports 80,30080"
        lab.sh(f"{program} -t nat -A {hook} {match} -j DNAT --to-destination {pod}:8080")


def contested(lab, at):
    targets = (at.node, 30080), (at.balancer + "1", 80)
    return {
        who for target, origin in itertools.product(targets, ORIGINS) for who in lab.reached(*target, "tcp", origin, 1)
    }


def set_lease(lab, table, seconds):
    elements = ", ".join(f"{protocol} timeout {seconds}s" for protocol in ("tcp", "udp", "sctp"))
    lab.sh(f"nft 'flush set ip {table} lease; add element ip {table} lease {{ {elements} }}'")


def seconds_left(lab, table):
    listed = json.loads(lab.sh(f"nft --json list set ip {table} lease"))["nftables"][1]["set"]
    return min((element["elem"]["expires"] for element in listed.get("elem", ())), default=0)


def test_a_host_port_takes_no_service_traffic_even_through_a_restart(lab, mode, at):
    add_host_ports(lab, mode, at)
    proxy = lab.proxy(mode)
    proxy.write(*front(at))
    proxy.start()
    assert contested(lab, at) == {at.r}
    proxy.stop()
    assert contested(lab, at) == {at.r}
    assert lab.reached(at.node, 80, origin="outside", times=1) == {at.b}


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, USERSPACE)
def test_beside_the_real_portmap_plug_in(lab, mode):
    portmap = debian.command(debian.unpacked("bookworm", "containernetworking-plugins"), "usr/lib/cni/portmap")
    proxy = lab.proxy(mode).start()
    proxy.serve(
        *(
            endpoint
            for at in (V4, V6)
            for endpoint in serving(f"front{at.r[0]}", at.cluster + "1", [at.r], node_port=30080)
        ),
        *serving("relayed", "10.96.0.2", [V4.r], port=81, ingress=[V4.node], externalTrafficPolicy="Local"),
    )
    request = {
        "cniVersion": "1.0.0",
        "name": "pods",
        "type": "portmap",
        "runtimeConfig": {
            "portMappings": [{"hostPort": port, "containerPort": 8080, "protocol": "tcp"} for port in (81, 8888, 30080)]
        },
        "prevResult": {"cniVersion": "1.0.0", "ips": [{"address": f"{V4.b}/32"}, {"address": f"{V6.b}/128"}]},
    }
    pod = {"CNI_CONTAINERID": "b", "CNI_NETNS": f"/run/netns/{lab.name('pod-b')}", "CNI_IFNAME": "eth0"}
    with lab.inside():
        environment = proxy.environment | pod | {"CNI_COMMAND": "ADD", "CNI_PATH": "/nowhere"}
        subprocess.run(portmap, input=json.dumps(request), text=True, env=environment, check=True)
    for at, origin in itertools.product((V4, V6), ORIGINS):
        assert [lab.reached(at.node, port, origin=origin, times=1) for port in (30080, 8888)] == [{at.r}, {at.b}]
    # As in k3s: where a Local Service has no endpoint, a host port relays.
    assert lab.reached(V4.node, 81, origin="outside", times=1) == {V4.b}


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY)
def test_a_network_plug_in_sees_the_translated_address(lab, mode):
    """Before 1.23, the AWS plug-in marks what leaves the network, and routes that by another table."""
    program = iptables(lab, mode.variant or "nft")
    lab.sh(f"{program} -t nat -A PREROUTING -i pod+ ! -d 10.244.0.0/16 -j MARK --set-mark 0x80")
    lab.sh("ip rule add fwmark 0x80/0x80 blackhole pref 100")
    lab.proxy(mode).start().serve(*serving("web", "10.96.0.1", [V4.r]))
    assert lab.reached("10.96.0.1", times=1) == {V4.r}


@with_a_lease
def test_a_meshs_redirect_of_the_nodes_own_connections_wins(lab, mode):
    lab.proxy(mode).start().serve(*serving("web", "10.96.0.1", [V4.r]))
    lab.sh(f"{iptables(lab, 'nft')} -t nat -A OUTPUT -p tcp --dport 80 -j REDIRECT --to-ports 8081")
    assert lab.reached("10.96.0.1", origin="node", times=1) == {"127.0.0.1"}


@pytest.mark.modes(NFTABLES, IPVS)
def test_once_the_lease_has_lapsed_kube_proxy_wins_and_the_rest_is_served_as_before(lab, mode):
    proxy = lab.proxy(mode)
    closed = serving("closed", "10.96.0.3", [V4.r], ingress=["203.0.113.3"], loadBalancerSourceRanges=["10.0.0.0/8"])
    proxy.write(*front(V4), *serving("web", "10.96.0.2", [V4.r]), *closed, *serving("empty", "10.96.0.4", []))
    proxy.start().kill()
    leave_kube_proxy_rules(lab, "nft", {"10.96.0.1": [V4.s]})
    assert lab.reached("10.96.0.1", times=1) == {V4.r}
    set_lease(lab, TABLES[mode], 1)
    eventually(lambda: lab.reached("10.96.0.1", times=1), {V4.s})
    assert lab.reached("10.96.0.2", times=1) == {V4.r}
    assert lab.reached("203.0.113.3", origin="outside", times=1) == {traffic.SILENT}
    assert lab.reached("10.96.0.4", times=1) == {traffic.REFUSED}
    assert proxy.agrees()


@pytest.mark.modes(NFTABLES, USERSPACE)
def test_the_lease_is_renewed_without_a_sync_and_is_never_drift(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*front(V4))
    set_lease(lab, TABLES[mode], 340)  # Any less, and a crash now would not outlast the kubelet's back-off for long.
    eventually(lambda: seconds_left(lab, TABLES[mode]) > 340)
    proxy.serve(*front(V6))
    assert lab.metric('kubeproxy_sync_full_proxy_rules_duration_seconds_count{ip_family="IPv4"}') == 1
    # In userspace mode, the table that serves during the restart is nftables mode's.
    proxy.stop()
    lab.sh("nft flush set ip vipline lease")
    proxy.launch(NO_API)
    eventually(lambda: seconds_left(lab, "vipline") > 100)


@pytest.mark.modes(NFTABLES)
def test_rules_that_no_proxy_looks_after_have_no_lease_and_doctor_says_so(lab, mode):
    proxy = lab.proxy(mode)
    proxy.write(*front(V4))
    assert "a hostPort or other DNAT rule takes precedence" in proxy.command("run", "--once").stderr
    assert "element ip vipline lease" not in proxy.command("render").stdout
    assert (seconds_left(lab, "vipline"), lab.reached("10.96.0.1", times=1)) == (0, {V4.r})
    assert "lease of nftables table ip vipline" in proxy.ask("doctor").stdout
    proxy.start()
    assert "lease" not in proxy.ask("doctor").stdout


@pytest.mark.modes(NFTABLES, USERSPACE)
def test_the_lease_outlasts_the_kubelets_back_off_unless_the_stop_was_clean(lab, mode):
    proxy = lab.proxy(mode)
    proxy.write(*front(V4))
    proxy.start().kill()
    assert seconds_left(lab, TABLES[mode]) > 360
    proxy.start().stop()
    assert 100 < seconds_left(lab, "vipline") <= 130


@pytest.mark.modes(NFTABLES, USERSPACE)
@pytest.mark.parametrize(
    "kube_proxy_starts",
    ["delete table ip kube-proxy", "flush chain ip kube-proxy nat-prerouting; flush chain ip kube-proxy nat-output"],
    ids=["iptables", "nftables"],
)
def test_leftover_rules_serve_external_frontends_only_until_kube_proxy_is_back(lab, mode, kube_proxy_starts):
    def external():
        targets = itertools.product([(V4.node, 30080), ("203.0.113.1", 80)], ("outside", "node"))
        sockets = [lab.enter_context(traffic.dial(lab, origin, *target, "tcp")) for target, origin in targets]
        return {answer.who for answer in traffic.exchange(sockets)}

    proxy = lab.proxy(mode)
    proxy.write(*front(V4))
    proxy.start().stop()
    lab.sh("nft flush set ip vipline lease")
    assert external() == {V4.r}
    lab.sh(f"nft '{kube_proxy_starts}'")
    assert V4.r not in external()
    assert lab.reached("10.96.0.1", times=1) == {V4.r}
    proxy.start().stop()
    lab.sh("nft flush set ip vipline lease")
    assert external() == {V4.r}


@pytest.mark.modes(NFTABLES, IPTABLES_NFT)
def test_calico_finds_chains_in_kube_proxys_table_only_in_nftables_mode(lab, mode):
    lab.sh("nft 'add table ip kube-proxy; add chain ip kube-proxy services'")
    proxy = lab.proxy(mode)
    for _ in range(2):
        log = proxy.command("run", "--once").stderr
        chains = lab.sh("nft list table ip kube-proxy || true")
        assert ("chain " in chains, "services" in chains) == (mode == NFTABLES, False)
    assert "removed" not in log
    assert proxy.command("cleanup", "--keep-kube-proxy").returncode == 0
    assert "kube-proxy" not in lab.sh("nft list tables")


@pytest.mark.modes(NFTABLES)
def test_an_exit_with_an_error_keeps_the_long_lease(lab, mode):
    proxy = lab.proxy(mode, "--bind-address-hard-fail")
    proxy.write(*front(V4))
    proxy.start().stop()
    lab.listen("node", "127.0.0.1", 10249)
    assert proxy.launch().process.wait(30) != 0
    assert seconds_left(lab, "vipline") > 360


@pytest.mark.modes(NFTABLES)
def test_rendered_rules_serve_external_frontends_without_a_placeholder(lab, mode):
    proxy = lab.proxy(mode)
    proxy.write(*front(V4))
    lab.sh("nft -f -", stdin=proxy.command("render").stdout)
    assert lab.reached("203.0.113.1", origin="outside", times=1) == {V4.r}


@pytest.mark.modes(NFTABLES)
def test_a_repair_does_not_hide_that_kube_proxy_has_started(lab, mode):
    proxy = lab.proxy(mode).start()
    lab.sh("nft 'delete table ip kube-proxy; flush chain ip vipline services'")
    eventually(lambda: "repaired with" in proxy.log())
    assert "table ip kube-proxy" not in lab.sh("nft list tables")
