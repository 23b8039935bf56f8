"""Doctor's walk of a packet through other programs' rules, as iptables and as libnftables list them."""

from ipaddress import ip_address

import pytest

from vipline.backend import Footprint
from vipline.diagnose.doctor.rules.from_iptables import fill_legacy_table
from vipline.diagnose.doctor.rules.from_json import rules_from_json
from vipline.diagnose.doctor.rules.ipsets import Ipsets
from vipline.diagnose.doctor.rules.model import CT_STATES, BaseChain, ForeignRule, ForeignTable
from vipline.diagnose.doctor.rules.ownership import Ownership
from vipline.diagnose.doctor.rules.walk import Walk

SYN = {"nfproto": 2, "l4proto": 6, "daddr": int(ip_address("10.96.0.1")), "dport": 80, "mark": 0, "ct status": 0}
SYN["ct state"] = CT_STATES["new"]
DPORT = {"payload": {"protocol": "tcp", "field": "dport"}}


def walked(table, guarded_mark=0, **fields):
    walk = Walk(table, SYN | fields, guarded_mark)
    walk.through("INPUT")
    return walk


def fate(table, **fields):
    walk = walked(table, **fields)
    if walk.end:
        return walk.end.rule.verdict if walk.end.rule else "policy"
    return "risk" if walk.risk else "pass"


def iptables(*rules, policy="ACCEPT"):
    table = ForeignTable("ip", "filter", "iptables-legacy")
    fill_legacy_table(table, "\n".join([f":INPUT {policy}", *(f"-A {rule}" for rule in rules)]), Ipsets())
    return table


def nftables(**chains):
    rules = {
        name: [it for rule in listed for it in rules_from_json(ForeignRule("", ""), rule, {})]
        for name, listed in chains.items()
    }
    return ForeignTable("inet", "theirs", hooks={"INPUT": BaseChain("input", 0)}, chains=rules)


@pytest.mark.parametrize(("option", "verb", "desired"), [("-j", "jump", "drop"), ("-g", "goto", "pass")])
def test_a_packet_comes_back_from_a_jump_and_not_from_a_goto(option, verb, desired):
    assert fate(iptables(f"INPUT {option} OTHER", "INPUT -j DROP", "OTHER -p udp -j ACCEPT")) == desired
    assert fate(nftables(INPUT=[[{verb: {"target": "other"}}], [{"drop": None}]], other=[])) == desired


@pytest.mark.parametrize(("port", "desired"), [(79, "pass"), (80, "drop"), (90, "drop"), (91, "pass")])
def test_a_range_of_ports_has_both_its_ends(port, desired):
    assert fate(iptables("INPUT -p tcp -m tcp --dport 80:90 -j DROP"), dport=port) == desired
    assert fate(iptables("INPUT -p tcp -m multiport --dports 22,80:90 -j DROP"), dport=port) == desired
    in_range = {"match": {"op": "==", "left": DPORT, "right": {"range": [80, 90]}}}
    assert fate(nftables(INPUT=[[in_range, {"drop": None}]]), dport=port) == desired


@pytest.mark.parametrize(
    ("rules", "desired"),
    [
        ([], "policy"),
        (["INPUT -j ACCEPT"], "pass"),
        (["INPUT -j RETURN", "INPUT -j ACCEPT"], "policy"),
        (["INPUT -j OTHER", "OTHER -j RETURN", "OTHER -j ACCEPT"], "policy"),
        (["INPUT -j LOG", "INPUT -j REJECT"], "reject"),
        (["INPUT ! -d 10.96.0.0/31 -j ACCEPT"], "policy"),
        (["INPUT -m iprange --dst-range 10.0.0.0-10.96.0.1 -j ACCEPT"], "pass"),
        (["INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"], "policy"),
        (["INPUT -m owner --uid-owner 7 -j ACCEPT"], "risk"),
        (["INPUT -m owner --uid-owner 7 -j DROP", "INPUT -j ACCEPT"], "risk"),
        (["INPUT -j MARK --set-xmark 0x1/0x1", "INPUT -m mark --mark 0x1 -j ACCEPT"], "pass"),
        (["INPUT -j INPUT"], "risk"),
    ],
)
def test_a_drop_is_certain_only_if_nothing_before_it_may_accept(rules, desired):
    assert fate(iptables(*rules, policy="DROP")) == desired


@pytest.mark.parametrize(("mask", "is_cleared"), [("0x4000", True), ("0xff", False)])
def test_clearing_our_mark_is_noticed(mask, is_cleared):
    walk = walked(iptables(f"INPUT -j MARK --set-xmark 0x0/{mask}"), 0x4000, mark=0x4001)
    assert bool(walk.unmarked_at) == is_cleared


def test_a_proxys_chains_are_left_unread_but_for_those_that_accept():
    ownership = Ownership.of([Footprint(chain_prefixes=["MY.-"], accepting_chains=["MY.-IN"])])
    table = ForeignTable("ip", "filter", unread_chains=ownership.unread_chains)
    names = "MY.-A", "MY.-IN", "MY.-INNER", "MYX-A", "KUBE-SERVICES", "KUBE-FORWARD", "KUBE-ROUTER-INPUT"
    assert [name for name in names if table.is_left_unread(name)] == ["MY.-A", "MY.-INNER", "KUBE-SERVICES"]
