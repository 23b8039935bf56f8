"""The netlink requests that create and delete tables, chains, rules, sets and elements."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from vipline.kernel.netlink import NLM_F_CREATE, attribute, nested, string
from vipline.kernel.nftables import messages
from vipline.kernel.nftables.expressions import pack_expressions
from vipline.kernel.nftables.messages import Request, Table
from vipline_backends.kit.nft import elements, names
from vipline_backends.kit.nft.elements import Elements
from vipline_backends.kit.nft.objects import NFTA_SET_NAME, Chain, Set
from vipline_backends.kit.nft.statements import Rule, compile_rule, rule_text

_NFTNL_UDATA_TABLE_COMMENT = 0
# An attribute's length has 16 bits, and none of our elements has more than 250 bytes.
_ELEMENTS_PER_REQUEST = 250


def new_table(table: Table) -> Request:
    """Create the table or, if it exists, clear its flags."""
    comment = names.TABLE_COMMENT.encode() + b"\0"
    userdata = attribute(messages.NFTA_TABLE_USERDATA, bytes([_NFTNL_UDATA_TABLE_COMMENT, len(comment)]) + comment)
    payload = table.header() + attribute(messages.NFTA_TABLE_FLAGS, bytes(4)) + userdata
    return Request(messages.NFT_MSG_NEWTABLE, NLM_F_CREATE, payload, f"table {table}")


def delete_table(table: Table) -> Request:
    return Request(messages.NFT_MSG_DELTABLE, 0, table.header(), f"the deletion of table {table}")


def new_chain(table: Table, chain: Chain) -> Request:
    return Request(
        messages.NFT_MSG_NEWCHAIN, NLM_F_CREATE, table.header() + chain.attributes(), chain.declaration(table)
    )


def flush_chain(table: Table, name: str) -> Request:
    payload = table.header() + string(messages.NFTA_RULE_CHAIN, name)
    return Request(messages.NFT_MSG_DELRULE, 0, payload, f"the flush of chain {table} {name}")


def delete_chain(table: Table, name: str) -> Request:
    payload = table.header() + string(messages.NFTA_CHAIN_NAME, name)
    return Request(messages.NFT_MSG_DELCHAIN, 0, payload, f"the deletion of chain {table} {name}")


def new_rule(table: Table, chain: str, rule: Rule) -> Request:
    expressions = nested(messages.NFTA_RULE_EXPRESSIONS, pack_expressions(compile_rule(rule)))
    payload = table.header() + string(messages.NFTA_RULE_CHAIN, chain) + expressions
    subject = f"rule {table} {chain} {rule_text(rule)}"
    return Request(messages.NFT_MSG_NEWRULE, NLM_F_CREATE | messages.NLM_F_APPEND, payload, subject)


def new_rules(table: Table, chain: Chain) -> list[Request]:
    return [new_rule(table, chain.name, rule) for rule in chain.rules]


def new_set(table: Table, nft_set: Set) -> Request:
    return Request(
        messages.NFT_MSG_NEWSET, NLM_F_CREATE, table.header() + nft_set.attributes(), nft_set.declaration(table)
    )


def delete_set(table: Table, name: str) -> Request:
    payload = table.header() + string(NFTA_SET_NAME, name)
    return Request(messages.NFT_MSG_DELSET, 0, payload, f"the deletion of set {table} {name}")


def change_elements(table: Table, removed: Iterable[Elements], added: Iterable[Elements]) -> list[Request]:
    deletions = {name: elements.identities(listed) for name, listed in _merged(removed).items()}
    return [
        *_element_requests(messages.NFT_MSG_DELSETELEM, 0, table, deletions),
        *_element_requests(messages.NFT_MSG_NEWSETELEM, NLM_F_CREATE, table, _merged(added)),
    ]


def _merged(parts: Iterable[Elements]) -> Elements:
    merged: Elements = defaultdict(list)
    for part in parts:
        for name, listed in part.items():
            merged[name] += listed
    return merged


def _element_requests(kind: int, flags: int, table: Table, changed: Elements) -> Iterator[Request]:
    for name, listed in changed.items():
        head = table.header() + string(messages.NFTA_SET_ELEM_LIST_SET, name)
        for start in range(0, len(listed), _ELEMENTS_PER_REQUEST):
            some = nested(messages.NFTA_SET_ELEM_LIST_ELEMENTS, *listed[start : start + _ELEMENTS_PER_REQUEST])
            yield Request(kind, flags, head + some, f"elements of {table} {name}")
