"""Numbering a pool's endpoints so that one change renumbers few of them."""

from functools import lru_cache
from zlib import crc32

from vipline.model import Endpoint


@lru_cache(64)
def slots(endpoints: tuple[Endpoint, ...]) -> list[Endpoint]:
    """The endpoints in an order that depends on them alone, so that a restart or `diff` finds the same one.

    In sorted order, one new endpoint would move all that follow it. Here each takes the first free slot of its
    own probe sequence, folded as in linear hashing, and a change moves about 2 ln n of them.
    """
    count = len(endpoints)
    size = 1 << (count - 1).bit_length()
    mask, fold = size - 1, size >> 1
    taken: dict[int, Endpoint] = {}
    for digest, endpoint in sorted([(crc32(it.address.encode(), it.port), it) for it in endpoints]):
        # CRCs of neighbouring addresses are related, and the multiplication hides that.
        mixed = digest * 0x9E3779B97F4A7C15
        probe, step = mixed >> 32, (mixed >> 48) | 1
        while True:
            slot = probe & mask
            if slot >= count:
                slot -= fold
            if slot not in taken:
                break
            probe += step
        taken[slot] = endpoint
    return [taken[slot] for slot in range(count)]
