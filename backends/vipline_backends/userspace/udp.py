"""Relaying UDP: a session for each client's flow. Conntrack gives replies the address that the client sent to."""

import contextlib
import logging
import socket
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from select import EPOLLIN
from typing import NamedTuple

from vipline.addresses import Family
from vipline.backend import FlowGroup
from vipline.model import Endpoint, FrontendKey
from vipline_backends.userspace.balancer import Balancer, ClientFlow
from vipline_backends.userspace.destinations import Destinations
from vipline_backends.userspace.icmp import IcmpError, send_error
from vipline_backends.userspace.layout import RELAY_PORTS
from vipline_backends.userspace.poller import Poller
from vipline_backends.userspace.udp_sockets import MAX_DATAGRAM, MAX_READS, Lease, SocketPool

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60
# A flow's conntrack entry can be deleted, and its ports taken by a flow to another frontend.
_RECHECK_SECONDS = 0.2
_Client = tuple[str, int]


class _UdpListener(NamedTuple):
    socket: socket.socket
    family: Family
    side: str


@dataclass(slots=True, eq=False)
class _Session:
    relay: "UdpRelay"
    listener: _UdpListener
    client: _Client
    request: ClientFlow
    endpoint: Endpoint
    used_at: float
    checked_at: float
    is_monitored: bool
    lease: Lease = field(init=False)

    def on_reply(self, data: bytes) -> None:
        self.used_at = time.monotonic()
        self.relay.evidence.heard(self.endpoint, "udp", self.used_at)
        with contextlib.suppress(OSError):
            self.listener.socket.sendto(data, self.client)

    def on_error(self, error: IcmpError) -> None:
        _, family, side = self.listener
        if self.is_monitored and error.is_port_unreachable(family):
            self.relay.evidence.note(self.request.destination, self.endpoint, "refused", time.monotonic())
        try:
            if error.concerns_client(family):
                send_error(error, family, self.client, RELAY_PORTS[side])
        except OSError as failure:
            self.relay.warn(f"the relay cannot pass on ICMP errors, which needs CAP_NET_RAW: {failure.strerror}")


class UdpRelay:
    def __init__(
        self,
        poller: Poller,
        balancer: Balancer,
        destinations: Destinations,
        *,
        most_sessions: int,
        most_sockets: int,
        idle_seconds: float,
    ) -> None:
        self._poller = poller
        self._balancer = balancer
        self._destinations = destinations
        self._most_sessions = most_sessions
        self._idle_seconds = idle_seconds
        self._listeners: list[socket.socket] = []
        self._sessions: dict[tuple[socket.socket, _Client], _Session] = {}
        self._sockets = SocketPool(poller, most_sockets)
        self.evidence = balancer.evidence
        self._warned_at: dict[str, float] = {}
        self._expire()

    def serve(self, sock: socket.socket, family: Family, side: str) -> None:
        self._listeners.append(sock)
        self._poller.watch(sock.fileno(), EPOLLIN, partial(self._on_datagrams, _UdpListener(sock, family, side)))

    def close(self) -> None:
        for session in list(self._sessions.values()):
            self._end(session)
        for sock in self._listeners:
            self._poller.forget(sock.fileno())
            sock.close()

    def warn(self, message: str) -> None:
        """Clients can cause a warning with every datagram, so each is logged once a minute at most."""
        now = time.monotonic()
        if now > self._warned_at.get(message, -float("inf")) + _WARNING_SECONDS:
            self._warned_at[message] = now
            log.warning("%s", message)

    def flows(self) -> Iterator[FlowGroup]:
        """Called from another thread. Copying a dict is atomic in CPython."""
        return (
            FlowGroup(session.request.destination, session.endpoint, "UDP")
            for session in self._sessions.copy().values()
        )

    def review(self, changed: Collection[FrontendKey]) -> None:
        """End the sessions whose endpoint no longer serves."""
        ports = {key.port for key in changed}
        for session in [session for session in self._sessions.values() if session.request.destination.port in ports]:
            session.is_monitored = self._balancer.is_monitored(session.request)
            if not self._balancer.is_serving(session.request, session.endpoint):
                self._end(session)

    def _expire(self) -> None:
        oldest = time.monotonic() - self._idle_seconds
        for session in [session for session in self._sessions.values() if session.used_at < oldest]:
            self._end(session)
        self._poller.call_later(self._idle_seconds / 4, self._expire)

    def _end(self, session: _Session) -> None:
        del self._sessions[session.listener.socket, session.client]
        self._sockets.release(session.lease)
        self._balancer.note_closed("udp", session.endpoint)

    def _on_datagrams(self, listener: _UdpListener, _events: int) -> None:
        for _ in range(MAX_READS):
            try:
                data, client = listener.socket.recvfrom(MAX_DATAGRAM)
            except OSError:
                return
            if session := self._session(listener, client):
                if session.is_monitored:
                    self.evidence.sent_datagram(session.request.destination, session.endpoint, session.used_at)
                try:
                    session.lease.send(data)
                except OSError:
                    self._end(session)

    def _session(self, listener: _UdpListener, client: _Client) -> _Session | None:
        now = time.monotonic()
        session = self._sessions.get((listener.socket, client))
        if session:
            session.used_at = now
            if now < session.checked_at + _RECHECK_SECONDS:
                return session
        destination = self._destinations.of_flow("udp", listener.family, listener.side, client)
        if session:
            if session.request.destination == destination:
                session.checked_at = now
                return session
            self._end(session)
        if destination is None:
            return None
        return self._begin(listener, client, ClientFlow(destination, listener.side, client[0], client[1]))

    def _begin(self, listener: _UdpListener, client: _Client, request: ClientFlow) -> _Session | None:
        endpoint = self._balancer.choose(request)
        now = time.monotonic()
        if endpoint is None:
            return None
        session = _Session(self, listener, client, request, endpoint, now, now, self._balancer.is_monitored(request))
        lease = None
        if len(self._sessions) < self._most_sessions:
            with contextlib.suppress(OSError):  # No file descriptor is left.
                lease = self._sockets.acquire(endpoint, session)
        if lease is None:
            self.warn("the relay is at its limit of UDP sessions: dropping new ones")
            return None
        session.lease = lease
        self._balancer.note_opened("udp", endpoint)
        self._sessions[listener.socket, client] = session
        return session
