"""What `vipline doctor` makes of states that a test cannot bring about in a network namespace."""

from types import SimpleNamespace

import pytest

from vipline.control.state import SyncState
from vipline.diagnose.doctor.capacity import judge_capacity
from vipline.diagnose.doctor.proxy import check_syncs
from vipline.diagnose.doctor.rules.listing import nft_command
from vipline.diagnose.doctor.rules.model import ForeignTable
from vipline.diagnose.doctor.services import kubectl
from vipline.model import FrontendKey
from vipline.report.diagnosis import Finding, Note


@pytest.mark.parametrize(
    ("count", "drops_before", "drops", "kind", "words"),
    [
        (950, 0, 0, Finding, "95% full"),
        (500, 3, 9, Finding, "dropping new connections"),
        (500, 9, 9, Note, "has room now"),
    ],
)
def test_conntrack_without_room(count, drops_before, drops, kind, words):
    (result,) = judge_capacity(count, 1000, drops_before, drops)
    assert isinstance(result, kind)
    assert words in str(result)


def test_conntrack_with_room():
    assert not list(judge_capacity(899, 1000, 0, 0))


def test_failing_syncs_are_found_and_old_repairs_are_forgotten():
    sync = SyncState(failures=4, failure="Operation not permitted", repairs=[1.0, 2.0, 3.0])
    state = SimpleNamespace(sync=sync, time=10_000.0, refused=[(FrontendKey("10.96.0.1", "tcp", 80), "no room")])
    failing, refused = check_syncs(SimpleNamespace(state=state))
    assert "4 syncs in a row failed" in failing.summary
    assert failing.evidence[0] == "Operation not permitted"
    assert refused.fix == "vipline explain 10.96.0.1:80/tcp"


def test_names_stay_text_in_a_fix():
    assert kubectl("a b/$(c)", "edit service") == "kubectl -n 'a b' edit service '$(c)'"
    assert "flush" not in nft_command("delete", ForeignTable("ip", "x; flush ruleset"), "c", "handle 1")
