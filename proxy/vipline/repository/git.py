"""The files of an earlier commit."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from vipline.errors import SourceError

PREFIX = "git:"
_SECONDS = 300
_SUBMODULE_MODE = "160000"


class Export(NamedTuple):
    checkout: Path
    copy: Path
    # The commit, if it is not the revision that was asked for but where HEAD branched off it.
    fork_point: str | None


def _git(folder: Path, *arguments: str, **variables: str) -> str:
    try:
        done = subprocess.run(
            ["git", "-C", folder, *arguments],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
            check=False,
        )
    except FileNotFoundError:
        raise SourceError(f"--from {PREFIX} needs git, which is not installed") from None
    except subprocess.TimeoutExpired:
        raise SourceError(f"git did not finish in {_SECONDS} s") from None
    if done.returncode:
        raise SourceError(f"{folder}: git: {os.fsdecode(done.stderr).strip()}")
    return os.fsdecode(done.stdout).removesuffix("\n")


def export(revision: str, folder: Path, scratch: Path) -> Export:
    """Copy out all of the repository that `folder` is in, since a kustomization may refer to any part of it.

    What `revision` has gained since HEAD branched off would look deleted, so the copy is of their merge base.
    """
    checkout = Path(os.path.realpath(_git(folder, "rev-parse", "--show-toplevel")))
    (copy := scratch / "files").mkdir()
    if revision == "HEAD" and not _git(checkout, "rev-list", "--all", "--max-count=1"):
        return Export(checkout, copy, None)  # A hook is checking the first commit.
    try:
        commit = _git(checkout, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    except SourceError:
        raise SourceError(f"git has no commit {revision!r}: fetch it, as `fetch-depth: 0` does in CI") from None
    try:
        base = _git(checkout, "merge-base", commit, "HEAD")
    except SourceError:  # A shallow clone has none.
        base = commit
    # Not `git archive`, which leaves out what .gitattributes tells it to.
    private = {"GIT_INDEX_FILE": str(scratch / "index"), "GIT_LFS_SKIP_SMUDGE": "1"}
    whole = "-c", "core.sparseCheckout=false", "-c", "core.splitIndex=false"
    _git(checkout, *whole, "read-tree", base, **private)
    _git(checkout, *whole, "checkout-index", "--all", f"--prefix={copy}/", **private)
    return Export(checkout, copy, None if base == commit else base[:12])


def unversioned(checkout: Path, folder: Path) -> frozenset[str]:
    """What is ignored or a submodule, as paths from `folder`."""
    ignored = _git(checkout, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    staged = _git(checkout, "ls-files", "-z", "--stage").split("\0")
    submodules = [it.partition("\t")[2] for it in staged if it.startswith(_SUBMODULE_MODE)]
    return frozenset(os.path.relpath(checkout / it, folder) for it in (*ignored.split("\0"), *submodules) if it)
