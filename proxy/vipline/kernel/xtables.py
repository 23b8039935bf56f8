"""Reading a table of iptables-legacy as the kernel hands it out: a row of entries, one for each rule."""

import contextlib
import ctypes
import os
import socket
import struct
from pathlib import Path
from typing import NamedTuple

from vipline.addresses import Family

_IPT_SO_GET_INFO = 64
_IPT_SO_GET_ENTRIES = 65
IPT_GETINFO = struct.Struct("=32sI5I24xI")  # name, valid_hooks, hook_entry, size
_UNDERFLOWS = struct.Struct("=56x5I")  # The offset of each built-in chain's policy, in the same structure.
_IPT_GET_ENTRIES = struct.Struct("=32sI4x")  # name, size
ENTRY_SIZE = {4: 112, 6: 168}  # struct ipt_entry and struct ip6t_entry
XT_ENTRY_TARGET_SIZE = 32
VERDICT = struct.Struct("=i")
_VERDICT_DROP = -1  # -NF_DROP - 1
_READ_ATTEMPTS = 10
_libc = ctypes.CDLL(None, use_errno=True)


def table_names(family: Family) -> list[str]:
    """The tables that exist. Asking the kernel about any other would create it."""
    try:
        return Path(f"/proc/thread-self/net/{'ip' if family == 4 else 'ip6'}_tables_names").read_text().split()
    except FileNotFoundError:
        return []


def summary(family: Family, table: str) -> bytes:
    """The table's size, and where its built-in chains start and end. It is empty if there is no such table."""
    if table not in table_names(family):
        return b""
    info = bytearray(IPT_GETINFO.size)
    info[: len(table)] = table.encode()
    _getsockopt(family, _IPT_SO_GET_INFO, info)
    return bytes(info)


class RawTable(NamedTuple):
    """A table's summary, and the entries that it describes."""

    family: Family
    summary: bytes
    entries: bytearray


def fetch(family: Family, table: str) -> RawTable:
    for _ in range(_READ_ATTEMPTS):
        if not (info := summary(family, table)):
            return RawTable(family, info, bytearray())
        size = IPT_GETINFO.unpack(info)[-1]
        entries = bytearray(_IPT_GET_ENTRIES.size + size)
        _IPT_GET_ENTRIES.pack_into(entries, 0, table.encode(), size)
        with contextlib.suppress(BlockingIOError):  # The table was replaced between the two calls.
            _getsockopt(family, _IPT_SO_GET_ENTRIES, entries)
            del entries[: _IPT_GET_ENTRIES.size]
            return RawTable(family, info, entries)
    raise BlockingIOError(f"the legacy {table} table changed during each of {_READ_ATTEMPTS} attempts to read it")


def has_drop_policy(table: RawTable, hook_number: int) -> bool:
    if not table.summary:
        return False
    policy_entry = _UNDERFLOWS.unpack_from(table.summary)[hook_number]
    (verdict,) = VERDICT.unpack_from(table.entries, policy_entry + ENTRY_SIZE[table.family] + XT_ENTRY_TARGET_SIZE)
    return bool(verdict == _VERDICT_DROP)


def _getsockopt(family: Family, option: int, buffer: bytearray) -> None:
    """`socket.getsockopt` cannot pass the table's name in."""
    domain, level = (socket.AF_INET, socket.IPPROTO_IP) if family == 4 else (socket.AF_INET6, socket.IPPROTO_IPV6)
    with socket.socket(domain, socket.SOCK_DGRAM) as handle:
        address, size = ctypes.byref(ctypes.c_char.from_buffer(buffer)), ctypes.c_uint(len(buffer))
        if _libc.getsockopt(handle.fileno(), level, option, address, ctypes.byref(size)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
