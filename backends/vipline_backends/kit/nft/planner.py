"""Working out a table's plan, from the kernel's state or from the last plan."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from vipline.model import Change, FamilyRules, Frontend, FrontendKey
from vipline_backends.kit.labels import service_of
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.elements import Element
from vipline_backends.kit.nft.layout import FRONTENDS, NODE_PORTS, Layout
from vipline_backends.kit.nft.objects import Chain, Objects
from vipline_backends.kit.nft.plan import Group, TablePlan
from vipline_backends.kit.nft.shapes import Shape

_T = TypeVar("_T")


@dataclass
class HeldTable:
    # None if the table cannot be mended in place.
    objects: Objects | None
    elements: dict[str, set[bytes]] = field(default_factory=dict)

    def frontend_keys(self) -> Iterator[FrontendKey]:
        keys = (elements.unpack_key(elements.key_of(packed)) for packed in _dispatching(self.elements))
        return filter(None, keys)

    def owners(self) -> dict[FrontendKey, str]:
        return _owners(self.elements)


def _dispatching(held: dict[str, set[bytes]]) -> Iterator[bytes]:
    return itertools.chain(held.get(FRONTENDS, ()), held.get(NODE_PORTS, ()))


def _owners(held: dict[str, set[bytes]]) -> dict[FrontendKey, str]:
    named = (
        (elements.unpack_key(elements.key_of(packed)), elements.comment_of(packed)) for packed in _dispatching(held)
    )
    return {key: service_of(note) for key, note in named if key and note}


class Planner:
    """It remembers no element but the shared ones: a change carries its old frontend, which gives them again."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._rules: FamilyRules | None = None
        self._objects: Objects | None = None
        self._shapes: Counter[Shape] = Counter()
        self._shared: Counter[Element] = Counter()

    def plan(self, rules: FamilyRules | None, frontends: Iterable[Frontend], held: HeldTable | None) -> TablePlan:
        """The first plan of this planner."""
        frontends = sorted(frontends, key=lambda frontend: frontend.key)
        present = held.elements if held and held.objects else {}
        plan = self._plan_elements(frontends, present)
        self._rules = rules
        plan.after = self._objects = self._wanted_objects()
        plan.before = held.objects if held else None
        if held and (not plan.before or (plan.after and not _can_mend(plan.before, plan.after))):
            plan.before, plan.replaces = None, True
            if present:
                plan.groups = self._whole_groups(frontends)
        if not plan.after:
            plan.groups = []
        return plan

    def _plan_elements(self, frontends: list[Frontend], present: dict[str, set[bytes]]) -> TablePlan:
        plan, shared = TablePlan(self.layout.table, None, None), dict[str, Group]()

        def is_missing(element: Element) -> bool:
            try:
                present[element[0]].remove(element[1])
            except KeyError:
                return True
            return False

        for frontend in frontends:
            self.layout.retain(frontend)
            entries = self.layout.entries(frontend)
            self._shapes[entries.shape] += 1
            if missing := list(filter(is_missing, entries.own)) if present else entries.own:
                plan.groups.append(Group(frontend.service, frontend.key, [], missing))
            for element in entries.shared:
                self._shared[element] += 1
                if self._shared[element] == 1 and (not present or is_missing(element)):
                    _group_for(shared, frontend.service).added.append(element)
        if any(present.values()):
            wanted_keys = {frontend.key: frontend.service for frontend in frontends}
            self._add_leftovers(plan.groups, shared, present, wanted_keys)
        plan.groups += shared.values()
        return plan

    def _add_leftovers(
        self,
        groups: list[Group],
        shared: dict[str, Group],
        leftovers: dict[str, set[bytes]],
        wanted: dict[FrontendKey, str],
    ) -> None:
        """An element that differs from the wanted one must leave in the transaction that brings the other."""
        size = elements.key_size(self.layout.table.family)
        owners = _owners(leftovers) | wanted
        by_key = {group.key: group for group in groups}
        by_identity = {(name, elements.key_of(it)): group for group in shared.values() for name, it in group.added}
        by_address = {elements.pack_key(key)[:-8]: service for key, service in sorted(owners.items())}
        for name, remaining in leftovers.items():
            for packed in remaining:
                whole_key = elements.key_of(packed)
                key = elements.unpack_key(whole_key[:size]) if len(whole_key) >= size else None
                if key is None:
                    group = by_identity.get((name, whole_key)) or _group_for(shared, by_address.get(whole_key, ""))
                elif key in by_key:
                    group = by_key[key]
                else:
                    group = by_key[key] = Group(owners.get(key), key, [], [])
                    groups.append(group)
                group.removed.append((name, packed))

    def _whole_groups(self, frontends: list[Frontend]) -> list[Group]:
        groups = [Group(it.service, it.key, [], self.layout.entries(it).own) for it in frontends]
        return groups + [Group(None, None, [], [element]) for element in self._shared]

    def plan_changes(self, rules: FamilyRules | None, changes: Iterable[Change]) -> TablePlan:
        plan = TablePlan(self.layout.table, self._objects, self._objects)
        shape_uses: Counter[Shape] = Counter()
        shared_uses: Counter[Element] = Counter()
        owners: dict[Element, str] = {}
        retired = []
        for change in changes:
            sides: list[set[Element]] = []
            if change.new:
                self.layout.retain(change.new)
            for frontend, step in (change.old, -1), (change.new, 1):
                sides.append(set())
                if frontend:
                    entries = self.layout.entries(frontend)
                    sides[-1].update(entries.own)
                    shape_uses[entries.shape] += step
                    for element in entries.shared:
                        shared_uses[element] += step
                        owners[element] = frontend.service
                    service = frontend.service
            if sides[0] != sides[1]:
                plan.groups.append(Group(service, change.key, list(sides[0] - sides[1]), list(sides[1] - sides[0])))
            if change.old:
                retired.append(change.old)
        for frontend in retired:
            self.layout.release(frontend)

        shared: dict[str, Group] = {}
        for element, arrives in _count(self._shared, shared_uses):
            group = _group_for(shared, owners[element])
            (group.added if arrives else group.removed).append(element)
        plan.groups += shared.values()
        if _count(self._shapes, shape_uses) or rules != self._rules:
            self._rules = rules
            plan.after = self._objects = self._wanted_objects()
        if not plan.after:
            plan.groups = []
        return plan

    def _wanted_objects(self) -> Objects | None:
        if self._rules is None:
            return None
        wanted = Objects({}, {})
        sources = (self.layout.shape_objects(shape, self._rules) for shape in self._shapes)
        for source in (self.layout.fixed_objects(self._rules), *sources):
            for it in source:
                if isinstance(it, Chain):
                    wanted.chains[it.name] = it
                else:
                    wanted.sets[it.name] = it
        return wanted


def _group_for(groups: dict[str, Group], service: str) -> Group:
    if service not in groups:
        groups[service] = Group(service or None, None, [], [])
    return groups[service]


def _count(totals: Counter[_T], steps: Counter[_T]) -> list[tuple[_T, bool]]:
    """Add `steps` to `totals`. Returns what came into use, with True, and what went out of use."""
    crossed = []
    for item, step in steps.items():
        before = totals.pop(item, 0)
        if before + step:
            totals[item] = before + step
        if step and 0 in (before, before + step):
            crossed.append((item, step > 0))
    return crossed


def _can_mend(held: Objects, wanted: Objects) -> bool:
    """A set cannot be redefined, nor a plain chain hooked, while rules and elements refer to it."""
    return all(it.properties == held.sets.get(name, it).properties for name, it in wanted.sets.items()) and all(
        bool(it.hook) == bool(held.chains.get(name, it).hook) for name, it in wanted.chains.items()
    )
