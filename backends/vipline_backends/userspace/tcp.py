"""Relaying TCP. Bytes move by splice, and enter the process only when the receiver is slower than the sender."""

import asyncio
import contextlib
import errno
import fcntl
import itertools
import logging
import os
import socket
from collections.abc import Iterator

from vipline.addresses import Family
from vipline.model import Endpoint
from vipline_backends.userspace import sockets
from vipline_backends.userspace.balancer import Balancer

log = logging.getLogger(__name__)

# The most that one direction of one connection holds.
BUFFER_BYTES = 256 << 10
# For each endpoint that is tried. The last one to be tried gets the longest.
_DIAL_SECONDS = (1.0, 2.0, 4.0, 15.0)
_TURNS = 16  # before other sockets get theirs
_SPLICE = os.SPLICE_F_MOVE | os.SPLICE_F_NONBLOCK


class TcpRelay:
    def __init__(self, loop: asyncio.AbstractEventLoop, balancer: Balancer, most_connections: int) -> None:
        self.loop = loop
        self.connections: set[_Connection] = set()
        self._balancer, self._most_connections = balancer, most_connections
        self._listeners: list[socket.socket] = []
        self._is_full = False
        # One pipe serves all connections, since none leaves anything in it.
        self.pipe_out, self.pipe_in = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        with contextlib.suppress(PermissionError):
            fcntl.fcntl(self.pipe_in, fcntl.F_SETPIPE_SZ, 4 * BUFFER_BYTES)

    def serve(self, listener: socket.socket, family: Family, side: str) -> None:
        self._listeners.append(listener)
        self._resume(listener, family, side)

    def _resume(self, listener: socket.socket, family: Family, side: str) -> None:
        if listener in self._listeners:
            self.loop.add_reader(listener.fileno(), self._accept, listener, family, side)

    def stop_listening(self) -> None:
        while self._listeners:
            self.loop.remove_reader(self._listeners[-1].fileno())
            self._listeners.pop().close()

    def close(self) -> None:
        self.stop_listening()
        for connection in list(self.connections):
            connection.close(abort=True)
        os.close(self.pipe_in)
        os.close(self.pipe_out)

    def _accept(self, listener: socket.socket, family: Family, side: str) -> None:
        for _ in range(_TURNS):
            try:
                client, peer = listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("the relay cannot accept connections for now: %s", error.strerror)
                self.loop.remove_reader(listener.fileno())
                self.loop.call_later(0.5, self._resume, listener, family, side)
                return
            was_full, self._is_full = self._is_full, len(self.connections) >= self._most_connections
            if self._is_full and not was_full:
                log.warning("the relay holds its limit of %d connections: refusing new ones", self._most_connections)
            frontend = None
            with contextlib.suppress(OSError):
                frontend = None if self._is_full else self._balancer.find(sockets.asked_by_connection(client, family))
            choices = self._balancer.choices(frontend, side, peer[0]) if frontend else iter(())
            _Connection(self, client, family, choices).dial()


