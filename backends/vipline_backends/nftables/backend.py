"""nftables mode: the `Backend` that reads, plans and writes our tables."""

from collections.abc import Sequence

from vipline.addresses import Family
from vipline.backend import Backend, ConnectionCounters, Document, Footprint, Line, Observations, Removal
from vipline.config.settings import Settings
from vipline.kernel.host import read_families
from vipline.kernel.nftables.expressions import Expression
from vipline.kernel.nftables.messages import Table, delete_tables
from vipline.model import Change, Ruleset, Scheduler
from vipline_backends.kit.nft import affinity, placeholder
from vipline_backends.kit.nft.tables import Tables, TablesPlan, TablesSnapshot
from vipline_backends.nftables.layout import DnatLayout
from vipline_backends.nftables.upgrade import AffinityUpgrade


class NftablesBackend(Backend[TablesSnapshot, TablesPlan]):
    node_ports_default_to_primary = True
    supports_weights = True
    schedulers = Scheduler.RANDOM, Scheduler.ROUND_ROBIN, Scheduler.SOURCE_HASH, Scheduler.FLOW_HASH
    hashes_alike_on_all_ports = True
    notices_unanswered = True
    retries_connections = True
    footprint = Footprint(nftables_tables=[DnatLayout.table_name])

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._tables = Tables(lambda family: DnatLayout(settings, family), takes_lease=not settings.once)
        self._overflows: dict[Family, int] = {}
        self._is_full_plan = False

    def check(self) -> None:
        self._tables.check("nat", "numgen", "hash", "counter")

    def start(self) -> None:
        self._tables.keep_lease()

    def stop(self) -> None:
        self._tables.close(shorten_lease=self.is_clean_stop)

    def read(self) -> TablesSnapshot:
        return self._tables.read()

    def plan(self, desired: Ruleset, actual: TablesSnapshot | None) -> TablesPlan:
        self._is_full_plan = True
        return self._tables.plan(desired, actual)

    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> TablesPlan:
        return self._tables.plan_changes(desired, changes)

    def apply(self, plan: TablesPlan) -> None:
        self._tables.apply(plan, AffinityUpgrade(self._tables.sockets.nftables))
        if self._is_full_plan or any(table.creates_table for table in plan.tables):
            self._is_full_plan = False
            for table in self._our_tables():
                placeholder.enable(self._tables.sockets.nftables, table)

    def _our_tables(self) -> list[Table]:
        return [planner.layout.table for planner in self._tables.planners.values() if planner.structure.sets]

    def drifted(self) -> bool:
        return self._tables.drifted()

    def observe_traffic(self) -> Observations:
        overflows = sum(map(self._new_overflows, self._tables.planners))
        return self._tables.observe()._replace(affinity_overflows=overflows)

    def _new_overflows(self, family: Family) -> int:
        """Overflows since the last call. The counter restarts when its chain is rewritten, and may predate us."""
        planner = self._tables.planners[family]
        total = 0
        if affinity.AFFINITY in planner.structure.sets:
            rules = self._tables.sockets.nftables.rules(planner.layout.table, affinity.REMEMBER_ENDPOINT)
            counters = (
                Expression.parse(*expression)
                for rule in rules
                for expression in rule.expressions
                if expression[0] == "counter"
            )
            total = sum(counter.number("packets") for counter in counters)
        before = self._overflows.get(family, total)
        self._overflows[family] = total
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
        if self.successor not in placeholder.MODES:
            placeholder.remove()

    def remove_kube_proxy(self) -> None:
        if self.successor in placeholder.MODES:
            placeholder.replace_kube_proxy_tables(read_families())
        else:
            delete_tables(placeholder.TABLE_NAME)

    def removable(self, removal: Removal) -> Sequence[str]:
        if removal == "kube-proxy":
            return [f"kube-proxy's nftables table {table}" for table in placeholder.kube_proxy_tables()]
        return self._tables.removable() if removal == "cleanup" else ()
