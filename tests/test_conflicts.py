"""What the cluster allocated beats what a user typed, whichever Service is older and whichever event comes first."""

from ipaddress import ip_network
from itertools import permutations

import pytest

from support.manifests import annotated, node, service
from support.tracking import feed, frontend, tracked
from vipline.model import FrontendKey, HostFacts, match_frontend
from vipline.tracker.inputs import inputs_for, load_inputs

NODE, VIRTUAL_IP, BALANCER = "192.168.50.2", "192.168.50.100", "203.0.113.7"
HOST = HostFacts(addresses=frozenset([NODE, VIRTUAL_IP]))
ANY_ADDRESS = {"port_range_addresses": (ip_network("0.0.0.0/0"),)}
HEALTH_CHECKED = {"type": "LoadBalancer", "externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}


def older(port=80, **fields):
    return service("older", "10.96.0.1", port=port, created="2020-01-01T00:00:00Z", **fields)


def victim(port=80, **fields):
    return service("victim", "10.96.0.2", port=port, created="2026-01-01T00:00:00Z", **fields)


def ranged(obj):
    return annotated(obj, port_range="tcp=30999-31001")


def served_by(tracker, address, port, protocol="tcp"):
    key = FrontendKey(address, protocol, port)
    found = match_frontend(tracker.ruleset.frontends, key, has_node_ports=address in (NODE, VIRTUAL_IP, "fd00:50::2"))
    return found and found.service.removeprefix("default/")


CASES = {
    "load balancer": (older(externalIPs=[BALANCER]), victim(ingress=[BALANCER]), BALANCER, 80, "victim"),
    "proxying load balancer": (
        older(externalIPs=[BALANCER]),
        victim(ingress=[{"ip": BALANCER, "ipMode": "Proxy"}]),
        BALANCER,
        80,
        None,
    ),
    "load balancer's range": (
        older(31000, externalIPs=[BALANCER]),
        ranged(victim(30999, ingress=[BALANCER])),
        BALANCER,
        31000,
        "victim",
    ),
    "ClusterIP": (older(ingress=["10.96.0.2"]), victim(), "10.96.0.2", 80, "victim"),
    "node port": (older(31000, externalIPs=[NODE]), victim(node_port=31000), NODE, 31000, "victim"),
    "on a virtual IP": (older(31000, externalIPs=[VIRTUAL_IP]), victim(node_port=31000), VIRTUAL_IP, 31000, "victim"),
    "balancer on the node": (older(31000, ingress=[NODE]), victim(node_port=31000), NODE, 31000, "victim"),
    "range": (ranged(older(30999, ingress=[VIRTUAL_IP])), victim(node_port=31000), VIRTUAL_IP, 31000, "victim"),
    "health check port": (older(31000, externalIPs=[NODE]), victim(**HEALTH_CHECKED), NODE, 31000, None),
}


@pytest.mark.parametrize(("typed", "allocated", "address", "port", "expected"), CASES.values(), ids=CASES)
def test_an_allocation_wins_in_any_order_and_for_as_long_as_it_lasts(typed, allocated, address, port, expected):
    for events in permutations([typed, allocated, node(), HOST]):
        tracker = tracked(**ANY_ADDRESS)
        for event in events:
            tracker.set_host(event) if event is HOST else feed(tracker, event)
            tracker.collect()
        assert served_by(tracker, address, port) == expected
        [loser] = {
            problem.service for problem in tracker.problems() if problem.message.endswith("belongs to default/victim")
        }
        assert loser == "default/older"

        command = tracked(**ANY_ADDRESS)
        load_inputs(command, inputs_for(tracker, ["default/older"]))
        assert served_by(command, address, port) == expected

        feed(tracker, allocated, is_present=False)
        tracker.collect()
        assert (served_by(tracker, address, port), tracker.problems()) == ("older", [])


@pytest.mark.parametrize(
    ("typed", "address", "fields"),
    [
        (older(31000, externalIPs=[BALANCER]), BALANCER, {}),
        (older(31000, ingress=[VIRTUAL_IP]), VIRTUAL_IP, {}),
        (older(31000, externalIPs=[VIRTUAL_IP]), VIRTUAL_IP, {"node_port_addresses": (ip_network(NODE),)}),
    ],
    ids=["not this host's", "a load balancer's own address", "no node ports there"],
)
def test_a_node_ports_number_is_free_elsewhere(typed, address, fields):
    tracker = tracked(typed, victim(node_port=31000), node(), host=HOST, **fields)
    assert (served_by(tracker, address, 31000), tracker.problems()) == ("older", [])


def test_a_health_check_port_takes_no_udp_port():
    tracker = tracked(older(31000, externalIPs=[NODE]), victim(**HEALTH_CHECKED), host=HOST)
    assert served_by(tracker, NODE, 31000, "udp") == "older"


def test_a_service_does_not_conflict_with_its_own_node_port():
    tracker = tracked(older(31000, node_port=31000, externalIPs=[NODE]), host=HOST)
    assert (frontend(tracker, NODE, 31000).service, tracker.problems()) == ("default/older", [])


def test_one_loser_leaving_does_not_free_another():
    other = service("other", "10.96.0.3", port=31000, externalIPs=[NODE])
    tracker = tracked(older(31000, externalIPs=[NODE]), other, host=HOST)
    for obj, is_present in (other, False), (victim(node_port=31000), True):
        feed(tracker, obj, is_present)
        tracker.collect()
    assert served_by(tracker, NODE, 31000) == "victim"


def test_a_proxying_load_balancer_may_share_its_address_with_one_that_is_not():
    tracker = tracked(older(ingress=[BALANCER]), victim(ingress=[{"ip": BALANCER, "ipMode": "Proxy"}]))
    assert (served_by(tracker, BALANCER, 80), tracker.problems()) == ("older", [])


def test_an_ipv6_health_check_port_is_protected_too():
    dual = service("older", "fd00:96::1", port=31000, externalIPs=["fd00:50::2"])
    tracker = tracked(dual, node())
    assert served_by(tracker, "fd00:50::2", 31000) == "older"
    feed(tracker, service("victim", "fd00:96::2", **HEALTH_CHECKED))
    tracker.collect()
    assert served_by(tracker, "fd00:50::2", 31000) is None


def test_a_load_balancer_yields_once_its_address_is_known_to_be_the_nodes():
    tracker = tracked(older(31000, ingress=[NODE]), victim(node_port=31000), node(addresses=[VIRTUAL_IP]), host=HOST)
    assert served_by(tracker, NODE, 31000) == "older"
    feed(tracker, node(addresses=[VIRTUAL_IP, NODE]))
    tracker.collect()
    assert served_by(tracker, NODE, 31000) == "victim"


def test_the_winner_that_is_named_does_not_depend_on_the_order_of_events():
    balancers = [
        service(name, f"10.96.1.{ord(name)}", ingress=[{"ip": BALANCER, "ipMode": "Proxy"}]) for name in "abcde"
    ]
    for objects in balancers, balancers[::-1]:
        problems = tracked(older(externalIPs=[BALANCER]), *objects).problems()
        assert {problem.message.rpartition(" ")[2] for problem in problems} == {"default/a"}
