"""From the paths on a command line to environments."""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from vipline.errors import ConfigError, SourceError
from vipline.review import acceptance
from vipline.review.repository import coverage, git
from vipline.review.repository.coverage import Coverage
from vipline.review.repository.flux import apply_target_namespaces
from vipline.review.repository.pairing import Environment, pair
from vipline.review.repository.revision import Reader, Revision
from vipline.review.repository.scan import Scan
from vipline.review.repository.tree import SUFFIXES, Tree, boundary_of, checkout_of, resolve_named

log = logging.getLogger(__name__)


class Options(NamedTuple):
    recursive: bool = False
    excluded: Sequence[str] = ()
    allows_remote: bool = False
    # Whether a plain file may be a link that leads out of the tree, as it may for `run -f`.
    follows_links: bool = False
    # Whether the new revision is git's index, and not the work tree.
    staged: bool = False


class LoadedRevisions(NamedTuple):
    environments: list[Environment]
    coverage: Coverage
    acceptances: list[acceptance.Acceptance]


class _File(NamedTuple):
    name: str
    path: str
    shown: str | None
    # The checkout or the export that the file is in, if git is used.
    boundary: Path | None = None


_Inputs = list[Tree | _File]


def load(new: Sequence[str], old: Sequence[str] | None, options: Options) -> LoadedRevisions:
    """`old` may be one git revision, which stands for the paths of `new` as they were then."""
    from_git = Coverage()
    with tempfile.TemporaryDirectory(prefix="vipline-") as scratch:
        if old and any(path.startswith(git.PREFIX) for path in old):
            old_inputs, new_inputs = _from_git(new, old, Path(scratch).resolve(), options, from_git)
        elif options.staged:
            raise ConfigError(f"--staged needs --from {git.PREFIX}REVISION")
        else:
            old_inputs = list(_from_paths(old or (), new, new, options))
            new_inputs = list(_from_paths(new, old or (), new, options))
        before, after = _read(old_inputs, new_inputs, Reader(options.follows_links, is_comparison=old is not None))
        acceptances = (
            [] if old is None else acceptance.added(_acceptance_files(old_inputs), _acceptance_files(new_inputs))
        )
    apply_target_namespaces(before, after)
    covered = coverage.of_revision(after) if old is None else coverage.of_change(before, after)
    if old is None:
        _raise_any(covered.errors)
    covered.warnings[:0] = from_git.warnings
    covered.unchecked += from_git.unchecked
    return LoadedRevisions(pair(before, after, covered.warnings), covered, acceptances)


def _raise_any(errors: Sequence[str]) -> None:
    for error in errors[:-1]:
        log.error("%s", error)
    if errors:
        raise SourceError(errors[-1])


def _read(old_inputs: _Inputs, new_inputs: _Inputs, reader: Reader) -> tuple[Revision, Revision]:
    old = Revision()
    new = Revision()
    for file in (given for given in old_inputs if isinstance(given, _File)):
        reader.add_file(old, file.name, file.path, file.shown)
    for file in (given for given in new_inputs if isinstance(given, _File)):
        _raise_any([error.message for error in reader.add_file(new, file.name, file.path, file.shown).errors])
    new_scans = [Scan(tree) for tree in new_inputs if isinstance(tree, Tree)]
    # A base whose last overlay is deleted becomes a root. It is compared with itself, and not with that overlay.
    new_roots = {scan.tree.name(root.directory) for scan in new_scans for root in scan.roots()}
    for scan in (Scan(tree) for tree in old_inputs if isinstance(tree, Tree)):
        reader.add_tree(old, scan, scan.roots(new_roots))
    for scan in new_scans:
        reader.add_tree(new, scan, scan.roots())
    return old, new


def _acceptance_files(inputs: _Inputs) -> list[Path]:
    directories = {given.boundary for given in inputs if given.boundary} | {
        given.root for given in inputs if isinstance(given, Tree)
    }
    return sorted(directory / acceptance.FILE_NAME for directory in directories)


def _tree(root: Path, boundary: Path, shown: str, label: str, options: Options) -> Tree:
    return Tree(root, boundary, shown, label, options.recursive, options.excluded, options.allows_remote)


def _from_paths(
    paths: Sequence[str], others: Sequence[str], new: Sequence[str], options: Options
) -> Iterator[Tree | _File]:
    """`others` are the paths of the other revision. If there are several, those of the `new` revision name both."""
    for index, path in enumerate(paths):
        label = os.path.normpath(new[index] if len(new) == len(paths) else path) if len(paths) > 1 else ""
        other = others[index] if len(others) == len(paths) else None
        root = Path(path).resolve() if options.follows_links else resolve_named(path, other)
        counterpart = Path(other).resolve() if other else None
        tree = _tree(root, boundary_of(root, counterpart), path, label, options)
        is_link = root != Path(os.path.abspath(path))
        if checkout_of(root) and not options.follows_links and (root.is_dir() or is_link):
            try:
                checkout = git.Checkout(tree.boundary)
                ignored = checkout.ignored(checkout_of(counterpart) if counterpart else None)
            except SourceError as error:
                if is_link:
                    raise
                tree = tree._replace(git_error=str(error))
            else:
                tree = _with_private_files(tree, checkout, ignored)
        yield tree if root.is_dir() else _File(label or os.path.basename(path), path, None)


