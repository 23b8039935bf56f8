"""Counting new connections by frontend, in sets that packets fill."""

from collections.abc import Iterator, Mapping

from vipline.addresses import FAMILIES, Family
from vipline.backend import Action, ConnectionCounters
from vipline.kernel.netlink import attributes
from vipline.kernel.nftables.expressions import Expression
from vipline.kernel.nftables.messages import NFTA_EXPR_DATA, Nftables, Table
from vipline.model import FrontendKey
from vipline_backends.kit.nft import elements, matches
from vipline_backends.kit.nft.objects import Set
from vipline_backends.kit.nft.statements import Dynset, Rule

_COUNTED: Mapping[Action, str] = {"forward": "counted-forward", "reject": "counted-reject", "drop": "counted-drop"}
# A frontend has a counter only while it has connections. The core reads it every minute, and keeps the totals.
_COUNTER_SECONDS = 3600
_MAX_COUNTERS = 1 << 20


def counter_sets(family: Family) -> Iterator[Set]:
    return (Set(name, matches.key_type(family), size=_MAX_COUNTERS) for name in _COUNTED.values())


def count(family: Family, action: Action, is_node_port: bool) -> Rule:
    key = matches.frontend_key(family, is_node_port)
    return (Dynset("update", _COUNTED[action], key, timeout_seconds=_COUNTER_SECONDS, counts=True),)


class TableCounters(ConnectionCounters):
    def __init__(self, table_name: str) -> None:
        self._table_name = table_name
        self._nftables = Nftables()

    def read(self) -> dict[tuple[FrontendKey, Action], int]:
        totals = {}
        for table in (Table(family, self._table_name) for family in FAMILIES):
            for action, name in _COUNTED.items():
                for packed in self._nftables.changing_elements(table, name):
                    counter = attributes(elements.fields_of(packed).get(elements.NFTA_SET_ELEM_EXPR, b""))
                    if key := elements.unpack_key(elements.key_of(packed)):
                        totals[key, action] = Expression.parse("counter", counter.get(NFTA_EXPR_DATA, b"")).number(
                            "packets"
                        )
        return totals

    def close(self) -> None:
        self._nftables.close()
