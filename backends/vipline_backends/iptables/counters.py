"""Counting connections for `--service-metrics`.

Rewriting a chain clears its rules' counters. So each frontend has a chain for each action, with one rule that never
changes, and its other rules jump there. All three are in the nat table, which sees a connection's first packet alone.
"""

from collections.abc import Callable, Mapping

from vipline.addresses import FAMILIES, Family
from vipline.backend import Action, ConnectionCounters
from vipline.model import FrontendKey
from vipline_backends.iptables.tables import Variant

# The frontend and action that each counting chain counts, by the chain's name.
Counted = Mapping[str, tuple[FrontendKey, Action]]


class ChainCounters(ConnectionCounters):
    def __init__(self, tables: Variant, counted: Callable[[Family], Counted]) -> None:
        self._tables = tables
        self._counted = counted

    def read(self) -> dict[tuple[FrontendKey, Action], int]:
        totals: dict[tuple[FrontendKey, Action], int] = {}
        for family in FAMILIES:
            if counted := self._counted(family):
                totals |= {counted[name]: packets for name, packets in self._tables.packets(family, counted).items()}
        return totals

    def close(self) -> None:
        self._tables.close()
