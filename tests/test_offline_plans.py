"""Plans between two sets of objects, on every backend, with no kernel."""

import itertools
import random

import pytest

from support.clusters import mutate
from support.manifests import annotated, serving
from support.slots import without_slot_order
from support.tracking import feed, settings, tracked
from vipline.backend import load_backend
from vipline.model import Endpoint, Origin
from vipline_backends.kit.ids import Ids
from vipline_backends.kit.rules import changed_rules, masquerade_tests
from vipline_backends.kit.slots import slots

MODES = "nftables", "iptables", "ipvs", "userspace"


def backend_for(mode):
    return load_backend(mode, settings(mode=mode, ipvs_drain_timeout=0))


@pytest.mark.parametrize("mode", MODES)
def test_render_does_not_depend_on_the_order_of_objects(mode):
    rng, cluster = random.Random(3), {}
    for _ in range(80):
        mutate(rng, cluster)
    orders = (rng.sample(list(cluster.values()), len(cluster)) for _ in range(4))
    renders = [backend_for(mode).render(tracked(*objects).ruleset) for objects in orders]
    assert renders[1:] == renders[:-1]
    assert "10.96.0." in renders[0][0].text


@pytest.mark.parametrize("mode", ["nftables", "iptables", "userspace"])
@pytest.mark.parametrize("seed", range(5))
def test_the_printed_changes_add_up_to_a_fresh_render(mode, seed):
    rng, cluster, tracker, backend = random.Random(seed), {}, tracked(), backend_for(mode)
    actual = {line.text for line in backend.plan(tracker.ruleset, None).lines()}
    for _ in range(50):
        feed(tracker, *mutate(rng, cluster))
        changes = tracker.collect().changes
        lines = list(backend.plan_changes(tracker.ruleset, changes).lines())
        actual = actual - {line.text for line in lines if line.sign == "-"} | {
            line.text for line in lines if line.sign == "+"
        }
        fresh = {line.text for line in backend_for(mode).plan(tracker.ruleset, None).lines()}
        assert without_slot_order(actual) == without_slot_order(fresh)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("count", [64, 2000])
def test_one_endpoint_more_or_less_is_a_few_lines(mode, count):
    def big(numbers):
        return serving("big", "10.96.0.1", [f"10.128.{n >> 8}.{n & 255}" for n in numbers], protocols=["TCP"])

    tracker, backend = tracked(*big(range(1, count + 1))), backend_for(mode)
    backend.plan(tracker.ruleset, None)
    for numbers in range(count + 1), range(count):
        feed(tracker, big(numbers)[1])
        changes = tracker.collect().changes
        assert 0 < sum(1 for _ in backend.plan_changes(tracker.ruleset, changes).lines()) < 50


@pytest.mark.parametrize("count", [1, 2, 3, 5, 8, 9, 100])
def test_every_endpoint_gets_one_slot(count):
    endpoints = tuple(Endpoint("10.0.0.1", port) for port in range(1, count + 1))
    assert tuple(sorted(slots(endpoints))) == endpoints


def test_names_that_collide_get_numbers_of_their_own():
    ids = Ids(fixed_bits=0x100, free_bits=0xF)
    for name in "abcdefghijklmnop":
        ids.acquire(name)
    assert sorted(ids.numbers.values()) == list(range(0x100, 0x110))


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
def test_exactly_the_origins_that_ask_for_it_are_masqueraded(flags):
    *asked, detects_pods = flags
    possible = {origin for origin in Origin if detects_pods or origin is not Origin.POD}
    groups = masquerade_tests(*asked, detects_pods)
    assert {origin for group in groups for origin in group} & possible == possible & {
        *itertools.compress(Origin, asked)
    }


def test_rules_that_move_are_all_shown_and_those_that_stay_are_not():
    assert list(changed_rules("abc", "acd")) == [("-", 1), ("+", 2)]
    assert list(changed_rules("ab", "ba")) == [("-", 0), ("-", 1), ("+", 0), ("+", 1)]


def test_without_failover_packets_are_monitored_only_while_a_service_asks_for_it():
    mode, word = "nftables", "@heard"
    web, its_slice = serving("web", "10.96.0.1", ["10.244.2.31", "10.244.2.32"])
    tracker, backend = tracked(web, its_slice, failover=False), backend_for(mode)
    assert not any(word in line.text.lower() for line in backend.plan(tracker.ruleset, None).lines())
    for changed, sign in (annotated(web, health_check="passive"), "+"), (web, "-"):
        feed(tracker, changed)
        changes = tracker.collect().changes
        lines = backend.plan_changes(tracker.ruleset, changes).lines()
        assert {line.sign for line in lines if word in line.text.lower()} == {sign}
