"""The relay's event loop: epoll, timers, and calls from other threads.

asyncio's `add_reader` costs several system calls and objects for each socket, which was a large part of a short
connection's cost. It also gives up on a socket that reports EPOLLERR, which is how UDP announces an ICMP error.
"""

import heapq
import itertools
import logging
import os
import select
import time
from collections import deque
from collections.abc import Callable

log = logging.getLogger(__name__)

# Called with the epoll events. They can be stale, if its descriptor was closed and reused in the same round.
Handler = Callable[[int], object]
Call = Callable[[], object]

_MAX_EVENTS = 256


class Poller:
    """Only `call_from_thread` may be used from another thread than the one in `run`."""

    def __init__(self) -> None:
        # How many descriptors are ready in this round.
        self.ready_count = 0
        self._epoll = select.epoll()
        self._handlers: dict[int, Handler] = {}
        self._timers: list[tuple[float, int, Call]] = []
        self._serial = itertools.count()
        self._calls: deque[Call] = deque()
        self._is_stopped = False
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self.watch(self._wakeup, select.EPOLLIN, self._make_calls)

    def watch(self, descriptor: int, events: int, handler: Handler) -> None:
        """Wait for these events, in place of any earlier ones. With none, not even an error is reported."""
        if not events:
            self.forget(descriptor)
            return
        if descriptor in self._handlers:
            self._epoll.modify(descriptor, events)
        else:
            self._epoll.register(descriptor, events)
        self._handlers[descriptor] = handler

    def forget(self, descriptor: int) -> None:
        """Call it before closing a descriptor.

        Closing alone would not do: a child process that is being started holds a copy, which keeps it in the epoll set.
        """
        if self._handlers.pop(descriptor, None):
            self._epoll.unregister(descriptor)

    def call_later(self, seconds: float, call: Call) -> None:
        """A timer cannot be cancelled, so `call` has to check that it is still needed."""
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._serial), call))

    def call_from_thread(self, call: Call) -> None:
        self._calls.append(call)
        os.eventfd_write(self._wakeup, 1)

    def _make_calls(self, _events: int) -> None:
        os.eventfd_read(self._wakeup)
        while self._calls:
            self.call_later(0, self._calls.popleft())

    def stop(self) -> None:
        self._is_stopped = True

    def close(self) -> None:
        self._epoll.close()
        os.close(self._wakeup)

    def run(self) -> None:
        while not self._is_stopped:
            try:
                self._run_until_stopped()
            except Exception:
                # One connection's fault must not end all the others. What was ready is reported again.
                log.exception("this is a bug in the relay: please report it")

    def _run_until_stopped(self) -> None:
        timers = self._timers
        handlers = self._handlers
        poll = self._epoll.poll
        while not self._is_stopped:
            timeout = timers[0][0] - time.monotonic() if timers else None
            if timeout is not None and timeout <= 0:
                now = time.monotonic()
                while timers and timers[0][0] <= now:
                    heapq.heappop(timers)[2]()
                timeout = 0
            ready = poll(timeout, _MAX_EVENTS)
            self.ready_count = len(ready)
            for descriptor, events in ready:
                if handler := handlers.get(descriptor):
                    handler(events)
