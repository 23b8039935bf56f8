"""Which Events this node posts. A fault that every node sees is reported by only a few of them."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from zlib import crc32

from vipline.daemon.monitoring.owners import POLL_SECONDS, ProblemReporter
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.runtime.tasks import task_group
from vipline.sources.api import ApiSource
from vipline.sources.api.events import Event
from vipline.tracker import Tracker

_MAX_WAITING = 100
# A dead node is noticed only by nodes whose clients use it, so a single reporter would often miss it.
_REPORTERS_PER_NODE = 3


class Events(Observer):
    """Without `api`, as with manifest files, no Event is posted."""

    is_critical = False

    def __init__(self, api: ApiSource | None, own_node: str, tracker: Tracker) -> None:
        self._api = api
        self._own_node = own_node
        self._tracker = tracker
        self._waiting: asyncio.Queue[Event] = asyncio.Queue(_MAX_WAITING)
        self._has_synced = asyncio.Event()

    def post(self, event: Event) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._waiting.put_nowait(event)

    def synced(self, report: SyncReport) -> None:
        self._has_synced.set()

    def node_died(self, name: str, others: Iterable[str]) -> None:
        reporters = sorted(set(others) - {name}, key=lambda other: crc32(f"{name} {other}".encode(errors="replace")))
        if self._own_node in reporters[:_REPORTERS_PER_NODE]:
            note = "Neither this node nor its endpoints answer, so new connections avoid them"
            self.post(Event("Warning", "NodeSilent", "Eject", note, node=name, is_shared=True))

    async def run(self) -> None:
        await self._has_synced.wait()  # By then the API server is known to answer.
        if self._api:
            async with task_group() as tasks:
                tasks.create_task(self._report_problems())
                while True:
                    await self._api.post_event(await self._waiting.get())

    async def _report_problems(self) -> None:
        reporter = ProblemReporter(self._tracker, self._own_node)
        while True:
            await asyncio.sleep(POLL_SECONDS)
            for event in reporter.due(time.monotonic()):
                self.post(event)
