"""The chains that do not depend on any frontend."""

from collections.abc import Iterator, Set

from vipline.addresses import Family
from vipline.model import FamilyRules
from vipline_backends.iptables.syntax import FILTER, MARK_MASQUERADE, NAT, PREFIX, ChainId, Chains, cidr, masked, words
from vipline_backends.iptables.tree import ADDRESSES, NODE_PORTS

_SERVICES, _LOCAL, _LEAVING, _HAIRPIN = (PREFIX + name for name in ("SERVICES", "LOCAL", "LEAVING", "HAIRPIN"))
# Localhost node ports need the sysctl. With it on, only the rule keeps neighbours from what listens on loopback.
ROUTE_LOCALNET = "net.ipv4.conf.all.route_localnet"
MARTIAN_GUARD = "! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"
_UNTRANSLATED = "-m conntrack --ctstate NEW -m conntrack ! --ctstate DNAT"


def fixed_chains(
    family: Family, rules: FamilyRules, health_check_ports: Set[int], mark: int, drops_invalid: bool
) -> Chains:
    marked = f"--mark {mark:#x}/{mark:#x}"
    loopback = "127.0.0.0/8" if family == 4 else "::1/128"
    ranges = [""] if rules.node_port_ranges is None else [f"-d {cidr(it)}" for it in rules.node_port_ranges]
    dispatch = {
        _SERVICES: [f"-j {ADDRESSES}", f"-m addrtype --dst-type LOCAL -j {_LOCAL}"],
        _LOCAL: [
            "" if rules.loopback_node_ports else f"-d {loopback} -j RETURN",
            *(words(inside, f"-g {NODE_PORTS}") for inside in ranges),
        ],
    }
    nat = {
        "PREROUTING": [f"-j {_SERVICES}"],
        "OUTPUT": [f"-j {_SERVICES}"],
        "POSTROUTING": [f"-j {PREFIX}POSTROUTING"],
        MARK_MASQUERADE: [f"-j MARK --set-xmark {mark:#x}/{mark:#x}"],
        f"{PREFIX}POSTROUTING": [
            f"! -o lo -m mark ! {marked} -m conntrack --ctstate DNAT -j {_HAIRPIN}",
            f"-m mark ! {marked} -j RETURN",
            f"-j MARK --set-xmark 0x0/{mark:#x}",
            "-j MASQUERADE --random-fully",
        ],
        _HAIRPIN: [*_return_unless_hairpin(family), f"-j {MARK_MASQUERADE}"],
    }
    filter_table = {
        **{hook: [f"-j {PREFIX}{hook}"] for hook in ("INPUT", "FORWARD", "OUTPUT")},
        f"{PREFIX}INPUT": [
            MARTIAN_GUARD if rules.loopback_node_ports else "",
            f"{_UNTRANSLATED} -j {_SERVICES}",
            *(f"-p tcp -m tcp --dport {port} -j ACCEPT" for port in sorted(health_check_ports)),
        ],
        f"{PREFIX}FORWARD": [
            "-m conntrack --ctstate INVALID -j DROP" if drops_invalid else "",
            f"{_UNTRANSLATED} -j {_LEAVING}",
            f"-m mark {marked} -j ACCEPT",
            "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        ],
        f"{PREFIX}OUTPUT": [f"{_UNTRANSLATED} -j {_LEAVING}"],
        _LEAVING: [f"-j {ADDRESSES}", *(f"-d {cidr(it)} -j DROP" for it in rules.service_cidrs)],
    }
    return {
        ChainId(table, name): tuple(filter(None, lines))
        for table, chains in ((NAT, nat), (FILTER, filter_table))
        for name, lines in (chains | dispatch).items()
    }


def _return_unless_hairpin(family: Family) -> Iterator[str]:
    """iptables cannot compare two fields, so we compare each bit. Most packets leave at the first few."""
    for bit in range(32 if family == 4 else 128):
        one = masked(family, 1 << bit, 1 << bit)
        yield f"-s {one} ! -d {one} -j RETURN"
        yield f"! -s {one} -d {one} -j RETURN"
