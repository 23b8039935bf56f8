"""Source ports for the relay's TCP connections to endpoints.

A connection that the client closes first leaves its port in TIME_WAIT here for a minute, and `connect` will not pick
that port for the same endpoint again. At 470 connections a second to one endpoint the node has no port left, for us
or for any other program. But the kernel does let a socket that has *bound* its port take over from one in TIME_WAIT,
if TCP timestamps make that safe. So we bind ours, and need not set `tcp_tw_reuse` for the whole node.

Other programs' `connect` passes over a port that is bound, so we keep to a quarter of the ephemeral range: the odd
ports of its upper half, which the kernel itself hands out last.
"""

import errno
import random
from array import array
from collections.abc import Iterator
from pathlib import Path

from vipline.addresses import Family
from vipline.model import Endpoint
from vipline_backends.userspace import sockets
from vipline_backends.userspace.sockets import Socket

# After this many ports that are in use, the kernel chooses from the whole range.
_MAX_TRIES = 4
# Python would resolve the empty string through getaddrinfo each time.
_ANY_ADDRESS = {4: "0.0.0.0", 6: "::"}
_IN_USE = errno.EADDRINUSE, errno.EADDRNOTAVAIL


def _usable_ports() -> list[int]:
    try:
        low, high = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        reserved = Path("/proc/sys/net/ipv4/ip_local_reserved_ports").read_text().strip()
    except OSError:
        return []
    ports = {port for port in range((low + high) // 2, high + 1) if (port - low) % 2}
    for part in filter(None, reserved.split(",")):
        first, _, last = part.partition("-")
        ports.difference_update(range(int(first), int(last or first) + 1))
    return sorted(ports)


def _rotation() -> Iterator[int]:
    """The order is random, but the same in each round, so that a port rests for as long as it can."""
    ports = array("H")
    while True:
        if (usable := _usable_ports()) != sorted(ports):
            ports = array("H", random.sample(usable, len(usable)))
        del usable
        yield from ports or [0]


class EndpointDialer:
    """Opens the relay's connections to endpoints. Use it in the network namespace that is served."""

    def __init__(self) -> None:
        self._ports = _rotation()

    def connect(self, family: Family, endpoint: Endpoint) -> tuple[Socket, int]:
        """Begin a connection, and return its socket and the errno of `connect`. It raises if no socket can be made."""
        target = endpoint.address, endpoint.port
        for _ in range(_MAX_TRIES):
            sock = sockets.outgoing_stream(family)
            try:
                sock.bind((_ANY_ADDRESS[family], next(self._ports)))
            except OSError:
                status = errno.EADDRINUSE
            else:
                status = sock.connect_ex(target)
            if status not in _IN_USE:
                return sock, status
            sock.close()
        sock = sockets.outgoing_stream(family)
        return sock, sock.connect_ex(target)
