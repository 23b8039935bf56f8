"""Kernel settings of the calling thread's network namespace."""

import contextlib
import logging
import threading
from pathlib import Path

log = logging.getLogger(__name__)

# What this thread has overwritten. A thread works in one network namespace.
_changed = threading.local()


def _path(name: str) -> Path:
    return Path("/proc/sys", name.replace(".", "/"))


def read_sysctl(name: str) -> int | None:
    try:
        return int(_path(name).read_text())
    except OSError:
        return None


def set_sysctl(name: str, value: int) -> bool:
    """Write it if it differs. A refusal is a warning: a sidecar's /proc/sys is often read-only."""
    before = read_sysctl(name)
    if before == value:
        return True
    try:
        _path(name).write_text(str(value))
    except OSError as error:
        log.warning("cannot set %s=%d (%s): set it from outside if you need it", name, value, error.strerror)
        return False
    vars(_changed).setdefault(name, before)
    log.info("set %s=%d", name, value)
    return True


def restore_sysctls() -> None:
    """Put back what the calling thread has set."""
    while vars(_changed):
        name, before = vars(_changed).popitem()
        with contextlib.suppress(OSError):
            _path(name).write_text(str(before))
