"""Making the relay's sockets."""

import socket
import struct

from vipline.addresses import Family
from vipline.errors import Unavailable
from vipline.kernel.netlink import enlarge_buffers
from vipline_backends.userspace.layout import RELAY_ADDRESSES, RELAY_PRIORITY

# The C type beneath `socket.socket`, whose Python code makes a socket costly to open, accept and close.
Socket = socket.SocketType

DOMAINS = {4: int(socket.AF_INET), 6: int(socket.AF_INET6)}
IP_FREEBIND, IP_RECVERR, IPV6_RECVERR = 15, 11, 25
BACKLOG = 4096
_STREAM = int(socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
_NO_LINGER = struct.pack("ii", 1, 0)


def listener(family: Family, kind: socket.SocketKind, port: int) -> socket.socket:
    sock = socket.socket(DOMAINS[family], kind | socket.SOCK_NONBLOCK)
    try:
        sock.setsockopt(socket.SOL_IP, IP_FREEBIND, 1)  # The address is only a route, which is added later.
        if kind == socket.SOCK_STREAM:
            _tune_stream(sock)  # Accepted sockets inherit the options.
        else:
            enlarge_buffers(sock)
        sock.bind((RELAY_ADDRESSES[family], port))
        if kind == socket.SOCK_STREAM:
            sock.listen(BACKLOG)
    except OSError as error:
        sock.close()
        raise Unavailable(f"the relay cannot listen on port {port}: {error.strerror}") from None
    return sock


def accept(listening: socket.socket, family: Family) -> tuple[Socket, tuple[str, int]]:
    descriptor, peer = listening._accept()  # type: ignore[attr-defined]
    sock = Socket(DOMAINS[family], _STREAM, 0, descriptor)
    sock.setblocking(False)
    return sock, peer


def outgoing_stream(family: Family) -> Socket:
    sock = Socket(DOMAINS[family], _STREAM)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, RELAY_PRIORITY)
    _tune_stream(sock)
    return sock


def outgoing_datagrams(family: Family) -> Socket:
    """One of family 6 reaches IPv4 too, by mapped addresses. ICMP errors are put in its error queue."""
    sock = Socket(DOMAINS[family], socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_PRIORITY, RELAY_PRIORITY)
    sock.setsockopt(socket.SOL_IP, IP_RECVERR, 1)
    if family == 6:
        sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.setsockopt(socket.IPPROTO_IPV6, IPV6_RECVERR, 1)
    return sock


def _tune_stream(sock: Socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Its port may be bound while earlier connections from it are in TIME_WAIT.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    # A peer that has vanished would otherwise hold its place for ever.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    # The kernel keeps only the latest urgent byte out of band. In line, none can be lost.
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)


def reset_on_close(sock: Socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
