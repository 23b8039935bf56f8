"""From what clients meet to verdicts, with no network and no real time."""

import asyncio
import errno
from asyncio import sleep

import pytest

from support.simulated_cluster import FAILOVER, PASSIVE, checked_cluster, host, in_virtual_time, pod
from vipline.daemon.healthcheck.limiter import FairLimiter
from vipline.kernel.probe import Failure
from vipline.model import Endpoint
from vipline.resolve.health import Verdict

A, R, S, T, U = pod(1), pod(2), pod(2, 2), pod(3), pod(3, 2)
either_level = pytest.mark.parametrize("check", [FAILOVER, PASSIVE], ids=["failover", "passive"])
either_source = pytest.mark.parametrize("from_files", [False, True], ids=["api", "files"])


@either_level
@in_virtual_time
async def test_one_services_clients_find_a_dead_node_for_all_and_an_answer_restores_it(check):
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T], check)
        for number in range(2, 502):
            cluster.serve(f"other/s{number}", [R, pod(3, number)], check)
        cluster.kill(3)
        await cluster.clients_try([T], 2)
        assert (cluster.states(), cluster.states("other/s501")) == ({T: "dead"}, {pod(3, 501): "dead"})
        assert (cluster.dead_nodes, cluster.reads) == (["node-3"], {"node-3": 1, "node-2": 1})
        cluster.serve("other/new", [R, U], check)
        assert cluster.states("other/new") == {U: "dead"}
        cluster.silent.remove(host(3))
        await sleep(2)
        assert cluster.states("other/s501") == cluster.states("other/new") == {}


@in_virtual_time
async def test_a_dead_node_gets_few_probes_and_clients_again_after_two_minutes():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T], FAILOVER)
        cluster.kill(3)
        await cluster.clients_try([T], 2)
        for _ in range(115):
            assert cluster.states() == {T: "dead"}
            await sleep(1)
        assert cluster.pings[host(3)] < 150
        await sleep(25)
        assert (cluster.states(), cluster.listed_before_reset) == ({}, set())


@in_virtual_time
async def test_a_distant_node_is_back_as_soon_as_a_near_one():
    async with checked_cluster() as cluster:
        cluster.round_trip = 0.4
        cluster.serve("shop/web", [R, T])
        cluster.kill(3)
        await cluster.clients_try([T], 5)
        assert cluster.states() == {T: "dead"}
        cluster.silent.clear()
        await sleep(4)
        assert cluster.states() == {}


@either_source
@in_virtual_time
async def test_connections_are_reset_after_15_seconds_of_silence(from_files):
    async with checked_cluster(from_files=from_files) as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.kill(3)
        await cluster.clients_try([T], 14.5)
        assert cluster.states() == {T: "dead"}
        await sleep(3)
        assert cluster.states() == {T: "reset"}


@pytest.mark.parametrize(
    ("left", "fields", "state"),
    [
        pytest.param([R, T], {"is_serving": {T: False}}, "reset", id="unready"),
        pytest.param([R], {}, "reset", id="removed"),
        pytest.param([R, T], {"is_serving": {T: False}, "is_terminating": {T: True}}, "dead", id="terminating"),
    ],
)
@in_virtual_time
async def test_connections_are_reset_sooner_if_the_api_withdraws_the_endpoint(left, fields, state):
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.kill(3)
        await cluster.clients_try([T], 2)
        cluster.serve("shop/web", left, **fields)
        await sleep(3)
        assert cluster.states() == {T: state}


@in_virtual_time
async def test_a_pod_that_was_unready_before_the_silence_gets_the_15_seconds():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.serve("shop/web", [R, T], is_serving={T: False})
        await sleep(10)
        cluster.kill(3)
        await cluster.clients_try([T], 12)
        assert cluster.states() == {T: "dead"}


@pytest.mark.parametrize("seconds", [6, 12])
@in_virtual_time
async def test_a_pod_that_shuts_down_while_its_node_is_briefly_away_keeps_its_connections(seconds):
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T], is_terminating={T: True})
        cluster.kill(3)
        await cluster.clients_try([T], 3)
        cluster.serve("shop/web", [R])
        await cluster.clients_try([T], seconds - 3)
        cluster.silent.clear()
        await sleep(30)
        assert (cluster.states(), cluster.listed_before_reset) == ({}, set())


@pytest.mark.parametrize(("check", "state"), [(PASSIVE, {T: "reset"}), (FAILOVER, {})])
@in_virtual_time
async def test_connections_to_a_force_deleted_pod_on_a_live_node_are_reset(check, state):
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, U], check)
        cluster.silent.add(T)
        await cluster.clients_try([T], 14)
        assert cluster.listed_before_reset == set()
        await sleep(4)
        assert cluster.states() == state


