"""A backend whose kernel is a dict, and a sync loop around it whose time passes only when a test says so."""

import asyncio
import contextlib
import functools
import threading
from dataclasses import dataclass

from support.tracking import feed, settings
from vipline.backend import Backend, Line, Plan, Snapshot, WriteFailed
from vipline.daemon.sync.loop import SyncLoop
from vipline.daemon.sync.observer import Observer
from vipline.runtime.clock import Clock
from vipline.runtime.worker import Worker
from vipline.startup import tracker_for


@dataclass
class MemorySnapshot(Snapshot):
    frontends: dict

    def frontend_keys(self):
        return self.frontends


@dataclass
class Writes(Plan):
    frontends: dict  # None deletes one.

    def lines(self):
        return (
            Line(frontend and frontend.service, "+" if frontend else "-", str(key))
            for key, frontend in sorted(self.frontends.items())
        )


class MemoryBackend(Backend):
    """Each exception in `failures` fails one write. A frontend in `refused` fails every write that has it."""

    def __init__(self, settings):
        super().__init__(settings)
        self.kernel = {}
        self.failures = []
        self.refused = set()
        self.was_edited = False
        self.calls = []
        self.threads = set()

    def _called(self, name):
        self.calls.append(name)
        self.threads.add(threading.current_thread().name)

    def read(self):
        self._called("read")
        self.was_edited = False
        return MemorySnapshot(dict(self.kernel))

    def plan(self, desired, actual):
        self._called("plan")
        old = actual.frontends if actual else {}
        new = desired.frontends
        return Writes({key: new.get(key) for key in old.keys() | new.keys() if old.get(key) != new.get(key)})

    def plan_changes(self, desired, changes):
        self._called("plan_changes")
        return Writes({change.key: change.new for change in changes})

    def apply(self, plan):
        self._called("apply")
        if plan and self.failures:
            raise self.failures.pop(0)
        if culprits := [key for key in self.refused if plan.frontends.get(key)]:
            raise WriteFailed("too big", culprits)
        self.kernel = {key: frontend for key, frontend in (self.kernel | plan.frontends).items() if frontend}

    def drifted(self):
        self._called("drifted")
        return self.was_edited

    def flow_targets(self, frontend):
        self.threads.add(threading.current_thread().name)
        return frontend.serving

    def cleanup(self):
        self.kernel = {}


class ManualClock(Clock):
    """It serves one waiter, the sync loop. `sleeps` lists the backoffs and pauses that the loop asked for."""

    def __init__(self):
        self.time = 1000.0
        self.sleeps = []
        self._waiting_for = None

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.sleeps.append(seconds)
        await self.wait(asyncio.Event(), seconds)

    async def wait(self, event, seconds):
        self._waiting_for = event, self.time + seconds
        while not self._is_due():  # noqa: ASYNC110
            await asyncio.sleep(0)
        self._waiting_for = None

    def _is_due(self):
        return self._waiting_for[0].is_set() or self.time >= self._waiting_for[1]

    async def advance(self, seconds=0):
        """Returns when the loop has done all that falls due in that time, and waits again."""
        end = self.time + seconds
        async with asyncio.timeout(20):
            while True:
                while self._waiting_for is None or self._is_due():  # noqa: ASYNC110
                    await asyncio.sleep(0)
                if self.time >= end:
                    return
                self.time = min(end, self._waiting_for[1])


class Running(Observer):
    def __init__(self, chosen):
        self.backend = MemoryBackend(chosen)
        self.clock = ManualClock()
        self.tracker = tracker_for(chosen, self.backend)
        self.reports = []
        self.errors = []

    def synced(self, report):
        self.reports.append(report)

    def failed(self, error, seconds):
        self.errors.append(str(error))

    async def put(self, *objects, is_present=True):
        for obj in objects:
            feed(self.tracker, obj, is_present)
        await self.clock.advance()


@contextlib.asynccontextmanager
async def running(*objects, **fields):
    chosen = settings(**fields)
    rig = Running(chosen)
    async with Worker("kernel") as worker:
        task = asyncio.create_task(SyncLoop(chosen, rig.tracker, rig.backend, worker, [rig], clock=rig.clock).run())
        try:
            await rig.put(*objects)
            yield rig
        finally:
            task.cancel()


def on_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))
