"""One proxy for each network namespace, whether one has its rules in, and where it can be asked.

Each is a name in the abstract socket namespace. That belongs to the network namespace, so it spans containers,
needs no writable folder, and is released however the process ends. A name counts only if its holder is trusted.
Where somebody else has taken one, the proxy uses a random name below it.
"""

import asyncio
import contextlib
import errno
import logging
import os
import socket
from typing import NamedTuple, Self

from vipline.errors import Unavailable
from vipline.kernel import netns
from vipline.kernel.unix_sockets import Holder, trusted_holders

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5


class Name(NamedTuple):
    text: bytes
    kind: socket.SocketKind

    def holders(self, namespace: str) -> list[Holder]:
        with netns.inside(namespace):
            return trusted_holders(self.text, self.kind)


# The first release knows the first two, by these very names and without checking who holds them.
RUNNING = Name(b"\0vipline/running", socket.SOCK_DGRAM)
READY = Name(b"\0vipline/ready", socket.SOCK_DGRAM)
CONTROL = Name(b"\0vipline/control", socket.SOCK_STREAM)
FLOWS = Name(b"\0vipline/flows", socket.SOCK_STREAM)


class HeldName:
    """The lock is held until it is closed. In an `async with`, it also takes the usual name as soon as that is free."""

    def __init__(self, name: Name, namespace: str) -> None:
        self._name = name
        self._namespace = namespace
        self._sockets: list[socket.socket] = []
        self._has_usual_name = self._bind(name.text)
        while not self._sockets:
            self._bind(name.text + b"/" + os.urandom(8).hex().encode())
        self.socket = self._sockets[0]

    def _bind(self, text: bytes) -> bool:
        with netns.inside(self._namespace):
            holder = socket.socket(socket.AF_UNIX, self._name.kind)
        try:
            holder.bind(text)
        except OSError as error:
            holder.close()
            if error.errno == errno.EADDRINUSE:
                return False
            raise
        self._sockets.append(holder)
        return True

    async def _take_usual_name(self) -> None:
        """The first release sees us by that name alone."""
        if not self._has_usual_name:
            log.warning("a process without privilege holds the socket @%s: going on", self._name.text[1:].decode())
        while not self._has_usual_name:
            await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(OSError):
                self._has_usual_name = self._bind(self._name.text)

    def close(self) -> None:
        while self._sockets:
            self._sockets.pop().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        self._taking = asyncio.create_task(self._take_usual_name())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._taking.cancel()
        self.close()


def lock(namespace: str) -> HeldName:
    """It looks again after binding, since two that start at once can get different names."""
    if not is_running(namespace):
        held = HeldName(RUNNING, namespace)
        if {other.inode for other in RUNNING.holders(namespace)} <= {os.fstat(held.socket.fileno()).st_ino}:
            return held
        held.close()
    raise Unavailable("another vipline is running in this network namespace: stop it first")


def is_running(namespace: str) -> bool:
    return bool(RUNNING.holders(namespace))


def announce_ready(namespace: str) -> HeldName:
    return HeldName(READY, namespace)


def is_ready(namespace: str) -> bool:
    return bool(READY.holders(namespace))
