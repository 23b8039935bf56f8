"""The limits on costly annotations, for a namespace and for the node."""

import random
from collections import Counter

import pytest

from support.manifests import annotated, endpoint_slice, service
from support.tracking import feed, tracked
from vipline.tracker.inputs import inputs_for, load_inputs

# One Service may cost 100, a namespace 200 and the node 300.
LIMITS = {"max_annotated_size": 100}


def objects(namespace, number, ports=20, endpoints=5, year=None, **annotations):
    """With the defaults, it costs 100. The higher the number, the younger."""
    name = f"s{number}"
    fields = {"protocols": ["TCP"], "namespace": namespace}
    cluster_ip = f"10.96.{ord(namespace[0])}.{number + 1}"
    listed = service(name, cluster_ip, port=1000, created=f"{year or 2000 + number}-01-01T00:00:00Z", **fields)
    annotations |= {"port_range": f"tcp=1000-{999 + ports}"} if ports > 1 else {}
    addresses = [f"10.244.2.{n + 1}" for n in range(endpoints)]
    return [annotated(listed, **annotations), endpoint_slice(name, addresses, family=4, **fields)]


def several(namespace, count, **fields):
    return [obj for number in range(count) for obj in objects(namespace, number, **fields)]


def with_ranges(tracker):
    return sorted({frontend.service for frontend in tracker.ruleset.frontends.values() if frontend.port_range})


def test_a_namespaces_oldest_services_keep_their_ranges_and_the_rest_their_listed_port():
    tracker = tracked(*reversed(several("a", 4)), **LIMITS)
    served = Counter(frontend.service for frontend in tracker.ruleset.frontends.values())
    assert served == {"a/s0": 20, "a/s1": 20, "a/s2": 1, "a/s3": 1}
    assert [problem.service for problem in tracker.problems()] == ["a/s2", "a/s3"]
    assert "--max-namespace-annotated-size, which is 200" in tracker.problems()[0].message


def test_age_counts_before_the_name():
    tracker = tracked(*several("a", 2), *objects("a", 9, year=1999), **LIMITS)
    assert with_ranges(tracker) == ["a/s0", "a/s9"]


def test_on_a_full_node_the_namespaces_that_ask_for_most_lose_first():
    tracker = tracked(*several("a", 2), *several("b", 2), *objects("c", 20), **LIMITS)
    assert with_ranges(tracker) == ["a/s0", "b/s0", "c/s20"]
    assert [problem.service for problem in tracker.problems()] == ["a/s1", "b/s1"]
    assert "--max-node-annotated-size, which is 300" in tracker.problems()[0].message


def test_the_operator_sets_each_limit():
    limits = LIMITS | {"max_namespace_annotated_size": 300, "max_node_annotated_size": 500}
    assert len(with_ranges(tracked(*several("a", 4), **limits))) == 3
    assert len(with_ranges(tracked(*several("a", 4), *several("b", 4), **limits))) == 5


def test_a_range_without_endpoints_is_not_free():
    assert len(with_ranges(tracked(*several("a", 4, ports=25, endpoints=0), **LIMITS))) == 2


def test_room_that_is_freed_goes_to_the_next_service_and_a_granted_request_is_never_reported():
    tracker = tracked(**LIMITS)
    for obj in several("a", 3):
        feed(tracker, obj)
    assert [problem.service for problem in tracker.collect().new_problems] == ["a/s2"]
    feed(tracker, objects("a", 0)[0], is_present=False)
    assert tracker.collect().new_problems == []
    assert (with_ranges(tracker), tracker.problems()) == (["a/s1", "a/s2"], [])


@pytest.mark.parametrize("annotations", [{}, {"scheduler": "round-robin"}, {"scheduler": "source-hash"}])
def test_ordinary_services_and_small_pools_count_against_no_limit(annotations):
    tracker = tracked(*several("a", 200, ports=1, **annotations), max_node_annotated_size=1)
    assert (len(tracker.ruleset.frontends), tracker.problems()) == (200, [])


def test_a_scheduler_on_many_ports_counts():
    listed, _ = objects("a", 0, ports=1, scheduler="round-robin")
    listed["spec"]["externalIPs"] = [f"203.0.113.{n}" for n in range(200)]
    tracker = tracked(listed, objects("a", 0)[1], max_namespace_annotated_size=100)
    assert {frontend.pod.scheduler for frontend in tracker.ruleset.frontends.values()} == {None}
    assert "its scheduler, split and weights are ignored" in tracker.problems()[0].message


def test_a_question_about_one_service_gets_the_proxys_own_answer():
    command = tracked(**LIMITS)
    load_inputs(command, inputs_for(tracked(*several("a", 3), **LIMITS), ["a/s2"]))
    assert "a/s2" not in with_ranges(command)


@pytest.mark.parametrize("seed", range(10))
def test_the_outcome_does_not_depend_on_the_order_of_events(seed):
    rng = random.Random(seed)
    tracker = tracked(**LIMITS)
    cluster = {}
    for _ in range(60):
        sizes = {"ports": rng.choice([1, 10, 20]), "endpoints": rng.choice([0, 5, 6]), "year": rng.randint(2000, 2002)}
        obj = rng.choice(objects(rng.choice("abc"), rng.randrange(4), **sizes))
        key = obj["metadata"]["namespace"], obj["metadata"]["name"]
        cluster[key] = obj if rng.random() < 0.8 else None
        feed(tracker, obj, is_present=bool(cluster[key]))
        tracker.resolve_some(rng.randint(0, 2))
        if rng.random() < 0.5:
            tracker.collect()
            fresh = tracked(*filter(None, cluster.values()), **LIMITS)
            assert (tracker.ruleset, tracker.problems()) == (fresh.ruleset, fresh.problems())


def test_no_service_costs_more_than_its_own_limit():
    assert len(with_ranges(tracked(*several("a", 2, ports=100, endpoints=1), **LIMITS))) == 2


def test_a_service_whose_range_is_denied_keeps_a_cheap_scheduler():
    tracker = tracked(*several("a", 1, scheduler="source-hash"), max_node_annotated_size=1)
    assert [frontend.pod.scheduler for frontend in tracker.ruleset.frontends.values()] == ["source-hash"]


def test_a_range_that_is_denied_is_never_expanded(monkeypatch):
    monkeypatch.setattr("vipline.resolve.ranges.expand", None)
    assert with_ranges(tracked(*several("a", 3), max_node_annotated_size=1)) == []


def test_a_running_proxy_takes_new_ranges_in_turn_and_other_changes_at_once():
    tracker = tracked(**LIMITS)
    tracker.quotas.is_paced = True
    wakes = []
    for obj in *several("a", 3), *several("b", 1), *objects("c", 0, ports=1):
        feed(tracker, obj)
    tracker.on_change = lambda: wakes.append(len(with_ranges(tracker)))
    assert {change.new.service for change in tracker.collect().changes} == {"a/s0", "a/s2", "c/s0"}
    feed(tracker, objects("a", 2)[0], is_present=False)
    tracker.collect()
    tracker.collect()
    assert (wakes, with_ranges(tracker)) == ([1, 1, 2], ["a/s0", "a/s1", "b/s0"])
