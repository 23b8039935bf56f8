"""Running the commands that list other programs' rules, with a deadline."""

import os
import shutil
import signal
import subprocess
import sys

from vipline.errors import Unavailable

_SECONDS = 15
TOO_SLOW = f"it took more than {_SECONDS} s"


def run(*command: str, accepts_partial_output: bool = False) -> str:
    """With `accepts_partial_output`, a first whole line is a result even if the program then fails."""
    program = shutil.which(command[0], path=os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin")
    if program is None:
        raise Unavailable(f"{command[0]} is not installed")
    try:
        result = subprocess.run(
            [program, *command[1:]], capture_output=True, errors="surrogateescape", timeout=_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(TOO_SLOW) from None
    if not result.returncode or (accepts_partial_output and "\n" in result.stdout):
        return result.stdout
    if result.returncode < 0:
        raise Unavailable(f"it crashed: {signal.strsignal(-result.returncode)}")
    raise Unavailable(result.stderr.strip().rpartition("\n")[2] or f"it exited with {result.returncode}")


def run_child(library: str, *arguments: str) -> str:
    command = sys.executable, "-P", "-m", "vipline.diagnose.doctor.rules.child", library, *arguments
    return run(*command, accepts_partial_output=library == "nft")
