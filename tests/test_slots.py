"""The numbered slots from which the kernel picks an endpoint."""

import collections
import itertools

import pytest

from vipline.model import Endpoint, Forward, Hashing, Scheduler
from vipline_backends.kit.slots import pool_slots, slot_count

TEN = tuple(Endpoint(f"10.244.2.{n}", 8080) for n in range(40, 50))


def hashed(endpoints, weights=()):
    return pool_slots(Forward(endpoints, weights=weights, scheduler=Scheduler.SOURCE_HASH))


@pytest.mark.parametrize("scheduler", [None, *Scheduler])
@pytest.mark.parametrize("weights", [(), (9, 9, 2), (65535, 1, 20000)])
def test_each_endpoint_has_its_share_of_the_slots(scheduler, weights):
    pool = Forward(TEN[:3], weights=weights, scheduler=scheduler)
    counts = collections.Counter(pool_slots(pool))
    assert counts.total() == slot_count(pool) <= 1021
    assert {endpoint: counts[endpoint] / counts.total() for endpoint in pool.endpoints} == pytest.approx(
        pool.shares(), abs=0.04
    )


def test_an_endpoint_that_leaves_a_hash_moves_no_client_of_the_others():
    before = hashed(TEN)
    for gone in TEN:
        after = hashed(tuple(it for it in TEN if it != gone))
        assert {old for old, new in zip(before, after, strict=True) if old != new} == {gone}


def test_a_heavier_endpoint_only_gains_clients_of_a_hash():
    pairs = zip(hashed(TEN), hashed(TEN, (2, *[1] * 9)), strict=True)
    assert {new for old, new in pairs if old != new} == {TEN[0]}


def test_nodes_of_different_releases_hash_alike():
    """A change here would move clients during a rolling upgrade."""
    assert "".join(it.address[-1] for it in hashed(TEN)[:24]) == "848826597525675222944048"


def test_weighted_turns_are_spread_over_the_round():
    turns = pool_slots(Forward(TEN[:2], weights=(5, 3), scheduler=Scheduler.ROUND_ROBIN))
    assert max(len(list(run)) for _, run in itertools.groupby(turns * 2)) == 2


def many(count):
    return tuple(Endpoint(f"10.128.{n // 250}.{n % 250 + 1}", 80) for n in range(count))


def moved(before, after):
    """The share of clients that go from one endpoint of both pools to another."""
    size, both = max(len(before), len(after)), set(before) & set(after)
    pairs = ((before[n * len(before) // size], after[n * len(after) // size]) for n in range(size))
    return sum(old != new and old in both and new in both for old, new in pairs) / size


@pytest.mark.parametrize(
    ("count", "least", "most_moved"), [(129, 0.75, 0.07), (200, 0.75, 0.07), (500, 0.75, 0.03), (5000, 0.6, 0.03)]
)
def test_a_large_hash_is_fair_and_a_new_endpoint_moves_few_clients(count, least, most_moved):
    slots = hashed(many(count))
    shares = [it * count / len(slots) for it in collections.Counter(slots).values()]
    assert (len(shares), least < min(shares), max(shares) < 1.25) == (count, True, True)
    assert moved(hashed(many(count - 1)), slots) < most_moved


def test_a_large_hash_follows_weights():
    counts = collections.Counter(hashed(many(300), (1, 3) * 150))
    assert sum(counts[it] for it in many(300)[1::2]) / counts.total() == pytest.approx(0.75, abs=0.02)
    assert len(counts) == 300


def split(groups, percentages):
    """`groups` gives each endpoint's."""
    hashing = Hashing(tuple(groups), (), percentages, tuple(groups.values()))
    return pool_slots(Forward(tuple(groups), scheduler=Scheduler.SOURCE_HASH, hashing=hashing))


def test_a_canary_that_leaves_a_split_moves_no_client_of_the_others():
    groups = dict(zip(TEN, [0, 0, 1, *[2] * 7], strict=True))
    before = split(groups, (10.0, 20.0))
    assert [round(sum(groups[it] == n for it in before) / 10.21) for n in range(3)] == [10, 20, 70]
    for gone in TEN:
        assert moved(before, split({it: n for it, n in groups.items() if it != gone}, (10.0, 20.0))) == 0


@pytest.mark.parametrize("percentages", [(50.0,), (1.0,), (0.001,), (99.999,)])
def test_every_endpoint_of_a_split_has_clients(percentages):
    few = 0 if percentages[0] < 50 else 1
    groups = {it: few if n < (150 if percentages == (50.0,) else 5) else 1 - few for n, it in enumerate(many(300))}
    assert set(split(groups, percentages)) == set(groups)
