"""Expressions, which are the instructions of a rule, as the kernel takes them and gives them back."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vipline.kernel.netlink import attribute, attributes, string, text_of
from vipline.kernel.nftables.messages import NFTA_EXPR_DATA, NFTA_EXPR_NAME, NFTA_LIST_ELEM

NFTA_DATA_VALUE, NFTA_DATA_VERDICT = 1, 2
NFTA_VERDICT_CODE, NFTA_VERDICT_CHAIN = 1, 2
VERDICT_CODES = {"drop": 0, "accept": 1, "continue": -1, "jump": -3, "goto": -4, "return": -5}
NFT_CMP_EQ, NFT_CMP_NEQ, NFT_RANGE_EQ = 0, 1, 0
NFT_PAYLOAD_NETWORK_HEADER, NFT_PAYLOAD_TRANSPORT_HEADER = 1, 2
NFT_META_PRIORITY, NFT_META_MARK, NFT_META_IIFNAME, NFT_META_OIFNAME = 2, 3, 6, 7
NFT_META_NFPROTO, NFT_META_L4PROTO = 15, 16
NFT_CT_STATE, NFT_CT_DIRECTION, NFT_CT_STATUS, NFT_CT_PROTOCOL, NFT_CT_PROTO_DST = 0, 1, 2, 10, 12
NFT_CT_PROTO_SRC, NFT_CT_SRC_IP, NFT_CT_DST_IP, NFT_CT_SRC_IP6, NFT_CT_DST_IP6 = 11, 19, 20, 21, 22
NFT_PAYLOAD_CSUM_INET = 1
_NFT_REG_VERDICT, _NFT_REG_1, _NFT_REG32_00 = 0, 1, 8

# The names of each expression's attributes, from number 1 on, as in the kernel's nf_tables.h. So the
# `sreg` of `cmp` is NFTA_CMP_SREG.
_ATTRIBUTES: Mapping[str, tuple[str, ...]] = {
    "bitwise": ("sreg", "dreg", "len", "mask", "xor", "op"),
    "cmp": ("sreg", "op", "data"),
    "counter": ("bytes", "packets", "pad"),
    "ct": ("dreg", "key", "direction", "sreg"),
    "dynset": ("set_name", "set_id", "op", "sreg_key", "sreg_data", "timeout", "expr", "pad", "flags"),
    "fib": ("dreg", "result", "flags"),
    "hash": ("sreg", "dreg", "len", "modulus", "seed", "offset", "type"),
    "immediate": ("dreg", "data"),
    "lookup": ("set", "sreg", "dreg", "set_id", "flags"),
    "masq": ("flags",),
    "match": ("name", "rev", "info"),
    "meta": ("dreg", "key", "sreg"),
    "nat": ("type", "family", "reg_addr_min", "reg_addr_max", "reg_proto_min", "reg_proto_max", "flags"),
    "numgen": ("dreg", "modulus", "type", "offset"),
    "payload": ("dreg", "base", "offset", "len", "sreg", "csum_type", "csum_offset", "csum_flags"),
    "range": ("sreg", "op", "from_data", "to_data"),
    "reject": ("type", "icmp_code"),
    "target": ("name", "rev", "info"),
}
_NF_NAT_RANGE_MAP_IPS, _NF_NAT_RANGE_PROTO_SPECIFIED = 1, 2


class Expression(NamedTuple):
    name: str
    fields: Mapping[str, bytes]

    @classmethod
    def of(cls, name: str, /, **fields: int | bytes) -> "Expression":
        """A number is packed in 32 bits, in network order, as nearly all attributes are."""
        return cls(
            name, {field: value if isinstance(value, bytes) else value.to_bytes(4) for field, value in fields.items()}
        )

    @classmethod
    def parse(cls, name: str, data: bytes) -> "Expression":
        names = dict(enumerate(_ATTRIBUTES.get(name, ()), 1))
        return cls(name, {names.get(number, str(number)): value for number, value in attributes(data).items()})

    def number(self, field: str) -> int:
        return int.from_bytes(self.fields.get(field, b""))

    def packed(self) -> bytes:
        names = _ATTRIBUTES[self.name]
        data = b"".join(attribute(names.index(field) + 1, value) for field, value in self.fields.items())
        return string(NFTA_EXPR_NAME, self.name) + attribute(NFTA_EXPR_DATA, data)

    def normalized(self) -> "Expression":
        """The expression without what a kernel listing adds: defaults, which are zero, and derived attributes.

        It also lacks the numbers of registers, which each release of nft chooses in its own way.
        """
        fields = {} if self.name == "counter" else dict(self.fields)
        if self.name == "nat":
            implied = _NF_NAT_RANGE_MAP_IPS | _NF_NAT_RANGE_PROTO_SPECIFIED
            fields["flags"] = (self.number("flags") & ~implied).to_bytes(4)
            for part in "addr", "proto":
                if fields.get(f"reg_{part}_max") == fields.get(f"reg_{part}_min"):
                    fields.pop(f"reg_{part}_max", None)
        if "expr" in fields:
            fields["expr"] = attributes(fields["expr"])[NFTA_EXPR_NAME]
        return Expression(
            self.name, {field: b"" if "reg" in field else value for field, value in fields.items() if any(value)}
        )


def pack_expressions(expressions: Iterable[Expression]) -> bytes:
    return b"".join(attribute(NFTA_LIST_ELEM, expression.packed()) for expression in expressions)


def register(word: int) -> int:
    """The register that starts at this 32-bit word. The kernel lists every fourth by its older, 128-bit name."""
    return _NFT_REG32_00 + word if word % 4 else _NFT_REG_1 + word // 4


def word_of(number: int) -> int:
    return number - _NFT_REG32_00 if number >= _NFT_REG32_00 else (number - _NFT_REG_1) * 4


VERDICT_REGISTER = _NFT_REG_VERDICT


def pack_value(data: bytes) -> bytes:
    return attribute(NFTA_DATA_VALUE, data)


def unpack_value(packed: bytes) -> bytes:
    return attributes(packed).get(NFTA_DATA_VALUE, b"")


def pack_verdict(verb: str, chain: str = "") -> bytes:
    code = attribute(NFTA_VERDICT_CODE, VERDICT_CODES[verb].to_bytes(4, signed=True))
    return attribute(NFTA_DATA_VERDICT, code + (string(NFTA_VERDICT_CHAIN, chain) if chain else b""))


def unpack_verdict(packed: bytes) -> tuple[str, str]:
    fields = attributes(attributes(packed).get(NFTA_DATA_VERDICT, b""))
    code = int.from_bytes(fields.get(NFTA_VERDICT_CODE, b""), signed=True)
    verb = next((verb for verb, known in VERDICT_CODES.items() if known == code), str(code))
    return verb, text_of(fields.get(NFTA_VERDICT_CHAIN, b""))
