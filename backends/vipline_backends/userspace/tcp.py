"""Accepting TCP connections, and connecting each to an endpoint."""

import contextlib
import errno
import logging
import random
import socket
import struct
import time
from collections.abc import Collection, Iterator
from functools import partial
from select import EPOLLIN, EPOLLOUT

from vipline.addresses import Family
from vipline.backend import FlowGroup
from vipline.model import Endpoint, FrontendKey
from vipline_backends.userspace import sockets
from vipline_backends.userspace.balancer import Balancer, ClientFlow
from vipline_backends.userspace.destinations import Destinations
from vipline_backends.userspace.evidence import Outcome
from vipline_backends.userspace.poller import Poller
from vipline_backends.userspace.sockets import Socket
from vipline_backends.userspace.source_ports import EndpointDialer
from vipline_backends.userspace.stream import Pipe, Stream

log = logging.getLogger(__name__)

# Each silent endpoint gets twice as long as the one before. The client is reset when the whole time is up.
_FIRST_DIAL_SECONDS, _MAX_DIAL_SECONDS = 1.0, 22.0
# A sticky or hashed client leaves its endpoint only when that has answered nobody for this long.
_STICKY_SECONDS = 3.0
_UNANSWERED_SECONDS = 0.3
# A client that its only endpoint has failed waits this long at most for the core's verdict, which may widen the pool.
_VERDICT_SECONDS, _VERDICT_POLL_SECONDS = 2.0, 0.1
_MAX_TRIED_ENDPOINTS = 32
_MAX_SAMPLED_CONNECTIONS = 256
# Of `struct tcp_info`: tcpi_retransmits, and tcpi_last_ack_recv in milliseconds.
_TCP_INFO = struct.Struct("=2xB53xI")
_MAX_ACCEPTS = 16
_ACCEPT_RETRY_SECONDS = 0.5
_IN_PROGRESS = errno.EINPROGRESS, errno.EALREADY


class TcpRelay:
    def __init__(self, poller: Poller, balancer: Balancer, destinations: Destinations, most_connections: int) -> None:
        self.poller = poller
        self.balancer = balancer
        self.dialer = EndpointDialer()
        self.pipe = Pipe()
        self.connections: set[_Connection] = set()
        # The connections that wait for their endpoint to answer.
        self.dialing: set[_Connection] = set()
        self._destinations = destinations
        self._most_connections = most_connections
        self._listeners: dict[socket.socket, tuple[Family, str]] = {}
        self._is_full = False

    def serve(self, listener: socket.socket, family: Family, side: str) -> None:
        self._listeners[listener] = family, side
        self._watch(listener)

    def _watch(self, listener: socket.socket) -> None:
        if listener in self._listeners:
            self.poller.watch(listener.fileno(), EPOLLIN, partial(self._on_clients, listener))

    def stop_listening(self) -> None:
        """Clients that have completed their handshake are served first."""
        for listener in list(self._listeners):
            self._accept(listener, sockets.BACKLOG)
            self.poller.forget(listener.fileno())
            del self._listeners[listener]
            listener.close()

    def close(self) -> None:
        for connection in list(self.connections):
            connection.close(is_broken=True)
        self.pipe.close()

    def flows(self) -> Iterator[FlowGroup]:
        """Called from another thread. Copying a set is atomic in CPython."""
        dialing = self.dialing.copy()
        for connection in self.connections.copy():
            if connection.is_dialed:
                yield FlowGroup(
                    connection.request.destination,
                    connection.tried[-1],
                    "SYN_SENT" if connection in dialing else "ESTABLISHED",
                )

    def sample_connections(self) -> None:
        """Called from another thread. splice hides whether endpoints answer, so read TCP_INFO for a sample."""
        for connections in list(self.dialing.copy()), list(self.connections.copy()):
            for connection in random.sample(connections, min(len(connections), _MAX_SAMPLED_CONNECTIONS)):
                connection.add_evidence()

    def review(self, changed: Collection[FrontendKey]) -> None:
        """Stop waiting for endpoints that no longer serve."""
        for connection in list(self.dialing):
            destination = connection.request.destination
            is_affected = destination in changed or destination.as_node_port() in changed
            if is_affected and not self.balancer.is_serving(connection.request, connection.tried[-1]):
                connection.dial_next()

    def reset_dead(self) -> None:
        for connection in list(self.connections):
            if connection.tried and self.balancer.is_dead(connection.request, connection.tried[-1]):
                connection.close(is_broken=True)

    def _on_clients(self, listener: socket.socket, _events: int) -> None:
        # An accept that finds nobody is costly, so we try for several only when the relay is busy.
        self._accept(listener, min(self.poller.ready_count, _MAX_ACCEPTS))

    def _accept(self, listener: socket.socket, most: int) -> None:
        family, side = self._listeners[listener]
        for _ in range(most):
            try:
                client, peer = sockets.accept(listener, family)
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("the relay cannot accept connections for now: %s", error.strerror)
                self.poller.forget(listener.fileno())
                self.poller.call_later(_ACCEPT_RETRY_SECONDS, partial(self._watch, listener))
                return
            if self._has_room() and (destination := self._destinations.of_connection(client, family, side, peer)):
                _Connection(self, client, family, ClientFlow(destination, side, peer[0], peer[1])).dial_next()
            else:
                sockets.reset_on_close(client)
                client.close()

    def _has_room(self) -> bool:
        was_full, self._is_full = self._is_full, len(self.connections) >= self._most_connections
        if self._is_full and not was_full:
            log.warning("the relay holds its limit of %d connections: refusing new ones", self._most_connections)
        return not self._is_full


