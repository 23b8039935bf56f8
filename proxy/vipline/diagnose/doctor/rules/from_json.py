"""Rules from the JSON of libnftables, which libnftables-json(5) describes."""

import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from ipaddress import ip_address
from typing import Any

from vipline.diagnose.doctor.rules import model
from vipline.diagnose.doctor.rules.model import ForeignRule, OneOf, Prefix, RuleVerdict, Value, always, read
from vipline.model import PROTOCOL_NUMBERS

_PROTOCOLS = {"icmp": 1, "igmp": 2, "dccp": 33, "gre": 47, "esp": 50, "ah": 51, "icmpv6": 58, "udplite": 136}
_PROTOCOLS.update(PROTOCOL_NUMBERS.items())
_FAMILIES = {"ip": model.NFPROTO[4], "ip6": model.NFPROTO[6]}
_SYMBOLS: Mapping[str, Mapping[str, int]] = {
    "ct state": model.CT_STATES,
    "ct status": model.CT_STATUSES,
    "ct direction": {"original": 0, "reply": 1},
    "flags": model.TCP_FLAGS,
    "l4proto": _PROTOCOLS,
    "nfproto": {"ipv4": model.NFPROTO[4], "ipv6": model.NFPROTO[6]},
    "protocol": {"ip": 0x0800, "arp": 0x0806, "ip6": 0x86DD},
}
_BIT_FIELDS = "ct state", "ct status", "flags"
_TEXT_FIELDS = "iifname", "oifname", "saddr type", "daddr type", "pkttype"
_ALIASES = {"iif": "iifname", "oif": "oifname", "ct protocol": "l4proto", "ct l3proto": "nfproto"}
_OPERATORS: Mapping[str, Callable[[Any, Any], Any]] = {
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "<": operator.lt,
    ">": operator.gt,
    "<=": operator.le,
    ">=": operator.ge,
}
_VERDICTS: Mapping[str, RuleVerdict] = {
    "accept": "accept",
    "drop": "drop",
    "reject": "reject",
    "return": "return",
    "continue": "",
    "jump": "jump",
    "goto": "goto",
    "dnat": "dnat",
    "redirect": "redirect",
    "snat": "accept",
    "masquerade": "accept",
    "queue": "queue",
    "fwd": "queue",
    "synproxy": "queue",
}
_HARMLESS = "counter", "log", "flow", "dup", "last", "ct helper", "ct timeout", "ct expectation", "secmark"
# Raised by a construct that we do not know.
_UNREADABLE = KeyError, ValueError, TypeError, AttributeError

Sets = Mapping[str, list[Any]]


def rules_from_json(blank: ForeignRule, statements: list[Any], sets: Sets) -> Iterator[ForeignRule]:
    """A verdict map becomes one rule for each of its elements."""
    reader = _Reader(blank, sets)
    for statement in statements:
        try:
            ((kind, body),) = statement.items()
            if kind == "vmap":
                yield from list(reader.verdict_map(body))
                return
            reader.statement(kind, body)
        except _UNREADABLE:
            blank.conditions.append(always(None))
            if "vmap" in statement:
                blank.verdict = "queue"
    yield blank


