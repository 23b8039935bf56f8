"""What a rule can test and do. A rule is a tuple of these, which can be compared, printed and compiled."""

from typing import Literal

from msgspec import Struct

from vipline.addresses import Family, pack
from vipline.kernel.nftables.expressions import (
    NFT_CMP_EQ,
    NFT_CMP_NEQ,
    NFT_PAYLOAD_CSUM_INET,
    VERDICT_REGISTER,
    Expression,
    pack_value,
    pack_verdict,
    register,
)
from vipline.kernel.nftables.messages import NFPROTO, NFT_FAMILIES
from vipline.model import Endpoint
from vipline_backends.kit.nft import datatypes
from vipline_backends.kit.nft.values import WORDS_PER_OPERAND, Bitwise, Constant, Key, Mapped, PacketField, Value

NFT_LOOKUP_F_INV = 1
NFT_REJECT_ICMP_UNREACH, NFT_REJECT_TCP_RST = 0, 1
DYNSET_OPERATIONS: tuple[Literal["add"], Literal["update"], Literal["delete"]] = "add", "update", "delete"
_NFT_NAT_DNAT = 1
_NF_NAT_RANGE_PROTO_RANDOM_FULLY = 0x10
_PORT_UNREACHABLE = {4: b"\3", 6: b"\4"}  # ICMP_PORT_UNREACH and ICMPV6_PORT_UNREACH
_TCP_CHECKSUM_OFFSET = 16
_FIRST = register(0)


