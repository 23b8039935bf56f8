"""Connecting to an address to learn whether it answers, and telling a refusal from silence."""

import asyncio
import contextlib
import errno
import os
import socket
from typing import NamedTuple

from vipline.addresses import pack
from vipline.kernel import netns
from vipline.model import Endpoint

_OUR_OWN_FAULTS = errno.EADDRNOTAVAIL, errno.EADDRINUSE, errno.EAGAIN, errno.ENOBUFS, errno.ENOMEM
_IP_RECVERR, _IPV6_RECVERR = 11, 25
# `struct sock_extended_err` is followed by the `sockaddr` of whoever sent the ICMP error.
_ICMP_TYPE_AND_CODE = slice(5, 7)
_OFFENDER = {socket.AF_INET: slice(20, 24), socket.AF_INET6: slice(24, 40)}
# Destination unreachable: the port, or administratively prohibited. A live host's firewall says these.
_ICMP_REFUSALS = {socket.AF_INET: (b"\3\3", b"\3\x09", b"\3\x0a", b"\3\x0d"), socket.AF_INET6: (b"\1\4", b"\1\1")}


class Failure(NamedTuple):
    reason: str
    # Without a connection, the cause may be a NetworkPolicy that stops this node's probes alone.
    had_connected: bool = False
    # Nothing came from the address itself. A router's error, a missing route and a failed ARP are all silence.
    is_silence: bool = False
    # An ICMP error rejected the SYN. That is a firewall's or a NetworkPolicy's doing: a closed port sends a reset.
    is_icmp_reject: bool = False


async def connect(target: Endpoint, seconds: float) -> socket.socket | Failure:
    """From this thread's namespace. The caller closes the socket. OSError is as for `probe`."""
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(open_socket("", target))
        try:
            async with asyncio.timeout(seconds):
                failure = await connect_socket(sock, target)
        except TimeoutError:
            failure = Failure(f"it gives no answer to a probe in {seconds:g} s", is_silence=True)
        if failure is None:
            stack.pop_all()
        return failure or sock


async def tcp_ping(namespace: str, target: Endpoint) -> bool:
    """Whether the address answers, be it with a refusal. The caller sets the deadline. OSError is as for `probe`."""
    with open_socket(namespace, target) as sock:
        failure = await connect_socket(sock, target)
    return failure is None or not failure.is_silence


def open_socket(namespace: str, target: Endpoint) -> socket.socket:
    is_ipv6 = ":" in target.address
    with netns.inside(namespace):
        sock = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    sock.setblocking(False)
    sock.setsockopt(*(socket.IPPROTO_IPV6, _IPV6_RECVERR) if is_ipv6 else (socket.IPPROTO_IP, _IP_RECVERR), 1)
    return sock


async def connect_socket(sock: socket.socket, target: Endpoint) -> Failure | None:
    try:
        await asyncio.get_running_loop().sock_connect(sock, (target.address, target.port))
    except OSError as error:
        if error.errno in _OUR_OWN_FAULTS:
            raise
        return _connect_failure(sock, target, error)
    return None


def _connect_failure(sock: socket.socket, target: Endpoint, error: OSError) -> Failure:
    """The errno is the same for the endpoint's reset and for a router's "port unreachable"."""
    try:
        _, ((_, _, icmp), *_), _, _ = sock.recvmsg(0, 256, socket.MSG_ERRQUEUE)
    except (OSError, ValueError):
        return Failure(reason_of(error), is_silence=error.errno not in (errno.ECONNREFUSED, errno.ECONNRESET))
    is_refusal = icmp[_ICMP_TYPE_AND_CODE] in _ICMP_REFUSALS[sock.family]
    is_from_target = icmp[_OFFENDER[sock.family]] == pack(target.address)
    return Failure(reason_of(error), is_silence=not (is_refusal and is_from_target), is_icmp_reject=is_refusal)


def reason_of(error: OSError) -> str:
    return f"a probe failed: {os.strerror(error.errno or 0)}"
