"""The netlink messages that carry out a plan."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from vipline.addresses import Family
from vipline.kernel.netlink import NLM_F_CREATE, NLMSGHDR, attribute, attributes, string, text_of
from vipline.kernel.nftables import messages as nl
from vipline.kernel.nftables.messages import Request, Table
from vipline_backends.iptables.nft.encode import encode_rule
from vipline_backends.iptables.plan import FamilyPlan
from vipline_backends.iptables.syntax import BUILT_IN, NAT, ChainId, Rules
from vipline_backends.iptables.tree import ADDRESSES, NODE_PORTS

_NF_IP_PRI_NAT_DST, _NF_IP_PRI_FILTER, _NF_IP_PRI_NAT_SRC = -100, 0, 100
_NFTA_RULE_POSITION = 6
# An edit has to read the chain for its handles, which pays only if it spares writing this many rules.
_MIN_KEPT_RULES = 8

# The requests of one step must be in one transaction.
Step = Sequence[Request]


def steps(plan: FamilyPlan, hook_changes: Step, read_rules: Callable[[ChainId], dict[bytes, str]]) -> Iterator[Step]:
    """The rules work after every step, so a transaction may end between any two.

    New chains are filled while nothing jumps to them. The others change in the order of their names, which puts a
    branch of the tree before its leaves. Old chains go last, which keeps the lists of session affinity in use.
    `read_rules` gives a chain's rules by their handles.
    """
    family = plan.family
    rewrites = sorted((chain, rewrite) for chain, rewrite in plan.rewrites.items() if chain.name not in BUILT_IN)
    created = [(chain, new) for chain, (old, new) in rewrites if old is None and new is not None]
    deleted = [chain for chain, (_, new) in rewrites if new is None]
    for table in sorted({chain.table for chain, _ in created}):
        yield [Request(nl.NFT_MSG_NEWTABLE, NLM_F_CREATE, Table(family, table).header())]
    for chain, _ in created:
        # The chain is flushed because the listing of chains may have missed it.
        yield [Request(nl.NFT_MSG_NEWCHAIN, NLM_F_CREATE, _about_chain(family, chain)), flush_chain(family, chain)]
    for chain, rules in created:
        yield add_rules(family, chain, rules)
    for chain, (old, new) in rewrites:
        if old is not None and new is not None:
            edits = _edits(family, chain, read_rules(chain), new) if _is_worth_editing(chain, old, new) else None
            yield edits or [flush_chain(family, chain), *add_rules(family, chain, new)]
    yield hook_changes
    for deletion in flush_chain, delete_chain:
        yield from ([deletion(family, chain)] for chain in deleted)


def _is_worth_editing(chain: ChainId, old: Rules, new: Rules) -> bool:
    """A leaf holds several frontends. A frontend's own chain is replaced whole, which restarts round robin in step."""
    return chain.name.startswith((ADDRESSES, NODE_PORTS)) and len(set(old).intersection(new)) >= _MIN_KEPT_RULES


def _edits(family: Family, chain: ChainId, actual: dict[bytes, str], desired: Rules) -> list[Request] | None:
    """Delete and insert just the rules that differ. Returns None if the others are not in the desired order."""
    kept = set(desired).intersection(actual.values())
    if [rule for rule in actual.values() if rule in kept] != [rule for rule in desired if rule in kept]:
        return None
    edits = [delete_rule(family, chain, handle) for handle, rule in actual.items() if rule not in kept]
    kept_handles = (handle for handle, rule in actual.items() if rule in kept)
    pending: list[str] = []
    for rule in desired:
        if rule not in kept:
            pending.append(rule)
            continue
        following = next(kept_handles)
        if pending:
            edits += (_insert_before(family, chain, new, following) for new in pending)
            pending = []
    return edits + add_rules(family, chain, pending)


def _insert_before(family: Family, chain: ChainId, rule: str, handle: bytes) -> Request:
    payload = _about_rules(family, chain) + encode_rule(rule, family) + attribute(_NFTA_RULE_POSITION, handle)
    return Request(nl.NFT_MSG_NEWRULE, NLM_F_CREATE, payload, rule)


def size_of(step: Step) -> int:
    return sum([NLMSGHDR.size + len(request.payload) for request in step])


def _about_chain(family: Family, chain: ChainId) -> bytes:
    return Table(family, chain.table).header() + string(nl.NFTA_CHAIN_NAME, chain.name)


def _about_rules(family: Family, chain: ChainId) -> bytes:
    return Table(family, chain.table).header() + string(nl.NFTA_RULE_CHAIN, chain.name)


def new_built_in_chain(family: Family, chain: ChainId) -> Request:
    """The request sets no policy, so it cannot undo one that another program has just set."""
    nat_priority = _NF_IP_PRI_NAT_DST if chain.name in ("PREROUTING", "OUTPUT") else _NF_IP_PRI_NAT_SRC
    hook = nl.hook_attribute(chain.name.lower(), nat_priority if chain.table == NAT else _NF_IP_PRI_FILTER)
    payload = _about_chain(family, chain) + hook + string(nl.NFTA_CHAIN_TYPE, chain.table)
    return Request(nl.NFT_MSG_NEWCHAIN, NLM_F_CREATE, payload)


def add_rules(family: Family, chain: ChainId, rules: Iterable[str]) -> list[Request]:
    head = _about_rules(family, chain)
    flags = NLM_F_CREATE | nl.NLM_F_APPEND
    return [Request(nl.NFT_MSG_NEWRULE, flags, head + encode_rule(rule, family), rule) for rule in rules]


def insert_rule(family: Family, chain: ChainId, rule: str, after: bytes | None) -> Request:
    """`after` is the handle of a rule. Without one, the new rule goes first."""
    payload = _about_rules(family, chain) + encode_rule(rule, family)
    if after is None:
        return Request(nl.NFT_MSG_NEWRULE, NLM_F_CREATE, payload, rule)
    payload += attribute(_NFTA_RULE_POSITION, after)
    return Request(nl.NFT_MSG_NEWRULE, NLM_F_CREATE | nl.NLM_F_APPEND, payload, rule)


def delete_rule(family: Family, chain: ChainId, handle: bytes) -> Request:
    return Request(nl.NFT_MSG_DELRULE, 0, _about_rules(family, chain) + attribute(nl.NFTA_RULE_HANDLE, handle))


def flush_chain(family: Family, chain: ChainId) -> Request:
    return Request(nl.NFT_MSG_DELRULE, 0, _about_rules(family, chain))


def delete_chain(family: Family, chain: ChainId) -> Request:
    return Request(nl.NFT_MSG_DELCHAIN, 0, _about_chain(family, chain))


def describe_refusal(request: Request | None, error: int) -> str:
    reason = os.strerror(error)
    if request is None:
        return f"iptables-nft: the kernel refused a transaction: {reason}"
    fields = attributes(request.payload, nl.NFGENMSG_SIZE)
    is_about_rules = request.kind in (nl.NFT_MSG_NEWRULE, nl.NFT_MSG_DELRULE)
    chain = text_of(fields.get(nl.NFTA_RULE_CHAIN if is_about_rules else nl.NFTA_CHAIN_NAME, b""))
    place = f"{f'chain {chain} of ' if chain else ''}table {text_of(fields[nl.NFTA_TABLE_NAME])}"
    if not request.subject:
        return f"iptables-nft: the kernel refused a change to {place}: {reason}"
    if error == errno.ENOENT:
        reason = "a chain is gone, or the kernel lacks nft_compat or the module of a match or target in it"
    return f"iptables-nft: the kernel refused `{request.subject}` in {place}: {reason}"
