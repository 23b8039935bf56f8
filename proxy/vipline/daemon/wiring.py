"""The running proxy: a source, the tracker, a backend and the observers, as tasks that end together."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

from vipline import __version__
from vipline.addresses import Family
from vipline.backend import AnyBackend, load_backend
from vipline.capabilities import Capabilities
from vipline.config.settings import Settings
from vipline.daemon.conntrack.cleaner import FlowCleaner
from vipline.daemon.conntrack.markers import mark_deleted
from vipline.daemon.conntrack.sysctls import tune_conntrack
from vipline.daemon.firewall import warn_of_drop_policies
from vipline.daemon.handover import Handover
from vipline.daemon.healthcheck.observer import HealthChecks
from vipline.daemon.host_watcher import watching_host
from vipline.daemon.sync.loop import SyncLoop
from vipline.daemon.sync.observer import Observer, notify, run_observer
from vipline.daemon.takeover import Takeover
from vipline.errors import ConfigError
from vipline.kernel import instance, netns
from vipline.kernel.host import old_kernel_warning
from vipline.kernel.sysctl import restore_sysctls
from vipline.resolve.node import localhost_warning
from vipline.runtime.tasks import task_group
from vipline.runtime.worker import Worker
from vipline.sources import Source, open_source
from vipline.startup import enter_and_check, tracker_for
from vipline.tracker import Tracker

if TYPE_CHECKING:
    from vipline.sources.api import ApiSource

log = logging.getLogger(__name__)

_CLEANUP_SECONDS = 20.0


class Parts(NamedTuple):
    """What an observer or a background task may be built from. Calls to the backend belong on its worker."""

    source: Source
    tracker: Tracker
    backend: AnyBackend
    worker: Worker


ObserverFactory = Callable[[Parts], Sequence[Observer]]
# Background work that needs no notification of syncs. `--once` does not start it.
BackgroundTask = Callable[[Parts], Coroutine[None, None, None]]


def initialise(settings: Settings) -> None:
    """Only set the sysctls, as a privileged init container does."""
    backend = load_backend(settings.mode, settings)
    with netns.inside(settings.netns), contextlib.ExitStack() as stack:
        stack.callback(backend.stop)
        enter_and_check(settings, backend)
        _tune(settings, backend)


def _tune(settings: Settings, backend: AnyBackend) -> None:
    tune_conntrack(settings)
    backend.tune()


async def run(
    settings: Settings, observers: Sequence[ObserverFactory] = (), background_tasks: Sequence[BackgroundTask] = ()
) -> None:
    """Serve until cancelled, or for one sync with `settings.once`."""
    backend = load_backend(settings.mode, settings)
    source = open_source(settings)
    if settings.once and not settings.dry_run and not backend.outlives_process:
        raise ConfigError(f"--once cannot work in {settings.mode} mode, where the process carries the traffic")
    tracker = tracker_for(settings, backend)
    handover = Handover(settings, backend)
    async with _started(settings, backend, handover) as worker, watching_host(settings.netns, tracker) as host:
        parts = Parts(source, tracker, backend, worker)
        listening = [observer for factory in observers for observer in factory(parts)]
        preparations: list[Callable[[], Awaitable[None]]] = [host.catch_up]
        if not settings.dry_run:
            cleaner = _flow_cleaner(settings, listening)
            # With `--once` they finish in this order, so flows are swept when others' rules are gone.
            listening += [Takeover(settings, listening), cleaner, handover]
            api = None if settings.files else cast("ApiSource", source)
            health_checks = HealthChecks(settings, tracker, api, listening)
            listening.append(health_checks)
            preparations.insert(0, health_checks.prepare)
        loop = SyncLoop(
            settings, tracker, backend, worker, listening, preparations=preparations, before_removal=mark_deleted
        )
        if settings.once:
            await source.load(tracker)
            await loop.once()
            for observer in listening:
                await observer.finish()
            return
        complete = asyncio.Event()
        async with task_group() as tasks:
            tasks.create_task(source.follow(tracker, complete.set))
            tasks.create_task(host.run())
            for observer in listening:
                tasks.create_task(run_observer(observer))
            for background_task in background_tasks:
                tasks.create_task(background_task(parts))
            await complete.wait()
            await loop.run()


@contextlib.asynccontextmanager
async def _started(settings: Settings, backend: AnyBackend, handover: Handover) -> AsyncIterator[Worker]:
    async with contextlib.AsyncExitStack() as stack:
        if not settings.dry_run:
            stack.enter_context(instance.lock(settings.netns))
        worker = await stack.enter_async_context(Worker("kernel"))
        # An old kernel may be why the check fails, so the warning comes first.
        if warning := old_kernel_warning():
            log.warning("%s", warning)
        try:
            await worker.call(enter_and_check, settings, backend)
            _log_start(settings, backend)
            await worker.call(warn_of_drop_policies, backend)
            if not settings.dry_run:
                await worker.call(_tune, settings, backend)
                await worker.call(backend.start)
            try:
                yield worker
            except asyncio.CancelledError:
                backend.is_clean_stop = True
                # Only when asked to stop: after an error, the rules in place are all that the node has.
                if settings.cleanup_on_exit and not settings.dry_run:
                    worker.stop_timeout += _CLEANUP_SECONDS
                    handover.cancel()
                    worker.submit(_undo_everything, backend)
                raise
        finally:
            if not backend.outlives_process:
                worker.stop_timeout += settings.userspace_drain_timeout + _CLEANUP_SECONDS
            worker.submit(handover.write_rules)
            worker.submit(backend.stop)


def _log_start(settings: Settings, backend: AnyBackend) -> None:
    log.info("vipline %s, %s mode, node %s", __version__, settings.mode, settings.node_name)
    for limit in backend.limits:
        log.info("%s mode: %s", settings.mode, limit)
    if warning := localhost_warning(settings, Capabilities.of(backend)):
        log.warning("%s", warning)
    if settings.failover and not backend.notices_unanswered:
        log.info("%s mode has no failover: a connection to a failing endpoint fails", settings.mode)
    if settings.passive_health_checks and not backend.notices_unanswered:
        log.warning("%s mode cannot check health passively: --passive-health-checks has no effect", settings.mode)


def _undo_everything(backend: AnyBackend) -> None:
    try:
        backend.stop()
        backend.cleanup()
    except Exception as error:
        log.error("cannot remove the rules: %s", error)
    restore_sysctls()


def _flow_cleaner(settings: Settings, observers: Sequence[Observer]) -> FlowCleaner:
    def on_cleaned(family: Family, deleted: int, seconds: float) -> None:
        notify(observers, lambda observer: observer.flows_cleaned(family, deleted, seconds))

    return FlowCleaner(settings, on_cleaned)
