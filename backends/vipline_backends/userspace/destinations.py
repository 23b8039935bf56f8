"""Asking conntrack where a client was going, before our rules sent it to the relay.

The entry is looked up by its reply tuple, which only works in the right conntrack zone. Other programs may have put
the client in any zone, and no socket tells which. So when the zones that we know have no such entry, one dump of
the table finds it, and we remember its zone.
"""

import logging
import socket
from collections import deque
from functools import lru_cache

from vipline.addresses import FAMILIES, Family, pack, unpack
from vipline.kernel.conntrack.entries import Peer, reply_destination_of, reply_zone_of, route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.model import FrontendKey, Protocol
from vipline.runtime.budget import CpuBudget
from vipline_backends.userspace.layout import RELAY_ADDRESSES, RELAY_PORTS
from vipline_backends.userspace.sockets import Socket

log = logging.getLogger(__name__)

SO_ORIGINAL_DST = 80  # IP6T_SO_ORIGINAL_DST has the same value.
_DEFAULT_ZONE = 0
_MAX_RECENT_ZONES, _MAX_CLIENTS = 8, 65536
_RELAY = {family: pack(RELAY_ADDRESSES[family]) for family in FAMILIES}
_LEVELS, _SOCKADDR_BYTES = {4: socket.IPPROTO_IP, 6: socket.IPPROTO_IPV6}, {4: 16, 6: 28}


@lru_cache(1024)
def _tcp_key(sockaddr: bytes) -> FrontendKey:
    address = sockaddr[4:8] if len(sockaddr) == _SOCKADDR_BYTES[4] else sockaddr[8:24]
    return FrontendKey(unpack(address), "tcp", int.from_bytes(sockaddr[2:4]))


class Destinations:
    """Each method returns None if the entry is gone."""

    def __init__(self) -> None:
        self._table = FlowTable()
        self._zones: dict[bytes, int] = {}  # by the client's address
        self._recent_zones = deque([_DEFAULT_ZONE], _MAX_RECENT_ZONES)
        # All traffic waits during a dump.
        self._budget = CpuBudget(share=0.1, burst=1.0, longest_wait=2)

    def close(self) -> None:
        self._table.close()

    def of_connection(self, sock: Socket, family: Family, side: str, client: tuple[str, int]) -> FrontendKey | None:
        try:
            return _tcp_key(sock.getsockopt(_LEVELS[family], SO_ORIGINAL_DST, _SOCKADDR_BYTES[family]))
        except OSError:  # This option looks in the default zone alone.
            return self.of_flow("tcp", family, side, client)

    def of_flow(self, protocol: Protocol, family: Family, side: str, client: tuple[str, int]) -> FrontendKey | None:
        relay = (_RELAY[family], RELAY_PORTS[side])
        peer = (pack(client[0].partition("%")[0]), client[1])
        try:
            entry = self._find(protocol, family, relay, peer)
        except OSError:
            self._table.close()
            return None
        if entry is None:
            return None
        address, port, _, _ = route_of(entry)
        return FrontendKey(unpack(address), protocol, port)

    def _find(self, protocol: Protocol, family: Family, relay: Peer, client: Peer) -> bytes | None:
        for zone in dict.fromkeys((self._zones.get(client[0], _DEFAULT_ZONE), _DEFAULT_ZONE, *self._recent_zones)):
            if entry := self._table.find_by_reply(family, protocol, relay, client, zone):
                return entry
        if self._budget.seconds_to_wait():
            return None
        with self._budget.spending():
            same_ports = list(self._table.answered_by(family, protocol, relay, client[1]))
        entry = next((candidate for candidate in same_ports if reply_destination_of(candidate) == client), None)
        if entry:
            if len(self._zones) >= _MAX_CLIENTS:
                del self._zones[next(iter(self._zones))]
            self._zones[client[0]] = zone = reply_zone_of(entry)
            self._recent_zones.appendleft(zone)
        return entry

    def forget_udp_flows(self) -> None:
        """Delete the UDP entries that lead to the relay, so that whatever rules come after it get their clients."""
        try:
            for family in FAMILIES:
                for port in RELAY_PORTS.values():
                    for entry in self._table.answered_by(family, "udp", (_RELAY[family], port)):
                        self._table.delete([entry])
        except OSError as error:
            log.warning("cannot end the relay's UDP flows: %s", error.strerror)
