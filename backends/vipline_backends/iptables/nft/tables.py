"""Reading, writing and removing chains. Nothing here waits for other programs to stop committing."""

import errno
import itertools
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from typing import TypeVar

from vipline.addresses import Family
from vipline.backend import WriteFailed
from vipline.errors import Unavailable
from vipline.kernel.netlink import attributes, enlarge_buffers, string, text_of
from vipline.kernel.nftables import messages as nl
from vipline.kernel.nftables.expressions import VERDICT_CODES, Expression
from vipline.kernel.nftables.messages import Fields, Nftables, Request, Table
from vipline_backends.iptables import accepts
from vipline_backends.iptables.nft import requests
from vipline_backends.iptables.nft.decode import text_of_rule
from vipline_backends.iptables.plan import FamilyPlan
from vipline_backends.iptables.syntax import (
    BUILT_IN,
    FILTER,
    NAT,
    PREFIX,
    TABLES,
    ChainId,
    Chains,
    hooked_chain,
    is_managed,
    is_ours,
    target_of,
)
from vipline_backends.iptables.tables import FamilySnapshot, RulesRefused, Selector, Variant
from vipline_backends.kit.nft.batches import batches, commit_each
from vipline_backends.kit.nft.monitor import Monitor

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_LISTING_ATTEMPTS = 3
# A larger write is cut into transactions of this size, since it is held in memory twice and stalls other writers.
_BATCH_BYTES = 2 << 20
# A removal pauses after so many chains, to let the running proxy write and keep up with the notifications.
_REMOVAL_BATCH = 500
_REMOVAL_PAUSE_SECONDS = 0.02


