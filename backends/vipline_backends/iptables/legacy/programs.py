"""Running iptables-legacy-save and iptables-legacy-restore, and holding their lock."""

import contextlib
import fcntl
import os
import re
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence

from vipline.addresses import Family
from vipline.backend import WriteFailed
from vipline.errors import Unavailable
from vipline_backends.iptables.syntax import ChainId, Chains, program_of
from vipline_backends.iptables.tables import RulesRefused

_LOCK_SECONDS = 5.0
# A program is killed after this long, and is given more time for a long input.
TIMEOUT_SECONDS = 30.0
_SECONDS_PER_LINE = 0.001
_SYSTEM_DIRECTORIES = ":/usr/sbin:/sbin"


def find(program: str) -> str | None:
    return shutil.which(program, path=os.environ.get("PATH", os.defpath) + _SYSTEM_DIRECTORIES)


def _run(
    family: Family, verb: str, *arguments: str, lines: Sequence[str] = (), lock: int | None = None
) -> subprocess.CompletedProcess[str]:
    name = f"{program_of(family)}-legacy-{verb}"
    timeout = TIMEOUT_SECONDS + len(lines) * _SECONDS_PER_LINE
    program = find(name)
    if program is None:
        raise Unavailable(f"{name} is missing: install the iptables package")
    # From a file, the program gets all of its input even if we are killed.
    with open(os.memfd_create("rules"), "w+", errors="surrogateescape") as source:
        source.writelines(f"{line}\n" for line in lines)
        source.seek(0)
        try:
            return subprocess.run(
                [program, *arguments],
                stdin=source,
                capture_output=True,
                errors="surrogateescape",
                # The child inherits the real xtables lock from us, so point it at a file that nobody else locks.
                env=None if lock is None else os.environ | {"XTABLES_LOCKFILE": "/proc/self/status"},
                pass_fds=() if lock is None else (lock,),
                timeout=timeout,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise WriteFailed(f"{name} did not finish within {timeout:.0f} s, and was killed") from None


def _error_message(result: subprocess.CompletedProcess[str]) -> str:
    return (
        f"{os.path.basename(result.args[0])}: {' '.join(result.stderr.split())[:300] or f'status {result.returncode}'}"
    )


def version() -> tuple[int, ...]:
    found = re.search(r"v([0-9.]+)", _run(4, "save", "--version").stdout)
    return tuple(map(int, found[1].split("."))) if found else ()


def save(family: Family, table: str) -> Chains:
    """List a table's chains. Call it only for a table that exists, since listing would create one."""
    result = _run(family, "save", "-t", table)
    if result.returncode:
        raise Unavailable(_error_message(result))
    chains: dict[str, list[str]] = {}
    for line in result.stdout.split("\n"):
        if line.startswith("-A "):
            name, _, rule = line[3:].partition(" ")
            chains.setdefault(name, []).append(rule)
        elif line.startswith(":"):
            chains[line[1:].partition(" ")[0]] = []
    return {ChainId(table, name): tuple(rules) for name, rules in chains.items()}


def restore(family: Family, script: Sequence[str], lock: int) -> None:
    result = _run(family, "restore", "--noflush", lines=script, lock=lock)
    if result.returncode:
        numbers = [int(number) for number in re.findall(r"line:? ([0-9]+)", result.stderr)]
        rules = [script[number - 1].split(" ", 2)[-1] for number in numbers[:1] if 0 < number <= len(script)]
        raise RulesRefused(_error_message(result), rules)


@contextlib.contextmanager
def locked() -> Iterator[int]:
    """Hold the xtables lock, since each writer replaces a whole table. Yields the lock's file descriptor."""
    path = os.environ.get("XTABLES_LOCKFILE", "/run/xtables.lock")
    lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while not _try_lock(lock):
            if time.monotonic() > deadline:
                raise WriteFailed(f"another program has held {path} for {_LOCK_SECONDS:g} s")
            time.sleep(0.005)
        yield lock
    finally:
        os.close(lock)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
