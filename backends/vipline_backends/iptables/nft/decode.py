"""From nf_tables expressions to the text of a rule, whichever version of iptables-nft or vipline wrote them.

The decoder knows only what our rules use. Anything else is named in brackets, so that it equals no rule of ours.

A clause is one test, match or target. Most clauses of a large ruleset differ only in their last bytes, which hold an
address or an extension's structure. So the part before those is parsed once, into a function that formats them.
"""

import struct
import sys
from collections.abc import Callable
from functools import lru_cache, partial

from vipline.addresses import Family, unpack
from vipline.kernel.netlink import attributes, text_of
from vipline.kernel.nftables.expressions import (
    NFT_CMP_EQ,
    NFT_CMP_NEQ,
    NFT_META_L4PROTO,
    NFT_META_MARK,
    NFT_PAYLOAD_NETWORK_HEADER,
    NFT_RANGE_EQ,
    NFTA_DATA_VALUE,
    VERDICT_REGISTER,
    Expression,
    unpack_verdict,
)
from vipline.kernel.nftables.messages import (
    NFTA_RULE_EXPRESSIONS,
    NFTA_RULE_USERDATA,
    Fields,
    split_expressions,
)
from vipline.model import PROTOCOL_NAMES
from vipline_backends.iptables.nft import constants as nf
from vipline_backends.iptables.nft.extensions import EXTENSIONS, format_mark_test, format_ports
from vipline_backends.iptables.syntax import address_bits, masked

# A function from the last bytes of a clause to the clause's text.
Formatter = Callable[[bytes], str]

# The length of an expression, and the start of its name, which the kernel puts first.
_EXPRESSION_START = struct.Struct("=H6x4s").unpack_from
_LENGTH = struct.Struct("=H").unpack_from
_LOADS = frozenset({b"payl", b"meta", b"bitw"})  # These prepare a register for the comparison that follows them.
# In a comparison, this is where the attribute with the value is. In a match or target, it is where the name is.
_CMP_VALUE_AT = 36
_MATCH_NAME_AT = 20
# iptables-save prints these first and in this order, wherever they are in the rule. The rest keep their order.
_PLACES = {option: place for place, option in enumerate(("-s", "-d", "-i", "-o", "-p"))}
# A native test of a port does not name its protocol, which is known only once the whole rule is.
_PORT_MATCH = "-m ? "
_JUMP_OPTIONS = {verb: option for option, verb in nf.JUMPS.items()}
_INTERFACE_OPTIONS = {key: option for option, key in nf.INTERFACE_KEYS.items()}
_UNKNOWN = LookupError, ValueError, OverflowError, struct.error


def text_of_rule(rule: Fields, family: Family) -> str:
    record = rule.get(NFTA_RULE_USERDATA)
    if record and tuple(record[:2]) == (nf.TEXT_RECORD, len(record) - 2):
        return record[2:].decode(errors="replace")
    return decode_rule(rule.get(NFTA_RULE_EXPRESSIONS, b""), family)


def decode_rule(expressions: bytes, family: Family) -> str:
    """The text of a rule, from the value of its NFTA_RULE_EXPRESSIONS."""
    clauses = [""] * len(_PLACES)
    start = end = 0
    size = len(expressions)
    while end < size:
        length, name = _EXPRESSION_START(expressions, end)
        end += length
        if name in _LOADS and end < size:
            continue
        if name != b"coun" or end - start != length:  # A counter has no text.
            place, text = _clause(expressions[start:end], length, family)
            if place is None or clauses[place]:
                clauses.append(text)
            else:
                clauses[place] = text
        start = end
    return " ".join(filter(None, clauses)).replace(_PORT_MATCH, f"-m {clauses[_PLACES['-p']][3:]} ")


@lru_cache(256)
def _clause(packed: bytes, last_length: int, family: Family) -> tuple[int | None, str]:
    """The clause's place, if it has a fixed one, and its text."""
    last = len(packed) - last_length
    name = _EXPRESSION_START(packed, last)[1]
    try:
        if name == b"cmp\0":
            at = last + _CMP_VALUE_AT
        elif name in (b"matc", b"targ"):
            # The attribute with the structure follows those with the name and the revision.
            at = last + _MATCH_NAME_AT + (_LENGTH(packed, last + _MATCH_NAME_AT)[0] + 3 & ~3) + 8
        else:
            return None, _verdict_or_range(packed)
        text = _formatter(packed[: at + 4], family)(packed[at + 4 : at + _LENGTH(packed, at)[0]])
    except _UNKNOWN:
        return None, f"[{' '.join(_parse(packed)[0])}]"
    return _PLACES.get(text[2:4] if text[0] == "!" else text[:2]), text


