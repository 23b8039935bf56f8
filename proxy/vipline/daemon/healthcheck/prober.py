"""Health checks as the sync loop meets them: it says what to check, and the tracker hears the verdicts."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from vipline.backend import Observations, Sign
from vipline.config.settings import Settings
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.model import Endpoint
from vipline.tracker import Tracker

if TYPE_CHECKING:
    from vipline.daemon.healthcheck.nodes import Api
    from vipline.daemon.healthcheck.running import RunningChecks


class Prober(Observer):
    """Most proxies never probe, so the checks' modules and thread are started by the first Service that has one.

    `delete_waiting` is given the endpoints that have just been ejected, once no rule leads to them.
    """

    def __init__(
        self,
        settings: Settings,
        tracker: Tracker,
        api: "Api | None",
        delete_waiting: Callable[[Iterable[Endpoint]], None],
        node_died: Callable[[str, list[str]], None],
    ) -> None:
        self._settings, self._tracker, self._api = settings, tracker, api
        self._delete_waiting, self._node_died = delete_waiting, node_died
        self._checks: RunningChecks | None = None
        self._needed, self._started = asyncio.Event(), asyncio.Event()

    async def prepare(self) -> None:
        """Await it before each sync. The first that has a check waits for the verdicts from before a restart."""
        if not self._checks and not self._settings.once and self._tracker.newly_checked():
            self._needed.set()
            await self._started.wait()

    async def run(self) -> None:
        await self._needed.wait()
        from vipline.daemon.healthcheck.running import running_checks

        async with running_checks(self._settings, self._tracker, self._api, self._node_died) as self._checks:
            self._started.set()
            await asyncio.Future()

    def synced(self, report: SyncReport) -> None:
        if not self._checks:
            return
        for old, new in report.changes if self._checks.unhealthy else ():
            if old and new and (unhealthy := self._checks.unhealthy.get(new.service)):
                addresses = {target.address for target in unhealthy}
                self._delete_waiting(it for it in set(old.serving) - set(new.serving) if it.address in addresses)
        self._checks.synced(report)

    def observed(self, observations: Observations) -> None:
        if self._checks:
            self._checks.checker.notice([*observations.signs, *(Sign(it.address) for it in observations.unanswered)])
