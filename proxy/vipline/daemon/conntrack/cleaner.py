"""Making flows follow their Service: what to look for in conntrack, and when.

The kernel picks a flow's endpoint once, at its first packet. A UDP client that keeps sending keeps that choice alive
for ever, a TCP client repeats its SYN to the same place until it gives up, and an SCTP peer reconnects from the same
port. Deleting the flow's conntrack entry sends its next packet through the rules again.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from typing import Any, TypeVar

from vipline.addresses import FAMILIES, Family, family_of
from vipline.backend import Observations, Reconnect
from vipline.config.settings import Settings
from vipline.daemon.conntrack.staleness import HostAddresses, SweepScope, may_strand_flows
from vipline.daemon.conntrack.sweeper import MAX_FLOWS_IN_MEMORY, Sweeper
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.errors import Unavailable
from vipline.kernel import netns
from vipline.model import Endpoint, FrontendKey, Protocol
from vipline.runtime.budget import CpuBudget
from vipline.runtime.tasks import task_group
from vipline.runtime.worker import Worker

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_RETRY_SECONDS = 0.1
_MAX_RETRY_SECONDS = 10.0
# A SYN is deleted once it has gone unanswered for this long. It is also the least time between two TCP sweeps.
_UNANSWERED_SECONDS = 1.0


class _Job:
    """One kind of sweep. Requests that arrive during a sweep or its cool-down are merged into the next sweep."""

    def __init__(self, budget: CpuBudget) -> None:
        self.requested = asyncio.Event()
        self.budget = budget
        self.scope = {family: SweepScope() for family in FAMILIES}
        self.hosts = dict.fromkeys(FAMILIES, HostAddresses())

    async def repeat(self, sweep: Callable[[], Awaitable[None]], min_interval: float = 0.0) -> None:
        delay = _FIRST_RETRY_SECONDS
        while True:
            await self.requested.wait()
            self.requested.clear()
            next_start = time.monotonic() + min_interval
            try:
                await sweep()
            except Unavailable as error:
                log.warning("%s; trying again in %g s", error, delay)
                self.requested.set()
                await asyncio.sleep(delay)
                delay = min(2 * delay, _MAX_RETRY_SECONDS)
            else:
                delay = _FIRST_RETRY_SECONDS
                await asyncio.sleep(max(next_start - time.monotonic(), self.budget.seconds_to_wait()))


class FlowCleaner(Observer):
    """Notes the frontends that a sync touched, and sweeps their flows in a thread of its own.

    `on_cleaned(family, deleted, seconds)` is called on the event loop after each sweep for UDP flows.
    """

    def __init__(self, settings: Settings, on_cleaned: Callable[[Family, int, float], None] | None = None) -> None:
        self._netns = settings.netns
        self._on_cleaned = on_cleaned
        self._sweeper = Sweeper()
        self._worker = Worker("conntrack")
        # Each sweep walks the whole table, and a rollout asks for many a second. docs/faults.md gives the delays.
        self._udp = _Job(CpuBudget(share=0.1, burst=0.5, longest_wait=2))
        self._tcp = _Job(CpuBudget(share=0.05, burst=0.5, longest_wait=10))
        self._sctp = _Job(CpuBudget(share=0.05, burst=0.5, longest_wait=10))
        self._jobs: dict[Protocol, _Job] = {"udp": self._udp, "tcp": self._tcp, "sctp": self._sctp}
        self._reconnect_job = _Job(CpuBudget(share=0.02, burst=0.5, longest_wait=5))
        self._reconnects: Collection[Reconnect] = ()

    def synced(self, report: SyncReport) -> None:
        before = self._sweeper.ruleset
        self._sweeper.ruleset = report.ruleset
        if report.full:
            self._sweeper.udp_targets = dict(report.flow_targets)
            self._sweep_everything()
            for key in (*report.removed, *(change.key for change in report.changes if change.new is None)):
                self._add_to_scope(key)
            return
        for change in report.changes:
            key = change.key
            old = change.old
            new = change.new
            if key.protocol == "udp":
                self._note_udp_targets(key, report.flow_targets.get(key))
            elif may_strand_flows(old.serving if old else None, new.serving if new else None) or (
                old and new and old.lingering != new.lingering
            ):
                self._add_to_scope(key)
        # Node ports can come and go with a host address, without any change to a frontend.
        if report.ruleset.families != before.families or report.ruleset.host != before.host:
            for job in self._jobs.values():
                job.requested.set()

    def observed(self, observations: Observations) -> None:
        if observations.reconnects:
            self._reconnects = observations.reconnects
            self._reconnect_job.requested.set()

    def took_over(self) -> None:
        """Check every flow: until now, another proxy's stale rules may have translated new ones."""
        self._sweep_everything()

    def _note_udp_targets(self, key: FrontendKey, new: frozenset[Endpoint] | None) -> None:
        targets = self._sweeper.udp_targets
        if may_strand_flows(targets.get(key), new):
            self._add_to_scope(key)
        if new is None:
            targets.pop(key, None)
        else:
            targets[key] = new

    def _add_to_scope(self, key: FrontendKey) -> None:
        job = self._jobs[key.protocol]
        job.scope[key.family].keys.add(key)
        job.requested.set()

    def _sweep_everything(self) -> None:
        for job in self._jobs.values():
            for family in self._sweeper.ruleset.families:
                job.scope[family].everything = True
            job.requested.set()

    async def run(self) -> None:
        async with self._running(), task_group() as tasks:
            tasks.create_task(self._udp.repeat(self._sweep_udp))
            tasks.create_task(self._tcp.repeat(self._sweep_tcp, _UNANSWERED_SECONDS))
            tasks.create_task(self._sctp.repeat(self._sweep_sctp))
            tasks.create_task(self._reconnect_job.repeat(self._sweep_reconnects))

    async def finish(self) -> None:
        async with self._running():
            await self._sweep_udp()
            await self._sweep_sctp()
            await self._sweep_tcp()

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        async with self._worker:
            try:
                await self._worker.call(netns.enter, self._netns)
                yield
            finally:
                self._sweeper.interrupt.set()  # The thread then ends after one system call at most.
                self._worker.submit(self._sweeper.close)

    async def _call(self, job: _Job, function: Callable[..., T], *arguments: Any) -> T:
        def call() -> T:
            try:
                with job.budget.spending():
                    return function(*arguments)
            except OSError as error:
                self._sweeper.close()  # A dump may be half read.
                raise Unavailable(
                    f"cannot delete stale flows ({error.strerror}): "
                    "this needs CAP_NET_ADMIN and the nf_conntrack_netlink module"
                ) from None

        return await self._worker.call(call)

    @contextlib.contextmanager
    def _taking(self, job: _Job, family: Family) -> Iterator[tuple[SweepScope, HostAddresses]]:
        """Take the job's scope for one sweep, and restore it if the sweep fails."""
        scope = job.scope[family]
        job.scope[family] = SweepScope()
        host = job.hosts[family].updated(self._sweeper.ruleset, family)
        scope.everything |= host.answering != job.hosts[family].answering
        try:
            yield scope, host
        except BaseException:
            job.scope[family].include(scope)
            raise
        job.hosts[family] = host

    async def _sweep_udp(self) -> None:
        for family in FAMILIES:
            with self._taking(self._udp, family) as (scope, host):
                if not scope:
                    continue
                started = time.monotonic()
                deleted = await self._call(self._udp, self._sweeper.delete_stale_udp, family, scope, host)
            if deleted:
                log.info("deleted %d stale IPv%d UDP flow(s)", deleted, family)
            if self._on_cleaned:
                self._on_cleaned(family, deleted, time.monotonic() - started)

    async def _sweep_sctp(self) -> None:
        for family in FAMILIES:
            with self._taking(self._sctp, family) as (scope, host):
                sweep = self._sweeper.delete_stale_sctp
                if scope and (deleted := await self._call(self._sctp, sweep, family, scope, host)):
                    log.info("deleted %d stale IPv%d SCTP association(s)", deleted, family)

    async def _sweep_reconnects(self) -> None:
        for family in FAMILIES:
            reconnects = {reconnect for reconnect in self._reconnects if family_of(reconnect.client.address) == family}
            sweep = self._sweeper.delete_reused_entries
            if reconnects and (deleted := await self._call(self._reconnect_job, sweep, family, reconnects)):
                log.info("deleted %d IPv%d TCP flow(s) that led a new SYN to a removed endpoint", deleted, family)

    async def _sweep_tcp(self) -> None:
        async with task_group() as tasks:
            for family in FAMILIES:
                tasks.create_task(self._sweep_tcp_of(family))

    async def _sweep_tcp_of(self, family: Family) -> None:
        """Delete stale SYNs that stay unanswered. An entry's timeout does not give its age, so we read it twice."""
        job = self._tcp
        with self._taking(job, family) as (scope, host):
            found = await self._call(job, self._sweeper.find_stale_syns, family, scope, host) if scope else []
            if not found:
                return
            await asyncio.sleep(_UNANSWERED_SECONDS)
            deleted = await self._call(job, self._sweeper.delete_stale_syns, found, scope, host)
        if deleted:
            log.info("deleted %d stale IPv%d TCP flow(s) that had no answer", deleted, family)
            if len(found) == MAX_FLOWS_IN_MEMORY:
                job.scope[family].include(scope)
                job.requested.set()
