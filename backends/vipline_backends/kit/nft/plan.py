"""The difference between two states of one table, and how it reads in nft's syntax."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

from vipline.backend import Line
from vipline.kernel.nftables.messages import Table
from vipline.model import FrontendKey
from vipline_backends.kit.nft import elements, names
from vipline_backends.kit.nft.elements import Elements
from vipline_backends.kit.nft.objects import Chain, Item, Set, StaticElement
from vipline_backends.kit.nft.statements import rule_text
from vipline_backends.kit.rules import changed_rules

ItemT = TypeVar("ItemT", Chain, Set, StaticElement)
_Sign = Literal["+", "-"]


class Group(NamedTuple):
    """Element changes that reach the kernel in one transaction, so that no frontend is ever half there."""

    service: str | None
    key: FrontendKey | None
    removed: Elements
    added: Elements


class LazyGroups:
    """A first load's element groups, computed on demand. Keeping those of a thousand hashed pools would take 80 MB.

    Most plans are read once, to be written or to be shown. A later reading gets the same groups from `again`.
    """

    def __init__(self, groups: Iterator[Group], again: Callable[[], Iterable[Group]]) -> None:
        self._groups = groups
        self._again = again
        self._was_read = False

    def __iter__(self) -> Iterator[Group]:
        was_read = self._was_read
        self._was_read = True
        return iter(self._again()) if was_read else self._groups

    def finish(self) -> None:
        self._was_read = True
        for _ in self._groups:
            pass


@dataclass
class TablePlan:
    table: Table
    # These have the types of every set that an element of the plan is in.
    sets: Mapping[str, Set] = field(default_factory=dict)
    # If both flags are set, the table is replaced, because it cannot be updated in place.
    deletes_table: bool = False
    creates_table: bool = False
    # Somebody has made the table dormant.
    wakes_table: bool = False
    # Each is one chain, set or member, before and after. None is its absence.
    items: list[tuple[Item | None, Item | None]] = field(default_factory=list)
    groups: "list[Group] | LazyGroups" = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.groups or self.items or self.deletes_table or self.creates_table or self.wakes_table)

    def changed(self, kind: type[ItemT]) -> list[tuple[ItemT | None, ItemT | None]]:
        """The items of one kind, in the order of their names."""
        pairs = [(old, new) for old, new in self.items if isinstance(old or new, kind)]
        pairs.sort(key=lambda pair: _sort_key(pair[0] or pair[1]))
        return pairs  # type: ignore[return-value]

    def lines(self) -> Iterator[Line]:
        if self.deletes_table:
            yield Line(None, "-", f"table {self.table}")
        if self.creates_table or self.wakes_table:
            yield Line(None, "+", f'table {self.table} {{ comment "{names.TABLE_COMMENT}"; }}')
        # What is added comes in an order that nft can load.
        yield from sorted(self._item_lines(), key=lambda line: line.sign == "+")
        for group in sorted(self.groups, key=lambda group: (group.service or "", group.key is None, group.key or ())):
            yield from self._element_lines(group.service, "-", group.removed)
            yield from self._element_lines(group.service, "+", group.added)

    def _element_lines(self, service: str | None, sign: _Sign, changed: Elements) -> Iterator[Line]:
        for name, listed in sorted(changed.items()):
            nft_set = self.sets[name]
            texts = [elements.describe(packed, nft_set.key_type, nft_set.value_type) for packed in sorted(listed)]
            for text in [", ".join(texts)] if names.has_fixed_content(name) else texts:
                yield Line(service, sign, f"element {self.table} {name} {{ {text} }}")

    def _item_lines(self) -> Iterator[Line]:
        table = self.table
        chains = self.changed(Chain)
        for old_set, new_set in self.changed(Set):
            yield from (Line(None, sign, nft_set.declaration(table)) for sign, nft_set in _signed(old_set, new_set))
        for old, new in chains:
            if not (old and new and old.hook == new.hook):
                yield from (Line(None, sign, chain.declaration(table)) for sign, chain in _signed(old, new))
        for old, new in chains:
            texts = {
                sign: [f"rule {table} {chain.name} {rule_text(rule)}" for rule in chain.rules]
                for sign, chain in _signed(old, new)
            }
            for sign, place in changed_rules(texts.get("-", ()), texts.get("+", ())):
                yield Line(None, sign, texts[sign][place])
        members: dict[_Sign, Elements] = {"-": defaultdict(list), "+": defaultdict(list)}
        for pair in self.changed(StaticElement):
            for sign, member in _signed(*pair):
                members[sign][member.set].append(member.packed)
        for sign, changed in members.items():
            yield from self._element_lines(None, sign, changed)


def _sort_key(item: Item | None) -> tuple[object, ...]:
    return item if isinstance(item, StaticElement) else (item.name if item else "",)


def _signed(old: ItemT | None, new: ItemT | None) -> Iterator[tuple[_Sign, ItemT]]:
    if old:
        yield "-", old
    if new:
        yield "+", new
