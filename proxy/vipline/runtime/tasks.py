"""Tasks that live and die together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")

# Longer than a task's own clean-up, which a second cancellation would cut short.
_CANCEL_AGAIN_SECONDS = 2.0


class Tasks:
    def __init__(self, group: asyncio.TaskGroup) -> None:
        self._group = group
        self._running: set[asyncio.Task[Any]] = set()

    def create_task(self, coroutine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = self._group.create_task(coroutine)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def wait(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def keep_cancelling(self) -> None:
        """asyncio cancels a task once, and a task can miss that and run on, so that the process never stops.

        It happens when a group of the task's own fails in the same turn, and inside libraries that await what they
        have cancelled, as aiohappyeyeballs does.
        """

        def cancel_again() -> None:
            for task in self._running:
                task.cancel()
            self.keep_cancelling()

        if self._running:
            asyncio.get_running_loop().call_later(_CANCEL_AGAIN_SECONDS, cancel_again)


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[Tasks]:
    """A `TaskGroup` that raises its first failure as it is, so that callers can catch it by its type."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = Tasks(group)
            try:
                yield tasks
                # The group would wait too, but a cancellation that came then would not be seen here.
                await tasks.wait()
            finally:
                tasks.keep_cancelling()
    except ExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__
