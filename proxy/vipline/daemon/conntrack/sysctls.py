"""The kernel's connection tracking settings."""

import logging
import math
import os
import stat

from vipline.config.settings import Settings
from vipline.kernel.conntrack.table import load_conntrack
from vipline.kernel.sysctl import read_sysctl, set_sysctl

log = logging.getLogger(__name__)

_PREFIX = "net.netfilter.nf_conntrack_"
_ENTRIES_PER_BUCKET = 4
# Without this cap, the table of a machine with hundreds of cores could take gigabytes.
_MAX_ENTRIES_FOR_CORES = 1_048_576


def tune_conntrack(settings: Settings) -> None:
    """Apply the settings in the calling thread's network namespace. What the kernel refuses is a warning."""
    if read_sysctl(_PREFIX + "count") is None:
        try:
            load_conntrack()
        except OSError as error:
            log.warning("conntrack is left untuned (%s): load nf_conntrack_netlink", error.strerror)
            return
    values = namespace_values(settings)
    if in_initial_namespace():
        values |= machine_values(settings, os.cpu_count() or 1, read_sysctl(_PREFIX + "buckets") or 0)
    elif settings.conntrack_max_per_core:
        log.info("leaving the conntrack table's size alone: this is not the host's network namespace")
    for name, value in values.items():
        set_sysctl(_PREFIX + name, value)


def in_initial_namespace() -> bool:
    """Whether the calling thread is in the network namespace that the machine booted with.

    Since Linux 4.8 this file has a write bit there and nowhere else. That holds whatever the PID and user
    namespaces are, and on a read-only mount. The mode of nf_conntrack_max would not do: before 5.13, any
    namespace could write it.
    """
    try:
        return bool(os.stat("/proc/sys/net/netfilter/nf_conntrack_buckets").st_mode & stat.S_IWUSR)
    except OSError:
        return False


def namespace_values(settings: Settings) -> dict[str, int]:
    """Zero leaves a setting alone. Timeouts round up, since one of 0 s would end every flow at once."""
    values = {
        "tcp_timeout_established": settings.conntrack_tcp_timeout_established,
        "tcp_timeout_close_wait": settings.conntrack_tcp_timeout_close_wait,
        "udp_timeout": settings.conntrack_udp_timeout,
        "udp_timeout_stream": settings.conntrack_udp_timeout_stream,
        "tcp_be_liberal": settings.conntrack_tcp_be_liberal,
    }
    return {name: math.ceil(value) for name, value in values.items() if value}


def machine_values(settings: Settings, cores: int, buckets: int) -> dict[str, int]:
    """The table's maximum, and its hash size if that has to grow from `buckets`.

    The `buckets` sysctl is the module's `hashsize` parameter, without the need for a writable /sys.
    """
    if not settings.conntrack_max_per_core:
        return {}
    maximum = max(min(settings.conntrack_max_per_core * cores, _MAX_ENTRIES_FOR_CORES), settings.conntrack_min)
    needed = maximum // _ENTRIES_PER_BUCKET
    return {"max": maximum, "buckets": needed} if needed > buckets else {"max": maximum}
