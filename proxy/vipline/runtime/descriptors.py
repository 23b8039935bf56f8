"""How the process's file descriptors are shared out, so that neither Services nor clients can starve a sync."""

import resource

# A quarter of the limit, within these bounds, is reserved for our own work and for the clients of our HTTP servers.
_MIN_RESERVED = 80
_MAX_RESERVED = 512
# Netlink, the API, files and child processes need about this many.
_FOR_OWN_WORK = 48
_MAX_HTTP_CLIENTS = 128
# In userspace mode, health check ports get one in this many of the unreserved descriptors.
_PARTS_BESIDE_RELAY = 8
_MAX_PROBES = 4096


def raise_limit() -> None:
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


def limit() -> int:
    """The limit is read on each call, since `prlimit` can change it."""
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def _reserved() -> int:
    return min(max(limit() // 4, _MIN_RESERVED), _MAX_RESERVED)


def for_http_clients() -> int:
    """For each of the two groups of listeners. A third share covers clients that are about to be closed."""
    return min((_reserved() - _FOR_OWN_WORK) // 3, _MAX_HTTP_CLIENTS)


def for_health_checks(*, beside_relay: bool) -> int:
    return max(limit() - _reserved(), 0) // (_PARTS_BESIDE_RELAY if beside_relay else 1)


def for_probes() -> int:
    """A probe's socket is open for a moment, and a probe without one is made later. So none is reserved."""
    return min(max(limit() // 8, 32), _MAX_PROBES)


def for_relay() -> int:
    return max(limit() - _reserved() - for_health_checks(beside_relay=True), 16)
