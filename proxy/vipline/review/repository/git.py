"""Running git on a checkout whose files a stranger may have written."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from vipline.errors import SourceError
from vipline.review.repository.programs import find_program, search_path

PREFIX = "git:"
_TIMEOUT_SECONDS = 300
_SUBMODULE_MODE = "160000"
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


class Export(NamedTuple):
    copy: Path
    # The commit, if it is not the revision that was asked for but where HEAD branched off it.
    fork_point: str | None


class Checkout:
    """`root` holds `.git`, which no commit can contain. git runs only there: a directory further in could hold
    `HEAD`, `objects/`, `refs/` and `config`, and git would take it for a repository and obey that configuration.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._overrides = list(_OVERRIDES)
        self._variables = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k in _KEPT_VARIABLES}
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
                self._overrides += (f"{driver}.{it}" for it in ("clean=", "smudge=", "process=", "required=false"))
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

    def export(self, revision: str, scratch: Path) -> Export:
        """Copy out the whole repository, since a kustomization may refer to any part of it.

        What `revision` has gained since HEAD branched off would look deleted, so the copy is of their merge base.
        """
        (copy := scratch / "files").mkdir()
        if revision == "HEAD" and not self._git("rev-list", "--all", "--max-count=1"):
            return Export(copy, None)  # A hook is checking the first commit.
        try:
            commit = self._git("rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except SourceError:
            raise SourceError(f"git has no commit {revision!r}: fetch it, as `fetch-depth: 0` does in CI") from None
        try:
            base = self._git("merge-base", commit, "HEAD")
        except SourceError:  # A shallow clone has none.
            base = commit
        # Not `git archive`, which leaves out what .gitattributes tells it to.
        index = str(scratch / "index")
        self._git("read-tree", base, GIT_INDEX_FILE=index)
        self._git("checkout-index", "--all", f"--prefix={copy}/", GIT_INDEX_FILE=index)
        return Export(copy, None if base == commit else base[:12])

    def ignored(self, earlier_root: Path | None) -> frozenset[Path]:
        """Ignored files and directories.

        A pull request can edit .gitignore, so a file that the revision in `earlier_root` ignores counts too.
        """
        untracked = "ls-files", "-z", "--others", "--exclude-standard"
        names = self._git(*untracked, "--ignored", "--directory").split("\0")
        if earlier_root and (others := self._git(*untracked)):
            check = f"--work-tree={earlier_root}", "check-ignore", "--no-index", "--stdin", "-z"
            names += self._git(*check, stdin=others, accepted_status=1).split("\0")
        return frozenset(self.root / name for name in names if name)

    def submodules(self) -> frozenset[Path]:
        staged = self._git("ls-files", "-z", "--stage").split("\0")
        return frozenset(self.root / line.partition("\t")[2] for line in staged if line.startswith(_SUBMODULE_MODE))
