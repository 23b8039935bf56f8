"""`vipline doctor` and other programs' rules. Real packets say what each ruleset does, and it must say the same."""

import shlex
import sys

import pytest

from lab import Lab, debian, traffic
from lab.doctor import examine, findings, mend, words
from lab.network import V4, V6
from lab.others import NATIVE_RULES, iptables, leave_kube_proxy_rules
from lab.proxy import IPTABLES_LEGACY, IPVS, NFTABLES, USERSPACE
from support.manifests import serving
from vipline.diagnose.doctor.rules import listing, programs

pytestmark = pytest.mark.xdist_group("doctor")
SERVICES = [
    *serving("web", "10.96.0.1", [V4.r], node_port=30080, protocols=["TCP"]),
    *serving("web6", "fd00:96::1", [V6.r], protocols=["TCP"]),
]
_TRIPS = (
    ("client", "10.96.0.1", 80),
    ("client", "fd00:96::1", 80),
    ("node", "10.96.0.1", 80),
    ("outside", V4.node, 30080),
)

HOST_FIREWALL = """
table inet host {
    set banned { type ipv4_addr; flags interval; elements = { 203.0.113.0/24 } }
    chain input {
        type filter hook input priority 0; policy drop
        ct state vmap { established : accept, related : accept, invalid : drop }
        iif lo accept; meta l4proto { icmp, icmpv6 } accept; tcp dport 22 limit rate 5/second accept
    }
    chain forward {
        type filter hook forward priority 0
        ip saddr @banned drop; tcp flags & (syn | ack) == syn limit rate over 1000/second drop
        tcp flags != syn ct state new drop; fib saddr . iif oif missing drop; tcp dport 25 reject
    }
    chain unused { drop; }
}
table inet asleep { flags dormant; chain forward { type filter hook forward priority 0; policy drop; }; }
"""
# These are cut down from the rules of Docker, Calico, flannel, the portmap plug-in and the kubelet.
NEIGHBOURS = """*raw
-A PREROUTING -d 169.254.20.10/32 -p udp --dport 53 -j NOTRACK
-A PREROUTING -i pod-+ -m rpfilter --invert -j DROP
COMMIT
*nat
:DOCKER -
:CNI-HOSTPORT-DNAT -
-A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
-A PREROUTING -m addrtype --dst-type LOCAL -j CNI-HOSTPORT-DNAT
-A POSTROUTING -m mark --mark 0x4000/0x4000 -m comment --comment "-j flanneld masq" -j RETURN
-A POSTROUTING -s 172.17.0.0/16 ! -o docker0 -j MASQUERADE
-A DOCKER ! -i docker0 -p tcp --dport 8000 -j DNAT --to-destination 172.17.0.2:80
-A CNI-HOSTPORT-DNAT -p udp --dport 30080 -j MARK --set-xmark 0x2000/0x2000
-A CNI-HOSTPORT-DNAT -p udp --dport 30080 -j DNAT --to-destination 10.244.1.12:80
COMMIT
*filter
:FORWARD DROP
:DOCKER-ISOLATION -
:KUBE-FIREWALL -
:cali-FORWARD -
:cali-fw -
-A INPUT -j KUBE-FIREWALL
-A FORWARD -p gre -j DROP
-A KUBE-FIREWALL ! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP
-A FORWARD -j cali-FORWARD
-A FORWARD -j DOCKER-ISOLATION
-A FORWARD -o docker0 -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A FORWARD -m mark --mark 0x10000/0x10000 -j ACCEPT
-A FORWARD -m set --match-set pods src -j ACCEPT
-A FORWARD -m set --match-set pods dst -j ACCEPT
-A DOCKER-ISOLATION -i docker0 ! -o docker0 -j DROP
-A cali-FORWARD -j MARK --set-xmark 0x0/0xf0000
-A cali-FORWARD -i pod-+ -g cali-fw
-A cali-fw -m conntrack --ctstate INVALID -j DROP
-A cali-fw -i pod-b -j DROP
-A cali-fw -j MARK --set-xmark 0x10000/0x10000
-A cali-fw -m mark --mark 0x10000/0x10000 -j RETURN
-A cali-fw -j DROP
COMMIT
"""


def _nft(hook, rules, family="inet", priority=0, more=""):
    chain = f"chain through {{ type filter hook {hook} priority {priority}; {rules}; }}"
    return f"nft 'table {family} warden {{ {more} {chain}; }}'"


