"""When the result of a `tcp` or `http` check is believed, with no network and no real time."""

import errno
import itertools
from asyncio import sleep

import pytest

from support.simulated_cluster import checked_cluster, in_virtual_time, pod
from vipline.kernel.probe import Failure
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.resolve.health import Verdict

A, R, S, T = pod(1), pod(2), pod(2, 2), pod(3)
TCP, HTTP = Check("tcp"), Check("http")
REFUSED, BAD_STATUS = Failure("refused"), Failure("status 500", had_connected=True)


def in_turn(*results):
    return itertools.cycle(results).__next__


@pytest.mark.parametrize(("failure", "seconds"), [(REFUSED, 0.6), (BAD_STATUS, 0.1)])
@in_virtual_time
async def test_one_that_fails_from_the_start_is_out_at_once_and_needs_two_successes(failure, seconds):
    async with checked_cluster() as cluster:
        cluster.results[T] = in_turn(failure)
        cluster.serve("shop/web", [R, T], HTTP)
        await sleep(seconds)
        assert cluster.states() == {T: "failing"}
        cluster.results.clear()
        await sleep(3)
        assert cluster.states() == {T: "failing"}
        await sleep(2)
        assert cluster.states() == {}


@in_virtual_time
async def test_one_that_fails_three_probes_in_four_stays_out():
    async with checked_cluster() as cluster:
        cluster.results[T] = in_turn(None, BAD_STATUS, BAD_STATUS, BAD_STATUS)
        cluster.serve("shop/web", [R, T], HTTP)
        await sleep(3)
        for _ in range(100):
            assert cluster.states() == {T: "failing"}
            await sleep(1)


@in_virtual_time
async def test_two_failures_in_a_row_eject_nothing():
    async with checked_cluster() as cluster:
        cluster.results[T] = in_turn(None, REFUSED, BAD_STATUS)
        cluster.serve("shop/web", [R, T], HTTP)
        await sleep(100)
        assert (cluster.ever, 45 <= cluster.probes[R] <= 55) == (set(), True)


@pytest.mark.parametrize("check", [TCP, Check("tcp", port=9000)])
@in_virtual_time
async def test_silence_ejects_nothing_while_clients_get_through(check):
    async with checked_cluster() as cluster:
        cluster.silent.add(T)
        cluster.answers_clients.add(T)
        cluster.serve("shop/web", [R, T], check)
        await sleep(100)
        assert cluster.ever == set()
        cluster.answers_clients.clear()
        await cluster.clients_try([T], 6)
        assert (T, "unreachable") in cluster.ever


@pytest.mark.parametrize(("check", "failure"), [(HTTP, BAD_STATUS), (Check("tcp", port=9000), REFUSED)])
@in_virtual_time
async def test_an_endpoints_own_no_ejects_it_though_clients_get_through(check, failure):
    async with checked_cluster() as cluster:
        cluster.results[T] = in_turn(failure)
        cluster.answers_clients.add(T)
        cluster.serve("shop/web", [R, T], check)
        await sleep(1)
        assert cluster.states() == {T: "failing"}


@pytest.mark.parametrize(("result", "is_tried"), [(Failure("no route", is_silence=True), True), (REFUSED, False)])
@in_virtual_time
async def test_only_a_target_that_no_probe_ever_reached_is_given_clients_again(result, is_tried):
    async with checked_cluster() as cluster:
        cluster.results[T] = in_turn(result)
        cluster.serve("shop/web", [R, T], TCP)
        await sleep(25)
        assert T in cluster.states()
        await sleep(10)
        assert (T not in cluster.states()) == is_tried


@pytest.mark.parametrize(("services", "limit"), [(["shop/a"], 100), (["shop/a", "shop/b", "shop/c", "shop/d"], 250)])
@in_virtual_time
async def test_probes_are_limited_for_each_service_and_namespace(services, limit):
    async with checked_cluster() as cluster:
        for service in services:
            cluster.serve(service, [pod(9, number) for number in range(300)], Check("tcp", interval=0.5))
        cluster.serve("other/web", [R], TCP)
        await sleep(10)
        assert (9 * limit < cluster.probes.total() < 10.3 * limit, cluster.probes[R] >= 5) == (True, True)


@in_virtual_time
async def test_a_node_that_is_cut_off_ejects_nothing():
    async with checked_cluster() as cluster:
        cluster.serve("shop/web", [A, R, S, T], TCP)
        await sleep(5)
        cluster.kill(2, 3)
        await sleep(20)
        cluster.silent.clear()
        await sleep(20)
        assert cluster.ever == set()


@in_virtual_time
async def test_an_error_of_this_node_is_not_the_endpoints():
    async with checked_cluster() as cluster:
        cluster.local_error = OSError(errno.EMFILE, "too many open files")
        cluster.serve("shop/web", [R, T], TCP)
        await sleep(20)
        cluster.local_error = None
        await sleep(2)
        assert (cluster.ever, cluster.probes[T] > 0) == (set(), True)


@in_virtual_time
async def test_hung_checks_of_many_services_starve_no_other():
    async with checked_cluster() as cluster:
        cluster.silent.add("10.9.")
        for number in range(20):
            cluster.serve(
                f"shop/hung{number}", [pod(9, 200 * number + n) for n in range(200)], Check("tcp", timeout=3600)
            )
        await sleep(5)
        cluster.results[T] = in_turn(REFUSED)
        for service in "shop/web", "other/web":
            cluster.serve(service, [R, T], TCP)
        await sleep(1)
        assert cluster.states() == cluster.states("other/web") == {T: "failing"}
        assert cluster.probes.total() < 600


@in_virtual_time
async def test_one_that_was_out_stays_out_through_a_restart_and_a_change_of_the_check():
    async with checked_cluster() as cluster:
        cluster.results[T] = in_turn(BAD_STATUS)
        cluster.checker.recall({"shop/web": {Endpoint(T, 8080): Verdict("failing", "recalled")}})
        for check in HTTP, Check("http", "/other"):
            cluster.serve("shop/web", [R, T], check)
            assert cluster.states() == {T: "failing"}
            await sleep(10)
        cluster.serve("shop/web", [R], HTTP)
        assert cluster.states() == {}
