"""Endpoints that Kubernetes still takes for ready, and that do not work."""

import asyncio
import contextlib
import http.server
import select
import socket
import threading
import time

import pytest

from lab import traffic
from lab.background import repeating
from lab.network import V4
from lab.others import dropping, silenced
from lab.proxy import MODES, NFTABLES, USERSPACE
from support.manifests import annotated, endpoint, endpoint_slice, service, serving
from support.waiting import eventually
from vipline.kernel.probe import tcp_ping
from vipline.model import Endpoint

IP, T = "10.96.0.1", "10.244.2.33"
pytestmark = pytest.mark.modes(*MODES)


def is_ejected(proxy, endpoint):
    return f"endpoint {endpoint} (on node-2) is ejected" in proxy.log()


def test_no_connection_fails_when_a_node_dies(lab, mode, at):
    address, dead = f"{at.cluster}1", f"[{at.r}]:8080" if ":" in at.r else f"{at.r}:8080"
    proxy = lab.proxy(mode, "--passive-health-checks").start()
    proxy.serve(service("web", address), endpoint_slice("web", [at.a, at.b, at.r]))
    with silenced(lab, at.r):
        sockets = []
        for _ in range(40):
            sockets.append(lab.enter_context(traffic.dial(lab, "client", address, 80, "tcp")))
            time.sleep(0.02)
        assert {answer.who for answer in traffic.exchange(sockets, 20)} == {at.a, at.b}
        # The relay's clients have all been retried before their silence could be confirmed.
        eventually(lambda: lab.reached(address, times=6) and lab.metric("vipline_ejected_endpoints"), 1)
        assert is_ejected(proxy, dead)
        assert f"Ejected: default/web: endpoint {dead}" in proxy.ask("status").stdout
        assert f"- {dead}  ejected" in proxy.ask("explain", "default/web").stdout
        assert (lab.metric("vipline_ejections_total"), lab.metric("vipline_ejected_endpoints")) == (1, 1)
        assert proxy.ask("diff").returncode == 0
    eventually(lambda: lab.reached(address), {at.a, at.b, at.r}, seconds=30)


def test_dns_moves_off_a_dead_endpoint_and_one_way_udp_stays_with_a_live_one(lab, mode, at):
    names, logs = f"{at.cluster}1", f"{at.cluster}2"
    for host in "remote", "pod-a":
        with lab.inside(host):
            lab.enter_context(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)).bind(("::", 5140))
    proxy = lab.proxy(mode, "--passive-health-checks").start()
    proxy.serve(
        *serving("names", names, [at.r]), service("logs", logs), endpoint_slice("logs", [at.a, at.s], port=5140)
    )
    flow = lab.flow(names)
    assert flow() == at.r
    proxy.serve(
        *serving("names", names, [at.r, at.s]), service("logs", logs), endpoint_slice("logs", [at.a, at.s], port=5140)
    )
    with silenced(lab, at.r), repeating(lambda: lab.reached(logs, protocol="udp", times=4), 0.05):
        eventually(flow, at.s)  # That one socket is all that shows the death.
        assert lab.reached(names, protocol="udp") == {at.s}
    assert "Service default/logs" not in proxy.log()


def open_connections(lab, address, port, origin):
    sockets = [lab.enter_context(traffic.dial(lab, origin, address, port, "tcp")) for _ in range(4)]
    assert all(answer.port for answer in traffic.exchange(sockets))
    return sockets


def hanging(sockets):
    return len(sockets) - len(select.select(sockets, [], [], 0)[0])


