"""Pairing each environment of the new revision with the same environment of the old one."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from pathlib import PurePath

from vipline.review.repository.grouping import DEFAULT_ENVIRONMENT, group_files
from vipline.review.repository.objects import Identity
from vipline.review.repository.revision import Revision
from vipline.review.workloads import Manifest


@dataclass
class Environment:
    """What is applied to one cluster together: an overlay, a chart with one values file, or plain files."""

    name: str
    before: dict[Identity, Manifest] = field(default_factory=dict)
    after: dict[Identity, Manifest] = field(default_factory=dict)
    # True if what looks like a breakage may be none, because a part of either revision is unknown.
    is_uncertain: bool = False
    # True for a values file or a subchart, whose objects another environment has too.
    is_variant: bool = False


def pair(old: Revision, new: Revision, warnings: list[str]) -> list[Environment]:
    groups = group_files([old.files, new.files])
    names = *old.built, *new.built, *groups.values()
    environments = {name: Environment(name) for name in names}
    for name, source in *old.built.items(), *((groups[file.name], file) for file in old.files.values()):
        environments[name].before.update(source.parsed.objects)
    for name, source in *new.built.items(), *((groups[file.name], file) for file in new.files.values()):
        environments[name].after.update(source.parsed.objects)
        environments[name].is_variant = bool(source.chart or source.is_subchart)
    _keep_undeleted_objects(old, new, {name: environments[group] for name, group in groups.items()})
    for name, source in old.built.items():
        environment = environments[name]
        if later := new.built.get(name):
            # Objects that are gone may now come from a remote resource.
            is_replaced = len(later.left_out) > len(source.left_out) and _removed(environment)
            environment.is_uncertain = bool(source.parsed.errors or is_replaced)
        else:
            # A values file that is removed may have been an example or a test.
            environment.is_uncertain = source.chart in new.built
    present = {*new.built, *(groups[name] for name in new.files)}
    _follow_moves(
        environments,
        [
            environment
            for environment in environments
            if environment == DEFAULT_ENVIRONMENT or environment not in present
        ],
        warnings,
    )
    for name in sorted(old.files.keys() & new.inputs):
        # A kustomization that takes a plain file in may give its objects another name or namespace.
        environment = environments[groups[name]]
        if taken := _removed(environment) & old.files[name].parsed.objects.keys():
            warnings.append(f"{name} is now built with other files, and is checked only as a part of that")
            for identity in taken:
                del environment.before[identity]
    for name in sorted(new.bases & environments.keys()):
        if environments.pop(name).before:
            warnings.append(f"{name} is now used by another directory, and is checked only as a part of that")
    failed = {name for name, source in new.built.items() if source.parsed.errors}
    return [
        environment
        for name, environment in sorted(environments.items())
        if name not in failed and (environment.before or environment.after)
    ]


def _removed(environment: Environment) -> set[Identity]:
    return environment.before.keys() - environment.after.keys()


def _added(environment: Environment) -> set[Identity]:
    return environment.after.keys() - environment.before.keys()


def _keep_undeleted_objects(old: Revision, new: Revision, environment_of: dict[str, Environment]) -> None:
    """An object is not deleted if its file has become unreadable, or if a duplicate of it remains.

    A duplicate is in the same directory, or in one above it. Other directories are other environments.
    """
    remaining: dict[tuple[PurePath, Identity], Manifest] = {}
    for name in sorted(old.files.keys() & new.files.keys()):
        for identity in old.files[name].parsed.objects.keys() & new.files[name].parsed.objects.keys():
            remaining[PurePath(name).parent, identity] = new.files[name].parsed.objects[identity]
    for name, source in old.files.items():
        environment = environment_of[name]
        is_unreadable = name in new.files and new.files[name].digest != source.digest and new.files[name].parsed.errors
        for identity, obj in source.parsed.objects.items():
            if identity in environment.after:
                continue
            duplicates = (remaining.get((directory, identity)) for directory in PurePath(name).parents)
            duplicate = next(filter(None, duplicates), None)
            if duplicate and environment.name == DEFAULT_ENVIRONMENT:
                environment.after[identity] = duplicate
            elif duplicate and (environment.name == name or duplicate == obj):
                environment.before.pop(identity, None)
            elif is_unreadable:
                environment.after[identity] = obj


def _follow_moves(environments: dict[str, Environment], origins: list[str], warnings: list[str]) -> None:
    """An object that leaves one of `origins` and appears in another environment is compared with its old version.

    That covers a renamed directory, and plain files that become a kustomization. An object that leaves an overlay
    that still exists has been deleted from its cluster, whichever other overlay gains it.
    """
    added_to: dict[Identity, list[str]] = defaultdict(list)
    for name, environment in environments.items():
        for identity in _added(environment):
            added_to[identity].append(name)
    candidates = []
    for origin in origins:
        removed = _removed(environments[origin])
        for target, count in Counter(name for identity in removed for name in added_to.get(identity, ())).items():
            same = sum(environments[origin].before[key] == environments[target].after.get(key) for key in removed)
            candidates.append((-count, -same, -SequenceMatcher(None, origin, target).ratio(), origin, target))
    for *_, origin, target in sorted(candidates):
        moved = _removed(environments[origin]) & _added(environments[target])
        environments[target].before.update({key: environments[origin].before.pop(key) for key in moved})
        if moved and DEFAULT_ENVIRONMENT not in (origin, target) and origin.rstrip("/") != target.rstrip("/"):
            warnings.append(f"{target} is compared with {origin}, whose objects it has taken over")
