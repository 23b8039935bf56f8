"""The table of a consistent hash. It depends on `Hashing` alone, so every node and every restart find the same.

The hash's range is cut into 1,021 cells, which a split shares out among its groups. A group with eight cells or more
for each endpoint gives each cell to the endpoint that draws the highest number for it, so one that leaves moves no
other's. With fewer, that would leave some endpoints idle. Then each cell is cut into 16 slots, and their shares are
evened out. The kernel scales a hash to the table's size, so a client stays within its cell when the table grows.
"""

import heapq
import math
import sys
from array import array
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

from vipline.model import Hashing

CELLS = 1021
# Fixed, so that every node and every restart computes the same.
HASH_SEED = 1
_CELLS_FOR_EACH = 8
_SLOTS_IN_CELL = 16
_SLOTS = CELLS * _SLOTS_IN_CELL
# With this many claims per slot, one slot in twenty stays unclaimed. `_even_out` uses those to correct the shares.
_CLAIMS_PER_SLOT = 3
# An endpoint keeps up to this many times its share. With no slack, one that leaves would move many others' slots.
_SLACK = 1.2
# Multiples of the golden ratio lie evenly on a circle, however many are taken. This is its fraction in 32 bits.
_GOLDEN = 0x9E3779B9
_WORD = 0xFFFFFFFF
_SCATTERED_CELLS = sorted(range(CELLS), key=lambda cell: cell * _GOLDEN & _WORD)


class _WeightedEndpoint(NamedTuple):
    # The endpoint's index in its pool.
    place: int
    name: bytes
    weight: int


def table_size(hashing: Hashing) -> int:
    if not hashing.groups:
        return CELLS if len(hashing.names) <= _capacity(CELLS) else _SLOTS
    return len(hash_table(hashing))


