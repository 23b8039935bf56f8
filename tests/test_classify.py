"""How `doctor` classifies the results of its probes."""

import pytest

from vipline.diagnose.doctor.classify import ProbeEvidence
from vipline.diagnose.doctor.probes import Result
from vipline.diagnose.doctor.rules.range_index import RangeIndex
from vipline.kernel.probe import Failure
from vipline.model import Endpoint
from vipline.report.diagnosis import Diagnosis, Finding, Note
from vipline.resolve.names import Names

SILENT, FINE = Result(Failure("no answer", is_silence=True)), Result(None, 0.001, 1500, 1500)


def judged(by_node, node_answers):
    """The state of the first endpoint, and whether it is a finding."""
    targets = [(Endpoint(f"10.244.{n}.1", 80), "tcp") for n in range(len(by_node))]
    names = {target: Names("pod", node) for target, (node, _) in zip(targets, by_node, strict=True)}
    results = {target: result for target, (_, result) in zip(targets, by_node, strict=True)}
    probed, result = ProbeEvidence("here", results, names, node_answers).judge(targets[0], ["shop/web"])
    assert probed.is_finding == isinstance(result, Finding)
    return probed.state, probed.is_finding


@pytest.mark.parametrize(
    ("by_node", "node_answers", "expected"),
    [
        ([("a", SILENT), ("here", FINE)], {"a": True}, ("silent", False)),
        ([("a", SILENT), ("b", FINE)], {"a": True}, ("silent", True)),
        ([("a", SILENT), ("a", FINE)], {"a": False}, ("silent", True)),
        ([("a", SILENT)], {"a": False}, ("node-silent", True)),
        ([("a", SILENT), ("b", SILENT)], {"a": False, "b": False}, ("node-silent", False)),
        ([("a", FINE._replace(seconds=0.04)), ("here", FINE)], {}, ("ok", False)),
        ([("a", FINE._replace(seconds=0.2)), ("b", FINE._replace(seconds=0.1))], {}, ("ok", False)),
        ([("a", FINE._replace(seconds=0.2)), ("b", FINE)], {}, ("slow", True)),
        ([("a", FINE._replace(passing_size=None))], {}, ("ok", False)),
    ],
)
def test_an_endpoint_is_judged_beside_its_peers_and_its_node(by_node, node_answers, expected):
    assert judged(by_node, node_answers) == expected


def test_a_check_that_ran_out_of_time_makes_the_result_incomplete():
    unfinished = Diagnosis([], [Note("firewall", "only some were tried", ran_out_of_time=True)])
    assert (unfinished.exit_status, "incomplete" in list(unfinished.text())[-1].text) == (2, True)
    assert Diagnosis([], [Note("firewall", "a remark")]).exit_status == 0


def test_every_range_that_holds_a_number_is_found():
    spans, ranges = RangeIndex(), [range(start, stop) for start in range(20) for stop in range(start + 1, 21)]
    for span in ranges:
        spans.add(span, span)
    assert all(span in set(spans.near(number)) for span in ranges for number in span)