def _with_private_files(tree: Tree, checkout: git.Checkout, ignored: Sequence[str]) -> Tree:
    """The user may name an ignored or untracked directory, such as one of rendered manifests. A link may not."""
    named = Path(os.path.abspath(tree.shown))
    on_the_way = {named, *named.parents}
    with_tracked_files = {parent for name in checkout.tracked() for parent in (checkout.root / name).parents}
    users_own = {path for path in on_the_way - with_tracked_files if path.is_relative_to(checkout.root)}
    untracked = (checkout.root / name for name in checkout.untracked())
    tree = tree._replace(
        ignored={checkout.root / name for name in ignored} - on_the_way,
        untracked={path for path in untracked if users_own.isdisjoint((path, *path.parents))},
    )
    if not tree.can_read(tree.root):
        raise SourceError(tree.why_unreadable(tree.root))
    return tree


def _from_git(
    new: Sequence[str], old: Sequence[str], scratch: Path, options: Options, covered: Coverage
) -> tuple[_Inputs, _Inputs]:
    if len(old) > 1 or not new:
        raise ConfigError(f"--from {git.PREFIX}REVISION is given once, and needs the paths of the new manifests")
    if missing := next((path for path in new if not os.path.isfile(path) and not os.path.isdir(path)), None):
        raise SourceError(f"{missing}: it is no file or directory of a git checkout")
    if not (checkout_root := checkout_of(resolve_named(new[0]))):
        raise SourceError(f"{new[0]}: it is not in a git checkout")
    checkout = git.Checkout(checkout_root)
    revision = old[0].removeprefix(git.PREFIX)
    new_commit = None
    if options.staged and (to_ref := os.environ.get("PRE_COMMIT_TO_REF")):
        revision = os.environ.get("PRE_COMMIT_FROM_REF") or revision
        new_commit = checkout.commit(to_ref)
    old_export = scratch / "old"
    new_export = scratch / "new"
    old_export.mkdir()
    new_export.mkdir()
    filtered: list[str] = []
    if revision != "HEAD" or checkout.has_commits():  # A hook may be checking the first commit.
        commit = checkout.commit(revision)
        # What `revision` has gained since the branch left it would look deleted.
        base = checkout.merge_base(commit, new_commit or "HEAD")
        if base != commit:
            covered.warnings.append(f"Compared with commit {base[:12]}, where this branch left {revision}")
        checkout.export(base, old_export)
        if filtered := git.filtered_files(old_export):
            for name in sorted(set(filtered).intersection(checkout.changed_since(base))):
                if name.endswith((*SUFFIXES, ".tgz")):
                    covered.unchecked.append(f"{name}: it is encrypted or in Git LFS")
    if options.staged:
        checkout.export(new_commit, new_export)
    ignored = checkout.ignored(old_export)
    submodules = checkout.submodules()

    def exported(export: Path, relative: Path, label: str, shown: str) -> _Inputs:
        root = Path(os.path.realpath(export / relative))
        if not root.is_relative_to(export) or not root.exists():
            return []
        if not root.is_dir():
            return [_File(label, str(root), shown, export)]
        # A reference to an ignored file is left out here too, and is not taken for a missing file.
        private = {export / name for name in ignored if not os.path.lexists(export / name)}
        private |= {export / name for name in filtered}
        tree = _tree(root, export, shown, label, options)
        return [tree._replace(ignored=private, submodules={export / name for name in submodules})]

    old_inputs: _Inputs = []
    new_inputs: _Inputs = []
    for path in new:
        root = resolve_named(path)
        label = os.path.normpath(path)
        if not root.is_relative_to(checkout_root):
            raise SourceError(f"{path} leads out of the checkout {checkout_root}")
        relative = root.relative_to(checkout_root)
        old_inputs += exported(old_export, relative, label, f"{revision}:{label}")
        if options.staged:
            new_inputs += exported(new_export, relative, label, path)
            continue
        tree = _with_private_files(_tree(root, checkout_root, path, label, options), checkout, [*ignored, *filtered])
        tree = tree._replace(submodules={checkout_root / name for name in submodules})
        new_inputs.append(tree if root.is_dir() else _File(label, path, None, checkout_root))
    return old_inputs, new_inputs