# A change needs the old pool's table as well as the new one's. Most tables take 2 kB.
@lru_cache(1024)
def hash_table(hashing: Hashing) -> "array[int]":
    """For each slot, the place of an endpoint in its pool."""
    groups: dict[int, list[_WeightedEndpoint]] = {}
    for place, name in enumerate(hashing.names):
        member = _WeightedEndpoint(place, str(name).encode(), hashing.weights[place] if hashing.weights else 1)
        groups.setdefault(hashing.groups[place] if hashing.groups else 0, []).append(member)
    if len(groups) == 1:
        return array("H", _share(_SCATTERED_CELLS, *groups.values()))
    cells = _cells_of_groups(hashing.percentages, sorted(groups))
    tables = {
        group: _share([cell for cell in _SCATTERED_CELLS if cells[cell] == group], members)
        for group, members in groups.items()
    }
    size = max(map(len, tables.values()))
    owners = (tables[cells[slot * CELLS // size]] for slot in range(size))
    return array("H", [table[slot * len(table) // size] for slot, table in enumerate(owners)])


def _cells_of_groups(percentages: Sequence[float], present: Sequence[int]) -> list[int]:
    """The group of each cell. An absent group has its cells too, so that no other's move when it comes or goes."""
    rest = len(percentages)
    cells = dict(_assign_cells(_SCATTERED_CELLS, dict(enumerate([*percentages, max(100 - sum(percentages), 0)]))))
    successors = {rest: 1.0} if rest in present else {group: percentages[group] for group in present}
    cells |= _assign_cells([cell for cell in _SCATTERED_CELLS if cells[cell] not in present], successors)
    return [cells[cell] for cell in range(CELLS)]


def _assign_cells(cells: Sequence[int], shares: dict[int, float]) -> Iterator[tuple[int, int]]:
    """Give each group a run of cells in proportion to its share, and at least one while there are enough."""
    shares = {group: share for group, share in shares.items() if share}
    start = 0
    total = sum(shares.values())
    for left, (group, so_far) in enumerate(zip(shares, accumulate(shares.values()), strict=True), 1 - len(shares)):
        end = min(max(round(len(cells) * so_far / total), start + 1), len(cells) + left)
        yield from ((cell, group) for cell in cells[start:end])
        start = max(end, 0)


def _capacity(cells: int) -> int:
    return math.ceil(cells / _CELLS_FOR_EACH)


def _share(cells: Sequence[int], members: list[_WeightedEndpoint]) -> list[int]:
    """A table for one group. Only the slots in its cells mean anything."""
    capacity = max(_capacity(len(cells)), 1)
    if len(members) <= capacity:
        return _rendezvous(members)
    table = _claimed(members)
    # Cells are given over to slots a few at a time, so that no one endpoint's arrival moves many clients.
    if whole := cells[len(cells) * (len(members) - capacity) // capacity :]:
        winners = _rendezvous(members)
        for cell in whole:
            table[cell * _SLOTS_IN_CELL : (cell + 1) * _SLOTS_IN_CELL] = [winners[cell]] * _SLOTS_IN_CELL
    _even_out(table, [cell * _SLOTS_IN_CELL + part for part in range(_SLOTS_IN_CELL) for cell in cells], members)
    return table


def _claimed(members: Sequence[_WeightedEndpoint]) -> list[int]:
    """Each endpoint claims random slots at a rate set by its weight. The first claim wins, and -1 is unclaimed."""
    pace = _CLAIMS_PER_SLOT * _SLOTS / sum(member.weight for member in members)
    claims = []
    for member in members:
        start, *draws = _draws(member, 1 + math.ceil(pace * member.weight))
        claims += [
            ((turn + start / 2**32) / member.weight, draw % _SLOTS, member.place) for turn, draw in enumerate(draws)
        ]
    claims.sort(key=itemgetter(0), reverse=True)
    table = [-1] * _SLOTS
    for _, slot, place in claims:
        table[slot] = place
    return table


def _even_out(table: list[int], slots: Sequence[int], members: Sequence[_WeightedEndpoint]) -> None:
    """Give unclaimed slots, and those beyond their endpoint's slack, to the endpoints that have the fewest."""
    share = len(slots) / sum(member.weight for member in members)
    limits = {
        member.place: max(math.ceil(share * member.weight), int(_SLACK * share * member.weight)) for member in members
    }
    counts = dict.fromkeys(limits, 0)
    is_free = bytearray(_SLOTS)
    for slot in slots:
        if (owner := table[slot]) >= 0 and counts[owner] < limits[owner]:
            counts[owner] += 1
        else:
            is_free[slot] = True
    least_loaded = sorted((counts[member.place] / member.weight, _draws(member, 1)[0], member) for member in members)
    for _ in range(is_free.count(True)):
        _, draw, member = least_loaded[0]
        # The endpoint takes the first free slot after a pseudo-random point that depends on its slot count.
        counts[member.place] += 1
        slot = is_free.find(True, (draw + counts[member.place] * _GOLDEN) % _SLOTS)
        slot = is_free.find(True) if slot < 0 else slot
        table[slot] = member.place
        is_free[slot] = False
        heapq.heapreplace(least_loaded, (counts[member.place] / member.weight, draw, member))


def _rendezvous(members: Sequence[_WeightedEndpoint]) -> list[int]:
    draws: list[Sequence[float]] = [_draws(member, CELLS) for member in members]
    if len({member.weight for member in members}) > 1:
        # The logarithm of a uniform draw, divided by the weight, is highest as often as that weight's share.
        rows = zip(draws, members, strict=True)
        draws = [[math.log((draw + 1) / 2**32) / member.weight for draw in row] for row, member in rows]
    columns = list(zip(*draws, strict=True))
    places = [member.place for member in members]
    return list(map(places.__getitem__, map(tuple.index, columns, map(max, columns))))


def _draws(member: _WeightedEndpoint, count: int) -> "array[int]":
    from hashlib import shake_128

    draws = array("I", shake_128(member.name).digest(4 * count))
    if sys.byteorder == "big":
        draws.byteswap()
    return draws
