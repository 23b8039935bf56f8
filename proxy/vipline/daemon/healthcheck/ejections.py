"""Remembering ejections across a restart, in conntrack entries like those of `vipline.daemon.conntrack.markers`.

A *marker* is a UDP entry from the endpoint to port 0 of a made-up loopback address, so no packet can match it. That
address holds the verdict's state, and 22 bits of a hash of the Service's name.
"""

import logging
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple
from zlib import crc32

from vipline.addresses import FAMILIES, pack, unpack
from vipline.daemon.conntrack.markers import entry_creation, write_entries
from vipline.kernel.conntrack.entries import CTA_TUPLE_ORIG, Peer, flow_of, header, tuple_attribute
from vipline.kernel.conntrack.table import IPCTNL_MSG_CT_DELETE, FlowTable
from vipline.kernel.netlink import message
from vipline.model import NODE_PORT_ADDRESS, Endpoint, FrontendKey
from vipline.resolve.health import Unhealthy, Verdict, VerdictState

log = logging.getLogger(__name__)

RENEWAL_SECONDS, _LIFETIME_SECONDS = 120, 600
# Markers store an index into these states, so the order must not change.
_STATES: tuple[VerdictState, ...] = "silent", "unreachable", "failing", "dead"
_LOOPBACK, _HASH_BITS = 127 << 24, 22
_REASON = "it was ejected when the proxy restarted"


class _Marker(NamedTuple):
    endpoint: Peer
    made_up: Peer

    def creation(self) -> bytes:
        return entry_creation((self.endpoint, self.made_up), (self.made_up, self.endpoint), _LIFETIME_SECONDS)

    def deletion(self) -> bytes:
        original = tuple_attribute(CTA_TUPLE_ORIG, socket.IPPROTO_UDP, *self)
        return message(IPCTNL_MSG_CT_DELETE, 0, header(4 if len(self.endpoint[0]) == 4 else 6) + original)


def _hash(service: str) -> int:
    return crc32(service.encode(errors="backslashreplace")) % (1 << _HASH_BITS)


def _marker(service: str, endpoint: Endpoint, state: VerdictState) -> _Marker:
    address = pack(endpoint.address)
    number = _LOOPBACK | _STATES.index(state) << _HASH_BITS | _hash(service)
    return _Marker((address, endpoint.port), (number.to_bytes(len(address)), 0))


class EjectionMarkers:
    """Use from one thread, in the served network namespace. If a write fails, a restart only forgets ejections."""

    def __init__(self) -> None:
        self._written: set[_Marker] = set()
        self._renewed_at = -float("inf")

    def read(self) -> None:
        table = FlowTable()
        try:
            keys = (FrontendKey(NODE_PORT_ADDRESS[family], "udp", 0) for family in FAMILIES)
            for flow in (flow_of(entry) for key in keys for entry in table.entries(key.family, "udp", [key])):
                number = int.from_bytes(flow.route[0]) - _LOOPBACK
                if flow.route[1] == 0 and 0 <= number < len(_STATES) << _HASH_BITS:
                    self._written.add(_Marker(flow.client, flow.route[:2]))
        except OSError as error:
            log.warning("cannot recall the ejections from before the restart: %s", error.strerror)
        finally:
            table.close()

    def verdicts(self, services: Callable[[], Iterable[str]]) -> dict[str, Unhealthy]:
        """The verdicts in the markers that `read` has found."""
        by_hash: dict[int, dict[Endpoint, Verdict]] = defaultdict(dict)
        for (address, port), (made_up, _) in self._written:
            state, service_hash = divmod(int.from_bytes(made_up) - _LOOPBACK, 1 << _HASH_BITS)
            by_hash[service_hash][Endpoint(unpack(address), port)] = Verdict(_STATES[state], _REASON)
        return {name: by_hash[_hash(name)] for name in services() if _hash(name) in by_hash} if by_hash else {}

    def write(self, verdicts: Mapping[str, Unhealthy]) -> None:
        desired = {
            _marker(service, endpoint, verdict.state)
            for service, unhealthy in verdicts.items()
            for endpoint, verdict in unhealthy.items()
            if verdict.state in _STATES
        }
        if not desired and not self._written:
            return
        is_due = time.monotonic() >= self._renewed_at + RENEWAL_SECONDS
        creations = [ejection.creation() for ejection in (desired if is_due else desired - self._written)]
        try:
            write_entries([*creations, *(ejection.deletion() for ejection in self._written - desired)])
        except OSError as error:
            log.warning("cannot record ejections in conntrack (%s): a restart would forget them", error.strerror)
            return
        self._written, self._renewed_at = desired, time.monotonic() if is_due else self._renewed_at