def _parse(packed: bytes) -> tuple[list[str], list[Expression]]:
    """The names of the expressions, and the expressions."""
    listed = [Expression.parse(*expression) for expression in split_expressions(packed)]
    return [expression.name for expression in listed], listed


def _value(expression: Expression, field: str) -> bytes:
    return attributes(expression.fields[field])[NFTA_DATA_VALUE]


def _loaded(load: Expression) -> tuple[int, ...]:
    """What an expression loads: a meta key, or a header, an offset and a length."""
    return tuple(map(load.number, {"meta": ["key"], "payload": ["base", "offset", "len"]}[load.name]))


def _verdict_or_range(packed: bytes) -> str:
    match _parse(packed):
        case ["immediate"], [immediate] if immediate.number("dreg") == VERDICT_REGISTER:
            verb, chain = unpack_verdict(immediate.fields["data"])
            return f"-j {verb.upper()}" if verb.upper() in nf.VERDICTS else f"{_JUMP_OPTIONS[verb]} {chain}"
        case [_, "range"], [load, test]:
            if _loaded(load) == nf.DESTINATION_PORT and test.number("op") == NFT_RANGE_EQ:
                return _PORT_MATCH + format_ports(
                    *(int.from_bytes(_value(test, field)) for field in ("from_data", "to_data"))
                )
    raise LookupError


@lru_cache(256)
def _formatter(packed: bytes, family: Family) -> Formatter:
    """The formatter for all clauses that start with these bytes."""
    match _parse(packed):
        case ["match" | "target" as kind], [extension]:
            name = text_of(extension.fields["name"])
            revision = extension.number("rev")
            return partial(_extension, "-m" if kind == "match" else "-j", name, revision, family)
        case [_, "cmp"], [load, test]:
            return _comparison(_loaded(load), None, test, family)
        case [_, "bitwise", "cmp"], [load, bitwise, test] if not any(_value(bitwise, "xor")):
            return _comparison(_loaded(load), _value(bitwise, "mask"), test, family)
    raise LookupError


def _extension(option: str, name: str, revision: int, family: Family, info: bytes) -> str:
    extension = EXTENSIONS.get(name)
    if extension and extension.revision == revision:
        options = extension.to_text(info, family)
        if nf.xt_align(extension.pack(options.split(" "), family)) == info:
            return f"{option} {name} {options}"
    return f"{option} {name} [other options]"


def _comparison(loaded: tuple[int, ...], mask: bytes | None, test: Expression, family: Family) -> Formatter:
    negation = {NFT_CMP_EQ: "", NFT_CMP_NEQ: "! "}[test.number("op")]
    for option, offset in nf.ADDRESS_OFFSETS[family].items():
        if loaded[:2] == (NFT_PAYLOAD_NETWORK_HEADER, offset):
            # iptables loads only the first bytes of an address if its prefix ends with one of them.
            size = address_bits(family) // 8
            bits = int.from_bytes((mask or b"\xff" * loaded[2]).ljust(size, b"\0"))
            start = f"{negation}{option} "
            end = masked(family, 0, bits).partition("/")[2]
            return lambda value: start + unpack(value.ljust(size, b"\0")) + "/" + end
    if mask is not None and loaded == (NFT_META_MARK,):
        number = partial(int.from_bytes, byteorder=sys.byteorder)
        return lambda value: f"-m mark {format_mark_test(number(value), number(mask), bool(negation))}"
    if mask == nf.TCP_FLAG_RST and loaded == nf.TCP_FLAGS and not negation:
        return lambda value: _PORT_MATCH + ("--tcp-flags RST RST" if value == mask else "[other options]")
    if mask is not None:
        raise LookupError
    if loaded == (NFT_META_L4PROTO,) or (family, loaded) == (4, nf.IPV4_PROTOCOL):
        return lambda value: f"{negation}-p {PROTOCOL_NAMES[int.from_bytes(value)]}"
    if loaded == nf.DESTINATION_PORT and not negation:
        return lambda value: _PORT_MATCH + format_ports(int.from_bytes(value), int.from_bytes(value))
    (key,) = loaded
    return lambda value: f"{negation}{_INTERFACE_OPTIONS[key]} {text_of(value)}{'' if 0 in value else '+'}"
