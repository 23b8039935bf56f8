"""A table as the kernel hands it out, for the questions that do not need the text of its rules.

A table is a row of entries, one for each rule. The built-in chains come first. Each other chain starts with an entry
whose target is ERROR, which holds the chain's name. A jump is a target without a name, which holds an offset.
"""

import contextlib
import ctypes
import itertools
import os
import re
import socket
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vipline.addresses import Family
from vipline_backends.iptables.syntax import DIRECT_GUARD_COMMENT, FILTER, ChainId, is_managed, is_ours

_IPT_SO_GET_INFO, _IPT_SO_GET_ENTRIES = 64, 65
_IPT_GETINFO = struct.Struct("=32sI5I24xI")  # name, valid_hooks, hook_entry, size
_IPT_GET_ENTRIES = struct.Struct("=32sI4x")  # name, size
# In ipt_entry and ip6t_entry, this is where target_offset is. next_offset, comefrom and the counters follow it.
_TARGET_OFFSET_AT = {4: 88, 6: 140}
_OFFSETS = struct.Struct("=HH").unpack_from
_ENTRY_SIZE = {4: 112, 6: 168}
_XT_ENTRY_TARGET_SIZE, _TARGET_NAME_AT = 32, 2
_XT_ERROR_TARGET_SIZE = 64
_XT_COUNTERS = struct.Struct("=QQ")  # pcnt, bcnt
_VERDICT = struct.Struct("=i")
_CHAIN_HEAD = re.compile(rb"ERROR\0.{24}([^\0]+)", re.DOTALL)
_ERROR_INITIAL = ord("E")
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
    info = bytearray(_IPT_GETINFO.size)
    info[: len(table)] = table.encode()
    _getsockopt(family, _IPT_SO_GET_INFO, info)
    return bytes(info)


class Copy(NamedTuple):
    """A table's summary, and the entries that it describes."""

    family: Family
    summary: bytes
    entries: bytearray


def fetch(family: Family, table: str) -> Copy:
    for _ in range(_READ_ATTEMPTS):
        if not (info := summary(family, table)):
            return Copy(family, info, bytearray())
        size = _IPT_GETINFO.unpack(info)[-1]
        entries = bytearray(_IPT_GET_ENTRIES.size + size)
        _IPT_GET_ENTRIES.pack_into(entries, 0, table.encode(), size)
        with contextlib.suppress(BlockingIOError):  # The table was replaced between the two calls.
            _getsockopt(family, _IPT_SO_GET_ENTRIES, entries)
            del entries[: _IPT_GET_ENTRIES.size]
            return Copy(family, info, entries)
    raise BlockingIOError(f"the legacy {table} table changed during each of {_READ_ATTEMPTS} attempts to read it")


def chain_names(family: Family, table: str) -> list[str]:
    """The built-in chains are left out, and so is the last entry, which only marks the end."""
    return [name.decode(errors="surrogateescape") for name in _CHAIN_HEAD.findall(fetch(family, table).entries)][:-1]


def has_direct_guard(family: Family) -> bool:
    return family == 4 and DIRECT_GUARD_COMMENT.encode() in fetch(family, FILTER).entries


def first_packet_counts(copy: Copy) -> Iterator[tuple[str, int]]:
    """Each chain that is not built in, with the count of its first rule. The counters end an entry's fixed part."""
    for head in _CHAIN_HEAD.finditer(copy.entries):
        rule = head.start() - _TARGET_NAME_AT + _XT_ERROR_TARGET_SIZE
        if (end := rule + _ENTRY_SIZE[copy.family]) <= len(copy.entries):
            packets, _ = _XT_COUNTERS.unpack_from(copy.entries, end - _XT_COUNTERS.size)
            yield head[1].decode(errors="surrogateescape"), packets


def checksum_of(copy: Copy, table: str) -> int:
    """It covers our chains and hooks, and neither traffic nor other programs' rules affect it. It spoils the copy."""
    family, info, entries = copy
    if not info:
        return 0
    heads, jumps = _walk(family, entries)
    starts, view = sorted(heads), memoryview(entries)
    _, valid_hooks, *hook_entries, _ = _IPT_GETINFO.unpack(info)
    hooks = sorted(start for number, start in enumerate(hook_entries) if valid_hooks >> number & 1)
    # A jump leads to the entry after a chain's head. Offsets move with others' rules, so names take their place.
    head_size = len(entries) - starts[-1]
    checksum = 0
    for start, verdict_at, destination in jumps:
        name = heads.get(destination - head_size, "")
        _VERDICT.pack_into(entries, verdict_at, zlib.crc32(name.encode(errors="surrogateescape")) >> 1)
        if start < starts[0] and is_ours(name):
            checksum = zlib.crc32(view[start : verdict_at + _VERDICT.size], checksum ^ bisect_right(hooks, start))
    for start, end in itertools.pairwise(starts):
        if is_managed(ChainId(table, heads[start])):
            checksum = zlib.crc32(view[start:end], checksum)
    return checksum


def _walk(family: Family, entries: bytearray) -> tuple[dict[int, str], list[tuple[int, int, int]]]:
    """Clear the counters. Return the chains by their offsets, and each jump's entry, verdict and destination."""
    heads, jumps = {}, []
    offsets_at, entry_size = _TARGET_OFFSET_AT[family], _ENTRY_SIZE[family]
    volatile_at = offsets_at + 4
    zeros, start, size = bytes(entry_size - volatile_at), 0, len(entries)
    while start < size:
        target_offset, next_offset = _OFFSETS(entries, start + offsets_at)
        entries[start + volatile_at : start + entry_size] = zeros
        target = start + target_offset
        initial = entries[target + _TARGET_NAME_AT]
        if not initial:
            (verdict,) = _VERDICT.unpack_from(entries, target + _XT_ENTRY_TARGET_SIZE)
            if verdict >= 0:
                jumps.append((start, target + _XT_ENTRY_TARGET_SIZE, verdict))
        elif initial == _ERROR_INITIAL and (head := _CHAIN_HEAD.match(entries, target + _TARGET_NAME_AT)):
            heads[start] = head[1].decode(errors="surrogateescape")
        start += next_offset or size
    return heads, jumps


def _getsockopt(family: Family, option: int, buffer: bytearray) -> None:
    """`socket.getsockopt` cannot pass the table's name in."""
    domain, level = (socket.AF_INET, socket.IPPROTO_IP) if family == 4 else (socket.AF_INET6, socket.IPPROTO_IPV6)
    with socket.socket(domain, socket.SOCK_DGRAM) as handle:
        address, size = ctypes.byref(ctypes.c_char.from_buffer(buffer)), ctypes.c_uint(len(buffer))
        if _libc.getsockopt(handle.fileno(), level, option, address, ctypes.byref(size)):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
