"""Earlier releases, installed from this repository's history."""

import fcntl
import subprocess
import sys

from support.commands import CHECKOUT

COMMITS = {"0.1.0": "756bc56", "0.2.0": "9f35ec0", "0.3.0": "58183b9"}


def install(version="0.1.0"):
    """Returns the command of a release or a commit. Call it outside the lab, since the first call downloads."""
    commit = COMMITS.get(version, version)
    directory = CHECKOUT / ".cache" / f"release-{commit}"
    python = directory / "bin/python"
    directory.parent.mkdir(exist_ok=True)
    if not (directory / "installed").exists():
        with open(f"{directory}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (directory / "installed").exists():
                _install(commit, directory, python)
    return [str(python), "-m", "vipline"]


def _install(commit, directory, python):
    subprocess.run([sys.executable, "-m", "venv", "--clear", "--without-pip", directory], check=True)
    git = "git", "-c", "safe.directory=*", "-C", CHECKOUT
    subprocess.run([*git, "archive", "--prefix=vipline/", f"--output={directory}/source.tar", commit], check=True)
    (directory / "lock").write_bytes(subprocess.check_output([*git, "show", f"{commit}:requirements.lock"]))
    pip = sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-deps"
    subprocess.run([*pip, "--requirement", directory / "lock"], check=True)
    subprocess.run([*pip, directory / "source.tar"], check=True)
    (directory / "installed").touch()


if __name__ == "__main__":
    for release in COMMITS:
        install(release)
