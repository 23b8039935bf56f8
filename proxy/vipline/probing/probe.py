"""One probe of one endpoint, from the network namespace that is served."""

import asyncio
import contextlib
import errno
import os
import socket
from typing import NamedTuple

import h11

from vipline import __version__
from vipline.addresses import pack
from vipline.kernel import netns
from vipline.model import Endpoint
from vipline.resolve.annotations import Check

_LONGEST_HEAD = 16384
# A server whose answer is cut off logs an error, so this much of a body is read.
_LONGEST_BODY = 65536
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


async def probe(namespace: str, target: Endpoint, check: Check) -> Failure | None:
    """OSError means that this node could not make the attempt, which says nothing about the endpoint."""
    with _open(namespace, target) as sock:
        deadline = asyncio.get_running_loop().time() + check.timeout
        try:
            async with asyncio.timeout_at(deadline):
                failure = await _connect(sock, target)
        except TimeoutError:
            return Failure(f"it gives no answer to a probe in {check.timeout:g} s", is_silence=True)
        return failure if failure or check.kind != "http" else await _get(sock, target, check, deadline)


async def connect(target: Endpoint, seconds: float) -> socket.socket | Failure:
    """From this thread's namespace. The caller closes the socket. OSError is as for `probe`."""
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(_open("", target))
        try:
            async with asyncio.timeout(seconds):
                failure = await _connect(sock, target)
        except TimeoutError:
            failure = Failure(f"it gives no answer to a probe in {seconds:g} s", is_silence=True)
        if failure is None:
            stack.pop_all()
        return failure or sock


async def knock(namespace: str, target: Endpoint) -> bool:
    """Whether the address answers, be it with a refusal. The caller sets the deadline. OSError is as for `probe`."""
    with _open(namespace, target) as sock:
        failure = await _connect(sock, target)
    return failure is None or not failure.is_silence


def _open(namespace: str, target: Endpoint) -> socket.socket:
    is_ipv6 = ":" in target.address
    with netns.inside(namespace):
        sock = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    sock.setblocking(False)
    sock.setsockopt(*(socket.IPPROTO_IPV6, _IPV6_RECVERR) if is_ipv6 else (socket.IPPROTO_IP, _IP_RECVERR), 1)
    return sock


async def _connect(sock: socket.socket, target: Endpoint) -> Failure | None:
    try:
        await asyncio.get_running_loop().sock_connect(sock, (target.address, target.port))
    except OSError as error:
        if error.errno in _OUR_OWN_FAULTS:
            raise
        return Failure(_reason(error), is_silence=not _is_own_refusal(sock, target, error))
    return None


def _is_own_refusal(sock: socket.socket, target: Endpoint, error: OSError) -> bool:
    """The errno is the same for the endpoint's reset and for a router's "port unreachable"."""
    try:
        _, ((_, _, icmp), *_), _, _ = sock.recvmsg(0, 256, socket.MSG_ERRQUEUE)
    except (OSError, ValueError):
        return error.errno in (errno.ECONNREFUSED, errno.ECONNRESET)
    is_refusal = icmp[_ICMP_TYPE_AND_CODE] in _ICMP_REFUSALS[sock.family]
    return is_refusal and icmp[_OFFENDER[sock.family]] == pack(target.address)


def _reason(error: OSError) -> str:
    return f"a probe failed: {os.strerror(error.errno or 0)}"


async def _get(sock: socket.socket, target: Endpoint, check: Check, deadline: float) -> Failure | None:
    """As for the kubelet's probes, a redirect counts as success. It is not followed."""
    http = h11.Connection(h11.CLIENT, _LONGEST_HEAD)
    try:
        async with asyncio.timeout_at(deadline):
            status = await _status(sock, http, target, check.path)
    except TimeoutError:
        return Failure(f"it gives no HTTP answer to a probe in {check.timeout:g} s", had_connected=True)
    except h11.RemoteProtocolError:
        return Failure("its answer to a probe is not HTTP", had_connected=True)
    except OSError as error:
        return Failure(_reason(error), had_connected=True)
    with contextlib.suppress(OSError, h11.RemoteProtocolError):
        async with asyncio.timeout_at(deadline):
            size = 0
            while size < _LONGEST_BODY and isinstance(event := await _next_event(sock, http), h11.Data):
                size += len(event.data)
    return None if status < 400 else Failure(f"it answers a probe with status {status}", had_connected=True)


async def _status(sock: socket.socket, http: h11.Connection, target: Endpoint, path: str) -> int:
    headers = [("Host", str(target)), ("User-Agent", f"vipline/{__version__}"), ("Connection", "close")]
    request = http.send(h11.Request(method="GET", target=path, headers=headers)) or b""
    await asyncio.get_running_loop().sock_sendall(sock, request)
    for _ in range(8):  # An endless stream of interim responses would cost us a core until the timeout.
        if isinstance(event := await _next_event(sock, http), h11.Response):
            return event.status_code
    raise h11.RemoteProtocolError("there is no final response")


async def _next_event(sock: socket.socket, http: h11.Connection) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await asyncio.get_running_loop().sock_recv(sock, _LONGEST_HEAD))
    return event
