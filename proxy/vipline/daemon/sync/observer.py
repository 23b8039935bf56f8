"""The hooks through which the sync loop notifies the rest of the daemon."""

import logging
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence

from msgspec import Struct

from vipline.addresses import Family
from vipline.backend import Observations, Plan
from vipline.model import Change, Endpoint, FrontendKey, HealthCheck, Problem, Ruleset
from vipline.resolve.health import Probes

log = logging.getLogger(__name__)


class SyncReport(Struct, frozen=True):
    """A sync that succeeded. It covers all that happened since the last one, failed attempts included."""

    ruleset: Ruleset
    changes: Sequence[Change]
    # Only the health check ports that changed. None closes the port.
    health_checks: Mapping[int, HealthCheck | None]
    # The last-change-trigger-time annotations of the slices that changed, as they were written.
    trigger_times: Sequence[tuple[Family, str]]
    plan: Plan
    seconds: float
    # `Backend.flow_targets` of each UDP frontend that changed or, in a full sync, of all of them.
    flow_targets: Mapping[FrontendKey, frozenset[Endpoint]] = {}
    # The Services whose probes changed. None ends them.
    probes: Mapping[str, Probes | None] = {}
    new_problems: Sequence[Problem] = ()
    # The kernel was read first: at start, after a failure, or because it may have drifted.
    full: bool = False
    # Somebody else had changed our state, and `plan` repaired it.
    repaired: bool = False
    # In a full sync, the frontends that were in the kernel and are no longer desired.
    removed: Sequence[FrontendKey] = ()


class Observer:
    """Called on the event loop, so every hook must be quick."""

    # Set this to False if traffic does not depend on the observer. A bug in it is then logged, and is not fatal.
    is_critical = True
    _has_raised = False

    async def run(self) -> None:
        """Background work, from before the first list until it is cancelled. Not started by `--once`."""

    def queued(self) -> None:
        """An object changed, and a sync will follow."""

    def synced(self, report: SyncReport) -> None:
        pass

    def failed(self, error: Exception, seconds: float) -> None:
        """A sync failed, and will be tried again."""

    def observed(self, observations: Observations) -> None:
        """The backend has reported what it saw of the traffic."""

    def retried(self, count: int) -> None:
        """The daemon has sent this many unanswered connections to another endpoint."""

    def node_died(self, name: str, others: Iterable[str]) -> None:
        """Health checks have found a node dead. `others` are the nodes that have endpoints of checked Services."""

    def took_over(self) -> None:
        """The rules of kube-proxy and of other modes have been removed, as far as they could be."""

    def flows_cleaned(self, family: Family, deleted: int, seconds: float) -> None:
        """The conntrack table was searched for stale UDP flows."""

    async def finish(self) -> None:
        """Complete what the last sync called for. Awaited by `--once` alone, before it exits."""


def notify(observers: Iterable[Observer], call: Callable[[Observer], None]) -> None:
    for observer in observers:
        try:
            call(observer)
        except Exception:
            if observer.is_critical:
                raise
            _log_bug(observer)


async def run_observer(observer: Observer) -> None:
    try:
        await observer.run()
    except Exception:
        if observer.is_critical:
            raise
        _log_bug(observer)


def _log_bug(observer: Observer) -> None:
    """The same bug is likely to come with every sync, so only the first is an error."""
    level = logging.DEBUG if observer._has_raised else logging.ERROR
    observer._has_raised = True
    name = type(observer).__name__
    log.log(level, "a bug in %s, which traffic does not need: please report it", name, exc_info=sys.exception())
