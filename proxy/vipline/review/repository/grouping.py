"""Which plain files form one environment. They all do, unless two define the same object."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from vipline.review.repository.objects import Identity
from vipline.review.repository.revision import ManifestSource
from vipline.review.workloads import SupportingObject

# The name of the environment of all the plain files that no duplicate sets apart.
DEFAULT_ENVIRONMENT = ""
# The index of a revision, and an object that a file defines in it.
_Definition = tuple[int, Identity]


def group_files(revisions: Sequence[Mapping[str, ManifestSource]]) -> dict[str, str]:
    """The environment of each file, which is the same in every revision.

    `staging/` and `prod/` are set apart if each has a Service `web`. In one directory, the file that repeats it is.
    """
    definitions: dict[str, set[_Definition]] = defaultdict(set)
    for index, files in enumerate(revisions):
        for name, source in files.items():
            definitions[name].update(
                (index, entry) for entry in source.parsed.objects if not issubclass(entry[0], SupportingObject)
            )
    # A file that the change adds does not take the place of one that was there.
    names = sorted(definitions, key=lambda name: (name not in revisions[0], name))
    return dict(_group(names, 0, DEFAULT_ENVIRONMENT, definitions))


def _group(
    names: Sequence[str], depth: int, environment: str, definitions: Mapping[str, set[_Definition]]
) -> Iterator[tuple[str, str]]:
    subdirectories: dict[tuple[str, ...], list[str]] = defaultdict(list)
    defined_in: dict[_Definition, set[tuple[str, ...]]] = defaultdict(set)
    taken: set[_Definition] = set()
    for name in names:
        parts = PurePath(name).parts
        subdirectory = parts[: depth + 1] if len(parts) > depth + 1 else ()
        for definition in definitions[name]:
            defined_in[definition].add(subdirectory)
        if subdirectory:
            subdirectories[subdirectory].append(name)
        elif taken.isdisjoint(definitions[name]):
            taken |= definitions[name]
            yield name, environment
        else:
            yield name, name
    conflicting = {directory for found in defined_in.values() if len(found) > 1 for directory in found}
    for subdirectory, inside in subdirectories.items():
        inner_environment = f"{PurePath(*subdirectory)}/" if subdirectory in conflicting else environment
        yield from _group(inside, depth + 1, inner_environment, definitions)
