"""The relay's thread. It has its own event loop, so that traffic waits for no list or sync."""

import asyncio
import logging
import resource
import socket
import threading
from collections.abc import Iterable, Mapping

import uvloop

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.model import Frontend, FrontendKey
from vipline_backends.userspace import sockets
from vipline_backends.userspace.balancer import Balancer
from vipline_backends.userspace.layout import RELAY_PORTS
from vipline_backends.userspace.tcp import TcpRelay
from vipline_backends.userspace.udp import UdpRelay

# For watches, health checks and netlink, which clients must not be able to starve.
_SPARE_FILES = 512
# Each takes one of the host's ephemeral ports.
_MOST_LANES = 16384

log = logging.getLogger(__name__)


def _limits(settings: Settings) -> tuple[int, int]:
    """TCP connections, and UDP sessions to one endpoint. Each protocol gets half of the files that we may open."""
    files = max(resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_FILES, 64)
    return min(settings.userspace_max_connections, files // 4), min(_MOST_LANES, files // 2)


class Relay:
    """Make it in the network namespace to be served: its thread inherits that."""

    def __init__(self, settings: Settings) -> None:
        self.balancer = Balancer()
        self._drain_seconds = settings.userspace_drain_timeout
        self._loop = uvloop.new_event_loop()
        (connections, lanes), sessions = _limits(settings), settings.userspace_max_udp_sessions
        log.info(
            "relay limits: %d TCP connections, %d UDP sessions, %d to one endpoint",
            connections,
            sessions,
            min(lanes, sessions),
        )
        self._tcp = TcpRelay(self._loop, self.balancer, connections)
        self._udp = UdpRelay(self._loop, self.balancer, sessions, lanes, settings.userspace_udp_idle_timeout)
        self._listening: set[tuple[Family, str, socket.SocketKind]] = set()
        self._thread = threading.Thread(target=self._loop.run_forever, name="relay", daemon=True)
        self._thread.start()

    def listen(self, families: Iterable[Family]) -> None:
        for family in families:
            for side, port in RELAY_PORTS.items():
                for kind, serve in ((socket.SOCK_STREAM, self._tcp.serve), (socket.SOCK_DGRAM, self._udp.serve)):
                    if (family, side, kind) not in self._listening:
                        self._loop.call_soon_threadsafe(serve, sockets.listener(family, kind, port), family, side)
                        self._listening.add((family, side, kind))

    def update(self, frontends: Mapping[FrontendKey, Frontend | None]) -> None:
        for key, frontend in frontends.items():
            self.balancer.put(key, frontend)
        if changed := {key for key in frontends if key.protocol == "udp"}:
            self._loop.call_soon_threadsafe(self._udp.review, changed)

    def stop(self) -> None:
        asyncio.run_coroutine_threadsafe(self._drain(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _drain(self) -> None:
        self._tcp.stop_listening()
        deadline = self._loop.time() + self._drain_seconds
        while self._tcp.connections and self._loop.time() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._tcp.close()
        self._udp.close()