def test_open_connections_to_a_dead_endpoint_are_reset_once_it_is_called_unready(lab, mode, at):
    address, unchecked = f"{at.cluster}1", annotated(service("other", f"{at.cluster}2"), health_check="none")
    proxy, web = lab.proxy(mode, "--passive-health-checks").start(), service("web", address, node_port=30080)
    proxy.serve(web, unchecked, *(endpoint_slice(name, [at.r]) for name in ("web", "other")))
    ways = (address, 80, "client"), (address, 80, "node"), (at.node, 30080, "outside")
    sockets = [connection for way in ways for connection in open_connections(lab, *way)]
    spared = open_connections(lab, f"{at.cluster}2", 80, "client")
    with silenced(lab, at.r):
        for sock in sockets[::2]:
            sock.send(b"?")
        proxy.serve(
            web, unchecked, *(endpoint_slice(name, [endpoint(at.r, "unready"), at.s]) for name in ("web", "other"))
        )
        eventually(lambda: hanging(sockets), 0)
    assert {answer.who for answer in traffic.exchange(spared)} == {at.r}


@pytest.mark.modes(NFTABLES)
def test_connections_that_work_are_kept_though_their_endpoint_is_unready_and_closed_to_probes(lab, mode, at):
    proxy, web = lab.proxy(mode, "--passive-health-checks").start(), service("web", f"{at.cluster}1")
    proxy.serve(web, endpoint_slice("web", [at.r]))
    sockets = open_connections(lab, f"{at.cluster}1", 80, "client")
    with dropping(lab, f"{'ip6' if ':' in at.r else 'ip'} daddr {at.r} tcp flags syn"):
        proxy.serve(web, endpoint_slice("web", [endpoint(at.r, "unready"), at.s]))
        for _ in range(20):
            assert {answer.who for answer in traffic.exchange(sockets)} == {at.r}
            time.sleep(0.2)
    assert "is dead" not in proxy.log()


@pytest.mark.modes(NFTABLES, USERSPACE)
def test_connections_to_the_only_endpoint_are_reset_once_it_is_withdrawn(lab, mode):
    proxy, others = lab.proxy(mode, "--passive-health-checks").start(), serving("other", "10.96.0.2", [V4.s])
    proxy.serve(*serving("web", IP, [V4.r]), *others)
    sockets = open_connections(lab, IP, 80, "client")
    with silenced(lab, V4.r):
        sockets[0].send(b"?")
        proxy.serve(*serving("web", IP, [endpoint(V4.r, "unready")]), *others)
        eventually(lambda: hanging(sockets), 0)


@pytest.mark.modes(NFTABLES)
def test_endpoints_that_answer_open_connections_stay_though_a_client_and_the_probes_are_denied(lab, mode):
    proxy = lab.proxy(mode, "--passive-health-checks").start()
    proxy.serve(*serving("web", IP, [V4.r, V4.s, T]), *serving("other", "10.96.0.2", ["10.244.2.40"]))
    sockets = [sock for _ in range(8) for sock in open_connections(lab, IP, 80, "pod-a")]
    with dropping(lab, f"ip daddr {V4.r}-{T} ip saddr != {V4.a}"):
        for _ in range(25):
            lab.enter_context(traffic.dial(lab, "client", IP, 80, "tcp"))
            assert all(answer.port for answer in traffic.exchange(sockets))
            time.sleep(0.2)
    assert "is ejected" not in proxy.log()


@pytest.mark.modes(NFTABLES)
def test_a_policy_that_rejects_with_icmp_ejects_nothing(lab, mode):
    proxy = lab.proxy(mode, "--passive-health-checks").start()
    proxy.serve(*serving("web", IP, [V4.r, V4.s]))
    rule = f"ip daddr {V4.r} ip saddr != {V4.a} reject"
    lab.sh("nft add table ip deny")
    for hook in "forward", "output":
        lab.sh(f"nft 'add chain ip deny {hook} {{ type filter hook {hook} priority 0; {rule}; }}'")
    for _ in range(16):
        assert lab.reached(IP) == {V4.s, traffic.REFUSED}
        time.sleep(0.25)
    assert "Service default/web" not in proxy.log()


