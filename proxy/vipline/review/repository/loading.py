"""From the paths on a command line to environments."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vipline.errors import ConfigError, SourceError
from vipline.review.repository import git
from vipline.review.repository.pairing import Pairing, pair
from vipline.review.repository.side import Reader, Side
from vipline.review.repository.survey import Survey
from vipline.review.repository.tree import Tree, boundary_of, checkout_of, resolve_named

log = logging.getLogger(__name__)


class Options(NamedTuple):
    recursive: bool = False
    excluded: Sequence[str] = ()
    allows_remote: bool = False
    # Whether a plain file may be a link that leads out of the tree, as it may for `run -f`.
    follows_links: bool = False


class _File(NamedTuple):
    name: str
    path: str
    shown: str | None = None


def load(new: Sequence[str], old: Sequence[str] | None, options: Options) -> Pairing:
    """`old` may be one git revision, which stands for the paths of `new` as they were then."""
    reader, remarks = Reader(options.allows_remote, options.follows_links), list[str]()
    with contextlib.ExitStack() as stack:
        if old and any(it.startswith(git.PREFIX) for it in old):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vipline-"))).resolve()
            earlier, later = _from_git(new, old, scratch, options, remarks)
        else:
            earlier, later = list(_places(old or (), new, new, options)), list(_places(new, old or (), new, options))
        surveys = [[Survey(it) for it in places if isinstance(it, Tree)] for places in (earlier, later)]
        # A base whose last overlay is deleted becomes a top. Its past is its own, and not that overlay's.
        tops = frozenset(it.tree.name(top.folder) for it in surveys[1] for top in it.tops())
        sides = Side(), Side()
        for side, places, surveyed, also in zip(sides, (earlier, later), surveys, (tops, frozenset()), strict=True):
            for file in (it for it in places if isinstance(it, _File)):
                reader.add_file(side, *file)
            for survey in surveyed:
                reader.add_tree(side, survey, survey.tops(also))
    result = pair(None if old is None else sides[0], sides[1])
    result.remarks[:0] = *remarks, *reader.missing_programs
    for error in result.errors[:-1]:
        log.error("%s", error)
    if result.errors:
        raise SourceError(result.errors[-1])
    return result


def _places(
    paths: Sequence[str], others: Sequence[str], new: Sequence[str], options: Options
) -> Iterator[Tree | _File]:
    """`others` are the paths of the other side. Where there are several, those of the `new` side name both."""
    for number, path in enumerate(paths):
        label = os.path.normpath(new[number] if len(new) == len(paths) else path) if len(paths) > 1 else ""
        other = others[number] if len(others) == len(paths) else None
        top = Path(path).resolve() if options.follows_links else resolve_named(path, other)
        counterpart = Path(other).resolve() if other else None
        tree = Tree(top, boundary_of(top, counterpart), path, label, options.recursive, options.excluded)
        is_link = top != Path(os.path.abspath(path))
        if checkout_of(top) and not options.follows_links and (top.is_dir() or is_link):
            earlier_root = checkout_of(counterpart) if counterpart else None
            tree = _with_ignored(tree, git.Checkout(tree.boundary).ignored(earlier_root))
        yield tree if top.is_dir() else _File(label or os.path.basename(path), path)


def _with_ignored(tree: Tree, ignored: frozenset[Path]) -> Tree:
    """The user may name an ignored directory, such as one of rendered manifests. A link may not lead to one."""
    named = Path(os.path.abspath(tree.shown))
    tree = tree._replace(ignored=ignored - {named, *named.parents})
    if not tree.holds(tree.top):
        raise SourceError(tree.why_outside(tree.top))
    return tree


def _from_git(
    new: Sequence[str], old: Sequence[str], scratch: Path, options: Options, remarks: list[str]
) -> tuple[list[Tree | _File], list[Tree | _File]]:
    if len(old) > 1 or not new:
        raise ConfigError(f"--from {git.PREFIX}REVISION is given once, and needs the paths of the new manifests")
    if missing := next((it for it in new if not os.path.isfile(it) and not os.path.isdir(it)), None):
        raise SourceError(f"{missing}: it is no file or folder of a git checkout")
    revision = old[0].removeprefix(git.PREFIX)
    if not (checkout := checkout_of(resolve_named(new[0]))):
        raise SourceError(f"{new[0]}: it is not in a git checkout")
    repository = git.Checkout(checkout)
    copy, fork_point = repository.export(revision, scratch)
    ignored, submodules = repository.ignored(copy), repository.submodules()
    if fork_point:
        remarks.append(f"Compared with commit {fork_point}, where this branch left {revision}")
    earlier, later = list[Tree | _File](), list[Tree | _File]()
    for path in new:
        top, label = resolve_named(path), os.path.normpath(path)
        if not top.is_relative_to(checkout):
            raise SourceError(f"{path} leads out of the checkout {checkout}")
        then, shown = (copy / top.relative_to(checkout)).resolve(), f"{revision}:{label}"
        has_past = then.is_relative_to(copy) and then.exists()
        tree = Tree(top, checkout, path, label, options.recursive, options.excluded, submodules=submodules)
        tree = _with_ignored(tree, ignored)
        if top.is_dir():
            later.append(tree)
            earlier += [tree._replace(top=then, boundary=copy, shown=shown)] if has_past else []
        else:
            later.append(_File(label, path))
            earlier += [_File(label, str(then), shown)] if has_past else []
    return earlier, later
