"""Sharing a limited rate of probes, so that no client, namespace or Service can use up another's part."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator
from typing import NamedTuple

from vipline.runtime.clock import Clock

_BURST_SECONDS = 0.05
# One party may have this share of the open turns, and one of its Services this.
_PARTY_SHARE, _SERVICE_SHARE = 1 / 4, 1 / 16


class Owner(NamedTuple):
    """Whom a probe is charged to."""

    # A client's address, or a namespace.
    party: str
    service: str


class Rations:
    """Parties take turns, and so do the Services of each. A Service with no open turn is bound only by the total."""

    def __init__(self, clock: Clock, *, per_second: float, most_open: int) -> None:
        self._clock, self._per_second, self._most_open = clock, per_second, most_open
        # Both levels are in the order of their turns.
        self._queues: dict[str, dict[Owner, deque[asyncio.Event]]] = {}
        self._open: Counter[Owner | str | None] = Counter()  # by owner, by party, and under None in all
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def turn(self, owner: Owner) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._queues.setdefault(owner.party, {}).setdefault(owner, deque()).append(granted)
        self._changed.set()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._count(owner, -1)
                self._changed.set()
            granted.set()  # `run` passes over a request that has been given up.

    async def run(self) -> None:
        due = -float("inf")
        while True:
            await self._changed.wait()
            self._changed.clear()
            while self._grant_one():
                now = self._clock.now()
                due = max(due, now) + 1 / self._per_second
                if due > now + _BURST_SECONDS:
                    await self._clock.sleep(due - now)

    def _grant_one(self) -> bool:
        while self._open[None] < self._most_open:
            owner = next((it for queues in self._queues.values() for it in queues if self._has_room(it)), None)
            if owner is None:
                break
            if not (granted := self._take(owner)).is_set():
                self._count(owner, 1)
                granted.set()
                return True
        return False

    def _has_room(self, owner: Owner) -> bool:
        own, party = self._open[owner], self._open[owner.party]
        return not own or (own < self._most_open * _SERVICE_SHARE and party < self._most_open * _PARTY_SHARE)

    def _take(self, owner: Owner) -> asyncio.Event:
        """The owner and its party go to the back."""
        queues = self._queues.pop(owner.party)
        queue = queues.pop(owner)
        request = queue.popleft()
        if queue:
            queues[owner] = queue
        if queues:
            self._queues[owner.party] = queues
        return request

    def _count(self, owner: Owner, step: int) -> None:
        for key in owner, owner.party, None:
            self._open[key] += step
            if not self._open[key]:
                del self._open[key]
