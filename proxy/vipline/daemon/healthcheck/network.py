"""All that health checks ask of the network. Tests put a simulated one in its place."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Protocol

from vipline.kernel.probe import Failure
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.runtime.clock import Clock
from vipline.runtime.tasks import task_group

Attempt = Callable[[], Awaitable[bool]]
# A port that is seldom open. Its refusal shows life where the endpoint's own port has a full backlog.
CLOSED_PORT = 9


class Network(Protocol):
    """OSError means that this node could not make the attempt, which says nothing about the target."""

    clock: Clock

    async def probe(self, target: Endpoint, check: Check) -> Failure | None: ...

    async def ping(self, target: Endpoint) -> bool:
        """Whether a SYN is answered, even with a refusal or a reject. The caller sets the deadline."""

    async def refuses_datagram(self, target: Endpoint) -> bool: ...

    def gateway_to(self, address: str) -> str | None: ...


async def any_answers(attempts: Iterable[Attempt], clock: Clock, *, gap: float, patience: float) -> bool:
    """Start the attempts `gap` seconds apart until one succeeds, and give the last `patience` more.

    Each wait begins when the one before has ended, so a stall of this process cannot time them all out.
    """
    answered = asyncio.Event()

    async def make(attempt: Attempt) -> None:
        if await attempt():
            answered.set()

    async with task_group() as tasks:
        running = []
        for attempt in attempts:
            running.append(tasks.create_task(make(attempt)))
            await clock.wait(answered, gap)
            if answered.is_set():
                break
        for _ in range(2 if running else 0):
            await clock.wait(answered, patience / 2)
        for task in running:
            task.cancel()
    return answered.is_set()


async def ping_briefly(network: Network, targets: Sequence[Endpoint]) -> bool:
    """Most suspects are alive and near, and this spares them the full round of probes. A false result means little."""
    pings = [partial(network.ping, target) for target in targets]
    return await any_answers(pings, network.clock, gap=0.02, patience=0.1)


async def ping_any(network: Network, targets: Sequence[Endpoint]) -> bool:
    """Ping each target twice within a second, so that no lost packet decides. A live first target costs one SYN."""
    pings = [partial(network.ping, target) for target in (*targets, *targets)]
    return await any_answers(pings, network.clock, gap=0.5 / max(len(pings), 1), patience=0.5)


def jittered(seconds: float) -> float:
    return seconds * random.uniform(0.9, 1.1)
