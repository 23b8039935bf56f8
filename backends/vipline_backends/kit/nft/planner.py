"""Working out a table's plan, from the kernel's state or from the last plan."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Generic, TypeVar

from vipline.model import Change, Forward, Frontend, FrontendKey
from vipline_backends.kit.nft import elements, names
from vipline_backends.kit.nft.actual_frontends import ActualSlots
from vipline_backends.kit.nft.elements import Elements
from vipline_backends.kit.nft.fixed import TableConfig
from vipline_backends.kit.nft.layout import Entries, Layout, pools
from vipline_backends.kit.nft.objects import Chain, Item, Set, StaticElement
from vipline_backends.kit.nft.plan import Group, LazyGroups, TablePlan
from vipline_backends.kit.nft.reader import TableSnapshot
from vipline_backends.kit.nft.shapes import Shape
from vipline_backends.kit.nft.structure import ItemChanges, Structure, count, item_id
from vipline_backends.kit.round_robin import RoundRobinOffsets
from vipline_backends.kit.slot_orders import has_free_order

LayoutT = TypeVar("LayoutT", bound=Layout)
_SharedElement = tuple[str, bytes]
_NO_ENTRIES = Entries({}, [], [])


class TablePlanner(Generic[LayoutT]):
    """Plans one table. It stores no frontend's elements, since they can be recomputed from a change's old frontend."""

    def __init__(self, make_layout: Callable[[], LayoutT]) -> None:
        self._make_layout = make_layout
        self.layout = make_layout()
        self.structure = Structure(self.layout)
        self._shared: Counter[_SharedElement] = Counter()
        self._round_robin = RoundRobinOffsets()
        self._unfinished: LazyGroups | None = None

    def plan(
        self, config: TableConfig | None, frontends: Sequence[Frontend], actual: TableSnapshot | None
    ) -> TablePlan:
        """Plan from what the kernel holds, which this consumes. Call it once, before any `plan_changes`."""
        if actual:
            frontends = self._round_robin.adopt(frontends, ActualSlots(actual).first)
        distinct: dict[Shape, Shape] = {}
        shapes = [distinct.setdefault(shape, shape) for shape in map(self.layout.shape, frontends)]
        self._acquire(frontends, distinct)
        self.structure.update(config, Counter(shapes))
        plan = TablePlan(self.layout.table, self.structure.sets)
        if actual and not (config and can_update_in_place(actual, self.structure.items.values())):
            plan.deletes_table = True
            actual = None
        if config is None:
            return plan
        plan.creates_table = actual is None
        plan.wakes_table = actual is not None and actual.is_dormant
        actual = actual or TableSnapshot({}, {})
        plan.items = self._item_changes(actual)
        groups = self._element_changes(frontends, shapes, actual)
        if plan.creates_table:
            plan.groups = self._unfinished = LazyGroups(
                groups, lambda: TablePlanner(self._make_layout).plan(config, frontends, None).groups
            )
        else:
            plan.groups = list(groups)
        return plan

    def _acquire(self, frontends: Iterable[Frontend], shapes: Iterable[Shape]) -> None:
        """Names are numbered in order, so that two that collide get the same numbers at every start."""
        self.structure.number(shapes)
        for name in sorted(chain.from_iterable(map(self.layout.numbered_names, frontends))):
            self.layout.acquire(name)

    def _entries(self, frontend: Frontend, shape: Shape) -> Entries:
        return self.layout.entries(frontend, shape, self.structure.shape_numbers[shape])

    def _packed_entries(self, frontend: Frontend, shape: Shape) -> Entries:
        """Entries whose `own` elements include the slots."""
        entries = self._entries(frontend, shape)
        for slots in entries.slots:
            entries.own.setdefault(slots.map_name, []).extend(slots.packed())
        return entries

    def _free_pools(self, frontend: Frontend | None) -> dict[str, Forward]:
        """The pools whose order of slots is remembered, by their traffic."""
        if frontend is None or not self.layout.remembers_slots:
            return {}
        return {traffic: pool for traffic, pool in pools(frontend) if has_free_order(pool)}

    def _advance_slots(self, change: Change) -> None:
        new_pools = self._free_pools(change.new)
        for traffic, old in self._free_pools(change.old).items():
            self.layout.slot_orders.advance((change.key, traffic), old, new_pools.get(traffic))

    def _item_changes(self, actual: TableSnapshot) -> ItemChanges:
        desired = self.structure.items
        # The elements of a set that is to go are left alone: after an upgrade, they serve until the hooks are swapped.
        holders = filter(names.holds_members, actual.elements.keys() & self.structure.sets.keys())
        listed: list[Item] = [StaticElement(name, packed) for name in holders for packed in actual.elements.pop(name)]
        listed += actual.chains.values()
        listed += actual.sets.values()
        found = {item_id(item): item for item in listed}
        pairs = ((found.get(key), desired.get(key)) for key in found.keys() | desired.keys())
        return [(old, new) for old, new in pairs if old != new]

    def _element_changes(
        self, frontends: Sequence[Frontend], shapes: Sequence[Shape], actual: TableSnapshot
    ) -> Iterator[Group]:
        present = {name: found for name, found in actual.elements.items() if found and name in self.structure.sets}
        actual_slots = ActualSlots(actual)
        groups = list[Group]()
        shared = _SharedGroups()
        for frontend, shape in zip(frontends, shapes, strict=True):
            entries = self._packed_entries(frontend, shape)
            if present and _lacks_slots(entries, present) and (free := self._free_pools(frontend)):
                for traffic, pool in free.items():
                    actual_at = partial(actual_slots.at, frontend.key, traffic)
                    self.layout.slot_orders.adopt((frontend.key, traffic), pool, actual_at)
                entries = self._packed_entries(frontend, shape)
            if missing := _take_out(entries.own, present) if present else entries.own:
                groups.append(Group(frontend.service, frontend.key, {}, missing))
                if not present:  # Otherwise the removal of a stale element may still be added to this group.
                    yield groups.pop()
            for element in entries.shared:
                self._shared[element] = uses = self._shared.get(element, 0) + 1
                if uses == 1 and (not present or _take_out({element[0]: [element[1]]}, present)):
                    shared.of(frontend.service).added.setdefault(element[0], []).append(element[1])
        if any(present.values()):
            owners = actual.owners() | {frontend.key: frontend.service for frontend in frontends}
            self._add_leftovers(groups, shared, present, owners)
        yield from (*groups, *shared.values())
        # Copy the keys, so that they do not pin the plan's memory through heap fragmentation.
        self._shared = Counter(
            {(name, bytes(bytearray(packed))): uses for (name, packed), uses in self._shared.items()}
        )

    def _add_leftovers(
        self,
        groups: list[Group],
        shared: "_SharedGroups",
        leftovers: Mapping[str, set[bytes]],
        owners: Mapping[FrontendKey, str],
    ) -> None:
        """Plan the removal of stale elements, each in the same transaction as the element that replaces it."""
        size = elements.key_size(self.layout.family)
        by_key = {group.key: group for group in groups}
        by_identity = {
            (name, elements.key_of(packed)): group
            for group in shared.values()
            for name, listed in group.added.items()
            for packed in listed
        }
        by_address = {elements.pack_key(key)[:-8]: service for key, service in sorted(owners.items())}
        for name, remaining in leftovers.items():
            for packed in remaining:
                whole_key = elements.key_of(packed)
                key = elements.unpack_key(whole_key[:size]) if len(whole_key) >= size else None
                if key is None:
                    group = by_identity.get((name, whole_key)) or shared.of(by_address.get(whole_key, ""))
                elif key in by_key:
                    group = by_key[key]
                else:
                    group = by_key[key] = Group(owners.get(key), key, {}, {})
                    groups.append(group)
                group.removed.setdefault(name, []).append(packed)

    def plan_changes(self, config: TableConfig | None, changes: Sequence[Change]) -> TablePlan:
        if self._unfinished:  # A plan that was neither applied nor printed has yet to count its shared elements.
            self._unfinished.finish()
            self._unfinished = None
        if not changes and config == self.structure.config:
            return TablePlan(self.layout.table, self.structure.sets)
        had_table = self.structure.config is not None
        old_sets = self.structure.sets
        plan = TablePlan(self.layout.table, old_sets)
        shape_steps: Counter[Shape] = Counter()
        if changes:
            plan.groups = self._changed_groups(list(map(self._round_robin.advance, changes)), shape_steps)
        plan.items = self.structure.update(config, shape_steps)
        if config is None:
            return TablePlan(self.layout.table, deletes_table=had_table)
        plan.creates_table = not had_table
        if self.structure.sets is not old_sets:
            plan.sets = {**old_sets, **self.structure.sets}
        return plan

    def _changed_groups(self, changes: Sequence[Change], shape_steps: Counter[Shape]) -> list[Group]:
        new_shapes = {frontend.key: self.layout.shape(frontend) for _, frontend in changes if frontend}
        self._acquire((frontend for _, frontend in changes if frontend), set(new_shapes.values()))
        groups = []
        shared_steps = Counter[_SharedElement]()
        owners = dict[_SharedElement, str]()
        for change in changes:
            sides = {-1: _NO_ENTRIES, 1: _NO_ENTRIES}
            for step, frontend in (-1, change.old), (1, change.new):
                if frontend:
                    shape = new_shapes[frontend.key] if step > 0 else self.layout.shape(frontend)
                    sides[step] = self._entries(frontend, shape)
                    shape_steps[shape] += step
                    service = frontend.service
                    for element in sides[step].shared:
                        shared_steps[element] += step
                        owners[element] = service
                if step < 0:
                    self._advance_slots(change)
            removed = _without(sides[-1], sides[1])
            added = _without(sides[1], sides[-1])
            if removed or added:
                groups.append(Group(service, change.key, removed, added))
        for name in (name for old, _ in changes if old for name in self.layout.numbered_names(old)):
            self.layout.release(name)

        shared = _SharedGroups()
        for element, is_new in count(self._shared, shared_steps):
            group = shared.of(owners[element])
            (group.added if is_new else group.removed).setdefault(element[0], []).append(element[1])
        return [*groups, *shared.values()]


class _SharedGroups(dict[str, Group]):
    """Elements that several frontends share are shown under one of their Services."""

    def of(self, service: str) -> Group:
        if service not in self:
            self[service] = Group(service or None, None, {}, {})
        return self[service]


def _take_out(desired: Elements, present: Mapping[str, set[bytes]]) -> Elements:
    """Remove the desired elements from those that are present, and return those that were not there."""
    missing = {}
    for name, listed in desired.items():
        found = present.get(name) or set()
        if not found.issuperset(listed):
            missing[name] = [packed for packed in listed if packed not in found]
        found.difference_update(listed)
    return missing


def _lacks_slots(entries: Entries, present: Mapping[str, set[bytes]]) -> bool:
    """Whether the kernel has a map of these slots, but not all of the elements that are desired in it."""
    return any(
        slots.map_name in present and not present[slots.map_name].issuperset(entries.own[slots.map_name])
        for slots in entries.slots
    )


def _without(these: Entries, those: Entries) -> Elements:
    """The own elements and slots that only the first has."""
    differences = {name: list(set(own).difference(those.own.get(name, ()))) for name, own in these.own.items()}
    their_slots = {(slots.map_name, slots.first): slots for slots in those.slots}
    for slots in these.slots:
        changed = slots.packed_unless_in(their_slots.get((slots.map_name, slots.first)))
        differences.setdefault(slots.map_name, []).extend(changed)
    return {name: difference for name, difference in differences.items() if difference}


def can_update_in_place(actual: TableSnapshot, desired: Iterable[Item]) -> bool:
    """A set cannot be redefined, nor a plain chain hooked or a base chain unhooked, while rules refer to it."""
    for item in desired:
        if isinstance(item, Set) and actual.sets.get(item.name, item) != item:
            return False
        if isinstance(item, Chain) and (actual.chains.get(item.name, item).hook is None) != (item.hook is None):
            return False
    return True
