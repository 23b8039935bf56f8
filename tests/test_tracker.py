import gc
import random
import sys

import pytest

from support.clusters import mutate
from support.manifests import annotated, endpoint, endpoint_slice, node, pod, service, serving
from support.tracking import brief, feed, frontend, slim, tracked
from vipline.kube.objects import Service
from vipline.model import FrontendKey
from vipline.tracker.index import Index
from vipline.tracker.labels import LabelIndex
from vipline.tracker.packed import Packed
from vipline.tracker.versioned import Versioned

R, S = "10.244.2.31", "10.244.2.32"


@pytest.mark.parametrize("seed", range(30))
def test_after_any_events_the_state_is_that_of_a_fresh_build(seed):
    rng, cluster, tracker = random.Random(seed), {}, tracked()
    frontends, checks = {}, {}
    for _ in range(60):
        for _ in range(rng.randint(1, 4)):
            feed(tracker, *mutate(rng, cluster))
            tracker.resolve_some(rng.randint(0, 1))
        delta = tracker.collect()
        for change in delta.changes:
            assert frontends.pop(change.key, None) == change.old != change.new
            frontends |= {change.key: change.new} if change.new else {}
        checks |= delta.health_checks
        fresh = tracked()
        for obj in rng.sample(list(cluster.values()), len(cluster)):
            feed(fresh, obj)
        assert fresh.collect().health_checks == {port: check for port, check in checks.items() if check}
        assert (tracker.ruleset, tracker.problems()) == (fresh.ruleset, fresh.problems())
        assert frontends == fresh.ruleset.frontends


def test_a_burst_collapses_and_an_undo_costs_nothing():
    tracker = tracked(*serving("web", "10.96.0.1", [R], protocols=["TCP"]))
    for address in S, "10.244.2.33", R:
        feed(tracker, endpoint_slice("web", [address], protocols=["TCP"]))
        tracker.resolve_some(10)
    assert tracker.collect().changes == []


def lines_run(work):
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    previous = sys.gettrace()
    gc.disable()  # or another test's finalisers could be counted
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
        gc.enable()
    return count


@pytest.mark.parametrize(
    "change",
    [
        endpoint_slice("s1", [S]),
        service("s1", "10.96.200.1"),
        pod("p2", S, labels={"all": "yes", "app": "2"}),
        pod("p1", R, phase="Failed"),
        node(taints=[{"key": "busy"}]),
    ],
    ids=lambda obj: f"{obj['kind']}-{obj['metadata']['name']}",
)
def test_a_change_costs_the_same_in_a_large_cluster(change):
    def work_in(size):
        objects = [node()]
        for n in range(size):
            objects += [service(f"s{n}", f"10.96.{n >> 8}.{n & 255}", selector={"all": "yes", "app": str(n)})]
            objects += [pod(f"p{n}", R, labels={"all": "yes", "app": str(n)})]
            objects += [endpoint_slice(f"s{n}", [endpoint(R, targetRef={"name": f"p{n}"})])] * (n % 2)
        tracker = tracked(*objects)
        return lines_run(lambda: (feed(tracker, change), tracker.collect()))

    assert work_in(1000) == pytest.approx(work_in(10), rel=0.05)


def test_a_slice_belongs_to_the_service_that_its_label_names():
    early = endpoint_slice("green", [R], name="blue")
    early["metadata"]["ownerReferences"] = [{"kind": "Service", "name": "blue"}]
    tracker = tracked(early, service("blue", "10.96.0.1"))
    assert (brief(frontend(tracker, "10.96.0.1").pod), tracker.problems()) == ("reject", [])
    for obj, expected in (
        (service("green", "10.96.0.2"), ["reject", R]),
        (endpoint_slice("blue", [R], name="blue"), [R, "reject"]),
    ):
        feed(tracker, obj)
        tracker.collect()
        assert [brief(frontend(tracker, f"10.96.0.{n}").pod) for n in (1, 2)] == expected


