"""Keeping endpoints in the slots that they have, so that a change writes only the slots that it must.

Where the kernel picks a slot at random, every order of a pool's slots means the same. So an order is never drift: a
plan from the kernel's state keeps the one that it finds. Slots stay dense, since a retry takes the next one.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from itertools import compress, count

from vipline.model import Endpoint, Forward, Scheduler, lost_and_gained
from vipline_backends.kit.slots import slots_for_each

# A placeholder for a slot that is missing from the kernel.
NO_ENDPOINT = Endpoint("", 0)
# The core makes new Endpoint objects at each change of a pool up to about this size.
_SMALL_POOL = 500
_AT_RANDOM = None, Scheduler.RANDOM


def has_free_order(pool: Forward) -> bool:
    """Whether the slots may be in any order. They may not for a hash, for round robin, or with a shared table."""
    return pool.scheduler in _AT_RANDOM and not (pool.shares_table and pool.weights)


class SlotOrders:
    """The orders of pools that have a free one, each under a name of the caller's. A new pool's slots are sorted."""

    def __init__(self) -> None:
        self._unsorted: dict[Hashable, Sequence[Endpoint]] = {}

    def slots(self, name: Hashable, pool: Forward) -> Sequence[Endpoint]:
        return self._unsorted.get(name) or _sorted_slots(pool)

    def adopt(self, name: Hashable, pool: Forward, actual_at: Callable[[int], Endpoint]) -> None:
        """Start from what the kernel has in each slot."""
        desired = _sorted_slots(pool)
        actual = list(map(actual_at, range(len(desired))))
        self._remember(name, _rearranged(actual, *lost_and_gained(sorted(actual), desired)), desired)

    def advance(self, name: Hashable, old: Forward | None, new: Forward | None) -> None:
        """Follow a change. None stands for no pool, or one without a free order."""
        order = self._unsorted.pop(name, None)
        if old and new:
            before = _sorted_slots(old)
            desired = _sorted_slots(new)
            self._remember(name, _rearranged(order or before, *lost_and_gained(before, desired)), desired)

    def _remember(self, name: Hashable, order: Sequence[Endpoint], desired: tuple[Endpoint, ...]) -> None:
        if len(order) <= _SMALL_POOL:  # Share the pool's objects, rather than keep equal ones alive.
            order = tuple(map({endpoint: endpoint for endpoint in desired}.__getitem__, order))
        if order != desired:
            self._unsorted[name] = order


def _sorted_slots(pool: Forward) -> tuple[Endpoint, ...]:
    if not pool.weights:
        return pool.endpoints
    counts = zip(pool.endpoints, slots_for_each(pool.weights), strict=True)
    return tuple([endpoint for endpoint, copies in counts for _ in range(copies)])


def _rearranged(order: Sequence[Endpoint], lost: list[Endpoint], gained: list[Endpoint]) -> tuple[Endpoint, ...]:
    """A gained endpoint takes a freed slot or a new one. A slot that stays free is filled from the end."""
    slots = list(order)
    to_free = Counter(lost)
    freed = []
    for slot in compress(count(), map(to_free.__contains__, order)) if lost else ():
        if to_free[order[slot]]:
            to_free[order[slot]] -= 1
            freed.append(slot)
    for slot, endpoint in zip(freed, gained, strict=False):
        slots[slot] = endpoint
    slots += gained[len(freed) :]
    for slot in reversed(freed[len(gained) :]):
        slots[slot] = slots[-1]
        slots.pop()
    return tuple(slots)
