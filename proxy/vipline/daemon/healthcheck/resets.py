"""Resetting the open connections to a dead endpoint, which would otherwise hang for a quarter of an hour.

Conntrack does not tell sequence numbers, so no reset can be forged. Instead the entry is deleted, and the client gets
a SYN-ACK from the frontend, which conntrack finds invalid and lets pass. The client answers with an ACK (RFC 5961).
That is translated afresh, to a live endpoint, which knows no such connection and resets it.
"""

import asyncio
import contextlib
import logging
import socket
import struct
from collections.abc import Container, Iterable, Sequence

from vipline.addresses import unpack
from vipline.kernel.conntrack.entries import flow_of, route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.kernel.packets import ip_packet, with_checksum
from vipline.kernel.sysctl import read_sysctl
from vipline.model import FrontendKey, Ruleset, match_frontend
from vipline.runtime.worker import Worker

log = logging.getLogger(__name__)

_TCP_HEADER = struct.Struct("!HH8xBBH4x")  # ports, data offset, flags, window
_SYN_ACK = 0x12
# A client's kernel limits the rate of such ACKs, and IPVS drops the first packet of a flow whose server has gone.
_REPEAT_SECONDS = 0.6, 1.1
_DELETIONS_PER_CALL = 256


def _challenge(entry: bytes) -> bytes:
    (client, client_port), (address, port, _, _), *_ = flow_of(entry)
    segment = _TCP_HEADER.pack(port, client_port, _TCP_HEADER.size << 2, _SYN_ACK, 0)
    pseudo_header = address + client + struct.pack("!HH", socket.IPPROTO_TCP, len(segment))
    return ip_packet(address, client, socket.IPPROTO_TCP, with_checksum(segment, 16, pseudo_header))


class Resetter:
    """A connection is reset once its frontend lists its endpoint among `dead_addresses`."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._ruleset = Ruleset({}, {})
        self._entries: set[bytes] = set()
        self._changed = asyncio.Event()

    def expect(self, entries: Iterable[bytes]) -> None:
        self._entries.update(entries)

    def keep_only(self, addresses: Container[str]) -> None:
        self._entries = {entry for entry in self._entries if unpack(route_of(entry)[2]) in addresses}

    def follow(self, ruleset: Ruleset) -> None:
        self._ruleset = ruleset
        self._changed.set()

    async def run(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            due = await self._worker.call(_due, list(self._entries), self._ruleset)
            self._entries.difference_update(due)
            if not due:
                continue
            if await self._worker.call(_reset, due):
                for seconds in _REPEAT_SECONDS:
                    await asyncio.sleep(seconds)
                    with contextlib.suppress(OSError):
                        await self._worker.call(_send_challenges, due)


def _due(entries: Sequence[bytes], ruleset: Ruleset) -> list[bytes]:
    answering = {address for family in ruleset.families for address in ruleset.node_port_addresses(family)}

    def is_due(entry: bytes) -> bool:
        address, port, endpoint, _ = route = route_of(entry)
        key = FrontendKey(unpack(address), "tcp", port)
        frontend = match_frontend(ruleset.frontends, key, has_node_ports=key.address in answering)
        return frontend is not None and route[:2] != route[2:] and unpack(endpoint) in frontend.dead_addresses

    return list(filter(is_due, entries))


def _reset(entries: Sequence[bytes]) -> bool:
    if read_sysctl("net.netfilter.nf_conntrack_tcp_loose") == 0:
        log.warning("cannot reset connections to dead endpoints while net.netfilter.nf_conntrack_tcp_loose is 0")
        return False
    try:
        with contextlib.closing(FlowTable()) as table:
            for start in range(0, len(entries), _DELETIONS_PER_CALL):
                table.delete(entries[start : start + _DELETIONS_PER_CALL])
        log.info("resetting %d connection(s) to dead endpoints", len(entries))
        _send_challenges(entries)
    except OSError as error:
        log.warning("cannot reset idle connections to dead endpoints, which needs CAP_NET_RAW: %s", error.strerror)
        return False
    return True


def _send_challenges(entries: Sequence[bytes]) -> None:
    for domain in {entry[0] for entry in entries}:
        with socket.socket(domain, socket.SOCK_RAW, socket.IPPROTO_RAW) as sock:
            sock.settimeout(0.1)
            for entry in (entry for entry in entries if entry[0] == domain):
                with contextlib.suppress(OSError):  # The client may have gone, and its route with it.
                    sock.sendto(_challenge(entry), (unpack(flow_of(entry).client[0]), 0))
