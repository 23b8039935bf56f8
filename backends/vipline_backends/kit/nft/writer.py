"""Carrying out a table's plan, in an order in which a kill at any moment breaks no frontend that worked."""

import errno
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

from vipline.backend import WriteFailed
from vipline.kernel.nftables.messages import Nftables, Refused, Request, Table
from vipline_backends.kit.nft import requests
from vipline_backends.kit.nft.batches import batches, commit_each
from vipline_backends.kit.nft.elements import Elements
from vipline_backends.kit.nft.objects import Chain, Set, StaticElement
from vipline_backends.kit.nft.plan import Group, TablePlan

_TRANSACTION_BYTES = 1 << 20
# Elements go in smaller ones. The heap keeps much of what they take as Python objects, which is ten times this.
_ELEMENT_BYTES = 1 << 18
_BUSY_ATTEMPTS = 40
_BUSY_SECONDS = 0.025
# These errors are temporary, so no frontend is blamed for them.
_TRANSIENT = errno.ENOMEM, errno.ENOBUFS, errno.ENOENT, errno.EEXIST, errno.EBUSY, errno.EAGAIN, errno.EPERM


class Writer:
    """`load`, `activate` and `tidy` are the steps of one plan, in that order."""

    def __init__(
        self, nftables: Nftables, around_large: Callable[[], AbstractContextManager[None]] = nullcontext
    ) -> None:
        self._nftables = nftables
        self._around_large = around_large
        # Without root, a transaction must fit in a small socket buffer.
        self._limit = min(_TRANSACTION_BYTES, nftables.largest_write // 2)

    def load(self, plan: TablePlan) -> None:
        """Add the new sets and chains, and then change the elements that refer to them.

        A packet that is under way sees the rules of before a commit and the elements of after it. So a chain must
        come in an earlier transaction than the first frontend that leads to it.
        """
        table = plan.table
        if plan.deletes_table:
            self._commit([requests.delete_table(table)])
        if plan.wakes_table:
            self._commit([requests.new_table(table)])
        if plan.items:
            self._commit_in_parts(self._additions(plan))

        def commit(transaction: tuple[list[Group], list[Request]]) -> None:
            groups, changes = transaction
            try:
                self._nftables.commit(changes)
            except OSError as error:
                culprits = [group.key for group in self._culprits(table, groups) if group.key]
                raise WriteFailed(_explain(error), culprits) from None

        in_batches = batches(plan.groups, _group_size, min(self._limit, _ELEMENT_BYTES))
        commit_each(((groups, _group_requests(table, groups)) for groups in in_batches), commit, self._around_large)

    def _additions(self, plan: TablePlan) -> Iterator[list[Request]]:
        table = plan.table
        chains = [new for old, new in plan.changed(Chain) if new and not old and not new.hook]
        yield [requests.new_table(table)] if plan.creates_table else []
        yield from ([requests.new_set(table, new)] for _, new in plan.changed(Set) if new)
        yield from ([requests.new_chain(table, chain)] for chain in chains)
        yield from (requests.new_rules(table, chain) for chain in chains)
        members = [(old, new) for old, new in plan.changed(StaticElement) if new]
        for some in batches(members, lambda pair: len(pair[1].packed), self._limit // 2):
            yield requests.change_elements(table, _elements(old for old, _ in some), _elements(new for _, new in some))

    def activate(self, plan: TablePlan) -> None:
        """Swap the hooks and rewrite chains, all at once, so that a first load or an upgrade is never seen in part."""
        table = plan.table
        hooks = list[Request]()
        rewrites = []
        for old, new in plan.changed(Chain) if plan.items else ():
            if old and old.hook and (not new or new.hook != old.hook):
                hooks += requests.flush_chain(table, old.name), requests.delete_chain(table, old.name)
            if new and new.hook and (not old or new.hook != old.hook):
                hooks += requests.new_chain(table, new), *requests.new_rules(table, new)
            elif old and new:
                rewrites.append([requests.flush_chain(table, new.name), *requests.new_rules(table, new)])
        self._commit_in_parts([*rewrites, hooks])

    def tidy(self, plan: TablePlan) -> None:
        """Delete what nothing refers to any more."""
        if not plan.items:
            return None
        table = plan.table
        sets = [old.name for old, new in plan.changed(Set) if old and not new]
        chains = [old.name for old, new in plan.changed(Chain) if old and not new and not old.hook]
        members = [old for old, new in plan.changed(StaticElement) if old and not new and old.set not in sets]
        steps = requests.change_elements(table, _elements(members), ())
        steps += (requests.flush_chain(table, name) for name in chains)
        steps += (requests.delete_set(table, name) for name in sets)
        deletions = [requests.delete_chain(table, name) for name in chains]
        if sum(map(_request_size, (*steps, *deletions))) < self._limit:
            try:
                return self._nftables.commit([*steps, *deletions])
            except OSError:
                pass  # The steps below get past a chain that is busy, and report any other error.
        self._commit_in_parts([step] for step in steps)
        for batch in batches(deletions, _request_size, self._limit):
            self._commit(batch, busy_attempts=_BUSY_ATTEMPTS)
        return None

    def _commit_in_parts(self, steps: Iterable[list[Request]]) -> None:
        """Each step is atomic, and as many as fit share a transaction."""
        for batch in batches(steps, lambda step: sum(map(_request_size, step)), self._limit):
            self._commit([request for step in batch for request in step])

    def _commit(self, batch: Sequence[Request], busy_attempts: int = 1) -> None:
        """Retry on EBUSY: before Linux 6.2, a chain stays in use briefly after the last jump to it is deleted."""
        for attempts_left in reversed(range(busy_attempts)):
            try:
                return self._nftables.commit(batch)
            except OSError as error:
                if error.errno != errno.EBUSY or not attempts_left:
                    raise WriteFailed(_explain(error)) from None
                time.sleep(_BUSY_SECONDS)
        return None

    def _culprits(self, table: Table, groups: Sequence[Group]) -> Iterator[Group]:
        """Find the groups that the kernel refuses, by bisecting with transactions that are never committed."""
        try:
            numbers = list(self._nftables.attempt(_group_requests(table, groups), commits=False).values())
        except OSError as error:
            numbers = [error.errno or 0]
        if all(number in _TRANSIENT for number in numbers):
            return
        if len(groups) == 1:
            yield groups[0]
        else:
            yield from self._culprits(table, groups[: len(groups) // 2])
            yield from self._culprits(table, groups[len(groups) // 2 :])


def _explain(error: OSError) -> str:
    subject = error.request.subject if isinstance(error, Refused) and error.request else "a transaction"
    return f"nftables refused {subject[:300]}: {error.strerror}"


def _elements(members: Iterable[StaticElement | None]) -> Iterator[Elements]:
    return ({member.set: [member.packed]} for member in members if member)


def _group_requests(table: Table, groups: Sequence[Group]) -> list[Request]:
    return requests.change_elements(table, (group.removed for group in groups), (group.added for group in groups))


def _group_size(group: Group) -> int:
    """The elements of one frontend in one set are all of a size."""
    size = 0
    for listed in *group.removed.values(), *group.added.values():
        size += len(listed) * len(listed[0])
    return size


def _request_size(request: Request) -> int:
    return len(request.payload) + 16
