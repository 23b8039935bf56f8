"""Where new connections go."""

import pytest

from lab.network import V4, V6
from lab.proxy import USERSPACE
from lab.traffic import REFUSED, SILENT
from support.manifests import endpoint, endpoint_slice, node, pod, service, service_cidr, serving

ORIGINS = "client", "node", "outside"
PROTOCOLS = "tcp", "udp"
keeps_client_address = pytest.mark.beyond(USERSPACE, "keep the client's address")


def exposed(at, endpoints, **fields):
    """A Service with every kind of frontend, and its external ones."""
    objects = serving(
        "web",
        at.cluster + "1",
        endpoints,
        node_port=30080,
        ingress=[at.balancer + "1"],
        externalIPs=[at.external + "1"],
        **fields,
    )
    return objects, [(at.node, 30080), (at.balancer + "1", 80), (at.external + "1", 80)]


def peers(lab, *target, **how):
    return {answer.peer for answer in lab.ask(*target, **how)}


def test_every_frontend_reaches_every_endpoint_from_every_origin(proxy, at):
    objects, external = exposed(at, [at.a, at.r, endpoint(at.b, "unready"), endpoint(at.s, "draining")])
    proxy.serve(*objects)
    for target in (at.cluster + "1", 80), *external:
        for origin in ORIGINS:
            for protocol in PROTOCOLS:
                assert proxy.lab.reached(*target, protocol, origin) == {at.a, at.r}, (target, origin, protocol)


@keeps_client_address
def test_only_traffic_that_could_return_another_way_is_masqueraded(proxy, at):
    objects, external = exposed(at, [at.r])
    proxy.serve(*objects)
    fabric = "192.168.60.2" if at is V4 else "fd00:60::2"
    assert peers(proxy.lab, at.cluster + "1") == {at.client}
    for origin in "node", "outside":
        assert peers(proxy.lab, at.cluster + "1", origin=origin) == {fabric}
    for target in external:
        assert peers(proxy.lab, *target) == peers(proxy.lab, *target, "udp", "outside") == {fabric}


def test_a_pod_reaches_itself(proxy, at):
    proxy.serve(*serving("web", at.cluster + "1", [at.a]))
    for protocol in PROTOCOLS:
        assert proxy.lab.reached(at.cluster + "1", 80, protocol, "pod-a") == {at.a}


def test_an_endpoint_on_the_host_itself(proxy, at):
    objects, external = exposed(at, [at.node])
    proxy.serve(*objects)
    for origin in ORIGINS:
        assert (
            proxy.lab.reached(at.cluster + "1", origin=origin)
            == proxy.lab.reached(*external[0], origin=origin)
            == {at.node}
        )


def test_external_policy_local_binds_outside_clients_alone(proxy, at):
    objects, external = exposed(at, [at.a, at.r], externalTrafficPolicy="Local")
    proxy.serve(*objects)
    for target in external:
        for protocol in PROTOCOLS:
            assert proxy.lab.reached(*target, protocol, "outside") == {at.a}
            assert proxy.lab.reached(*target, protocol, "client") == {at.a, at.r}
            assert proxy.lab.reached(*target, protocol, "node") == {at.a, at.r}
    proxy.serve(objects[0], endpoint_slice("web", [at.r]))
    assert proxy.lab.reached(*external[0], origin="outside") == {SILENT}
    assert proxy.lab.reached(*external[1], "udp", origin="outside") == {SILENT}
    assert proxy.lab.reached(*external[1]) == {at.r}


@keeps_client_address
def test_external_policy_local_keeps_the_clients_address(proxy, at):
    objects, external = exposed(at, [at.a, at.r], externalTrafficPolicy="Local")
    proxy.serve(*objects)
    for target in external:
        assert peers(proxy.lab, *target, origin="outside") == {at.outside}
        assert peers(proxy.lab, *target) == {at.client}


def test_internal_policy_local_prefers_a_draining_endpoint_here_to_a_ready_one_elsewhere(proxy, at):
    for endpoints, desired in (([at.a, at.r], at.a), ([endpoint(at.b, "draining"), at.r], at.b), ([at.r], SILENT)):
        proxy.serve(*serving("web", at.cluster + "1", endpoints, internalTrafficPolicy="Local"))
        assert proxy.lab.reached(at.cluster + "1") == {desired}


def test_no_endpoints_is_a_reject_on_every_frontend(proxy, at):
    objects, external = exposed(at, [endpoint(at.a, "unready")])
    proxy.serve(*objects)
    for target in (at.cluster + "1", 80), *external:
        for origin in ORIGINS:
            assert proxy.lab.reached(*target, "udp", origin, times=1) == {REFUSED}, (target, origin)
    assert proxy.lab.reached(at.cluster + "1", times=1) == {REFUSED}


def test_other_ports_of_a_cluster_ip_are_rejected_and_unused_ones_dropped_where_kube_proxy_drops_them(proxy, at):
    proxy.serve(*serving("web", at.cluster + "1", [at.a]), service_cidr("10.96.0.0/16", "fd00:96::/112"))
    # Unfiltered, both would reach this neighbour's server. The node itself has one on that port too.
    proxy.lab.add_addresses("outside", at.cluster + "1", at.cluster + "2")
    try:
        for origin in "client", "node":
            assert proxy.lab.reached(at.cluster + "1", 8080, "udp", origin, times=1) == {REFUSED}
            unused = at.cluster + "2" if proxy.mode.name in ("iptables", "ipvs") else SILENT
            assert proxy.lab.reached(at.cluster + "2", 8080, "udp", origin, times=1) == {unused}
    finally:
        proxy.lab.sh(
            f"for n in 1 2; do ip address del {at.cluster}$n/{32 if at is V4 else 128} dev eth0; done", "outside"
        )


