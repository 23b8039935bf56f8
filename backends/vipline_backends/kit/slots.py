"""Putting a pool's endpoints in numbered slots, of which the kernel picks one for each connection.

The order depends on the pool alone, so that every node, a restart and `diff` all find the same. `slot_orders` has the
order that follows a pool's history instead.
"""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from zlib import crc32

from vipline.model import Endpoint, Forward, Hashing, Scheduler
from vipline_backends.kit.hashing import hash_table, table_size

# Weights that add up to more are rounded, to a tenth of a percent or to a tenth of an average endpoint's share.
_MAX_WEIGHTED_SLOTS = 1000
_SLOTS_PER_ENDPOINT = 10
# CRCs of neighbouring addresses are related, and a multiplication by this hides that.
_MIXER = 0x9E3779B97F4A7C15
_HASHES = Scheduler.SOURCE_HASH, Scheduler.FLOW_HASH


def is_hashed(pool: Forward) -> bool:
    return pool.scheduler in _HASHES and len(pool.endpoints) > 1


def slot_count(pool: Forward) -> int:
    if is_hashed(pool):
        return table_size(_hashing(pool))
    return sum(slots_for_each(pool.weights)) if pool.weights else len(pool.endpoints)


def pool_slots(pool: Forward) -> Sequence[Endpoint]:
    """The endpoint in each slot. An endpoint with a larger weight gets more slots."""
    if is_hashed(pool):
        return list(map(pool.endpoints.__getitem__, table_of(pool)))
    in_order = _slots_in_order(pool)
    first = in_order.index(pool.first_turn) if pool.first_turn else 0
    return [*in_order[first:], *in_order[:first]] if first else in_order


def table_of(pool: Forward) -> "array[int]":
    """For a pool with a hash or weights: the slots, each as the place of its endpoint in the pool."""
    return hash_table(_hashing(pool)) if is_hashed(pool) else _weighted_table(pool.weights)


def _hashing(pool: Forward) -> Hashing:
    return pool.hashing or Hashing(pool.endpoints, pool.weights)


@lru_cache(64)
def _weighted_table(weights: tuple[int, ...]) -> "array[int]":
    return array("H", [place for place, count in enumerate(slots_for_each(weights)) for _ in range(count)])


def _slots_in_order(pool: Forward) -> Sequence[Endpoint]:
    if not pool.weights:
        return slots(pool.endpoints)
    if pool.scheduler is Scheduler.ROUND_ROBIN:
        return list(map(pool.endpoints.__getitem__, weighted_round_robin(pool.weights)))
    counts = zip(pool.endpoints, slots_for_each(pool.weights), strict=True)
    copies = [(endpoint, copy) for endpoint, count in counts for copy in range(count)]
    return _placed(
        [(crc32(endpoint.address.encode(), endpoint.port + (copy << 16)), endpoint) for endpoint, copy in copies]
    )


@lru_cache(64)
def weighted_round_robin(weights: tuple[int, ...]) -> list[int]:
    """One cycle of weighted round robin, as indexes into the pool. Each endpoint is spread evenly over it."""
    counts = enumerate(slots_for_each(weights))
    turns = [((turn + 0.5) / count, place) for place, count in counts for turn in range(count)]
    return [place for _, place in sorted(turns)]


@lru_cache(64)
def slots_for_each(weights: tuple[int, ...]) -> tuple[int, ...]:
    total = sum(weights)
    limit = max(_MAX_WEIGHTED_SLOTS, _SLOTS_PER_ENDPOINT * len(weights))
    return weights if total <= limit else tuple(max(1, round(weight * limit / total)) for weight in weights)


@lru_cache(64)
def slots(endpoints: tuple[Endpoint, ...]) -> list[Endpoint]:
    """One slot for each endpoint."""
    return _placed([(crc32(endpoint.address.encode(), endpoint.port), endpoint) for endpoint in endpoints])


def _placed(hashed: list[tuple[int, Endpoint]]) -> list[Endpoint]:
    """Assign slots so that a change moves few endpoints. In sorted order, a new one would move all after it.

    Each endpoint takes the first free slot of its own probe sequence, folded as in linear hashing, and a change moves
    about 2 ln n of them.
    """
    count = len(hashed)
    size = 1 << (count - 1).bit_length()
    mask = size - 1
    fold = size >> 1
    taken: dict[int, Endpoint] = {}
    for digest, endpoint in sorted(hashed):
        mixed = digest * _MIXER
        probe = mixed >> 32
        step = (mixed >> 48) | 1
        while True:
            slot = probe & mask
            if slot >= count:
                slot -= fold
            if slot not in taken:
                break
            probe += step
        taken[slot] = endpoint
    return [taken[slot] for slot in range(count)]
