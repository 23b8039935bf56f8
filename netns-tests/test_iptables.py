"""What hosts rely on in iptables mode."""

import fcntl
import time
from pathlib import Path

import pytest

from lab.network import V4, V6
from lab.others import iptables, leave_kube_proxy_rules
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, Mode
from lab.traffic import REFUSED, SILENT
from support.manifests import endpoint_slice, node, service, serving
from support.waiting import eventually

pytestmark = pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY)
WEB = serving("web", "10.96.0.1", [V4.r], node_port=30080)


def test_the_kubelets_hint_decides_the_variant_and_our_own_rules_do_not(lab, mode):
    other = "legacy" if mode.variant == "nft" else "nft"
    assert lab.proxy(Mode("iptables", other)).command("run", "--once").returncode == 0
    lab.sh(f"ip6tables-{mode.variant} -t mangle -N KUBE-IPTABLES-HINT")
    proxy = lab.proxy(Mode("iptables")).start()
    assert f"using iptables-{mode.variant}: the kubelet's hint chain is there" in proxy.log()
    assert "libxtables" not in Path(f"/proc/{proxy.process.pid}/maps").read_text()
    assert "VIPLINE" in lab.sh(f"iptables-{mode.variant}-save")
    assert "VIPLINE" not in lab.sh(f"iptables-{other}-save")


def test_services_and_health_checks_work_under_policies_of_drop(lab, mode):
    lab.sh(f"iptables-{mode.variant} -P FORWARD DROP; iptables-{mode.variant} -P INPUT DROP")
    edge = serving(
        "edge", "10.96.0.2", [V4.a], ingress=["203.0.113.1"], externalTrafficPolicy="Local", healthCheckNodePort=31000
    )
    lab.proxy(mode).start().serve(*WEB, *edge)
    assert lab.reached(V4.node, 30080, origin="outside") == {V4.r}
    eventually(lambda: lab.status(V4.node, 31000, origin="outside"), 200)
    assert lab.reached(V4.r, 8080, origin="outside", times=1) == {SILENT}


def test_a_network_plug_in_can_ask_for_masquerade_and_its_chain_survives_cleanup(lab, mode):
    proxy = lab.proxy(mode, "--iptables-masquerade-bit=5").start()
    lab.sh(f"iptables-{mode.variant} -t nat -A PREROUTING -d {V4.s} -j KUBE-MARK-MASQ")
    assert {answer.peer for answer in lab.ask(V4.s, 8080)} == {"192.168.60.2"}
    proxy.stop()
    assert proxy.command("cleanup").returncode == 0
    assert "-A KUBE-MARK-MASQ -j MARK --set-xmark 0x20/0x20" in lab.sh(f"iptables-{mode.variant}-save")


def test_node_ports_stay_closed_while_there_is_no_node_to_name_their_addresses(lab, mode):
    proxy = lab.proxy(mode, "--nodeport-addresses=primary").start()
    web = (
        service("web", "10.96.0.1", "fd00:96::1", node_port=30080),
        *(endpoint_slice("web", [at.r]) for at in (V4, V6)),
    )
    for name, desired in ("another", {REFUSED}), ("node-1", {V4.r, V6.r}):
        proxy.serve(node(name), *web)
        assert {lab.reached(at.node, 30080, origin="outside", times=1).pop() for at in (V4, V6)} == desired


def test_an_endpoint_that_is_its_frontend_meets_only_the_blocks_that_are_meant_for_its_client(proxy, at):
    """The kernel does not count such a translation as DNAT, so the filter table sees the connection."""

    def own(name, cluster_ip, address, port, **fields):
        return service(name, cluster_ip, port=port, **fields), endpoint_slice(name, [address], port=port)

    lab, ranges = proxy.lab, [f"{at.node}/{32 if at is V4 else 128}"]
    proxy.serve(
        *own("cluster", at.r, at.r, 8080),
        *own("remote", at.cluster + "2", at.s, 8080, ingress=[at.s], externalTrafficPolicy="Local"),
        *own("here", at.cluster + "3", at.node, 8081, ingress=[at.node], loadBalancerSourceRanges=ranges),
    )
    for origin in "client", "node":
        assert [lab.reached(it, 8080, origin=origin, times=1) for it in (at.r, at.s)] == [{at.r}, {at.s}]
    assert lab.reached(at.r, 8081, times=1) == {REFUSED}
    assert lab.reached(at.s, 8080, origin="outside", times=1) == {SILENT}
    assert lab.reached(at.node, 8081, origin="node", times=1) == {at.node}
    # On the node's own address, a node port of that number wins. So the load balancer gets another of its addresses.
    gateway, bits = ("10.244.1.1", 32) if at is V4 else ("fd00:244:1::1", 128)
    proxy.serve(
        *own(
            "here", at.cluster + "3", gateway, 8081, ingress=[gateway], loadBalancerSourceRanges=[f"{gateway}/{bits}"]
        ),
        *serving("same-number", at.cluster + "4", [], node_port=8081),
    )
    assert lab.reached(gateway, 8081, origin="node", times=1) == {gateway}
    assert lab.reached(at.node, 8081, times=1) == {REFUSED}


