"""Programs of other Debian releases. They are unpacked under .cache with their libraries, and never installed."""

import fcntl
import os
import re
import subprocess
import tempfile
from pathlib import Path

from support.commands import CHECKOUT
from support.waiting import require

_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


def _mirror():
    listed = subprocess.check_output(["apt-get", "indextargets", "--format", "$(REPO_URI)"], text=True)
    mirrors = re.findall(r"^\S+/debian/$", listed, re.MULTILINE)
    require(mirrors, "other Debian releases are fetched from the Debian mirror that apt uses, and it has none")
    return mirrors[0]


def unpacked(suite, package):
    """The root folder of the package and all that it depends on. Call it outside the lab, since it may download."""
    root = CHECKOUT / ".cache" / f"{package}-{suite}"
    root.parent.mkdir(exist_ok=True)
    with open(f"{root}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
                _download(suite, package, Path(scratch)).rename(root)
    return root


def upstream_source(suite, package, folder):
    """Unpack a source package in `folder`, without Debian's patches, and return its root."""
    _apt(suite, folder, "deb-src", "source", "--download-only", package)
    (archive,) = folder.glob("*.orig.tar.*")
    subprocess.run(["tar", "-xf", archive, "--one-top-level=source", "--strip-components=1"], cwd=folder, check=True)
    return folder / "source"


def _download(suite, package, folder):
    _apt(suite, folder, "deb", "install", "--download-only", "--no-install-recommends", package)
    for archive in folder.glob("var/cache/apt/archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, folder / "root"], check=True)
    return folder / "root"


def _apt(suite, folder, kind, *command):
    """Run apt-get with a state of its own in `folder`, as if nothing were installed."""
    for name in "etc/apt/preferences.d", "var/lib/apt/lists/partial", "var/cache/apt/archives/partial":
        (folder / name).mkdir(parents=True)
    (folder / "sources.list").write_text(f"{kind} [signed-by={_KEYRING}] {_mirror()} {suite} main\n")
    (folder / "status").touch()
    options = {
        "Dir::State": folder / "var/lib/apt",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder / "var/cache/apt",
        "Dir::Etc::SourceList": folder / "sources.list",
        "Dir::Etc::SourceParts": folder / "etc/apt/preferences.d",
        "Acquire::Languages": "none",
        "Acquire::Check-Valid-Until": "false",
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    for words in ["update"], command:
        subprocess.run([*apt, *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)


def command(root, program):
    """The words that run a program of that root with its own loader and libraries."""
    folders = [str(it) for pattern in ("lib/*-linux-gnu", "usr/lib/*-linux-gnu") for it in root.glob(pattern)]
    loader = next(it for folder in folders for it in sorted(Path(folder).glob("ld-*.so*")) if not it.is_symlink())
    return [str(loader), "--library-path", os.pathsep.join(folders), str(root / program)]