# In the iptables commands, $4 and $6 stand for one variant's programs.
FAULTS = {
    "catch-all": ("firewall", _nft("forward", "ct state established,related accept; reject")),
    "policy": ("firewall", _nft("forward", "policy drop; ct state new accept", "ip6")),
    "jump to a set": (
        "firewall",
        _nft(
            "forward",
            "ct state vmap { new : jump inner }",
            more="set s { type ipv4_addr . inet_service; flags interval; elements = { 10.244.2.0/24 . 8000-9000 }; };"
            "chain inner { udp dport 8080 return; ip daddr . tcp dport @s drop; };",
        ),
    ),
    "anonymous chain": ("firewall", _nft("forward", "jump { tcp dport 8080 drop; }")),
    "before DNAT": ("firewall", _nft("prerouting", "tcp dport 30000-32767 drop", "ip", -150)),
    "after DNAT": (None, _nft("forward", "ip daddr 10.96.0.0/12 drop; tcp dport 80 drop")),
    "original address": ("firewall", _nft("output", "ct original ip daddr 10.96.0.1 reject")),
    "ingress": ("firewall", _nft('ingress device "uplink"', "tcp dport 30080 drop", "netdev")),
    "untracked replies": ("notrack", _nft("prerouting", "tcp sport 8080 notrack", priority=-300)),
    "iptables policy": ("firewall", "$6 -P FORWARD DROP"),
    "iptables goto": (
        "firewall",
        "$4 -N warden; $4 -A FORWARD -i up+ -g warden; $4 -A warden -m state --state ESTABLISHED -j RETURN;"
        "$4 -A warden -p tcp -m multiport ! --dports 22,443 -m comment --comment 'a b' -j REJECT",
    ),
    "ipset": (
        "firewall",
        "ipset -exist create warden hash:ip,port; ipset -exist add warden 10.244.2.31,8080;"
        "$4 -A FORWARD -m set --match-set warden dst,dst -j DROP",
    ),
    "iptables NOTRACK": ("notrack", "$4 -t raw -A PREROUTING -d 10.96.0.0/16 -j CT --notrack"),
    "iptables DNAT": ("firewall", "$4 -t nat -A OUTPUT -d 10.96.0.1 -j DNAT --to-destination 10.244.1.12"),
}


@pytest.fixture(scope="module")
def _node():
    with Lab() as lab:
        proxy = lab.proxy(NFTABLES)
        proxy.write(*SERVICES)
        yield proxy.start()


@pytest.fixture
def node(_node):
    """The tests share one proxy, and each takes its own rules away."""
    yield _node
    lab = _node.lab
    lab.sh("nft list tables | grep -v vipline | sed 's/^/delete /' | nft -f -")
    for family, name in (4, "ip"), (6, "ip6"):
        if tables := lab.sh(f"cat /proc/net/{name}_tables_names").split():
            empty = "".join(
                f"*{table}\n:OUTPUT ACCEPT\n" + ":FORWARD ACCEPT\n" * (table == "filter") + "COMMIT\n"
                for table in tables
            )
            lab.sh(iptables(lab, "legacy", family, "-restore"), stdin=empty)


def works(lab, trips=_TRIPS, seconds=3):
    sockets = [traffic.dial(lab, *trip, "tcp") for trip in trips]
    answers = {answer.who for answer in traffic.exchange(sockets, seconds)}
    for sock in sockets:
        sock.close()
    lab.sh("conntrack -F 2>/dev/null")
    return answers <= {V4.r, V6.r}


def is_broken(lab, trips=_TRIPS):
    return not works(lab, trips, seconds=0.2)


def plant(lab, script, variant="nft"):
    lab.sh(script.replace("$4", iptables(lab, variant)).replace("$6", iptables(lab, variant, 6)))


@pytest.mark.parametrize(
    ("name", "variant"),
    [(name, it) for name, (_, script) in FAULTS.items() for it in ["nft", "legacy"][: 1 + ("$" in script)]],
)
def test_it_agrees_with_real_packets_and_its_fix_works(node, name, variant):
    check, script = FAULTS[name]
    plant(node.lab, script, variant)
    found = examine(node).findings
    assert [finding.check for finding in found] == [check] * bool(check)
    assert is_broken(node.lab) if check else works(node.lab)
    if check:
        assert ("warden" if "$" not in script else f"tables-{variant}") in found[0].summary
        mend(node, *found)
        assert works(node.lab)


@pytest.mark.parametrize("variant", ["nft", "legacy"])
def test_harmless_neighbours_are_no_finding(node, variant):
    lab = node.lab
    lab.sh("ipset -exist create pods hash:net; ipset -exist add pods 10.244.0.0/16")
    lab.sh(f"{iptables(lab, variant, suffix='-restore')} --noflush", stdin=NEIGHBOURS)
    lab.sh("nft -f -", stdin=HOST_FIREWALL + NATIVE_RULES * (variant == "legacy"))
    diagnosis = examine(node)
    assert diagnosis.findings == []
    assert [note.text.partition(" table filter ")[2][:24] for note in diagnosis.notes] == ["enforces NetworkPolicies"]
    assert works(lab)


