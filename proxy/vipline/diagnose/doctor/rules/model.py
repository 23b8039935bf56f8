"""A rule of nftables or of iptables, in one form that can be tried on a packet.

A packet is a dict of fields, under nft's names for them. A field that is missing is not known, and a condition on it
is neither true nor false, but None. So is a condition that we cannot read.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from ipaddress import ip_network
from typing import Any, Literal, NamedTuple, TypeGuard

from vipline.diagnose.doctor.rules.range_index import RangeIndex
from vipline.model import PROTOCOL_NUMBERS

Packet = dict[str, Any]
Value = Callable[[Packet], Any]
Condition = Callable[[Packet], bool | None]
# With "queue", a program decides. The empty verdict goes on to the next rule.
RuleVerdict = Literal["", "accept", "drop", "reject", "return", "jump", "goto", "dnat", "redirect", "queue"]

CT_STATES = {"invalid": 1, "established": 2, "related": 4, "new": 8, "untracked": 64}
CT_STATUSES = {"expected": 1, "seen-reply": 2, "assured": 4, "confirmed": 8, "snat": 16, "dnat": 32, "dying": 512}
TCP_FLAGS = {"fin": 1, "syn": 2, "rst": 4, "psh": 8, "ack": 16, "urg": 32, "ecn": 64, "cwr": 128}
NFPROTO = {4: 2, 6: 10}
ALL_BITS = 0xFFFFFFFF
_MAX_LINEAR_SCAN = 32


def command_line(words: Iterable[str]) -> str:
    """No shell needs quotes around the `!` of an iptables rule."""
    return " ".join(word if word == "!" else shlex.quote(word) for word in words)


@dataclass(slots=True)
class ForeignRule:
    text: str
    # The command that deletes it.
    deletion: str
    conditions: list[Condition] = field(default_factory=list)
    assignments: list[tuple[str, Value]] = field(default_factory=list)
    verdict: RuleVerdict = ""
    target: str = ""
    untracks: bool = False
    # The rule matches on an address or a port, so it is not a firewall's catch-all.
    is_specific: bool = False
    # The rule applies to a random share of the packets that meet its conditions.
    is_random: bool = False

    def applies_to(self, packet: Packet) -> bool | None:
        result: bool | None = True
        for condition in self.conditions:
            holds = condition(packet)
            if holds is None:
                result = None
            elif not holds:
                return False
        return None if self.is_random and self.verdict not in ("drop", "reject") else result


class BaseChain(NamedTuple):
    name: str
    priority: int
    is_nat: bool = False
    drops_by_policy: bool = False
    # An ingress chain sees the packets of these interfaces alone.
    devices: tuple[str, ...] = ()


@dataclass
class ForeignTable:
    """`family` is nft's name for it. `program` is the iptables command that edits it, if there is one."""

    family: str
    name: str
    program: str = ""
    hooks: dict[str, BaseChain] = field(default_factory=dict)
    chains: dict[str, list[ForeignRule]] = field(default_factory=dict)

    # Matches the names of the chains that are a proxy's, whose rules are not read.
    unread_chains: re.Pattern[str] | None = None
    indexes: dict[str, "_Index"] = field(default_factory=dict)

    def rules_for(self, chain: str, packet: Packet) -> Sequence[ForeignRule]:
        """The chain's rules, without most of those that are about other addresses or ports."""
        rules = self.chains.get(chain, ())
        if len(rules) <= _MAX_LINEAR_SCAN:
            return rules
        if chain not in self.indexes:
            self.indexes[chain] = _Index(rules)
        return [rules[place] for place in self.indexes[chain].places_for(packet)]

    def is_left_unread(self, chain: str) -> bool:
        return bool(self.unread_chains and self.unread_chains.fullmatch(chain))

    def __str__(self) -> str:
        return f"{self.program} table {self.name}" if self.program else f"nftables table {self.family} {self.name}"

    def reachable(self) -> Mapping[str, list[ForeignRule]]:
        found = {}
        waiting = list(self.hooks)
        while waiting:
            if (name := waiting.pop()) not in found:
                found[name] = self.chains.get(name, [])
                waiting += (rule.target for rule in found[name] if rule.target)
        return found


