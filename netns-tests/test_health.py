"""Health checks and metrics, over real sockets."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lab.network import V4, V6
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, NFTABLES, USERSPACE
from support.commands import VIPLINE
from support.manifests import endpoint, endpoint_slice, node, service, serving
from support.waiting import eventually
from vipline.kernel.instance import is_ready

pytestmark = pytest.mark.modes(NFTABLES)
EDGE = service(
    "edge", "10.96.0.1", "fd00:96::1", ingress=["203.0.113.1"], externalTrafficPolicy="Local", healthCheckNodePort=31000
)
KUBE_PROXY_RULES = "add table ip kube-proxy; add chain ip kube-proxy service-web"


def test_each_family_answers_with_its_own_count(proxy):
    proxy.serve(EDGE, endpoint_slice("edge", [V4.a, V4.b, V4.r]), endpoint_slice("edge", [endpoint(V6.a, "draining")]))
    eventually(lambda: [proxy.lab.status(it, 31000, origin="outside") for it in (V4.node, V6.node)], [200, 503])
    response = proxy.lab.get(V4.node, 31000, "/anything")
    assert response.getheader("X-Load-Balancing-Endpoint-Weight") == "2"
    assert json.loads(response.text) == {
        "service": {"namespace": "default", "name": "edge"},
        "localEndpoints": 2,
        "serviceProxyHealthy": True,
    }
    assert proxy.lab.status("192.168.60.2", 31000) is None
    proxy.serve()
    eventually(lambda: proxy.lab.status(V4.node, 31000), None)


def test_ports_that_are_taken_are_tried_again(lab, mode):
    squatters = [lab.listen("node", "0.0.0.0", port) for port in (31000, 10256)]
    proxy = lab.proxy(mode).start()
    proxy.serve(EDGE, endpoint_slice("edge", [V4.a]))
    eventually(lambda: "cannot listen on health check port 192.168.50.2:31000" in proxy.log())
    for squatter in squatters:
        squatter.close()
    eventually(lambda: (lab.status(V4.node, 31000), lab.status(V4.node, 10256, "/healthz")), (200, 200))


@pytest.mark.modes(NFTABLES, IPTABLES_LEGACY, USERSPACE)
def test_more_ports_than_file_descriptors_starve_nothing_and_get_their_turn(lab, mode, monkeypatch):
    def edges(numbers):
        fields = {"ingress": [{}], "externalTrafficPolicy": "Local", "protocols": ["TCP"]}
        return [service(f"edge{n}", f"10.96.1.{n}", healthCheckNodePort=31000 + n, **fields) for n in numbers]

    monkeypatch.setattr("lab.proxy.VIPLINE", ["prlimit", "--nofile=64:200", *VIPLINE])
    proxy, room = lab.proxy(mode), 15 if mode == USERSPACE else 120
    proxy.write(*edges(range(250)))
    proxy.start()
    eventually(lambda: proxy.log().count("too many open files"), 250 - room)
    assert "Service default/edge249: cannot listen on health check port" in proxy.log()
    with lab.inside("outside"):
        for port in [10256, 31000] * 100:
            lab.enter_context(socket.create_connection((V4.node, port)))
    proxy.serve(*edges(range(250)), *serving("web", "10.96.0.1", [V4.r]))
    assert lab.reached("10.96.0.1", times=2) == {V4.r}
    assert [lab.status(V4.node, 31000 + n) for n in (0, room - 1, room)] == [503, 503, None]
    assert lab.metric("vipline_sync_failures_total") == 0
    proxy.serve(*edges(range(240, 250)))
    eventually(lambda: lab.status(V4.node, 31249), 503)


def test_a_taken_port_is_fatal_on_request(lab, mode):
    lab.listen("node", "127.0.0.1", 10249)
    result = lab.proxy(mode, "--bind-address-hard-fail").command("run")
    assert result.returncode == 1
    assert result.stderr.endswith("cannot listen on 127.0.0.1:10249: Address already in use\n")


def test_slow_and_junk_clients_block_nobody(proxy):
    with proxy.lab.inside("outside"):
        idlers = [socket.create_connection((V4.node, 10256)) for _ in range(300)]
    idlers[-1].sendall(b"GET /healthz HTT")
    idlers[-2].sendall(b"\x16\x03\x01 junk\r\n\r\n")
    assert proxy.lab.status(V6.node, 10256, "/livez", origin="outside") == 200
    assert idlers[-2].recv(12) == b"HTTP/1.1 400"
    for idler in idlers:
        idler.close()


def health_without_an_api(proxy):
    """The statuses of the very first reply of /healthz, and of /livez, from a proxy that cannot sync."""
    proxy.launch(["--master=http://127.0.0.1:1"])
    statuses = []
    eventually(lambda: statuses.append(proxy.lab.status("127.0.0.1", 10256, "/healthz")) or bool(statuses[-1]))
    livez = proxy.lab.status("127.0.0.1", 10256, "/livez")
    proxy.stop()
    return statuses[-1], livez


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, USERSPACE)
def test_healthz_fails_until_the_node_has_rules_and_passes_over_a_restart(lab, mode):
    proxy = lab.proxy(mode)
    assert health_without_an_api(proxy) == (503, 200)
    assert health_without_an_api(proxy) == (503, 200)
    proxy.start().serve(*serving("web", "10.96.0.1", [V4.r]))
    assert lab.status("127.0.0.1", 10256, "/healthz") == 200
    proxy.stop()
    assert health_without_an_api(proxy) == (200, 200)


@pytest.mark.modes(USERSPACE)
def test_the_rules_of_a_relay_that_was_killed_do_not_count_as_serving(proxy):
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]))
    proxy.kill()
    assert health_without_an_api(proxy) == (503, 200)


def test_healthz_passes_while_kube_proxys_rules_still_serve(lab, mode):
    lab.sh("nft -f -", stdin=KUBE_PROXY_RULES)
    assert health_without_an_api(lab.proxy(mode)) == (200, 200)


@pytest.mark.parametrize(
    ("port", "path", "body", "flags"),
    [
        (10256, "/healthz", b'{"lastUpdated":"2026-01-01T00:00:00Z"}', []),
        (10249, "/proxyMode", b"nftables", ["--healthz-port=11256", "--metrics-port=11249"]),
    ],
    ids=["same ports", "other ports"],
)
def test_beside_a_live_kube_proxy_it_is_unready_and_says_why(lab, mode, port, path, body, flags):
    class KubeProxy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == path else 404)
            self.end_headers()
            self.wfile.write(body if self.path == path else b"404 page not found")

    with lab.inside():
        server = lab.enter_context(HTTPServer(("0.0.0.0", port), KubeProxy))
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    lab.callback(server.shutdown)
    lab.sh("nft -f -", stdin=KUBE_PROXY_RULES)
    proxy = lab.proxy(mode, *flags).launch()
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]))
    assert '"two-proxies"' in proxy.ask("doctor", "-o", "json").stdout
    assert "two proxies run on this node" in proxy.log()
    assert (is_ready(lab.name()), "service-web" in lab.sh("nft list ruleset")) == (False, True)
    server.shutdown()
    server.server_close()
    eventually(lambda: is_ready(lab.name()))
    assert "service-web" not in lab.sh("nft list table ip kube-proxy")


def test_a_node_that_is_being_removed_fails_healthz_but_not_livez(proxy):
    proxy.serve(node(taints=[{"key": "ToBeDeletedByClusterAutoscaler"}]))
    healthz, livez = (proxy.lab.get(V4.node, 10256, path) for path in ("/healthz", "/livez"))
    assert (healthz.status, livez.status) == (503, 200)
    assert json.loads(healthz.text).items() >= {"nodeEligible": False, "healthy": True}.items()
    assert json.loads(livez.text).keys() == {"lastUpdated", "currentTime", "healthy", "status"}


@pytest.mark.modes(IPTABLES_LEGACY)
@pytest.mark.flags("--iptables-sync-period=300ms")
def test_a_write_that_keeps_failing_turns_the_checks_red_until_it_works(proxy):
    lock = proxy.lab.directory / "xtables.lock"
    lock.unlink()
    lock.mkdir()  # cannot be opened as the lock
    proxy.write(*serving("web", "10.96.0.1", [V4.r]))
    eventually(lambda: proxy.lab.status(V4.node, 10256, "/livez"), 503)
    eventually(lambda: proxy.lab.metric("vipline_sync_failures_total") >= 2)
    lock.rmdir()
    eventually(lambda: proxy.lab.status(V4.node, 10256, "/livez"), 200)
    assert proxy.lab.reached("10.96.0.1") == {V4.r}


def test_the_metrics_server_has_kube_proxys_paths(proxy):
    lab = proxy.lab
    proxy.serve(*serving("web", "10.96.0.1", [V4.r], internalTrafficPolicy="Local"))
    assert [lab.get("127.0.0.1", 10249, path).text for path in ("/proxyMode", "/healthz")] == ["nftables", "ok"]
    assert json.loads(lab.get("127.0.0.1", 10249, "/configz").text)["kubeproxy.config.k8s.io"]["Mode"] == "nftables"
    assert lab.status("127.0.0.1", 10249, "/other") == 404
    assert (
        lab.metric('kubeproxy_sync_proxy_rules_no_local_endpoints_total{ip_family="IPv4",traffic_policy="internal"}')
        == 2
    )


@pytest.mark.flags("--metrics-bind-address=", "--healthz-port=0")
def test_both_servers_can_be_turned_off(proxy):
    assert proxy.lab.status("127.0.0.1", 10249) is proxy.lab.status("127.0.0.1", 10256) is None


def test_a_swapped_config_file_ends_the_process_and_leaves_the_rules(lab, mode):
    header = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"
    for name, text in ("one", header), ("two", header + "oomScoreAdj: 0\n"):
        (lab.directory / name).write_text(text)
    (lab.directory / "config").symlink_to("one")
    proxy = lab.proxy(mode, f"--config={lab.directory}/config").start()
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]))
    lab.sh(f"ln -sfn two {lab.directory}/config")
    assert proxy.process.wait(15) == 1
    assert "has changed: exiting" in proxy.log().splitlines()[-1]
    assert lab.reached("10.96.0.1") == {V4.r}
