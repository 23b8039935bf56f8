"""Chain names, counters and a checksum of a legacy table, read without running iptables-legacy-save.

A table is a row of entries, one for each rule. The built-in chains come first. Each other chain starts with an entry
whose target is ERROR, which holds the chain's name. A jump is a target without a name, which holds an offset.
"""

import itertools
import re
import struct
import zlib
from bisect import bisect_right
from collections.abc import Iterator

from vipline.addresses import Family
from vipline.kernel.xtables import ENTRY_SIZE, IPT_GETINFO, VERDICT, XT_ENTRY_TARGET_SIZE, RawTable, fetch
from vipline_backends.iptables.syntax import DIRECT_GUARD_COMMENT, FILTER, ChainId, is_managed, is_ours

# In ipt_entry and ip6t_entry, this is where target_offset is. next_offset, comefrom and the counters follow it.
_TARGET_OFFSET_AT = {4: 88, 6: 140}
_OFFSETS = struct.Struct("=HH").unpack_from
_TARGET_NAME_AT = 2
_XT_ERROR_TARGET_SIZE = 64
_XT_COUNTERS = struct.Struct("=QQ")  # pcnt, bcnt
_CHAIN_HEAD = re.compile(rb"ERROR\0.{24}([^\0]+)", re.DOTALL)
_ERROR_INITIAL = ord("E")


def chain_names(family: Family, table: str) -> list[str]:
    """The names of the user-defined chains. The last ERROR entry is no chain, and only marks the table's end."""
    return [name.decode(errors="surrogateescape") for name in _CHAIN_HEAD.findall(fetch(family, table).entries)][:-1]


def has_direct_guard(family: Family) -> bool:
    return family == 4 and DIRECT_GUARD_COMMENT.encode() in fetch(family, FILTER).entries


def first_packet_counts(copy: RawTable) -> Iterator[tuple[str, int]]:
    """Each chain that is not built in, with the count of its first rule. The counters end an entry's fixed part."""
    for head in _CHAIN_HEAD.finditer(copy.entries):
        rule = head.start() - _TARGET_NAME_AT + _XT_ERROR_TARGET_SIZE
        if (end := rule + ENTRY_SIZE[copy.family]) <= len(copy.entries):
            packets, _ = _XT_COUNTERS.unpack_from(copy.entries, end - _XT_COUNTERS.size)
            yield head[1].decode(errors="surrogateescape"), packets


def checksum_of(copy: RawTable, table: str) -> int:
    """A checksum of our chains and hooks, which traffic and other programs' rules do not affect. Modifies `copy`."""
    family, info, entries = copy
    if not info:
        return 0
    heads, jumps = _walk(family, entries)
    starts = sorted(heads)
    view = memoryview(entries)
    _, valid_hooks, *hook_entries, _ = IPT_GETINFO.unpack(info)
    hooks = sorted(start for number, start in enumerate(hook_entries) if valid_hooks >> number & 1)
    # A jump leads to the entry after a chain's head. Offsets move with others' rules, so names take their place.
    head_size = len(entries) - starts[-1]
    checksum = 0
    for start, verdict_at, destination in jumps:
        name = heads.get(destination - head_size, "")
        VERDICT.pack_into(entries, verdict_at, zlib.crc32(name.encode(errors="surrogateescape")) >> 1)
        if start < starts[0] and is_ours(name):
            checksum = zlib.crc32(view[start : verdict_at + VERDICT.size], checksum ^ bisect_right(hooks, start))
    for start, end in itertools.pairwise(starts):
        if is_managed(ChainId(table, heads[start])):
            checksum = zlib.crc32(view[start:end], checksum)
    return checksum


def _walk(family: Family, entries: bytearray) -> tuple[dict[int, str], list[tuple[int, int, int]]]:
    """Clear the counters. Return the chains by their offsets, and each jump's entry, verdict and destination."""
    heads = {}
    jumps = []
    offsets_at = _TARGET_OFFSET_AT[family]
    entry_size = ENTRY_SIZE[family]
    volatile_at = offsets_at + 4
    zeros = bytes(entry_size - volatile_at)
    start = 0
    size = len(entries)
    while start < size:
        target_offset, next_offset = _OFFSETS(entries, start + offsets_at)
        entries[start + volatile_at : start + entry_size] = zeros
        target = start + target_offset
        initial = entries[target + _TARGET_NAME_AT]
        if not initial:
            (verdict,) = VERDICT.unpack_from(entries, target + XT_ENTRY_TARGET_SIZE)
            if verdict >= 0:
                jumps.append((start, target + XT_ENTRY_TARGET_SIZE, verdict))
        elif initial == _ERROR_INITIAL and (head := _CHAIN_HEAD.match(entries, target + _TARGET_NAME_AT)):
            heads[start] = head[1].decode(errors="surrogateescape")
        start += next_offset or size
    return heads, jumps