class Match(Struct, frozen=True):
    value: PacketField | Bitwise
    data: bytes
    negated: bool = False

    def _prefix_length(self) -> int | None:
        """The length, if this tests an address against a prefix."""
        value = self.value
        if not isinstance(value, Bitwise) or value.field.type not in datatypes.ADDRESS.values():
            return None
        bits = f"{int.from_bytes(value.operand):0{8 * len(value.operand)}b}"
        return bits.count("1") if "01" not in bits else None

    def expressions(self) -> list[Expression]:
        loads = self.value.load(0)
        data = self.data
        length = self._prefix_length()
        if length and length % 8 == 0:  # nft then loads just those bytes, and needs no mask.
            data = data[: length // 8]
            loads = [Expression("payload", {**loads[0].fields, "len": len(data).to_bytes(4)})]
        operator = NFT_CMP_NEQ if self.negated else NFT_CMP_EQ
        return [*loads, Expression.of("cmp", sreg=_FIRST, op=operator, data=pack_value(data))]

    def __str__(self) -> str:
        value = self.value
        negation = "!= " if self.negated else ""
        if isinstance(value, PacketField):
            explicit = "== " if value.type.is_bitmask else ""
            return f"{value} {negation or explicit}{value.type.to_text(self.data)}"
        field = value.field
        if (length := self._prefix_length()) is not None:
            return f"{field} {negation}{field.type.to_text(self.data)}/{length}"
        if field.type.is_bitmask and self.negated and not any(self.data):
            return f"{field} {field.type.to_text(value.operand)}"
        return f"{value} {negation or '== '}{field.type.to_text(self.data).replace(',', ' | ')}"


class InSet(Struct, frozen=True):
    key: Key
    set: str
    negated: bool = False

    def expressions(self) -> list[Expression]:
        flags = NFT_LOOKUP_F_INV if self.negated else 0
        return [*self.key.load(0), Expression.of("lookup", set=self.set.encode() + b"\0", sreg=_FIRST, flags=flags)]

    def __str__(self) -> str:
        return f"{self.key} {'!= ' if self.negated else ''}@{self.set}"


class VerdictMap(Struct, frozen=True):
    key: Key
    map: str

    def expressions(self) -> list[Expression]:
        lookup = Expression.of("lookup", set=self.map.encode() + b"\0", sreg=_FIRST, dreg=VERDICT_REGISTER)
        return [*self.key.load(0), lookup]

    def __str__(self) -> str:
        return f"{self.key} vmap @{self.map}"


class VerdictStatement(Struct, frozen=True):
    verb: str
    chain: str = ""

    def expressions(self) -> list[Expression]:
        return [Expression.of("immediate", dreg=VERDICT_REGISTER, data=pack_verdict(self.verb, self.chain))]

    def __str__(self) -> str:
        return f"{self.verb} {self.chain}".rstrip()


class Assign(Struct, frozen=True):
    """Sets a field of the packet's metadata, or of its TCP header."""

    field: PacketField
    value: Value

    def expressions(self) -> list[Expression]:
        fields = dict(self.field.selectors)
        if self.field.expression == "payload":
            fields |= {"csum_type": NFT_PAYLOAD_CSUM_INET, "csum_offset": _TCP_CHECKSUM_OFFSET}
        return [*self.value.load(0), Expression.of(self.field.expression, sreg=_FIRST, **fields)]

    def __str__(self) -> str:
        return f"{self.field} set {self.value}"


class Dnat(Struct, frozen=True):
    """A map's values are an address and a port. A field gives the address alone."""

    family: Family
    target: Mapped | Endpoint | PacketField

    def expressions(self) -> list[Expression]:
        address = datatypes.ADDRESS[self.family]
        kind = {"type": _NFT_NAT_DNAT, "family": NFPROTO[self.family]}
        if isinstance(self.target, PacketField):
            return [*self.target.load(0), Expression.of("nat", **kind, reg_addr_min=_FIRST)]
        if isinstance(self.target, Mapped):
            loads = self.target.load(0)
            port_word = address.size // 4
        else:
            port_word = WORDS_PER_OPERAND
            loads = Constant(address, pack(self.target.address)).load(0)
            loads += Constant(datatypes.PORT, self.target.port.to_bytes(2)).load(port_word)
        registers = {"reg_addr_min": _FIRST, "reg_proto_min": register(port_word)}
        return [*loads, Expression.of("nat", **kind, **registers)]

    def __str__(self) -> str:
        return f"dnat {NFT_FAMILIES[self.family]} to {self.target}"


class Masquerade(Struct, frozen=True):
    def expressions(self) -> list[Expression]:
        return [Expression.of("masq", flags=_NF_NAT_RANGE_PROTO_RANDOM_FULLY)]

    def __str__(self) -> str:
        return "masquerade fully-random"


class Reject(Struct, frozen=True):
    """Without a TCP reset, the answer is that the port is unreachable."""

    family: Family
    with_tcp_reset: bool = False

    def expressions(self) -> list[Expression]:
        if self.with_tcp_reset:
            return [Expression.of("reject", type=NFT_REJECT_TCP_RST, icmp_code=b"\0")]
        return [Expression.of("reject", type=NFT_REJECT_ICMP_UNREACH, icmp_code=_PORT_UNREACHABLE[self.family])]

    def __str__(self) -> str:
        return "reject with tcp reset" if self.with_tcp_reset else "reject"


class Counter(Struct, frozen=True):
    def expressions(self) -> list[Expression]:
        return [Expression.of("counter")]

    def __str__(self) -> str:
        return "counter"


class Dynset(Struct, frozen=True):
    """The packet changes a set. An update of a key that is there renews its timeout, and leaves its value.

    If the set is full, the rule ends there. Both the key and the value must fit in 16 bytes where there is a
    value: nft 1.0.6 aborts on a longer one.
    """

    operation: Literal["add", "update", "delete"]
    set: str
    key: Key
    value: Value | None = None
    timeout_seconds: float = 0
    counts: bool = False

    def expressions(self) -> list[Expression]:
        loads = self.key.load(0)
        fields: dict[str, int | bytes] = {"op": DYNSET_OPERATIONS.index(self.operation), "sreg_key": _FIRST}
        if self.value:
            loads += self.value.load(WORDS_PER_OPERAND)
            fields["sreg_data"] = register(WORDS_PER_OPERAND)
        if self.timeout_seconds:
            fields["timeout"] = round(1000 * self.timeout_seconds).to_bytes(8)
        if self.counts:
            fields["expr"] = Expression.of("counter").packed()
        return [*loads, Expression.of("dynset", set_name=self.set.encode() + b"\0", **fields)]

    def __str__(self) -> str:
        seconds = self.timeout_seconds
        duration = f"{1000 * seconds:.0f}ms" if seconds % 1 else f"{seconds:.0f}s"
        timeout = f" timeout {duration}" if seconds else ""
        value = f" : {self.value}" if self.value else ""
        return f"{self.operation} @{self.set} {{ {self.key}{timeout}{' counter' if self.counts else ''}{value} }}"


class Unknown(Struct, frozen=True):
    """A whole rule, found in one of our chains, that is beyond this vocabulary. It can only be removed."""

    handle: int
    names: tuple[str, ...]

    def expressions(self) -> list[Expression]:
        raise TypeError("a rule that we did not write cannot be written")

    def __str__(self) -> str:
        return f"handle {self.handle} # {' '.join(self.names)}"


Statement = (
    Match | InSet | VerdictMap | VerdictStatement | Assign | Dnat | Masquerade | Reject | Counter | Dynset | Unknown
)
Rule = tuple[Statement, ...]

ACCEPT = VerdictStatement("accept")
DROP = VerdictStatement("drop")
RETURN = VerdictStatement("return")


def jump(chain: str) -> VerdictStatement:
    return VerdictStatement("jump", chain)


def goto(chain: str) -> VerdictStatement:
    return VerdictStatement("goto", chain)


def compile_rule(rule: Rule) -> list[Expression]:
    return [expression for statement in rule for expression in statement.expressions()]


def rule_text(rule: Rule) -> str:
    return " ".join(map(str, rule))
