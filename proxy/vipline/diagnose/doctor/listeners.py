"""Local processes that listen on a node port."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vipline.addresses import FAMILIES, Family, host_port, parse_address, unpack
from vipline.diagnose.doctor.context import Context
from vipline.diagnose.doctor.services import kubectl
from vipline.diagnose.traffic.frontends import endpoints_of
from vipline.kernel.unix_sockets import process_with_socket
from vipline.model import NODE_PORT_ADDRESS, FrontendKey, Protocol
from vipline.report.diagnosis import Finding, Results

# TCP_LISTEN, and TCP_CLOSE, which is the state of a UDP socket that is not connected.
_LISTENING_STATES: dict[Protocol, str] = {"tcp": "0A", "udp": "07"}


class _Listener(NamedTuple):
    address: str
    protocol: Protocol
    port: int
    inode: int


def _listeners(protocol: Protocol, family: Family) -> Iterator[_Listener]:
    path = Path("/proc/thread-self/net", protocol + "6" * (family == 6))
    if not path.exists():
        return
    with path.open() as rows:
        next(rows)
        for row in map(str.split, rows):
            if row[3] == _LISTENING_STATES[protocol]:
                words, _, port = row[1].partition(":")
                # The kernel prints an address as 32-bit words in the host's byte order.
                packed = b"".join(struct.pack("=I", word) for (word,) in struct.iter_unpack("!I", bytes.fromhex(words)))
                yield _Listener(parse_address(unpack(packed)) or "", protocol, int(port, 16), int(row[9]))
            elif protocol == "tcp":
                return  # Listeners come first, and the connections after them can be very many.


def check_listeners(context: Context) -> Results:
    ruleset = context.tracker.ruleset
    for listener in (
        found for protocol in _LISTENING_STATES for family in FAMILIES for found in _listeners(protocol, family)
    ):
        for family in FAMILIES:
            frontend = ruleset.frontends.get(FrontendKey(NODE_PORT_ADDRESS[family], listener.protocol, listener.port))
            # A Pod on the host's network may be the endpoint of the very port that it listens on.
            if not frontend or any(
                endpoint.port == listener.port and endpoint.address in context.addresses
                for endpoint in endpoints_of(frontend)
            ):
                continue
            addresses = ruleset.node_port_addresses(family)
            if addresses and listener.address in ("::", NODE_PORT_ADDRESS[family], *addresses):
                yield _clash(listener, frontend.service)
                break


def _clash(listener: _Listener, service: str) -> Finding:
    who = "A process that cannot be seen from here"
    if process := process_with_socket(listener.inode):
        who = f"Process {process[0]} ({process[1]})"
    return Finding(
        "node-port",
        f"Node port {listener.port}/{listener.protocol} of {service} is also a local process's port",
        [f"{who} listens on {host_port(listener.address, listener.port)}. The Service takes its clients."],
        kubectl(service, "edit service", "  # choose another nodePort, or move the process"),
        [service],
    )
