"""The relay's thread. It has its own event loop, so that traffic waits for no list or sync."""

import logging
import socket
import threading
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

from vipline.addresses import Family
from vipline.backend import FlowGroup, Observations
from vipline.config.settings import Settings
from vipline.model import Frontend, FrontendKey
from vipline.runtime import descriptors
from vipline_backends.userspace import sockets
from vipline_backends.userspace.balancer import Balancer
from vipline_backends.userspace.destinations import Destinations
from vipline_backends.userspace.layout import RELAY_PORTS
from vipline_backends.userspace.poller import Poller
from vipline_backends.userspace.tcp import TcpRelay
from vipline_backends.userspace.udp import UdpRelay

log = logging.getLogger(__name__)

# Each takes one of the host's ephemeral ports.
_MAX_UDP_SOCKETS = 16384
_DRAIN_CHECK_SECONDS = 0.02


def _limits(settings: Settings) -> tuple[int, int]:
    """The most TCP connections, and UDP sockets. Each protocol gets half of the relay's file descriptors."""
    files = descriptors.for_relay()
    return min(settings.userspace_max_connections, files // 4), min(_MAX_UDP_SOCKETS, files // 2)


class Relay:
    """Make it in the network namespace to be served: its thread inherits that."""

    def __init__(self, settings: Settings) -> None:
        self.balancer = Balancer()
        self._drain_seconds = settings.userspace_drain_timeout
        self._poller = Poller()
        self._destinations = Destinations()
        (connections, udp_sockets), sessions = _limits(settings), settings.userspace_max_udp_sessions
        log.info(
            "relay limits: %d TCP connections, %d UDP sessions, %d to one endpoint",
            connections,
            sessions,
            min(udp_sockets, sessions),
        )
        self._tcp = TcpRelay(self._poller, self.balancer, self._destinations, connections)
        self._udp = UdpRelay(
            self._poller,
            self.balancer,
            self._destinations,
            most_sessions=sessions,
            most_sockets=udp_sockets,
            idle_seconds=settings.userspace_udp_idle_timeout,
        )
        self._reported_retries = 0
        self._listening: set[tuple[Family, str, socket.SocketKind]] = set()
        self._thread = threading.Thread(target=self._poller.run, name="relay", daemon=True)
        self._thread.start()

    def listen(self, families: Iterable[Family]) -> None:
        for family in families:
            for side, port in RELAY_PORTS.items():
                for kind, serve in ((socket.SOCK_STREAM, self._tcp.serve), (socket.SOCK_DGRAM, self._udp.serve)):
                    if (family, side, kind) not in self._listening:
                        listener = sockets.listener(family, kind, port)
                        self._poller.call_from_thread(partial(serve, listener, family, side))
                        self._listening.add((family, side, kind))

    def update(self, frontends: Mapping[FrontendKey, Frontend | None]) -> None:
        for key, frontend in frontends.items():
            self.balancer.put(key, frontend)
        for protocol, review in ("tcp", self._tcp.review), ("udp", self._udp.review):
            if changed := {key for key in frontends if key.protocol == protocol}:
                self._poller.call_from_thread(partial(review, changed))
        if any(frontend and frontend.dead_addresses for frontend in frontends.values()):
            self._poller.call_from_thread(self._tcp.reset_dead)

    def observe(self) -> Observations:
        """For the backend's thread."""
        evidence = self.balancer.evidence
        self._tcp.sample_connections()
        signs, heard = evidence.read()
        retries = evidence.retries - self._reported_retries
        self._reported_retries += retries
        return Observations(signs=signs, heard=heard, retries=retries)

    def count_flows(self) -> Counter[FlowGroup]:
        """Any thread may call it, and traffic goes on meanwhile."""
        return Counter(self._tcp.flows()) + Counter(self._udp.flows())

    def stop(self) -> None:
        """Take no new TCP connection, give the open ones time to end, and then reset the rest."""
        self._poller.call_from_thread(self._tcp.stop_listening)
        self._poller.call_from_thread(partial(self._stop_when_drained, time.monotonic() + self._drain_seconds))
        self._thread.join()
        self._tcp.close()
        if self._listening:
            self._destinations.forget_udp_flows()
        self._udp.close()
        self._destinations.close()
        self._poller.close()

    def _stop_when_drained(self, deadline: float) -> None:
        if self._tcp.connections and time.monotonic() < deadline:
            self._poller.call_later(_DRAIN_CHECK_SECONDS, partial(self._stop_when_drained, deadline))
        else:
            self._poller.stop()
