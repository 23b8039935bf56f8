"""One sync, as the backend's thread sees it: plan and apply, after reading the kernel when in doubt."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from vipline.addresses import Family
from vipline.backend import AnyBackend, Plan
from vipline.model import Change, Endpoint, Frontend, FrontendKey, Ruleset

# Called with the UDP frontends whose rules are about to be removed, on the backend's thread.
BeforeRemoval = Callable[[Collection[FrontendKey]], None]


class Written(NamedTuple):
    """`SyncReport` describes the fields."""

    plan: Plan
    flow_targets: Mapping[FrontendKey, frozenset[Endpoint]]
    full: bool = False
    repaired: bool = False
    removed: Sequence[FrontendKey] = ()


class KernelWriter:
    """Calls `plan_changes` only after a plan that the kernel accepted whole, and otherwise reads the kernel."""

    def __init__(self, backend: AnyBackend, *, applies: bool, before_removal: BeforeRemoval | None = None) -> None:
        self.planned_from_read = False
        self._backend = backend
        self._applies = applies
        self._before_removal = before_removal
        # The families of the last sync, if it succeeded. One that comes back may still have old rules.
        self._synced_families: set[Family] | None = None

    def write(self, ruleset: Ruleset, changes: Sequence[Change], look_for_drift: bool) -> Written:
        must_read = self._synced_families != set(ruleset.families)
        self._synced_families = None
        if must_read:
            written = self._write_all(ruleset)
        else:
            written = self._write_changes(ruleset, changes)
            # The check for drift comes after the change, so that it does not delay it.
            if self._applies and look_for_drift and self._backend.drifted():
                written = self._write_all(ruleset)
                written = written._replace(repaired=bool(written.plan))
        self._synced_families = set(ruleset.families)
        return written

    def _write_changes(self, ruleset: Ruleset, changes: Sequence[Change]) -> Written:
        self.planned_from_read = False
        plan = self._backend.plan_changes(ruleset, changes)
        self._apply(plan, (change.key for change in changes if change.new is None))
        return Written(plan, self._flow_targets(change.new for change in changes if change.new))

    def _write_all(self, ruleset: Ruleset) -> Written:
        self.planned_from_read = True
        actual = self._backend.read()
        removed = [key for key in actual.frontend_keys() if key not in ruleset.frontends]
        plan = self._backend.plan(ruleset, actual)
        self._apply(plan, removed)
        return Written(plan, self._flow_targets(ruleset.frontends.values()), full=True, removed=removed)

    def _apply(self, plan: Plan, removed: Iterable[FrontendKey]) -> None:
        if not self._applies:
            return
        if self._before_removal and (keys := [key for key in removed if key.protocol == "udp"]):
            self._before_removal(keys)
        self._backend.apply(plan)

    def _flow_targets(self, frontends: Iterable[Frontend]) -> dict[FrontendKey, frozenset[Endpoint]]:
        return {
            frontend.key: frozenset(self._backend.flow_targets(frontend))
            for frontend in frontends
            if frontend.key.protocol == "udp"
        }