@in_virtual_time
async def test_a_node_that_is_cut_off_after_a_death_resets_nothing():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.kill(3)
        await cluster.clients_try([T], 12)
        cluster.kill(2, 4)
        await cluster.clients_try([R, T], 20)
        assert (cluster.states(), cluster.listed_before_reset) == ({}, set())


@pytest.mark.parametrize(
    ("silent", "answers_clients", "verdicts"),
    [
        pytest.param([], [], {}, id="healthy"),
        pytest.param(["10.3."], [], {T: "silent"}, id="a policy"),
        pytest.param(["10.3."], [T], {}, id="a policy that admits some clients"),
        pytest.param(["10.3.", "192.168.0."], [], {T: "silent"}, id="a firewall on every node"),
        pytest.param([T, host(3)], [], {T: "silent"}, id="another endpoint of the node answers probes"),
        pytest.param(["10.3.", host(3)], [U], {T: "silent"}, id="another endpoint of the node answers clients"),
        pytest.param(["10.2.", "10.3.", host(3)], [], {T: "dead", U: "dead"}, id="a death beside a policy"),
    ],
)
@either_level
@in_virtual_time
async def test_what_silence_means(silent, answers_clients, verdicts, check):
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T, U], check)
        cluster.silent.update(silent)
        cluster.answers_clients.update(answers_clients)
        await cluster.clients_try([T], 10)
        expected = {address: state for address, state in verdicts.items() if check.evicts or state == "dead"}
        assert cluster.states() == expected
        assert {address for address, _ in cluster.ever} == expected.keys()
        assert any(state == "dead" for _, state in cluster.ever) == ("dead" in expected.values())


@either_source
@pytest.mark.parametrize("protocol", ["tcp", "udp"])
@in_virtual_time
async def test_one_lost_packet_proves_nothing(from_files, protocol):
    async with checked_cluster(from_files=from_files) as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.kill(3)
        await cluster.clients_try([T], 0.5, protocol=protocol)
        await sleep(60)
        assert cluster.ever == set()


@in_virtual_time
async def test_a_node_whose_object_was_never_seen_is_not_dead():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.unknown_nodes.add("node-3")
        cluster.kill(3)
        await cluster.clients_try([T], 30)
        assert (cluster.ever, cluster.listed_before_reset) == ({(T, "silent")}, set())


@in_virtual_time
async def test_nothing_waits_for_an_api_server_that_died_with_the_node():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.kill(3)
        cluster.is_reachable = False
        await cluster.clients_try([T], 2)
        assert cluster.states() == {T: "silent"}
        cluster.is_reachable = True
        await cluster.clients_try([T], 20)
        assert (T, "dead") in cluster.ever


@in_virtual_time
async def test_a_node_that_holds_all_remote_endpoints_is_compared_with_others_from_the_api():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [A, T, U], FAILOVER)
        cluster.kill(3)
        await cluster.clients_try([T], 3)
        assert cluster.states() == {T: "dead", U: "dead"}


@either_source
@pytest.mark.parametrize("seconds", [1, 1.5, 2, 20])
@in_virtual_time
async def test_a_node_that_is_cut_off_ejects_nothing_then_or_afterwards(seconds, from_files):
    remote = [pod(2 + number % 4, number) for number in range(80)]
    async with checked_cluster(from_files=from_files) as cluster:
        cluster.serve("shop/web", [A, *remote])
        cluster.kill(2, 3, 4, 5)
        await cluster.clients_try(remote, seconds)
        cluster.silent.clear()
        await cluster.clients_try(remote, 10)
        assert cluster.ever == set()


@in_virtual_time
async def test_a_denied_client_causes_ever_fewer_probes_and_an_idle_proxy_none():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T], FAILOVER)
        await sleep(100)
        assert cluster.pings == {}
        await cluster.clients_try([T, "10.9.9.9"], 100)
        assert (set(cluster.pings), cluster.pings[T] <= 16, cluster.reads, cluster.ever) == ({T}, True, {}, set())


@in_virtual_time
async def test_clients_try_a_silent_address_again_after_two_minutes():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.silent.add(T)
        await cluster.clients_try([T], 3)
        await sleep(110)
        assert cluster.states() == {T: "silent"}
        await sleep(10)
        assert cluster.states() == {}


@in_virtual_time
async def test_an_error_of_this_node_is_not_the_endpoints():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.kill(3)
        cluster.local_error = OSError(errno.EADDRNOTAVAIL, "no port is free")
        await cluster.clients_try([T], 3)
        assert cluster.ever == set()
        cluster.local_error = None
        await cluster.clients_try([T], 7)
        assert cluster.states() == {T: "dead"}


