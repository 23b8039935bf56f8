"""The limit on the CPU time of background work."""

import pytest

from vipline.runtime.budget import CpuBudget


class Time:
    now = 0.0

    def __call__(self):
        return self.now


def test_work_that_is_always_wanted_gets_the_burst_and_then_its_share():
    time, spent = Time(), 0.0
    budget = CpuBudget(0.05, 0.5, 10, time)
    while time.now < 100:
        time.now += 0.03
        spent += 0.03
        budget.spend(0.03)
        time.now += budget.seconds_to_wait()
    assert spent == pytest.approx(0.5 + 5, abs=0.05)


def test_rare_work_never_waits_and_huge_work_waits_no_longer_than_the_limit():
    budget = CpuBudget(0.05, 0.5, 10, Time())
    budget.spend(0.4)
    assert budget.seconds_to_wait() == 0
    budget.spend(60)
    assert budget.seconds_to_wait() == 10
