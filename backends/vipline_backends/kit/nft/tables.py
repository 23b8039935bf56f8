"""A backend's tables in both families, behind the four operations of a backend."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

from vipline.addresses import FAMILIES, Family
from vipline.backend import Document, Line, Plan, Snapshot
from vipline.model import Change, FrontendKey, Ruleset
from vipline_backends.kit.nft import wire
from vipline_backends.kit.nft.kernel import Kernel
from vipline_backends.kit.nft.layout import Layout
from vipline_backends.kit.nft.plan import TablePlan
from vipline_backends.kit.nft.planner import HeldTable, Planner

LayoutT = TypeVar("LayoutT", bound=Layout)


@dataclass
class HeldTables(Snapshot):
    tables: dict[Family, HeldTable | None]

    def frontend_keys(self) -> Iterable[FrontendKey]:
        return (key for table in self.tables.values() if table for key in table.frontend_keys())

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
        """For a plan from an empty kernel. It replaces whatever the tables held."""
        lines = [f"{verb}table {plan.table}" for plan in self.tables if plan.after for verb in ("", "delete ")]
        lines += (line.text for line in self.lines())
        return Document("nftables", "nft -f -", "".join(f"{line}\n" for line in lines))


class Tables(Generic[LayoutT]):
    def __init__(self, make_layout: Callable[[Family], LayoutT]) -> None:
        self._make_layout = make_layout
        self._start_afresh()
        self._name = self.layouts[4].table_name

    def _start_afresh(self) -> None:
        self.layouts = {family: self._make_layout(family) for family in FAMILIES}
        self._planners = {family: Planner(layout) for family, layout in self.layouts.items()}

    @cached_property
    def kernel(self) -> Kernel:
        return Kernel(self._name)

    def check(self) -> None:
        self.kernel.monitor.reset()

    def close(self) -> None:
        if "kernel" in vars(self):
            self.kernel.close()
            del self.kernel

    def read(self) -> HeldTables:
        self.kernel.monitor.reset()
        return HeldTables({family: self.kernel.read(layout.table) for family, layout in self.layouts.items()})

    def plan(self, wanted: Ruleset, held: HeldTables | None) -> TablesPlan:
        self._start_afresh()
        plans = []
        for family, planner in self._planners.items():
            frontends = (frontend for key, frontend in wanted.frontends.items() if key.family == family)
            plans.append(planner.plan(wanted.families.get(family), frontends, held.tables[family] if held else None))
        return TablesPlan(plans)

    def plan_changes(self, wanted: Ruleset, changes: Sequence[Change]) -> TablesPlan:
        return TablesPlan(
            [
                planner.plan_changes(wanted.families.get(family), (it for it in changes if it.key.family == family))
                for family, planner in self._planners.items()
            ]
        )

    def apply(self, plan: TablesPlan) -> None:
        for table in plan.tables:
            self.kernel.apply(table)

    def drifted(self) -> bool:
        return self.kernel.monitor.heard_of_changes()

    def cleanup(self) -> None:
        wire.delete_tables(self._name)