@pytest.mark.modes(NFTABLES)
def test_probes_leave_no_conntrack_entry_and_survive_a_stall_of_the_proxy(lab, mode):
    listener = lab.listen("remote", "0.0.0.0", 9000)
    listener.settimeout(15)
    check = {"health_check_port": "9000", "health_check_host": "shop.example.com", "health_check_interval": "1h"}
    proxy = lab.proxy(mode).start()
    proxy.serve(annotated(service("web", IP), health_check="http", **check), endpoint_slice("web", [V4.r]))
    server = lab.enter_context(listener.accept()[0])  # It is never closed.
    assert b"\r\nHost: shop.example.com\r\n" in server.recv(4096)
    with proxy.paused():
        time.sleep(1.3)
    server.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
    assert server.recv(1) == b""
    eventually(lambda: lab.sh("conntrack -L -p tcp --dport 9000 2>/dev/null"), "")
    assert lab.sh("ss -Htn dport 9000") == ""  # A half-closed socket could still make a new entry.
    assert server.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == 0  # It has had no reset.
    assert "Service default/web" not in proxy.log()


@pytest.mark.modes(NFTABLES)
@pytest.mark.parametrize(
    ("host", "command", "answers"),
    [
        ("remote", "true", True),
        (
            "remote",
            "nft 'add table inet t {{ chain c {{ type filter hook input priority 0; tcp dport 1 reject; }}; }}'",
            True,
        ),
        ("remote", "ip route add unreachable {address} table local", False),
        ("remote", "ip route add prohibit {address} table local", False),
        ("node", "ip route add unreachable {address}", False),
        ("node", "ip route add blackhole {address}", False),
        (
            "node",
            "nft 'add table inet t {{ chain c {{ type filter hook output priority 0; tcp dport 1 reject; }}; }}'",
            False,
        ),
    ],
)
def test_only_the_address_itself_can_answer_a_tcp_ping(lab, mode, at, host, command, answers):
    async def answered():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1.5):
                return await tcp_ping(lab.name(), Endpoint(at.r, 1))
        return False

    lab.sh("sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1", "remote")
    if (
        ":" in at.r and "reject" in command
    ):  # ICMPv6 errors are sent from a real address, and the lab's Pods have only local routes.
        lab.sh(f"ip address add {at.r}/128 dev lo nodad", "remote")
    lab.sh(command.format(address=at.r), host)
    assert asyncio.run(answered()) == answers


@pytest.mark.modes(NFTABLES)
def test_a_withdrawn_route_is_evidence(lab, mode):
    lab.proxy(mode, "--passive-health-checks").start().serve(*serving("web", IP, [V4.r, V4.s]))
    lab.sh(f"ip route add unreachable {V4.r}")
    eventually(lambda: lab.reached(IP), {V4.s})


@pytest.mark.modes(NFTABLES, USERSPACE)
def test_a_node_that_is_cut_off_ejects_nothing_and_moves_no_sticky_client(lab, mode):
    proxy, web = lab.proxy(mode, "--passive-health-checks").start(), service("web", IP, sessionAffinity="ClientIP")
    proxy.serve(web, endpoint_slice("web", [V4.r]))
    assert lab.reached(IP) == {V4.r}
    proxy.serve(web, endpoint_slice("web", [V4.a, V4.r, T]))
    with dropping(lab, ""):
        eventually(lambda: lab.reached(IP, times=2) and "may be cut off" in proxy.log())
    eventually(lambda: lab.reached(IP), {V4.r})
    assert "is ejected" not in proxy.log()


@pytest.mark.modes(NFTABLES)
def test_an_ejection_outlasts_a_restart_for_its_own_service_alone(lab, mode, at):
    web = annotated(
        service("web", f"{at.cluster}1"), health_check="tcp", health_check_port="9000", health_check_interval="1h"
    )
    other = annotated(service("other", f"{at.cluster}2"), health_check="tcp")
    lab.listen("remote", at.s, 9000)
    proxy = lab.proxy(mode).start()
    proxy.serve(web, other, *(endpoint_slice(name, [at.r, at.s]) for name in ("web", "other")))
    eventually(lambda: "sport=9000 dport=0" in lab.sh(f"conntrack -L -p udp -f ipv{6 if ':' in at.r else 4}"))
    proxy.kill()
    lab.listen("remote", at.r, 9000)  # Only the memory can keep it out now.
    proxy.start()
    assert (lab.reached(f"{at.cluster}1"), lab.reached(f"{at.cluster}2")) == ({at.s}, {at.r, at.s})


