"""nft's data types, as far as our tables use them: how large a value is, and how nft writes it."""

import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vipline.addresses import Family, unpack
from vipline.kernel.netlink import text_of
from vipline.model import PROTOCOL_NAMES

# Marks, priorities and conntrack's bits are in the host's byte order.
host_u32 = struct.Struct("=I").pack
IFNAMSIZ = 16

CT_STATES = {"invalid": 0x1, "established": 0x2, "related": 0x4, "new": 0x8, "untracked": 0x40}
CT_STATUSES = {"seen-reply": 0x2, "assured": 0x4, "confirmed": 0x8, "dnat": 0x20, "dying": 0x200}
TCP_FLAGS = {"syn": 0x2, "rst": 0x4, "psh": 0x8, "ack": 0x10}
RTN_LOCAL = 2


class Datatype(NamedTuple):
    name: str
    # The kernel stores nft's number for the type with a set, and never interprets it.
    number: int
    size: int
    to_text: Callable[[bytes], str]
    is_host_endian: bool = False
    is_bitmask: bool = False

    @property
    def padded_size(self) -> int:
        """Each part of a concatenation starts on a 32-bit register."""
        return (self.size + 3) & ~3


def host_number(data: bytes) -> int:
    return int.from_bytes(data, sys.byteorder)


def _bits(names: Mapping[str, int]) -> Callable[[bytes], str]:
    def to_text(data: bytes) -> str:
        number = host_number(data)
        known = [name for name, bit in names.items() if number & bit]
        return ",".join(known) if known and not number & ~sum(names.values()) else f"{number:#x}"

    return to_text


def _classid(data: bytes) -> str:
    return "{:x}:{:x}".format(*divmod(host_number(data), 0x10000)) if any(data) else "none"


def _interface(data: bytes) -> str:
    return f'"{text_of(data)}{"" if len(data) == IFNAMSIZ else "*"}"'


def _route_type(data: bytes) -> str:
    return "local" if host_number(data) == RTN_LOCAL else str(host_number(data))


ADDRESS: Mapping[Family, Datatype] = {4: Datatype("ipv4_addr", 7, 4, unpack), 6: Datatype("ipv6_addr", 8, 16, unpack)}
PROTOCOL = Datatype("inet_proto", 12, 1, lambda data: PROTOCOL_NAMES.get(data[0], str(data[0])))
PORT = Datatype("inet_service", 13, 2, lambda data: str(int.from_bytes(data)))
MARK = Datatype("mark", 19, 4, lambda data: f"{host_number(data):#010x}", is_host_endian=True)
CLASSID = Datatype("classid", 23, 4, _classid, is_host_endian=True)
VERDICT = Datatype("verdict", 0xFFFFFF00, 0, bytes.hex)  # The number is NFT_DATA_VERDICT.

# No set of ours holds these, so they need no number.
INTERFACE = Datatype("ifname", 0, IFNAMSIZ, _interface)
ROUTE_TYPE = Datatype("fib_addrtype", 0, 4, _route_type)
BYTE = Datatype("integer", 0, 1, lambda data: str(data[0]))
SEQUENCE_NUMBER = Datatype("integer", 0, 4, lambda data: f"{int.from_bytes(data):#x}")
CT_DIRECTION = Datatype("ct_dir", 0, 1, lambda data: "reply" if data[0] else "original")
CT_STATE = Datatype("ct_state", 0, 4, _bits(CT_STATES), is_bitmask=True)
CT_STATUS = Datatype("ct_status", 0, 4, _bits(CT_STATUSES), is_bitmask=True)
TCP_FLAG = Datatype("tcp_flag", 0, 1, _bits(TCP_FLAGS), is_bitmask=True)

# The type of a key or of a map's value: one part, or a concatenation of several.
Type = tuple[Datatype, ...]
_TYPE_BITS = 6
_BY_NUMBER = {datatype.number: datatype for datatype in (*ADDRESS.values(), PROTOCOL, PORT, MARK, CLASSID)}


def type_number(parts: Type) -> int:
    return sum(part.number << (_TYPE_BITS * place) for place, part in enumerate(reversed(parts)))


def type_size(parts: Type) -> int:
    return parts[0].size if len(parts) == 1 else sum(part.padded_size for part in parts)


def type_from_kernel(number: int, size: int) -> Type:
    """A type that we do not use is kept as so many bytes."""
    if number == VERDICT.number:
        return (VERDICT,)
    shifts = reversed(range(0, number.bit_length(), _TYPE_BITS))
    parts = tuple(filter(None, (_BY_NUMBER.get(number >> shift & ((1 << _TYPE_BITS) - 1)) for shift in shifts)))
    if parts and (type_number(parts), type_size(parts)) == (number, size):
        return parts
    return (Datatype(f"<{size} bytes>", number, size, lambda data: f"0x{data.hex()}"),)


def format_parts(data: bytes, parts: Sequence[Datatype]) -> str:
    texts = []
    for part in parts:
        texts.append(part.to_text(data[: part.size]))
        data = data[part.padded_size :]
    return " . ".join(texts)
