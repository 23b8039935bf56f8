"""Weights and schedulers, judged by real connections."""

import collections
import contextlib
import itertools

import pytest

from lab import traffic
from lab.network import V4
from lab.proxy import IPTABLES_NFT, IPVS, MODES, NFTABLES, USERSPACE
from support.manifests import annotated, endpoint_slice, pod_endpoint, service

IP, T = "10.96.0.1", "10.244.2.33"
HASHING = NFTABLES, IPVS, USERSPACE
pytestmark = pytest.mark.modes(*MODES)


def weighted(weight, *endpoints):
    return annotated(endpoint_slice("web", endpoints, name=f"web-{weight}"), weight=str(weight))


def one_by_one(lab, address, times, **how):
    return [lab.reached(address, times=1, **how).pop() for _ in range(times)]


def shares(lab, address, protocol="tcp"):
    """In percent. A share is off by more than 10 points less than once in a million runs."""
    counts = collections.Counter()
    for _ in range(12):
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(traffic.dial(lab, "client", address, 80, protocol)) for _ in range(50)]
            counts.update(answer.who for answer in traffic.exchange(sockets, 5))
    return {who: count / 6 for who, count in counts.items()}


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
def test_weights_share_new_connections(proxy, at, protocol):
    address = f"{at.cluster}{31 + (protocol == 'udp')}"
    proxy.serve(service("web", address), weighted(400, at.r), endpoint_slice("web", [at.s]))
    assert shares(proxy.lab, address, protocol) == pytest.approx({at.r: 80, at.s: 20}, abs=10)


def test_a_canary_gets_its_share_whatever_the_replicas(proxy):
    pods = pod_endpoint("web-1", V4.r), pod_endpoint("web-canary-1", V4.s), pod_endpoint("web-canary-2", T)
    proxy.serve(annotated(service("web", IP), split="web-canary=20"), endpoint_slice("web", pods))
    assert shares(proxy.lab, IP) == pytest.approx({V4.r: 80, V4.s: 10, T: 10}, abs=10)
    assert proxy.agrees()


@pytest.mark.parametrize("affinity", ["None", "ClientIP"])
def test_weight_0_keeps_open_flows_and_gets_no_new_one(proxy, at, affinity):
    lab, address = proxy.lab, f"{at.cluster}{33 + (affinity == 'None')}"
    web = service("web", address, sessionAffinity=affinity)
    proxy.serve(web, endpoint_slice("web", [at.r]))
    flows = [lab.flow(address, protocol=protocol) for protocol in ("tcp", "udp")]
    assert [flow() for flow in flows] == [at.r] * 2
    proxy.serve(web, weighted(0, at.r), endpoint_slice("web", [at.s]))
    assert lab.reached(address) == lab.reached(address, protocol="udp") == {at.s}
    assert [flow() for flow in flows] == [at.r] * 2


@pytest.mark.parametrize("scheduler", ["random", "round-robin", "flow-hash", "least-connections"])
def test_affinity_comes_before_the_scheduler(proxy, scheduler):
    web = annotated(service("web", IP, sessionAffinity="ClientIP"), scheduler=scheduler)
    proxy.serve(web, weighted(200, V4.r), endpoint_slice("web", [V4.s]))
    assert set(one_by_one(proxy.lab, IP, 30)) in ({V4.r}, {V4.s})


def test_round_robin_takes_turns_for_each_service(proxy):
    addresses = {"left": "10.96.0.41", "right": "10.96.0.42"}
    services = (annotated(service(name, address), scheduler="round-robin") for name, address in addresses.items())
    proxy.serve(*services, *(endpoint_slice(name, [V4.r, V4.s]) for name in addresses))
    rounds = [[one_by_one(proxy.lab, address, 1)[0] for address in addresses.values()] for _ in range(10)]
    for turns in zip(*rounds, strict=True):
        assert all(first != second for first, second in itertools.pairwise(turns))


def test_round_robin_follows_the_weights_exactly(proxy):
    proxy.serve(annotated(service("web", IP), scheduler="round-robin"), weighted(300, V4.r), weighted(100, V4.s))
    assert collections.Counter(one_by_one(proxy.lab, IP, 40)) == {V4.r: 30, V4.s: 10}
    assert proxy.agrees()


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, IPVS, USERSPACE)
def test_round_robin_reaches_every_endpoint_of_a_pool_that_keeps_changing(proxy):
    web, pool = annotated(service("web", IP), scheduler="round-robin"), [f"10.244.2.{n}" for n in range(40, 47)]
    seen = set()
    for change in range(12):
        proxy.serve(web, endpoint_slice("web", pool[: 6 + change % 2]))
        seen.update(one_by_one(proxy.lab, IP, 2))
    assert seen >= set(pool[:6])
    assert proxy.agrees()


@pytest.mark.parametrize("annotations", [{}, {"split": "web-canary=20"}, {"scheduler": "flow-hash"}])
def test_a_port_range_is_served_and_reported_as_one(proxy, annotations):
    pods = pod_endpoint("web-1", V4.r), pod_endpoint("web-canary-1", V4.s)
    web = annotated(service("web", IP, port=79), port_range="tcp=70-80", **annotations)
    proxy.serve(web, endpoint_slice("web", pods, port=8079))
    assert proxy.lab.reached(IP, times=100) == {V4.r, V4.s}
    if "split" in annotations:
        assert shares(proxy.lab, IP) == pytest.approx({V4.r: 80, V4.s: 20}, abs=10)
    assert proxy.agrees()
    assert proxy.command("status").stdout.count(f"{IP}:70-80/tcp") == 1
    assert f"+ {V4.r}:8080" in proxy.command("explain", f"{IP}:80").stdout
    proxy.serve(web, endpoint_slice("web", pods[:1], port=8079))
    assert (proxy.lab.reached(IP), proxy.agrees()) == ({V4.r}, True)


