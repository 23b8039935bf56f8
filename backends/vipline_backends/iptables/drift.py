"""Noticing that somebody else has changed our rules, in each variant."""

import contextlib
import ctypes
import os
import socket
import struct
import time
import zlib
from collections.abc import Iterator

from vipline.addresses import FAMILIES, Family
from vipline.kernel.netlink import NETLINK_NETFILTER, Netlink
from vipline_backends.iptables.syntax import FILTER, MARK_MASQUERADE, NAT, PREFIX
from vipline_backends.iptables.variant import legacy_tables
from vipline_backends.kit.monitor import Monitor
from vipline_backends.kit.nft.wire import DELETE_TABLE

_GET_INFO, _GET_ENTRIES = 64, 65
_INFO = struct.Struct("=32s48xI")  # the name, and at the end the size of the entries
_ENTRIES_HEADER = struct.Struct("=32sI4x")
_NEXT_OFFSET = struct.Struct("=H").unpack_from
# Where an entry keeps its length, and its packet counters.
_ENTRY_LAYOUT = {4: (90, 96), 6: (142, 152)}
_NO_COUNTS = bytes(16)
_SHARE_OF_A_CORE = 0.003


def _concerns_us(kind: int, payload: bytes) -> bool:
    return PREFIX.encode() in payload or MARK_MASQUERADE.encode() in payload or kind == DELETE_TABLE


class NftWatch:
    def __init__(self) -> None:
        self._netlink = Netlink(NETLINK_NETFILTER)
        self._monitor = Monitor(self._netlink, _concerns_us)

    def close(self) -> None:
        self._monitor.close()
        self._netlink.close()

    def reset(self) -> None:
        self._monitor.reset()

    def drifted(self) -> bool:
        return self._monitor.heard_of_changes()

    def writing(self, family: Family, tables: list[str]) -> contextlib.AbstractContextManager[None]:
        return self._monitor.writing(commits=len(tables))


class LegacyWatch:
    """The legacy tables tell nobody of a change. Their sizes are compared at each look, and their content as
    often as a small share of a core allows."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None, use_errno=True)
        self._known: dict[tuple[Family, str], tuple[bytes, int]] = {}
        self._is_suspicious = False
        self._next_full_look = 0.0

    def close(self) -> None:
        self._known.clear()

    def reset(self) -> None:
        self._known = {(family, table): self._look(family, table) for family in FAMILIES for table in (NAT, FILTER)}
        self._is_suspicious = False

    def drifted(self) -> bool:
        if time.monotonic() < self._next_full_look:
            return self._is_suspicious or any(self._info(*table) != known[0] for table, known in self._known.items())
        started = time.thread_time()
        differs = any(self._look(*table) != known for table, known in self._known.items())
        self._next_full_look = time.monotonic() + (time.thread_time() - started) / _SHARE_OF_A_CORE
        return self._is_suspicious or differs

    @contextlib.contextmanager
    def writing(self, family: Family, tables: list[str]) -> Iterator[None]:
        """Use it under the lock, so that the only change between the two looks is ours."""
        self._is_suspicious |= any(self._look(family, table) != self._known[family, table] for table in tables)
        yield
        self._known |= {(family, table): self._look(family, table) for table in tables}

    def _look(self, family: Family, table: str) -> tuple[bytes, int]:
        info = self._info(family, table)
        if not info:
            return info, 0
        size = _INFO.unpack(info)[1]
        entries = bytearray(_ENTRIES_HEADER.size + size)
        _ENTRIES_HEADER.pack_into(entries, 0, table.encode(), size)
        try:
            self._ask(family, _GET_ENTRIES, entries)
        except BlockingIOError:  # it was replaced just now
            return b"", -1
        length_at, counters_at = _ENTRY_LAYOUT[family]
        offset = _ENTRIES_HEADER.size
        while offset < len(entries):
            entries[offset + counters_at : offset + counters_at + len(_NO_COUNTS)] = _NO_COUNTS
            offset += _NEXT_OFFSET(entries, offset + length_at)[0] or len(entries)
        return info, zlib.crc32(entries)

    def _info(self, family: Family, table: str) -> bytes:
        if table not in legacy_tables(family):
            return b""
        info = bytearray(_INFO.pack(table.encode(), 0))
        self._ask(family, _GET_INFO, info)
        return bytes(info)

    def _ask(self, family: Family, option: int, buffer: bytearray) -> None:
        """`socket.getsockopt` cannot pass the table's name in."""
        domain, level = (socket.AF_INET, socket.IPPROTO_IP) if family == 4 else (socket.AF_INET6, socket.IPPROTO_IPV6)
        with socket.socket(domain, socket.SOCK_DGRAM) as handle:
            address, size = ctypes.byref(ctypes.c_char.from_buffer(buffer)), ctypes.c_uint(len(buffer))
            if self._libc.getsockopt(handle.fileno(), level, option, address, ctypes.byref(size)):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