@pytest.mark.modes(NFTABLES)
def test_a_probe_lets_the_server_finish_its_answer(lab, mode):
    listener = lab.listen("remote", V4.r, 9000)
    listener.settimeout(15)
    web = annotated(service("web", IP), health_check="http", health_check_port="9000", health_check_timeout="30s")
    lab.proxy(mode).start().serve(web, endpoint_slice("web", [V4.r]))
    with listener.accept()[0] as sock:
        sock.recv(4096)
        sock.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n")
        assert not select.select([sock], [], [], 0.5)[0]
        sock.sendall(b"ok")
        assert sock.recv(1) == b""


@pytest.mark.modes(NFTABLES)
def test_a_closed_port_is_found_by_probing_and_comes_back(lab, mode):
    proxy = lab.proxy(mode).start()
    closed = endpoint_slice("web", [T], name="closed", port=8099)
    proxy.serve(annotated(service("web", IP), health_check="tcp"), endpoint_slice("web", [V4.r]), closed)
    eventually(lambda: lab.reached(IP), {V4.r})
    eventually(lambda: is_ejected(proxy, f"{T}:8099"))
    lab.listen("remote", T, 8099)
    eventually(lambda: lab.metric("vipline_ejected_endpoints"), 0)


@pytest.mark.modes(NFTABLES)
def test_an_http_check_follows_the_status(lab, mode):
    statuses, paths = {V4.r: 204, V4.s: 404}, set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.add(self.path)
            self.send_response_only(statuses[self.connection.getsockname()[0]])
            self.end_headers()

    with lab.inside("remote"):
        server = lab.enter_context(http.server.HTTPServer(("", 9000), Handler))
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    lab.callback(server.shutdown)
    check = {"health_check": "http", "health_check_path": "/ready?deep=1", "health_check_port": "9000"}
    web = annotated(service("web", IP), health_check_interval="500ms", **check)
    lab.proxy(mode).start().serve(web, endpoint_slice("web", [V4.r, V4.s]))
    eventually(lambda: lab.reached(IP) | lab.reached(IP, protocol="udp"), {V4.r})
    statuses.update({V4.r: 500, V4.s: 200})
    eventually(lambda: lab.reached(IP), {V4.s}, seconds=30)
    assert paths == {"/ready?deep=1"}


@pytest.mark.modes(NFTABLES)
def test_a_client_whose_syns_go_unanswered_ejects_no_healthy_endpoint(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(annotated(service("web", IP), health_check="passive"), endpoint_slice("web", [V4.r, V4.s]))
    with dropping(lab, f"ip saddr {V4.client} ip daddr {V4.r}"):
        for _ in range(20):
            lab.enter_context(traffic.dial(lab, "client", IP, 80, "tcp"))
        time.sleep(4)
        assert lab.reached(IP, origin="pod-a") == {V4.r, V4.s}
    assert "is ejected" not in proxy.log()


@pytest.mark.modes(NFTABLES)
def test_a_policy_that_blocks_probes_ejects_nothing_while_clients_get_through(lab, mode):
    proxy = lab.proxy(mode).start()
    web = service("web", IP), endpoint_slice("web", [V4.r, V4.s])
    proxy.serve(*web)
    with dropping(lab, f"ip saddr 192.168.60.2 ip daddr {V4.r}"), repeating(lambda: lab.reached(IP, times=8), 0.05):
        proxy.serve(annotated(web[0], health_check="tcp"), web[1])
        time.sleep(4)
    assert "is ejected" not in proxy.log()
