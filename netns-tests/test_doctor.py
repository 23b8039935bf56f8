"""`vipline doctor` finds faults that are planted on the host, and its commands fix them."""

import json
import os
import re
import socket

import pytest

from lab import TRIES, traffic
from lab.doctor import examine, findings, mend, words
from lab.network import V4, V6
from lab.others import leave_kube_proxy_rules
from lab.proxy import IPVS, NFTABLES, USERSPACE
from support.manifests import annotated, endpoint_slice, node, service, serving
from support.waiting import eventually

WEB = serving("web", "10.96.0.1", [V4.a, V4.r], node_port=30080)
WEB6 = serving("web6", "fd00:96::1", [V6.a, V6.r], node_port=30086)
NOWHERE = "10.244.2.99"


@pytest.fixture
def started(lab):
    proxy = lab.proxy(NFTABLES)
    proxy.write(*WEB, *WEB6)
    return proxy.start()


def test_a_healthy_node_has_no_finding_and_is_left_as_it_was(proxy):
    proxy.serve(*WEB, *WEB6, service("by-hand", "10.96.0.2"))
    assert proxy.lab.reached("10.96.0.1") == {V4.a, V4.r}

    def kernel_state():
        """Without the set elements that packets add, which expire by themselves."""
        return re.sub(r"\s*elements = \{[^}]* timeout [^}]*\}", "", proxy.lab.kernel_state())

    before = kernel_state()
    result = proxy.ask("doctor", "--probe")
    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    assert re.fullmatch(r"No findings\. Checked: .*flows.* Not checked: .*503.*", result.stdout.splitlines()[-1])
    assert "could not" not in result.stdout
    assert kernel_state() == before


def test_sysctls_and_routes(started):
    lab = started.lab
    lab.sh(f"""
        ip link add cni0 up type bridge; ip address add 10.244.3.1/24 dev cni0
        ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev docker0
        sysctl -w net.bridge.bridge-nf-call-iptables=0 net.bridge.bridge-nf-call-ip6tables=1
        sysctl -w net.ipv6.conf.all.forwarding=0 net.ipv4.conf.all.rp_filter=1
        ip route del default; ip route replace {V4.outside} via 192.168.60.3
        ip neighbour replace {V4.outside} lladdr 02:00:00:00:00:01 dev uplink
    """)
    found = findings(started)
    assert found.keys() == {"forwarding", "bridge-netfilter", "rp-filter", "route"}
    assert "docker0" not in words(found["bridge-netfilter"])
    assert f"from {V4.outside} that arrive on uplink" in words(found["rp-filter"])
    assert found["route"].services == ["default/web"]
    mend(started, *found.values())
    lab.sysctl("ipv4/conf/pod-client/forwarding", 0)
    (closed,) = findings(started).values()
    assert "pod-client" in closed.summary
    mend(started, closed)
    assert not findings(started)
    assert lab.reached("10.96.0.1", origin="node") == lab.reached("10.96.0.1") == {V4.a, V4.r}


def test_strict_reverse_path_filtering_is_a_finding_once_it_drops_packets(started):
    lab, source = started.lab, "172.31.0.9"
    lab.sh("sysctl -w net.ipv4.conf.uplink.rp_filter=1; ip route add 172.31.0.0/24 via 192.168.60.3")
    lab.sh(f"ip address add {source} dev eth0", "outside")
    # This also resolves the node's link address, which the filter would not let the other source do.
    assert lab.reached(V4.node, 30080, origin="outside") == {V4.a, V4.r}
    assert not findings(started)
    lab.enter_context(traffic.dial(lab, "outside", V4.node, 30080, "tcp", source))
    assert "from 172.31.0.0/24 that arrive on uplink" in words(findings(started)["rp-filter"])


def test_a_sidecar_needs_no_forwarding(lab):
    lab.sysctl("ipv4/ip_forward", 0, "client")
    proxy = lab.proxy(NFTABLES, f"--netns={lab.name('client')}")
    proxy.write(*WEB)
    assert proxy.command("run", "--once").returncode == 0
    assert proxy.command("doctor").stdout.splitlines()[-1].startswith("No findings.")


def test_stale_rules_in_either_variant(started):
    proxy, lab = started, started.lab
    leave_kube_proxy_rules(lab, "legacy", {"10.96.0.1": [V4.b]})
    leave_kube_proxy_rules(lab, "nft", {"fd00:96::1": [V6.b]})
    lab.sh("nft 'delete table ip kube-proxy; add table ip kube-proxy; add table ip vipline-userspace'")
    (found,) = findings(proxy).values()
    for part in "iptables-legacy, such as KUBE-SERVICES", "IPv6 chains in iptables-nft", "ip kube-proxy", "-userspace":
        assert part in words(found)


def test_services_and_ports(started):
    lab = started.lab
    lab.listen("node", "0.0.0.0", 30080)
    lab.listen("node", "127.0.0.1", 30086)
    lab.sh(f"ip route add blackhole {NOWHERE}", "remote")
    typo = service("typo", "10.96.0.2", selector={"app": "wbe"})
    named = service("named", "10.96.0.3", selector={"app": "web"})
    named["spec"]["ports"] = [{"name": "http", "port": 80, "targetPort": "htpp"}]
    checked, its_slice = serving("checked", "10.96.0.4", [V4.a, NOWHERE], protocols=["TCP"])
    one_family = service("dual", "10.96.0.5", "fd00:96::5", selector={"app": "web"}), endpoint_slice("dual", [V4.a])
    others = typo, named, endpoint_slice("named", [V4.a]) | {"ports": []}, its_slice, *one_family
    started.serve(*WEB, *WEB6, annotated(checked, health_check="tcp"), *others)
    eventually(lambda: "ejected" in started.log())
    found = {(finding.check, *finding.services): words(finding) for finding in examine(started).findings}
    assert len(found) == 4, found
    assert f"Process {os.getpid()} " in found["node-port", "default/web"]
    assert "app=wbe" in found["no-endpoints", "default/typo"]
    assert "htpp" in found["no-endpoints", "default/named"]
    assert NOWHERE in found["ejected", "default/checked"]


