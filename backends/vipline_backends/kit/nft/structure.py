"""The chains, sets and members that a table should have, counted so that a change costs only what it changes."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

from vipline_backends.kit.ids import Ids
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.datatypes import host_u32
from vipline_backends.kit.nft.fixed import TableConfig
from vipline_backends.kit.nft.layout import Layout
from vipline_backends.kit.nft.objects import Item, Set, StaticElement
from vipline_backends.kit.nft.shapes import Shape, chain_name

_T = TypeVar("_T")
# The kernel tells items apart by their kind and name, and members by their set and key.
ItemId = tuple[type[Item], str, bytes]
ItemChanges = list[tuple[Item | None, Item | None]]


def item_id(item: Item) -> ItemId:
    return (
        (StaticElement, item.set, elements.key_of(item.packed))
        if isinstance(item, StaticElement)
        else (type(item), item.name, b"")
    )


def count(totals: Counter[_T], steps: Mapping[_T, int]) -> list[tuple[_T, bool]]:
    """Add `steps` to `totals`. Returns what came into use, with True, and what went out of use."""
    crossed = []
    for key, step in steps.items():
        before = totals.pop(key, 0)
        if before + step:
            totals[key] = before + step
        if step and 0 in (before, before + step):
            crossed.append((key, step > 0))
    return crossed


class Structure:
    def __init__(self, layout: Layout) -> None:
        self.items: dict[ItemId, Item] = {}
        self.sets: Mapping[str, Set] = {}
        # Each shape's number, packed as the value of an element. It comes from the shape, so a restart finds the same.
        self.shape_numbers: dict[Shape, bytes] = {}
        self.config: TableConfig | None = None
        # The fixed items are built as if some shape had these too.
        self.assumed_features: frozenset[Hashable] = frozenset()
        self._layout = layout
        self._numbers = Ids(fixed_bits=0x80000000, free_bits=0x3FFFFFFF)
        self._shapes: Counter[Shape] = Counter()
        self._features: Counter[Hashable] = Counter()
        self._uses: Counter[ItemId] = Counter()
        # The items of each shape, and under None the fixed ones.
        self._owned: dict[Shape | None, list[Item]] = {}

    def number(self, shapes: Iterable[Shape]) -> None:
        """Give these shapes their numbers, ahead of the `update` that brings them into use."""
        for name, shape in sorted((chain_name(shape), shape) for shape in shapes if shape not in self.shape_numbers):
            self._numbers.acquire(name)
            self.shape_numbers[shape] = elements.value(host_u32(self._numbers.numbers[name]))

    def update(self, config: TableConfig | None, shape_steps: Mapping[Shape, int]) -> ItemChanges:
        """`shape_steps` says how many more frontends each shape has. Without a config there is no table."""
        crossed = count(self._shapes, shape_steps)
        before = self.config
        if not crossed and config == before:
            return []
        self.config = config
        feature_steps: Counter[Hashable] = Counter()
        for shape, is_new in crossed:
            for feature in self._layout.features(shape):
                feature_steps[feature] += 1 if is_new else -1
        owners: set[Shape | None] = {shape for shape, _ in crossed}
        if count(self._features, feature_steps) or config != before:
            owners.add(None)
        if (config and config.rules) != (before and before.rules):
            owners.update(self._shapes)
        changes = self._replace({owner: self._items_of(owner) for owner in owners})
        for shape in (shape for shape, is_new in crossed if not is_new):
            self._numbers.release(chain_name(shape))
            del self.shape_numbers[shape]
        if any(isinstance(old or new, Set) for old, new in changes):
            self.sets = {item.name: item for item in self.items.values() if isinstance(item, Set)}
        return changes

    def _items_of(self, owner: Shape | None) -> list[Item]:
        if self.config is None or (owner is not None and owner not in self._shapes):
            return []
        if owner is None:
            return list(self._layout.fixed_items(self.config, self._features.keys() | self.assumed_features))
        number = host_u32(self._numbers.numbers[chain_name(owner)])
        return [*self._layout.shape_items(owner, self.config.rules), *self._layout.shape_members(owner, number)]

    def _replace(self, owned: Mapping[Shape | None, list[Item]]) -> ItemChanges:
        before: dict[ItemId, Item | None] = {}
        for key in (item_id(item) for owner in owned for item in self._owned.pop(owner, ())):
            before[key] = self.items[key]
            self._uses[key] -= 1
            if not self._uses[key]:
                del self._uses[key], self.items[key]
        for owner, items in owned.items():
            if items:
                self._owned[owner] = items
            for item in items:
                key = item_id(item)
                before.setdefault(key, self.items.get(key))
                self._uses[key] += 1
                self.items[key] = item
        return [(old, new) for key, old in before.items() if old != (new := self.items.get(key))]
