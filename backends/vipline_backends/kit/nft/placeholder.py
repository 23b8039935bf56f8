"""A placeholder for kube-proxy's nftables table. It has two uses.

With `nftablesMode: Auto`, Calico uses nftables only while a table named `kube-proxy` has a chain.

It also tells rules that outlive us that kube-proxy is back. kube-proxy deletes this table when it starts in iptables or
IPVS mode, and flushes these two chains in nftables mode. Once our lease has lapsed, our early nat chain tags each new
connection to an external frontend, and the placeholder removes the tag. If our late nat chain still sees the tag, it
leaves the connection alone. Otherwise we would translate the clients that kube-proxy means to drop.
"""

from collections.abc import Iterable, Iterator

from vipline.addresses import Family
from vipline.backend import WriteFailed
from vipline.kernel.netlink import NLM_F_CREATE
from vipline.kernel.nftables.messages import NFT_MSG_NEWTABLE, Nftables, Request, Table, existing_tables
from vipline.model import PROTOCOL_NUMBERS, FamilyRules
from vipline_backends.kit.nft import datatypes, elements, lease, matches, names, requests
from vipline_backends.kit.nft.decompiler import decompile
from vipline_backends.kit.nft.fixed import CLEAR_PRIORITY, base_chain
from vipline_backends.kit.nft.objects import Chain, Item, Set
from vipline_backends.kit.nft.statements import ACCEPT, RETURN, Assign, InSet, Match, Rule, jump
from vipline_backends.kit.nft.values import DADDR, L4PROTO, PRIORITY, Mapped

TABLE_NAME = "kube-proxy"
# The modes that keep the placeholder. Userspace mode leaves nftables mode's rules behind when it stops.
MODES = "nftables", "userspace"

# This set stays empty in the output of `render`, which has no placeholder and must serve without one.
_ENABLED = Set("has-placeholder", (datatypes.PROTOCOL,), size=256)
_TAG_CHAIN = "tag-external"
_IS_TAGGED = Match(PRIORITY, datatypes.host_u32(names.KUBE_PROXY_TAG))
REMOVE_TAG: Rule = _IS_TAGGED, CLEAR_PRIORITY
EARLY_RULE: Rule = InSet(L4PROTO, lease.LEASE.name, negated=True), InSet(L4PROTO, _ENABLED.name), jump(_TAG_CHAIN)
LATE_RULE: Rule = *REMOVE_TAG, ACCEPT
# The names, hooks and priorities must be kube-proxy's, or its nftables mode could not start over them.
_CHAINS = [base_chain(f"nat-{hook}", "nat", hook, -100, REMOVE_TAG) for hook in ("prerouting", "output")]


def items(family: Family, rules: FamilyRules) -> Iterator[Item]:
    """The set and the chain that `EARLY_RULE` needs in our own table."""
    tag = matches.set_number(PRIORITY, names.KUBE_PROXY_TAG)
    is_frontend = Assign(PRIORITY, Mapped(matches.frontend_key(family), names.FRONTEND_SHAPES))
    is_node_port = Assign(PRIORITY, Mapped(matches.frontend_key(family, is_node_port=True), names.NODE_PORT_SHAPES))
    node_ports = [(*test, is_node_port, tag) for test in matches.node_port_tests(family, rules)]
    yield _ENABLED
    yield Chain(_TAG_CHAIN, ((InSet(DADDR[family], names.CLUSTER_IPS), RETURN), (is_frontend, tag), *node_ports))


def enable(nftables: Nftables, our_table: Table) -> None:
    """Make a table of ours rely on the placeholder, and create that unless kube-proxy's own table is there.

    This acts once for each table. A placeholder that goes later is not restored, since kube-proxy has then started.
    """
    if nftables.changing_elements(our_table, _ENABLED.name):
        return
    table = Table(our_table.family, TABLE_NAME)
    creation = _creation(table) if nftables.table(table) is None else []
    protocols = [elements.protocol_element(number) for number in PROTOCOL_NUMBERS.values()]
    _commit(nftables, [*creation, *requests.change_elements(our_table, (), [{_ENABLED.name: protocols}])])


def replace_kube_proxy_tables(families: Iterable[Family]) -> None:
    """Swap kube-proxy's tables for placeholders in one transaction, so that Calico never finds them missing."""
    changes = [requests.delete_table(table) for table in kube_proxy_tables()]
    placeholders = placeholder_tables()
    for family in families:
        if (table := Table(family, TABLE_NAME)) not in placeholders:
            changes += _creation(table)
    with Nftables() as nftables:
        _commit(nftables, changes)


def remove() -> None:
    if tables := placeholder_tables():
        with Nftables() as nftables:
            _commit(nftables, [requests.delete_table(table) for table in tables])


def placeholder_tables() -> list[Table]:
    return [table for table in existing_tables(TABLE_NAME) if _is_placeholder(table)]


def kube_proxy_tables() -> list[Table]:
    return [table for table in existing_tables(TABLE_NAME) if not _is_placeholder(table)]


def _is_placeholder(table: Table) -> bool:
    with Nftables() as nftables:
        return all(
            {decompile(rule, table.family) for rule in nftables.rules(table, chain.name)} == {REMOVE_TAG}
            for chain in _CHAINS
        )


def _creation(table: Table) -> list[Request]:
    """The table gets no comment, since that could not be changed once kube-proxy has taken the table over."""
    changes = [Request(NFT_MSG_NEWTABLE, NLM_F_CREATE, table.header())]
    for chain in _CHAINS:
        changes += requests.new_chain(table, chain), *requests.new_rules(table, chain)
    return changes


def _commit(nftables: Nftables, changes: list[Request]) -> None:
    try:
        nftables.commit(changes)
    except OSError as error:
        raise WriteFailed(f"nftables refused a change to the table {TABLE_NAME}: {error.strerror}") from None
