"""Reading one of our tables from the kernel."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from vipline.kernel.nftables.messages import (
    NFPROTO,
    NFT_MSG_DELCHAIN,
    NFT_MSG_NEWCHAIN,
    NFT_TABLE_F_DORMANT,
    NFTA_CHAIN_FLAGS,
    NFTA_TABLE_FLAGS,
    Nftables,
    Table,
)
from vipline.model import FrontendKey
from vipline_backends.kit.labels import service_of
from vipline_backends.kit.nft import elements, names
from vipline_backends.kit.nft.decompiler import decompile
from vipline_backends.kit.nft.monitor import Monitor
from vipline_backends.kit.nft.objects import NFT_SET_ANONYMOUS, Chain, Set
from vipline_backends.kit.nft.statements import Rule

_NFT_CHAIN_BINDING = 0x4
_ATTEMPTS = 3


@dataclass
class TableSnapshot:
    chains: dict[str, Chain]
    sets: dict[str, Set]
    is_dormant: bool = False
    # Sets that packets fill are not read.
    elements: dict[str, set[bytes]] = field(default_factory=dict)

    def _frontend_elements(self) -> Iterator[bytes]:
        holders = names.FRONTEND_SHAPES, names.NODE_PORT_SHAPES, *names.LAYOUT_1_FRONTENDS
        return itertools.chain.from_iterable(self.elements.get(name, ()) for name in holders)

    def frontend_keys(self) -> Iterator[FrontendKey]:
        return filter(None, (elements.unpack_key(elements.key_of(packed)) for packed in self._frontend_elements()))

    def owners(self) -> dict[FrontendKey, str]:
        """The Service that each frontend's comment names."""
        named = ((elements.key_of(packed), elements.comment_of(packed)) for packed in self._frontend_elements())
        return {key: service_of(note) for packed, note in named if note and (key := elements.unpack_key(packed))}


def read_table(nftables: Nftables, monitor: Monitor, table: Table) -> TableSnapshot | None:
    """Read the table, even while other programs commit.

    A commit to any table marks a dump as interrupted, so we repeat the dump only if a notification shows that it was
    affected. If our own table keeps changing, the monitor reports drift, and the core reads again.
    """

    def could_shift_our_listing(kind: int, payload: bytes) -> bool:
        is_chain_of_family = kind in (NFT_MSG_NEWCHAIN, NFT_MSG_DELCHAIN) and payload[0] == NFPROTO[table.family]
        return is_chain_of_family or table.is_subject_of(payload)

    for _ in range(_ATTEMPTS):
        monitor.saw_since_last_call(could_shift_our_listing)  # Earlier notifications cannot affect this attempt.
        nftables.was_interrupted = False
        actual = _read_structure(nftables, table)
        if actual is None or not (nftables.was_interrupted and monitor.saw_since_last_call(could_shift_our_listing)):
            break
    for name, nft_set in actual.sets.items() if actual else ():
        if actual and not nft_set.size and names.is_worth_reading(name):
            actual.elements[name] = nftables.elements(table, name)
    return actual


def _read_structure(nftables: Nftables, table: Table) -> TableSnapshot | None:
    fields = nftables.table(table)
    if fields is None:
        return None
    rules: dict[str, list[Rule]] = defaultdict(list)
    for rule in nftables.rules(table):
        rules[rule.chain].append(decompile(rule, table.family))
    listed = nftables.chains(table)
    # Other tables' commits can hide a chain from that listing, but not from the listing of our rules.
    listed |= {name: found for name in rules.keys() - listed.keys() if (found := nftables.chain(table, name))}
    # Anonymous chains and sets go with the rule that has them.
    chains = {
        name: Chain.parse(chain_fields, tuple(rules[name]))
        for name, chain_fields in listed.items()
        if not int.from_bytes(chain_fields.get(NFTA_CHAIN_FLAGS, b"")) & _NFT_CHAIN_BINDING
    }
    sets = {
        nft_set.name: nft_set
        for nft_set in map(Set.parse, nftables.sets(table))
        if not nft_set.odd_flags & NFT_SET_ANONYMOUS
    }
    return TableSnapshot(chains, sets, bool(int.from_bytes(fields[NFTA_TABLE_FLAGS]) & NFT_TABLE_F_DORMANT))
