"""Set elements, kept as the very bytes that the kernel takes and gives back, so that they compare without decoding."""

import struct
import sys
from collections.abc import Sequence
from functools import lru_cache
from socket import AF_INET, AF_INET6, inet_pton

from vipline.addresses import Family, pack, unpack
from vipline.kernel.netlink import attribute, attributes, text_of
from vipline.kernel.nftables.expressions import NFTA_DATA_VALUE, pack_value, pack_verdict, unpack_value, unpack_verdict
from vipline.kernel.nftables.messages import NFTA_LIST_ELEM
from vipline.model import PROTOCOL_NAMES, PROTOCOL_NUMBERS, Endpoint, FrontendKey
from vipline_backends.kit.nft import datatypes
from vipline_backends.kit.nft.datatypes import Type, host_u32

# Elements by the name of their set.
Elements = dict[str, list[bytes]]

NFTA_SET_ELEM_KEY, NFTA_SET_ELEM_DATA, NFTA_SET_ELEM_FLAGS, NFTA_SET_ELEM_TIMEOUT = 1, 2, 3, 4
NFTA_SET_ELEM_EXPIRATION, NFTA_SET_ELEM_USERDATA, NFTA_SET_ELEM_EXPR = 5, 6, 7
_NFT_SET_ELEM_CATCHALL = (2).to_bytes(4)
_NFTNL_UDATA_SET_ELEM_COMMENT = 0
_TWO_HEADERS = struct.Struct("=4H").pack
_THREE_HEADERS = struct.Struct("=6H").pack
_KEY_OFFSET = 12
_PROTOCOL_AND_PORT = struct.Struct("!B3xH2x")
_PORT = struct.Struct("!H2x").pack


def pack_key(key: FrontendKey) -> bytes:
    return pack(key.address) + _PROTOCOL_AND_PORT.pack(PROTOCOL_NUMBERS[key.protocol], key.port)


def pack_endpoint(endpoint: Endpoint) -> bytes:
    return pack(endpoint.address) + _PORT(endpoint.port)


def unpack_endpoint(packed: bytes) -> Endpoint:
    return Endpoint(unpack(packed[:-4]), int.from_bytes(packed[-4:-2]))


def key_size(family: Family) -> int:
    return 12 if family == 4 else 24


def unpack_key(key: bytes) -> FrontendKey | None:
    if len(key) not in (12, 24):
        return None
    number, port = _PROTOCOL_AND_PORT.unpack(key[-8:])
    return FrontendKey(unpack(key[:-8]), PROTOCOL_NAMES[number], port) if number in PROTOCOL_NAMES else None


def element(key: bytes, rest: bytes = b"") -> bytes:
    """The attributes come in the order of the kernel's listing and, as there, without the NLA_F_NESTED flag."""
    size = len(key)
    whole = size + len(rest) + _KEY_OFFSET
    return _THREE_HEADERS(whole, NFTA_LIST_ELEM, size + 8, NFTA_SET_ELEM_KEY, size + 4, NFTA_DATA_VALUE) + key + rest


def protocol_element(number: int, rest: bytes = b"") -> bytes:
    """An element whose key is an IP protocol. Its one byte needs the padding that `element` leaves out."""
    return attribute(NFTA_LIST_ELEM, attribute(NFTA_SET_ELEM_KEY, pack_value(bytes([number]))) + rest)


def value(data: bytes) -> bytes:
    return _TWO_HEADERS(len(data) + 8, NFTA_SET_ELEM_DATA, len(data) + 4, NFTA_DATA_VALUE) + data


def verdict(verb: str, chain: str) -> bytes:
    return attribute(NFTA_SET_ELEM_DATA, pack_verdict(verb, chain))


def comment(text: str) -> bytes:
    header = bytes([_NFTNL_UDATA_SET_ELEM_COMMENT, len(text) + 1])
    return attribute(NFTA_SET_ELEM_USERDATA, header + text.encode() + b"\0")


def slot_elements(key: bytes, first_slot: int, endpoints: Sequence[Endpoint]) -> list[bytes]:
    """Elements from the key and a slot to an endpoint. Most elements are these, so they share their parts."""
    head, middles = _slot_parts(len(key), first_slot, len(endpoints))
    head += key
    domain = AF_INET6 if ":" in endpoints[0].address else AF_INET
    return [
        head + middle + inet_pton(domain, endpoint.address) + _PORT(endpoint.port)
        for middle, endpoint in zip(middles, endpoints, strict=True)
    ]


def slot_element(key: bytes, slot: int, endpoint: Endpoint) -> bytes:
    return element(key + host_u32(slot), value(pack_endpoint(endpoint)))


@lru_cache(64)
def _slot_parts(key_size: int, first_slot: int, count: int) -> tuple[bytes, list[bytes]]:
    endpoint_size = key_size - 4
    sample = element(bytes(key_size + 4), value(bytes(endpoint_size)))
    value_headers = sample[-endpoint_size - 8 : -endpoint_size]
    return sample[:_KEY_OFFSET], [host_u32(first_slot + slot) + value_headers for slot in range(count)]


def key_of(packed: bytes) -> bytes:
    """The element's key, which is empty for a catch-all element."""
    if packed[6] != NFTA_SET_ELEM_KEY and packed[7] != NFTA_SET_ELEM_KEY:
        return b""
    return packed[_KEY_OFFSET : 4 + int.from_bytes(packed[4:6], sys.byteorder)]


def fields_of(packed: bytes) -> dict[int, bytes]:
    return attributes(packed, 4)


def value_of(packed: bytes) -> bytes:
    return unpack_value(fields_of(packed).get(NFTA_SET_ELEM_DATA, b""))


def comment_of(packed: bytes) -> str:
    return text_of(fields_of(packed).get(NFTA_SET_ELEM_USERDATA, b"")[2:])


def identity(packed: bytes) -> bytes:
    """The part of an element that identifies it in a deletion."""
    key = key_of(packed)
    return element(key) if key else attribute(NFTA_LIST_ELEM, attribute(NFTA_SET_ELEM_FLAGS, _NFT_SET_ELEM_CATCHALL))


def identities(listed: Sequence[bytes]) -> list[bytes]:
    """`identity` for many elements of one set. It is faster, which matters when a hash table changes."""
    if not listed:
        return []
    first = identity(listed[0])
    key_headers = listed[0][4:_KEY_OFFSET]
    head = first[:_KEY_OFFSET]
    end = len(first)
    return [
        head + packed[_KEY_OFFSET:end] if packed[4:_KEY_OFFSET] == key_headers else identity(packed)
        for packed in listed
    ]


def describe(packed: bytes, key_type: Type, value_type: Type) -> str:
    """The element in nft's syntax."""
    key = key_of(packed)
    text = datatypes.format_parts(key, key_type) if key else "*"
    if note := comment_of(packed):
        text += f' comment "{note}"'
    if value_type == (datatypes.VERDICT,):
        return f"{text} : {' '.join(unpack_verdict(fields_of(packed).get(NFTA_SET_ELEM_DATA, b'')))}".rstrip()
    return f"{text} : {datatypes.format_parts(value_of(packed), value_type)}" if value_type else text
