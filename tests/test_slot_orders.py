"""Endpoints keep their slots, and no order of the slots is drift."""

import random
from collections import Counter

import pytest

from vipline.model import Endpoint, Forward, lost_and_gained
from vipline_backends.kit.slot_orders import NO_ENDPOINT, SlotOrders
from vipline_backends.kit.slots import pool_slots


def random_pool(rng, most):
    numbers = rng.sample(range(most), rng.randint(max(1, most - 12), most))
    endpoints = tuple(sorted(Endpoint(f"10.128.{n >> 8}.{n & 255}", 80) for n in numbers))
    return Forward(endpoints, weights=tuple(rng.randint(1, 3) for _ in numbers) if rng.random() < 0.3 else ())


@pytest.mark.parametrize("most", [3, 12, 700])
def test_a_change_moves_only_the_slots_that_it_must(most):
    rng = random.Random(most)
    orders = SlotOrders()
    old = random_pool(rng, most)
    for _ in range(60):
        new = random_pool(rng, most)
        before = orders.slots("web", old)
        orders.advance("web", old, new)
        after = orders.slots("web", new)
        assert Counter(after) == Counter(pool_slots(new))
        lost = Counter(before) - Counter(after)
        gained = Counter(after) - Counter(before)
        assert tuple(map(Counter, lost_and_gained(sorted(before), sorted(after)))) == (lost, gained)
        assert sum(was != now for was, now in zip(before, after, strict=False)) <= lost.total()
        old = new


@pytest.mark.parametrize("most", [3, 12, 700])
def test_any_order_is_adopted_and_only_wrong_slots_are_repaired(most):
    rng = random.Random(most)
    for _ in range(40):
        pool = random_pool(rng, most)
        actual = rng.sample(pool_slots(pool), len(pool_slots(pool)))
        wrong = rng.sample(range(len(actual)), rng.randint(0, 1))
        for slot in wrong:
            actual[slot] = rng.choice([NO_ENDPOINT, Endpoint("10.9.9.9", 80), *pool.endpoints[:1]])
        orders = SlotOrders()
        orders.adopt("web", pool, actual.__getitem__)
        adopted = orders.slots("web", pool)
        assert Counter(adopted) == Counter(pool_slots(pool))
        assert sum(was != now for was, now in zip(actual, adopted, strict=True)) <= len(wrong)
