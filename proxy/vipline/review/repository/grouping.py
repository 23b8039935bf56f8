"""Which plain files belong together. They all do, unless two define the same object."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath

from vipline.review.repository.objects import Identity
from vipline.review.repository.side import Unit

# The name of the environment of all the plain files that nothing sets apart.
LOOSE = ""


def group_files(sides: Sequence[Mapping[str, Unit]]) -> dict[str, str]:
    """The environment of each file, which is the same on every side.

    `staging/` and `prod/` are set apart if each has a Service `web`. In one folder, the file that repeats it is.
    """
    holdings: dict[str, set[tuple[int, Identity]]] = defaultdict(set)
    for number, files in enumerate(sides):
        for name, unit in files.items():
            holdings[name].update((number, it) for it in unit.items)
    # A file that the change adds does not take the place of one that was there.
    names = sorted(holdings, key=lambda it: (it not in sides[0], it))
    return dict(_group([(PurePath(it).parts, it) for it in names], 0, LOOSE, holdings))


def _group(
    files: Sequence[tuple[tuple[str, ...], str]],
    depth: int,
    environment: str,
    holdings: Mapping[str, set[tuple[int, Identity]]],
) -> Iterator[tuple[str, str]]:
    folders: dict[tuple[str, ...], list[tuple[tuple[str, ...], str]]] = defaultdict(list)
    holders: dict[tuple[int, Identity], set[tuple[str, ...]]] = defaultdict(set)
    taken: set[tuple[int, Identity]] = set()
    for parts, name in files:
        folder = parts[: depth + 1] if len(parts) > depth + 1 else ()
        for held in holdings[name]:
            holders[held].add(folder)
        if folder:
            folders[folder].append((parts, name))
        elif taken.isdisjoint(holdings[name]):
            taken |= holdings[name]
            yield name, environment
        else:
            yield name, name
    rivals = {folder for found in holders.values() if len(found) > 1 for folder in found}
    for folder, inside in folders.items():
        yield from _group(inside, depth + 1, f"{PurePath(*folder)}/" if folder in rivals else environment, holdings)
