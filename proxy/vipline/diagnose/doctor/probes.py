"""Probing endpoints from this node. This module only measures: `classify.py` says what the results mean."""

import asyncio
import socket
import statistics
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Literal, NamedTuple, TypeVar

from vipline.daemon.healthcheck.nodes import NODE_PORTS
from vipline.diagnose.doctor import ping
from vipline.kernel.probe import Failure, connect, tcp_ping
from vipline.model import Endpoint, Protocol

_K = TypeVar("_K")
_T = TypeVar("_T")
Target = tuple[Endpoint, Protocol]

# Long enough for one lost SYN to be sent again.
_CONNECT_SECONDS = 1.5
_REFUSAL_SECONDS = 0.5
_CONCURRENCY = 256
SECONDS = 20
_TIMED_CONNECTIONS = 3
_TCPI_OPTIONS = 5
_TCPI_OPT_TIMESTAMPS = 1
_MAX_FRAME = 9216


# A server that has closed by then did not wait for a request.
_GREETING_SECONDS = 0.3
HANG_SECONDS = 2.0
_MAX_GREETING_BYTES = 65536

# What a server does with a connection on which nothing is sent. It is empty if that was not tried.
Behaviour = Literal["", "serves", "closes", "hangs"]


class Result(NamedTuple):
    failure: Failure | None = None
    seconds: float | None = None
    # The IP packet of a full segment, and the largest that passes. That is None if pings could not tell.
    full_size: int = 0
    passing_size: int | None = None
    behaviour: Behaviour = ""


def each(subjects: Collection[_K], attempt: Callable[[_K], Awaitable[_T]]) -> dict[_K, _T]:
    """Run `attempt` on the subjects concurrently. Those that raise OSError or miss the deadline are left out."""
    results = {}
    remaining = iter(subjects)

    async def work() -> None:
        for subject in remaining:
            with suppress(OSError):
                results[subject] = await attempt(subject)

    async def work_on_all() -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(SECONDS):
                await asyncio.gather(*(work() for _ in range(min(_CONCURRENCY, len(subjects)))))

    asyncio.run(work_on_all())
    return results


async def probe_once(target: Target) -> Result:
    endpoint, protocol = target
    if protocol != "tcp":
        return await _probe_without_tcp(endpoint, protocol)
    started = time.monotonic()
    if isinstance(sock := await connect(endpoint, _CONNECT_SECONDS), Failure):
        return Result(sock)
    with sock:
        return Result(None, time.monotonic() - started, _full_size(sock))


async def probe_server(target: Target) -> Result:
    """Also find out whether a program serves the connection that the kernel has accepted."""
    if target[1] != "tcp":
        return await probe_once(target)
    started = time.monotonic()
    if isinstance(sock := await connect(target[0], _CONNECT_SECONDS), Failure):
        return Result(sock)
    with sock:
        return Result(None, time.monotonic() - started, _full_size(sock), behaviour=await _behaviour(sock))


async def _behaviour(sock: socket.socket) -> Behaviour:
    """This needs no protocol: a live server waits for a request, and closes when it reads the end of its input."""
    loop = asyncio.get_running_loop()
    received = 0
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(_GREETING_SECONDS):
                while received < _MAX_GREETING_BYTES:
                    if not (data := await loop.sock_recv(sock, _MAX_GREETING_BYTES)):
                        return "closes"
                    received += len(data)
        if received:
            return "serves"
        sock.shutdown(socket.SHUT_WR)
    except OSError:
        return "closes"
    try:
        async with asyncio.timeout(HANG_SECONDS):
            with suppress(ConnectionError):
                await loop.sock_recv(sock, 1)
    except TimeoutError:
        return "hangs"
    return "serves"


async def probe_thoroughly(target: Target) -> Result:
    """Also measure the connect time and the path MTU."""
    first = await probe_server(target)
    if first.seconds is None:
        return first
    later = [await probe_once(target) for _ in range(_TIMED_CONNECTIONS - 1)]
    seconds = statistics.median(attempt.seconds or _CONNECT_SECONDS for attempt in (first, *later))
    return first._replace(seconds=seconds, passing_size=await ping.largest_passing(target[0].address, first.full_size))


def _full_size(sock: socket.socket) -> int:
    """The two ends have agreed on the segment's size, so a Pod with a smaller MTU than its node's is no fault."""
    has_timestamps = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 8)[_TCPI_OPTIONS] & _TCPI_OPT_TIMESTAMPS
    headers = (60 if sock.family == socket.AF_INET6 else 40) + 12 * has_timestamps
    return min(sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG) + headers, _MAX_FRAME)


async def _probe_without_tcp(endpoint: Endpoint, protocol: Protocol) -> Result:
    """A UDP server need not reply. But an empty datagram to a closed port gets an error, and a live address pings."""
    if protocol == "udp":
        with socket.socket(socket.AF_INET6 if ":" in endpoint.address else socket.AF_INET, socket.SOCK_DGRAM) as sock:
            sock.setblocking(False)
            try:
                sock.connect((endpoint.address, endpoint.port))
                sock.send(b"")
                async with asyncio.timeout(_REFUSAL_SECONDS):
                    await asyncio.get_running_loop().sock_recv(sock, 1)
            except ConnectionRefusedError:
                return Result(Failure("its port is closed"))
            except OSError:
                pass
            else:
                return Result()
    is_alive = await answers(endpoint.address, [endpoint.port])
    return Result() if is_alive else Result(Failure("its address answers neither TCP nor a ping", is_silence=True))


async def answers(address: str, ports: Collection[int] = NODE_PORTS) -> bool:
    """Whether the address answers a ping or a SYN, even with a refusal."""

    async def answers_syn(port: int) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONNECT_SECONDS):
                return await tcp_ping("", Endpoint(address, port))
        return False

    with suppress(OSError):
        if await ping.answered_sizes(address, {ping.SMALL}):
            return True
    return any(await asyncio.gather(*map(answers_syn, ports)))
