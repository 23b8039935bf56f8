"""From the expressions of a rule in the kernel back to statements, so that it can be compared and printed."""

from collections.abc import Iterator
from functools import cache

from msgspec.structs import replace

from vipline.addresses import Family, unpack
from vipline.kernel.netlink import text_of
from vipline.kernel.nftables.expressions import (
    NFT_CMP_NEQ,
    VERDICT_REGISTER,
    Expression,
    unpack_value,
    unpack_verdict,
    word_of,
)
from vipline.kernel.nftables.messages import ListedRule
from vipline.model import Endpoint
from vipline_backends.kit.nft import datatypes, statements, values
from vipline_backends.kit.nft.statements import Rule, Statement
from vipline_backends.kit.nft.values import Bitwise, Constant, Key, Mapped, PacketField, Value


def decompile(actual: ListedRule, family: Family) -> Rule:
    """A result counts only if it compiles to the same expressions again, so nothing can hide in what we skip."""
    expressions = [Expression.parse(*expression) for expression in actual.expressions]
    try:
        rule = tuple(_Registers(family).run(expressions))
        if [expression.normalized() for expression in statements.compile_rule(rule)] == [
            expression.normalized() for expression in expressions
        ]:
            return rule
    except (LookupError, ValueError, OverflowError):
        pass
    return (statements.Unknown(actual.handle, tuple(expression.name for expression in expressions)),)


def _selector(expression: Expression) -> tuple[object, ...]:
    """Identifies the field that an expression loads or sets, whatever the register and the length."""
    return expression.name, *(expression.number(name) for name in ("base", "offset", "key", "direction", "flags"))


@cache
def _fields(family: Family) -> dict[tuple[object, ...], list[PacketField]]:
    found: dict[tuple[object, ...], list[PacketField]] = {}
    for field in values.fields_of(family):
        found.setdefault(_selector(field.load(0)[0]), []).append(field)
    return found


def _field(expression: Expression, family: Family) -> PacketField:
    """A source port and an ICMP type start at the same offset, and differ in length."""
    fields = _fields(family)[_selector(expression)]
    return next((field for field in fields if field.type.size == expression.number("len")), fields[0])


class _Registers:
    """Runs a rule symbolically. An expression that it does not know raises LookupError or ValueError."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._values: dict[int, Value] = {}

    def run(self, expressions: list[Expression]) -> Iterator[Statement]:
        for expression in expressions:
            if expression.number("dreg") == VERDICT_REGISTER:
                yield self._statement(expression)
            else:
                self._values[word_of(expression.number("dreg"))] = self._value(expression)

    def _take(self, expression: Expression, register: str = "sreg") -> Value:
        return self._values.pop(word_of(expression.number(register)))

    def _take_key(self, expression: Expression, register: str = "sreg") -> Key:
        word = word_of(expression.number(register))
        parts = []
        while isinstance(part := self._values.pop(word, None), PacketField | Bitwise):
            parts.append(part)
            word += part.words
        return values.concatenate(*parts)

    def _value(self, expression: Expression) -> Value:
        match expression.name:
            case "immediate":
                # The expression that reads the register knows the real type.
                return Constant(datatypes.MARK, unpack_value(expression.fields["data"]))
            case "numgen":
                return values.Numgen(
                    values.NUMGEN_MODES[expression.number("type")],
                    expression.number("modulus"),
                    expression.number("offset"),
                )
            case "hash":
                return values.Jhash(
                    self._take_key(expression),
                    expression.number("modulus"),
                    expression.number("offset"),
                    expression.number("seed"),
                )
            case "lookup":
                return Mapped(self._take_key(expression), text_of(expression.fields["set"]))
            case "bitwise" if isinstance(field := self._take(expression), PacketField):
                mask = unpack_value(expression.fields["mask"])
                xor = unpack_value(expression.fields["xor"])
                if len(mask) != field.type.size:
                    raise ValueError
                return Bitwise(field, "^" if min(mask) == 0xFF else "|", xor) if any(xor) else Bitwise(field, "&", mask)
        field = _field(expression, self._family)
        if expression.name == "payload" and expression.number("len") < field.type.size:
            return Bitwise(field, "&", (b"\xff" * expression.number("len")).ljust(field.type.size, b"\0"))
        return field

    def _statement(self, expression: Expression) -> Statement:
        match expression.name:
            case "cmp" if isinstance(value := self._take(expression), PacketField | Bitwise):
                data = unpack_value(expression.fields["data"])
                data = data.ljust(len(value.operand), b"\0") if isinstance(value, Bitwise) else data
                return statements.Match(value, data, expression.number("op") == NFT_CMP_NEQ)
            case "lookup" if "dreg" in expression.fields:
                return statements.VerdictMap(self._take_key(expression), text_of(expression.fields["set"]))
            case "lookup":
                return statements.InSet(
                    self._take_key(expression), text_of(expression.fields["set"]), bool(expression.number("flags"))
                )
            case "immediate":
                return statements.VerdictStatement(*unpack_verdict(expression.fields["data"]))
            case "meta" | "payload":
                field = _field(expression, self._family)
                assigned = self._take(expression)
                is_constant = isinstance(assigned, Constant)
                return statements.Assign(field, replace(assigned, type=field.type) if is_constant else assigned)
            case "nat":
                return statements.Dnat(self._family, self._nat_target(expression))
            case "masq":
                return statements.Masquerade()
            case "reject":
                return statements.Reject(self._family, expression.number("type") == statements.NFT_REJECT_TCP_RST)
            case "counter":
                return statements.Counter()
            case "dynset":
                stored = self._take(expression, "sreg_data") if "sreg_data" in expression.fields else None
                operation = statements.DYNSET_OPERATIONS[expression.number("op")]
                name = text_of(expression.fields["set_name"])
                key = self._take_key(expression, "sreg_key")
                seconds = expression.number("timeout") / 1000
                return statements.Dynset(operation, name, key, stored, seconds, "expr" in expression.fields)
        raise ValueError

    def _nat_target(self, expression: Expression) -> Mapped | Endpoint | PacketField:
        address = self._take(expression, "reg_addr_min")
        if isinstance(address, Mapped | PacketField):
            return address
        if isinstance(address, Constant) and isinstance(port := self._take(expression, "reg_proto_min"), Constant):
            return Endpoint(unpack(address.data), int.from_bytes(port.data))
        raise ValueError
