"""Which flows are ended, decided without a kernel."""

from ipaddress import ip_network

import pytest

from vipline.addresses import pack
from vipline.daemon.conntrack.staleness import HostAddresses, StalenessTest, SweepScope, may_strand_flows
from vipline.model import Endpoint, FrontendKey, HostFacts, Ruleset

R, S = Endpoint("10.244.2.31", 53), Endpoint("10.244.2.32", 53)
DNS, NODE_PORT = FrontendKey("10.96.0.10", "udp", 53), FrontendKey("0.0.0.0", "udp", 30053)
ANSWERING, RETIRED, EXCLUDED, FOREIGN = "192.168.50.2", "192.168.50.3", "192.168.60.2", "192.0.2.1"
HOST = HostAddresses({ANSWERING, RETIRED, EXCLUDED}, {ANSWERING}, {RETIRED})
LIVE = {DNS: frozenset([R]), NODE_PORT: frozenset([R])}
RULESET = Ruleset(
    {},
    {},
    host=HostFacts(routes=frozenset([ip_network("10.96.200.0/24")])),
    service_ranges=(ip_network("10.96.0.0/16"),),
    spared_addresses=frozenset(["10.96.0.99"]),
)


def is_stale(address, port, target, scope, targets):
    target = target or Endpoint(address, port)
    route = pack(address), port, pack(target.address), target.port
    return StalenessTest("udp", scope, targets, HOST, RULESET).is_stale(route)


@pytest.mark.parametrize(
    ("address", "port", "target", "targets", "expected"),
    [
        pytest.param(DNS.address, 53, R, LIVE, False, id="to a serving endpoint"),
        pytest.param(DNS.address, 53, S, LIVE, True, id="to an endpoint that left"),
        pytest.param(DNS.address, 53, Endpoint(R.address, 54), LIVE, True, id="to its old port"),
        pytest.param(DNS.address, 53, None, LIVE, True, id="older than its frontend"),
        pytest.param(DNS.address, 53, R, {DNS: frozenset()}, True, id="to a frontend without endpoints"),
        pytest.param(DNS.address, 53, R, {}, True, id="to a deleted frontend"),
        pytest.param(DNS.address, 53, None, {}, False, id="untranslated, to a deleted frontend"),
        pytest.param("10.96.0.11", 53, S, LIVE, False, id="to a frontend that is no suspect"),
        pytest.param(ANSWERING, 30053, R, LIVE, False, id="through a node port"),
        pytest.param(ANSWERING, 30053, S, LIVE, True, id="through a node port, to an endpoint that left"),
        pytest.param(ANSWERING, 30053, R, {}, True, id="through a deleted node port"),
        pytest.param(RETIRED, 30053, S, LIVE, True, id="through an address that lost its node ports"),
        pytest.param(EXCLUDED, 30053, R, LIVE, True, id="translated by an earlier run with other ranges"),
        pytest.param(EXCLUDED, 30053, S, LIVE, False, id="a host port with the same number"),
        pytest.param(FOREIGN, 30053, R, LIVE, False, id="another host's port with the same number"),
    ],
)
def test_a_udp_flow(address, port, target, targets, expected):
    assert is_stale(address, port, target, SweepScope({DNS, NODE_PORT}), targets) == expected


@pytest.mark.parametrize(
    ("address", "port", "target", "expected"),
    [
        pytest.param(DNS.address, 53, R, False, id="to a serving endpoint"),
        pytest.param(DNS.address, 53, S, True, id="to an endpoint that left"),
        pytest.param(ANSWERING, 30053, S, True, id="through a node port, to an endpoint that left"),
        pytest.param(RETIRED, 30053, R, True, id="through an address that lost its node ports"),
        pytest.param("10.96.0.11", 53, S, True, id="translated, in a ServiceCIDR"),
        pytest.param("10.96.0.11", 53, None, False, id="untranslated, in a ServiceCIDR"),
        pytest.param("10.96.0.99", 53, S, False, id="another proxy's"),
        pytest.param("10.96.200.1", 53, S, False, id="in a network that overlaps the ServiceCIDR"),
        pytest.param(ANSWERING, 5353, S, False, id="a host port"),
        pytest.param(FOREIGN, 53, S, False, id="another program's translation"),
    ],
)
def test_a_flow_when_any_rule_may_have_been_missing(address, port, target, expected):
    assert is_stale(address, port, target, SweepScope(everything=True), LIVE) == expected


def test_an_endpoint_that_is_the_frontend_itself_keeps_its_flows():
    itself = Endpoint(DNS.address, DNS.port)
    assert not is_stale(DNS.address, DNS.port, itself, SweepScope({DNS}), {DNS: {itself}})


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [(None, {R}, True), ({R}, None, True), (set(), {R}, True), ({R, S}, {R}, True), ({R}, {R, S}, False)],
)
def test_only_a_frontend_that_keeps_all_its_targets_needs_no_sweep(before, after, expected):
    assert may_strand_flows(before, after) == expected
