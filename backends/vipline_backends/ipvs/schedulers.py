"""Which of the kernel's schedulers serves a pool, and with which flags and weights."""

from collections.abc import Collection, Iterable

from vipline.model import Endpoint, Forward, Scheduler
from vipline_backends.ipvs.servers import (
    IP_VS_SVC_F_PERSISTENT,
    IP_VS_SVC_F_SCHED_SH_FALLBACK,
    IP_VS_SVC_F_SCHED_SH_PORT,
    OURS,
    ServerOptions,
)
from vipline_backends.kit.slots import slots_for_each

# The kernel has no scheduler that picks at random.
BY_ANNOTATION = {
    Scheduler.ROUND_ROBIN: "wrr",
    Scheduler.SOURCE_HASH: "mh",
    Scheduler.FLOW_HASH: "mh",
    Scheduler.LEAST_CONNECTIONS: "wlc",
}
_FOLLOW_WEIGHTS = "wrr", "wlc", "mh", "sed", "nq", "twos"
# These replace a default scheduler that would not follow a pool's weights. sh has only 256 buckets to share out.
_WITH_WEIGHTS = {"lc": "wlc", "sh": "mh"}
# Flags that the kernel keeps and never reads. One marks a server that has the default in place of a missing scheduler,
# so that a read-only command can plan as the running proxy did.
_FALLBACK_FLAGS = {"wrr": 1 << 28, "mh": 1 << 29, "wlc": 1 << 30}


def server_options(pool: Forward | None, default: str, missing: Collection[str]) -> ServerOptions:
    """`missing` are the schedulers that this kernel lacks. The default serves in their place."""
    name, hashes_port = default, default == "mh"  # kube-proxy, too, puts the source port into that hash.
    if pool and pool.scheduler:
        name = BY_ANNOTATION[pool.scheduler]
        hashes_port = pool.scheduler is Scheduler.FLOW_HASH
        if name == "wrr" and not pool.weights and default == "rr":
            name = default  # rr keeps its position when the pool changes, whereas wrr starts again.
    elif pool and pool.weights and default not in _FOLLOW_WEIGHTS:
        name = _WITH_WEIGHTS.get(default, "wrr")
    flags = OURS
    seconds = pool.affinity.seconds if pool and pool.affinity else 0
    if name in missing:
        name, flags = default, flags | _FALLBACK_FLAGS[name]
    if name in ("sh", "mh"):
        # Without the fallback, a client that hashes to a server of weight 0 is turned away.
        flags |= IP_VS_SVC_F_SCHED_SH_FALLBACK | (IP_VS_SVC_F_SCHED_SH_PORT if hashes_port else 0)
    return ServerOptions(name, flags | (IP_VS_SVC_F_PERSISTENT if seconds else 0), seconds)


def recorded_missing_schedulers(actual: Iterable[ServerOptions]) -> set[str]:
    """The schedulers that the writer of these servers found missing."""
    flags = {options.flags for options in actual}
    return {name for name, flag in _FALLBACK_FLAGS.items() if any(bits & flag for bits in flags)}


def real_server_weights(pool: Forward, options: ServerOptions) -> dict[Endpoint, int]:
    # Scale the weights down: wrr serves the heaviest servers first, so a long cycle would starve the others.
    weights = slots_for_each(pool.weights) if pool.weights and options.scheduler == "wrr" else pool.weights
    serving = dict(zip(pool.endpoints, weights, strict=True)) if weights else dict.fromkeys(pool.endpoints, 1)
    return serving | dict.fromkeys(pool.drained, 0) if pool.drained else serving
