"""Programs from conda-forge, installed once."""

import fcntl
import shutil
import subprocess

from support.waiting import require


def install(prefix, program, *packages):
    """Returns the directory of the programs. `program` is one of them."""
    prefix.parent.mkdir(exist_ok=True)
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "bin" / program).exists():
            require(shutil.which("micromamba"), f"micromamba is needed to install {program}")
            command = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "--channel", "conda-forge"]
            subprocess.run([*command, *packages], check=True, stdout=subprocess.DEVNULL)
    return prefix / "bin"
