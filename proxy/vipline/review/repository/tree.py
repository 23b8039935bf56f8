"""The files of one side of a comparison, and the boundary that no link or reference may cross."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence, Set
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from vipline.errors import SourceError

SUFFIXES = ".yaml", ".yml", ".json"


class Tree(NamedTuple):
    """A folder that `-f` or `--from` names. Its paths are absolute, and `top` and `boundary` have no links in them."""

    top: Path
    boundary: Path
    # How messages write `top`.
    shown: str
    # What the names of its environments begin with, which is the same on both sides.
    label: str
    recursive: bool
    excluded: Sequence[str]
    # What git ignores may be a secret, so no link or reference may lead to it.
    ignored: Set[Path] = frozenset()
    # Submodules that the other side lacks. They can be referred to, but are not searched for manifests.
    submodules: Set[Path] = frozenset()

    def name(self, path: Path) -> str:
        return os.path.normpath(os.path.join(self.label, os.path.relpath(path, self.top)))

    def show(self, path: Path) -> str:
        return os.path.normpath(os.path.join(self.shown, os.path.relpath(path, self.top)))

    def holds(self, path: Path) -> bool:
        """`.git` is outside, since a CI job keeps its token there."""
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self.boundary) or self._is_ignored(real):
            return False
        return ".git" not in map(str.lower, real.relative_to(self.boundary).parts)

    def _is_ignored(self, path: Path) -> bool:
        if not self.ignored or (path not in self.ignored and self.ignored.isdisjoint(path.parents)):
            return False
        # `helm dependency build` downloads a chart's dependencies into `charts/`, which is usually ignored.
        charts = path.parent if path.suffix == ".tgz" else path
        return not (charts.name == "charts" and charts.with_name("Chart.yaml").is_file())

    def hides(self, path: Path) -> bool:
        """Whether a build goes on as if the path were not there."""
        return path.name == ".git" or self._is_ignored(Path(os.path.realpath(path.parent), path.name))

    def why_outside(self, path: Path) -> str:
        if self._is_ignored(Path(os.path.realpath(path))):
            return f"{self.show(path)} is ignored by git, and is not read, since it may be a secret"
        return f"{self.show(path)} leads out of the tree {self.show(self.boundary)}"

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """All that is neither hidden nor excluded, in order."""
        try:
            with os.scandir(folder) as entries:
                return sorted((it for it in entries if not self._skips(it)), key=lambda it: it.name)
        except OSError as error:
            raise SourceError(f"{self.show(folder)}: {error.strerror}") from None

    def _skips(self, entry: os.DirEntry[str]) -> bool:
        if entry.name.startswith(".") or Path(entry) in self.submodules or self.hides(Path(entry)):
            return True
        if not self.excluded:
            return False
        below = os.path.relpath(entry.path, self.top)
        spellings = entry.name, below, self.name(Path(entry.path)), self.show(Path(entry.path))
        patterns = (os.path.normpath(it).removeprefix("**/") for it in self.excluded)
        return any(fnmatchcase(it, pattern) for pattern in patterns for it in spellings)

    def everything_in(self, folder: Path) -> Iterator[Path]:
        """Each file that a program which follows links would find, and each link that leads out."""
        waiting, seen = [folder], set()
        for path in waiting:
            if not self.holds(path) or not path.is_dir():
                yield path
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                waiting += sorted(it for it in path.iterdir() if not self.hides(it))

    def digest(self, folder: Path, files: Iterable[Path]) -> bytes:
        """The digest stays the same for a folder that was only renamed."""
        total = hashlib.sha256()
        for name, path in sorted((os.path.relpath(it, folder), it) for it in set(files)):
            total.update(os.fsencode(name) + b"\0")
            if self.holds(path) and path.is_file() and os.access(path, os.R_OK):
                with open(path, "rb") as file:
                    total.update(hashlib.file_digest(file, "sha256").digest())
            elif path.is_symlink():
                total.update(os.fsencode(os.readlink(path)))
        return total.digest()


def checkout_of(path: Path) -> Path | None:
    for directory in path, *path.parents:
        # In a linked worktree or a submodule, `.git` is a file.
        if (directory / ".git").is_file() or (directory / ".git/HEAD").exists():
            return directory
    return None


def resolve_named(named: str, counterpart: str | None = None) -> Path:
    """The real path of what the command line names. A pull request may have made any part of it a link.

    A link must not leave the checkout that it is in. Without a checkout, the parts that the path has in common with
    its `counterpart` on the other side are the request's.
    """
    parts = Path(named).absolute().parts
    shared = _shared_suffix(Path(named).absolute(), Path(counterpart).absolute() if counterpart else None)
    real, boundary = Path(parts[0]), None
    for number, part in enumerate(parts[1:], 1):
        if number == len(parts) - shared:
            boundary = real
        following = Path(os.path.realpath(real / part))
        root = checkout_of(real) or boundary
        if root and (real / part).is_symlink() and not Tree(root, root, named, "", False, ()).holds(following):
            raise SourceError(f"{named} leads out of the tree {root}, through the link {real / part}")
        real = following
    return real


def _shared_suffix(path: Path, counterpart: Path | None) -> int:
    if counterpart is None or counterpart == path:
        return 0
    count = 0
    while path.name and path.name == counterpart.name:
        path, counterpart, count = path.parent, counterpart.parent, count + 1
    return count


def boundary_of(top: Path, counterpart: Path | None) -> Path:
    """The checkout that `top` is in. Without one, `main/apps/prod` beside `branch/apps/prod` is in the tree `main`."""
    return checkout_of(top) or (top, *top.parents)[_shared_suffix(top, counterpart)]
