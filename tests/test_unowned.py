"""We take no more than Services own."""

from ipaddress import ip_network

import pytest

from support.manifests import node, service, service_cidr, serving
from support.tracking import feed, frontend, tracked
from vipline.capabilities import Capabilities
from vipline.model import FrontendKey, HostFacts
from vipline.resolve.unowned import outcome_without_frontend

THEIRS = service("theirs", "10.96.0.7", labels={"service.kubernetes.io/service-proxy-name": "other"})
HOST = HostFacts(addresses=frozenset(["10.96.0.8", "10.96.0.2", "192.0.2.1"]), routes={ip_network("10.96.200.0/24")})
OBJECTS = [
    service_cidr("10.96.0.0/16"),
    THEIRS,
    service("bound", "10.96.0.2"),
    *serving("kubernetes", "10.96.0.1", ["10.96.0.9", "192.0.2.9"]),
]


def outcome(tracker, address):
    return outcome_without_frontend(tracker.ruleset, FrontendKey(address, "tcp", 81), HOST.addresses)[0]


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        pytest.param("10.96.0.1", "reject", id="another port of a ClusterIP"),
        pytest.param("10.96.0.2", None, id="a ClusterIP that is bound here"),
        pytest.param("10.96.0.3", "drop", id="unused"),
        pytest.param("10.96.0.6", None, id="the API server that we dial"),
        pytest.param("10.96.0.7", None, id="another proxy's"),
        pytest.param("10.96.0.8", None, id="this host's"),
        pytest.param("10.96.0.9", None, id="another API server"),
        pytest.param("10.96.200.7", None, id="routed"),
        pytest.param("10.97.0.1", None, id="outside the range"),
    ],
)
def test_an_address_without_a_frontend(address, expected):
    tracker = tracked(*OBJECTS, host=HOST)
    tracker.set_api_addresses({"10.96.0.6"})
    tracker.collect()
    assert outcome(tracker, address) == expected


def test_what_is_spared_follows_the_objects_and_holds_only_addresses_of_the_range():
    tracker = tracked(*OBJECTS, host=HOST)
    for obj in THEIRS, OBJECTS[-1]:
        feed(tracker, obj, is_present=False)
        tracker.collect()
    assert tracker.ruleset.spared_addresses == {"10.96.0.2", "10.96.0.8"}


def test_a_backend_can_let_unused_addresses_pass():
    assert (
        outcome(tracked(*OBJECTS, capabilities=Capabilities(drops_unused_service_addresses=False)), "10.96.0.3") is None
    )


@pytest.mark.parametrize("address", ["169.254.77.16", "fe80::77"])
def test_a_link_local_address_is_served(address):
    assert frontend(tracked(service("tucked", address)), address).service == "default/tucked"


@pytest.mark.parametrize(
    ("fields", "ranges", "consequence"),
    [
        ({}, (), "stay closed"),
        ({"files": ("it",), "node_port_addresses": "primary"}, (), "stay closed"),
        ({"files": ("it",)}, None, "answer on every address"),
    ],
)
def test_primary_node_ports_without_a_node(fields, ranges, consequence):
    tracker = tracked(node("node-2"), capabilities=Capabilities(node_ports_default_to_primary=True), **fields)
    assert [rules.node_port_ranges for rules in tracker.ruleset.families.values()] == [ranges, ranges]
    assert f"there is no Node named 'node-1', so node ports {consequence}" in tracker.node_warning
    feed(tracker, node(addresses=()))
    assert [rules.node_port_ranges for rules in tracker.ruleset.families.values()] == [ranges, ranges]
    assert f"has no InternalIP or ExternalIP yet, so node ports {consequence}" in tracker.node_warning
    feed(tracker, node())
    assert tracker.node_warning is None
