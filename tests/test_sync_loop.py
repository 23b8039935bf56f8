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
    async with running(*web(R)) as rig:
        await rig.put(*web(S))
        await rig.clock.advance(100)
    assert (rig.backend.calls[:3], rig.backend.calls.count("read")) == (["read", "plan", "apply"], 1)
    assert ([report.full for report in rig.reports], brief(rig.backend.kernel[WEB].pod)) == ([True, False], S)


@on_a_loop
async def test_one_thread_calls_the_backend():
    async with running(*serving("dns", "10.96.0.1", [R])) as rig:
        await rig.put(endpoint_slice("dns", [S]))
        await rig.clock.advance(1)
    assert rig.backend.threads == {"kernel"}
    assert rig.reports[-1].flow_targets == {WEB._replace(protocol="udp"): {Endpoint(S, 8080)}}


@on_a_loop
async def test_a_ruleset_that_was_handed_out_never_changes():
    async with running(*web(R)) as rig:
        await rig.put(*web(S), *db(S))
    first = rig.reports[0].ruleset
    assert (first.frontends.keys() | set(), brief(first.frontends[WEB].pod)) == ({WEB}, R)
    assert not hasattr(first.frontends, "__setitem__")
    assert not hasattr(first.families, "__setitem__")


@on_a_loop
async def test_after_a_failure_nothing_is_planned_from_what_the_backend_remembers():
    async with running(*web(R)) as rig:
        rig.backend.calls.clear()
        rig.backend.failures += [WriteFailed("busy"), OSError(errno.ENOMEM, "no memory")]
        await rig.put(*web(S))
        await rig.clock.advance(0.2)
    assert rig.backend.calls == ["plan_changes", "apply", *["read", "plan", "apply"] * 2]
    assert (rig.errors, brief(rig.backend.kernel[WEB].pod)) == (["busy", "[Errno 12] no memory"], S)


@on_a_loop
async def test_changes_are_merged_across_failed_syncs():
    async with running(*web(R)) as rig:
        rig.backend.failures += [WriteFailed("busy")] * 2
        await rig.put(*web(S), *db(S))
        await rig.put(*web(T))
        await rig.put(*db(S), is_present=False)
        await rig.clock.advance(1)
    (change,) = rig.reports[1].changes
    assert (len(rig.reports), brief(change.old.pod), brief(change.new.pod)) == (2, R, T)


@on_a_loop
async def test_the_backoff_doubles_up_to_five_seconds_and_starts_again_after_a_success():
    async with running(*web(R)) as rig:
        for failures, address in (9, S), (1, T):
            rig.backend.failures += [WriteFailed("busy")] * failures
            await rig.put(*web(address))
            await rig.clock.advance(20)
    assert rig.clock.sleeps == [0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5, 0.05]


@on_a_loop
async def test_a_refused_frontend_blocks_no_other_and_is_tried_again_each_sync_period():
    async with running(sync_period=30) as rig:
        rig.backend.refused.add(DB)
        await rig.put(*web(R), *db(R))
        await rig.clock.advance(1)
        assert [problem.message for problem in rig.tracker.problems()] == [f"{DB} is left out: too big"]
        rig.backend.refused.clear()
        await rig.clock.advance(25)
        assert rig.backend.kernel.keys() == {WEB}
        await rig.clock.advance(5)
        assert (rig.backend.kernel.keys(), rig.tracker.problems()) == ({WEB, DB}, [])


@on_a_loop
async def test_a_frontend_is_not_blamed_for_a_plan_that_was_not_made_from_a_read():
    async with running(*web(R)) as rig:
        rig.backend.failures.append(WriteFailed("its element was deleted", [WEB]))
        await rig.put(*web(S))
        await rig.clock.advance(0.1)
    assert (brief(rig.backend.kernel[WEB].pod), rig.tracker.problems()) == (S, [])


@on_a_loop
async def test_drift_is_repaired_within_half_a_second_and_a_false_alarm_is_no_repair():
    async with running(*web(R)) as rig:
        for kernel in {DB: rig.backend.kernel[WEB]}, dict(rig.backend.kernel):
            rig.backend.kernel, rig.backend.was_edited = kernel, True
            await rig.clock.advance(0.5)
    assert [(report.repaired, list(report.removed)) for report in rig.reports[1:]] == [(True, [DB]), (False, [])]
    assert rig.backend.kernel.keys() == {WEB}


@on_a_loop
async def test_the_log_counts_a_small_repair_and_not_all_of_a_large_one(caplog):
    many = [obj for n in range(30) for obj in serving(f"s{n}", f"10.96.1.{n}", [R], protocols=["TCP"])]
    async with running(*web(R), *many) as rig:
        for kernel in {key: frontend for key, frontend in rig.backend.kernel.items() if key != WEB}, {}:
            rig.backend.kernel, rig.backend.was_edited = kernel, True
            await rig.clock.advance(0.5)
    assert [message.split("repaired with ")[1] for message in caplog.messages] == ["1 write(s)", "20 or more write(s)"]


@on_a_loop
async def test_a_family_that_comes_or_goes_is_read_from_the_kernel():
    async with running(*web(R)) as rig:
        for host in HostFacts((4,)), HostFacts((4,), frozenset(["192.0.2.1"])), HostFacts():
            rig.tracker.set_host(host)
            await rig.clock.advance()
    assert [report.full for report in rig.reports] == [True, True, False, True]


@on_a_loop
async def test_the_minimum_sync_period_merges_a_burst():
    async with running(*web(R), min_sync_period=1) as rig:
        for address in S, T:
            await rig.put(*web(address))
        assert brief(rig.backend.kernel[WEB].pod) == R
        await rig.clock.advance(1)
    assert (len(rig.reports), brief(rig.backend.kernel[WEB].pod)) == (2, T)


@on_a_loop
async def test_a_dry_run_applies_nothing():
    async with running(*web(R), dry_run=True) as rig:
        await rig.put(*web(S))
        await rig.clock.advance(2)
    assert (set(rig.backend.calls), len(rig.reports)) == ({"read", "plan", "plan_changes"}, 2)


@on_a_loop
async def test_a_deletion_reaches_the_backend():
    async with running(*web(R), *db(R)) as rig:
        await rig.put(*db(R), is_present=False)
    assert (rig.backend.kernel.keys(), [change.key for change in rig.reports[1].changes]) == ({WEB}, [DB])


@on_a_loop
async def test_a_look_for_drift_does_not_start_the_minimum_sync_period():
    async with running(*web(R), min_sync_period=1) as rig:
        await rig.clock.advance(1.6)
        await rig.put(*web(S))
        assert brief(rig.backend.kernel[WEB].pod) == S


@on_a_loop
async def test_a_failure_to_observe_traffic_is_a_warning_once_a_minute(caplog):
    def observe_traffic():
        raise OSError(errno.ENOBUFS, "no room")

    async with running(*web(R)) as rig:
        rig.backend.observe_traffic = observe_traffic
        await rig.clock.advance(90)
    assert [record.levelname for record in caplog.records if "no room" in record.message] == ["WARNING"] * 2
