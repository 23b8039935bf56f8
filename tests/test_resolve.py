"""Policy, as the core decides it."""

from ipaddress import ip_network

import pytest

from support.manifests import endpoint, endpoint_slice, node, pod, service, serving
from support.tracking import brief, frontend, settings, tracked
from vipline.capabilities import Capabilities
from vipline.model import Origin, PodInterface
from vipline.resolve.node import localhost_warning

A, B, R, S = "10.244.1.11", "10.244.1.12", "10.244.2.31", "10.244.2.32"
VIP, LB = "10.96.0.1", "203.0.113.1"


def outcomes(address, endpoints, settings=None, **fields):
    tracker = tracked(node(), *serving("web", VIP, endpoints, ingress=[LB], **fields), **settings or {})
    return [brief(frontend(tracker, address).outcome(origin)) for origin in Origin]


@pytest.mark.parametrize(
    ("address", "endpoints", "fields", "expected"),
    [
        (VIP, [A, R], {}, [f"{A} {R}", f"{A} {R} masq", f"{A} {R} masq"]),
        (VIP, [A, R], {"externalTrafficPolicy": "Local"}, [f"{A} {R}", f"{A} {R} masq", f"{A} {R} masq"]),
        (VIP, [A, R], {"internalTrafficPolicy": "Local"}, [A, f"{A} masq", f"{A} masq"]),
        (VIP, [R], {"internalTrafficPolicy": "Local"}, ["drop"] * 3),
        (VIP, [endpoint(R, "gone")], {"internalTrafficPolicy": "Local"}, ["reject"] * 3),
        (VIP, [R], {"settings": {"masquerade_all": True}}, [f"{R} masq"] * 3),
        (VIP, [R], {"settings": {"cluster_cidrs": ()}}, [R] * 3),
        (VIP, [endpoint(A, "draining"), R], {}, [R, f"{R} masq", f"{R} masq"]),
        (LB, [endpoint(A, "draining"), endpoint(R, "unready")], {}, [f"{A} masq"] * 3),
        (LB, [R], {"internalTrafficPolicy": "Local"}, [f"{R} masq"] * 3),
        (LB, [A, R], {"externalTrafficPolicy": "Local"}, [f"{A} {R}", f"{A} {R} masq", A]),
        (LB, [endpoint(A, "draining"), R], {"externalTrafficPolicy": "Local"}, [R, f"{R} masq", A]),
        (LB, [R], {"externalTrafficPolicy": "Local"}, [R, f"{R} masq", "drop"]),
        (LB, [], {"externalTrafficPolicy": "Local"}, ["reject"] * 3),
        (LB, [{"addresses": [R, S]}], {"externalTrafficPolicy": "Elsewhere"}, [f"{R} masq"] * 3),
    ],
)
def test_the_table_of_decisions(address, endpoints, fields, expected):
    assert outcomes(address, endpoints, **fields) == expected


def hinted(address, zone=None, for_node=None):
    return endpoint(
        address, hints={"forZones": zone and [{"name": zone}], "forNodes": for_node and [{"name": for_node}]}
    )


@pytest.mark.parametrize(
    ("endpoints", "expected"),
    [
        ([hinted(R, "zone-a"), hinted(S, "zone-b")], R),
        ([hinted(R, "zone-b"), hinted(S, "zone-c")], f"{R} {S}"),
        ([hinted(R, "zone-a"), S], f"{R} {S}"),
        ([hinted(R, "zone-a"), hinted(S, "zone-b"), endpoint(A, "unready")], R),
        ([hinted(R, "zone-a", "node-2"), hinted(S, "zone-b", "node-1")], S),
        ([hinted(R, "zone-a", "node-2"), hinted(S, "zone-b", "node-3")], R),
    ],
)
def test_hints(endpoints, expected):
    assert outcomes(VIP, endpoints)[0] == expected


def test_the_feature_gate_turns_node_hints_off():
    gates = {"feature_gates": (("PreferSameTrafficDistribution", False),)}
    assert outcomes(VIP, [hinted(R, "zone-a", "node-2"), hinted(S, "zone-b", "node-1")], gates)[0] == R


@pytest.mark.parametrize(
    "states", [("ready", "gone"), ("gone", "ready"), ("draining", "unready"), ("unready", "draining")]
)
def test_the_live_copy_of_an_endpoint_wins(states):
    assert outcomes(VIP, [endpoint(A, state) for state in states])[0] == A


