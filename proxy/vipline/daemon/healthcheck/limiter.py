"""Sharing a limited rate of probes, so that no namespace or Service can use up another's part."""

import asyncio
import contextlib
from collections import Counter, deque
from collections.abc import AsyncIterator

from vipline.runtime.clock import Clock

_BURST_SECONDS = 0.05
# The shares of the rate, and of the permits that may be held at once, that a namespace and a Service may have.
NAMESPACE_SHARE, SERVICE_SHARE = 1 / 4, 1 / 10
_NODE = ""


def _accounts(service: str) -> tuple[tuple[str, float], ...]:
    return (service, SERVICE_SHARE), (service.partition("/")[0], NAMESPACE_SHARE), (_NODE, 1.0)


class FairLimiter:
    """Waiting Services are served in round robin."""

    def __init__(self, clock: Clock, per_second: float, max_held: int) -> None:
        self._clock = clock
        self._per_second = per_second
        self._max_held = max_held
        self._queues: dict[str, deque[asyncio.Event]] = {}
        # These two tables have an entry for each Service, for each namespace, and for the node.
        self._held: Counter[str] = Counter()
        self._paid_until: dict[str, float] = {}
        self._changed = asyncio.Event()

    @contextlib.asynccontextmanager
    async def permit(self, service: str) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._queues.setdefault(service, deque()).append(granted)
        self._changed.set()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._count(service, -1)
                self._changed.set()
            granted.set()  # `run` passes over a request that has been cancelled.

    async def run(self) -> None:
        while True:
            await self._clock.wait(self._changed, _BURST_SECONDS / 2 if self._queues else None)
            self._changed.clear()
            now = self._clock.now()
            self._paid_until = {account: until for account, until in self._paid_until.items() if until > now}
            while ready := [service for service in self._queues if self._has_room(service, now)]:
                for service in ready:
                    if self._has_room(service, now):
                        self._grant(service, now)
            if self._queues:  # Under load, one pass serves many requests.
                await self._clock.sleep(_BURST_SECONDS / 2)

    def _has_room(self, service: str, now: float) -> bool:
        for account, share in _accounts(service):
            if self._paid_until.get(account, now) > now + _BURST_SECONDS:
                return False
            # A Service that holds no permit is not kept waiting by the hung probes of its namespace.
            if self._held[account] >= self._max_held * share and (account == _NODE or self._held[service]):
                return False
        return True

    def _grant(self, service: str, now: float) -> None:
        queue = self._queues.pop(service)
        granted = queue.popleft()
        if queue:
            self._queues[service] = queue
        if not granted.is_set():
            granted.set()
            self._count(service, 1)
            for account, share in _accounts(service):
                self._paid_until[account] = self._paid_until.get(account, now) + 1 / (self._per_second * share)

    def _count(self, service: str, step: int) -> None:
        for account, _ in _accounts(service):
            self._held[account] += step
            if not self._held[account]:
                del self._held[account]