def by_client(lab, address):
    return [one_by_one(lab, address, 1, origin="outside", source=f"172.20.0.{n}")[0] for n in range(1, 151)]


@pytest.mark.modes(*HASHING)
def test_a_source_hash_outlives_a_restart_and_moves_few_clients(lab, mode):
    lab.sh("ip route add local 172.20.0.0/24 dev lo", "outside")
    web, pool = annotated(service("web", IP), scheduler="source-hash"), [f"10.244.2.{n}" for n in range(40, 50)]
    proxy = lab.proxy(mode)
    proxy.write(web, endpoint_slice("web", pool))
    before = by_client(proxy.start().lab, IP)
    assert set(before) == set(pool)
    proxy.stop()
    assert proxy.command("cleanup").returncode == 0
    proxy.write(web, endpoint_slice("web", pool[::-1]))
    assert by_client(proxy.start().lab, IP) == before
    proxy.serve(web, endpoint_slice("web", pool[1:]))
    moved = [old for old, new in zip(before, by_client(lab, IP), strict=True) if old not in (new, pool[0])]
    assert len(moved) <= 0.06 * len(before)


@pytest.mark.modes(*HASHING)
def test_a_flow_hash_spreads_one_client_and_keeps_each_of_its_ports(proxy, at):
    lab, address = proxy.lab, f"{at.cluster}43"
    proxy.serve(annotated(service("web", address), scheduler="flow-hash"), endpoint_slice("web", [at.r, at.s]))

    def by_port():
        lab.sh("conntrack --flush")
        with contextlib.ExitStack() as stack:
            dialled = (traffic.dial(lab, "client", address, 80, "udp", source_port=n) for n in range(20000, 20040))
            return [answer.who for answer in traffic.exchange(list(map(stack.enter_context, dialled)))]

    first = by_port()
    assert (set(first), by_port()) == ({at.r, at.s}, first)


@pytest.mark.parametrize("scheduler", ["source-hash", "flow-hash"])
def test_the_relay_hashes_as_nftables_mode_does(lab, scheduler):
    lab.sh("ip route add local 172.20.0.0/24 dev lo", "outside")
    pool = [f"10.244.2.{n}" for n in range(40, 50)]

    def choices(mode):
        proxy = lab.proxy(mode)
        proxy.write(annotated(service("web", IP), scheduler=scheduler), endpoint_slice("web", pool))
        proxy.start()
        with contextlib.ExitStack() as stack:
            dialled = (traffic.dial(lab, "outside", IP, 80, "udp", f"172.20.0.{n}", 20000 + n) for n in range(1, 41))
            answers = [answer.who for answer in traffic.exchange(list(map(stack.enter_context, dialled)))]
        proxy.stop()
        lab.sh("conntrack --flush")
        return answers

    in_the_kernel = choices(NFTABLES)
    assert len(set(in_the_kernel)) > 3
    assert choices(USERSPACE) == in_the_kernel


@pytest.mark.modes(IPVS, USERSPACE)
def test_least_connections_fills_the_idle_endpoint_first_and_follows_weights(proxy):
    lab, web = proxy.lab, annotated(service("web", "10.96.0.44"), scheduler="least-connections")
    with contextlib.ExitStack() as stack:

        def hold(count):
            dialled = (stack.enter_context(traffic.dial(lab, "client", "10.96.0.44", 80, "tcp")) for _ in range(count))
            return collections.Counter(traffic.exchange([sock])[0].who for sock in dialled)

        proxy.serve(web, endpoint_slice("web", ["10.244.2.41"]))
        assert hold(6) == {"10.244.2.41": 6}
        proxy.serve(web, endpoint_slice("web", ["10.244.2.41"]), weighted(200, "10.244.2.42"))
        assert hold(12) == {"10.244.2.42": 12}
        assert hold(9) == {"10.244.2.41": 3, "10.244.2.42": 6}


@pytest.mark.modes(IPTABLES_NFT)
def test_a_mode_without_the_scheduler_serves_with_the_nearest_and_says_so(proxy):
    proxy.serve(annotated(service("web", IP), scheduler="source-hash"), endpoint_slice("web", [V4.r, V4.s]))
    assert proxy.lab.reached(IP) == {V4.r, V4.s}
    for text in proxy.log(), proxy.ask("status").stdout, proxy.ask("explain", "default/web").stdout:
        assert "no source-hash scheduler, and uses random" in text


def test_an_unknown_scheduler_is_named_and_harms_nothing(proxy):
    proxy.serve(annotated(service("web", IP), scheduler="fastest"), endpoint_slice("web", [V4.r, V4.s]))
    assert proxy.lab.reached(IP) == {V4.r, V4.s}
    for text in proxy.log(), proxy.command("status").stdout, proxy.command("explain", "default/web").stdout:
        assert "'fastest' is not one of" in text
