"""The relay's sockets, and what a client had asked for before DNAT."""

import socket
import struct

from vipline.addresses import Family, pack, unpack
from vipline.errors import Unavailable
from vipline.kernel.netlink import Netlink, attribute, attributes, enlarge_buffers, nested
from vipline.model import FrontendKey
from vipline_backends.userspace.layout import RELAY_ADDRESSES, RELAY_PRIORITY

DOMAINS = {4: socket.AF_INET, 6: socket.AF_INET6}
_IP_FREEBIND, _ORIGINAL_DESTINATION = 15, 80
_BACKLOG = 4096
_GET_FLOW, _ORIGINAL_TUPLE, _REPLY_TUPLE, _ADDRESSES, _PORTS = 0x101, 1, 2, 1, 2
_PROTOCOL, _SOURCE_PORT, _DESTINATION_PORT = 1, 2, 3
_SOURCE = {4: 1, 6: 3}  # the destination follows


def listener(family: Family, kind: socket.SocketKind, port: int) -> socket.socket:
    sock = socket.socket(DOMAINS[family], kind | socket.SOCK_NONBLOCK)
    try:
        sock.setsockopt(socket.SOL_IP, _IP_FREEBIND, 1)  # the address is only a route, and that comes later
        if kind == socket.SOCK_STREAM:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            _tune_stream(sock)  # accepted sockets inherit it
        else:
            enlarge_buffers(sock)
        sock.bind((RELAY_ADDRESSES[family], port))
        if kind == socket.SOCK_STREAM:
            sock.listen(_BACKLOG)
    except OSError as error:
        sock.close()
        raise Unavailable(f"the relay cannot listen on port {port}: {error.strerror}") from None
    return sock


def dialler(family: Family, kind: socket.SocketKind) -> socket.socket:
    sock = socket.socket(DOMAINS[family], kind | socket.SOCK_NONBLOCK)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, RELAY_PRIORITY)
    if kind == socket.SOCK_STREAM:
        _tune_stream(sock)
    return sock


def _tune_stream(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # or a peer that vanished would hold its place for ever


def reset_on_close(sock: socket.socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def asked_by_connection(client: socket.socket, family: Family) -> FrontendKey:
    level, start, end = (socket.SOL_IP, 4, 8) if family == 4 else (socket.IPPROTO_IPV6, 8, 24)
    packed = client.getsockopt(level, _ORIGINAL_DESTINATION, 28)
    return FrontendKey(unpack(packed[start:end]), "tcp", int.from_bytes(packed[2:4]))


def asked_by_datagram(conntrack: Netlink, family: Family, relay_port: int, client: tuple[str, int]) -> FrontendKey:
    """No socket option tells this for UDP, so we look the flow up by the tuple of its replies."""
    source = _SOURCE[family]
    addresses = attribute(source, pack(RELAY_ADDRESSES[family])) + attribute(
        source + 1, pack(client[0].partition("%")[0])
    )
    ports = attribute(_SOURCE_PORT, relay_port.to_bytes(2)) + attribute(_DESTINATION_PORT, client[1].to_bytes(2))
    udp = attribute(_PROTOCOL, bytes([socket.IPPROTO_UDP]))
    request = bytes([DOMAINS[family], 0, 0, 0]) + nested(
        _REPLY_TUPLE, nested(_ADDRESSES, addresses), nested(_PORTS, udp, ports)
    )
    (reply,) = conntrack.request(_GET_FLOW, 0, request)
    original = attributes(attributes(reply, 4)[_ORIGINAL_TUPLE])
    address, port = (attributes(original[_ADDRESSES])[source + 1], attributes(original[_PORTS])[_DESTINATION_PORT])
    return FrontendKey(unpack(address), "udp", int.from_bytes(port))
