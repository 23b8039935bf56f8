"""With no flag and no annotation: endpoints that refuse or fall silent, and what a retry must leave alone."""

import contextlib
import socket
import statistics
import time
from collections import Counter

import pytest

from lab import traffic
from lab.network import V4
from lab.others import dropping, silenced
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, IPVS, MODES, NFTABLES, USERSPACE
from support.manifests import annotated, endpoint, endpoint_slice, service, serving
from support.waiting import SLOWDOWN, eventually

IP, CLOSED_PORT = "10.96.0.1", 8099
T, U, V = "10.244.2.33", "10.244.2.34", "10.244.2.35"
RETRYING = NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY, USERSPACE
pytestmark = pytest.mark.modes(*RETRYING)


def closed(*addresses, owner="web"):
    return endpoint_slice(owner, list(addresses), name=f"{owner}-closed", port=CLOSED_PORT)


def connect(lab, address=IP, port=80, origin="client", seconds=8):
    """Who answered one connection, and after how many seconds."""
    started = time.monotonic()
    with traffic.dial(lab, origin, address, port, "tcp") as sock:
        return traffic.exchange([sock], seconds)[0].who, time.monotonic() - started


def outcomes(lab, address=IP, port=80, origin="client", count=30, seconds=8, gap=0.0):
    with contextlib.ExitStack() as stack:
        sockets = []
        for _ in range(count):
            sockets.append(stack.enter_context(traffic.dial(lab, origin, address, port, "tcp")))
            time.sleep(gap)
        return Counter(answer.who for answer in traffic.exchange(sockets, seconds))


def retransmissions(lab, host="client"):
    """How often a SYN had to be sent again."""
    names, values = (line.split() for line in lab.sh("grep ^TcpExt /proc/net/netstat", host).splitlines())
    return int(dict(zip(names, values, strict=True))["TCPSynRetrans"])


def test_a_closed_port_refuses_nobody(lab, mode, at):
    address = f"{at.cluster}1"
    proxy = lab.proxy(mode).start()
    for number, (origin, target, port) in enumerate(
        [("client", address, 80), ("node", address, 80), ("outside", at.node, 30080)]
    ):
        # Each round closes another port, so that nothing has been learnt about it.
        refusing = endpoint_slice("web", [at.s, at.a], name="closed", port=CLOSED_PORT + number)
        proxy.serve(service("web", address, node_port=30080), endpoint_slice("web", [at.r, at.b]), refusing)
        assert outcomes(lab, target, port, origin).keys() <= {at.r, at.b}
    eventually(lambda: lab.metric("vipline_retries_total") > 0 and lab.metric("vipline_steerings_total") > 0)
    assert "WARNING" not in "".join(line for line in proxy.log().splitlines() if "default/web" in line)
    eventually(lambda: proxy.ask("diff").returncode, 0)


@pytest.mark.modes(NFTABLES)
@pytest.mark.parametrize("annotations", [{}, {"scheduler": "round-robin"}, {"scheduler": "flow-hash"}, {"weight": "7"}])
def test_the_kernel_retries_by_itself_while_the_proxy_is_away(lab, mode, annotations):
    weight = {name: annotations[name] for name in annotations.keys() & {"weight"}}
    web = annotated(service("web", IP), **{name: annotations[name] for name in annotations.keys() - {"weight"}})
    proxy = lab.proxy(mode).start()
    proxy.serve(web, endpoint_slice("web", [V4.r]), annotated(closed(T, U), **weight))
    proxy.kill()
    assert outcomes(lab, count=60).keys() == {V4.r}


