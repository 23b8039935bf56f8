"""From signs to verdicts, with no network and no real time."""

import asyncio
import errno
from asyncio import sleep

import pytest

from support.made_up_cluster import checked_cluster, host, in_virtual_time, pod
from vipline.model import Endpoint
from vipline.resolve.health import Verdict

A, R, S, T, U = pod(1), pod(2), pod(2, 2), pod(3), pod(3, 2)


@in_virtual_time
async def test_one_sign_takes_out_a_dead_node_in_every_service_and_an_answer_restores_it():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        for number in range(2, 2002):
            it.serve(f"other/s{number}", [R, pod(3, number)])
        it.kill(3)
        await it.clients_try([T], 2)
        assert (it.states(), it.states("other/s2001"), it.dead_nodes) == (
            {T: "dead"},
            {pod(3, 2001): "dead"},
            ["node-3"],
        )
        assert ((T, "silent") not in it.ever, it.reads) == (True, {"node-3": 1, "node-2": 1})
        it.silent.remove(host(3))
        await sleep(1.5)
        assert it.states() == it.states("other/s2001") == {}


@in_virtual_time
async def test_a_dead_node_gets_no_second_wave_and_few_probes_until_the_api_overrules():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.kill(3)
        await it.clients_try([T], 2)
        for _ in range(115):
            assert it.states()[T] in ("dead", "ended")
            await sleep(1)
        assert it.knocks[host(3)] < 100
        await sleep(10)
        assert it.states() == {}
        await it.clients_try([T], 3)
        assert it.states() == {T: "silent"}


@pytest.mark.parametrize(("is_reachable", "unready"), [(False, []), (True, [T])])
@in_virtual_time
async def test_a_node_stays_dead_while_the_api_is_down_or_agrees(is_reachable, unready):
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.kill(3)
        await it.clients_try([T], 2)
        it.is_reachable = is_reachable
        it.serve("shop/web", [R, T], unready=unready)
        await sleep(300)
        assert it.states() == {T: "ended"}


@pytest.mark.parametrize("from_files", [False, True])
@in_virtual_time
async def test_connections_end_after_15_seconds_of_silence(from_files):
    async with checked_cluster(from_files=from_files) as it:
        it.serve("shop/web", [R, T])
        it.kill(3)
        await it.clients_try([T], 14.5)
        assert it.states() == {T: "dead"}
        await sleep(2.5)
        assert it.states() == {T: "ended"}


@pytest.mark.parametrize("left", [[R, T], [R]])
@in_virtual_time
async def test_the_word_of_the_api_ends_connections_that_no_client_has_missed(left):
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.connected.add(T)
        it.kill(3)
        it.serve("shop/web", left, unready=[T])
        await sleep(4.8)
        assert it.states() == {T: "ended"}
        await sleep(1000)
        assert (T in it.states()) == (T in left)


@in_virtual_time
async def test_a_rollout_costs_no_probe_where_no_connection_is_open_and_ends_none_on_a_live_node():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T, U])
        it.silent |= {T, U}
        it.connected.add(U)
        it.serve("shop/web", [R])
        await sleep(60)
        assert (it.knocks[T], it.knocks[U] > 0, it.ever) == (0, True, set())


@in_virtual_time
async def test_a_pause_ends_no_connection():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.kill(3)
        await it.clients_try([T], 12)
        it.silent.clear()
        await sleep(30)
        assert (it.states(), it.listed_before_ending) == ({}, set())


@in_virtual_time
async def test_connections_that_still_work_show_that_a_node_is_not_dead():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.kill(3)
        it.working.add(T)
        await it.clients_try([T], 60)
        assert (it.states().get(T, "silent"), it.listed_before_ending) == ("silent", set())


@pytest.mark.parametrize(
    ("silent", "serves_clients", "verdicts"),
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
@in_virtual_time
async def test_what_silence_means(silent, serves_clients, verdicts):
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T, U])
        it.silent.update(silent)
        it.serves_clients.update(serves_clients)
        await it.clients_try([T], 10)
        assert (it.states(), it.ever) == (verdicts, set(verdicts.items()))


@in_virtual_time
async def test_a_deleted_node_counts_as_silent_and_gets_no_event():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.deleted_nodes.add("node-3")
        it.silent.add(T)
        await it.clients_try([T], 3)
        assert (it.states(), it.dead_nodes) == ({T: "dead"}, [])


@in_virtual_time
async def test_nothing_waits_for_an_api_server_that_died_with_the_node():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.kill(3)
        it.is_reachable = False
        await it.clients_try([T], 1.5)
        assert it.states() == {T: "silent"}
        it.is_reachable = True
        await sleep(20)
        assert it.states() == {T: "dead"}


