"""A backend's nftables tables in both families, with the operations that a backend needs."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Generic, NamedTuple

from vipline.addresses import FAMILIES, Family
from vipline.backend import Document, Line, Observations, Plan, Reconnect, Sign, Snapshot, WaitingSyn, WriteFailed
from vipline.kernel.host import read_families
from vipline.kernel.nftables.messages import Nftables, Table, delete_tables, existing_tables
from vipline.model import Change, Endpoint, Frontend, FrontendKey, Protocol, Ruleset
from vipline_backends.kit.nft import counters, evidence, lease, names, reconnects, retries
from vipline_backends.kit.nft.actual_frontends import Pools, actual_frontends
from vipline_backends.kit.nft.fixed import TableConfig
from vipline_backends.kit.nft.lookup import look_up
from vipline_backends.kit.nft.monitor import Monitor
from vipline_backends.kit.nft.plan import TablePlan
from vipline_backends.kit.nft.planner import LayoutT, TablePlanner
from vipline_backends.kit.nft.reader import TableSnapshot, read_table
from vipline_backends.kit.nft.support import EVERY_LAYOUT_NEEDS, can_rewrite_packets, require_support
from vipline_backends.kit.nft.writer import Writer

log = logging.getLogger(__name__)


@dataclass
class TablesSnapshot(Snapshot):
    tables: dict[Family, TableSnapshot | None]

    def frontend_keys(self) -> Iterable[FrontendKey]:
        return (key for table in self.tables.values() if table for key in table.frontend_keys())

    def frontends(self, pools: Pools | None = None) -> list[Frontend] | None:
        tables = list(filter(None, self.tables.values()))
        if any(name in table.sets for table in tables for name in names.LAYOUT_1_FRONTENDS):
            return None
        return [frontend for table in tables for frontend in actual_frontends(table, pools)]

    def owners(self) -> dict[FrontendKey, str]:
        return {key: name for table in self.tables.values() if table for key, name in table.owners().items()}


@dataclass
class TablesPlan(Plan):
    tables: list[TablePlan]

    def lines(self) -> Iterator[Line]:
        for table in self.tables:
            yield from table.lines()

    def __bool__(self) -> bool:
        return any(self.tables)

    def script(self) -> Document:
        """The nft script of a plan from an empty kernel. Loading it replaces the tables' contents."""
        tables = [plan.table for plan in self.tables if plan.creates_table]
        lines = [f"{verb}table {table}" for table in tables for verb in ("", "delete ")]
        lines += (line.text for line in self.lines())
        return Document("nftables", "nft -f -", "".join(f"{line}\n" for line in lines))


class Sockets(NamedTuple):
    nftables: Nftables
    monitor: Monitor
    writer: Writer