@pytest.mark.modes(NFTABLES)
def test_the_first_retry_does_not_wait_for_the_clients_timer(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(service("web", IP), endpoint_slice("web", [V4.r]), closed(T))
    proxy.kill()
    # The client's own timer would take a second.
    assert (outcomes(lab, count=40, seconds=0.8).keys(), retransmissions(lab) > 0) == ({V4.r}, True)


def test_the_one_open_endpoint_of_many_is_found(proxy):
    proxy.serve(service("web", IP), endpoint_slice("web", [V4.r]), closed(*(f"10.244.2.{n}" for n in range(40, 49))))
    assert outcomes(proxy.lab, count=40, gap=0.03).keys() == {V4.r}


def test_another_zone_serves_while_the_only_endpoint_of_this_one_refuses(proxy):
    near, far = (endpoint(it, hints={"forZones": [{"name": zone}]}) for it, zone in ((T, "zone-a"), (V4.r, "zone-b")))
    proxy.serve(service("web", IP), endpoint_slice("web", [far]), closed(near))
    assert outcomes(proxy.lab, count=10, gap=0.03).keys() == {V4.r}


def test_a_port_that_opens_again_is_used_again(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(service("web", IP), endpoint_slice("web", [V4.r]), closed(T))
    eventually(lambda: outcomes(lab, count=8) and lab.metric("vipline_steered_endpoints"), 1)
    assert f"new connections avoid endpoint {T}:{CLOSED_PORT}" in proxy.ask("explain", "default/web").stdout
    lab.listen("remote", T, CLOSED_PORT)
    eventually(lambda: lab.metric("vipline_steered_endpoints"), 0)


@pytest.mark.modes(*MODES)
def test_new_flows_avoid_a_closed_udp_port(lab, mode, at):
    address = f"{at.cluster}1"
    lab.proxy(mode).start().serve(service("web", address), endpoint_slice("web", [at.r]), closed(at.a))
    eventually(lambda: lab.reached(address, protocol="udp"), {at.r})


def test_a_silent_endpoint_on_a_live_node_fails_no_connection(lab, mode, at):
    address = f"{at.cluster}1"
    lab.proxy(mode).start().serve(*serving("web", address, [at.r, at.s, at.a]))
    # The node's own probes get through, so no verdict is reached, and each connection needs its retry.
    ip = "ip6" if ":" in at.r else "ip"
    probes = "" if mode == USERSPACE else f"{ip} saddr {at.client}"
    with dropping(lab, f"{probes} {ip} daddr {at.r}"):
        assert outcomes(lab, address, gap=0.03, seconds=12).keys() == {at.s, at.a}


@pytest.mark.parametrize("how", ["no route", "no ARP reply"])
def test_an_unreachable_endpoint_fails_no_connection(lab, mode, how):
    lab.proxy(mode).start().serve(*serving("web", IP, [V4.r, V4.s, "10.77.0.9"]))
    lab.sysctl("ipv4/neigh/fabric/retrans_time_ms", 100)
    lab.sh("ip route add " + ("unreachable 10.77.0.9" if how == "no route" else "10.77.0.9 dev fabric"))
    assert outcomes(lab, gap=0.03, seconds=12).keys() == {V4.r, V4.s}


@pytest.mark.modes(*MODES)
def test_new_flows_avoid_a_dead_address_and_open_ones_are_left_alone(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*serving("web", IP, [V4.r]))
    flows = [lab.flow(IP, protocol=protocol) for protocol in ("tcp", "udp")]
    assert [flow() for flow in flows] == [V4.r] * 2
    proxy.serve(*serving("web", IP, [V4.r, V4.s]))
    with silenced(lab, V4.r):
        eventually(lambda: lab.reached(IP, protocol="udp"), {V4.s}, seconds=30)
    eventually(lambda: [flow() for flow in flows], [V4.r] * 2)


@pytest.mark.parametrize("failure", ["refuses", "is silent"])
def test_a_sticky_client_moves_once_and_nobody_else_does(lab, mode, failure):
    proxy, web = lab.proxy(mode).start(), service("web", IP, sessionAffinity="ClientIP")
    proxy.serve(web, endpoint_slice("web", [V4.r]))
    assert [connect(lab, origin=origin)[0] for origin in ("client", "pod-a")] == [V4.r] * 2
    proxy.serve(web, endpoint_slice("web", [V4.r, V4.s, T, U]))
    verdict = "reject with tcp reset" if failure == "refuses" else "drop"
    with dropping(lab, f"ip daddr {V4.r} tcp dport 8080", verdict):
        moved_to, seconds = connect(lab, seconds=12)
        assert (moved_to in (V4.s, T, U), seconds > 3 or failure == "refuses") == (True, True)
        assert outcomes(lab, count=10).keys() == {moved_to}
    proxy.serve(web, endpoint_slice("web", [V4.r, V4.s, T, U, V]))
    assert (outcomes(lab).keys(), outcomes(lab, origin="pod-a").keys()) == ({moved_to}, {V4.r})


def test_one_lost_syn_moves_no_sticky_client(lab, mode):
    lab.proxy(mode).start().serve(*serving("web", IP, [V4.r, V4.s, T, U], sessionAffinity="ClientIP"))
    chosen, _ = connect(lab)
    with dropping(lab, "tcp dport 8080 tcp flags syn"):
        sock = lab.enter_context(traffic.dial(lab, "client", IP, 80, "tcp"))
        time.sleep(0.2)
    assert (traffic.exchange([sock], 8)[0].who, outcomes(lab).keys()) == (chosen, {chosen})


@pytest.mark.parametrize("is_behind_nat", [False, True])
def test_a_service_that_is_wholly_down_refuses(lab, mode, is_behind_nat):
    if is_behind_nat:
        nat = "table ip n { chain out { type nat hook postrouting priority 100; masquerade fully-random; }; }"
        lab.sh("nft -f -", "outside", nat)
    lab.proxy(mode).start().serve(service("web", IP, node_port=30080), closed(V4.r, V4.s, T))
    results = [connect(lab, V4.node, 30080, "outside", seconds=3.5) for _ in range(9)]
    assert {who for who, _ in results} == {traffic.REFUSED}
    assert statistics.median(seconds for _, seconds in results) < 0.8 * SLOWDOWN  # No retransmission was waited for.


def test_a_retry_keeps_to_a_local_policy_and_spares_a_drained_pod(proxy):
    local = service("web", IP, internalTrafficPolicy="Local"), closed(V4.a, V4.b), endpoint_slice("web", [V4.r])
    drained = service("other", "10.96.0.2"), closed(T, U, owner="other")
    proxy.serve(*local, *drained, annotated(endpoint_slice("other", [V4.r]), weight="0"))
    assert outcomes(proxy.lab, count=8).keys() == outcomes(proxy.lab, "10.96.0.2", count=8).keys() == {traffic.REFUSED}


@pytest.mark.parametrize(("flags", "annotations"), [(["--failover=false"], {}), ([], {"health_check": "none"})])
def test_it_can_be_turned_off(lab, mode, flags, annotations):
    proxy = lab.proxy(mode, *flags).start()
    other = serving("other", "10.96.0.2", [V4.r, V4.s])
    proxy.serve(annotated(service("web", IP), **annotations), endpoint_slice("web", [V4.r]), closed(T), *other)
    for _ in range(3):
        assert outcomes(lab, gap=0.02).keys() == {V4.r, traffic.REFUSED}
    assert (retransmissions(lab), lab.metric("vipline_steerings_total")) == (0, 0)


@pytest.mark.modes(NFTABLES, IPTABLES_NFT)
def test_another_programs_refusal_and_a_reset_in_an_open_connection_arrive_untouched(lab, mode):
    lab.sh(f"iptables -t nat -A PREROUTING -p tcp -d {V4.node} --dport 7000 -j DNAT --to {T}:{CLOSED_PORT}")
    listener = lab.listen("remote", "0.0.0.0", 9000)
    lab.proxy(mode).start().serve(service("web", IP), endpoint_slice("web", [V4.r, V4.s], port=9000))
    assert (connect(lab, V4.node, 7000, "outside")[0], retransmissions(lab, "outside")) == (traffic.REFUSED, 0)
    client = lab.enter_context(traffic.dial(lab, "client", IP, 80, "tcp"))
    with listener.accept()[0] as server:
        server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
    assert traffic.exchange([client])[0].who == traffic.REFUSED


@pytest.mark.modes(IPVS)
def test_ipvs_mode_steers_and_says_that_it_cannot_retry(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(service("web", IP), endpoint_slice("web", [V4.r]), closed(T))
    eventually(lambda: lab.reached(IP), {V4.r}, seconds=30)
    assert "is not retried" in proxy.log()
