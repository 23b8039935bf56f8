"""When the result of a `tcp` or `http` check is believed, with no network and no real time."""

import errno
import itertools
from asyncio import sleep

import pytest

from support.made_up_cluster import checked_cluster, in_virtual_time, pod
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
    async with checked_cluster() as it:
        it.results[T] = in_turn(failure)
        it.serve("shop/web", [R, T], HTTP)
        await sleep(seconds)
        assert it.states() == {T: "failing"}
        it.results.clear()
        await sleep(3)
        assert it.states() == {T: "failing"}
        await sleep(2)
        assert it.states() == {}


@in_virtual_time
async def test_one_that_fails_three_probes_in_four_stays_out():
    async with checked_cluster() as it:
        it.results[T] = in_turn(None, BAD_STATUS, BAD_STATUS, BAD_STATUS)
        it.serve("shop/web", [R, T], HTTP)
        await sleep(3)
        for _ in range(100):
            assert it.states() == {T: "failing"}
            await sleep(1)


@in_virtual_time
async def test_two_failures_in_a_row_eject_nothing():
    async with checked_cluster() as it:
        it.results[T] = in_turn(None, REFUSED, BAD_STATUS)
        it.serve("shop/web", [R, T], HTTP)
        await sleep(100)
        assert (it.ever, 45 <= it.probes[R] <= 55) == (set(), True)


@pytest.mark.parametrize("check", [TCP, Check("tcp", port=9000)])
@in_virtual_time
async def test_silence_ejects_nothing_while_clients_get_through(check):
    async with checked_cluster() as it:
        it.silent.add(T)
        it.serves_clients.add(T)
        it.serve("shop/web", [R, T], check)
        await sleep(100)
        assert it.ever == set()
        it.serves_clients.clear()
        await it.clients_try([T], 6)
        assert (T, "unreachable") in it.ever


@pytest.mark.parametrize(("check", "failure"), [(HTTP, BAD_STATUS), (Check("tcp", port=9000), REFUSED)])
@in_virtual_time
async def test_an_endpoints_own_no_ejects_it_though_clients_get_through(check, failure):
    async with checked_cluster() as it:
        it.results[T] = in_turn(failure)
        it.serves_clients.add(T)
        it.serve("shop/web", [R, T], check)
        await sleep(1)
        assert it.states() == {T: "failing"}


@pytest.mark.parametrize(("result", "is_tried"), [(Failure("no route", is_silence=True), True), (REFUSED, False)])
@in_virtual_time
async def test_only_a_target_that_no_probe_ever_reached_is_given_clients_again(result, is_tried):
    async with checked_cluster() as it:
        it.results[T] = in_turn(result)
        it.serve("shop/web", [R, T], TCP)
        await sleep(25)
        assert T in it.states()
        await sleep(10)
        assert (T not in it.states()) == is_tried


@in_virtual_time
async def test_a_failed_check_finds_a_dead_node_for_the_other_checked_services():
    async with checked_cluster() as it:
        it.serve("shop/web", [R, T], TCP)
        it.serve("shop/quiet", [R, pod(3, 2)])
        it.kill(3)
        await sleep(4)
        assert it.states("shop/quiet") == {pod(3, 2): "dead"}


@in_virtual_time
async def test_a_node_that_is_cut_off_ejects_nothing():
    async with checked_cluster() as it:
        it.serve("shop/web", [A, R, S, T], TCP)
        await sleep(5)
        it.kill(2, 3)
        await sleep(20)
        it.silent.clear()
        await sleep(20)
        assert it.ever == set()


@in_virtual_time
async def test_an_error_of_this_node_is_not_the_endpoints():
    async with checked_cluster() as it:
        it.local_error = OSError(errno.EMFILE, "too many open files")
        it.serve("shop/web", [R, T], TCP)
        await sleep(20)
        it.local_error = None
        await sleep(2)
        assert (it.ever, it.probes[T] > 0) == (set(), True)


@in_virtual_time
async def test_hung_checks_of_many_services_starve_no_other():
    async with checked_cluster() as it:
        it.silent.add("10.9.")
        for number in range(20):
            it.serve(f"shop/hung{number}", [pod(9, 200 * number + it) for it in range(200)], Check("tcp", timeout=3600))
        await sleep(5)
        it.results[T] = in_turn(REFUSED)
        for service in "shop/web", "other/web":
            it.serve(service, [R, T], TCP)
        await sleep(1)
        assert it.states() == it.states("other/web") == {T: "failing"}
        assert it.probes.total() < 600


@in_virtual_time
async def test_one_that_was_out_stays_out_through_a_restart_and_a_change_of_the_check():
    async with checked_cluster() as it:
        it.results[T] = in_turn(BAD_STATUS)
        it.checker.recall({"shop/web": {Endpoint(T, 8080): Verdict("failing", "recalled")}})
        for check in HTTP, Check("http", "/other"):
            it.serve("shop/web", [R, T], check)
            assert it.states() == {T: "failing"}
            await sleep(10)
        it.serve("shop/web", [R], HTTP)
        assert it.states() == {}
