"""`vipline doctor` judges by what clients meet. Each fault leaves the node's own connections working."""

import contextlib
import signal

import pytest

from lab import servers, traffic
from lab.background import repeating
from lab.doctor import examine, mend, words
from lab.network import V4, V6
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, NFTABLES, USERSPACE
from support.manifests import annotated, endpoint_slice, node, pod_endpoint, service, serving
from support.waiting import eventually

IP, WEB = "10.96.0.1", "default/web"
NODES = node(), node("node-2", addresses=["192.168.60.3"])


def web(pods, port=8080, **annotations):
    listed = [pod_endpoint(*it) for it in pods.items()]
    return (
        *NODES,
        annotated(service("web", IP, protocols=["TCP"]), **annotations),
        endpoint_slice("web", listed, port=port),
    )


def start(lab, *objects, mode=NFTABLES, flags=()):
    proxy = lab.proxy(mode, *flags)
    proxy.write(*objects)
    return proxy.start()


def on_remote(lab, rule):
    lab.sh("nft -f -", "remote", f"table inet fault {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}")


@contextlib.contextmanager
def dialling(lab, origin, address, port=80):
    with (
        contextlib.ExitStack() as sockets,
        repeating(lambda: sockets.enter_context(traffic.dial(lab, origin, address, port, "tcp")), 0.05),
    ):
        yield


def both_ways(proxy, **how):
    """The one finding, with and without the Service's name."""
    found = [examine(proxy, service=name, **how).findings for name in ("", WEB)]
    assert [len(it) for it in found] == [1, 1], found
    assert found[0][0].summary == found[1][0].summary
    return found[0][0]


def test_clients_that_a_local_policy_drops_are_named(proxy):
    lab, balancer = proxy.lab, f"{V4.balancer}1"
    proxy.serve(
        *serving("cache", IP, [V4.r], internalTrafficPolicy="Local"),
        *serving("shop", "10.96.0.2", [V4.r], ingress=[balancer], externalTrafficPolicy="Local"),
    )
    idle = examine(proxy)
    assert (idle.findings, "default/cache" in idle.notes[-1].text) == ([], True)
    with dialling(lab, "client", IP), dialling(lab, "outside", balancer):
        cache, shop = examine(proxy, seconds=0.6).findings
    assert (cache.clients, "internalTrafficPolicy: Local" in cache.summary) == ([V4.client], True)
    assert (shop.clients, "externalTrafficPolicy: Local" in shop.summary) == ([V4.outside], True)


def test_clients_of_a_service_whose_pods_are_all_unready_are_named(lab):
    proxy = start(lab, service("web", IP), endpoint_slice("web", [pod_endpoint("web-r", V4.r, "unready")]))
    with dialling(lab, "client", IP):
        finding = both_ways(proxy, seconds=0.6)
    assert (finding.check, finding.clients) == ("no-endpoints", [V4.client])


@pytest.mark.parametrize(
    ("at", "rule"),
    [
        (V4, "from 10.244.1.0/24 to 10.244.2.0/24 blackhole"),
        (V4, f"from {V4.client}/32 to 10.244.2.0/24 lookup 77"),
        (V6, "from all to fd00:244:2::/64 iif pod-client prohibit"),
    ],
)
def test_a_routing_rule_that_drops_pods_packets_is_named(lab, at, rule):
    address, ip = f"{at.cluster}1", "ip -6" if at is V6 else "ip"
    proxy = start(lab, *serving("web", address, [at.r]))
    lab.sh("ip rule add priority 50 from 10.244.1.0/24 lookup 66; ip route add blackhole default table 77")
    assert not examine(proxy).findings
    lab.sh(f"{ip} rule add priority 40 {rule}")
    assert lab.reached(address, origin="node", times=1) == {at.r} != lab.reached(address, times=1)
    finding = both_ways(proxy)
    assert ("node-2" in finding.summary, finding.evidence[0]) == (True, f"Rule: priority 40 {rule}")
    mend(proxy, finding)
    assert lab.reached(address) == {at.r}


def test_a_path_that_fails_only_for_pods_is_named_with_its_clients(lab):
    proxy = start(lab, *web({"web-a": V4.a, "web-r": V4.r}))
    lab.sh(f"ip rule add to {V4.client} blackhole", "remote")
    with dialling(lab, "client", IP):
        finding = both_ways(proxy, seconds=1.5)
    assert finding.summary == "The path from node-1 to node-2 fails for clients of default/web"
    assert (finding.clients, "web-r" in words(finding)) == ([V4.client], True)