class _Connection:
    """One client's connection. It tries endpoints until one answers, and then hands both sockets to a `Stream`."""

    __slots__ = "_accepted_at", "_client", "_dialed_at", "_family", "_relay", "_server", "_stream", "request", "tried"

    def __init__(self, relay: TcpRelay, client: Socket, family: Family, request: ClientFlow) -> None:
        self._relay = relay
        self._client = client
        self._family = family
        self.request = request
        self._server: Socket | None = None
        self._stream: Stream | None = None
        # The last of these is the endpoint that is being dialed, or that has answered.
        self.tried: list[Endpoint] = []
        self._accepted_at = self._dialed_at = time.monotonic()
        relay.connections.add(self)

    @property
    def is_dialed(self) -> bool:
        return self._server is not None

    def _choose(self) -> Endpoint | None:
        return self._relay.balancer.choose(self.request, self.tried) if len(self.tried) < _MAX_TRIED_ENDPOINTS else None

    def dial_next(self) -> None:
        if endpoint := self._choose():
            self._dial(endpoint)
        elif self._awaits_verdict():
            self._close_server()
            self._relay.poller.call_later(_VERDICT_POLL_SECONDS, self._dial_again)
        else:
            self.close(is_broken=True)

    def _awaits_verdict(self) -> bool:
        """A pool of one has retries if it may widen, as when topology hints lead only to a failing endpoint."""
        pool = self._relay.balancer.pool_of(self.request)
        if not pool or not pool.retries or not self.tried or len(pool.endpoints) > 1 or pool.failing:
            return False
        return time.monotonic() - self._accepted_at < _VERDICT_SECONDS

    def _dial_again(self) -> None:
        if self in self._relay.connections:
            self.dial_next()

    def _dial(self, endpoint: Endpoint) -> None:
        relay = self._relay
        self._close_server()
        if self.tried:
            relay.balancer.evidence.retries += 1
            self._dialed_at = time.monotonic()
        self.tried.append(endpoint)
        try:
            server, status = relay.dialer.connect(self._family, endpoint)
        except OSError:
            self.close(is_broken=True)
            return
        self._server = server
        relay.balancer.note_opened("tcp", endpoint)
        if status and status != errno.EINPROGRESS:
            self._on_error(status)
        # An endpoint on this host has already answered.
        elif not self._check_dial():
            relay.dialing.add(self)
            relay.poller.watch(server.fileno(), EPOLLOUT, self._check_dial)
            patience = _FIRST_DIAL_SECONDS + self._dialed_at - self._accepted_at
            relay.poller.call_later(patience, partial(self._on_timeout, server))

    def _check_dial(self, _events: int = 0) -> bool:
        """Act on the result of the dial, which a second `connect` gives. Returns whether there was one."""
        relay = self._relay
        server = self._server
        endpoint = self.tried[-1]
        assert server
        status = server.connect_ex((endpoint.address, endpoint.port))
        if status in _IN_PROGRESS:
            return False
        if status:
            self._on_error(status)
        else:
            relay.dialing.discard(self)
            relay.balancer.evidence.accepted(self.request.destination, endpoint)
            self._stream = Stream(relay.poller, relay.pipe, self._client, server, self.close)
            self._stream.start()
        return True

    def _on_error(self, status: int) -> None:
        balancer = self._relay.balancer
        pool = balancer.pool_of(self.request)
        if pool and pool.is_monitored:
            outcome: Outcome = "refused" if status == errno.ECONNREFUSED else "unanswered"
            balancer.evidence.note(self.request.destination, self.tried[-1], outcome, time.monotonic())
        if pool and pool.retries:
            self.dial_next()
        else:
            self.close(is_broken=True)

    def _on_timeout(self, server: Socket) -> None:
        if server is not self._server or self._stream:
            return
        if time.monotonic() - self._accepted_at >= _MAX_DIAL_SECONDS:
            self.close(is_broken=True)
        elif self._may_leave_silent_endpoint() and (endpoint := self._choose()):
            self._dial(endpoint)
        else:
            self._relay.poller.call_later(_FIRST_DIAL_SECONDS, partial(self._on_timeout, server))

    def _may_leave_silent_endpoint(self) -> bool:
        balancer = self._relay.balancer
        pool = balancer.pool_of(self.request)
        if not pool or not pool.retries:
            return False
        seconds = min(time.monotonic() - self._dialed_at, balancer.evidence.silent_seconds(self.tried[-1], "tcp"))
        return not (pool.affinity or pool.hashing) or seconds >= _STICKY_SECONDS

    def add_evidence(self) -> None:
        """It runs on another thread, so the socket may be closed at any moment."""
        evidence = self._relay.balancer.evidence
        pool = self._relay.balancer.pool_of(self.request)
        server = self._server
        if not server:
            return
        endpoint = self.tried[-1]
        now = time.monotonic()
        is_unanswered = not self._stream and now - self._dialed_at > _UNANSWERED_SECONDS
        if self._stream:
            with contextlib.suppress(OSError):
                info = server.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
                retransmits, milliseconds_since_ack = _TCP_INFO.unpack(info)
                if milliseconds_since_ack < 1000:
                    evidence.heard(endpoint, "tcp", now - milliseconds_since_ack / 1000)
                # A frontend whose last endpoint has gone has no pool, but may have connections that hang.
                is_unanswered = retransmits > 0 and (pool is None or pool.monitors_data)
        if is_unanswered:
            evidence.note(self.request.destination, endpoint, "unanswered", now - _UNANSWERED_SECONDS)

    def _close_server(self) -> None:
        if self._server:
            self._relay.balancer.note_closed("tcp", self.tried[-1])
            self._relay.dialing.discard(self)
            self._relay.poller.forget(self._server.fileno())
            self._server.close()
            self._server = None

    def close(self, is_broken: bool) -> None:
        """A broken connection is reset on both sides, so that neither takes a cut stream for a whole one."""
        if self._stream:
            self._stream.close()
            self._stream = None
        if is_broken:
            sockets.reset_on_close(self._client)
            if self._server:
                sockets.reset_on_close(self._server)
        self._close_server()
        self._relay.poller.forget(self._client.fileno())
        self._client.close()
        self._relay.connections.discard(self)
