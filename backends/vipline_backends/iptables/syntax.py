"""Rules, written the way iptables-save prints them, so that what the kernel holds can be compared as text."""

import re
from typing import NamedTuple

from vipline.addresses import Family, Network, parse_address, unpack
from vipline.model import NODE_PORT_ADDRESS, PROTOCOL_NUMBERS, FrontendKey
from vipline_backends.kit.labels import label, service_of

# Every release owns all chains with this prefix, and so can take over from any other by rewriting what differs.
PREFIX = "VIPLINE-"
# Port-mapping plug-ins and container runtimes jump to this chain to have a connection masqueraded.
MARK_MASQUERADE = "KUBE-MARK-MASQ"
# In the order of the kernel's numbers for their hooks.
BUILT_IN = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")
NAT, FILTER = "nat", "filter"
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


def is_ours(name: str) -> bool:
    return name.startswith(PREFIX)


def is_managed(name: str) -> bool:
    """Whether a running backend keeps this chain in order: it is ours, or the one that we share."""
    return name.startswith(PREFIX) or name == MARK_MASQUERADE


def program_of(family: Family) -> str:
    return "iptables" if family == 4 else "ip6tables"


def words(*parts: str) -> str:
    return " ".join(filter(None, parts))


def cidr(network: Network) -> str:
    return f"{unpack(network.network_address.packed)}/{network.prefixlen}"


def address_bits(family: Family) -> int:
    return 32 if family == 4 else 128


def top_bit(family: Family) -> int:
    """Every mask of ours includes it. iptables-nft 1.8.7 cannot load a mask that begins with a zero byte."""
    return 1 << address_bits(family) - 1


def masked(family: Family, value: int, mask: int) -> str:
    """An address with a mask that need not be a prefix."""
    bits, length = address_bits(family), mask.bit_count()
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


def frontend_of(rule: str, family: Family) -> FrontendKey | None:
    found = _FRONTEND.search(rule)
    address = parse_address(found[1] or NODE_PORT_ADDRESS[family]) if found else None
    protocols = [name for name in PROTOCOL_NUMBERS if found and name == found[2]]
    return FrontendKey(address, protocols[0], int(found[3])) if found and address and protocols else None