@pytest.mark.parametrize(
    "policy",
    [
        "reject",
        "drop",
        f"ip saddr {V4.client} drop",
        f"ip saddr {V4.client} reject with tcp reset",
    ],
)
def test_a_network_policy_that_denies_a_client_is_no_finding(lab, policy):
    proxy = start(lab, *web({"web-r": V4.r, "web-s": V4.s}))
    lab.sh("iptables-nft -N KUBE-ROUTER-FORWARD; iptables-nft -A FORWARD -j KUBE-ROUTER-FORWARD")
    on_remote(lab, f"ip daddr 10.244.2.0/24 {policy}")
    with dialling(lab, "client", IP):
        diagnosis = examine(proxy, service=WEB, seconds=1.5)
    assert (diagnosis.findings, any("NetworkPolicy" in note.text for note in diagnosis.notes)) == ([], True)


@pytest.mark.modes(NFTABLES, USERSPACE)
def test_a_hung_nginx_is_named_beside_its_peers(lab, mode):
    servers.nginx(lab, "pod-a", V4.a)
    hung = servers.nginx(lab, "remote", V4.r)
    proxy = start(lab, *web({"web-a": V4.a, "web-r": V4.r}, servers.PORT, scheduler="round-robin"), mode=mode)
    assert all(servers.request(lab, IP, 80, servers.GET, seconds=2) for _ in range(12))
    assert not examine(proxy, service=WEB).findings
    hung.send_signal(signal.SIGSTOP)
    assert not all([servers.request(lab, IP, 80, servers.GET) for _ in range(12)])  # noqa: C419 (all must be sent)
    assert "(web-r on node-2) of default/web is hung" in both_ways(proxy).summary


def test_a_hung_pod_is_named_from_its_flows_where_a_policy_blocks_probes(lab):
    servers.nginx(lab, "remote", V4.s)
    hung = servers.nginx(lab, "remote", V4.r)
    proxy = start(lab, *web({"web-s": V4.s, "web-r": V4.r}, servers.PORT, scheduler="round-robin"))
    on_remote(lab, f"ip saddr != {V4.client} tcp dport {servers.PORT} reject")
    hung.send_signal(signal.SIGSTOP)
    for _ in range(14):
        servers.request(lab, IP, 80, servers.GET)
    assert "(web-r on node-2) of default/web is hung" in both_ways(proxy).summary


@pytest.mark.parametrize("pods", [{"db-0": V4.a, "db-1": V4.r}, {"db-1": V4.r}], ids=["with-peers", "alone"])
def test_a_redis_at_maxclients_is_named(lab, pods):
    servers.redis(lab, "pod-a", V4.a)
    servers.redis(lab, "remote", V4.r, "--maxclients", "4")
    proxy = start(lab, *web(pods, servers.PORT))
    assert not examine(proxy, service=WEB).findings

    def fill():
        """Redis may still count a probe's connection, and turn one of these away."""
        for _ in range(6):
            lab.enter_context(traffic.dial(lab, "remote", V4.r, servers.PORT, "tcp"))
        return b"max number of clients" in servers.request(lab, V4.r, servers.PORT, b"", "node", seconds=1)

    eventually(fill)
    with repeating(lambda: servers.request(lab, IP, 80, servers.PING), 0.02):
        finding = both_ways(proxy, seconds=1)
    assert "(db-1 on node-2) of default/web accepts connections and closes them at once" in finding.summary


def test_a_refusing_pod_is_named_without_the_services_name_even_if_retries_hide_it(lab):
    servers.nginx(lab, "pod-a", V4.a)
    proxy = start(lab, *web({"web-a": V4.a, "web-r": V4.r}, servers.PORT))
    with dialling(lab, "client", IP):
        assert "(web-r on node-2) of default/web refuses connections" in both_ways(proxy, seconds=1).summary


@pytest.mark.parametrize("pause", [0, 3], ids=["while-retried", "afterwards"])
def test_a_silent_pod_is_named_even_if_retries_have_served_all_its_clients(lab, pause):
    proxy = start(lab, *web({"web-a": V4.a, "web-r": V4.r}))
    on_remote(lab, f"ip daddr {V4.r} drop")
    sockets = [lab.enter_context(traffic.dial(lab, "client", IP, 80, "tcp")) for _ in range(24)]
    traffic.exchange(sockets, pause)
    (finding,) = examine(proxy, seconds=0.3 if pause else 2).findings
    assert "(web-r on node-2) of default/web never answers" in finding.summary


