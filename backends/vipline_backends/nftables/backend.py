"""The backend's operations."""

from collections.abc import Sequence

from vipline.addresses import Family
from vipline.backend import Backend, ConnectionCounters, Document, Footprint, Line, Observations, Removal
from vipline.config.settings import Settings
from vipline.kernel.nftables.expressions import Expression
from vipline.kernel.nftables.messages import delete_tables, existing_tables
from vipline.model import Change, Ruleset, Scheduler
from vipline_backends.kit.nft.tables import HeldTables, Tables, TablesPlan
from vipline_backends.nftables import affinity
from vipline_backends.nftables.calico import warn_if_calico_may_switch
from vipline_backends.nftables.layout import DnatLayout
from vipline_backends.nftables.upgrade import AffinityUpgrade

_KUBE_PROXY_TABLE = "kube-proxy"


class NftablesBackend(Backend[HeldTables, TablesPlan]):
    node_ports_default_to_primary = True
    supports_weights = True
    schedulers = Scheduler.RANDOM, Scheduler.ROUND_ROBIN, Scheduler.SOURCE_HASH, Scheduler.FLOW_HASH
    hashes_alike_on_all_ports = True
    notices_unanswered = True
    footprint = Footprint(nftables_tables=[DnatLayout.table_name])

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._tables = Tables(lambda family: DnatLayout(settings, family), takes_lease=not settings.once)
        self._overflows: dict[Family, int] = {}

    def check(self) -> None:
        self._tables.check("nat", "numgen", "hash", "counter")

    def start(self) -> None:
        self._tables.keep_lease()

    def stop(self) -> None:
        self._tables.close()

    def read(self) -> HeldTables:
        return self._tables.read()

    def plan(self, desired: Ruleset, held: HeldTables | None) -> TablesPlan:
        return self._tables.plan(desired, held)

    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> TablesPlan:
        return self._tables.plan_changes(desired, changes)

    def apply(self, plan: TablesPlan) -> None:
        self._tables.apply(plan, AffinityUpgrade(self._tables.sockets.nftables))

    def drifted(self) -> bool:
        return self._tables.drifted()

    def observe_traffic(self) -> Observations:
        return Observations(sum(map(self._new_overflows, self._tables.planners)), signs=self._tables.signs())

    def _new_overflows(self, family: Family) -> int:
        """The counter starts again when its chain is rewritten. What it held before our start is not news."""
        planner, total = self._tables.planners[family], 0
        if affinity.AFFINITY in planner.structure.sets:
            rules = self._tables.sockets.nftables.rules(planner.layout.table, affinity.REMEMBER_ENDPOINT)
            counters = (Expression.parse(*it) for rule in rules for it in rule.expressions if it[0] == "counter")
            total = sum(counter.number("packets") for counter in counters)
        before, self._overflows[family] = self._overflows.get(family, total), total
        return total - before if total >= before else total

    def lacking(self, desired: Ruleset) -> Sequence[Line]:
        return self._tables.lacking(desired)

    def lapsed_leases(self) -> Sequence[str]:
        return self._tables.lapsed_leases()

    def open_counters(self) -> ConnectionCounters:
        return self._tables.open_counters()

    def render(self, desired: Ruleset) -> Sequence[Document]:
        return [self.plan(desired, None).script()]

    def cleanup(self) -> None:
        self._tables.cleanup()

    def remove_kube_proxy(self) -> None:
        if self.successor:
            warn_if_calico_may_switch()
        delete_tables(_KUBE_PROXY_TABLE)

    def removable(self, removal: Removal) -> Sequence[str]:
        if removal == "kube-proxy":
            return [f"kube-proxy's nftables table {table}" for table in existing_tables(_KUBE_PROXY_TABLE)]
        return self._tables.removable() if removal == "cleanup" else ()
