"""Giving objects the namespace that a Flux Kustomization's `targetNamespace` gives them."""

from collections import defaultdict
from collections.abc import Mapping, Set
from pathlib import PurePath

from msgspec.structs import replace

from vipline.kube.objects import key_of
from vipline.review.repository.revision import ManifestSource, Revision


def apply_target_namespaces(old: Revision, new: Revision) -> None:
    """A directory that Flux applies in only one revision has that namespace in both, since nothing moves."""
    in_either = _targets(old) | _targets(new)
    for revision in old, new:
        targets = in_either | _targets(revision)
        for sources in revision.built, revision.files:
            sources.update({name: _in_target_namespaces(source, targets) for name, source in sources.items()})


def _targets(revision: Revision) -> dict[PurePath, set[str | None]]:
    targets = defaultdict(set)
    for source in revision.sources():
        for path, namespace in source.parsed.flux_targets:
            targets[path].add(namespace)
    return targets


def _in_target_namespaces(source: ManifestSource, targets: Mapping[PurePath, Set[str | None]]) -> ManifestSource:
    directories = (source.directory, *source.directory.parents) if source.directory else ()
    namespaces = next((targets[directory] for directory in directories if directory in targets), None)
    if not namespaces:
        return source
    objects = {}
    for namespace in namespaces:
        for obj in source.parsed.objects.values():
            moved = replace(obj, metadata=replace(obj.metadata, namespace=namespace)) if namespace else obj
            objects[type(moved), key_of(moved)] = moved
    return source._replace(parsed=source.parsed._replace(objects=objects))