def test_an_ejected_pod_that_accepts_connections_is_a_finding_both_ways(lab):
    servers.nginx(lab, "pod-a", V4.a)
    servers.redis(lab, "remote", V4.r)
    proxy = start(lab, *web({"web-a": V4.a, "web-r": V4.r}, servers.PORT, health_check="http"))
    eventually(lambda: "ejected" in proxy.log(), seconds=30)
    assert "(web-r on node-2) of default/web is ejected" in both_ways(proxy).summary


def test_replies_that_bypass_the_host_fool_neither_doctor_nor_ready(lab):
    lab.sh("ip link add switch up type bridge", "outside")
    for host, number in {"node": 2, "pod-a": 11, "client": 100}.items():
        lab.sh(f"ip link add {host} up master switch type veth peer name lan netns {lab.name(host)}", "outside")
        lab.sh(f"ip link set lan up; ip address add 192.168.1.{number}/24 dev lan", host)
    lab.sh("ip address add 192.168.1.80/32 dev lan")
    servers.nginx(lab, "pod-a", "192.168.1.11")
    backends = endpoint_slice("web", [{"addresses": ["192.168.1.11"]}], port=servers.PORT)
    objects = service("web", "192.168.1.80", protocols=["TCP"]), backends
    proxy = start(lab, *objects, flags=["--cluster-cidr=", "--detect-local-mode=NodeCIDR"])
    assert servers.request(lab, "192.168.1.80", 80, servers.GET, "node", seconds=2)
    assert not servers.request(lab, "192.168.1.80", 80, servers.GET, seconds=1.2)
    finding = both_ways(proxy)
    assert ("bypass" in finding.summary, "--masquerade-all" in finding.fix) == (True, True)
    assert finding.clients == ["192.168.1.100"]
    ready = proxy.ask("ready", "web")
    assert (ready.returncode, "bypass" in ready.stdout) == (1, True)
    proxy.stop()
    proxy = start(lab, *objects, flags=["--masquerade-all"])
    assert servers.request(lab, "192.168.1.80", 80, servers.GET, seconds=2)
    assert (proxy.ask("ready", "web").returncode, examine(proxy).findings) == (0, [])


@pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY)
def test_an_accept_that_hides_our_reject_is_named(lab, mode):
    proxy = start(lab, *serving("web", IP, []), *serving("other", "10.96.0.2", [V4.r]), mode=mode)
    iptables = f"XTABLES_LOCKFILE={lab.directory}/xtables.lock iptables-{mode.variant}"
    lab.sh(f"{iptables} -N PLUGIN; {iptables} -A PLUGIN -s 10.244.0.0/16 -j ACCEPT; {iptables} -A FORWARD -j PLUGIN")
    assert (lab.reached(IP, times=1), examine(proxy).findings) == ({traffic.REFUSED}, [])
    lab.sh(f"{iptables} -I FORWARD -j PLUGIN")
    assert lab.reached(IP, times=1) == {traffic.SILENT}
    finding = both_ways(proxy)
    assert ("chain PLUGIN" in finding.summary, "10.244.0.0/16" in finding.evidence[0]) == (True, True)
    mend(proxy, finding)
    eventually(lambda: lab.reached(IP, times=1), {traffic.REFUSED})


def test_a_load_balancer_without_an_address(lab):
    named = serving("named", "10.96.0.2", [V4.r], ingress=[{"hostname": "lb.example"}])
    finding = both_ways(start(lab, *serving("web", IP, [V4.r], type="LoadBalancer"), *named))
    assert (finding.services, "MetalLB" in words(finding)) == ([WEB], True)


def test_long_lived_connections_that_ignore_the_shares_get_a_note_with_the_remedy(lab):
    proxy = start(lab, *web({"web-a": V4.a}))
    assert {lab.flow(IP, protocol="tcp")() for _ in range(12)} == {V4.a}
    assert not examine(proxy).notes
    proxy.serve(*web({"web-a": V4.a, "web-r": V4.r}))
    (new,) = (note for note in examine(proxy).notes if note.check == "balance")
    assert "(web-r on node-2) has 0, though its share is 50%" in new.text
    assert "maximum connection age" in new.text
    proxy.serve(*web({"web-a": V4.a, "web-r": V4.r}, drain="web-a"))
    diagnosis = examine(proxy)
    assert (diagnosis.findings, "delete pod web-a" in diagnosis.notes[-1].text) == ([], True)
