"""Set elements, kept as the very bytes that the kernel takes and gives back.

libnftables needs 2.5 kB and five times as long for each. As bytes they are also compared without decoding.
"""

import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

from vipline.addresses import Family, pack, unpack
from vipline.kernel.netlink import attribute, attributes, string, text_of
from vipline.model import PROTOCOL_NAMES, PROTOCOL_NUMBERS, Endpoint, FrontendKey
from vipline_backends.kit.nft.objects import Set

# The name of the set, and the attribute that holds the element.
Element = tuple[str, bytes]

_LIST_ITEM, _KEY, _DATA, _FLAGS, _USER_DATA = 1, 1, 2, 3, 6
_VALUE, _VERDICT, _CODE, _CHAIN = 1, 2, 1, 2
_VERDICTS = {0: "drop", 1: "accept", -1: "continue", -3: "jump", -4: "goto", -5: "return"}
_GOTO = struct.pack("!i", -4)
_CATCH_ALL = struct.pack("!I", 2)
_HEADER = struct.Struct("=HH").pack
_KEY_HEADERS = struct.Struct("=6H").pack
_KEY_OFFSET = 12
_PROTOCOL_AND_PORT = struct.Struct("!B3xH2x")
_PORT = struct.Struct("!H2x").pack
pack_number = struct.Struct("=I").pack


def pack_key(key: FrontendKey) -> bytes:
    return pack(key.address) + _PROTOCOL_AND_PORT.pack(PROTOCOL_NUMBERS[key.protocol], key.port)


def pack_endpoint(endpoint: Endpoint) -> bytes:
    return pack(endpoint.address) + endpoint.port.to_bytes(2)


def key_size(family: Family) -> int:
    return 12 if family == 4 else 24


def unpack_key(key: bytes) -> FrontendKey | None:
    if len(key) not in (12, 24):
        return None
    number, port = _PROTOCOL_AND_PORT.unpack(key[-8:])
    return FrontendKey(unpack(key[:-8]), PROTOCOL_NAMES[number], port) if number in PROTOCOL_NAMES else None


def element(key: bytes, rest: bytes = b"") -> bytes:
    """The attributes come in the order of the kernel's dump and, as there, without the "nested" flag."""
    size = len(key)
    return _KEY_HEADERS(size + len(rest) + _KEY_OFFSET, _LIST_ITEM, size + 8, _KEY, size + 4, _VALUE) + key + rest


def value(data: bytes) -> bytes:
    return _HEADER(len(data) + 8, _DATA) + _HEADER(len(data) + 4, _VALUE) + data


@lru_cache(1024)
def goto(chain: str) -> bytes:
    return attribute(_DATA, attribute(_VERDICT, attribute(_CODE, _GOTO) + string(_CHAIN, chain)))


def comment(text: str) -> bytes:
    return attribute(_USER_DATA, bytes([0, len(text) + 1]) + text.encode() + b"\0")


def numbered_endpoints(name: str, key: bytes, endpoints: Sequence[Endpoint]) -> list[Element]:
    """Elements from the key and a slot to an endpoint. Most elements are these, so they share their headers."""
    size = len(key) - 4
    sample = element(key + bytes(4), value(bytes(size)))
    head, middle = sample[: _KEY_OFFSET + len(key)], sample[-size - 8 : -size]
    return [
        (name, b"".join((head, pack_number(slot), middle, pack(endpoint.address), _PORT(endpoint.port))))
        for slot, endpoint in enumerate(endpoints)
    ]


def key_of(packed: bytes) -> bytes:
    """Empty for a catch-all element."""
    if packed[6] != _KEY and packed[7] != _KEY:
        return b""
    return packed[_KEY_OFFSET : 4 + int.from_bytes(packed[4:6], sys.byteorder)]


def value_of(packed: bytes) -> bytes:
    return attributes(attributes(packed, 4).get(_DATA, b"")).get(_VALUE, b"")


def comment_of(packed: bytes) -> str:
    return text_of(attributes(packed, 4).get(_USER_DATA, b"")[2:])


def identity(packed: bytes) -> bytes:
    """What names an element in a deletion."""
    key = key_of(packed)
    return element(key) if key else attribute(_LIST_ITEM, attribute(_FLAGS, _CATCH_ALL))


def _number(data: bytes) -> int:
    return int.from_bytes(data, sys.byteorder)


_Field = tuple[int, Callable[[bytes], str]]
_PORT_FIELD: _Field = (4, lambda data: str(int.from_bytes(data[:2])))
_PROTOCOL_FIELD: _Field = (4, lambda data: PROTOCOL_NAMES.get(data[0], str(data[0])))
_NUMBER_FIELD: _Field = (4, lambda data: str(_number(data)))
_FIELDS: Mapping[str, _Field] = {
    **dict.fromkeys(("ipv4_addr", "ip daddr"), (4, unpack)),
    **dict.fromkeys(("ipv6_addr", "ip6 daddr"), (16, unpack)),
    **dict.fromkeys(("inet_proto", "meta l4proto"), _PROTOCOL_FIELD),
    **dict.fromkeys(("inet_service", "tcp dport", "udp dport", "sctp dport"), _PORT_FIELD),
    "classid": (4, lambda data: "{:x}:{:x}".format(*divmod(_number(data), 0x10000))),
}


def describe(packed: bytes, holder: Set) -> str:
    """The element in nft's syntax."""
    key_type, _, value_type = holder.properties[0].partition(" ")[2].partition(" : ")
    text = _spell(key_of(packed), key_type) or "*"
    if note := comment_of(packed):
        text += f' comment "{note}"'
    if value_type == "verdict":
        verdict = attributes(attributes(attributes(packed, 4).get(_DATA, b"")).get(_VERDICT, b""))
        code = int.from_bytes(verdict.get(_CODE, b""), signed=True)
        return f"{text} : {_VERDICTS.get(code, code)} {text_of(verdict.get(_CHAIN, b''))}".rstrip()
    return f"{text} : {_spell(value_of(packed), value_type)}" if value_type else text


def _spell(data: bytes, types: str) -> str:
    parts = []
    for name in types.split(" . "):
        size, spell = _FIELDS.get(name, _NUMBER_FIELD)
        if len(data) >= size:
            parts.append(spell(data[:size]))
        data = data[size:]
    return " . ".join(parts)
