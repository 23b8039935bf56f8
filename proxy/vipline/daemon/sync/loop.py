"""When to sync: after each change, after a failure, and twice a second to look for drift."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Sequence
from itertools import islice

from vipline.addresses import Family
from vipline.backend import AnyBackend, WriteFailed
from vipline.config.settings import Settings
from vipline.daemon.sync.observer import Observer, SyncReport, notify
from vipline.daemon.sync.writer import BeforeRemoval, KernelWriter, Written
from vipline.errors import ViplineError
from vipline.model import Change, FrontendKey, HealthCheck, Problem, Ruleset
from vipline.resolve.health import Probes
from vipline.runtime.clock import Clock
from vipline.runtime.worker import Worker
from vipline.tracker import Tracker

log = logging.getLogger(__name__)

DRIFT_CHECK_SECONDS = 0.5
_FIRST_RETRY_SECONDS = 0.05
_MAX_RETRY_SECONDS = 5.0
_RESOLVED_PER_TURN = 500
_ONCE_ATTEMPTS = 5
_WARNING_SECONDS = 60.0
_MAX_TRIGGER_TIMES = 10_000
# Counting writes renders them, which takes seconds for a full table, so the count is capped.
_MAX_COUNTED_WRITES = 20


class SyncLoop:
    """Runs on the event loop, and calls the backend through `worker`. `preparations` precede each sync."""

    def __init__(
        self,
        settings: Settings,
        tracker: Tracker,
        backend: AnyBackend,
        worker: Worker,
        observers: Sequence[Observer],
        *,
        preparations: Sequence[Callable[[], Awaitable[None]]] = (),
        before_removal: BeforeRemoval | None = None,
        clock: Clock | None = None,
    ) -> None:
        self._settings = settings
        self._tracker = tracker
        self._worker = worker
        self._observers = observers
        self._backend = backend
        self._preparations = preparations
        self._clock = clock or Clock()
        self._writer = KernelWriter(backend, applies=not settings.dry_run, before_removal=before_removal)
        self._wake = asyncio.Event()
        self._is_queued = False
        self._node_warning: str | None = None
        self._next_overflow_warning = self._next_blind_warning = 0.0
        # These hold what has been collected since the last sync that succeeded.
        self._changes: dict[FrontendKey, Change] = {}
        self._health_checks: dict[int, HealthCheck | None] = {}
        self._trigger_times: list[tuple[Family, str]] = []
        self._probes: dict[str, Probes | None] = {}
        self._new_problems: set[Problem] = set()

    def _queue(self) -> None:
        self._wake.set()
        if not self._is_queued:
            self._is_queued = True
            notify(self._observers, lambda observer: observer.queued())

    async def once(self) -> None:
        for _ in range(_ONCE_ATTEMPTS - 1):
            with contextlib.suppress(WriteFailed):
                return await self.sync(look_for_drift=False)
        return await self.sync(look_for_drift=False)

    async def run(self) -> None:
        """Call it once the first lists are complete."""
        clock = self._clock
        self._tracker.on_change = self._queue
        self._queue()
        backoff = _FIRST_RETRY_SECONDS
        next_drift_check = 0.0
        next_retry_of_refused = clock.now() + self._settings.sync_period
        while True:
            await clock.wait(self._wake, next_drift_check - clock.now())
            was_woken = self._wake.is_set()
            now = clock.now()
            if look_for_drift := now >= next_drift_check or not was_woken:
                next_drift_check = now + DRIFT_CHECK_SECONDS
            if now > next_retry_of_refused:
                next_retry_of_refused = now + self._settings.sync_period
                self._tracker.retry_refused()
            try:
                await self.sync(look_for_drift)
            except ViplineError as error:
                log.error("sync failed: %s; trying again in %g s", error, backoff)
                await clock.sleep(backoff)
                backoff = min(2 * backoff, _MAX_RETRY_SECONDS)
                self._queue()
                continue
            backoff = _FIRST_RETRY_SECONDS
            self._tracker.quotas.is_paced = True
            if look_for_drift and not self._settings.dry_run:
                await self._observe_traffic()
            if was_woken and self._settings.min_sync_period:
                await clock.sleep(self._settings.min_sync_period)

    async def _observe_traffic(self) -> None:
        try:
            observations = await self._worker.call(self._backend.observe_traffic)
        except (ViplineError, OSError) as error:
            if self._clock.now() >= self._next_blind_warning:
                self._next_blind_warning = self._clock.now() + _WARNING_SECONDS
                log.warning("cannot read the backend's evidence of traffic, so failover cannot see failures: %s", error)
            return
        if observations.affinity_overflows and self._clock.now() >= self._next_overflow_warning:
            self._next_overflow_warning = self._clock.now() + _WARNING_SECONDS
            log.warning("the session affinity table is full: new clients are placed by a hash of their address")
        notify(self._observers, lambda observer: observer.observed(observations))

    async def sync(self, look_for_drift: bool) -> None:
        started = self._clock.now()
        try:
            while self._tracker.resolve_some(_RESOLVED_PER_TURN):  # noqa: ASYNC110 (it lets other tasks have a turn)
                await asyncio.sleep(0)
            for prepare in self._preparations:
                await prepare()
            self._wake.clear()
            was_queued = self._is_queued
            self._is_queued = False
            changes = self._collect()
            ruleset = self._tracker.ruleset
            written = await self._worker.call(self._writer.write, ruleset, changes, look_for_drift)
        except (ViplineError, OSError) as error:
            failure = error if isinstance(error, ViplineError) else WriteFailed(str(error))
            # Only a plan made from a fresh read proves that the frontend is to blame, and not somebody's edit.
            if self._writer.planned_from_read and isinstance(failure, WriteFailed):
                self._tracker.refuse(failure.culprits, str(failure))
            notify(self._observers, lambda observer: observer.failed(failure, self._clock.now() - started))
            raise failure from None
        if was_queued or changes or written.full or written.plan:
            self._report(ruleset, written, self._clock.now() - started)

    def _collect(self) -> Sequence[Change]:
        delta = self._tracker.collect()
        for problem in delta.new_problems:
            # Steering is part of every rollout. The health checks sum it up from time to time.
            level = logging.DEBUG if problem.kind == "steered" else logging.WARNING
            log.log(level, "Service %s: %s", problem.service, problem.message)
        if (warning := self._tracker.node_warning) and warning != self._node_warning:
            log.warning("%s", warning)
        self._node_warning = warning
        for change in delta.changes:
            key = change.key
            earlier = self._changes.get(key)
            if earlier is None:
                self._changes[key] = change
            elif earlier.old or change.new:
                self._changes[key] = Change(earlier.old, change.new)
            else:
                del self._changes[key]
        self._health_checks |= delta.health_checks
        self._probes |= delta.probes
        self._new_problems.update(delta.new_problems)
        self._trigger_times += delta.trigger_times
        del self._trigger_times[_MAX_TRIGGER_TIMES:]  # They would pile up while writes keep failing.
        return delta.changes

    def _report(self, ruleset: Ruleset, written: Written, seconds: float) -> None:
        report = SyncReport(
            ruleset=ruleset,
            changes=list(self._changes.values()),
            health_checks=self._health_checks,
            trigger_times=self._trigger_times,
            seconds=seconds,
            probes=self._probes,
            new_problems=sorted(self._new_problems),
            **written._asdict(),
        )
        self._changes = {}
        self._health_checks = {}
        self._trigger_times = []
        self._probes = {}
        self._new_problems = set()
        if written.repaired:
            writes = len(list(islice(written.plan.lines(), _MAX_COUNTED_WRITES)))
            count = f"{writes} or more" if writes == _MAX_COUNTED_WRITES else writes
            log.warning("another program changed our rules: repaired with %s write(s)", count)
        log.debug("synced %d changed frontend(s) in %.1f ms", len(report.changes), seconds * 1000)
        notify(self._observers, lambda observer: observer.synced(report))
        if self._is_queued:  # Something changed during the write.
            notify(self._observers, lambda observer: observer.queued())
