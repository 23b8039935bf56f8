"""One probe of an active health check."""

import asyncio
import contextlib
import socket

import h11

from vipline import __version__
from vipline.kernel.probe import Failure, connect_socket, open_socket, reason_of
from vipline.model import Endpoint
from vipline.resolve.annotations import Check

_MAX_HEAD = 16384
# A server whose answer is cut off logs an error, so this much of a body is read.
_MAX_BODY = 65536


async def probe(namespace: str, target: Endpoint, check: Check) -> Failure | None:
    """OSError means that this node could not make the attempt, which says nothing about the endpoint."""
    with open_socket(namespace, target) as sock:
        deadline = asyncio.get_running_loop().time() + check.timeout
        try:
            async with asyncio.timeout_at(deadline):
                failure = await connect_socket(sock, target)
        except TimeoutError:
            return Failure(f"it gives no answer to a probe in {check.timeout:g} s", is_silence=True)
        return failure if failure or check.kind != "http" else await _get(sock, target, check, deadline)


async def _get(sock: socket.socket, target: Endpoint, check: Check, deadline: float) -> Failure | None:
    """As for the kubelet's probes, a redirect counts as success. It is not followed."""
    http = h11.Connection(h11.CLIENT, _MAX_HEAD)
    try:
        async with asyncio.timeout_at(deadline):
            status = await _status(sock, http, target, check.path)
    except TimeoutError:
        return Failure(f"it gives no HTTP answer to a probe in {check.timeout:g} s", had_connected=True)
    except h11.RemoteProtocolError:
        return Failure("its answer to a probe is not HTTP", had_connected=True)
    except OSError as error:
        return Failure(reason_of(error), had_connected=True)
    with contextlib.suppress(OSError, h11.RemoteProtocolError):
        async with asyncio.timeout_at(deadline):
            size = 0
            while size < _MAX_BODY and isinstance(event := await _next_event(sock, http), h11.Data):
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
        http.receive_data(await asyncio.get_running_loop().sock_recv(sock, _MAX_HEAD))
    return event
