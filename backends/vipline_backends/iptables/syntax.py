"""Rules, written the way iptables-save prints them, so that what the kernel holds can be compared as text."""

import re
from typing import NamedTuple

from vipline.addresses import Family, Network, parse_address, unpack
from vipline.model import NODE_PORT_ADDRESS, PROTOCOL_NUMBERS, FrontendKey
from vipline_backends.kit.labels import label, service_of

# Every release owns all chains with this prefix, and so can take over from any other by rewriting what differs.
PREFIX = "VIPLINE-"
# In the order of the kernel's numbers for their hooks.
BUILT_IN = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")
NAT = "nat"
FILTER = "filter"
# We write nothing to mangle, but kube-proxy leaves a chain there.
TABLES = (NAT, FILTER, "mangle")
# The kernel keeps a probability as a share of this number.
PROBABILITY_SCALE = 2**31

Rules = tuple[str, ...]
_COMMENT = re.compile(r'--comment "([^" ]*/[^" ]*)"')
_FRONTEND = re.compile(r"(?:-d (\S+)/(?:32|128) )?(?:(?:! )?-i \S+ )?-p (\w+) -m \2 --dport ([0-9]+)(?: |$)")


class ChainId(NamedTuple):
    table: str
    name: str


Chains = dict[ChainId, Rules]

# Port-mapping plug-ins and container runtimes jump to this chain to have a connection masqueraded.
MARK_CHAIN = ChainId(NAT, "KUBE-MARK-MASQ")
# Packets reach our nat rules through kube-proxy's main chain, so its first sync after a rollback disconnects them.
# Otherwise they would translate the clients that kube-proxy leaves untranslated in order to drop them.
ENTRY_CHAIN = ChainId(NAT, "KUBE-SERVICES")
FRONTENDS = f"{PREFIX}FRONTENDS"
ENTRY_RULES = (f"-j {FRONTENDS}",)

INPUT = ChainId(FILTER, f"{PREFIX}INPUT")
# While route_localnet is on, only this rule keeps neighbours from what listens on loopback.
LOOPBACK_GUARD = "! -s 127.0.0.0/8 -d 127.0.0.0/8 -m conntrack ! --ctstate RELATED,ESTABLISHED,DNAT -j DROP"
# The same rule for the built-in INPUT chain, while a script may be about to delete our chains.
# Its comment has a colon, so that every version of iptables-save quotes it.
DIRECT_GUARD_COMMENT = f"{PREFIX}INPUT:guard"
DIRECT_LOOPBACK_GUARD = LOOPBACK_GUARD.replace("-j", f'-m comment --comment "{DIRECT_GUARD_COMMENT}" -j')


def is_ours(name: str) -> bool:
    return name.startswith(PREFIX)


def is_managed(chain: ChainId) -> bool:
    """Whether a running backend keeps this chain in order: it is ours, or one that we share with kube-proxy."""
    return is_ours(chain.name) or chain in (MARK_CHAIN, ENTRY_CHAIN)


def program_of(family: Family) -> str:
    return "iptables" if family == 4 else "ip6tables"


def words(*parts: str) -> str:
    return " ".join(filter(None, parts))


def cidr(network: Network) -> str:
    return f"{unpack(network.network_address.packed)}/{network.prefixlen}"


def address_bits(family: Family) -> int:
    return 32 if family == 4 else 128


def top_bit(family: Family) -> int:
    """The address's top bit. Every mask includes it, as iptables-nft 1.8.7 cannot load a leading zero byte."""
    return 1 << address_bits(family) - 1


def masked(family: Family, value: int, mask: int) -> str:
    """An address with a mask that need not be a prefix."""
    bits = address_bits(family)
    length = mask.bit_count()
    is_prefix = mask == (1 << bits) - (1 << bits - length)
    return f"{unpack(value.to_bytes(bits // 8))}/{length if is_prefix else unpack(mask.to_bytes(bits // 8))}"


def probability(share: float) -> str:
    """The options of the statistic match, rounded as the kernel rounds them."""
    return f"--mode random --probability {round(share * PROBABILITY_SCALE) / PROBABILITY_SCALE:.11f}"


def every(count: int) -> str:
    """The options of the statistic match that takes the first of every `count` packets."""
    return f"--mode nth --every {count} --packet 0"


def whole_address_mask(family: Family) -> str:
    return "255.255.255.255" if family == 4 else ":".join(["ffff"] * 8)


def set_mark(mark: int) -> str:
    return f"-j MARK --set-xmark {mark:#x}/{mark:#x}"


def reject(family: Family, protocol: str = "") -> str:
    """TCP gets a reset, because the kernel limits the rate of ICMP errors and a client without one would time out."""
    answer = "tcp-reset" if protocol == "tcp" else f"icmp{'' if family == 4 else '6'}-port-unreachable"
    return f"-j REJECT --reject-with {answer}"


def comment(service: str) -> str:
    return f'-m comment --comment "{label(service)}"'


def owners(rules: Rules) -> list[str | None]:
    """The Service of each rule. A comment costs the kernel 256 bytes, so only a Service's first rule has one."""
    found: list[str | None] = []
    for rule in rules:
        named = _COMMENT.search(rule)
        found.append(service_of(named[1]) if named else found[-1] if found else None)
    return found


def target_of(rule: str) -> str:
    """The chain or verdict that the rule ends with. It is empty for a target that has options."""
    before, _, name = rule.rpartition(" ")
    return name if before.endswith(("-j", "-g")) and not name.endswith('"') else ""


def hooked_chain(table: str, rule: str) -> ChainId:
    """The chain that a rule of a built-in chain jumps to. The direct guard stands in for our INPUT chain."""
    return INPUT if rule == DIRECT_LOOPBACK_GUARD else ChainId(table, target_of(rule))


def frontend_of(rule: str, family: Family) -> FrontendKey | None:
    found = _FRONTEND.search(rule)
    address = parse_address(found[1] or NODE_PORT_ADDRESS[family]) if found else None
    protocols = [name for name in PROTOCOL_NUMBERS if found and name == found[2]]
    return FrontendKey(address, protocols[0], int(found[3])) if found and address and protocols else None