@in_virtual_time
async def test_a_client_that_is_denied_everywhere_delays_no_real_death():
    denied = [pod(2, number) for number in range(10, 2010)]
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T], FAILOVER)
        for number in range(10):
            cluster.serve(f"other/s{number}", denied[number::10], FAILOVER)
        cluster.silent.update([*denied, T, host(3)])
        storm = asyncio.gather(*(cluster.clients_try(denied[n::10], 8, f"other/s{n}") for n in range(10)))
        await sleep(5)
        await cluster.clients_try([T], 2)
        assert cluster.states() == {T: "dead"}
        await storm
        assert cluster.pings.total() < 8 * 200


@in_virtual_time
async def test_a_hand_written_slice_is_no_evidence_for_another_service():
    nowhere = pod(9)
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.serve("other/web", [nowhere, S], node={nowhere: "node-3"}, is_trusted={nowhere: False, S: False})
        cluster.silent.update([nowhere, "10.3.", host(3)])  # A firewall and a policy drop our probes.
        await cluster.clients_try([nowhere], 5, "other/web")
        assert (cluster.states(), cluster.states("other/web"), cluster.dead_nodes) == ({}, {nowhere: "dead"}, [])


@in_virtual_time
async def test_a_slice_that_puts_a_live_address_on_a_dead_node_harms_only_its_own_service():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T])
        cluster.serve("other/web", [R], node={R: "node-3"}, is_trusted={R: False})
        cluster.answers_clients.add(R)
        cluster.kill(3)
        await cluster.clients_try([T], 5)
        assert (cluster.states(), cluster.states("other/web")) == ({T: "dead"}, {R: "dead"})


@pytest.mark.parametrize("protocol", ["tcp", "udp"])
@in_virtual_time
async def test_an_endpoint_that_refuses_is_avoided_until_its_port_is_open(protocol):
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T], FAILOVER)
        cluster.serve("other/web", [R, T], FAILOVER)
        cluster.results[T], cluster.closed_udp = lambda: Failure("refused"), {T}
        await cluster.clients_try([T], 0.5, protocol=protocol, outcome="refused")
        for _ in range(100):
            assert (cluster.states(), cluster.states("other/web")) == ({T: "refusing"}, {})
            await sleep(1)
        assert cluster.unhealthy["shop/web"][Endpoint(T, 8080)].protocol == protocol
        cluster.results, cluster.closed_udp = {}, set()
        await sleep(4)
        assert cluster.states() == {}


@in_virtual_time
async def test_an_endpoint_that_refuses_one_client_and_accepts_another_is_not_avoided():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T], FAILOVER)
        await asyncio.gather(*(cluster.clients_try([T], 10, outcome=outcome) for outcome in ("accepted", "refused")))
        assert (cluster.ever, cluster.probes) == (set(), {})


@in_virtual_time
async def test_a_sticky_clients_syn_waits_until_its_endpoint_has_answered_nobody_for_3_seconds():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [R, T], FAILOVER)

        def to_leave():
            return [cluster.checker.passive.unanswered("shop/web", for_sticky_clients=it) for it in (False, True)]

        await cluster.clients_try([T], 2)
        assert to_leave() == [{Endpoint(T, 8080)}, set()]
        await cluster.clients_try([T], 1)
        assert to_leave() == [{Endpoint(T, 8080)}] * 2
        cluster.answers_clients.add(T)
        await sleep(0.5)
        assert to_leave() == [set(), set()]


@pytest.mark.parametrize("is_still_dead", [False, True])
@in_virtual_time
async def test_a_verdict_from_before_a_restart_stands_for_a_moment(is_still_dead):
    async with checked_cluster() as cluster:
        cluster.kill(*[3] if is_still_dead else [])
        cluster.serve("shop/web", [R, T])
        cluster.checker.recall({"shop/web": {Endpoint(T, 0): Verdict("dead", "recalled")}})
        for _ in range(40):
            assert cluster.states() == {T: "dead"}
            await sleep(0.1)
        await sleep(2)
        assert cluster.states() == ({T: "dead"} if is_still_dead else {})


@in_virtual_time
async def test_a_cancelled_probe_gives_its_permit_back():
    async with checked_cluster() as cluster:
        limiter = FairLimiter(cluster.clock, 100, max_held=1)
        granted = []

        async def probe(number):
            async with limiter.permit("shop/web"):
                granted.append(number)
                await sleep(3600)

        tasks = [asyncio.create_task(work) for work in (probe(0), probe(1), probe(2), limiter.run())]
        await sleep(1)
        tasks[1].cancel(), tasks[0].cancel()
        await sleep(1)
        assert granted == [0, 2]
        tasks[2].cancel(), tasks[3].cancel()