class NftTables(Variant):
    variant = "nft"

    def __init__(self) -> None:
        self._monitor: Monitor | None = None

    @cached_property
    def _nftables(self) -> Nftables:
        return Nftables()

    def check(self) -> None:
        if not self._nftables.is_supported():
            raise Unavailable("this kernel has no nf_tables, which iptables-nft needs: try --iptables-variant=legacy")

    def close(self) -> None:
        for opened in self._monitor, vars(self).pop("_nftables", None):
            if opened:
                opened.close()
        self._monitor = None

    def watch(self) -> None:
        self._monitor = self._monitor or Monitor(self._nftables, _concerns_us)
        self._monitor.reset()

    def drifted(self) -> bool:
        return self._monitor is not None and self._monitor.saw_changes()

    def chains(self, family: Family) -> dict[ChainId, Fields]:
        if not self._nftables.is_supported():
            return {}
        listed = self._nftables.dump_family(nl.NFT_MSG_GETCHAIN, nl.NFPROTO[family])
        return {
            ChainId(table, text_of(fields[nl.NFTA_CHAIN_NAME])): fields
            for fields in listed
            if (table := text_of(fields[nl.NFTA_TABLE_NAME])) in TABLES
        }

    def _complete_dump(self, listing: Callable[[], dict[_Key, _Value]]) -> dict[_Key, _Value]:
        """Repeat an interrupted dump and merge the results. A concurrent commit can make a dump skip an entry."""
        found: dict[_Key, _Value] = {}
        for _ in range(_LISTING_ATTEMPTS):
            self._nftables.was_interrupted = False
            found |= listing()
            if not self._nftables.was_interrupted:
                break
        return found

    def _rules(self, family: Family, chain: ChainId) -> dict[bytes, str]:
        """The rules, by their handles. Only a commit to this very chain can disturb the listing."""
        selector = string(nl.NFTA_TABLE_NAME, chain.table) + string(nl.NFTA_RULE_CHAIN, chain.name)
        listed = self._nftables.dump_family(nl.NFT_MSG_GETRULE, nl.NFPROTO[family], selector)
        return {fields[nl.NFTA_RULE_HANDLE]: text_of_rule(fields, family) for fields in listed}

    def _hooks(self, family: Family, chain: ChainId, is_selected: Selector) -> dict[bytes, str]:
        """The rules of a built-in chain that jump to selected chains. Others may be editing that chain just now."""
        rules = self._complete_dump(lambda: self._rules(family, chain))
        return {handle: rule for handle, rule in rules.items() if is_selected(hooked_chain(chain.table, rule))}

    def read(self, family: Family, is_selected: Selector) -> FamilySnapshot:
        listed = self._complete_dump(lambda: self.chains(family))
        chains: Chains = {}
        for chain in listed:
            if is_selected(chain):
                chains[chain] = tuple(self._rules(family, chain).values())
            elif chain.name in BUILT_IN and (hooks := self._hooks(family, chain, is_selected)):
                chains[chain] = tuple(hooks.values())
        # The kernel's count of a chain's uses is its rules plus the jumps to it. That spares us reading other chains.
        jumps = Counter((chain.table, target_of(rule)) for chain, rules in chains.items() for rule in rules)
        pinned = {
            chain
            for chain, rules in chains.items()
            if chain.name not in BUILT_IN
            and int.from_bytes(listed[chain][nl.NFTA_CHAIN_USE]) > len(rules) + jumps[chain]
        }
        return FamilySnapshot(chains, pinned)

    def packets(self, family: Family, names: Collection[str]) -> dict[str, int]:
        """Dump each chain separately, since a dump of the table would mostly be of other rules."""
        return {
            name: Expression.parse(*expression).number("packets")
            for name in names
            for rule in self._nftables.rules(Table(family, NAT), name)[:1]
            for expression in rule.expressions
            if expression[0] == "counter"
        }

    def write(self, plan: FamilyPlan) -> None:
        def checked_size(step: requests.Step) -> int:
            if (size := requests.size_of(step)) > self._nftables.largest_write:
                self._enlarge_socket_buffer(step, size)
            return size

        steps = requests.steps(plan, self._hook_changes(plan), partial(self._rules, plan.family))
        in_batches = batches(steps, checked_size, min(_BATCH_BYTES, self._nftables.largest_write))
        transactions = ([request for step in batch for request in step] for batch in in_batches)
        commit_each(transactions, self._commit, self._monitor.unsubscribed if self._monitor else nullcontext)

    def _enlarge_socket_buffer(self, step: requests.Step, size: int) -> None:
        """Enlarge the socket buffer for a very long chain, which must be written in one transaction."""
        enlarge_buffers(self._nftables.socket, size)
        if size > self._nftables.largest_write:
            problem = f"a chain of {len(step)} rules is too large to write in a user namespace: raise net.core.wmem_max"
            raise RulesRefused(problem, [request.subject for request in step])

    def _hook_changes(self, plan: FamilyPlan) -> list[Request]:
        changes = []
        for chain, (old, new) in sorted(item for item in plan.rewrites.items() if item[0].name in BUILT_IN):
            actual = self._nftables.chain(Table(plan.family, chain.table), chain.name)
            if actual is None:
                changes += [requests.new_built_in_chain(plan.family, chain)] if new else []
            elif new and nl.NFTA_CHAIN_HOOK not in actual:
                raise WriteFailed(
                    f"chain {chain.name} of table {Table(plan.family, chain.table)} has no hook: rename it"
                )
            elif old:
                hooks = self._hooks(plan.family, chain, lambda target: is_ours(target.name))
                changes += (
                    requests.delete_rule(plan.family, chain, handle) for handle, rule in hooks.items() if rule in old
                )
            for rule in reversed(new or ()):
                after = self._rule_before_accepts(plan.family, chain) if accepts.is_accept_jump(rule) else None
                changes.append(requests.insert_rule(plan.family, chain, rule, after))
        return changes

    def _rule_before_accepts(self, family: Family, chain: ChainId) -> bytes | None:
        """The handle of the other program's rule that the jump to our accepts must follow, if there is one."""

        def rules_of(name: str) -> list[str]:
            return list(self._rules(family, ChainId(chain.table, name)).values())

        rules = self._complete_dump(lambda: self._rules(family, chain))
        count = accepts.position(list(rules.values()), rules_of)
        return list(rules)[count - 1] if count else None

    def _commit(self, batch: Sequence[Request]) -> None:
        if not batch or not (errors := self._nftables.attempt(batch, commits=True)):
            return
        index, number = next(iter(errors.items()))
        # After an edit by somebody else, a rule may have been refused through no fault of its own.
        rules = [] if self.drifted() else [batch[failed].subject for failed in errors if failed >= 0]
        raise RulesRefused(requests.describe_refusal(batch[index] if index >= 0 else None, number), rules)

    def unhook(self, family: Family, is_selected: Selector) -> None:
        deletions: list[Request] = []
        for chain in map(ChainId._make, itertools.product(TABLES, BUILT_IN)) if self._nftables.is_supported() else ():
            deletions += (
                requests.delete_rule(family, chain, handle) for handle in self._hooks(family, chain, is_selected)
            )
        self._commit_deletions(deletions)

    def delete(self, family: Family, is_selected: Selector, *, with_hooks: bool = False) -> None:
        done: dict[ChainId, Fields] = {}
        # A long listing may skip chains. Each round deletes some, so the next listing finds the rest.
        for _ in range(_LISTING_ATTEMPTS):
            listed = self.chains(family)
            if not (left := [chain for chain in listed if is_selected(chain) and chain not in done]):
                break
            for deletion in requests.flush_chain, requests.delete_chain:
                for start in range(0, len(left), _REMOVAL_BATCH):
                    time.sleep(_REMOVAL_PAUSE_SECONDS if start else 0)
                    self._commit_deletions([deletion(family, chain) for chain in left[start : start + _REMOVAL_BATCH]])
            done |= {chain: listed[chain] for chain in left}
        for table in {chain.table for chain in done} if with_hooks else ():
            first = min(fields[nl.NFTA_CHAIN_HANDLE] for chain, fields in done.items() if chain.table == table)
            nl.delete_if_empty(Table(family, table), _hooks_made_after(first, table, listed))

    def _commit_deletions(self, deletions: list[Request]) -> None:
        """Commit the deletions, skipping objects that are already gone and chains that a rule still jumps to."""
        while deletions and (errors := self._nftables.attempt(deletions, commits=True)):
            for index, number in errors.items():
                if index < 0 or number not in (errno.ENOENT, errno.EBUSY):
                    raise WriteFailed(requests.describe_refusal(deletions[index] if index >= 0 else None, number))
            deletions = [deletion for index, deletion in enumerate(deletions) if index not in errors]


