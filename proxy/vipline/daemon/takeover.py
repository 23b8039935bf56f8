"""Removing what other modes and kube-proxy left in the kernel."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from vipline.backend import AnyBackend, Removal, backend_names, bundled_backend_names, load_backend
from vipline.config.settings import Settings
from vipline.daemon.other_proxy import wait_until_only_proxy
from vipline.daemon.sync.observer import Observer, SyncReport, notify
from vipline.errors import ViplineError
from vipline.kernel import instance, netns
from vipline.runtime.tasks import task_group
from vipline.runtime.worker import Worker

log = logging.getLogger(__name__)

# Deleting kube-proxy's iptables rules for 10,000 Services takes about a minute.
_REMOVAL_SECONDS = 600.0
# Our rules work without the removals, so one that is slow must not keep the proxy from being ready.
_READY_SECONDS = 30.0


class RemovalFailure(NamedTuple):
    mode: str
    message: str
    # A fault in a plug-in's code will not go away by itself, so it is not tried again.
    is_transient: bool


class Leftover(NamedTuple):
    """Something that a removal would find."""

    mode: str
    removal: Removal
    description: str


def removals(mode: str, *, keep_mode: str = "", keep_kube_proxy: bool = False) -> list[Removal]:
    """The removals to run on one installed backend, in order."""
    own: Removal = "leftovers" if mode == keep_mode else "cleanup"
    return [own] if keep_kube_proxy else ["kube-proxy", own]


async def remove_rules(
    settings: Settings, modes: Sequence[str] = (), *, keep_mode: str = "", keep_kube_proxy: bool = False
) -> list[RemovalFailure]:
    """Run the removals of these backends, or of all. Each has its own thread, and one failure stops no other."""
    successor = keep_mode or ("kube-proxy" if keep_kube_proxy else "")

    async def remove_mode(mode: str) -> RemovalFailure | None:
        desired = removals(mode, keep_mode=keep_mode, keep_kube_proxy=keep_kube_proxy)
        try:
            async with Worker(f"remove-{mode}") as worker, asyncio.timeout(_REMOVAL_SECONDS):
                return await worker.call(_remove, settings, mode, desired, successor)
        except TimeoutError:
            return RemovalFailure(mode, f"cannot remove the rules of mode {mode}: it took too long", is_transient=False)

    names = modes or backend_names()
    async with Worker("import") as worker:
        in_order = await worker.call(_bundled_in_removal_order, settings)
    results = [await remove_mode(mode) for mode in in_order if mode in names]
    results += await asyncio.gather(*(remove_mode(mode) for mode in names if mode not in in_order))
    return list(filter(None, results))


def _bundled_in_removal_order(settings: Settings) -> list[str]:
    """Import the bundled backends and sort them. One that fails to load is left out, and reported by its removal."""
    order = {}
    for mode in bundled_backend_names():
        with contextlib.suppress(Exception):
            order[mode] = load_backend(mode, settings).removal_turn
    return sorted(order, key=order.__getitem__)


def _remove(settings: Settings, mode: str, desired: Sequence[Removal], successor: str) -> RemovalFailure | None:
    try:
        netns.enter(settings.netns)
        backend = load_backend(mode, settings)
        backend.successor = successor
        try:
            for removal in desired:
                found = backend.removable(removal)
                _method(backend, removal)()
                for description in found:
                    log.info("removed %s", description)
        finally:
            backend.stop()
    except (ViplineError, OSError) as error:
        return RemovalFailure(mode, f"cannot remove the rules of mode {mode}: {error}", is_transient=True)
    except (Exception, SystemExit) as error:
        return _broken(mode, error)
    return None


def find_leftovers(
    settings: Settings, desired: Callable[[str], Sequence[Removal]]
) -> tuple[list[Leftover], list[RemovalFailure]]:
    """What the removals that are `desired` of each installed mode would find now."""
    found = list[Leftover]()
    failures = []
    for mode in backend_names():
        try:
            with netns.inside(settings.netns):
                backend = load_backend(mode, settings)
                try:
                    found += (
                        Leftover(mode, kind, description)
                        for kind in desired(mode)
                        for description in backend.removable(kind)
                    )
                finally:
                    backend.stop()
        except (ViplineError, OSError) as error:
            failures.append(
                RemovalFailure(mode, f"cannot look for the rules of mode {mode}: {error}", is_transient=True)
            )
        except (Exception, SystemExit) as error:
            failures.append(_broken(mode, error))
    return found, failures


def find_removable(settings: Settings, removal: Removal) -> tuple[list[Leftover], list[str]]:
    """`find_leftovers` for one kind of removal. A broken plug-in is only logged, since the removal would skip it."""
    found, failures = find_leftovers(settings, lambda _: [removal])
    for failure in failures:
        if not failure.is_transient:
            log.warning("%s", failure.message)
    return found, [failure.message for failure in failures if failure.is_transient]


def _broken(mode: str, error: BaseException) -> RemovalFailure:
    return RemovalFailure(mode, f"the backend of mode {mode} is broken, and is skipped: {error!r}", is_transient=False)


def _method(backend: AnyBackend, removal: Removal) -> Callable[[], None]:
    if removal == "kube-proxy":
        return backend.remove_kube_proxy
    return backend.remove_leftovers if removal == "leftovers" else backend.cleanup


class Takeover(Observer):
    """After the first sync, removes the rules of kube-proxy and every other mode, and then tells `vipline ready`."""

    def __init__(self, settings: Settings, observers: Sequence[Observer]) -> None:
        self._settings = settings
        self._observers = observers
        self._has_synced = asyncio.Event()

    def synced(self, report: SyncReport) -> None:
        if not self._has_synced.is_set():
            log.info("serving %d frontend(s)", len(report.ruleset.frontends))
            self._has_synced.set()

    async def run(self) -> None:
        # Stale rules can win over ours until they are gone, so the code that removes them is imported beforehand.
        async with Worker("import") as worker:
            await worker.call(_bundled_in_removal_order, self._settings)
        # A kube-proxy that still runs would put its rules back, and they would go stale when it stops.
        await wait_until_only_proxy(self._settings)
        await self._has_synced.wait()
        async with task_group() as tasks:
            first_attempt = tasks.create_task(self._remove_others())
            await asyncio.wait([first_attempt], timeout=_READY_SECONDS)
            with instance.announce_ready(self._settings.netns):
                to_retry = await first_attempt
                while to_retry:
                    await asyncio.sleep(self._settings.sync_period)
                    to_retry = await self._remove_others(to_retry)
                await asyncio.Event().wait()

    async def finish(self) -> None:
        await self._remove_others()

    async def _remove_others(self, modes: Sequence[str] = ()) -> list[str]:
        """Reorder the modes that are worth another try."""
        failures = await remove_rules(self._settings, modes, keep_mode=self._settings.mode)
        for failure in failures:
            log.warning("%s", failure.message)
        notify(self._observers, lambda observer: observer.took_over())
        return [failure.mode for failure in failures if failure.is_transient]
