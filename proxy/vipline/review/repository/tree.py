"""The files of one revision, and which of them a link, a kustomization or a chart may read."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence, Set
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from vipline.config.stream import read_whole
from vipline.errors import SourceError

SUFFIXES = ".yaml", ".yml", ".json"
CHART_FILE = "Chart.yaml"
KUSTOMIZATION_FILES = "kustomization.yaml", "kustomization.yml", "Kustomization"
MAX_CHART_FILES = 100_000


class Tree(NamedTuple):
    """A directory that `-f` or `--from` names. Paths are absolute, and `root` and `boundary` contain no links."""

    root: Path
    # No link or reference may leave this directory.
    boundary: Path
    # How messages write `root`.
    shown: str
    # The prefix of its environments' names, which is the same in both revisions.
    label: str
    recursive: bool
    excluded: Sequence[str]
    allows_remote: bool = False
    # Files that git ignores or encrypts. They may be secrets, and are never read.
    ignored: Set[Path] = frozenset()
    # Untracked files may be a CI job's credentials, so references reach only those that are plainly manifests.
    untracked: Set[Path] = frozenset()
    # Submodules can be referred to, but are not searched for manifests.
    submodules: Set[Path] = frozenset()
    # Why git could not list the ignored and untracked files. No link or reference is followed then.
    git_error: str | None = None

    def name(self, path: Path) -> str:
        return os.path.normpath(os.path.join(self.label, os.path.relpath(path, self.root)))

    def show(self, path: Path) -> str:
        return os.path.normpath(os.path.join(self.shown, os.path.relpath(path, self.root)))

    def contains(self, path: Path) -> bool:
        """`.git` counts as outside, since a CI job keeps its token there."""
        real = Path(os.path.realpath(path))
        return real.is_relative_to(self.boundary) and ".git" not in map(
            str.lower, real.relative_to(self.boundary).parts
        )

    def can_read(self, path: Path) -> bool:
        return self.contains(path) and not self._why_private(Path(os.path.realpath(path)))

    def why_unreadable(self, path: Path) -> str:
        if self.contains(path):
            return f"{self.show(path)} {self._why_private(Path(os.path.realpath(path)))}"
        return f"{self.show(path)} leads out of the tree {self.show(self.boundary)}"

    def _why_private(self, path: Path) -> str | None:
        if _is_among(path, self.ignored):
            return "is ignored by git or encrypted, and may be a secret"
        if _is_among(path, self.untracked) and not path.is_dir() and not self._is_new_manifest(path):
            return "is not tracked by git, and may be a secret: `git add` it to have it read"
        return None

    def _is_new_manifest(self, path: Path) -> bool:
        """Whether an untracked file is a kustomization, a part of a new chart, a template, or objects but no Secret."""
        for directory in path.parents:
            chart = directory / CHART_FILE
            if chart.is_file() and (_is_among(chart, self.untracked) or path.is_relative_to(directory / "templates")):
                return True
        if path.name in KUSTOMIZATION_FILES:
            return True
        data = read_whole(str(path)) if path.name.endswith(SUFFIXES) and path.is_file() else b""
        is_object = all(field in data for field in (b"apiVersion", b"kind", b"metadata"))
        return is_object and not re.search(rb"kind\W+(Secret|Config)\b", data)

    def is_ignored(self, path: Path) -> bool:
        """Whether to go on as if the path were not there. A link is judged by its own name, not by its target."""
        return path.name == ".git" or _is_among(Path(os.path.realpath(path.parent), path.name), self.ignored)

    def entries(self, directory: Path) -> list[os.DirEntry[str]]:
        """The sorted entries that are not hidden, ignored or excluded."""
        try:
            with os.scandir(directory) as entries:
                return sorted((entry for entry in entries if not self.skips(Path(entry))), key=lambda entry: entry.name)
        except OSError as error:
            raise SourceError(f"{self.show(directory)}: {error.strerror}") from None

    def skips(self, path: Path) -> bool:
        if path.name.startswith(".") or path in self.submodules or self.is_ignored(path):
            return True
        if not self.excluded:
            return False
        spellings = path.name, os.path.relpath(path, self.root), self.name(path), self.show(path)
        patterns = (os.path.normpath(pattern).removeprefix("**/") for pattern in self.excluded)
        return any(fnmatchcase(spelling, pattern) for pattern in patterns for spelling in spellings)

    def walk(self, directory: Path) -> Iterator[Path]:
        """Each file that a program which follows links would find, and each link that must not be followed."""
        queue = [directory]
        for path in queue:
            if len(queue) > MAX_CHART_FILES:
                raise SourceError(f"{self.show(directory)} has more files than the limit of {MAX_CHART_FILES:,}")
            if not self.can_read(path) or not path.is_dir():
                yield path
            elif not path.is_symlink() or not any(map(path.samefile, path.parents)):
                queue += sorted(child for child in path.iterdir() if not self.is_ignored(child))

    def digest(self, path: Path) -> bytes:
        if self.can_read(path) and path.is_file() and os.access(path, os.R_OK):
            return digest_of(read_whole(str(path)))
        return os.fsencode(os.readlink(path)) if path.is_symlink() else b""

    def combined_digest(self, directory: Path, files: Iterable[Path]) -> bytes:
        """The digest stays the same if the directory is only renamed."""
        digests = sorted((os.path.relpath(file, directory), self.digest(file)) for file in set(files))
        return digest_of(ascii(digests).encode())


def digest_of(data: bytes) -> bytes:
    """Line endings are left out, since git may convert them in the work tree and not in an exported revision."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).digest()


def _is_among(path: Path, paths: Set[Path]) -> bool:
    return bool(paths) and (path in paths or not paths.isdisjoint(path.parents))


def checkout_of(path: Path) -> Path | None:
    for directory in path, *path.parents:
        # In a linked worktree or a submodule, `.git` is a file.
        if (directory / ".git").is_file() or (directory / ".git/HEAD").exists():
            return directory
    return None


def resolve_named(named: str, counterpart: str | None = None) -> Path:
    """The real path of what the command line names. A pull request may have made any part of it a link.

    A link must not leave the checkout that it is in. Without a checkout, the parts that the path has in common with
    its `counterpart` in the other revision are the request's.
    """
    parts = Path(named).absolute().parts
    shared = _shared_suffix(Path(named).absolute(), Path(counterpart).absolute() if counterpart else None)
    real = Path(parts[0])
    boundary = None
    for number, part in enumerate(parts[1:], 1):
        if number == len(parts) - shared:
            boundary = real
        following = Path(os.path.realpath(real / part))
        root = checkout_of(real) or boundary
        if root and (real / part).is_symlink() and not Tree(root, root, named, "", False, ()).can_read(following):
            raise SourceError(f"{named} leads out of the tree {root}, through the link {real / part}")
        real = following
    return real


def _shared_suffix(path: Path, counterpart: Path | None) -> int:
    if counterpart is None or counterpart == path:
        return 0
    count = 0
    while path.name and path.name == counterpart.name:
        path = path.parent
        counterpart = counterpart.parent
        count += 1
    return count


def boundary_of(root: Path, counterpart: Path | None) -> Path:
    """The checkout that `root` is in. Without one, `main/apps/prod` beside `branch/apps/prod` is in the tree `main`."""
    return checkout_of(root) or (root, *root.parents)[_shared_suffix(root, counterpart)]
