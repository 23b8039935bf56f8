"""Which observers' bugs end the proxy."""

import asyncio

import pytest

from support.tracking import tracked
from vipline.daemon.history import History
from vipline.daemon.sync.observer import Observer, notify, run_observer


class Broken(Observer):
    async def run(self):
        raise KeyError

    def queued(self):
        raise KeyError


def test_a_bug_in_the_history_is_logged_once_and_other_observers_still_run(caplog):
    history, heard = History(tracked()), []
    other = type("Other", (Observer,), {"synced": heard.append})()
    for _ in range(4):
        notify([history, other], lambda observer: observer.synced("no report"))
    assert len(heard) == 4
    assert [record.levelname for record in caplog.records] == ["ERROR"]


def test_a_non_critical_observers_task_may_die(caplog):
    broken = Broken()
    broken.is_critical = False
    asyncio.run(run_observer(broken))
    assert "a bug in Broken" in caplog.text


def test_a_bug_in_a_part_that_traffic_needs_ends_the_proxy():
    with pytest.raises(KeyError):
        notify([Broken()], lambda observer: observer.queued())
    with pytest.raises(KeyError):
        asyncio.run(run_observer(Broken()))
