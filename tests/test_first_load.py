"""A first load of nftables is worked out as it is read, and does not keep its elements."""

import sys

import pytest

from support.manifests import serving
from support.tracking import feed, settings, tracked
from vipline_backends.nftables.backend import NftablesBackend

WEB = serving("web", "10.96.0.1", ["10.244.2.31", "10.244.2.32"], sessionAffinity="ClientIP")
DB = serving("db", "10.96.0.2", ["10.244.2.33"])


@pytest.mark.parametrize("readings", [0, 1, 2])
def test_it_reads_the_same_at_any_time_and_changes_follow_from_it(readings):
    tracker, backend = tracked(*WEB, *DB), NftablesBackend(settings())
    expected = list(NftablesBackend(settings()).plan(tracker.ruleset, None).lines())
    first = backend.plan(tracker.ruleset, None)
    for _ in range(readings):
        assert list(first.lines()) == expected
    feed(tracker, WEB[0], is_present=False)
    changes = tracker.collect().changes
    change = backend.plan_changes(tracker.ruleset, changes)
    assert [line.sign for line in change.lines() if "cluster-ips { 10.96.0.1 }" in line.text] == ["-"]
    assert list(first.lines()) == expected


def test_a_group_that_has_been_read_is_let_go():
    plan = NftablesBackend(settings()).plan(tracked(*WEB, *DB).ruleset, None)
    group, *_ = plan.tables[0].groups
    unshared = [group]
    assert sys.getrefcount(group) == sys.getrefcount(unshared) + 1
