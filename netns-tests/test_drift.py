"""Other programs change our rules, and their own."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from lab.network import V4, V6
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, MODES
from support.manifests import serving
from support.waiting import SLOWDOWN, eventually

OBJECTS = [*serving("web", "10.96.0.1", [V4.r]), *serving("six", "fd00:96::1", [V6.r])]
KEY = "10.96.0.1 . tcp . 80"
FLUSH = "nft flush ruleset"
EDITS = {
    "nftables": [
        FLUSH,
        "nft delete table ip6 vipline",
        "nft flush chain ip vipline services",
        "nft insert rule ip vipline nat-prerouting drop",
        "nft add chain ip vipline filter-forward '{ policy drop; }'",
        "nft add table ip vipline '{ flags dormant; }'",
        f"nft delete element ip vipline frontend-shapes '{{ {KEY} }}'",
        f"nft 'delete element ip vipline endpoints-1 {{ {KEY} . 7680:0 }};"
        f" add element ip vipline endpoints-1 {{ {KEY} . 7680:0 : {V4.s} . 8080 }}'",
        "nft 'add chain ip vipline trap; add element ip vipline shapes { * : goto trap, 1:1 : drop };"
        " add element ip vipline frontend-shapes { 10.96.0.9 . icmp . 1 : 1:1 }'",
        "nft flush map ip vipline shapes",
        "nft 'flush chain ip vipline filter-forward; flush chain ip vipline filter-output;"
        " flush chain ip vipline tag-external;"
        " delete set ip vipline cluster-ips; add set ip vipline cluster-ips { type mark; }'",
        "nft 'flush chain ip vipline nat-output; delete chain ip vipline nat-output; add chain ip vipline nat-output'",
    ],
    "iptables": [
        "for t in nat filter; do IPTABLES -t $t -F; IPTABLES -t $t -X; done",
        "IPTABLES -t nat -F PREROUTING",
        "IPTABLES -t nat -A OUTPUT -j VIPLINE-SERVICES",
        "IPTABLES -t nat -F VIPLINE-IP-001",
        f"IPTABLES -t nat -R VIPLINE-IP-001 2 -d 10.96.0.1 -p tcp --dport 80 -j DNAT --to-destination {V4.s}:8080",
        "IPTABLES -I VIPLINE-FORWARD -j DROP",
        "IPTABLES -t nat -N VIPLINE-STRAY",
    ],
    "ipvs": [
        FLUSH,
        "ipvsadm -C",
        f"ipvsadm -d -t 10.96.0.1:80 -r {V4.r}:8080",
        f"ipvsadm -e -t 10.96.0.1:80 -r {V4.r}:8080 -m -w 0",
        f"ipvsadm -e -t 10.96.0.1:80 -r {V4.r}:8080 -m -x 1",
        "ipvsadm -E -t 10.96.0.1:80 -s lc",
        "ip route flush table 118",
        "ip -6 rule del table 118",
        "ip link delete kube-ipvs0",
    ],
    "userspace": [
        FLUSH,
        "nft flush chain ip vipline-userspace services",
        "ip route del local 169.254.86.76 table local",
    ],
}


names_our_rules = pytest.mark.modes(*MODES)


def edits_for(mode):
    return [edit.replace("IPTABLES", f"iptables-{mode.variant}") for edit in EDITS[mode.name]]


@names_our_rules
def test_every_edit_is_repaired_and_counted(proxy):
    lab = proxy.lab
    proxy.serve(*OBJECTS)
    for edit in edits_for(proxy.mode):
        repairs = lab.metric("vipline_drift_repairs_total")
        with proxy.paused():
            lab.sh(edit)
        eventually(lambda repairs=repairs: lab.metric("vipline_drift_repairs_total") > repairs)
        eventually(lambda: lab.reached("10.96.0.1") | lab.reached("fd00:96::1"), {V4.r, V6.r})
    eventually(proxy.agrees)


@names_our_rules
def test_only_the_difference_is_written(proxy):
    proxy.serve(*OBJECTS)
    logged = len(proxy.log())
    proxy.lab.sh(edits_for(proxy.mode)[6 if proxy.mode.name == "nftables" else 2])
    eventually(lambda: "repaired with" in proxy.log()[logged:])
    assert int(proxy.log()[logged:].split("repaired with ")[1].split()[0]) == 1


@pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY)
def test_no_repair_comes_between_a_scripts_flush_and_its_deletion_of_chains(proxy):
    proxy.serve(*OBJECTS)
    iptables, statuses = f"iptables-{proxy.mode.variant}", []
    for tenths in range(5):  # One of these has the proxy look during the gap.
        time.sleep(tenths / 10)
        repairs = proxy.lab.metric("vipline_drift_repairs_total")
        script = f"date +%s.%N; {iptables} -F; sleep 0.15; {iptables} -X && echo 0 || echo $?; date +%s.%N"
        started, status, ended = map(float, proxy.lab.sh(script).split())
        statuses += [status] if ended - started < 0.3 else []  # The proxy waits for no longer gap.
        eventually(lambda repairs=repairs: proxy.lab.metric("vipline_drift_repairs_total") > repairs)
    assert not any(statuses)
    eventually(proxy.agrees)


@pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY)
def test_a_script_that_never_ends_does_not_hold_up_a_repair(proxy):
    proxy.serve(*OBJECTS)
    iptables, done = f"iptables-{proxy.mode.variant} --wait -t nat", proxy.lab.directory / "done"
    script = f"for i in $(seq 600); do [ -e {done} ] || {{ {iptables} -N VIPLINE-STRAY-$i; sleep 0.05; }}; done"
    proxy.lab.sh(f"{iptables} -F PREROUTING")
    with ThreadPoolExecutor() as pool:
        editing = pool.submit(proxy.lab.sh, script)
        try:
            eventually(lambda: proxy.lab.reached("10.96.0.1", times=1), {V4.r})
            assert not editing.done()
        finally:
            done.touch()


@names_our_rules
def test_a_udp_flow_that_began_while_the_rules_were_missing_is_repaired(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*OBJECTS)
    lab.sh(
        "nft add table ip other; nft add chain ip other c '{ type nat hook prerouting priority 0; }';"
        " nft add rule ip other c ct state new"
    )
    edits = {"nftables": "nft flush chain ip vipline services", "ipvs": "nft flush chain ip vipline-ipvs steer"}
    with proxy.paused():
        lab.sh(edits.get(mode.name) or edits_for(mode)[1])
        flow = lab.flow("10.96.0.1")
        assert flow() != V4.r
    eventually(flow, V4.r)


@pytest.mark.flags("-v=2")
def test_other_programs_own_rules_cause_no_write(proxy):
    proxy.serve(*OBJECTS)
    proxy.lab.sh(
        "nft add table ip firewall; nft add chain ip firewall vipline; nft delete table ip firewall;"
        " for v in nft legacy; do iptables-$v -N THEIRS; iptables-$v -A INPUT -j THEIRS;"
        " iptables-$v -t nat -I OUTPUT -j RETURN -d 192.0.2.1; done;"
        " ip route add 10.9.9.9 dev lo; if [ -e /proc/net/ip_vs ]; then ipvsadm -A -t 10.9.9.9:80; fi"
    )
    state = proxy.lab.kernel_state()
    time.sleep(1.5 + SLOWDOWN / 4)
    assert proxy.lab.kernel_state() == state
    assert proxy.lab.metric("vipline_drift_repairs_total") == 0
