"""What a rule can compute from a packet. Each value prints as nft's text, and loads itself into the registers.

They compile to the very expressions that nft 1.0.6 makes of that text, which a test checks.
"""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from vipline.addresses import Family
from vipline.kernel.nftables import expressions as nf
from vipline.kernel.nftables.expressions import Expression, pack_value, register
from vipline.kernel.nftables.messages import NFT_FAMILIES
from vipline_backends.kit.nft import datatypes
from vipline_backends.kit.nft.datatypes import Datatype

_CT_DIRECTIONS = {"original": b"\0", "reply": b"\1"}  # IP_CT_DIR_ORIGINAL, IP_CT_DIR_REPLY
_NFT_FIB_RESULT_ADDRTYPE, _NFTA_FIB_F_SADDR, _NFTA_FIB_F_DADDR = 3, 1, 2
NUMGEN_MODES: tuple[Literal["inc"], Literal["random"]] = "inc", "random"  # NFT_NG_INCREMENTAL, NFT_NG_RANDOM
# nft gives each operand of a statement a 128-bit register.
WORDS_PER_OPERAND = 4


class PacketField(Struct, frozen=True):
    """A field of a header, of the packet's metadata or of its conntrack entry, or the type of an address's route."""

    text: str
    type: Datatype
    expression: str
    selectors: tuple[tuple[str, int | bytes], ...]

    @property
    def words(self) -> int:
        return self.type.padded_size // 4

    def load(self, word: int) -> list[Expression]:
        return [Expression.of(self.expression, dreg=register(word), **dict(self.selectors))]

    def __str__(self) -> str:
        return self.text


class Bitwise(Struct, frozen=True):
    field: PacketField
    operator: Literal["&", "|", "^"]
    operand: bytes

    @property
    def words(self) -> int:
        return self.field.words

    def load(self, word: int) -> list[Expression]:
        """The kernel has one operation, which is a mask followed by an exclusive or."""
        size = len(self.operand)
        mask, xor = {
            "&": (self.operand, bytes(size)),
            "|": (bytes(~byte & 0xFF for byte in self.operand), self.operand),
            "^": (b"\xff" * size, self.operand),
        }[self.operator]
        where = register(word)
        bitwise = Expression.of("bitwise", sreg=where, dreg=where, len=size, mask=pack_value(mask), xor=pack_value(xor))
        return [*self.field.load(word), bitwise]

    def __str__(self) -> str:
        operand = self.field.type.to_text(self.operand)
        return f"{self.field} {self.operator} " + (f"({operand.replace(',', ' | ')})" if "," in operand else operand)


class Concatenation(Struct, frozen=True):
    parts: tuple[PacketField | Bitwise, ...]

    @property
    def words(self) -> int:
        return sum(part.words for part in self.parts)

    def load(self, word: int) -> list[Expression]:
        expressions = []
        for part in self.parts:
            expressions += part.load(word)
            word += part.words
        return expressions

    def __str__(self) -> str:
        return " . ".join(map(str, self.parts))


Key = PacketField | Bitwise | Concatenation


def concatenate(*keys: Key) -> Key:
    parts = tuple(part for key in keys for part in (key.parts if isinstance(key, Concatenation) else (key,)))
    return Concatenation(parts) if len(parts) > 1 else parts[0]


class Constant(Struct, frozen=True):
    type: Datatype
    data: bytes

    def load(self, word: int) -> list[Expression]:
        return [Expression.of("immediate", dreg=register(word), data=pack_value(self.data))]

    def __str__(self) -> str:
        return self.type.to_text(self.data)


class Numgen(Struct, frozen=True):
    mode: Literal["inc", "random"]
    modulus: int
    offset: int

    def load(self, word: int) -> list[Expression]:
        kind = NUMGEN_MODES.index(self.mode)
        return [Expression.of("numgen", dreg=register(word), modulus=self.modulus, type=kind, offset=self.offset)]

    def __str__(self) -> str:
        return f"numgen {self.mode} mod {self.modulus}" + (f" offset {self.offset}" if self.offset else "")


class Jhash(Struct, frozen=True):
    """The seed is fixed, so that every node and every restart computes the same."""

    key: Key
    modulus: int
    offset: int = 0
    seed: int = 1

    def load(self, word: int) -> list[Expression]:
        source = word + WORDS_PER_OPERAND
        numbers = {"len": 4 * self.key.words, "modulus": self.modulus, "seed": self.seed, "offset": self.offset}
        return [*self.key.load(source), Expression.of("hash", sreg=register(source), dreg=register(word), **numbers)]

    def __str__(self) -> str:
        offset = f" offset {self.offset}" if self.offset else ""
        return f"jhash {self.key} mod {self.modulus} seed {self.seed:#x}{offset}"


class Mapped(Struct, frozen=True):
    """The value that a map has for a key. If it has none, the rule ends there."""

    key: Key
    map: str

    def load(self, word: int) -> list[Expression]:
        lookup = Expression.of("lookup", set=self.map.encode() + b"\0", sreg=register(word), dreg=register(word))
        return [*self.key.load(word), lookup]

    def __str__(self) -> str:
        return f"{self.key} map @{self.map}"


Value = Key | Constant | Numgen | Jhash | Mapped


def _payload(text: str, type: Datatype, base: int, offset: int) -> PacketField:
    return PacketField(text, type, "payload", (("base", base), ("offset", offset), ("len", type.size)))


def _address(family: Family, name: str, offset: int) -> PacketField:
    return _payload(f"{NFT_FAMILIES[family]} {name}", datatypes.ADDRESS[family], nf.NFT_PAYLOAD_NETWORK_HEADER, offset)