@pytest.mark.modes(NFTABLES, IPVS, USERSPACE)
def test_an_endpoint_that_never_answers(proxy):
    # The neighbour does not forward, so it ignores this address.
    proxy.serve(*serving("half", "10.96.0.7", [V4.r, "10.244.9.9"], protocols=["TCP"]))
    for _ in range(TRIES):
        proxy.lab.enter_context(traffic.dial(proxy.lab, "client", "10.96.0.7", 80, "tcp"))
    found = findings(proxy)
    assert found.keys() == {"endpoint"}
    assert (
        found["endpoint"].summary
        == "Endpoint 10.244.9.9:8080/tcp (on node-2) of default/half never answers, though its node does"
    )


def test_closed_ports_are_found_on_request_and_silent_udp_by_comparison(started):
    closed = service("closed", "10.96.0.2", protocols=["TCP"]), endpoint_slice("closed", [V4.b], port=9)
    mute = service("mute", "10.96.0.3", protocols=["UDP"]), endpoint_slice("mute", [V4.b], port=9)
    with started.lab.inside("pod-b"):
        started.lab.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("", 9))
    started.serve(*closed, *mute, *serving("dns", "10.96.0.4", [V4.r, "10.244.9.9"], protocols=["UDP"]))
    started.lab.ask("10.96.0.3", protocol="udp")
    started.lab.ask("10.96.0.4", protocol="udp", times=50)
    found = {finding.services[0]: words(finding) for finding in examine(started, probes_all=True).findings}
    assert found.keys() == {"default/closed", "default/dns"}
    assert "Connection refused" in found["default/closed"]
    assert "10.244.9.9:8080/udp" in found["default/dns"]


def test_the_proxys_own_errors(started):
    lab = started.lab
    for count in 1, 2, 3:
        lab.sh("nft delete table ip vipline")
        eventually(lambda count=count: started.log().count("another program changed") == count)
    started.serve(node("other"), *WEB)
    started.manifests.write_text("{")
    eventually(lambda: findings(started).keys(), {"fight", "source", "node-name"})
    started.kill()
    assert findings(started).keys() == {"proxy"}
    assert started.command("doctor").returncode == 2
    started.write(*WEB, *serving("new", "10.96.0.9", [V4.a]))
    result = started.command("doctor", "-o", "json")
    (stale,) = json.loads(result.stdout)["findings"]
    assert result.returncode == 1
    assert (stale["check"], stale["services"]) == ("drift", ["default/new"])


def test_an_api_server_that_cannot_be_reached(lab):
    proxy = lab.proxy(NFTABLES).launch(["--master=http://127.0.0.1:1"])
    eventually(lambda: "cannot read" in proxy.log())
    (found,) = findings(proxy).values()
    assert "API server" in found.summary
    assert "connection refused" in words(found)


@pytest.mark.modes(NFTABLES, IPVS, USERSPACE)
def test_connections_are_counted_by_endpoint_and_state(proxy, at):
    lab, address, port = proxy.lab, f"{at.cluster}77", 30077
    other = serving("other", f"{at.cluster}78", [at.r])
    proxy.serve(*serving("counted", address, [at.r], node_port=port), *other)
    targets = [("client", address, 80, "tcp")] * 3 + [("outside", at.node, port, "tcp"), ("node", address, 80, "udp")]
    sockets = [traffic.dial(lab, *target) for target in (*targets, ("client", f"{at.cluster}78", 80, "tcp"))]
    try:
        assert {answer.who for answer in traffic.exchange(sockets)} == {at.r}
        proxy.serve(*serving("counted", address, [at.r, at.a], node_port=port), *other)
        report = json.loads(proxy.ask("connections", "counted", "-o", "json").stdout)
    finally:
        for sock in sockets:
            sock.close()
    rows = {
        (endpoint["endpoint"].strip("[").split("]")[0].removesuffix(":8080"), endpoint["protocol"]): endpoint
        for endpoint in report["endpoints"]
    }
    assert {key: row["flows"] for key, row in rows.items()} == {
        (at.r, "tcp"): 4,
        (at.r, "udp"): 1,
        (at.a, "tcp"): 0,
        (at.a, "udp"): 0,
    }
    assert rows[at.r, "tcp"]["states"] == {"ESTABLISHED": 4}
    assert sorted(rows[at.r, "tcp"]["frontends"].values()) == [1, 3]


def test_connections_to_an_endpoint_that_has_left(started):
    started.serve(*serving("web", "10.96.0.1", [V4.r]))
    assert started.lab.flow("10.96.0.1", protocol="tcp")() == V4.r
    started.serve(*serving("web", "10.96.0.1", [V4.a]))
    assert f"{V4.r}:8080/tcp (not in the pool)      1   100%  1 ESTABLISHED" in started.ask("connections", "web").stdout
    missing = started.ask("connections", "default/wbe")
    assert (missing.returncode, "there is no Service default/wbe" in missing.stderr) == (2, True)
