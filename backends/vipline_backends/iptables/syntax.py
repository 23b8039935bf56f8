"""Rules, written the way iptables-save prints them, so that its output can be compared as text."""

import re
from typing import NamedTuple

from vipline.addresses import Family, Network, parse_address, unpack
from vipline.model import NODE_PORT_ADDRESS, PROTOCOL_NUMBERS, FrontendKey
from vipline_backends.kit.labels import label, service_of

# A later layout takes another prefix, and removes these chains once its own are in.
PREFIX = "VIPLINE-"
# Network plug-ins jump to it.
MARK_MASQUERADE = "KUBE-MARK-MASQ"
BUILT_IN = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")
NAT, FILTER = "nat", "filter"

Rules = tuple[str, ...]
_COMMENT = re.compile(r'--comment "([^" ]*/[^" ]*)"')
_QUOTED = re.compile(r'"(?:[^"\\]|\\.)*"')
_TARGET = re.compile(r"(?:^| )-[jg] (\S+)")
_FRONTEND = re.compile(r"(?:-d (\S+)/(?:32|128) )?(?:(?:! )?-i \S+ )?-p (\w+) -m \2 --dport ([0-9]+)(?: |$)")


class ChainId(NamedTuple):
    table: str
    name: str


Chains = dict[ChainId, Rules]


def words(*parts: str) -> str:
    return " ".join(filter(None, parts))


def cidr(network: Network) -> str:
    return f"{unpack(network.network_address.packed)}/{network.prefixlen}"


def masked(family: Family, value: int, mask: int) -> str:
    """An address with a mask that need not be a prefix."""
    size = 4 if family == 4 else 16
    return f"{unpack(value.to_bytes(size))}/{1 if mask == 1 << (8 * size - 1) else unpack(mask.to_bytes(size))}"


def comment(service: str) -> str:
    return f'-m comment --comment "{label(service)}"'


def owners(rules: Rules) -> list[str | None]:
    """A comment costs the kernel 256 bytes, so only the first of a Service's rules has one."""
    found: list[str | None] = []
    for rule in rules:
        named = _COMMENT.search(rule)
        found.append(service_of(named[1]) if named else found[-1] if found else None)
    return found


def target_of(rule: str) -> str:
    found = _TARGET.search(_QUOTED.sub("", rule) if '"' in rule else rule)
    return found[1] if found else ""


def frontend_of(rule: str, family: Family) -> FrontendKey | None:
    found = _FRONTEND.search(rule)
    address = parse_address(found[1] or NODE_PORT_ADDRESS[family]) if found else None
    protocols = [name for name in PROTOCOL_NUMBERS if found and name == found[2]]
    return FrontendKey(address, protocols[0], int(found[3])) if found and address and protocols else None


def parse_save(text: str) -> Chains:
    chains: dict[ChainId, list[str]] = {}
    table = ""
    for line in text.split("\n"):
        if line.startswith("-A "):
            name, _, rule = line[3:].partition(" ")
            chains.setdefault(ChainId(table, name), []).append(rule)
        elif line.startswith(":"):
            chains[ChainId(table, line[1:].partition(" ")[0])] = []
        elif line.startswith("*"):
            table = line[1:]
    return {chain: tuple(rules) for chain, rules in chains.items()}