def test_a_change_rewrites_only_its_own_chain(proxy):
    others = [obj for n in range(2, 40) for obj in serving(f"s{n}", f"10.96.0.{n}", [V4.r])]
    proxy.serve(*others, *serving("web", "10.96.0.1", [V4.r], protocols=["TCP"]))
    proxy.serve(*others, *serving("web", "10.96.0.1", [V4.s], protocols=["TCP"]))
    assert proxy.lab.metric('kubeproxy_sync_proxy_rules_iptables_last{ip_family="IPv4",table="nat"}') == 2


def test_a_chain_that_another_program_jumps_to_blocks_nothing(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*WEB)
    lab.sh(f"iptables-{mode.variant} -t nat -N THEIRS; iptables-{mode.variant} -t nat -A THEIRS -j VIPLINE-IP-001")
    proxy.serve(*serving("other", "10.96.0.2", [V4.s]))
    assert lab.reached("10.96.0.2") == {V4.s}
    assert "10.96.0.1/32" not in lab.sh(f"iptables-{mode.variant}-save")
    assert proxy.agrees()


@pytest.mark.modes(IPTABLES_LEGACY)
def test_the_lock_is_waited_for(proxy):
    with open(proxy.lab.directory / "xtables.lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        proxy.write(*WEB)
        time.sleep(1)
        assert "10.96.0.1" not in proxy.lab.sh("iptables-legacy-save")
    eventually(lambda: proxy.lab.reached("10.96.0.1"), {V4.r})


@pytest.mark.parametrize("catch_all", ["-j REJECT", "-m comment --comment 'all the rest' -j FIREWALL"])
def test_our_accepts_follow_a_policy_engine_and_precede_a_catch_all(lab, mode, catch_all):
    rules = [
        *(f"-N {chain}" for chain in ("POLICY", "FIREWALL", "LATER")),
        f"-A POLICY -d {V4.s} -j DROP",
        "-A FIREWALL -j DROP",
        "-A FORWARD -p udp -j DROP",
        "-A FORWARD -m comment --comment 'network policy' -j POLICY",
        f"-A FORWARD {catch_all}",
        "-A FORWARD -j LATER",
    ]
    lab.sh("; ".join(f"{iptables(lab, mode.variant)} {rule}" for rule in rules))
    proxy = lab.proxy(mode).start()
    proxy.serve(*WEB, *serving("denied", "10.96.0.2", [V4.s], node_port=30081), *serving("empty", "10.96.0.3", []))
    assert lab.reached(V4.node, 30080, origin="outside", times=1) == {V4.r}
    assert lab.reached(V4.node, 30081, origin="outside", times=1) == {SILENT}
    assert lab.reached("10.96.0.3", protocol="udp", times=1) == {REFUSED}
    assert proxy.agrees()


def test_a_script_can_pause_between_flushing_and_deleting_our_chains(lab, mode):
    proxy, program = lab.proxy(mode).start(), iptables(lab, mode.variant)
    proxy.serve(*WEB)
    lab.sh(f"{program} -F; {program} -t nat -F")
    flushed_at = time.monotonic()
    proxy.write(*WEB, *serving("added", "10.96.0.2", [V4.s]), *serving("empty", "10.96.0.3", []))
    eventually(lambda: "-d 127.0.0.0/8" in lab.sh(f"{program} -S INPUT"))
    time.sleep(max(0, flushed_at + 2 - time.monotonic()))
    lab.sh(f"{program} -X; {program} -t nat -X")
    eventually(lambda: lab.reached("10.96.0.2", times=1), {V4.s})
    assert "127.0.0.0/8" not in lab.sh(f"{program} -S INPUT")
    assert proxy.agrees()


def test_kube_proxys_first_sync_disconnects_the_rules_that_we_left(lab, mode):
    proxy = lab.proxy(mode)
    proxy.write(*WEB)
    proxy.start().stop()
    assert lab.reached(V4.node, 30080, origin="outside", times=1) == {V4.r}
    leave_kube_proxy_rules(lab, mode.variant, {"10.96.0.1": [V4.s]})
    assert lab.reached(V4.node, 30080, origin="outside", times=1) == {REFUSED}
    assert proxy.command("cleanup", "--keep-kube-proxy").returncode == 0
    assert lab.reached("10.96.0.1", times=1) == {V4.s}
    assert "VIPLINE" not in lab.kernel_state()


@pytest.mark.modes(IPTABLES_NFT)
def test_a_flush_is_repaired_though_no_script_deletes_our_chains(proxy):
    proxy.serve(*WEB)
    proxy.lab.sh("iptables-nft -t nat -F")
    eventually(lambda: "10.96.0.1" in proxy.lab.sh("iptables-nft-save -t nat"), seconds=8)
