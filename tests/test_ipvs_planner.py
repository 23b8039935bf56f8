"""The virtual and real servers that IPVS mode plans, with no kernel."""

import pytest

from support.manifests import annotated, endpoint_slice, service
from support.tracking import feed, settings
from vipline.backend import load_backend
from vipline.startup import tracker_for
from vipline_backends.ipvs import planner
from vipline_backends.ipvs.state import IpvsSnapshot
from vipline_backends.kit.nft.tables import TablesSnapshot

A, B = "10.244.2.1", "10.244.2.2"


class Node:
    def __init__(self, **fields):
        chosen = settings(mode="ipvs", **fields)
        self.backend = load_backend("ipvs", chosen)
        self.tracker = tracker_for(chosen, self.backend)
        self.tracker.collect()
        self.backend.plan(self.tracker.ruleset, None)

    def steps(self, *objects):
        for obj in objects:
            feed(self.tracker, obj)
        changes = self.tracker.collect().changes
        steps = self.backend.plan_changes(self.tracker.ruleset, changes).steps
        return [str(step).replace(" -t 10.96.0.1:80", "") for step in steps if step.server.protocol == "tcp"]


def weighted(weight, address):
    return annotated(endpoint_slice("web", [address], name=address), weight=str(weight))


@pytest.mark.parametrize(
    ("default", "annotation", "weight", "options"),
    [
        ("rr", "", 100, "rr -b flag-3"),
        ("rr", "", 300, "wrr -b flag-3"),
        ("lc", "", 300, "wlc -b flag-3"),
        ("sed", "", 300, "sed -b flag-3"),
        ("sh", "", 100, "sh -b flag-1,flag-3"),
        ("sh", "", 300, "mh -b flag-1,flag-3"),
        ("mh", "", 100, "mh -b flag-1,flag-2,flag-3"),
        ("mh", "source-hash", 100, "mh -b flag-1,flag-3"),
        ("mh", "random", 100, "wrr -b flag-3"),
        ("lc", "round-robin", 100, "wrr -b flag-3"),
        ("rr", "flow-hash", 100, "mh -b flag-1,flag-2,flag-3"),
        ("rr", "least-connections", 100, "wlc -b flag-3"),
    ],
)
def test_the_scheduler_follows_the_annotation_the_weights_and_the_default(default, annotation, weight, options):
    web = annotated(service("web", "10.96.0.1"), scheduler=annotation)
    assert Node(ipvs_scheduler=default).steps(web, weighted(weight, A), weighted(100, B))[0] == f"-A -s {options}"


@pytest.mark.parametrize(("scheduler", "weights"), [("round-robin", [750, 250]), ("least-connections", [10000, 3333])])
def test_only_a_round_of_wrr_is_shortened(scheduler, weights):
    web = annotated(service("web", "10.96.0.1"), scheduler=scheduler)
    steps = Node().steps(web, weighted(10000, A), weighted(3333, B))
    assert [int(step.split()[-1]) for step in steps[1:]] == weights


@pytest.mark.parametrize("is_annotated", [False, True])
def test_the_drain_timeout_removes_a_server_that_left_but_not_one_of_weight_0(monkeypatch, is_annotated):
    node, now = Node(ipvs_drain_timeout=60), 1000.0
    monkeypatch.setattr(planner.time, "monotonic", lambda: now)
    node.steps(service("web", "10.96.0.1"), weighted(100, A))
    leaving = weighted(0, A) if is_annotated else endpoint_slice("web", [], name=A)
    assert node.steps(leaving, weighted(100, B)) == [f"-a -r {B}:8080 -m -w 1", f"-e -r {A}:8080 -m -w 0"]
    now += 59
    assert node.steps() == []
    now += 2
    assert node.steps() == ([] if is_annotated else [f"-d -r {A}:8080"])


def test_a_command_plans_as_a_proxy_that_found_a_scheduler_missing():
    proxy, command = Node(), Node()
    proxy.backend._planner.missing_schedulers = {"mh"}
    objects = annotated(service("web", "10.96.0.1"), scheduler="source-hash"), endpoint_slice("web", [A, B])
    assert proxy.steps(*objects)[0] == "-A -s rr -b flag-3"
    actual = IpvsSnapshot(TablesSnapshot({4: None, 6: None}), set(), proxy.backend._planner.expected, {})
    assert command.backend.plan(proxy.tracker.ruleset, actual).steps == []
