"""The sync loop's observer for health checks: it takes in the backend's evidence, and gives verdicts to the tracker."""

import asyncio
import logging
from collections.abc import Collection, Iterator, Sequence, Set
from operator import methodcaller

from vipline.backend import Observations, WaitingSyn
from vipline.config.settings import Settings
from vipline.daemon.healthcheck import ejections
from vipline.daemon.healthcheck.checker import Checker, Outputs
from vipline.daemon.healthcheck.flows import Flows
from vipline.daemon.healthcheck.members import TrackedMembers
from vipline.daemon.healthcheck.nodes import Api
from vipline.daemon.healthcheck.resets import Resetter
from vipline.daemon.healthcheck.sockets import SocketNetwork
from vipline.daemon.sync.observer import Observer, SyncReport, notify
from vipline.kernel import netns
from vipline.model import Endpoint, Forward, FrontendKey, Ruleset, match_frontend
from vipline.resolve.health import Unhealthy
from vipline.runtime import descriptors
from vipline.runtime.tasks import task_group
from vipline.runtime.worker import Worker
from vipline.tracker import Tracker

log = logging.getLogger(__name__)

# A rollout is no incident, so retries and steering are summed up in one line at most this often.
_SUMMARY_SECONDS = 300.0


class HealthChecks(Observer):
    """`observers` are told of dead nodes, and of the retries that the daemon makes."""

    def __init__(self, settings: Settings, tracker: Tracker, api: Api | None, observers: Sequence[Observer]) -> None:
        self._settings = settings
        self._tracker = tracker
        self._api = api
        self._observers = observers
        self._members = TrackedMembers(tracker, from_files=api is None)
        self._worker = Worker("healthcheck")
        self._flows = Flows(self._worker)
        self._resetter = Resetter(self._worker)
        self._markers = ejections.EjectionMarkers()
        self._network = SocketNetwork(settings.netns, self._flows.probe_ended)
        self._checker: Checker | None = None
        self._ruleset = Ruleset({}, {})
        self._unhealthy: dict[str, Unhealthy] = {}
        self._waiting_syns: Collection[WaitingSyn] = ()
        self._started, self._verdicts_changed, self._has_waiting_syns = (asyncio.Event() for _ in range(3))
        self._has_recalled = False
        self._unlogged_retries = 0
        self._unlogged_services: set[str] = set()
        self._next_summary = 0.0

    async def run(self) -> None:
        async with self._worker, task_group() as tasks:
            await self._worker.call(netns.enter, self._settings.netns)
            await self._worker.call(self._markers.read)
            outputs = Outputs(self._set_unhealthy, self._list_connections, self._announce_death)
            self._checker = Checker(
                self._settings.node_name,
                self._members,
                self._network,
                self._api,
                outputs,
                tasks,
                descriptors.for_probes(),
            )
            self._started.set()
            for work in self._flows.run(), self._resetter.run(), self._renew_markers(), self._retry_waiting_syns():
                tasks.create_task(work)

    async def prepare(self) -> None:
        """Await it before each sync. The first waits for the verdicts from before a restart."""
        if not self._has_recalled and not self._settings.once:
            await self._started.wait()
            assert self._checker
            self._has_recalled = True
            self._checker.recall(self._markers.verdicts(self._tracker.services))

    def synced(self, report: SyncReport) -> None:
        if not self._checker:
            return
        self._ruleset = report.ruleset
        self._members.synced(report.ruleset, report.changes, self._network.clock.now())
        for service, probes in report.probes.items():
            self._checker.set_probes(service, probes)
        self._unlogged_services.update(problem.service for problem in report.new_problems if problem.kind == "steered")
        if self._unhealthy:
            changed = {frontend.service for change in report.changes for frontend in change if frontend}
            self._checker.passive.dead_nodes.services_changed(changed | self._unhealthy.keys())
            if any(new and new.dead_addresses for _, new in report.changes):
                self._resetter.follow(report.ruleset)

    def observed(self, observations: Observations) -> None:
        if not self._checker:
            return
        self._checker.observe(observations)
        if observations.waiting_syns:
            self._waiting_syns = observations.waiting_syns
            self._has_waiting_syns.set()
        self._unlogged_retries += observations.retries
        now = self._network.clock.now()
        if (self._unlogged_retries or self._unlogged_services) and now >= self._next_summary:
            log.info(
                "failover has retried %d connection(s), and steered new ones away from endpoints of %d Service(s)%s",
                self._unlogged_retries,
                len(self._unlogged_services),
                f", such as {min(self._unlogged_services)}" if self._unlogged_services else "",
            )
            self._unlogged_retries, self._unlogged_services = 0, set()
            self._next_summary = now + _SUMMARY_SECONDS

    def retried(self, count: int) -> None:
        self._unlogged_retries += count

    def _announce_death(self, name: str, others: list[str]) -> None:
        notify(self._observers, lambda observer: observer.node_died(name, others))

    def _set_unhealthy(self, service: str, unhealthy: Unhealthy) -> None:
        if unhealthy != self._unhealthy.pop(service, {}):
            self._tracker.set_unhealthy(service, unhealthy)
            self._verdicts_changed.set()
        if unhealthy:
            self._unhealthy[service] = unhealthy

    async def _list_connections(self, addresses: Collection[str]) -> None:
        """List the connections to reset before the rules change, since IPVS deletes their entries with the server."""
        try:
            self._resetter.expect(await self._flows.open_connections(addresses))
        except OSError as error:
            log.warning("cannot list the connections to dead endpoints, so they are not reset: %s", error.strerror)

    async def _renew_markers(self) -> None:
        while True:
            await self._network.clock.wait(self._verdicts_changed, ejections.RENEWAL_SECONDS)
            self._verdicts_changed.clear()
            if self._has_recalled:
                await self._worker.call(self._markers.write, dict(self._unhealthy))
            self._resetter.keep_only({target.address for verdicts in self._unhealthy.values() for target in verdicts})
            await asyncio.sleep(0.1)

    async def _retry_waiting_syns(self) -> None:
        while True:
            await self._has_waiting_syns.wait()
            self._has_waiting_syns.clear()
            try:
                deleted = await self._flows.delete_waiting(list(self._due_syns()))
            except OSError as error:
                log.warning("cannot retry connections that have no answer: %s", error.strerror)
                await asyncio.sleep(5)
            else:
                notify(self._observers, methodcaller("retried", deleted))

    def _due_syns(self) -> Iterator[tuple[WaitingSyn, Set[Endpoint]]]:
        by_destination = {
            destination: self._endpoints_to_leave(destination)
            for destination in {syn.destination for syn in self._waiting_syns}
        }
        return ((syn, by_destination[syn.destination]) for syn in self._waiting_syns if by_destination[syn.destination])

    def _endpoints_to_leave(self, destination: FrontendKey) -> Set[Endpoint]:
        assert self._checker
        has_node_ports = destination.address in self._members.host_addresses
        frontend = match_frontend(self._ruleset.frontends, destination, has_node_ports=has_node_ports)
        pools = (
            [outcome for outcome in (frontend.pod, frontend.outside) if isinstance(outcome, Forward)]
            if frontend
            else []
        )
        if not frontend or not any(pool.retries for pool in pools):
            return set()
        is_sticky = any(pool.affinity or pool.hashing for pool in pools)
        silent = self._checker.passive.unanswered(frontend.service, for_sticky_clients=is_sticky)
        # If all endpoints are silent they may only be slow, and deleting the entry would lose a late answer.
        return silent if any(endpoint not in silent for pool in pools for endpoint in pool.endpoints) else set()
