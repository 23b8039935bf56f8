"""The difference between two states of one table."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from vipline.backend import Line
from vipline.model import FrontendKey
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.elements import Element
from vipline_backends.kit.nft.objects import Chain, Objects, Table
from vipline_backends.kit.rules import changed_rules


class Group(NamedTuple):
    """Element changes that reach the kernel in one transaction, so that no frontend is ever half there."""

    service: str | None
    key: FrontendKey | None
    removed: list[Element]
    added: list[Element]


@dataclass
class TablePlan:
    table: Table
    # None where there is no table.
    before: Objects | None
    after: Objects | None
    # There is a table that has to go first, because it cannot be mended.
    replaces: bool = False
    groups: list[Group] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.groups or self.replaces) or next(self._object_lines(), None) is not None

    def lines(self) -> Iterator[Line]:
        yield from self._object_lines()
        for group in sorted(self.groups, key=lambda group: (group.service or "", group.key is None, group.key or ())):
            yield from self._element_lines(group.service, "-", group.removed, self.before)
            yield from self._element_lines(group.service, "+", group.added, self.after)

    def _element_lines(
        self, service: str | None, sign: Literal["+", "-"], changed: list[Element], objects: Objects | None
    ) -> Iterator[Line]:
        for name, packed in sorted(changed):
            assert objects
            yield Line(
                service, sign, f"element {self.table} {name} {{ {elements.describe(packed, objects.sets[name])} }}"
            )

    def _object_lines(self) -> Iterator[Line]:
        table, before, after = self.table, self.before or Objects({}, {}), self.after or Objects({}, {})
        if self.replaces or (self.before and not self.after):
            yield Line(None, "-", f"table {table}")
        if self.after and not self.before:
            yield Line(None, "+", table.declaration())
        if self.before is self.after or not self.after:
            return
        # What is added comes in an order that nft can load.
        yield from sorted(self._changed_objects(before, after), key=lambda line: line.sign == "+")

    def _changed_objects(self, before: Objects, after: Objects) -> Iterator[Line]:
        table, sets = self.table, after.sets | before.sets
        for name in sorted(before.sets.keys() ^ after.sets.keys()):
            yield Line(None, "+" if name in after.sets else "-", sets[name].declaration(table))
        pairs = [(before.chains.get(name), after.chains.get(name)) for name in sorted(before.chains | after.chains)]
        for old, new in pairs:
            if old and (not new or new.hook != old.hook):
                yield Line(None, "-", old.declaration(table))
            if new and (not old or new.hook != old.hook):
                yield Line(None, "+", new.declaration(table))
        for old, new in pairs:
            old, new = old or Chain("", ()), new or Chain("", ())
            for sign, place in changed_rules(old.rules, new.rules):
                yield Line(None, sign, (new if sign == "+" else old).rule(table, place))

    def preparation(self) -> list[str]:
        """Commands for what the new elements refer to. No packet meets any of it yet."""
        table, before, after = self.table, self.before or Objects({}, {}), self.after
        commands = [f"delete table {table}"] if self.replaces or (self.before and not after) else []
        if after is None or after is self.before:
            return commands
        if self.before is None:
            commands.append(table.declaration())
        commands += (it.declaration(table) for name, it in after.sets.items() if name not in before.sets)
        return commands + self._writing(
            [it for name, it in after.chains.items() if name not in before.chains and not it.hook]
        )

    def completion(self) -> list[str]:
        """Commands for after the elements: the hooks, so that a first load is never seen in part, and rewrites."""
        before, after = self.before or Objects({}, {}), self.after
        if after is None or after is self.before:
            return []
        commands, written = [], []
        for name, chain in after.chains.items():
            old = before.chains.get(name)
            if old and old != chain:
                commands.append(f"flush chain {self.table} {name}")
            if old and old.hook != chain.hook:
                commands.append(f"delete chain {self.table} {name}")
            if old != chain and (old or chain.hook):
                written.append(chain)
        return commands + self._writing(written)

    def removal(self) -> list[str]:
        """Commands for what nothing refers to any more."""
        if not self.before or not self.after or self.before is self.after:
            return []
        chains = [name for name in self.before.chains if name not in self.after.chains]
        sets = [it for name, it in self.before.sets.items() if name not in self.after.sets]
        return [
            *(f"flush chain {self.table} {name}" for name in chains),
            *(f"delete {it.keyword} {self.table} {it.name}" for it in sets),
            *(f"delete chain {self.table} {name}" for name in chains),
        ]

    def _writing(self, chains: list[Chain]) -> list[str]:
        rules = (chain.rule(self.table, place) for chain in chains for place in range(len(chain.rules)))
        return [*(chain.declaration(self.table) for chain in chains), *rules]
