"""A tenant cannot aim the nodes' HTTP requests, or probes of another port, at addresses that are not its Pods'."""

from ipaddress import ip_network

import pytest

from support.manifests import MANAGED_BY, annotated, endpoint_slice, pod, service
from support.tracking import brief, frontend, settings, tracked
from vipline.daemon.healthcheck.members import TrackedMembers
from vipline.diagnose.migration import differences
from vipline.model import Endpoint
from vipline.resolve.health import Verdict

IP, OWN_POD, FOREIGN = "10.96.0.20", "10.244.1.11", "192.168.50.9"
CONTROLLER, MIRRORING = "endpointslice-controller.k8s.io", "endpointslicemirroring-controller.k8s.io"
HTTP = {"health_check": "http"}
OTHER_PORT = {"health_check": "tcp", "health_check_port": "10250"}


def slice_by(manager, address):
    written = endpoint_slice("web", [address], name=f"web-{address}")
    written["metadata"]["labels"][MANAGED_BY] = manager
    return written


def checked(annotations, *others, **fields):
    return tracked(annotated(service("web", IP), **annotations), *others, **fields)


@pytest.mark.parametrize("manager", [None, MIRRORING])
@pytest.mark.parametrize(("annotations", "port"), [(HTTP, 8080), (OTHER_PORT, 10250), (OTHER_PORT | HTTP, 10250)])
def test_a_hand_written_endpoint_gets_only_a_tcp_probe_of_its_own_port(manager, annotations, port):
    tracker = checked(annotations, slice_by(CONTROLLER, OWN_POD), slice_by(manager, FOREIGN))
    probes = tracker.probes("default/web")
    assert (probes.targets, probes.other_ports) == ((Endpoint(OWN_POD, port),), (Endpoint(FOREIGN, 8080),))
    [problem] = tracker.problems()
    assert (problem.kind, problem.is_of_health) == ("degraded", False)
    assert "--health-check-addresses" in problem.message


def test_a_passive_check_does_not_probe_another_port_either():
    tracker = checked(OTHER_PORT | {"health_check": "passive"}, slice_by(CONTROLLER, OWN_POD), slice_by(None, FOREIGN))
    assert tracker.probes("default/web") is None
    members = TrackedMembers(tracker, from_files=False).of_service("default/web").values()
    assert {(target.address, target.port, target.is_trusted) for target in members} == {
        (OWN_POD, 8080, True),
        (FOREIGN, 8080, False),
    }


def test_a_hand_written_endpoint_that_fails_its_tcp_probe_is_ejected():
    tracker = checked(HTTP, slice_by(CONTROLLER, OWN_POD), slice_by(None, FOREIGN))
    tracker.set_unhealthy("default/web", {Endpoint(FOREIGN, 8080): Verdict("failing", "it refuses")})
    tracker.collect()
    assert brief(frontend(tracker, IP).pod) == OWN_POD
    assert tracker.probes("default/web").targets == (Endpoint(OWN_POD, 8080),)


@pytest.mark.parametrize(
    ("fields", "is_probed"),
    [
        ({"files": ("services.yaml",)}, True),
        ({"health_check_addresses": (ip_network("fd00::/8"), ip_network("192.168.50.0/24"))}, True),
        ({"health_check_addresses": (ip_network("192.168.51.0/24"),)}, False),
    ],
)
def test_the_operators_files_and_ranges_allow_any_check(fields, is_probed):
    tracker = checked(HTTP, slice_by(MIRRORING, FOREIGN), **fields)
    assert (bool(tracker.probes("default/web").targets), len(tracker.problems())) == (is_probed, 0 if is_probed else 1)


def test_a_plain_tcp_check_needs_no_permission():
    tracker = checked({"health_check": "tcp"}, slice_by(None, FOREIGN))
    assert (tracker.probes("default/web").targets, tracker.problems()) == ((Endpoint(FOREIGN, 8080),), [])


def test_the_label_on_an_endpoints_object_counts_for_nothing():
    subset = {"addresses": [{"ip": FOREIGN}], "ports": [{"name": "tcp", "port": 8080}]}
    metadata = {"name": "web", "labels": {MANAGED_BY: CONTROLLER}}
    probes = checked(HTTP, {"kind": "Endpoints", "metadata": metadata, "subsets": [subset]}).probes("default/web")
    assert (probes.targets, probes.other_ports) == ((), (Endpoint(FOREIGN, 8080),))


def test_pods_that_the_selector_finds_may_get_any_check():
    selecting = annotated(service("web", IP, selector={"app": "web"}), **HTTP)
    tracker = tracked(selecting, pod("a", OWN_POD, labels={"app": "web"}))
    assert [target.address for target in tracker.probes("default/web").targets] == [OWN_POD]


def test_preflight_names_the_services_whose_check_is_restricted():
    found = differences(checked(HTTP, slice_by(MIRRORING, FOREIGN)), [], settings(mode="nftables"))
    assert [difference.services for difference in found if "--health-check-addresses" in difference.text] == [
        ["default/web"]
    ]


def test_another_spelling_of_an_address_is_restricted_too():
    assert checked(HTTP, slice_by(None, "192.168.050.009")).probes("default/web").targets == ()
