"""The abstract sockets of a running proxy: its lock on the network namespace, its readiness and its control socket.

Each is a name in the abstract socket namespace. That belongs to the network namespace, so it spans containers,
needs no writable directory, and is released however the process ends. A name counts only if its holder is trusted.
Where somebody else has taken one, the proxy uses a random name below it.
"""

import errno
import logging
import os
import socket
from typing import NamedTuple

from vipline.errors import Unavailable
from vipline.kernel import netns
from vipline.kernel.unix_sockets import Holder, trusted_holders

log = logging.getLogger(__name__)


class Name(NamedTuple):
    text: bytes
    kind: socket.SocketKind

    def holders(self, namespace: str) -> list[Holder]:
        with netns.inside(namespace):
            return trusted_holders(self.text, self.kind)


# Every release takes the same lock, so that no two of them run side by side.
RUNNING = Name(b"\0vipline/running", socket.SOCK_DGRAM)
READY = Name(b"\0vipline/ready", socket.SOCK_DGRAM)
CONTROL = Name(b"\0vipline/control", socket.SOCK_STREAM)
FLOWS = Name(b"\0vipline/flows", socket.SOCK_STREAM)


def bind(name: Name, namespace: str) -> socket.socket:
    """The name is held until the socket is closed."""
    with netns.inside(namespace):
        holder = socket.socket(socket.AF_UNIX, name.kind)
    try:
        holder.bind(name.text)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            holder.close()
            raise
        log.warning("another process holds the socket @%s: using a name below it", name.text[1:].decode())
        holder.bind(name.text + b"/" + os.urandom(8).hex().encode())
    return holder


def lock(namespace: str) -> socket.socket:
    """Take the namespace's lock. Check again after binding: two proxies that start at once can get different names."""
    if not is_running(namespace):
        holder = bind(RUNNING, namespace)
        if {found.inode for found in RUNNING.holders(namespace)} <= {os.fstat(holder.fileno()).st_ino}:
            return holder
        holder.close()
    raise Unavailable("another vipline is running in this network namespace: stop it first")


def is_running(namespace: str) -> bool:
    return bool(RUNNING.holders(namespace))


def announce_ready(namespace: str) -> socket.socket:
    return bind(READY, namespace)


def is_ready(namespace: str) -> bool:
    return bool(READY.holders(namespace))
