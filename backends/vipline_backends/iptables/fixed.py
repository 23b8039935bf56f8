"""The chains that do not depend on any frontend."""

from collections.abc import Iterator, Set
from functools import cache
from ipaddress import ip_network
from typing import NamedTuple

from vipline.addresses import Family
from vipline.model import FamilyRules
from vipline_backends.iptables.accepts import FORWARD_ACCEPT, INPUT_ACCEPT
from vipline_backends.iptables.syntax import (
    ENTRY_CHAIN,
    ENTRY_RULES,
    FILTER,
    FRONTENDS,
    INPUT,
    LOOPBACK_GUARD,
    MARK_CHAIN,
    NAT,
    PREFIX,
    ChainId,
    Chains,
    Rules,
    address_bits,
    cidr,
    masked,
    reject,
    set_mark,
    top_bit,
    words,
)
from vipline_backends.iptables.tree import ADDRESSES, NODE_PORTS

_SERVICES, _LOCAL, _HAIRPIN = (PREFIX + name for name in ("SERVICES", "LOCAL", "HAIRPIN"))
OTHER_PORTS = f"{PREFIX}OTHER-PORTS"
POSTROUTING = ChainId(NAT, f"{PREFIX}POSTROUTING")
NAT_SERVICES = ChainId(NAT, _SERVICES)
FILTER_SERVICES = ChainId(FILTER, _SERVICES)
# This empty chain records that KUBE-MARK-MASQ was there before us, and so is not ours to delete.
MARK_CHAIN_WAS_FOUND = ChainId(NAT, f"{PREFIX}KEEP-MARK-MASQ")
# A TCP segment beyond the window is not translated, and the reset that answers it would end the connection.
_DROP_INVALID_RESETS = "-p tcp -m tcp --tcp-flags RST RST -m conntrack --ctstate INVALID -j DROP"
_SKIP_LOOPBACK = {4: "-d 127.0.0.0/8 -j RETURN", 6: "-d ::1/128 -j RETURN"}
_UNTRANSLATED = "-m conntrack --ctstate NEW -m conntrack ! --ctstate DNAT"


class RuleOptions(NamedTuple):
    """What the rules take from the settings and from the host."""

    masquerade_mark: int
    drops_invalid: bool
    guards_loopback: bool
    counts_connections: bool


def fixed_chains(family: Family, rules: FamilyRules, health_check_ports: Set[int], options: RuleOptions) -> Chains:
    """The nat table translates. The filter table has the same tree, for the connections that nobody translated."""
    mark = options.masquerade_mark
    marked = f"--mark {mark:#x}/{mark:#x}"
    ranges = [""] if rules.node_port_ranges is None else [f"-d {cidr(network)}" for network in rules.node_port_ranges]
    dispatch = [
        f"-j {ADDRESSES}",
        f"-m addrtype --dst-type LOCAL -j {_LOCAL}",
        *(f"-d {cidr(ip_network(address))} -j {_LOCAL}" for address in rules.vrf_node_port_addresses),
    ]
    to_node_ports = [
        "" if rules.loopback_node_ports else _SKIP_LOOPBACK[family],
        *(words(inside, f"-g {NODE_PORTS}") for inside in ranges),
    ]
    drop_invalid_resets = _DROP_INVALID_RESETS if options.drops_invalid else ""
    nat = {
        _SERVICES: [f"-j {ENTRY_CHAIN.name}"],
        ENTRY_CHAIN.name: list(ENTRY_RULES),
        FRONTENDS: dispatch,
        _LOCAL: to_node_ports,
        "PREROUTING": [f"-j {_SERVICES}"],
        "OUTPUT": [f"-j {_SERVICES}"],
        "POSTROUTING": [f"-j {POSTROUTING.name}"],
        MARK_CHAIN.name: [set_mark(mark)],
        POSTROUTING.name: [
            f"! -o lo -m mark ! {marked} -m conntrack --ctstate DNAT -j {_HAIRPIN}",
            f"-m mark ! {marked} -j RETURN",
            f"-j MARK --set-xmark 0x0/{mark:#x}",
            "-j MASQUERADE --random-fully",
        ],
        _HAIRPIN: [*_return_unless_hairpin(family), set_mark(mark)],
    }
    filter_table = {
        "INPUT": [f"-j {INPUT.name}", f"-j {INPUT_ACCEPT}"],
        "FORWARD": [f"-j {PREFIX}FORWARD", f"-j {FORWARD_ACCEPT}"],
        "OUTPUT": [f"-j {PREFIX}OUTPUT"],
        _SERVICES: dispatch,
        _LOCAL: to_node_ports,
        INPUT.name: [
            LOOPBACK_GUARD if options.guards_loopback else "",
            drop_invalid_resets,
            # The node's own packets were judged on their way out, before masquerade could change their source.
            f"! -i lo {_UNTRANSLATED} -j {_SERVICES}",
        ],
        INPUT_ACCEPT: [f"-p tcp -m tcp --dport {port} -j ACCEPT" for port in sorted(health_check_ports)],
        f"{PREFIX}FORWARD": [
            "-m conntrack --ctstate INVALID -j DROP" if options.drops_invalid else "",
            f"{_UNTRANSLATED} -j {ADDRESSES}",
        ],
        FORWARD_ACCEPT: [
            f"-m mark {marked} -j ACCEPT",
            "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT",
        ],
        f"{PREFIX}OUTPUT": [drop_invalid_resets, f"{_UNTRANSLATED} -j {_SERVICES}"],
        # A ClusterIP that is also bound on this host, as by a node-local DNS cache, keeps its other ports.
        # A repeated SYN that is older than its Service is not refused. The core is about to delete its conntrack entry.
        OTHER_PORTS: [
            "-m addrtype --dst-type LOCAL -j RETURN",
            "-p tcp -m conntrack --ctstatus CONFIRMED -j RETURN",
            f"-p tcp {reject(family, 'tcp')}",
            reject(family),
        ],
    }
    return {
        ChainId(table, name): tuple(filter(None, lines))
        for table, chains in ((NAT, nat), (FILTER, filter_table))
        for name, lines in chains.items()
    }


def offers_loopback_node_ports(chains: Chains) -> bool:
    """Whether these IPv4 chains were written for node ports on localhost."""
    rules = chains.get(ChainId(NAT, _LOCAL))
    return rules is not None and _SKIP_LOOPBACK[4] not in rules


@cache
def _return_unless_hairpin(family: Family) -> Rules:
    """iptables cannot compare two fields, so we compare each bit. Most packets leave at the first few."""
    top = top_bit(family)

    def tests() -> Iterator[str]:
        for bit in range(address_bits(family) - 1):
            yield from (masked(family, half | 1 << bit, top | 1 << bit) for half in (0, top))
        yield masked(family, top, top)

    return tuple(
        rule for test in tests() for rule in (f"-s {test} ! -d {test} -j RETURN", f"! -s {test} -d {test} -j RETURN")
    )
