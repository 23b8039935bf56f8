"""What failover does to conntrack entries: those of waiting SYNs, of our own probes, and of hung connections."""

import asyncio
import logging
import socket
from collections.abc import Callable, Collection, Sequence, Set
from functools import partial
from typing import TypeVar

from vipline.addresses import FAMILIES, family_of, pack, unpack
from vipline.backend import WaitingSyn
from vipline.kernel.conntrack.entries import Peer, flow_of, protocol_of, route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.model import Endpoint, Protocol
from vipline.runtime.worker import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")

_OPEN_STATES = "ESTABLISHED", "FIN_WAIT", "CLOSE_WAIT"
# The conntrack entries of ended probes are deleted in batches, after one to two of these periods.
_PROBE_ENTRY_SECONDS = 0.25


def _peer(endpoint: Endpoint) -> Peer:
    return pack(endpoint.address), endpoint.port


class Flows:
    """The worker's thread is in the network namespace that is served."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._table = FlowTable()
        self._ended_probes: list[tuple[Protocol, Peer, Peer]] = []
        self._has_ended_probes = asyncio.Event()

    async def _call(self, function: Callable[[], T]) -> T:
        def call() -> T:
            try:
                return function()
            except OSError:
                self._table.close()  # A dump may be half read.
                raise

        return await self._worker.call(call)

    async def delete_waiting(self, waiting: Sequence[tuple[WaitingSyn, Set[Endpoint]]]) -> int:
        """Delete each entry that still has no answer, if it leads to one of the endpoints that come with it."""

        def delete() -> int:
            deleted = 0
            for (client, destination), endpoints in waiting:
                frontend = _peer(Endpoint(destination.address, destination.port))
                if entry := self._table.find_by_original("tcp", _peer(client), frontend):
                    flow = flow_of(entry)
                    is_waiting = flow.state == "SYN_SENT" and not flow.is_answered
                    if is_waiting and Endpoint(unpack(flow.route[2]), flow.route[3]) in endpoints:
                        deleted += self._table.delete([entry])
            return deleted

        return await self._call(delete)

    async def open_connections(self, addresses: Collection[str]) -> list[bytes]:
        def list_entries() -> list[bytes]:
            found = []
            for family in FAMILIES:
                of_family = [address for address in addresses if family_of(address) == family]
                packed = set(map(pack, of_family))
                for entry in self._table.answered(family, of_family) if of_family else ():
                    is_tcp_to_address = protocol_of(entry) == socket.IPPROTO_TCP and route_of(entry)[2] in packed
                    if is_tcp_to_address and flow_of(entry).state in _OPEN_STATES:
                        found.append(entry)
            return found

        return await self._call(list_entries)

    def probe_ended(self, protocol: Protocol, source: Endpoint, target: Endpoint) -> None:
        self._ended_probes.append((protocol, _peer(source), _peer(target)))
        self._has_ended_probes.set()

    async def run(self) -> None:
        """Delete the entries of probes, which would otherwise last from two minutes to days."""
        try:
            while True:
                await self._has_ended_probes.wait()
                self._has_ended_probes.clear()
                probes = self._ended_probes
                self._ended_probes = []
                await asyncio.sleep(_PROBE_ENTRY_SECONDS)
                try:
                    await self._call(partial(self._table.delete_by_original, probes))
                except OSError as error:
                    log.warning("cannot delete the conntrack entries of probes: %s", error.strerror)
        finally:
            self._worker.submit(self._table.close)