class Prefix(NamedTuple):
    """A pattern that matches interface names by prefix."""

    start: str


def protocol_number(text: str) -> int:
    """Only the protocols of Services need telling apart, so any other name is 0."""
    return int(text) if text.isdecimal() else next((n for name, n in PROTOCOL_NUMBERS.items() if name == text), 0)


def addresses_in(text: str) -> range:
    network = ip_network(text, strict=False)
    return range(int(network.network_address), int(network.broadcast_address) + 1)


def _fits(value: Any, pattern: Any) -> bool:
    if isinstance(pattern, Prefix):
        return bool(value.startswith(pattern.start))
    if isinstance(pattern, tuple):
        return all(map(_fits, value, pattern))
    return value in pattern if isinstance(pattern, range) else bool(value == pattern)


def _is_exact(pattern: Any) -> bool:
    return not isinstance(pattern, range | Prefix) and (not isinstance(pattern, tuple) or all(map(_is_exact, pattern)))


@dataclass(frozen=True)
class Field:
    name: str

    def __call__(self, packet: Packet) -> Any:
        return packet.get(self.name)


@cache
def read(name: str) -> Value:
    return Field(name)


def joined(values: list[Value]) -> Value:
    return lambda packet: None if None in (parts := tuple(value(packet) for value in values)) else parts


def masked(value: Value, mask: int, xor: int = 0) -> Value:
    """With a mask of zero, the result is known even where the value is not."""
    return lambda packet: xor if not mask else None if (found := value(packet)) is None else found & mask ^ xor


class OneOf:
    """A pattern is a number, a name, a range, a `Prefix`, or a tuple of those for a concatenation."""

    # A ban list has one of these for each of its tens of thousands of rules.
    __slots__ = "_exact", "_others", "_spans", "negated", "patterns", "value"

    def __init__(self, value: Value, patterns: Iterable[Any], negated: bool = False) -> None:
        self.value = value
        self.patterns = list(patterns)
        self.negated = negated
        exact = tuple(filter(_is_exact, self.patterns))
        self._exact = exact if len(exact) <= _MAX_LINEAR_SCAN else frozenset(exact)
        self._others = [pattern for pattern in self.patterns if not _is_exact(pattern)]
        self._spans: RangeIndex[range] | None = None
        if len(self._others) > _MAX_LINEAR_SCAN and all(isinstance(pattern, range) for pattern in self._others):
            self._spans = RangeIndex()
            for span in self._others:
                self._spans.add(span, span)

    def __call__(self, packet: Packet) -> bool | None:
        if (found := self.value(packet)) is None:
            return None if self.patterns else self.negated
        others = self._spans.near(found) if self._spans and isinstance(found, int) else self._others
        return (found in self._exact or any(_fits(found, pattern) for pattern in others)) != self.negated


class _Index:
    """The positions of a chain's rules, indexed by one address or port that each rule requires."""

    def __init__(self, rules: Sequence[ForeignRule]) -> None:
        self._spans: dict[Value, RangeIndex[int]] = defaultdict(RangeIndex)
        self._all: dict[Value | None, list[int]] = defaultdict(list)
        for place, rule in enumerate(rules):
            tests = (
                condition
                for ending in ("addr", "port")
                for condition in rule.conditions
                if _requires(condition, ending)
            )
            if (test := next(tests, None)) is None:
                self._all[None].append(place)
                continue
            self._all[test.value].append(place)
            for pattern in test.patterns:
                self._spans[test.value].add(
                    pattern if isinstance(pattern, range) else range(pattern, pattern + 1), place
                )

    def places_for(self, packet: Packet) -> list[int]:
        places = set(self._all[None])
        for value, spans in self._spans.items():
            places.update(self._all[value] if (found := value(packet)) is None else spans.near(found))
        return sorted(places)


def _requires(it: Condition, ending: str) -> TypeGuard[OneOf]:
    if (
        not isinstance(it, OneOf)
        or it.negated
        or not isinstance(it.value, Field)
        or len(it.patterns) > _MAX_LINEAR_SCAN
    ):
        return False
    return it.value.name.endswith(ending) and all(isinstance(pattern, int | range) for pattern in it.patterns)


def always(result: bool | None) -> Condition:
    return lambda _: result
