"""Kernel settings of the calling thread's network namespace."""

import logging
from pathlib import Path

log = logging.getLogger(__name__)


def _path(name: str) -> Path:
    return Path("/proc/sys", name.replace(".", "/"))


def read_sysctl(name: str) -> int | None:
    try:
        return int(_path(name).read_text())
    except OSError:
        return None


def set_sysctl(name: str, value: int) -> bool:
    """Write it if it differs. A refusal is a warning: a sidecar's /proc/sys is often read-only."""
    if read_sysctl(name) == value:
        return True
    try:
        _path(name).write_text(str(value))
    except OSError as error:
        log.warning("cannot set %s=%d (%s): set it from outside if you need it", name, value, error.strerror)
        return False
    log.info("set %s=%d", name, value)
    return True