class Tables(Generic[LayoutT]):
    def __init__(self, make_layout: Callable[[Family], LayoutT], *, takes_lease: bool = False) -> None:
        self._make_layout = make_layout
        self._takes_lease = takes_lease
        self._renewer: lease.LeaseRenewer | None = None
        # None until the kernel has been asked. A plan made without a kernel assumes that rules may rewrite packets.
        self._rewrites_packets: bool | None = None
        self._retry_counts: dict[Family, int] = {}
        self._assumed_features: frozenset[Hashable] = frozenset()
        self._reset_planners()
        self._name = self.layouts[4].table_name

    def _reset_planners(self) -> None:
        self.planners = {family: TablePlanner(partial(self._make_layout, family)) for family in FAMILIES}
        self.layouts = {family: planner.layout for family, planner in self.planners.items()}
        for layout in self.layouts.values():
            layout.rewrites_packets = self._rewrites_packets is not False
        for planner in self.planners.values():
            planner.structure.assumed_features = self._assumed_features

    def _ask_kernel(self) -> None:
        if self._rewrites_packets is None:
            self._rewrites_packets = can_rewrite_packets(self.sockets.nftables)

    @cached_property
    def sockets(self) -> Sockets:
        nftables = Nftables()
        tables = [Table(family, self._name) for family in FAMILIES]

        def is_renewal(kind: int, payload: bytes) -> bool:
            return any(table.is_subject_of(payload) and lease.is_renewal(table, kind, payload) for table in tables)

        def concerns_us(kind: int, payload: bytes) -> bool:
            return any(table.is_subject_of(payload) for table in tables) and not is_renewal(kind, payload)

        return Sockets(
            nftables, Monitor(nftables, concerns_us, is_renewal), Writer(nftables, self._without_notifications)
        )

    @contextlib.contextmanager
    def _without_notifications(self) -> Iterator[None]:
        """Stop notifications for one commit. Renewals pause too, or one would look like another program's commit."""
        with self._renewer.pause if self._renewer else contextlib.nullcontext(), self.sockets.monitor.unsubscribed():
            yield

    def check(self, *expressions: str) -> None:
        """`expressions` are those that this layout needs beyond what all do."""
        require_support(self.sockets.nftables, read_families(), (*EVERY_LAYOUT_NEEDS, *expressions))

    def keep_lease(self, *other_tables: str) -> None:
        """Renew the lease until `close`, for tables that exist now and those that are created later."""
        if self._takes_lease:
            self._renewer = lease.LeaseRenewer([self._name, *other_tables])
        else:
            log.warning("no proxy renews the lease, so a hostPort or other DNAT rule takes precedence over Services")

    def lapsed_leases(self) -> list[str]:
        return [f"nftables table {table}" for table in lease.lapsed(self._name)]

    def close(self, *, shorten_lease: bool = False) -> None:
        if renewer := self._renewer:
            self._renewer = None
            renewer.close(shorten=shorten_lease)
        if "sockets" in vars(self):
            self.sockets.monitor.close()
            self.sockets.nftables.close()
            del self.sockets

    def read(self) -> TablesSnapshot:
        nftables, monitor, _ = self.sockets
        self._ask_kernel()
        monitor.reset()
        return TablesSnapshot(
            {family: read_table(nftables, monitor, layout.table) for family, layout in self.layouts.items()}
        )

    def plan(self, desired: Ruleset, actual: TablesSnapshot | None) -> TablesPlan:
        self._reset_planners()
        plans = []
        for family, planner in self.planners.items():
            frontends = [frontend for frontend in desired.frontends.values() if frontend.key.family == family]
            plans.append(
                planner.plan(TableConfig.of(desired, family), frontends, actual.tables[family] if actual else None)
            )
        return TablesPlan(plans)

    def lacking(self, desired: Ruleset) -> list[Line]:
        """The lines that the kernel lacks for these frontends. Extra rules in shared chains may be other frontends'."""
        self._ask_kernel()
        lines = self._lacking(desired)
        if not any(line.service is None for line in lines):
            return lines
        # If any other Service has its data monitored, the shared chains have other rules, and not just more.
        self._assumed_features = frozenset({evidence.MONITORED, evidence.MONITORED_DATA})
        try:
            return min(lines, self._lacking(desired), key=len)
        finally:
            self._assumed_features = frozenset()

    def _lacking(self, desired: Ruleset) -> list[Line]:
        plans = self.plan(desired, None).tables
        actual = TablesSnapshot({plan.table.family: look_up(self.sockets.nftables, plan) for plan in plans})
        return [line for line in self.plan(desired, actual).lines() if line.sign == "+" or line.service]

    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> TablesPlan:
        return TablesPlan(
            [
                planner.plan_changes(
                    TableConfig.of(desired, family), [change for change in changes if change.key.family == family]
                )
                for family, planner in self.planners.items()
            ]
        )

    def apply(self, plan: TablesPlan, around_activation: Callable[[TablePlan], None] = lambda _: None) -> None:
        """`around_activation` is called just before and just after the hooks of a table are swapped."""
        writer = self.sockets.writer
        for table in filter(None, plan.tables):
            writer.load(table)
            if self._takes_lease and (None, lease.LEASE) in table.items:
                self._take_lease(table.table)
            around_activation(table)
            writer.activate(table)
            around_activation(table)
            writer.tidy(table)

    def _take_lease(self, table: Table) -> None:
        try:
            lease.renew(self.sockets.nftables, table)
        except OSError as error:
            raise WriteFailed(f"nftables refused the lease of table {table}: {error.strerror}") from None

    def drifted(self) -> bool:
        return self.sockets.monitor.saw_changes()

    def observe(self) -> Observations:
        """The evidence of both families, and their retries."""
        nftables = self.sockets.nftables
        retried = 0
        signs: list[Sign] = []
        heard: set[tuple[Endpoint, Protocol]] = set()
        waiting: list[WaitingSyn] = []
        reconnecting: list[Reconnect] = []
        for planner in self.planners.values():
            table = planner.layout.table
            sets = planner.structure.sets
            if reconnects.SET_NAME in sets:
                reconnecting += reconnects.read(nftables, table)
            if evidence.HEARD in sets:
                its_signs, its_heard = evidence.read(nftables, table)
                signs += its_signs
                heard |= its_heard
            if retries.CLIENTS in sets:
                waiting += retries.waiting_syns(nftables, table)
                # The counter starts again when its chain is rewritten. Counts from before our start are ignored.
                total = retries.count(nftables, table)
                before = self._retry_counts.get(table.family, total)
                self._retry_counts[table.family] = total
                retried += total - before if total >= before else total
            else:
                self._retry_counts[table.family] = 0
        return Observations(signs=signs, heard=heard, waiting_syns=waiting, retries=retried, reconnects=reconnecting)

    def open_counters(self) -> counters.TableCounters:
        return counters.TableCounters(self._name)

    def cleanup(self) -> None:
        delete_tables(self._name)

    def removable(self) -> list[str]:
        return [f"vipline's nftables table {table}" for table in existing_tables(self._name)]