def test_a_host_port_and_other_users_of_the_mark(node):
    plant(node.lab, "$4 -t nat -N CNI-DN-1; $4 -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j CNI-DN-1")
    plant(node.lab, "$4 -t nat -A CNI-DN-1 -p tcp --dport 30080 -j DNAT --to-destination 10.244.1.12:8080")
    plant(node.lab, "$4 -t mangle -A OUTPUT -p udp -j MARK --or-mark 0x6000", "legacy")
    plant(node.lab, _nft("forward", "meta mark set 1") + "; ip rule add fwmark 0x4000/0x4000 table 7 priority 70")
    try:
        port, cleared, shared = examine(node).findings
    finally:
        node.lab.sh("ip rule del priority 70")
    assert (port.check, port.services, "CNI-DN-1" in port.summary) == ("node-port", ["default/web"], True)
    assert "inet warden clears our mark 0x4000" in cleared.summary
    assert [line.partition(":")[0] for line in shared.evidence] == [
        "Chain OUTPUT of iptables-legacy table mangle sets it",
        "A routing rule tests it",
    ]
    assert shared.fix.endswith("--iptables-masquerade-bit=12")


def test_a_drop_that_depends_on_what_we_cannot_judge_is_a_note(node):
    plant(node.lab, _nft("forward", 'policy drop; meta hour "00:00"-"23:59" accept'))
    diagnosis = examine(node)
    assert diagnosis.findings == []
    assert "chain through of nftables table inet warden may drop" in diagnosis.notes[0].text


def test_tables_are_still_judged_when_the_libraries_crash(node, monkeypatch):
    monkeypatch.setattr(listing, "run_child", lambda *_: programs.run(sys.executable, "-c", "import os; os.abort()"))
    plant(node.lab, _nft("forward", 'ct state established accept; iifname "pod-*" tcp dport 8080 reject'))
    plant(node.lab, "$4 -P FORWARD DROP", "legacy")
    node.lab.sh("nft -f -", stdin=HOST_FIREWALL)
    diagnosis = examine(node)
    assert sorted(finding.summary for finding in diagnosis.findings) == [
        "Chain FORWARD of iptables-legacy table filter drops Service traffic",
        "Chain through of nftables table inet warden rejects Service traffic",
    ]
    assert any(
        "libnftables cannot list nftables table inet warden (it crashed" in note.text for note in diagnosis.notes
    )


def test_a_table_of_a_newer_nft_is_judged(node):
    """Its sets crash the libnftables of Debian 12."""
    newer = shlex.join(debian.command(debian.unpacked("trixie", "nftables"), "usr/sbin/nft"))
    sets = "set a { typeof ip saddr . tcp dport; }; map b { type ipv4_addr : ipv4_addr . inet_service; };"
    node.lab.sh(newer + _nft("forward", "ct state established,related accept; reject", more=sets).removeprefix("nft"))
    try:
        diagnosis = examine(node)
    finally:
        node.lab.sh(f"{newer} delete table inet warden")
    assert [finding.fix for finding in diagnosis.findings] == [
        "nft insert rule inet warden through ct status dnat accept"
    ]


def test_a_table_that_is_full_of_a_proxys_chains_is_listed_chain_by_chain(node):
    leave_kube_proxy_rules(node.lab, "nft", {f"10.96.7.{number}": [V4.a] for number in range(1, 60)})
    plant(node.lab, "$4 -t nat -A PREROUTING -p tcp -m multiport --dports 30080,30081 -j REDIRECT")
    stale, port = examine(node).findings
    assert stale.check == "stale-rules"
    assert port.evidence[0] == "Rule: -A PREROUTING -p tcp -m multiport --dports 30080,30081 -j REDIRECT"


@pytest.mark.modes(IPVS, USERSPACE)
def test_an_input_policy_of_drop_stops_the_modes_that_use_that_hook(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*SERVICES)
    lab.sh("nft -f -", stdin=HOST_FIREWALL)
    assert is_broken(lab)
    # In IPVS mode, node ports need a rule of their own.
    for _ in range(1 + (mode == IPVS)):
        (found,) = findings(proxy).values()
        assert "Chain input of nftables table inet host drops" in words(found)
        mend(proxy, found)
    assert works(lab)
    assert not findings(proxy)


@pytest.mark.modes(IPTABLES_LEGACY)
def test_iptables_mode_gets_masqueraded_connections_past_a_policy_of_drop(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*SERVICES)
    plant(lab, "$4 -P FORWARD DROP", mode.variant)
    assert is_broken(lab, _TRIPS[:1])
    assert "from a Pod" in words(findings(proxy)["firewall"])
    plant(lab, "$4 -A FORWARD -s 10.244.0.0/16 -j ACCEPT", mode.variant)
    assert works(lab)
    assert not findings(proxy)
