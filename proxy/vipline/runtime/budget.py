"""A limit on the CPU time that repeated background work may take."""

import contextlib
import time
from collections.abc import Callable, Iterator


class CpuBudget:
    """A token bucket of CPU seconds. It holds `burst` of them, and refills at `share` of a core.

    Work that has begun always finishes, so the bucket can go into debt. `longest_wait` limits that debt.
    """

    def __init__(
        self, share: float, burst: float, longest_wait: float, now: Callable[[], float] = time.monotonic
    ) -> None:
        self._share = share
        self._burst = burst
        self._longest_wait = longest_wait
        self._now = now
        self._empty_at = -float("inf")

    def seconds_to_wait(self) -> float:
        return max(0.0, self._empty_at - self._now())

    def spend(self, seconds: float) -> None:
        now = self._now()
        empty_at = max(self._empty_at, now - self._burst / self._share) + seconds / self._share
        self._empty_at = min(empty_at, now + self._longest_wait)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        """Charge the time that the calling thread computes in the block, the kernel's work for it included."""
        started = time.thread_time()
        try:
            yield
        finally:
            self.spend(time.thread_time() - started)
