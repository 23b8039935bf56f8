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
    """The root directory of the package and all that it depends on. Call it outside the lab, since it may download."""
    root = CHECKOUT / ".cache" / f"{package}-{suite}"
    root.parent.mkdir(exist_ok=True)
    with open(f"{root}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not root.exists():
            with tempfile.TemporaryDirectory(dir=root.parent) as scratch:
                _download(suite, package, Path(scratch)).rename(root)
    return root


def upstream_source(suite, package, directory):
    """Unpack a source package in `directory`, without Debian's patches, and return its root."""
    _apt(suite, directory, "deb-src", "source", "--download-only", package)
    (archive,) = directory.glob("*.orig.tar.*")
    subprocess.run(["tar", "-xf", archive, "--one-top-level=source", "--strip-components=1"], cwd=directory, check=True)
    return directory / "source"


def _download(suite, package, directory):
    _apt(suite, directory, "deb", "install", "--download-only", "--no-install-recommends", package)
    for archive in directory.glob("var/cache/apt/archives/*.deb"):
        subprocess.run(["dpkg-deb", "--extract", archive, directory / "root"], check=True)
    return directory / "root"


def _apt(suite, directory, kind, *command):
    """Run apt-get with a state of its own in `directory`, as if nothing were installed."""
    for name in "etc/apt/preferences.d", "var/lib/apt/lists/partial", "var/cache/apt/archives/partial":
        (directory / name).mkdir(parents=True)
    (directory / "sources.list").write_text(f"{kind} [signed-by={_KEYRING}] {_mirror()} {suite} main\n")
    (directory / "status").touch()
    options = {
        "Dir::State": directory / "var/lib/apt",
        "Dir::State::status": directory / "status",
        "Dir::Cache": directory / "var/cache/apt",
        "Dir::Etc::SourceList": directory / "sources.list",
        "Dir::Etc::SourceParts": directory / "etc/apt/preferences.d",
        "Acquire::Languages": "none",
        "Acquire::Check-Valid-Until": "false",
        "APT::Sandbox::User": "root",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in options.items())]
    for words in ["update"], command:
        subprocess.run([*apt, *words], cwd=directory, check=True, stdout=subprocess.DEVNULL)


def command(root, program):
    """The words that run a program of that root with its own loader and libraries."""
    directories = [str(path) for pattern in ("lib/*-linux-gnu", "usr/lib/*-linux-gnu") for path in root.glob(pattern)]
    loader = next(
        path for directory in directories for path in sorted(Path(directory).glob("ld-*.so*")) if not path.is_symlink()
    )
    return [str(loader), "--library-path", os.pathsep.join(directories), str(root / program)]
