"""Running git on a checkout whose files are untrusted."""

import contextlib
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from vipline.errors import SourceError
from vipline.review.repository.programs import find_program, search_path

PREFIX = "git:"
_TIMEOUT_SECONDS = 300
_SUBMODULE_MODE = "160000"
# How git-crypt and Git LFS begin a blob that only their filters can turn into the file.
_FILTERED_BLOBS = b"\0GITCRYPT", b"version https://git-lfs"
# The other GIT_* variables are dropped: git exports some to hooks, and they name another index or work tree.
_KEPT_VARIABLES = "GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH", "GIT_SSH_COMMAND"
# The user's own configuration may point at a program in the work tree, as husky's `core.hooksPath` does.
_OVERRIDES = (
    "core.fsmonitor=",
    f"core.hooksPath={os.devnull}",
    "safe.bareRepository=explicit",
    "core.sparseCheckout=false",
    "core.splitIndex=false",
    "submodule.recurse=false",
)


class Checkout:
    """`root` holds `.git`, which no commit can contain. git runs only there: a directory further in could hold
    `HEAD`, `objects/`, `refs/` and `config`, and git would take it for a repository and obey that configuration.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._overrides = list(_OVERRIDES)
        self._variables = {
            name: value for name, value in os.environ.items() if not name.startswith("GIT_") or name in _KEPT_VARIABLES
        }
        self._variables |= {"PATH": search_path(), "GIT_CEILING_DIRECTORIES": str(root.parent)}
        self._disable_configured_programs()

    def _disable_configured_programs(self) -> None:
        fields = self._git("config", "--list", "--show-origin", "--name-only", "-z").split("\0")
        for origin, key in zip(fields[0::2], fields[1::2], strict=False):
            if key.startswith("filter."):
                # .gitattributes chooses among the filters, and a filter's command may be a script in the work tree.
                if "=" in key:
                    raise SourceError(f"{self.root}: git's setting {key!r} cannot be turned off")
                driver = key.rpartition(".")[0]
                self._overrides += (
                    f"{driver}.{setting}" for setting in ("clean=", "smudge=", "process=", "required=false")
                )
            file = Path(os.path.realpath(self.root / origin.removeprefix("file:")))
            is_in_work_tree = file.is_relative_to(self.root) and not file.is_relative_to(self.root / ".git")
            if origin.startswith("file:") and is_in_work_tree:
                # A partial clone fetches missing files, with the ssh command and credential helper of that file.
                self._variables["GIT_ALLOW_PROTOCOL"] = ""

    def _git(self, *arguments: str, stdin: str = "", accepted_status: int = 0, **variables: str) -> str:
        if not (program := find_program("git")):
            raise SourceError(f"{self.root} is a git checkout, and reading it needs git, which is not installed")
        try:
            done = subprocess.run(
                [program, *(word for override in self._overrides for word in ("-c", override)), *arguments],
                cwd=self.root,
                env=self._variables | variables,
                input=os.fsencode(stdin),
                capture_output=True,
                timeout=_TIMEOUT_SECONDS,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise SourceError(f"git did not finish in {_TIMEOUT_SECONDS} s") from None
        if done.returncode not in (0, accepted_status):
            raise SourceError(f"{self.root}: git: {os.fsdecode(done.stderr).strip()}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def _names(self, *arguments: str, **options: Any) -> list[str]:
        return [name for name in self._git(*arguments, **options).split("\0") if name]

    def commit(self, revision: str) -> str:
        try:
            return self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except SourceError:
            raise SourceError(f"git has no commit {revision!r}: fetch it, as `fetch-depth: 0` does in CI") from None

    def has_commits(self) -> bool:
        return bool(self._git("rev-list", "--all", "--max-count=1"))

    def merge_base(self, commit: str, other: str) -> str:
        try:
            return self._git("merge-base", commit, other)
        except SourceError:  # A shallow clone has none.
            return commit

    def export(self, commit: str | None, target: Path) -> None:
        """Copy out a commit or, for None, the index. All of it, since a kustomization may refer to any part."""
        if commit:
            entries = self._names("ls-tree", "-r", "-z", commit)
        else:
            # `git commit -a` and `git commit FILE` give their hooks a temporary index.
            index = os.environ.get("GIT_INDEX_FILE")
            variables = {"GIT_INDEX_FILE": os.path.abspath(index)} if index else {}
            entries = self._names("ls-files", "--stage", "-z", **variables)
        # Not `git archive`, which leaves out what .gitattributes tells it to.
        with tempfile.TemporaryDirectory(prefix="vipline-") as scratch:
            listing = "".join(f"{entry}\0" for entry in entries)
            self._git("update-index", "-z", "--index-info", stdin=listing, GIT_INDEX_FILE=f"{scratch}/index")
            self._git("checkout-index", "--all", f"--prefix={target}/", GIT_INDEX_FILE=f"{scratch}/index")
        for name, recorded in _submodules(entries).items():
            if (submodule := self._submodule(name)) and (target / name).resolve() == target / name:
                with contextlib.suppress(SourceError):  # A shallow submodule lacks the commit, and stays empty.
                    submodule.export(recorded, target / name)

    def _submodule(self, name: str) -> "Checkout | None":
        path = self.root / name
        return Checkout(path) if path.resolve() == path and (path / ".git").exists() else None

    def submodules(self) -> list[str]:
        return list(_submodules(self._names("ls-files", "-z", "--stage")))

    def tracked(self) -> list[str]:
        return self._names("ls-files", "-z")

    def untracked(self) -> list[str]:
        return self._names("ls-files", "-z", "--others", "--exclude-standard")

    def ignored(self, old_root: Path | None) -> list[str]:
        """Ignored files and directories, and whatever a submodule does not track.

        A pull request can edit .gitignore, so a file that the revision in `old_root` ignores counts too.
        """
        names = self._names("ls-files", "-z", "--others", "--exclude-standard", "--ignored", "--directory")
        if old_root and (untracked := self.untracked()):
            check = f"--work-tree={old_root}", "check-ignore", "--no-index", "--stdin", "-z"
            names += self._names(*check, stdin="\0".join(untracked), accepted_status=1)
        for name in self.submodules():
            if submodule := self._submodule(name):
                names += (f"{name}/{inner}" for inner in (*submodule.ignored(None), *submodule.untracked()))
        return names

    def changed_since(self, commit: str) -> list[str]:
        """Files of the work tree that may differ from the commit."""
        return self._names("diff-index", "--name-only", "--ignore-submodules", "-z", commit)


def _submodules(entries: list[str]) -> dict[str, str]:
    """The commit of each submodule among the entries that `ls-tree` or `ls-files --stage` prints."""
    matches = (re.fullmatch(rf"(?s){_SUBMODULE_MODE} (?:commit )?(\w+)(?: \d)?\t(.+)", entry) for entry in entries)
    return {match[2]: match[1] for match in matches if match}


def filtered_files(export: Path) -> list[str]:
    """The files of an export that are still ciphertext or an LFS pointer, since no filter is run."""
    found = []
    for directory, _, names in os.walk(export):
        for path in (Path(directory, name) for name in names):
            if not path.is_symlink():
                with open(path, "rb") as file:
                    if file.read(32).startswith(_FILTERED_BLOBS):
                        found.append(str(path.relative_to(export)))
    return found
