"""One proxy for each network namespace, and whether one has its rules in.

Both are names in the abstract socket namespace. That belongs to the network namespace, so it spans containers,
needs no writable folder, and is released however the process ends.
"""

import errno
import socket

from vipline.errors import Unavailable
from vipline.kernel import netns

_RUNNING, _READY = "\0vipline/running", "\0vipline/ready"


def _hold(name: str, namespace: str) -> socket.socket:
    with netns.inside(namespace):
        holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        holder.bind(name)
    except OSError as error:
        holder.close()
        if error.errno == errno.EADDRINUSE:
            raise Unavailable("another vipline is running in this network namespace: stop it first") from None
        raise
    return holder


def lock(namespace: str) -> socket.socket:
    """Held until it is closed."""
    return _hold(_RUNNING, namespace)


def announce_ready(namespace: str) -> socket.socket:
    return _hold(_READY, namespace)


def is_ready(namespace: str) -> bool:
    with netns.inside(namespace), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(_READY) == 0
