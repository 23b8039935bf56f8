"""Running iptables-save and iptables-restore."""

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
from vipline_backends.iptables.syntax import Chains, parse_save

_LOCK_SECONDS = 5.0
_SYSTEM_FOLDERS = ":/usr/sbin:/sbin"


class RestoreFailed(WriteFailed):
    def __init__(self, message: str, line: str) -> None:
        super().__init__(message)
        self.line = line


def find(program: str) -> str | None:
    return shutil.which(program, path=os.environ.get("PATH", os.defpath) + _SYSTEM_FOLDERS)


class Programs:
    def __init__(self, variant: str, family: Family) -> None:
        self.variant, self.family = variant, family
        self._stem = f"{'iptables' if family == 4 else 'ip6tables'}-{variant}"
        self._lock: int | None = None

    def _run(self, suffix: str, *arguments: str, text: str = "") -> subprocess.CompletedProcess[str]:
        program = find(self._stem + suffix)
        if program is None:
            raise Unavailable(f"{self._stem}{suffix} is missing: install the iptables package")
        # While we hold the real lock, the program is given one that nobody else wants.
        environment = None if self._lock is None else os.environ | {"XTABLES_LOCKFILE": "/proc/self/status"}
        # From a file, the program gets all of its input even if we are killed.
        with open(os.memfd_create("rules"), "w+", errors="surrogateescape") as source:
            source.write(text)
            source.seek(0)
            return subprocess.run(
                [program, *arguments],
                stdin=source,
                capture_output=True,
                errors="surrogateescape",
                env=environment,
                pass_fds=() if self._lock is None else (self._lock,),
                check=False,
            )

    def version(self) -> tuple[int, ...]:
        found = re.search(r"v([0-9.]+)", self._run("-save", "--version").stdout)
        return tuple(map(int, found[1].split("."))) if found else ()

    def save(self) -> Chains:
        """Without naming a table, since that would create it."""
        result = self._run("-save")
        if result.returncode or re.search(r"^# Table `(nat|filter)' is incompatible", result.stdout, re.MULTILINE):
            reason = " ".join(result.stderr.split())[:300] or "a table has rules that only nft can read"
            raise Unavailable(f"{self._stem}-save failed: {reason}")
        return parse_save(result.stdout)

    def restore(self, script: Sequence[str]) -> None:
        with self.locked():
            result = self._run("-restore", "--noflush", text="\n".join(script) + "\n")
        if result.returncode:
            numbers = [int(number) for number in re.findall(r"line:? ([0-9]+)", result.stderr)]
            line = script[numbers[0] - 1] if numbers and 0 < numbers[0] <= len(script) else ""
            raise RestoreFailed(f"{self._stem}-restore: {' '.join(result.stderr.split())[:300]}", line)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers of the legacy tables out. The nft variant has no lock."""
        if self.variant != "legacy" or self._lock is not None:
            yield
            return
        path = os.environ.get("XTABLES_LOCKFILE", "/run/xtables.lock")
        self._lock = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
        try:
            deadline = time.monotonic() + _LOCK_SECONDS
            while not _try_lock(self._lock):
                if time.monotonic() > deadline:
                    raise WriteFailed(f"another program has held {path} for {_LOCK_SECONDS:g} s")
                time.sleep(0.005)
            yield
        finally:
            os.close(self._lock)
            self._lock = None


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
