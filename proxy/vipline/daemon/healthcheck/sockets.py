"""The `Network` of a real node."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable, Iterator

from vipline.daemon.healthcheck.probe import probe_with
from vipline.kernel import netns
from vipline.kernel.netlink import NETLINK_ROUTE, Netlink
from vipline.kernel.probe import Failure, connect_socket, open_socket
from vipline.kernel.routing import Router
from vipline.model import Endpoint, Protocol
from vipline.resolve.annotations import Check
from vipline.runtime.clock import Clock

_DATAGRAM_TIMEOUT_SECONDS = 0.5
_CLOSE_TIMEOUT_SECONDS = 0.1
_NO_LINGER = struct.pack("ii", 1, 0)
_TCP_REPAIR = 19


async def _close_in_order(sock: socket.socket) -> None:
    """Send a FIN and no reset, which many servers log as an error."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
            for _ in range(4):  # A greeting may come first.
                if not await asyncio.get_running_loop().sock_recv(sock, 4096):
                    break
    with contextlib.suppress(OSError):
        # In repair mode, `close` discards the socket and sends nothing.
        sock.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)


class SocketNetwork:
    """`on_closed` is given the protocol, source and target of each probe that has ended."""

    def __init__(self, namespace: str, on_closed: Callable[[Protocol, Endpoint, Endpoint], None]) -> None:
        self.clock = Clock()
        self._namespace = namespace
        self._on_closed = on_closed

    @contextlib.contextmanager
    def _closing(self, sock: socket.socket, protocol: Protocol, target: Endpoint) -> Iterator[socket.socket]:
        with sock:
            # A socket that lingers half closed could recreate its conntrack entry after that has been deleted.
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            try:
                yield sock
            finally:
                with contextlib.suppress(OSError):
                    self._on_closed(protocol, self._source_of(sock, target), target)

    def _source_of(self, sock: socket.socket, target: Endpoint) -> Endpoint:
        address, port = sock.getsockname()[:2]
        if address in ("0.0.0.0", "::"):  # A failed `connect` keeps its port, but forgets its address.
            with netns.inside(self._namespace), socket.socket(sock.family, socket.SOCK_DGRAM) as route_lookup:
                route_lookup.connect((target.address, target.port))
                address = route_lookup.getsockname()[0]
        return Endpoint(address.partition("%")[0], port)

    async def probe(self, target: Endpoint, check: Check) -> Failure | None:
        with self._closing(open_socket(self._namespace, target), "tcp", target) as sock:
            failure = await probe_with(sock, target, check)
            if failure is None or failure.had_connected:
                await _close_in_order(sock)
        return failure

    async def ping(self, target: Endpoint) -> bool:
        with self._closing(open_socket(self._namespace, target), "tcp", target) as sock:
            failure = await connect_socket(sock, target)
        # A firewall's reject shows that a policy stops the probe, which is no sign of death.
        return failure is None or not failure.is_silence or failure.is_icmp_reject

    async def refuses_datagram(self, target: Endpoint) -> bool:
        with netns.inside(self._namespace):
            family = socket.AF_INET6 if ":" in target.address else socket.AF_INET
            sock = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        with self._closing(sock, "udp", target):
            try:
                sock.connect((target.address, target.port))
                sock.send(b"")
                await self.clock.sleep(_DATAGRAM_TIMEOUT_SECONDS)
                sock.recv(1)
            except OSError as error:
                return isinstance(error, ConnectionRefusedError)
        return False

    def gateway_to(self, address: str) -> str | None:
        with netns.inside(self._namespace), Netlink(NETLINK_ROUTE) as netlink:
            route = Router(netlink).towards(address)
        return route.gateway if route else None
