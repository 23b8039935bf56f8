"""One request to stop is enough, whatever else happens in the same turn of the event loop."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from vipline.config.settings import Settings
from vipline.daemon import takeover
from vipline.runtime import tasks as runtime_tasks
from vipline.runtime.tasks import task_group


async def ends_soon(task):
    await asyncio.wait([task], timeout=10)
    return task.done()


@pytest.mark.parametrize("turns", range(8))
def test_the_takeover_stops_as_its_removals_end(monkeypatch, turns):
    async def scenario():
        removed = asyncio.Event()

        async def remove_rules(*_, **__):
            removed.set()
            for _ in range(2):
                await asyncio.sleep(0)
            return []

        monkeypatch.setattr(takeover, "remove_rules", remove_rules)
        monkeypatch.setattr(takeover, "_bundled_in_removal_order", lambda _: None)
        monkeypatch.setattr(takeover.instance, "announce_ready", lambda _: contextlib.nullcontext())
        observer = takeover.Takeover(Settings(), [])
        observer.synced(SimpleNamespace(ruleset=SimpleNamespace(frontends={})))
        running = asyncio.create_task(observer.run())
        await removed.wait()
        for _ in range(turns):
            await asyncio.sleep(0)
        running.cancel()
        assert await ends_soon(running)
        assert running.cancelled()

    asyncio.run(scenario())


async def miss_two_cancellations(started):
    started.set()
    for _ in range(2):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
    await asyncio.Event().wait()


@pytest.mark.parametrize("body_waits", [False, True])
def test_a_group_stops_though_a_task_misses_its_cancellation(monkeypatch, body_waits):
    monkeypatch.setattr(runtime_tasks, "_CANCEL_AGAIN_SECONDS", 0.01)

    async def group(started):
        async with task_group() as tasks:
            tasks.create_task(miss_two_cancellations(started))
            if body_waits:
                await asyncio.Event().wait()

    async def scenario():
        started = asyncio.Event()
        running = asyncio.create_task(group(started))
        await started.wait()
        running.cancel()
        assert await ends_soon(running)
        assert running.cancelled()

    asyncio.run(scenario())


@pytest.mark.timeout(30)
@pytest.mark.parametrize("body_waits", [False, True])
def test_a_failure_ends_the_group_though_a_task_misses_its_cancellation(monkeypatch, body_waits):
    monkeypatch.setattr(runtime_tasks, "_CANCEL_AGAIN_SECONDS", 0.01)

    async def fail(started):
        await started.wait()
        raise LookupError("the task's bug")

    async def scenario():
        started = asyncio.Event()
        async with task_group() as tasks:
            tasks.create_task(miss_two_cancellations(started))
            tasks.create_task(fail(started))
            if body_waits:
                await asyncio.Event().wait()

    with pytest.raises(LookupError, match="the task's bug"):
        asyncio.run(scenario())


def test_a_group_that_is_not_stopped_lets_its_tasks_finish(monkeypatch):
    monkeypatch.setattr(runtime_tasks, "_CANCEL_AGAIN_SECONDS", 0.001)

    async def scenario():
        async with task_group() as tasks:
            slow = tasks.create_task(asyncio.sleep(0.05, "finished"))
        return slow.result()

    assert asyncio.run(scenario()) == "finished"
