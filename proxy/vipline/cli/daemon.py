"""`vipline run` as a process: signals, the OOM score, the garbage collector and the config file."""

import asyncio
import contextlib
import faulthandler
import gc
import logging
import signal
from functools import partial
from pathlib import Path

import uvloop

from vipline.cli.process import tune_gc, unblock_sighup
from vipline.config.settings import Settings
from vipline.daemon import wiring
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.errors import ViplineError
from vipline.impact.consequences import Facts, consequences
from vipline.report.plan import report_plan
from vipline.report.terminal import progress, show
from vipline.runtime import descriptors, memory
from vipline.sources import Source

log = logging.getLogger(__name__)

_CONFIG_CHECK_SECONDS = _TRIM_SECONDS = 1.0
_STDERR = 2
_ALLOCATIONS_AT_START = 400_000


def serve(settings: Settings, output: str) -> None:
    # A crash in C code would otherwise leave no traceback in the log.
    faulthandler.enable(_STDERR)
    memory.use_one_arena()
    observers: list[wiring.ObserverFactory] = [lambda _: [_GcFreezer()]]
    background_tasks: list[wiring.BackgroundTask] = []
    if settings.dry_run:
        observers.append(lambda _: [_PlanPrinter(settings.mode, output)])
    elif not settings.once:
        from vipline.daemon.control_server import serve_flows

        descriptors.raise_limit()
        _set_oom_score(settings)
        observers.append(partial(_monitoring_observers, settings))
        background_tasks.append(lambda parts: serve_flows(settings.netns, parts.backend))
    if (config := Path(settings.config)).is_file():
        content = config.read_bytes()
        background_tasks.append(lambda _: _end_on_change(config, content))
    with progress("Syncing") if settings.once and not settings.dry_run else contextlib.nullcontext():
        uvloop.run(_until_signalled(settings, observers, background_tasks))


def _monitoring_observers(settings: Settings, parts: wiring.Parts) -> list[Observer]:
    """The observers that serve health probes, metrics and the control socket."""
    from vipline.daemon.control_server import ControlServer
    from vipline.daemon.history import History
    from vipline.daemon.monitoring.monitor import Monitoring

    open_counters = partial(parts.worker.call, parts.backend.open_counters)
    is_relayed = parts.backend.traffic_path().kind == "relayed"
    monitor = Monitoring(settings, parts.source, parts.tracker, open_counters, beside_relay=is_relayed)
    history = History(parts.tracker)
    return [*monitor.observers, history, ControlServer(settings, parts.source, parts.tracker, history)]


async def _until_signalled(
    settings: Settings, observers: list[wiring.ObserverFactory], background_tasks: list[wiring.BackgroundTask]
) -> None:
    loop = asyncio.get_running_loop()
    hung_up = asyncio.Event()
    background_tasks = [*background_tasks, lambda parts: _reload_on_sighup(parts.source, hung_up)]
    running = asyncio.create_task(wiring.run(settings, observers, background_tasks))
    is_stopping = False

    def stop() -> None:
        # A second signal must not cut the clean-up short. `cancelling()` cannot tell, since a timeout also sets it.
        nonlocal is_stopping
        if not is_stopping:
            is_stopping = True
            running.cancel()

    for number in signal.SIGTERM, signal.SIGINT:
        loop.add_signal_handler(number, stop)
    # Not `add_signal_handler`: closing the loop would restore SIGHUP's default action, which kills the process.
    signal.signal(signal.SIGHUP, lambda *_: loop.call_soon_threadsafe(hung_up.set))
    unblock_sighup()
    try:
        await running
    except asyncio.CancelledError:
        if settings.once:
            raise ViplineError("stopped before the sync was complete") from None
        log.info("stopped")
    finally:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)


def _set_oom_score(settings: Settings) -> None:
    try:
        Path("/proc/self/oom_score_adj").write_text(str(settings.oom_score_adj))
    except OSError as error:
        log.info("the OOM score stays as it is: %s", error.strerror)


async def _reload_on_sighup(source: Source, hung_up: asyncio.Event) -> None:
    """Only manifest files can be read again. The API's objects are always current."""
    while await hung_up.wait():
        hung_up.clear()
        if reload := getattr(source, "reload", None):
            reload()
        else:
            log.info("SIGHUP has no effect: there are no manifest files to read again")


async def _end_on_change(path: Path, content: bytes) -> None:
    """Exit when the file's content changes, however it was replaced, so that the supervisor restarts the proxy."""
    while True:
        await asyncio.sleep(_CONFIG_CHECK_SECONDS)
        with contextlib.suppress(OSError):
            if path.read_bytes() != content:  # noqa: ASYNC240 (a small local file)
                raise ViplineError(f"{path} has changed: exiting, to be started with the new settings")


class _GcFreezer(Observer):
    """Calls gc.freeze() after the first sync, so that the garbage collector never walks the initial state."""

    def __init__(self) -> None:
        self._has_frozen = False
        # A start makes next to no garbage, so collections are rarer until then.
        gc.set_threshold(_ALLOCATIONS_AT_START)

    def synced(self, report: SyncReport) -> None:
        if not self._has_frozen:
            self._has_frozen = True
            gc.freeze()
            tune_gc()
            asyncio.get_running_loop().call_later(_TRIM_SECONDS, memory.trim)


class _PlanPrinter(Observer):
    def __init__(self, mode: str, output: str) -> None:
        self._mode = mode
        self._output = output

    def synced(self, report: SyncReport) -> None:
        if report.full or report.plan:
            # A full plan starts from the kernel, while its changes are those of the objects.
            meaning = () if report.full else consequences(report.changes, Facts(), Facts())
            show(report_plan(self._mode, report.plan.lines(), meaning), self._output, on_one_line=True)
