"""IP addresses and ranges, read as leniently as Kubernetes reads them and kept as canonical text."""

import re
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, collapse_addresses, ip_network
from socket import AF_INET, AF_INET6, inet_ntop, inet_pton
from typing import Literal

Family = Literal[4, 6]
Network = IPv4Network | IPv6Network
FAMILIES: tuple[Family, ...] = (4, 6)

_DOTTED_TAIL = re.compile(r"(.*:)?0*([0-9]{1,3})\.0*([0-9]{1,3})\.0*([0-9]{1,3})\.0*([0-9]{1,3})")
_PREFIX_LENGTH = re.compile(r"0*([0-9]{1,3})")
_IPV4_MAPPED = bytes(10) + b"\xff\xff"
_MAX_TEXT = 100


def family_of(address: str) -> Family:
    """The family of a canonical address."""
    return 6 if ":" in address else 4


def pack(address: str) -> bytes:
    return inet_pton(AF_INET6 if ":" in address else AF_INET, address)


def unpack(packed: bytes) -> str:
    return inet_ntop(AF_INET if len(packed) == 4 else AF_INET6, packed)


def host_port(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def parse_address(text: str) -> str | None:
    """The canonical form, or None. Leading zeros are decimal, and an IPv4-mapped address is IPv4."""
    try:
        packed = pack(text)
    except (OSError, ValueError):
        dotted = _DOTTED_TAIL.fullmatch(text) if len(text) <= _MAX_TEXT else None
        if dotted is None:
            return None
        unpadded = (dotted[1] or "") + ".".join(dotted.groups()[1:])
        return parse_address(unpadded) if unpadded != text else None
    if len(packed) == 4:
        return text
    return unpack(packed[12:] if packed.startswith(_IPV4_MAPPED) else packed)


def are_canonical(texts: list[str], family: Family) -> bool:
    """Whether each text is an address of this family, in the form that `parse_address` gives."""
    if family == 6:
        return all(":" in text and parse_address(text) == text for text in texts)
    try:
        for text in texts:
            inet_pton(AF_INET, text)
    except (OSError, ValueError):
        return False
    return True


def parse_network(text: str) -> Network | None:
    """A CIDR with its padding and host bits removed, or None."""
    written, _, suffix = text.strip().partition("/")
    address = parse_address(written)
    digits = _PREFIX_LENGTH.fullmatch(suffix)
    if address is None or digits is None:
        return None
    length = int(digits[1])
    if ":" in written and ":" not in address:
        length -= 96
    try:
        return ip_network((address, length), strict=False)
    except ValueError:
        return None


def merge_networks(networks: Iterable[Network], family: Family) -> tuple[Network, ...]:
    """The fewest ranges, in order, that cover this family's share of `networks`."""
    if family == 4:
        return tuple(collapse_addresses(n for n in networks if isinstance(n, IPv4Network)))
    return tuple(collapse_addresses(n for n in networks if isinstance(n, IPv6Network)))
