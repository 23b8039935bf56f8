"""The sync loop, and what it promises to backends, with no kernel and no real time."""

import errno

from support.manifests import endpoint_slice, serving
from support.memory_backend import on_a_loop, running
from support.tracking import brief
from vipline.backend import WriteFailed
from vipline.model import Endpoint, FrontendKey, HostFacts

R, S, T = "10.244.2.31", "10.244.2.32", "10.244.2.33"
WEB, DB = FrontendKey("10.96.0.1", "tcp", 80), FrontendKey("10.96.0.2", "tcp", 80)


def web(*endpoints):
    return serving("web", WEB.address, endpoints, protocols=["TCP"])


def db(*endpoints):
    return serving("db", DB.address, endpoints, protocols=["TCP"])


@on_a_loop
async def test_the_kernel_is_read_at_the_start_and_never_for_a_change():
    async with running(*web(R)) as it:
        await it.put(*web(S))
        await it.clock.advance(100)
    assert (it.backend.calls[:3], it.backend.calls.count("read")) == (["read", "plan", "apply"], 1)
    assert ([report.full for report in it.reports], brief(it.backend.kernel[WEB].pod)) == ([True, False], S)


@on_a_loop
async def test_one_thread_calls_the_backend():
    async with running(*serving("dns", "10.96.0.1", [R])) as it:
        await it.put(endpoint_slice("dns", [S]))
        await it.clock.advance(1)
    assert it.backend.threads == {"kernel"}
    assert it.reports[-1].flow_targets == {WEB._replace(protocol="udp"): {Endpoint(S, 8080)}}


@on_a_loop
async def test_a_ruleset_that_was_handed_out_never_changes():
    async with running(*web(R)) as it:
        await it.put(*web(S), *db(S))
    first = it.reports[0].ruleset
    assert (first.frontends.keys() | set(), brief(first.frontends[WEB].pod)) == ({WEB}, R)
    assert not hasattr(first.frontends, "__setitem__")
    assert not hasattr(first.families, "__setitem__")


@on_a_loop
async def test_after_a_failure_nothing_is_planned_from_what_the_backend_remembers():
    async with running(*web(R)) as it:
        it.backend.calls.clear()
        it.backend.failures += [WriteFailed("busy"), OSError(errno.ENOMEM, "no memory")]
        await it.put(*web(S))
        await it.clock.advance(0.2)
    assert it.backend.calls == ["plan_changes", "apply", *["read", "plan", "apply"] * 2]
    assert (it.errors, brief(it.backend.kernel[WEB].pod)) == (["busy", "[Errno 12] no memory"], S)


@on_a_loop
async def test_changes_are_merged_across_failed_syncs():
    async with running(*web(R)) as it:
        it.backend.failures += [WriteFailed("busy")] * 2
        await it.put(*web(S), *db(S))
        await it.put(*web(T))
        await it.put(*db(S), is_present=False)
        await it.clock.advance(1)
    (change,) = it.reports[1].changes
    assert (len(it.reports), brief(change.old.pod), brief(change.new.pod)) == (2, R, T)


@on_a_loop
async def test_the_backoff_doubles_up_to_five_seconds_and_starts_again_after_a_success():
    async with running(*web(R)) as it:
        for failures, address in (9, S), (1, T):
            it.backend.failures += [WriteFailed("busy")] * failures
            await it.put(*web(address))
            await it.clock.advance(20)
    assert it.clock.sleeps == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 0.05]


@on_a_loop
async def test_a_refused_frontend_blocks_no_other_and_is_tried_again_each_sync_period():
    async with running(sync_period=30) as it:
        it.backend.refused.add(DB)
        await it.put(*web(R), *db(R))
        await it.clock.advance(1)
        assert [problem.message for problem in it.tracker.problems()] == [f"{DB} is left out: too big"]
        it.backend.refused.clear()
        await it.clock.advance(25)
        assert it.backend.kernel.keys() == {WEB}
        await it.clock.advance(5)
        assert (it.backend.kernel.keys(), it.tracker.problems()) == ({WEB, DB}, [])


@on_a_loop
async def test_a_frontend_is_not_blamed_for_a_plan_that_was_not_made_from_a_read():
    async with running(*web(R)) as it:
        it.backend.failures.append(WriteFailed("its element was deleted", [WEB]))
        await it.put(*web(S))
        await it.clock.advance(0.1)
    assert (brief(it.backend.kernel[WEB].pod), it.tracker.problems()) == (S, [])


@on_a_loop
async def test_drift_is_repaired_within_half_a_second_and_a_false_alarm_is_no_repair():
    async with running(*web(R)) as it:
        for kernel in {DB: it.backend.kernel[WEB]}, dict(it.backend.kernel):
            it.backend.kernel, it.backend.was_edited = kernel, True
            await it.clock.advance(0.5)
    assert [(report.repaired, list(report.removed)) for report in it.reports[1:]] == [(True, [DB]), (False, [])]
    assert it.backend.kernel.keys() == {WEB}


@on_a_loop
async def test_the_log_counts_a_small_repair_and_not_all_of_a_large_one(caplog):
    many = [obj for n in range(30) for obj in serving(f"s{n}", f"10.96.1.{n}", [R], protocols=["TCP"])]
    async with running(*web(R), *many) as it:
        for kernel in {key: held for key, held in it.backend.kernel.items() if key != WEB}, {}:
            it.backend.kernel, it.backend.was_edited = kernel, True
            await it.clock.advance(0.5)
    assert [it.split("repaired with ")[1] for it in caplog.messages] == ["1 write(s)", "20 or more write(s)"]


@on_a_loop
async def test_a_family_that_comes_or_goes_is_read_from_the_kernel():
    async with running(*web(R)) as it:
        for host in HostFacts((4,)), HostFacts((4,), frozenset(["192.0.2.1"])), HostFacts():
            it.tracker.set_host(host)
            await it.clock.advance()
    assert [report.full for report in it.reports] == [True, True, False, True]


@on_a_loop
async def test_the_minimum_sync_period_merges_a_burst():
    async with running(*web(R), min_sync_period=1) as it:
        for address in S, T:
            await it.put(*web(address))
        assert brief(it.backend.kernel[WEB].pod) == R
        await it.clock.advance(1)
    assert (len(it.reports), brief(it.backend.kernel[WEB].pod)) == (2, T)


@on_a_loop
async def test_a_dry_run_applies_nothing():
    async with running(*web(R), dry_run=True) as it:
        await it.put(*web(S))
        await it.clock.advance(2)
    assert (set(it.backend.calls), len(it.reports)) == ({"read", "plan", "plan_changes"}, 2)


@on_a_loop
async def test_a_deletion_reaches_the_backend():
    async with running(*web(R), *db(R)) as it:
        await it.put(*db(R), is_present=False)
    assert (it.backend.kernel.keys(), [change.key for change in it.reports[1].changes]) == ({WEB}, [DB])


@on_a_loop
async def test_a_look_for_drift_does_not_start_the_minimum_sync_period():
    async with running(*web(R), min_sync_period=1) as it:
        await it.clock.advance(1.6)
        await it.put(*web(S))
        assert brief(it.backend.kernel[WEB].pod) == S


@on_a_loop
async def test_a_failure_to_observe_traffic_is_a_warning_once_a_minute(caplog):
    def observe_traffic():
        raise OSError(errno.ENOBUFS, "no room")

    async with running(*web(R)) as it:
        it.backend.observe_traffic = observe_traffic
        await it.clock.advance(90)
    assert [record.levelname for record in caplog.records if "no room" in record.message] == ["WARNING"] * 2