def _hooks_made_after(handle: bytes, table: str, listed: dict[ChainId, Fields]) -> Iterable[str]:
    """The built-in chains that were created for a proxy's rules. One older than its chains is another program's."""
    for chain, fields in listed.items():
        is_newer_hook = chain.table == table and chain.name in BUILT_IN and fields[nl.NFTA_CHAIN_HANDLE] > handle
        if is_newer_hook and fields.get(nl.NFTA_CHAIN_POLICY) != VERDICT_CODES["drop"].to_bytes(4):
            yield chain.name


_OUR_TABLES: Collection[Table] = [Table(family, name) for family in nl.NFPROTO for name in (NAT, FILTER)]


def _concerns_us(kind: int, payload: bytes) -> bool:
    """Whether a notification may mean drift. A deleted table is also announced chain by chain."""
    if not any(table.is_subject_of(payload) for table in _OUR_TABLES):
        return False
    fields = attributes(payload, nl.NFGENMSG_SIZE)
    table = text_of(fields[nl.NFTA_TABLE_NAME])
    if kind in (nl.NFT_MSG_NEWCHAIN, nl.NFT_MSG_DELCHAIN):
        return is_managed(ChainId(table, text_of(fields.get(nl.NFTA_CHAIN_NAME, b""))))
    if kind in (nl.NFT_MSG_NEWRULE, nl.NFT_MSG_DELRULE):
        chain = ChainId(table, text_of(fields[nl.NFTA_RULE_CHAIN]))
        # Another chain's jump to one of ours matters only when it goes, since it may have kept that chain in place.
        return is_managed(chain) or (
            PREFIX.encode() in payload and (chain.name in BUILT_IN or kind == nl.NFT_MSG_DELRULE)
        )
    return False
