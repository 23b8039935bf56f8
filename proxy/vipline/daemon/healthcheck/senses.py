"""All that health checks can learn from outside the process. Tests put a made-up network in its place."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from vipline.kernel.probe import Failure
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.runtime.clock import Clock
from vipline.runtime.tasks import task_group

Attempt = Callable[[], Awaitable[bool]]
# A port that is seldom open. Its refusal shows life where the endpoint's own port has a full backlog.
CLOSED_PORT = 9
_JITTER = 0.1


class Answered(NamedTuple):
    """One flow that an address has answered."""

    is_datagram: bool
    port: int
    # A number that was not in an earlier listing is a new flow.
    number: int


class Senses(Protocol):
    clock: Clock

    async def probe(self, target: Endpoint, check: Check) -> Failure | None: ...

    async def knock(self, target: Endpoint) -> bool:
        """Whether the address itself answers. It may wait for ever, and raises OSError for a fault of this node."""

    async def answered(self, addresses: Collection[str]) -> frozenset[Answered]:
        """The tracked flows that any of them has answered."""

    async def has_connections(self, address: str) -> bool: ...

    async def overhear(self, addresses: Collection[str], seconds: float) -> bool:
        """Whether an open connection to any of them makes progress in that time."""

    def gateway_to(self, address: str) -> str | None: ...


async def any_answers(attempts: Iterable[Attempt], clock: Clock, *, gap: float, patience: float) -> bool:
    """Start the attempts `gap` apart until one succeeds, and give the last `patience` more.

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
        if running:
            await clock.wait(answered, patience)
        for task in running:
            task.cancel()
    return answered.is_set()


async def glance(senses: Senses, targets: Sequence[Endpoint]) -> bool:
    """One knock at each, in a quarter of a second. A healthy first target costs one connection."""
    knocks = [partial(senses.knock, it) for it in targets]
    return await any_answers(knocks, senses.clock, gap=0.1 / max(len(knocks), 1), patience=0.15)


async def insist(senses: Senses, targets: Sequence[Endpoint]) -> bool:
    """Two knocks at each, over a second, so that no lost packet decides."""
    knocks = [partial(senses.knock, it) for it in (*targets, *targets)]
    return await any_answers(knocks, senses.clock, gap=0.7 / max(len(knocks), 1), patience=0.3)


def jittered(seconds: float) -> float:
    return seconds * random.uniform(1 - _JITTER, 1 + _JITTER)
