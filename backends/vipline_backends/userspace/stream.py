"""Carrying an established TCP connection, in both directions.

Bytes move by splice, and enter the process only when the receiver is slower than the sender.
"""

import contextlib
import fcntl
import os
import socket
from collections.abc import Callable
from select import EPOLLERR, EPOLLHUP, EPOLLIN, EPOLLOUT

from vipline_backends.userspace.poller import Poller
from vipline_backends.userspace.sockets import Socket

# The most that one direction of one connection holds.
BUFFER_BYTES = 256 << 10
SIOCATMARK = 0x8905
# One connection gets this many reads before the others have their turn.
_MAX_READS = 16
# A read that gives less than this has most likely emptied the socket.
_SHORT_READ_BYTES = BUFFER_BYTES // 16
_SPLICE = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK
_READABLE, _WRITABLE = EPOLLIN | EPOLLERR | EPOLLHUP, EPOLLOUT | EPOLLERR | EPOLLHUP
_NOTHING = memoryview(b"")


class Pipe:
    """One pipe serves all connections, since none leaves anything in it."""

    def __init__(self) -> None:
        self.read_end, self.write_end = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self.write_end, fcntl.F_SETPIPE_SZ, 4 * BUFFER_BYTES)

    def close(self) -> None:
        os.close(self.read_end)
        os.close(self.write_end)


class Stream:
    """Relays between two sockets that it does not own. Calls `on_end(is_broken)` once, when both end or one fails."""

    __slots__ = "_client", "_server"

    def __init__(
        self, poller: Poller, pipe: Pipe, client: Socket, server: Socket, on_end: Callable[[bool], None]
    ) -> None:
        self._client = _End(poller, pipe, client, on_end)
        self._server = _End(poller, pipe, server, on_end)
        self._client.peer = self._server
        self._server.peer = self._client

    def start(self) -> None:
        """Forward the client's bytes first, since most clients have already sent their request."""
        client = self._client
        server = self._server
        if client.on_ready(EPOLLIN):
            server.update_events()
            client.update_events()

    def close(self) -> None:
        """Break the cycle of references, so that no garbage is left for the collector."""
        del self._client.peer, self._server.peer


class _End:
    """One of the two sockets. It is not read while its peer has unsent bytes: that is the back-pressure."""

    __slots__ = "descriptor", "events", "has_ended", "on_end", "peer", "pipe", "poller", "send_flags", "sock", "unsent"
    peer: "_End"

    def __init__(self, poller: Poller, pipe: Pipe, sock: Socket, on_end: Callable[[bool], None]) -> None:
        self.poller = poller
        self.pipe = pipe
        self.on_end = on_end
        self.sock = sock
        self.descriptor = sock.fileno()
        self.events = 0
        # Whether the end of the stream has been read from this socket.
        self.has_ended = False
        self.unsent = _NOTHING
        self.send_flags = 0

    def update_events(self) -> None:
        events = (0 if self.has_ended or self.peer.unsent else EPOLLIN) | (EPOLLOUT if self.unsent else 0)
        if events != self.events:
            self.events = events
            self.poller.watch(self.descriptor, events, self.on_ready)

    def on_ready(self, events: int) -> bool:
        """Returns whether the connection is still open."""
        try:
            if self.unsent and events & _WRITABLE:
                self.send(self.unsent, self.send_flags)
            if events & _READABLE and not (self.has_ended or self.peer.unsent):
                self._read()
        except OSError:
            self.on_end(True)
            return False
        if self.has_ended and self.peer.has_ended:
            self.on_end(False)
            return False
        return True

    def _read(self) -> None:
        pipe = self.pipe
        peer = self.peer
        for _ in range(_MAX_READS):
            try:
                count = os.splice(self.descriptor, pipe.write_end, BUFFER_BYTES, None, None, _SPLICE)
            except BlockingIOError:
                self._pass_urgent_byte()
                return
            if not count:
                if not self._pass_urgent_byte():
                    self._pass_end_of_stream()
                return
            unsent = count
            try:
                unsent -= os.splice(pipe.read_end, peer.descriptor, count, None, None, _SPLICE)
            except BlockingIOError:
                pass
            finally:
                # The pipe is emptied even after an error, or the next connection would get these bytes.
                rest = os.read(pipe.read_end, unsent) if unsent else b""
            if rest:
                peer.send(memoryview(rest), 0)
            if rest or count < _SHORT_READ_BYTES:
                return

    def _pass_urgent_byte(self) -> bool:
        """splice stops at an urgent byte, as if the socket were empty or had ended. Returns whether there was one."""
        if not any(fcntl.ioctl(self.descriptor, SIOCATMARK, bytes(4))):
            return False
        try:
            byte = self.sock.recv(1)
        except BlockingIOError:  # The urgent byte has been announced, but has not arrived.
            return True
        if byte:
            self.peer.send(memoryview(byte), socket.MSG_OOB)
        return bool(byte)

    def _pass_end_of_stream(self) -> None:
        self.has_ended = True
        if not self.peer.has_ended:  # Otherwise both sockets are about to be closed.
            self.update_events()
            self.peer.sock.shutdown(socket.SHUT_WR)

    def send(self, data: memoryview, flags: int) -> None:
        """What the socket does not take now is sent when it has room."""
        with contextlib.suppress(BlockingIOError):
            data = data[self.sock.send(data, flags) :]
        self.unsent = data or _NOTHING
        self.send_flags = flags
        self.update_events()
        self.peer.update_events()
