"""The relay's UDP sockets towards endpoints.

A reply is told apart by the socket that it reaches and the endpoint that it comes from. So one socket, a lane,
can serve one session for each endpoint, and a burst of DNS queries takes far fewer files than it has flows.
"""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from vipline.model import Endpoint
from vipline_backends.userspace import sockets

LARGEST_DATAGRAM = 65535
_TURNS = 32
_Address = tuple[str, int]


class Seat(NamedTuple):
    """One session's place in a lane."""

    number: int
    socket: socket.socket
    address: _Address


@dataclass(slots=True)
class _Lane:
    socket: socket.socket
    receivers: dict[_Address, Callable[[bytes], None]] = field(default_factory=dict)


@dataclass(slots=True)
class _Numbers:
    """An endpoint's lanes. One that is free is taken as late as can be, so that a late reply finds nobody."""

    issued: int = 0
    free: deque[int] = field(default_factory=deque)


class Lanes:
    def __init__(self, loop: asyncio.AbstractEventLoop, most: int) -> None:
        self._loop, self._most = loop, most
        self._is_dual_stack = socket.has_dualstack_ipv6()
        self._lanes: dict[int, _Lane] = {}
        self._numbers: dict[_Address, _Numbers] = {}

    def take(self, endpoint: Endpoint, receiver: Callable[[bytes], None]) -> Seat | None:
        """None if the endpoint has a session in every lane that there may be."""
        is_mapped = self._is_dual_stack and ":" not in endpoint.address
        address = "::ffff:" * is_mapped + endpoint.address, endpoint.port
        numbers = self._numbers.get(address) or _Numbers()
        number = numbers.free[0] if numbers.free else numbers.issued
        if number >= self._most:
            return None
        lane = self._lanes.get(number) or self._open(number)
        if numbers.free:
            numbers.free.popleft()
        else:
            numbers.issued += 1
        self._numbers[address], lane.receivers[address] = numbers, receiver
        return Seat(number, lane.socket, address)

    def _open(self, number: int) -> _Lane:
        lane = self._lanes[number] = _Lane(sockets.dialler(6 if self._is_dual_stack else 4, socket.SOCK_DGRAM))
        if self._is_dual_stack:
            lane.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        self._loop.add_reader(lane.socket.fileno(), self._receive, lane)
        return lane

    def leave(self, seat: Seat) -> None:
        lane, numbers = self._lanes[seat.number], self._numbers[seat.address]
        del lane.receivers[seat.address]
        numbers.free.append(seat.number)
        if len(numbers.free) == numbers.issued:
            del self._numbers[seat.address]
        if not lane.receivers:
            self._loop.remove_reader(lane.socket.fileno())
            self._lanes.pop(seat.number).socket.close()

    def _receive(self, lane: _Lane) -> None:
        for _ in range(_TURNS):
            try:
                data, sender = lane.socket.recvfrom(LARGEST_DATAGRAM)
            except OSError:
                return
            if receiver := lane.receivers.get(sender[:2]):
                receiver(data)