@pytest.mark.parametrize(
    ("ranges", "expected"),
    [
        ([], None),
        (["fd00::/8"], None),
        (["10.0.0.0/8", "0.0.0.0/0"], None),
        ([" 10.1.0.9/16 ", "10.0.0.0/16"], ["10.0.0.0/15"]),
        (["192.168.50.0/24"], ["192.168.50.0/24", f"{LB}/32"]),
        (["10.0.0.0/8", "junk"], ["10.0.0.0/8"]),
        (["fd00::/8", "10.0.0.0"], []),
    ],
)
def test_source_ranges(ranges, expected):
    tracker = tracked(node(), service("web", VIP, ingress=[LB], externalIPs=[LB], loadBalancerSourceRanges=ranges))
    assert frontend(tracker, LB).allowed_sources == (expected if expected is None else tuple(map(ip_network, expected)))
    assert frontend(tracker, VIP).allowed_sources is None


@pytest.mark.parametrize(
    "ignored",
    [
        service("web", "None"),
        service("web", VIP, type="ExternalName"),
        service("web", VIP, labels={"service.kubernetes.io/service-proxy-name": ""}),
        service("web", VIP, labels={"service.kubernetes.io/headless": ""}),
    ],
)
def test_services_that_are_not_ours_are_passed_over_in_silence(ignored):
    tracker = tracked(ignored)
    assert (dict(tracker.ruleset.frontends), tracker.problems()) == ({}, [])


def test_the_headless_label_hides_a_slice_and_another_proxys_name_does_not():
    def labelled(label, address):
        web_slice = endpoint_slice("web", [address], name=label)
        web_slice["metadata"]["labels"][f"service.kubernetes.io/{label}"] = ""
        return web_slice

    web = service("web", VIP)
    assert brief(frontend(tracked(web, labelled("headless", A), labelled("service-proxy-name", R)), VIP).pod) == R


def test_an_ingress_that_proxies_gets_no_rules():
    tracker = tracked(service("web", VIP, ingress=[{"ip": LB, "ipMode": "Proxy"}, {"hostname": "lb.test"}]))
    assert {key.address for key in tracker.ruleset.frontends} == {VIP}


def test_slices_come_before_endpoints_and_those_before_pods():
    subset = {
        "addresses": [{"ip": R}, {"ip": B}],
        "notReadyAddresses": [{"ip": B}],
        "ports": [{"name": "tcp", "port": 80}],
    }
    legacy = {"apiVersion": "v1", "kind": "Endpoints", "metadata": {"name": "web"}, "subsets": [subset]}
    objects = [
        service("web", VIP, selector={"app": "web"}),
        pod("a", A, labels={"app": "web"}),
        legacy,
        endpoint_slice("web", [S]),
    ]
    assert [brief(frontend(tracked(*objects[:count]), VIP).pod) for count in (1, 2, 3, 4)] == ["reject", A, R, S]


def test_named_ports_are_found_for_each_pod_in_containers_and_then_sidecars():
    def declaring(number, protocol="TCP", **more):
        return [{"ports": [{"name": "http", "containerPort": number, "protocol": protocol}], **more}]

    tracker = tracked(
        service("web", VIP, selector={"app": "web"}, ports=[{"port": 80, "targetPort": "http"}]),
        pod(
            "a", A, labels={"app": "web"}, containers=declaring(1), initContainers=declaring(9, restartPolicy="Always")
        ),
        pod(
            "b",
            B,
            labels={"app": "web"},
            containers=declaring(9, "UDP"),
            initContainers=declaring(2, restartPolicy="Always"),
        ),
        pod("r", R, labels={"app": "web"}, initContainers=declaring(9)),
    )
    assert list(map(str, frontend(tracker, VIP).pod.endpoints)) == [f"{A}:1", f"{B}:2"]


@pytest.mark.parametrize(
    ("state", "publishes", "expected"),
    [
        ({"ready": False}, False, "reject"),
        ({"ready": False}, True, A),
        ({"deleted": "2026-01-01T00:00:00Z"}, False, A),
        ({"phase": "Failed"}, True, "reject"),
        ({"phase": "Succeeded", "deleted": "2026-01-01T00:00:00Z"}, False, "reject"),
    ],
)
def test_a_pods_state(state, publishes, expected):
    web = service("web", VIP, selector={"app": "web"}, publishNotReadyAddresses=publishes)
    assert brief(frontend(tracked(web, pod("a", A, labels={"app": "web"}, **state)), VIP).pod) == expected


