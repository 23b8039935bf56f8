"""Noticing that somebody else has changed our rules. The legacy tables notify nobody."""

import contextlib
import itertools
import time
from collections.abc import Iterable, Iterator

from vipline.addresses import FAMILIES, Family
from vipline_backends.iptables.legacy import raw
from vipline_backends.iptables.syntax import FILTER, NAT

_SHARE_OF_A_CORE = 0.003


class Watch:
    """It compares our part of a table when the table's size changes, and as often as a share of a core allows."""

    def __init__(self) -> None:
        # The summary and the checksum of each table.
        self._known: dict[tuple[Family, str], tuple[bytes, int]] = {}
        for table in itertools.product(FAMILIES, (NAT, FILTER)):
            self._remember(table, raw.fetch(*table))
        self._has_drifted = False
        self._next_full_comparison = 0.0

    def drifted(self) -> bool:
        is_full, started = time.monotonic() >= self._next_full_comparison, time.thread_time()
        for table, (summary, _) in list(self._known.items()):
            if is_full or raw.summary(*table) != summary:
                self._compare(table, raw.fetch(*table))
        if is_full:
            self._next_full_comparison = time.monotonic() + (time.thread_time() - started) / _SHARE_OF_A_CORE
        return self._has_drifted

    @contextlib.contextmanager
    def writing(self, family: Family, tables: Iterable[str]) -> Iterator[None]:
        """Use it under the lock, so that the only change between the two copies is ours."""
        before = {(family, table): raw.fetch(family, table) for table in tables}
        yield
        # The checksums come after the write, so that they do not delay it.
        while before:
            table, copy = before.popitem()
            self._compare(table, copy)
            del copy
            self._remember(table, raw.fetch(*table))

    def _remember(self, table: tuple[Family, str], copy: raw.Copy) -> None:
        self._known[table] = copy.summary, raw.checksum_of(copy, table[1])

    def _compare(self, table: tuple[Family, str], copy: raw.Copy) -> None:
        _, before = self._known[table]
        self._remember(table, copy)
        self._has_drifted |= self._known[table][1] != before
