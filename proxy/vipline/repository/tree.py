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
    # Paths below `top` that no commit can have: ignored files and submodules.
    unversioned: Set[str] = frozenset()

    def name(self, path: Path) -> str:
        return os.path.normpath(os.path.join(self.label, os.path.relpath(path, self.top)))

    def show(self, path: Path) -> str:
        return os.path.normpath(os.path.join(self.shown, os.path.relpath(path, self.top)))

    def holds(self, path: Path) -> bool:
        """`.git` is outside, since a CI job keeps its token there."""
        real = Path(os.path.realpath(path))
        return real.is_relative_to(self.boundary) and ".git" not in map(
            str.lower, real.relative_to(self.boundary).parts
        )

    def why_outside(self, path: Path) -> str:
        return f"{self.show(path)} leads out of the tree {self.show(self.boundary)}"

    def entries(self, folder: Path) -> list[os.DirEntry[str]]:
        """All that is neither hidden nor excluded, in order."""
        try:
            with os.scandir(folder) as entries:
                return sorted((it for it in entries if not self._skips(it)), key=lambda it: it.name)
        except OSError as error:
            raise SourceError(f"{self.show(folder)}: {error.strerror}") from None

    def _skips(self, entry: os.DirEntry[str]) -> bool:
        if entry.name.startswith("."):
            return True
        if not self.excluded and not self.unversioned:
            return False
        below = os.path.relpath(entry.path, self.top)
        spellings = entry.name, below, self.name(Path(entry.path)), self.show(Path(entry.path))
        patterns = (os.path.normpath(it).removeprefix("**/") for it in self.excluded)
        return below in self.unversioned or any(fnmatchcase(it, pattern) for pattern in patterns for it in spellings)

    def everything_in(self, folder: Path) -> Iterator[Path]:
        """Each file that a program which follows links would find, and each link that leads out."""
        waiting, seen = [folder], set()
        for path in waiting:
            if not self.holds(path) or not path.is_dir():
                yield path
            elif (real := os.path.realpath(path)) not in seen:
                seen.add(real)
                waiting += sorted(it for it in path.iterdir() if it.name != ".git" or it.is_symlink())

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


def boundary_of(top: Path, counterpart: Path | None) -> Path:
    """The checkout that `top` is in. Without one, `main/apps/prod` beside `branch/apps/prod` is in the tree `main`."""
    if checkout := next((it for it in (top, *top.parents) if (it / ".git").exists()), None):
        return checkout
    if counterpart != top:
        while counterpart and top.name and top.name == counterpart.name:
            top, counterpart = top.parent, counterpart.parent
    return top
