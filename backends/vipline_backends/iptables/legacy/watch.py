"""Noticing that somebody else has changed our rules. The legacy tables notify nobody."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator

from vipline.addresses import FAMILIES, Family
from vipline.kernel import xtables
from vipline_backends.iptables.legacy import raw
from vipline_backends.iptables.syntax import FILTER, NAT

_CPU_SHARE = 0.003


class Watch:
    """Compares a checksum of our rules whenever a table's size changes, and also periodically within a CPU budget."""

    def __init__(self) -> None:
        # The summary and the checksum of each table.
        self._known: dict[tuple[Family, str], tuple[bytes, int]] = {}
        for table in itertools.product(FAMILIES, (NAT, FILTER)):
            self._remember(table, xtables.fetch(*table))
        self._has_drifted = False
        self._next_full_comparison = 0.0

    def drifted(self) -> bool:
        is_full = time.monotonic() >= self._next_full_comparison
        started = time.thread_time()
        for table, (summary, _) in list(self._known.items()):
            if is_full or xtables.summary(*table) != summary:
                self._compare(table, xtables.fetch(*table))
        if is_full:
            self._next_full_comparison = time.monotonic() + (time.thread_time() - started) / _CPU_SHARE
        return self._has_drifted

    @contextlib.contextmanager
    def writing(self, family: Family, tables: Iterable[str]) -> Iterator[None]:
        """Wrap a write of ours. Hold the xtables lock, so that no other change comes between the two checksums."""
        before = {(family, table): xtables.fetch(family, table) for table in tables}
        yield
        # The checksums come after the write, so that they do not delay it.
        while before:
            table, copy = before.popitem()
            self._compare(table, copy)
            del copy
            self._remember(table, xtables.fetch(*table))

    def _remember(self, table: tuple[Family, str], copy: xtables.RawTable) -> None:
        self._known[table] = copy.summary, raw.checksum_of(copy, table[1])

    def _compare(self, table: tuple[Family, str], copy: xtables.RawTable) -> None:
        _, before = self._known[table]
        self._remember(table, copy)
        self._has_drifted |= self._known[table][1] != before
