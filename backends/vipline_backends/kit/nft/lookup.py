"""Reading just those parts of a table that a plan from an empty kernel would write, each by its name or key."""

from vipline.kernel.nftables.messages import NFT_TABLE_F_DORMANT, NFTA_TABLE_FLAGS, Nftables
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.decompiler import decompile
from vipline_backends.kit.nft.objects import Chain, Set, StaticElement
from vipline_backends.kit.nft.plan import TablePlan
from vipline_backends.kit.nft.reader import TableSnapshot


def look_up(nftables: Nftables, desired: TablePlan) -> TableSnapshot | None:
    table = desired.table
    if not desired.creates_table or (fields := nftables.table(table)) is None:
        return None
    sets = {nft_set.name: nft_set for nft_set in map(Set.parse, nftables.sets(table)) if nft_set.name in desired.sets}
    actual = TableSnapshot({}, sets, bool(int.from_bytes(fields[NFTA_TABLE_FLAGS]) & NFT_TABLE_F_DORMANT))
    for name in (item.name for _, item in desired.items if isinstance(item, Chain)):
        if found := nftables.chain(table, name):
            rules = tuple(decompile(rule, table.family) for rule in nftables.rules(table, name))
            actual.chains[name] = Chain.parse(found, rules)
    listed = [(item.set, item.packed) for _, item in desired.items if isinstance(item, StaticElement)]
    listed += ((name, packed) for group in desired.groups for name, added in group.added.items() for packed in added)
    for name, packed in listed:
        if element := nftables.element(table, name, elements.identity(packed)):
            actual.elements.setdefault(name, set()).add(element)
    return actual
