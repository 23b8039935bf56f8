"""The relay's UDP sockets towards endpoints.

A reply is told apart by the socket that it reaches and the endpoint that it comes from. So one socket can serve one
session for each endpoint, and a burst of DNS queries takes far fewer file descriptors than it has flows.
"""

import contextlib
import errno
import socket
import struct
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from select import EPOLLERR, EPOLLIN
from typing import NamedTuple, Protocol

from vipline.model import Endpoint
from vipline_backends.userspace import sockets
from vipline_backends.userspace.icmp import IcmpError
from vipline_backends.userspace.poller import Poller
from vipline_backends.userspace.sockets import Socket

MAX_DATAGRAM = 65535
# One socket gets this many reads before the others have their turn.
MAX_READS = 32
SO_EE_ORIGIN_ICMP, SO_EE_ORIGIN_ICMP6 = 2, 3
# The origin, type and code in a `struct sock_extended_err`.
_EXTENDED_ERROR = struct.Struct("=4xBBB")
_QUOTED_BYTES, _CONTROL_BYTES = 512, 256
_Address = tuple[str, int]


class Receiver(Protocol):
    def on_reply(self, data: bytes) -> None: ...

    def on_error(self, error: IcmpError) -> None: ...


class Lease(NamedTuple):
    """One session's use of a shared socket."""

    number: int
    socket: Socket
    endpoint: _Address

    def send(self, data: bytes) -> None:
        """A datagram that cannot be queued is lost, as it would be in any full queue. Other errors are raised."""
        try:
            self.socket.sendto(data, self.endpoint)
        except OSError:
            # An ICMP error fails the socket's next call, though it may be about another session.
            try:
                self.socket.sendto(data, self.endpoint)
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ENOBUFS):
                    raise


@dataclass(slots=True)
class _SharedSocket:
    socket: Socket
    receivers: dict[_Address, Receiver] = field(default_factory=dict)


@dataclass(slots=True)
class _SocketNumbers:
    """The sockets that one endpoint has used. A free one is reused as late as can be, so a late reply finds nobody."""

    issued: int = 0
    free: deque[int] = field(default_factory=deque)


class SocketPool:
    def __init__(self, poller: Poller, most_sockets: int) -> None:
        self._poller = poller
        self._most_sockets = most_sockets
        self._is_dual_stack = socket.has_dualstack_ipv6()
        self._sockets: dict[int, _SharedSocket] = {}
        self._numbers: dict[_Address, _SocketNumbers] = {}

    def acquire(self, endpoint: Endpoint, receiver: Receiver) -> Lease | None:
        """None if the endpoint already has a session on every socket that there may be."""
        is_mapped = self._is_dual_stack and ":" not in endpoint.address
        address = "::ffff:" * is_mapped + endpoint.address, endpoint.port
        numbers = self._numbers.get(address) or _SocketNumbers()
        number = numbers.free[0] if numbers.free else numbers.issued
        if number >= self._most_sockets:
            return None
        shared = self._sockets.get(number) or self._open(number)
        if numbers.free:
            numbers.free.popleft()
        else:
            numbers.issued += 1
        self._numbers[address], shared.receivers[address] = numbers, receiver
        return Lease(number, shared.socket, address)

    def _open(self, number: int) -> _SharedSocket:
        shared = _SharedSocket(sockets.outgoing_datagrams(6 if self._is_dual_stack else 4))
        self._poller.watch(shared.socket.fileno(), EPOLLIN, partial(self._on_ready, shared))
        self._sockets[number] = shared
        return shared

    def release(self, lease: Lease) -> None:
        shared = self._sockets[lease.number]
        numbers = self._numbers[lease.endpoint]
        del shared.receivers[lease.endpoint]
        numbers.free.append(lease.number)
        if len(numbers.free) == numbers.issued:
            del self._numbers[lease.endpoint]
        if not shared.receivers:
            self._poller.forget(shared.socket.fileno())
            self._sockets.pop(lease.number).socket.close()

    def _on_ready(self, shared: _SharedSocket, events: int) -> None:
        if events & EPOLLERR:
            with contextlib.suppress(OSError):
                self._read_errors(shared)
        for _ in range(MAX_READS):
            try:
                data, sender = shared.socket.recvfrom(MAX_DATAGRAM)
            except OSError:
                return
            if receiver := shared.receivers.get(sender[:2]):
                receiver.on_reply(data)

    def _read_errors(self, shared: _SharedSocket) -> None:
        for _ in range(MAX_READS):
            quoted, control, _, endpoint = shared.socket.recvmsg(_QUOTED_BYTES, _CONTROL_BYTES, socket.MSG_ERRQUEUE)
            receiver = shared.receivers.get(endpoint[:2]) if endpoint else None
            for _, _, data in control:
                origin, kind, code = _EXTENDED_ERROR.unpack_from(data)
                if receiver and origin in (SO_EE_ORIGIN_ICMP, SO_EE_ORIGIN_ICMP6):
                    receiver.on_error(IcmpError(kind, code, quoted))
