"""Which Events this node posts. What every node sees is left to a few, since thousands may see it at once."""

import asyncio
import contextlib
import time
from collections.abc import Iterable
from zlib import crc32

from vipline.daemon.monitoring.owners import LOOK_SECONDS, Owners
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.runtime.tasks import task_group
from vipline.sources.api import ApiSource
from vipline.sources.api.events import Event
from vipline.tracker import Tracker

_MAX_WAITING = 100
# Only a node whose clients use a dead one notices it, so one speaker would often stay silent.
_SPEAKERS_FOR_A_NODE = 3


class Events(Observer):
    """Without `api`, there is nobody to tell."""

    is_bystander = True

    def __init__(self, api: ApiSource | None, own_node: str, tracker: Tracker) -> None:
        self._api, self._own_node, self._tracker = api, own_node, tracker
        self._waiting: asyncio.Queue[Event] = asyncio.Queue(_MAX_WAITING)
        self._has_synced = asyncio.Event()

    def post(self, event: Event) -> None:
        with contextlib.suppress(asyncio.QueueFull):
            self._waiting.put_nowait(event)

    def synced(self, report: SyncReport) -> None:
        self._has_synced.set()

    def node_died(self, name: str, others: Iterable[str]) -> None:
        speakers = sorted(set(others) - {name}, key=lambda it: crc32(f"{name} {it}".encode(errors="replace")))
        if self._own_node in speakers[:_SPEAKERS_FOR_A_NODE]:
            note = "Neither this node nor its endpoints answer, so they are ejected from Services with health checks"
            self.post(Event("Warning", "NodeSilent", "Eject", note, node=name, is_shared=True))

    async def run(self) -> None:
        await self._has_synced.wait()  # By then the API server is known to answer.
        if self._api:
            async with task_group() as tasks:
                tasks.create_task(self._tell_owners())
                while True:
                    await self._api.post_event(await self._waiting.get())

    async def _tell_owners(self) -> None:
        owners = Owners(self._tracker, self._own_node)
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            for event in owners.due(time.monotonic()):
                self.post(event)
