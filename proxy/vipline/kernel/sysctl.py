"""Kernel settings of the calling thread's network namespace."""

import contextlib
import logging
import os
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


def is_sysctl_writable(name: str) -> bool:
    """Opening the file changes nothing, and meets every check that a write would."""
    try:
        os.close(os.open(_path(name), os.O_WRONLY))
    except OSError:
        return False
    return True


def set_sysctl(name: str, value: int, *, is_final: bool = False) -> bool:
    """Write the sysctl if it differs. A refusal is a warning: a sidecar's /proc/sys is often read-only.

    With `is_final`, `restore_sysctls` will leave it as it is now.
    """
    before = read_sysctl(name)
    if before == value:
        return True
    try:
        _path(name).write_text(str(value))
    except OSError as error:
        log.warning("cannot set %s=%d (%s): set it from outside if you need it", name, value, error.strerror)
        return False
    if is_final:
        vars(_changed).pop(name, None)
    else:
        vars(_changed).setdefault(name, before)
    log.info("set %s=%d", name, value)
    return True


def restore_sysctls() -> None:
    """Restore the sysctls that the calling thread has changed."""
    while vars(_changed):
        name, before = vars(_changed).popitem()
        with contextlib.suppress(OSError):
            _path(name).write_text(str(before))