@pytest.mark.parametrize(
    ("listed", "expected"),
    [
        (endpoint(A, targetRef={"kind": "Pod", "name": "a", "uid": "old"}), "reject"),
        (endpoint(A, targetRef={"kind": "Pod", "name": "a"}), "reject"),
        (endpoint(A, targetRef={"kind": "Pod", "name": "a", "uid": "new"}), A),
        (endpoint(B, targetRef={"kind": "Pod", "name": "a"}), B),
        (endpoint(A, targetRef={"kind": "Pod", "name": "heir"}), A),
        (endpoint(A, targetRef={"kind": "Pod", "name": "a", "namespace": "other"}), A),
    ],
)
def test_a_terminal_pod_is_told_from_one_that_reuses_its_name_or_address(listed, expected):
    tracker = tracked(*serving("web", VIP, [listed]), pod("a", A, phase="Failed", uid="old"))
    assert brief(frontend(tracker, VIP).pod) == expected


def test_traffic_distribution_gives_hints_to_pods():
    pods = pod("a", A, labels={"app": "web"}), pod("r", R, labels={"app": "web"}, nodeName="node-2")
    web = service("web", VIP, selector={"app": "web"}, trafficDistribution="PreferClose")
    for zone, expected in ("zone-b", A), ("zone-a", f"{A} {R}"):
        assert brief(frontend(tracked(web, *pods, node(), node("node-2", zone)), VIP).pod) == expected


def test_node_port_addresses():
    def ranges(capabilities, **settings):
        rules = tracked(node(addresses=["192.168.50.2"]), capabilities=capabilities, **settings).ruleset.families
        return [rules[4].node_port_ranges, rules[6].node_port_ranges, rules[4].loopback_node_ports]

    loopback, ten = Capabilities(offers_loopback_node_ports=True), (ip_network("10.0.0.0/8"),)
    assert ranges(Capabilities(node_ports_default_to_primary=True)) == [(ip_network("192.168.50.2"),), None, False]
    assert ranges(loopback) == [None, None, True]
    assert ranges(loopback, node_port_addresses=ten) == [ten, None, False]
    assert ranges(loopback, iptables_localhost_node_ports=False) == [None, None, False]


def test_a_bridge_detects_pods_in_both_families():
    families = tracked(detect_local_mode="BridgeInterface", pod_bridge_interface="cni0").ruleset.families
    assert {rules.pod_detector for rules in families.values()} == {PodInterface("cni0", is_prefix=False)}


def test_an_ingress_or_a_status_that_is_missing_leaves_the_cluster_ip():
    tracker = tracked(service("web", VIP, type="LoadBalancer") | {"status": {}})
    assert {key.address for key in tracker.ruleset.frontends} == {VIP}


def test_a_draining_endpoint_keeps_its_flows_though_it_gets_no_new_one():
    found = frontend(tracked(*serving("web", VIP, [endpoint(A, "draining"), R, endpoint(S, "gone")])), VIP)
    assert (brief(found.pod), {it.address for it in found.serving}) == (R, {A, R})


@pytest.mark.parametrize(
    ("kind", "policy", "expected"),
    [("LoadBalancer", "Local", {31000}), ("LoadBalancer", "Cluster", set()), ("NodePort", "Local", set())],
)
def test_only_a_local_load_balancer_has_a_health_check_node_port(kind, policy, expected):
    web = service("web", VIP, type=kind, externalTrafficPolicy=policy, healthCheckNodePort=31000)
    assert tracked(web).ruleset.health_check_ports == expected


@pytest.mark.parametrize(("given", "expected"), [("0.0.0.0/1", True), ("127.0.0.2/32", True), ("128.0.0.0/1", False)])
def test_a_range_that_touches_loopback_opens_node_ports_there(given, expected):
    tracker = tracked(
        capabilities=Capabilities(offers_loopback_node_ports=True), node_port_addresses=(ip_network(given),)
    )
    assert tracker.ruleset.families[4].loopback_node_ports == expected


@pytest.mark.parametrize(("given", "is_warned"), [("127.0.0.0/8", False), ("::1/128", True)])
def test_node_ports_on_the_ipv6_loopback_get_a_warning(given, is_warned):
    asked = settings(node_port_addresses=(ip_network(given),))
    assert bool(localhost_warning(asked, Capabilities(offers_loopback_node_ports=True))) == is_warned


def test_a_node_port_range_of_everything_is_no_limit():
    assert tracked(node_port_addresses=(ip_network("0.0.0.0/0"),)).ruleset.families[4].node_port_ranges is None
