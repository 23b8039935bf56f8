"""Why a port has no endpoint, as `doctor` and a pull request's check put it."""

import pytest

from support.manifests import endpoint, endpoint_slice, pod, service
from support.tracking import frontend, tracked
from vipline.tracker import queries

IP, A = "10.96.0.1", "10.244.1.11"
SELECTING = {"selector": {"app": "web"}}
BARE_PORT = {"ports": [{"port": 80, "targetPort": "http"}]}


@pytest.mark.parametrize(
    ("spec", "others", "expected"),
    [
        ({}, [], None),
        (SELECTING, [], "no running Pod matches its selector app=web"),
        (SELECTING, [endpoint_slice("web", [])], "no running Pod matches its selector app=web"),
        (SELECTING, [endpoint_slice("web", ["fd00:244:2::1"])], "no running Pod matches its selector app=web"),
        (SELECTING, [endpoint_slice("web", [endpoint(A, "unready")])], None),
        ({}, [endpoint_slice("web", [A], protocols=["UDP"])], "none of its slices has a TCP port named tcp"),
        (BARE_PORT, [endpoint_slice("web", [A])], "none of its slices has a TCP port without a name"),
        (
            SELECTING | BARE_PORT,
            [pod("a", A, labels={"app": "web"})],
            "none of its Pods has a TCP port named http, which is its targetPort",
        ),
    ],
)
def test_the_cause_is_named(spec, others, expected):
    tracker = tracked(service("web", IP, **spec), *others)
    assert queries.why_no_endpoint(tracker, frontend(tracker, IP)) == expected
