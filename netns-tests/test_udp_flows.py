"""A UDP client that keeps sending follows its Service."""

import socket

import pytest

from lab import traffic
from lab.network import V4
from lab.proxy import NFTABLES
from support.manifests import endpoint, endpoint_slice, serving
from support.waiting import eventually


def dns(at, endpoints):
    return serving(
        "dns",
        at.cluster + "1",
        endpoints,
        node_port=30053,
        ingress=[at.balancer + "1"],
        externalIPs=[at.external + "1"],
    )


def flows_to(lab, at):
    targets = (at.cluster + "1", 80), (at.node, 30053), (at.balancer + "1", 80), (at.external + "1", 80)
    flows = [lab.flow(*target) for target in targets]
    return lambda: {flow() for flow in flows}


def test_flows_follow_every_change(proxy, at):
    answers = flows_to(proxy.lab, at)
    assert at.r not in answers()  # these flows are older than the Service
    for endpoints in [at.r], [at.s], [], [at.a]:
        proxy.serve(*dns(at, endpoints))
        eventually(answers, set(endpoints) or {traffic.REFUSED})
    proxy.serve()
    eventually(lambda: at.a in answers(), False)


def test_a_flow_follows_its_endpoint_to_another_port(proxy):
    proxy.serve(*dns(V4, [V4.r]))
    with traffic.dial(proxy.lab, "client", "10.96.0.1", 80, "udp") as sock:
        assert traffic.exchange([sock])[0].port == 8080
        proxy.serve(dns(V4, [])[0], endpoint_slice("dns", [V4.r], port=8081))
        eventually(lambda: traffic.exchange([sock])[0].port, 8081)


def test_flows_that_are_valid_or_unrelated_are_never_touched(proxy):
    lab = proxy.lab
    proxy.serve(*dns(V4, [V4.r, V4.s]))
    flows = [lab.flow("10.96.0.1") for _ in range(24)]
    before = [flow() for flow in flows]
    bystanders = [lab.flow(V4.outside, 30053), lab.flow(V4.s, 8080), lab.flow("10.96.0.1", 80, "tcp")]
    with lab.inside("outside"):
        lab.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("", 30053))
    for flow in bystanders:
        flow()

    def entries():
        lines = lab.sh("conntrack -L -o id 2>/dev/null").splitlines()
        wanted = f"dst={V4.outside} ", f"src={V4.client} dst={V4.s} ", f"ESTABLISHED src={V4.client}"
        return {line.split()[-1] for line in lines if any(text in line for text in wanted)}

    known = entries()
    proxy.serve(*dns(V4, [endpoint(V4.r, "draining"), V4.a]))
    eventually(lambda: [flow() for flow in flows], [V4.r if who == V4.r else V4.a for who in before])
    assert len(known) >= 3
    assert entries() >= known


def test_flows_follow_what_changed_while_we_were_down(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*dns(V4, [V4.r]), *serving("doomed", "10.96.0.2", [V4.r]))
    answers, doomed = flows_to(lab, V4), lab.flow("10.96.0.2")
    assert answers() == {doomed()} == {V4.r}
    proxy.kill()
    proxy.write(*dns(V4, [V4.s]))
    proxy.start()
    eventually(answers, {V4.s})
    eventually(lambda: doomed() == V4.r, False)


@pytest.mark.modes(NFTABLES)
def test_many_flows_are_all_deleted_and_counted(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*dns(V4, [V4.r]))
    with lab.inside("client"):
        for port in range(10_000, 22_000):
            with socket.socket(type=socket.SOCK_DGRAM) as sock:
                sock.bind(("", port))
                sock.sendto(b"?", ("10.96.0.1", 80))
    proxy.serve(*dns(V4, [V4.s]))
    eventually(lambda: lab.metric('kubeproxy_conntrack_reconciler_deleted_entries_total{ip_family="IPv4"}'), 12_000)