def _meta(text: str, type: Datatype, key: int) -> PacketField:
    return PacketField(text, type, "meta", (("key", key),))


def _ct(text: str, type: Datatype, key: int) -> PacketField:
    direction = _CT_DIRECTIONS.get(text.split()[0])
    return PacketField(
        f"ct {text}", type, "ct", (("key", key), ("direction", direction)) if direction else (("key", key),)
    )


def _ct_source(direction: str) -> Mapping[Family, PacketField]:
    return {
        4: _ct(f"{direction} ip saddr", datatypes.ADDRESS[4], nf.NFT_CT_SRC_IP),
        6: _ct(f"{direction} ip6 saddr", datatypes.ADDRESS[6], nf.NFT_CT_SRC_IP6),
    }


def _icmp(name: str, offset: int) -> Mapping[Family, PacketField]:
    return {
        4: _payload(f"icmp {name}", datatypes.BYTE, nf.NFT_PAYLOAD_TRANSPORT_HEADER, offset),
        6: _payload(f"icmpv6 {name}", datatypes.BYTE, nf.NFT_PAYLOAD_TRANSPORT_HEADER, offset),
    }


def _fib(name: str, flags: int) -> PacketField:
    selectors = ("result", _NFT_FIB_RESULT_ADDRTYPE), ("flags", flags)
    return PacketField(f"fib {name} type", datatypes.ROUTE_TYPE, "fib", selectors)


SADDR: Mapping[Family, PacketField] = {4: _address(4, "saddr", 12), 6: _address(6, "saddr", 8)}
DADDR: Mapping[Family, PacketField] = {4: _address(4, "daddr", 16), 6: _address(6, "daddr", 24)}
SPORT = _payload("th sport", datatypes.PORT, nf.NFT_PAYLOAD_TRANSPORT_HEADER, 0)
DPORT = _payload("th dport", datatypes.PORT, nf.NFT_PAYLOAD_TRANSPORT_HEADER, 2)
TCP_FLAGS = _payload("tcp flags", datatypes.TCP_FLAG, nf.NFT_PAYLOAD_TRANSPORT_HEADER, 13)
TCP_SEQUENCE = _payload("tcp sequence", datatypes.SEQUENCE_NUMBER, nf.NFT_PAYLOAD_TRANSPORT_HEADER, 4)
TCP_ACKSEQ = _payload("tcp ackseq", datatypes.SEQUENCE_NUMBER, nf.NFT_PAYLOAD_TRANSPORT_HEADER, 8)
ICMP_TYPE = _icmp("type", 0)
ICMP_CODE = _icmp("code", 1)
L4PROTO = _meta("meta l4proto", datatypes.PROTOCOL, nf.NFT_META_L4PROTO)
PRIORITY = _meta("meta priority", datatypes.CLASSID, nf.NFT_META_PRIORITY)
MARK = _meta("meta mark", datatypes.MARK, nf.NFT_META_MARK)
IIFNAME = _meta("iifname", datatypes.INTERFACE, nf.NFT_META_IIFNAME)
OIFNAME = _meta("oifname", datatypes.INTERFACE, nf.NFT_META_OIFNAME)
CT_STATE = _ct("state", datatypes.CT_STATE, nf.NFT_CT_STATE)
CT_STATUS = _ct("status", datatypes.CT_STATUS, nf.NFT_CT_STATUS)
CT_DIRECTION = _ct("direction", datatypes.CT_DIRECTION, nf.NFT_CT_DIRECTION)
CT_PROTOCOL = _ct("protocol", datatypes.PROTOCOL, nf.NFT_CT_PROTOCOL)
CT_ORIGINAL_DPORT = _ct("original proto-dst", datatypes.PORT, nf.NFT_CT_PROTO_DST)
CT_ORIGINAL_DADDR: Mapping[Family, PacketField] = {
    4: _ct("original ip daddr", datatypes.ADDRESS[4], nf.NFT_CT_DST_IP),
    6: _ct("original ip6 daddr", datatypes.ADDRESS[6], nf.NFT_CT_DST_IP6),
}
CT_ORIGINAL_SADDR = _ct_source("original")
CT_ORIGINAL_SPORT = _ct("original proto-src", datatypes.PORT, nf.NFT_CT_PROTO_SRC)
# After DNAT, the source of the reply tuple is the endpoint.
CT_REPLY_SADDR = _ct_source("reply")
CT_REPLY_SPORT = _ct("reply proto-src", datatypes.PORT, nf.NFT_CT_PROTO_SRC)
SADDR_TYPE = _fib("saddr", _NFTA_FIB_F_SADDR)
DADDR_TYPE = _fib("daddr", _NFTA_FIB_F_DADDR)


def fields_of(family: Family) -> list[PacketField]:
    return [
        *(SADDR[family], DADDR[family], SPORT, DPORT, TCP_FLAGS, L4PROTO, PRIORITY, MARK, IIFNAME, OIFNAME),
        *(CT_STATE, CT_STATUS, CT_DIRECTION, CT_PROTOCOL, CT_ORIGINAL_DPORT, CT_ORIGINAL_DADDR[family]),
        *(CT_ORIGINAL_SADDR[family], CT_ORIGINAL_SPORT, CT_REPLY_SADDR[family], CT_REPLY_SPORT),
        *(TCP_SEQUENCE, TCP_ACKSEQ, ICMP_TYPE[family], ICMP_CODE[family], SADDR_TYPE, DADDR_TYPE),
    ]