class _Connection:
    def __init__(self, relay: TcpRelay, client: socket.socket, family: Family, choices: Iterator[Endpoint]) -> None:
        self.relay, self._loop = relay, relay.loop
        self._client, self._family, self._choices = client, family, choices
        self._server: socket.socket | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._attempts = 0
        self._directions: list[_Direction] = []
        client.setblocking(False)
        relay.connections.add(self)

    def dial(self) -> None:
        self._hang_up()
        endpoint = next(self._choices, None) if self._attempts < len(_DIAL_SECONDS) else None
        if endpoint is None:
            return self.close(abort=True)
        self._attempts += 1
        try:
            server = self._server = sockets.dialler(self._family, socket.SOCK_STREAM)
        except OSError:
            return self.close(abort=True)
        target = endpoint.address, endpoint.port
        # An endpoint on this host has answered by the time that the first call returns.
        status = server.connect_ex(target) and server.connect_ex(target)
        if status == errno.EALREADY:
            self._loop.add_writer(server.fileno(), self._dialled, server)
            self._timer = self._loop.call_later(_DIAL_SECONDS[self._attempts - 1], self._timed_out)
            return None
        return self.dial() if status else self._join(server)

    def _timed_out(self) -> None:
        following = next(self._choices, None) if self._attempts < len(_DIAL_SECONDS) else None
        if following or self._attempts >= len(_DIAL_SECONDS):
            self._choices = itertools.chain(filter(None, [following]), self._choices)
            return self.dial()
        # There is no other endpoint to try, so this one gets the longest wait.
        self._attempts = len(_DIAL_SECONDS)
        self._timer = self._loop.call_later(_DIAL_SECONDS[-1], self.dial)
        return None

    def _dialled(self, server: socket.socket) -> None:
        if server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
            return self.dial()
        self._stop_dialling()
        return self._join(server)

    def _stop_dialling(self) -> None:
        if self._timer and self._server:
            self._timer.cancel()
            self._loop.remove_writer(self._server.fileno())
        self._timer = None

    def _hang_up(self) -> None:
        self._stop_dialling()
        if self._server:
            self._server.close()
            self._server = None

    def _join(self, server: socket.socket) -> None:
        self._directions = [_Direction(self, self._client, server), _Direction(self, server, self._client)]

    def direction_ended(self) -> None:
        if all(direction.has_ended for direction in self._directions):
            self.close(abort=False)

    def close(self, abort: bool) -> None:
        """An abort passes a reset on, so that neither side takes a broken stream for a whole one."""
        while self._directions:
            self._directions.pop().stop()
        for sock in filter(None, (self._client, self._server)) if abort else ():
            sockets.reset_on_close(sock)
        self._hang_up()
        self._client.close()
        self.relay.connections.discard(self)


class _Direction:
    """It either waits to read, or has bytes left over and waits to write. That is the back-pressure."""

    def __init__(self, connection: _Connection, source: socket.socket, sink: socket.socket) -> None:
        self._connection, self._relay, self._sink = connection, connection.relay, sink
        self._from, self._to = source.fileno(), sink.fileno()
        self._left_over = memoryview(b"")
        self.has_ended = False
        self._relay.loop.add_reader(self._from, self._pump)

    def stop(self) -> None:
        if self._left_over:
            self._relay.loop.remove_writer(self._to)
        elif not self.has_ended:
            self._relay.loop.remove_reader(self._from)
        self.has_ended = True

    def _pump(self) -> None:
        try:
            for _ in range(_TURNS):
                count = os.splice(self._from, self._relay.pipe_in, BUFFER_BYTES, flags=_SPLICE)
                if not count:
                    self.stop()
                    self._sink.shutdown(socket.SHUT_WR)
                    return self._connection.direction_ended()
                if not self._pass_on(count) or count < BUFFER_BYTES // 16:
                    break
        except BlockingIOError:
            pass
        except OSError:
            self._connection.close(abort=True)
        return None

    def _pass_on(self, count: int) -> bool:
        """Empties the pipe whatever happens. Returns whether the receiver took it all."""
        try:
            with contextlib.suppress(BlockingIOError):
                count -= os.splice(self._relay.pipe_out, self._to, count, flags=_SPLICE)
        finally:
            rest = os.read(self._relay.pipe_out, count) if count else b""
        if rest:
            self._left_over = memoryview(rest)
            self._relay.loop.remove_reader(self._from)
            self._relay.loop.add_writer(self._to, self._flush)
        return not rest

    def _flush(self) -> None:
        try:
            self._left_over = self._left_over[self._sink.send(self._left_over) :] or memoryview(b"")
        except BlockingIOError:
            return
        except OSError:
            self._connection.close(abort=True)
            return
        if not self._left_over:
            self._relay.loop.remove_writer(self._to)
            self._relay.loop.add_reader(self._from, self._pump)
