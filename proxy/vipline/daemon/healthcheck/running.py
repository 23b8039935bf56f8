"""The checker, joined to the kernel and the tracker."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Collection

from vipline.config.settings import Settings
from vipline.daemon.conntrack import ejections
from vipline.daemon.conntrack.resets import Resetter
from vipline.daemon.healthcheck.checker import Checker, Outputs
from vipline.daemon.healthcheck.network import Network
from vipline.daemon.healthcheck.nodes import Api
from vipline.daemon.healthcheck.roster import Roster
from vipline.daemon.sync.observer import SyncReport
from vipline.kernel import netns
from vipline.resolve.health import Unhealthy
from vipline.runtime import descriptors
from vipline.runtime.tasks import Tasks, task_group
from vipline.runtime.worker import Worker
from vipline.tracker import Tracker

# Called with a node's name, and those of all nodes that have endpoints of checked Services.
NodeDied = Callable[[str, list[str]], None]


class RunningChecks:
    def __init__(
        self, settings: Settings, tracker: Tracker, api: Api | None, node_died: NodeDied, worker: Worker, tasks: Tasks
    ) -> None:
        self.unhealthy: dict[str, Unhealthy] = {}
        self._tracker, self._worker, self._roster = tracker, worker, Roster(settings.node_name)
        self._network, self._resetter = Network(settings.netns, worker, tasks), Resetter(worker)
        self._changed = asyncio.Event()
        outputs = Outputs(self._set_unhealthy, self._list_connections, lambda it: node_died(it, self._roster.nodes()))
        self.checker = Checker(self._roster, self._network, api, outputs, tasks, descriptors.for_probes())
        tasks.create_task(self._resetter.run())

    async def recall(self) -> ejections.Marks:
        marks = ejections.Marks()
        recalled = await self._worker.call(marks.recall, self._tracker.newly_checked())
        for service, unhealthy in recalled.items():
            self._set_unhealthy(service, unhealthy)
        self.checker.recall(recalled)
        return marks

    async def keep_marks(self, marks: ejections.Marks) -> None:
        while True:
            await self._network.clock.wait(self._changed, ejections.RENEWAL_SECONDS)
            self._changed.clear()
            await self._worker.call(marks.write, dict(self.unhealthy))
            self._resetter.keep_only({it.address for unhealthy in self.unhealthy.values() for it in unhealthy})
            await self._network.clock.sleep(0.1)

    def synced(self, report: SyncReport) -> None:
        if report.ruleset.host:
            self._roster.host_addresses = report.ruleset.host.addresses
        for service, probes in report.probes.items():
            self.checker.update(service, probes)
        if any(new and new.dead_addresses for _, new in report.changes):
            self._resetter.follow(report.ruleset)

    def _set_unhealthy(self, service: str, unhealthy: Unhealthy) -> None:
        if unhealthy != self.unhealthy.pop(service, {}):
            self._tracker.set_unhealthy(service, unhealthy)
            self._changed.set()
        if unhealthy:
            self.unhealthy[service] = unhealthy

    async def _list_connections(self, addresses: Collection[str]) -> None:
        """IPVS deletes their entries with the real server, so they are listed before the rules change."""
        self._resetter.expect(await self._network.connections.about(addresses))


@contextlib.asynccontextmanager
async def running_checks(
    settings: Settings, tracker: Tracker, api: Api | None, node_died: NodeDied
) -> AsyncIterator[RunningChecks]:
    async with Worker("probing") as worker, task_group() as tasks:
        await worker.call(netns.enter, settings.netns)
        checks = RunningChecks(settings, tracker, api, node_died, worker, tasks)
        tasks.create_task(checks.keep_marks(await checks.recall()))
        yield checks