def test_an_external_ip_that_is_a_neighbours_address_takes_only_its_port(proxy, at):
    proxy.serve(*serving("web", at.cluster + "1", [at.r], externalIPs=[at.outside]))
    for origin in "client", "node":
        assert proxy.lab.reached(at.outside, 80, origin=origin) == {at.r}
        assert proxy.lab.reached(at.outside, 8080, origin=origin) == {at.outside}


def test_an_address_is_matched_before_a_node_port(lab, mode, at):
    """A load balancer keeps its address on the node that announces it. The node's own address stays the node port's."""
    virtual_ip = at.balancer + "1"
    lab.sh(f"ip address add {virtual_ip} dev lo")
    proxy = lab.proxy(mode, "--nodeport-addresses=0.0.0.0/0,::/0").start()
    node_port = serving("any", at.cluster + "1", [at.a, at.s], node_port=30080, externalTrafficPolicy="Local")
    for endpoints, desired in ([at.r], at.r), ([], REFUSED):
        exact = serving("exact", at.cluster + "2", endpoints, port=30080, ingress=[virtual_ip, at.node])
        proxy.serve(*node_port, *exact)
        assert lab.reached(virtual_ip, 30080, "udp", "outside", times=4) == {desired}
        assert lab.reached(at.node, 30080, "udp", "outside", times=4) == {at.a}


def test_source_ranges_guard_the_load_balancer_alone(proxy, at):
    ranges = [" 192.168.50.101/31", "192.168.50.96/28", "10.244.1.11/32", "fd00:50::100/120", "fd00:244:1::11/128"]
    objects, (node_port, balancer, external) = exposed(at, [at.r], loadBalancerSourceRanges=ranges)
    proxy.serve(*objects)
    for origin, desired in ("outside", at.r), ("pod-a", at.r), ("client", SILENT), ("node", SILENT):
        assert proxy.lab.reached(*balancer, origin=origin, times=2) == {desired}, origin
    assert proxy.lab.reached(*node_port) == proxy.lab.reached(*external) == {at.r}
    proxy.serve(*exposed(at, [at.r], loadBalancerSourceRanges=["everybody"])[0])
    assert proxy.lab.reached(*balancer, origin="outside", times=2) == {SILENT}


def test_one_service_serves_both_families(proxy):
    proxy.serve(
        service("web", V4.cluster + "1", V6.cluster + "1"),
        endpoint_slice("web", [V4.a]),
        endpoint_slice("web", [V6.r], port=8081),
    )
    assert {answer[:2] for answer in proxy.lab.ask(V4.cluster + "1")} == {(V4.a, 8080)}
    assert {answer[:2] for answer in proxy.lab.ask(V6.cluster + "1")} == {(V6.r, 8081)}


def test_a_large_pool_is_used_whole(proxy):
    addresses = {f"10.244.2.{n}" for n in range(1, 13)}
    proxy.serve(*serving("web", "10.96.0.1", sorted(addresses)))
    assert set().union(*(proxy.lab.reached("10.96.0.1") for _ in range(10))) == addresses


def test_hints_follow_the_nodes_zone(proxy):
    hinted = [endpoint(it, hints={"forZones": [{"name": zone}]}) for it, zone in ((V4.r, "zone-a"), (V4.s, "zone-b"))]
    for zone, desired in ("zone-a", {V4.r}), ("zone-b", {V4.s}), ("zone-c", {V4.r, V4.s}):
        proxy.serve(node(zone=zone), *serving("web", "10.96.0.1", hinted))
        assert proxy.lab.reached("10.96.0.1") == desired


def test_a_terminal_pod_gets_nothing_though_a_slice_lists_it(proxy):
    listed = [endpoint(V4.a, targetRef={"kind": "Pod", "name": "a"}), V4.b]
    proxy.serve(*serving("web", "10.96.0.1", listed, publishNotReadyAddresses=True), pod("a", V4.a, phase="Failed"))
    assert proxy.lab.reached("10.96.0.1") == {V4.b}


def test_an_open_connection_outlives_its_endpoints_place_in_the_pool(proxy, at):
    objects, external = exposed(at, [at.a, at.r], externalTrafficPolicy="Local")
    proxy.serve(*objects)
    flows = [proxy.lab.flow(at.cluster + "1", 80, "tcp"), proxy.lab.flow(*external[1], "tcp", "outside")]
    before = [flow() for flow in flows]
    assert set(before) <= {at.a, at.r}
    for endpoints in [at.b], []:
        proxy.serve(objects[0], endpoint_slice("web", endpoints, family=4 if at is V4 else 6))
        assert [flow() for flow in flows] == before


@keeps_client_address
@pytest.mark.flags(
    "--detect-local-mode=InterfaceNamePrefix", "--pod-interface-name-prefix=pod-c", "--iptables-masquerade-bit=3"
)
def test_pods_detected_by_interface(proxy):
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]))
    assert peers(proxy.lab, "10.96.0.1") == {V4.client}
    assert peers(proxy.lab, "10.96.0.1", origin="pod-a") == {"192.168.60.2"}
    assert proxy.agrees()


@keeps_client_address
@pytest.mark.flags("--detect-local-mode=NodeCIDR")
def test_pods_detected_by_the_nodes_cidr_as_it_changes(proxy):
    for cidr, desired in ("10.244.1.0/24", V4.client), ("10.244.9.0/24", "192.168.60.2"):
        proxy.serve(node(podCIDRs=[cidr]), *serving("web", "10.96.0.1", [V4.r]))
        assert peers(proxy.lab, "10.96.0.1") == {desired}
