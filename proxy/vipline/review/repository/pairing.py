"""Setting each environment beside its own earlier self, and deciding which flaws are errors."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import SequenceMatcher

from vipline.review.repository.grouping import LOOSE, group_files
from vipline.review.repository.objects import Identity
from vipline.review.repository.side import Side, Unit
from vipline.review.workloads import Manifest
from vipline.sources.files.manifests import describe


@dataclass
class Environment:
    """What is applied to one cluster together: an overlay, a chart, or plain files."""

    name: str
    before: dict[Identity, Manifest] = field(default_factory=dict)
    after: dict[Identity, Manifest] = field(default_factory=dict)
    # False if it could not be built before the change, so that what is wrong in it may be old.
    has_known_past: bool = True


@dataclass
class Pairing:
    environments: list[Environment]
    remarks: list[str]
    errors: list[str]


def pair(old: Side | None, new: Side) -> Pairing:
    """Without an old side, nothing counts as changed."""
    earlier, result = old or Side(), Pairing([], [], [])
    _judge_flaws(old, new, result)
    groups, found = group_files([earlier.files, new.files]), dict[str, Environment]()
    for side, is_new in (earlier, False), (new, True):
        for name, unit in [*side.built.items(), *((groups[it.name], it) for it in side.files.values())]:
            environment = found.setdefault(name, Environment(name))
            (environment.after if is_new else environment.before).update(unit.items)
    for name, unit in earlier.built.items():
        if unit.excusable:
            found[name].has_known_past = False
    for name, unit in new.built.items():
        if unit.excusable:
            del found[name]
    if old:
        result.errors += _new_duplicates(old, new)
        present = {*new.built, *(groups[it] for it in new.files)}
        _follow_moves(found, [it for it in found if it == LOOSE or it not in present], result.remarks)
        for name in sorted(old.files.keys() & new.inputs):
            # A kustomization that takes a plain file in may give its objects another name or namespace.
            environment = found[groups[name]]
            left = [it for it in old.files[name].items if it in environment.before and it not in environment.after]
            for identity in left:
                del environment.before[identity]
            if left:
                result.remarks.append(f"{name} is now built with other files, and is checked only as a part of that")
        for name in sorted(new.bases & found.keys()):
            if found.pop(name).before:
                result.remarks.append(f"{name} is now used by another folder, and is checked only as a part of that")
    result.environments = [it for _, it in sorted(found.items()) if it.before or it.after]
    return result


def _units(side: Side) -> list[Unit]:
    return [*side.built.values(), *side.files.values()]


def _judge_flaws(old: Side | None, new: Side, result: Pairing) -> None:
    """No flaw of the old side is an error, or the change that repairs it would fail."""
    unchanged = {it.digest for it in (*_units(old or new), *(old.unused if old else ()))}
    for unit in _units(new):
        result.errors += unit.errors
        if unit.digest in unchanged:
            result.remarks += (f"Not checked: {it}" for it in unit.excusable)
        else:
            result.errors += unit.excusable
    if old:
        result.remarks += (it.excusable[0] for it in new.unused if it.digest not in unchanged)
        kept = {it.digest for it in _units(new)}
        flaws = (flaw for it in _units(old) if it.digest not in kept for flaw in (*it.errors, *it.excusable))
        result.remarks += (f"Not compared with the old side, where {it}" for it in flaws)


def _new_duplicates(old: Side, new: Side) -> Iterator[str]:
    """Two files of one folder may long have been alternatives. A change that makes them so is a slip."""

    def definers(side: Side) -> dict[tuple[str, Identity], list[str]]:
        found = defaultdict(list)
        for name, unit in side.files.items():
            for identity in unit.items:
                found[os.path.dirname(name), identity].append(name)
        return {key: names for key, names in found.items() if len(names) > 1}

    known = {identity for _, identity in definers(old)}
    for (_, identity), names in definers(new).items():
        if identity not in known:
            yield f"{names[1]}: {describe(identity)} is already defined in {names[0]}"


def _follow_moves(found: dict[str, Environment], sources: list[str], remarks: list[str]) -> None:
    """An object that leaves one of `sources` as it comes to another environment takes its past along.

    That covers a renamed folder, and plain files that become a kustomization. What leaves an overlay that is still
    there has been deleted from its cluster, whichever other overlay gains it.
    """
    arrivals: dict[Identity, list[str]] = defaultdict(list)
    for name, environment in found.items():
        for identity in environment.after.keys() - environment.before.keys():
            arrivals[identity].append(name)
    candidates = []
    for source in sources:
        left = found[source].before.keys() - found[source].after.keys()
        for target, count in Counter(name for it in left for name in arrivals.get(it, ())).items():
            same = sum(found[source].before[it] == found[target].after.get(it) for it in left)
            candidates.append((-count, -same, -SequenceMatcher(None, source, target).ratio(), source, target))
    for *_, source, target in sorted(candidates):
        origin, goal = found[source], found[target]
        moved = (origin.before.keys() - origin.after.keys()) & (goal.after.keys() - goal.before.keys())
        goal.before.update({it: origin.before.pop(it) for it in moved})
        if moved and source != LOOSE and target != LOOSE and source.rstrip("/") != target.rstrip("/"):
            remarks.append(f"{target} is compared with {source}, whose objects it has taken over")