def test_a_claim_goes_to_the_cluster_ips_owner_then_the_older_then_by_name():
    claims = [
        service("z-owner", "10.96.0.1", created="2026-06-01T00:00:00Z"),
        service("y-old", "10.96.0.2", externalIPs=["10.96.0.1"], created="2025-01-01T00:00:00Z"),
        service("a-new", "10.96.0.3", externalIPs=["10.96.0.1"], created="2026-01-01T00:00:00Z"),
        service("b-new", "10.96.0.4", externalIPs=["10.96.0.1"], created="2026-01-01T00:00:00Z"),
    ]
    tracker = tracked(*reversed(claims))
    for claim in claims:
        assert frontend(tracker, "10.96.0.1").service == f"default/{claim['metadata']['name']}"
        feed(tracker, claim, is_present=False)
        tracker.collect()


def test_what_a_list_lacks_is_deleted():
    tracker = tracked(*(service(name, f"10.96.0.{n}") for n, name in enumerate("abc", 1)))
    tracker.retain(Service, {("default", "a"), ("default", "b")})
    assert {change.old.service for change in tracker.collect().changes} == {"default/c"}


def test_a_refused_frontend_is_named_and_left_out_until_it_is_retried():
    tracker = tracked(*serving("web", "10.96.0.1", [R]))
    tracker.refuse([FrontendKey("10.96.0.1", "tcp", 80)], "too big")
    assert [it.message for it in tracker.collect().new_problems] == ["10.96.0.1:80/tcp is left out: too big"]
    assert [key.protocol for key in tracker.ruleset.frontends] == ["udp"]
    tracker.retry_refused()
    assert (len(tracker.collect().changes), tracker.problems()) == (1, [])


@pytest.mark.parametrize("value", [2**70, "\ud800"])
def test_an_object_that_messagepack_cannot_hold_is_kept_all_the_same(value):
    web, piece = serving("web", "10.96.0.1", ["10.244.2.31"])
    tracker = tracked(annotated(web, scheduler=value), piece)
    assert (len(tracker.ruleset.frontends), tracker.holds(slim(annotated(web, scheduler=value)))) == (2, True)


def test_a_conflict_over_a_frontend_or_a_health_port_is_reported_until_it_ends():
    local = {"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}
    for first, second in (
        (service("a", "10.96.0.1"), service("b", "10.96.0.1")),
        (service("a", "10.96.0.1", **local), service("b", "10.96.0.2", **local)),
    ):
        tracker = tracked(first, second)
        assert {(it.service, it.kind) for it in tracker.problems()} == {("default/b", "conflict")}
        feed(tracker, first, is_present=False)
        tracker.collect()
        assert tracker.problems() == []


def test_an_index_keeps_its_value_when_another_is_discarded():
    index = Index()
    index.add("key", "kept")
    index.discard("key", "other")
    index.discard("absent", "other")
    assert list(index["key"]) == ["kept"]


def test_a_selector_needs_every_one_of_its_labels():
    index = LabelIndex()
    for name, labels in ("both", {"a": "1", "b": "2"}), ("a", {"a": "1"}), ("b", {"b": "2"}):
        index.add(("default", name), labels)
    assert index.select("default", {"a": "1", "b": "2"}) == [("default", "both")]
    assert index.select("other", {"a": "1"}) == index.select("default", {}) == []


@pytest.mark.parametrize("port", [0xC1, 0xC100, 0xC101, 0xC102, 0xC1C1])
def test_a_stored_slice_that_has_the_escape_byte_comes_back_the_same(port):
    stored = slim(endpoint_slice("web", ["10.244.2.31"], port=port))
    slices = Packed(type(stored))
    slices["default", "web"] = stored
    assert slices["default", "web"] == stored


def test_each_version_of_a_mapping_stays_equal_to_a_copy():
    rng = random.Random(1)
    versions = [(Versioned(), {})]
    for _ in range(100):
        changes = {rng.randrange(600): rng.choice([None, "a", "b"]) for _ in range(rng.randint(0, 30))}
        version, plain = versions[-1]
        versions.append((version.updated(changes), {key: it for key, it in (plain | changes).items() if it}))
    for version, plain in versions:
        assert (dict(version.items()), len(version), set(version)) == (plain, len(plain), set(plain))
        assert all((version.get(key), key in version) == (plain.get(key), key in plain) for key in range(600))
