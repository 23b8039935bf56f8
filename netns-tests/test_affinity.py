"""ClientIP session affinity."""

import time

import pytest

from lab.network import V4
from lab.proxy import IPVS
from support.manifests import endpoint, serving


def sticky(at, name, endpoints, seconds=600):
    config = {"clientIP": {"timeoutSeconds": seconds}}
    return serving(
        name, at.cluster + "1", endpoints, node_port=30080, sessionAffinity="ClientIP", sessionAffinityConfig=config
    )


def remote(at, numbers):
    return [f"{at.r[:-2]}{number}" for number in numbers]


def test_a_client_stays_through_scaling_and_moves_when_its_endpoint_leaves(proxy, at):
    lab, address, first = proxy.lab, at.cluster + "1", remote(at, range(40, 46))
    proxy.serve(*sticky(at, "holds", first))
    chosen = {origin: lab.reached(address, origin=origin, times=1) for origin in ("client", "node", "outside")}
    proxy.serve(*sticky(at, "holds", first + remote(at, range(20, 30))))
    assert {origin: lab.reached(address, origin=origin) for origin in chosen} == chosen
    proxy.serve(*sticky(at, "holds", [at.a, *(endpoint(it, "draining") for it in first)]))
    assert lab.reached(address) == lab.reached(address, origin="node") == {at.a}


def test_clients_are_told_apart(proxy):
    proxy.serve(*sticky(V4, "apart", [V4.a, V4.b]))
    sources = remote(V4, range(10, 34))
    first = [proxy.lab.reached("10.96.0.1", origin="remote", source=source, times=1) for source in sources]
    assert set().union(*first) == {V4.a, V4.b}
    assert [proxy.lab.reached("10.96.0.1", origin="remote", source=source, times=3) for source in sources] == first


@pytest.mark.beyond(IPVS, "share affinity among a Service's addresses")
def test_the_frontends_of_a_port_share_what_they_remember(proxy):
    proxy.serve(*sticky(V4, "shared", remote(V4, range(40, 70))))
    proxy.lab.reached("10.96.0.1", origin="pod-b", times=1)  # puts a round robin out of step
    for origin in "client", "pod-a", "outside":
        assert proxy.lab.reached("10.96.0.1", origin=origin, times=1) == proxy.lab.reached(
            V4.node, 30080, origin=origin, times=1
        )


@pytest.mark.beyond(IPVS, "forget a client while the kernel still tracks its closed connections")
def test_affinity_expires(proxy):
    proxy.serve(*sticky(V4, "brief", remote(V4, range(40, 70)), seconds=1))
    origins = "client", "pod-a", "pod-b", "outside", "node"
    before = [proxy.lab.reached("10.96.0.1", origin=origin, times=1) for origin in origins]
    time.sleep(2.2)
    assert [proxy.lab.reached("10.96.0.1", origin=origin, times=1) for origin in origins] != before


@pytest.mark.beyond(IPVS, "share affinity among a Service's ports")
def test_the_ports_of_a_range_share_what_they_remember(proxy, at):
    service, *slices = sticky(at, "ranged", remote(at, range(40, 70)))
    service["metadata"]["annotations"] = {"vipline/port-range": "tcp=80-81"}
    proxy.serve(service, *slices)
    for origin in "client", "pod-a", "outside":
        (first,) = proxy.lab.ask(at.cluster + "1", 81, origin=origin, times=1)
        (second,) = proxy.lab.ask(at.cluster + "1", 80, origin=origin, times=3)
        assert (first.who, first.port, second.port) == (second.who, 8081, 8080)