@in_virtual_time
async def test_a_node_that_holds_all_remote_endpoints_is_compared_with_others_from_the_api():
    async with checked_cluster() as it:
        it.serve("shop/web", [A, T, U])
        it.kill(3)
        await it.clients_try([T], 3)
        assert it.states() == {T: "dead", U: "dead"}


@pytest.mark.parametrize("from_files", [False, True])
@pytest.mark.parametrize("seconds", [1, 1.5, 2, 20])
@in_virtual_time
async def test_a_node_that_is_cut_off_ejects_nothing_then_or_afterwards(seconds, from_files):
    remote = [pod(2 + number % 4, number) for number in range(80)]
    async with checked_cluster(from_files=from_files) as it:
        it.serve("shop/web", [A, *remote])
        it.kill(2, 3, 4, 5)
        await it.clients_try(remote, seconds)
        it.silent.clear()
        await it.clients_try(remote, 10)
        assert it.ever == set()


@in_virtual_time
async def test_being_cut_off_makes_it_forget_its_verdicts():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.kill(3)
        await it.clients_try([T], 3)
        it.kill(2)
        await it.clients_try([R], 20)
        assert (it.states(), it.listed_before_ending) == ({}, set())


@pytest.mark.parametrize(
    ("silent", "has_replied", "verdicts"),
    [([T], [], {}), ([T], [T], {T: "silent"}), ([T, host(3)], [], {T: "dead"})],
)
@in_virtual_time
async def test_datagrams_count_only_if_it_used_to_reply_or_its_node_is_dead(silent, has_replied, verdicts):
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.silent.update(silent)
        it.has_replied.update(has_replied)
        await it.clients_try([T], 5, is_datagram=True)
        assert it.states() == verdicts


@in_virtual_time
async def test_datagrams_that_come_first_do_not_hide_unanswered_syns():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.silent.add(T)
        await it.clients_try([T], 0.5, is_datagram=True)
        await it.clients_try([T], 1.5)
        assert it.states() == {T: "silent"}


@pytest.mark.parametrize(("is_datagram", "most"), [(False, 101), (True, 12)])
@in_virtual_time
async def test_signs_that_never_end_cost_few_probes(is_datagram, most):
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        await it.clients_try([T, "10.9.9.9"], 100, is_datagram=is_datagram)
        assert (set(it.knocks), it.knocks[T] <= most, it.reads, it.ever) == ({T}, True, {}, set())


@in_virtual_time
async def test_clients_try_a_silent_address_again_ever_later():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.silent.add(T)
        returns = []
        for second in range(130):
            was_out = it.states()
            await it.clients_try([T], 1)
            returns += [second] if was_out and not it.states() else []
        assert [round(it, -1) for it in returns] == [30, 90]


@in_virtual_time
async def test_an_error_of_this_node_is_not_the_endpoints():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        it.kill(3)
        it.local_error = OSError(errno.EADDRNOTAVAIL, "no port is free")
        await it.clients_try([T], 10)
        assert it.ever == set()
        it.local_error = None
        await it.clients_try([T], 4)
        assert it.states() == {T: "dead"}


@in_virtual_time
async def test_a_denied_client_is_rationed_and_delays_no_real_ejection():
    denied = [pod(2, number) for number in range(10, 2010)]
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T])
        for address in denied:
            it.serve(f"other/{address}", [address])
        it.silent.update([*denied, T, host(3)])
        storm = asyncio.create_task(it.clients_try(denied, 8, client="10.1.0.66"))
        await sleep(5)
        await it.clients_try([T], 2)
        assert it.states() == {T: "dead"}
        await storm
        assert it.knocks.total() < 8 * 700


@in_virtual_time
async def test_a_slice_that_puts_anothers_address_on_a_dead_node_harms_only_its_own_service():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, S])
        it.serve("other/web", [T])
        it.kill(3)
        await it.clients_try([T], 3)
        probes = it.checker._roster.probes["other/web"]
        lie = type(probes.members[0])(R, 8080, "node-3", True)
        it.checker.update("other/web", type(probes)(probes.check, (lie, *probes.members)))
        assert (it.states(), it.states("other/web")) == ({}, {R: "dead", T: "dead"})


@pytest.mark.parametrize("is_still_dead", [False, True])
@in_virtual_time
async def test_a_verdict_from_before_a_restart_stands_until_there_is_a_new_one(is_still_dead):
    async with checked_cluster() as it:
        it.kill(*[3] if is_still_dead else [])
        it.checker.recall({"shop/web": {Endpoint(T, 0): Verdict("dead", "recalled")}})
        it.serve("shop/web", [R, T])
        for _ in range(40):
            assert it.states() == {T: "dead"}
            await sleep(0.1)
        await sleep(2)
        assert it.states() == ({T: "dead"} if is_still_dead else {})