class _Reader:
    def __init__(self, rule: ForeignRule, sets: Sets) -> None:
        self._rule = rule
        self._sets = sets

    def statement(self, kind: str, body: Any) -> None:
        rule = self._rule
        if kind == "match":
            rule.conditions.append(self._match(body["op"], body["left"], body["right"]))
        elif kind in _VERDICTS:
            _set_verdict(rule, kind, body)
            if kind == "dnat" and isinstance(body.get("addr"), dict) and (lookup := body["addr"].get("map")):
                keys = [key for key, _ in self._elements(lookup["data"])]
                rule.conditions.append(self._match("==", lookup["key"], {"set": keys}))
        elif kind == "notrack":
            rule.untracks = True
        elif kind == "mangle":
            self._assign(body["key"], body["value"])
        elif kind in ("limit", "ct count", "quota"):
            # One connection is under any limit.
            rule.conditions.append(always(not body.get("inv")))
        elif kind == "xt" and body["type"] == "target":
            _set_verdict(rule, name if (name := body["name"].lower()) in _VERDICTS else "continue", None)
        elif kind not in _HARMLESS and (kind, body.get("name")) != ("xt", "comment") and not _only_adds(kind, body):
            raise KeyError(kind)

    def verdict_map(self, body: Any) -> Iterator[ForeignRule]:
        for key, verdict in self._elements(body["data"]):
            rule = dataclasses.replace(self._rule, conditions=list(self._rule.conditions))
            reader = _Reader(rule, self._sets)
            reader.statement("match", {"op": "==", "left": body["key"], "right": key})
            reader.statement(*next(iter(verdict.items())))
            rule.is_specific = False  # Deleting the rule would take the other elements with it.
            yield rule

    def _assign(self, key: Any, expression: Any) -> None:
        if key in ({"meta": {"key": "mark"}}, {"ct": {"key": "mark"}}):
            value = read("unknown")
            with suppress(*_UNREADABLE):
                value = self._value(expression)[0]
            self._rule.assignments.append((self._value(key)[1], value))

    def _elements(self, expression: Any) -> list[Any]:
        if isinstance(expression, str) and expression.startswith("@"):
            return self._sets[expression[1:]]
        if isinstance(expression, dict) and "set" in expression:
            return expression["set"] if isinstance(expression["set"], list) else [expression["set"]]
        return [expression]

    def _match(self, op: str, left: Any, right: Any) -> model.Condition:
        if isinstance(left, dict) and "numgen" in left:
            self._rule.is_random = True
            return always(True)
        value, name = self._value(left)
        patterns = [_pattern(element, name) for element in self._elements(right)]
        if op in _OPERATORS:
            return _apply(op, value, patterns[0])
        if op == "!" or (op == "in" and name in _BIT_FIELDS and len(patterns) == 1):
            return OneOf(model.masked(value, patterns[0]), [0], negated=op == "in")
        return OneOf(value, patterns, negated=op == "!=")

    def _value(self, expression: Any) -> tuple[Value, Any]:
        """The expression's value, and its field's name (a list of names for a concatenation)."""
        if isinstance(expression, int):
            return lambda _: expression, ""
        ((kind, body),) = expression.items()
        if kind == "concat":
            parts = [self._value(item) for item in body]
            return model.joined([value for value, _ in parts]), [name for _, name in parts]
        if kind in _OPERATORS:
            value, name = self._value(body[0])
            for operand in body[1:]:
                value = _apply(kind, value, int(_pattern(operand, name)))
            return value, name
        name = self._field(kind, body)
        name = _ALIASES.get(name, name)
        self._rule.is_specific |= name.endswith(("addr", "port", "proto-dst"))
        return read(name), name

    def _field(self, kind: str, body: Any) -> str:
        """A field of a header is also a test that the packet has that header."""
        conditions = self._rule.conditions
        if kind == "meta":
            return str(body["key"])
        if kind == "fib":
            return f"{'daddr' if 'daddr' in body['flags'] else 'saddr'} {body['result']}"
        if kind == "ct":
            family, _, key = body["key"].rpartition(" ")
            if family in _FAMILIES:
                conditions.append(OneOf(read("nfproto"), [_FAMILIES[family]]))
            return f"ct {body['dir']} {key}" if "dir" in body and key not in ("protocol", "l3proto") else f"ct {key}"
        header = body["protocol"]
        name = body["field"]
        if header in _FAMILIES:
            conditions.append(OneOf(read("nfproto"), [_FAMILIES[header]]))
            return "l4proto" if name in ("protocol", "nexthdr") else str(name)
        if header in _PROTOCOLS:
            conditions.append(OneOf(read("l4proto"), [_PROTOCOLS[header]]))
        return str(name) if header in ("th", *PROTOCOL_NUMBERS) else f"{header} {name}"


def _only_adds(kind: str, body: Any) -> bool:
    """With a statement inside it, such as a limit, adding to a set is a condition too."""
    return kind == "set" and "stmt" not in body


def _set_verdict(rule: ForeignRule, kind: str, body: Any) -> None:
    rule.verdict = _VERDICTS[kind]
    rule.target = body["target"] if kind in ("jump", "goto") else ""


def _apply(op: str, value: Value, operand: int) -> Value:
    return lambda packet: None if (found := value(packet)) is None else _OPERATORS[op](found, operand)


def _pattern(expression: Any, name: Any) -> Any:
    if isinstance(expression, int):
        return expression
    if isinstance(expression, str):
        if name in _TEXT_FIELDS:
            return Prefix(expression[:-1]) if expression.endswith("*") else expression
        return _SYMBOLS[name][expression] if name in _SYMBOLS else int(ip_address(expression))
    if isinstance(expression, list) or "|" in expression:
        return sum({_pattern(flag, name) for flag in (expression if isinstance(expression, list) else expression["|"])})
    if "elem" in expression:
        return _pattern(expression["elem"]["val"], name)
    if "concat" in expression:
        return tuple(map(_pattern, expression["concat"], name))
    if "range" in expression:
        first, last = (_pattern(bound, name) for bound in expression["range"])
        return range(first, last + 1)
    return model.addresses_in(f"{expression['prefix']['addr']}/{expression['prefix']['len']}")
