"""The backend's operations."""

from collections.abc import Sequence

from vipline.backend import Backend, Document
from vipline.config.settings import Settings
from vipline.model import Change, Ruleset
from vipline_backends.kit.nft import wire
from vipline_backends.kit.nft.tables import HeldTables, Tables, TablesPlan
from vipline_backends.nftables.layout import AFFINITY_MAPS, DnatLayout


class NftablesBackend(Backend[HeldTables, TablesPlan]):
    node_ports_default_to_primary = True

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._tables = Tables(lambda family: DnatLayout(settings, family))

    def check(self) -> None:
        self._tables.check()

    def stop(self) -> None:
        self._tables.close()

    def read(self) -> HeldTables:
        return self._tables.read()

    def plan(self, wanted: Ruleset, held: HeldTables | None) -> TablesPlan:
        return self._tables.plan(wanted, held)

    def plan_changes(self, wanted: Ruleset, changes: Sequence[Change]) -> TablesPlan:
        return self._tables.plan_changes(wanted, changes)

    def apply(self, plan: TablesPlan) -> None:
        self._tables.apply(plan)
        for layout in self._tables.layouts.values():
            if layout.needs_purge:
                kernel = self._tables.kernel
                held = (kernel.dump(layout.table, name) for name in AFFINITY_MAPS)
                kernel.purge(layout.table, list(layout.stale_affinity(*held)))
                layout.needs_purge = False

    def drifted(self) -> bool:
        return self._tables.drifted()

    def render(self, wanted: Ruleset) -> Sequence[Document]:
        return [self.plan(wanted, None).script()]

    def cleanup(self) -> None:
        self._tables.cleanup()

    def remove_kube_proxy(self) -> None:
        wire.delete_tables("kube-proxy")
