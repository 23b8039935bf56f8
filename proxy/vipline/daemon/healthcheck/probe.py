"""One probe of an active health check."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator

import h11

from vipline import __version__
from vipline.kernel.probe import Failure, connect_socket, open_socket, reason_of
from vipline.model import Endpoint
from vipline.resolve.annotations import Check

_MAX_HEAD = 16384
# A server whose answer is cut off logs an error, so this much of a body is read.
_MAX_BODY = 65536
_TIMEOUT_STEPS = 4


async def probe(namespace: str, target: Endpoint, check: Check) -> Failure | None:
    """OSError means that this node could not make the attempt, which says nothing about the endpoint."""
    with open_socket(namespace, target) as sock:
        return await probe_with(sock, target, check)


async def probe_with(sock: socket.socket, target: Endpoint, check: Check) -> Failure | None:
    """As for the kubelet's probes, a redirect counts as success. It is not followed."""
    http = h11.Connection(h11.CLIENT, _MAX_HEAD)
    status = None
    has_connected = False
    try:
        async with _timeout(check.timeout):
            failure = await connect_socket(sock, target)
            if failure or check.kind != "http":
                return failure
            has_connected = True
            status = await _status(sock, http, target, check)
            size = 0
            while size < _MAX_BODY and isinstance(event := await _next_event(sock, http), h11.Data):
                size += len(event.data)
    except TimeoutError:
        reason = f"it gives no {'HTTP ' * has_connected}answer to a probe in {check.timeout:g} s"
    except h11.RemoteProtocolError:
        reason = "its answer to a probe is not HTTP"
    except OSError as error:
        if not has_connected:
            raise
        reason = reason_of(error)
    if status is None:
        return Failure(reason, had_connected=has_connected, is_silence=not has_connected)
    return None if status < 400 else Failure(f"it answers a probe with status {status}", had_connected=True)


@contextlib.asynccontextmanager
async def _timeout(seconds: float) -> AsyncIterator[None]:
    """The time is counted in steps, so that a stall of this process uses up only one, and fails no probe."""
    loop = asyncio.get_running_loop()
    timer: asyncio.Handle
    async with asyncio.timeout(None) as timeout:

        def step(steps_left: int) -> None:
            nonlocal timer
            if steps_left:
                timer = loop.call_later(seconds / _TIMEOUT_STEPS, step, steps_left - 1)
            else:
                timeout.reschedule(loop.time())

        timer = loop.call_soon(step, _TIMEOUT_STEPS)
        try:
            yield
        finally:
            timer.cancel()


async def _status(sock: socket.socket, http: h11.Connection, target: Endpoint, check: Check) -> int:
    headers = [("Host", check.host or str(target)), ("User-Agent", f"vipline/{__version__}"), ("Connection", "close")]
    request = http.send(h11.Request(method="GET", target=check.path, headers=headers)) or b""
    await asyncio.get_running_loop().sock_sendall(sock, request)
    for _ in range(8):  # An endless stream of interim responses would cost us a core until the timeout.
        if isinstance(event := await _next_event(sock, http), h11.Response):
            return event.status_code
    raise h11.RemoteProtocolError("there is no final response")


async def _next_event(sock: socket.socket, http: h11.Connection) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await asyncio.get_running_loop().sock_recv(sock, _MAX_HEAD))
    return event
