"""Reading our tables from the kernel, and carrying out plans."""

import errno
import time
from collections.abc import Iterator, Sequence
from typing import Any

from vipline.backend import WriteFailed
from vipline.errors import Unavailable
from vipline.kernel.netlink import NETLINK_NETFILTER, Netlink
from vipline_backends.kit.monitor import Monitor
from vipline_backends.kit.nft import wire
from vipline_backends.kit.nft.elements import Element
from vipline_backends.kit.nft.objects import Table, parse_listing
from vipline_backends.kit.nft.plan import Group, TablePlan
from vipline_backends.kit.nft.planner import HeldTable

_TRANSACTION_BYTES = 1 << 20
_BUSY_ATTEMPTS, _BUSY_SECONDS = 40, 0.025
_PURGE_ATTEMPTS, _PURGED_AT_ONCE = 4, 500
# Errors that tell of the moment, not of an element.
_PASSING = (errno.ENOMEM, errno.ENOBUFS, errno.ENOENT, errno.EEXIST, errno.EBUSY, errno.EAGAIN, errno.EPERM)


def _open_library() -> Any:
    import ctypes

    try:
        ctypes.CDLL("libnftables.so.1")  # first, since the binding's own failure is noisy
    except OSError:
        raise Unavailable("libnftables is missing: install the nftables package") from None
    import nftables

    library = nftables.Nftables()
    library.set_terse_output(True)
    library.set_numeric_prio_output(True)
    library.set_numeric_time_output(True)
    return library


class Kernel:
    """Chains and sets go through libnftables, and elements straight over netlink."""

    def __init__(self, table_name: str) -> None:
        self._library = _open_library()
        self._netlink = Netlink(NETLINK_NETFILTER)
        table = wire.address(Table(4, table_name))[4:]
        self.monitor = Monitor(self._netlink, lambda _, payload: payload.startswith(table, 4))
        try:
            wire.has_table(self._netlink, Table(4, table_name))
        except OSError as error:
            self.close()
            raise Unavailable(f"this kernel has no nftables ({error.strerror}): load the nf_tables module") from None

    def close(self) -> None:
        self.monitor.close()
        self._netlink.close()
        self._library = None  # closes its socket

    def read(self, table: Table) -> HeldTable | None:
        if not wire.has_table(self._netlink, table):
            return None
        # For a table, nft 1.0.6 fetches every element even though it is to print none. For a ruleset it does not,
        # and in one call the second command inherits that, while the first is held to our table and prints nothing.
        listing = self._run(["list ruleset arp", f"list table {table}"])
        held = HeldTable(parse_listing(listing.rpartition(f"table {table} {{")[2], table.family))
        for name, it in held.objects.sets.items() if held.objects else ():
            if it.holds_our_elements:
                held.elements[name] = wire.dump(self._netlink, table, name)
        return held

    def apply(self, plan: TablePlan) -> None:
        self._write(plan.preparation())
        for groups in self._transactions(plan.groups):
            removed = (element for group in groups for element in group.removed)
            added = (element for group in groups for element in group.added)
            try:
                wire.commit(self._netlink, wire.element_messages(plan.table, removed, added))
            except OSError as error:
                culprits = [group.key for group in self._offenders(plan.table, groups) if group.key]
                raise WriteFailed(
                    f"nftables refused elements of table {plan.table}: {error.strerror}", culprits
                ) from None
        self._write(plan.completion())
        # Kernels before 6.2 count a chain as used until a moment after the last element that led to it has gone.
        for attempts_left in reversed(range(_BUSY_ATTEMPTS)):
            try:
                return self._write(plan.removal())
            except WriteFailed as error:
                if "busy" not in str(error) or not attempts_left:
                    raise
                time.sleep(_BUSY_SECONDS)
        return None

    def dump(self, table: Table, name: str) -> set[bytes]:
        try:
            return wire.dump(self._netlink, table, name)
        except FileNotFoundError:
            return set()

    def purge(self, table: Table, stale: Sequence[list[Element]]) -> None:
        """Delete elements that packets added, each list at once. One may expire first, which undoes its batch."""
        for start in range(0, len(stale), _PURGED_AT_ONCE):
            batch = enumerate((it for together in stale[start : start + _PURGED_AT_ONCE] for it in together), 1)
            messages = {number: wire.element_messages(table, [it], (), number) for number, it in batch}
            for _ in range(_PURGE_ATTEMPTS):
                failures = wire.attempt(self._netlink, b"".join(messages.values()), commits=True)
                messages = {number: it for number, it in messages.items() if number not in failures}
                if not failures or not messages:
                    break
            else:
                raise WriteFailed(f"cannot delete stale elements of table {table}")

    def _transactions(self, groups: Sequence[Group]) -> Iterator[list[Group]]:
        batch: list[Group] = []
        room = limit = min(_TRANSACTION_BYTES, self._netlink.largest_write // 2) if groups else 0
        for group in groups:
            size = sum(len(packed) for _, packed in (*group.removed, *group.added))
            if batch and size > room:
                yield batch
                batch, room = [], limit
            batch.append(group)
            room -= size
        if batch:
            yield batch

    def _offenders(self, table: Table, groups: Sequence[Group]) -> Iterator[Group]:
        """Try halves without committing them, until each failure is down to one group."""
        removed = (element for group in groups for element in group.removed)
        added = (element for group in groups for element in group.added)
        try:
            numbers = list(
                wire.attempt(self._netlink, wire.element_messages(table, removed, added), commits=False).values()
            )
        except OSError as error:
            numbers = [error.errno or 0]
        if all(number in _PASSING for number in numbers):
            return
        if len(groups) == 1:
            yield groups[0]
        else:
            yield from self._offenders(table, groups[: len(groups) // 2])
            yield from self._offenders(table, groups[len(groups) // 2 :])

    def _write(self, commands: list[str]) -> None:
        if commands:
            with self.monitor.writing():
                self._run(commands)

    def _run(self, commands: list[str]) -> str:
        try:
            status, output, errors = self._library.cmd("\n".join(commands))
        except UnicodeDecodeError:
            return ""  # somebody's comment: the table then counts as past mending
        if status:
            reason = " ".join(line.strip()[:200] for line in errors.splitlines()[:2])
            hint = " (nftables mode needs Linux 5.13 or later, with NAT)" if "not supported" in reason else ""
            raise WriteFailed(f"nftables: {reason}{hint}")
        return str(output)
