"""Relaying UDP: a session for each client's flow. Conntrack gives replies the address that was asked."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Collection
from dataclasses import dataclass
from functools import partial

from vipline.addresses import Family
from vipline.kernel.netlink import NETLINK_NETFILTER, Netlink
from vipline.model import Endpoint, FrontendKey
from vipline_backends.userspace import sockets
from vipline_backends.userspace.balancer import Balancer
from vipline_backends.userspace.lanes import LARGEST_DATAGRAM, Lanes, Seat
from vipline_backends.userspace.layout import RELAY_PORTS

log = logging.getLogger(__name__)

_WARNING_SECONDS = 60
_TURNS = 32
# A flow's conntrack entry can be deleted, and its ports taken by a flow to another frontend.
_RECHECK_SECONDS = 0.2
_Flow = tuple[socket.socket, tuple[str, int]]  # the listener and the client


@dataclass(slots=True)
class _Session:
    asked: FrontendKey
    frontend: FrontendKey
    endpoint: Endpoint
    seat: Seat
    used_at: float
    checked_at: float


class UdpRelay:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        balancer: Balancer,
        most_sessions: int,
        most_lanes: int,
        idle_seconds: float,
    ) -> None:
        self._loop, self._balancer = loop, balancer
        self._most_sessions, self._idle_seconds = most_sessions, idle_seconds
        self._conntrack = Netlink(NETLINK_NETFILTER)
        self._listeners: list[socket.socket] = []
        self._sessions: dict[_Flow, _Session] = {}
        self._lanes = Lanes(loop, most_lanes)
        self._warned_at = -float("inf")
        self._expire()

    def serve(self, listener: socket.socket, family: Family, side: str) -> None:
        self._listeners.append(listener)
        self._loop.add_reader(listener.fileno(), self._from_clients, listener, family, side)

    def close(self) -> None:
        self._timer.cancel()
        for flow in list(self._sessions):
            self._end(flow)
        for listener in self._listeners:
            self._loop.remove_reader(listener.fileno())
            listener.close()
        self._conntrack.close()

    def review(self, changed: Collection[FrontendKey]) -> None:
        """End the sessions whose endpoint no longer serves."""
        for flow, session in list(self._sessions.items()):
            if session.frontend in changed:
                frontend = self._balancer.frontends.get(session.frontend)
                if frontend is None or session.endpoint not in frontend.serving:
                    self._end(flow)

    def _expire(self) -> None:
        oldest = self._loop.time() - self._idle_seconds
        for flow in [flow for flow, session in self._sessions.items() if session.used_at < oldest]:
            self._end(flow)
        self._timer: asyncio.TimerHandle = self._loop.call_later(self._idle_seconds / 4, self._expire)

    def _end(self, flow: _Flow) -> None:
        if session := self._sessions.pop(flow, None):
            self._lanes.leave(session.seat)

    def _from_clients(self, listener: socket.socket, family: Family, side: str) -> None:
        for _ in range(_TURNS):
            try:
                data, client = listener.recvfrom(LARGEST_DATAGRAM)
            except OSError:
                return
            flow = listener, client
            try:
                if session := self._session(flow, family, side):
                    session.seat.socket.sendto(data, session.seat.address)
            except BlockingIOError:
                continue  # lost, as it would be in any full queue
            except OSError:
                self._end(flow)

    def _session(self, flow: _Flow, family: Family, side: str) -> _Session | None:
        now, session = self._loop.time(), self._sessions.get(flow)
        if session:
            session.used_at = now
            if now < session.checked_at + _RECHECK_SECONDS:
                return session
        asked = sockets.asked_by_datagram(self._conntrack, family, RELAY_PORTS[side], flow[1])
        if session and session.asked == asked:
            session.checked_at = now
            return session
        self._end(flow)
        frontend = self._balancer.find(asked)
        endpoint = next(self._balancer.choices(frontend, side, flow[1][0]), None) if frontend else None
        if frontend is None or endpoint is None:
            return None
        has_room = len(self._sessions) < self._most_sessions
        seat = self._lanes.take(endpoint, partial(self._reply, flow)) if has_room else None
        if seat is None:
            if now > self._warned_at + _WARNING_SECONDS:
                self._warned_at = now
                log.warning("the relay is at its limit of UDP sessions: dropping new ones")
            return None
        session = self._sessions[flow] = _Session(asked, frontend.key, endpoint, seat, now, now)
        return session

    def _reply(self, flow: _Flow, data: bytes) -> None:
        self._sessions[flow].used_at = self._loop.time()
        with contextlib.suppress(OSError):
            flow[0].sendto(data, flow[1])
