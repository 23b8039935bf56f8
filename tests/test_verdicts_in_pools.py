"""What a Service's pools and flows make of the verdicts on its endpoints."""

import pytest

from support.manifests import annotated, endpoint, endpoint_slice, node, service
from support.tracking import brief, feed, frontend, tracked
from vipline.daemon.healthcheck.members import Member, TrackedMembers
from vipline.model import Endpoint
from vipline.resolve.health import Verdict

IP, A, R, S, T, U = "10.96.0.1", "10.244.1.11", "10.244.2.31", "10.244.2.32", "10.244.2.33", "10.244.2.34"
SILENT, UNREACHABLE, FAILING, DEAD = (Verdict(state, "why") for state in ("silent", "unreachable", "failing", "dead"))
REFUSING, SUSPECT = Verdict("refusing", "why"), Verdict("suspect", "why")
LONG_DEAD = Verdict("dead", "why", ends_connections=True)
TWO_PORTS = [{"name": "a", "port": 80}, {"name": "b", "port": 81}]


def checked(endpoints, check="passive", spec=None, **annotations):
    web = annotated(service("web", IP, **(spec or {})), health_check=check, **annotations)
    return tracked(node(), web, endpoint_slice("web", endpoints))


def judge(tracker, verdicts):
    """A death or a silence is of the whole address. Returns the probes, if they have changed."""
    ports = {"silent": 0, "dead": 0, "unreachable": 8080, "failing": 8080, "refusing": 8080, "suspect": 8080}
    keyed = {
        target if isinstance(target, Endpoint) else Endpoint(target, ports[v.state]): v
        for target, v in verdicts.items()
    }
    tracker.set_unhealthy("default/web", keyed)
    return tracker.collect().probes.get("default/web")


def pool(tracker, *where, **how):
    return brief(frontend(tracker, IP, *where, **how).pod).split()


@pytest.mark.parametrize(
    ("check", "endpoints", "verdicts", "left"),
    [
        ("passive", [R, S, T, U], {T: SILENT}, [R, S, U]),
        ("passive", [R, S, T, U], dict.fromkeys([R, S, T], SILENT), [T, U]),
        ("passive", [R, S], dict.fromkeys([R, S], SILENT), [R, S]),
        ("passive", [R, S, T, U], dict.fromkeys([R, S, T], DEAD), [U]),
        ("passive", [R, S], dict.fromkeys([R, S], DEAD), [R, S]),
        ("passive", [R, S, T], {R: DEAD, S: DEAD, T: SILENT}, [T]),
        ("passive", [R, S, T, U], {R: DEAD, S: SILENT, T: SILENT}, [T, U]),
        ("tcp", [R, S, T], {R: FAILING, S: UNREACHABLE}, [T]),
        ("tcp", [R, S], dict.fromkeys([R, S], FAILING), [R, S]),
        ("tcp", [R, S], {R: DEAD, S: FAILING}, [S]),
        ("tcp", [R, S], {R: SILENT}, [R, S]),
        ("none", [R, S], {R: LONG_DEAD}, [R, S]),
    ],
)
def test_who_is_ejected(check, endpoints, verdicts, left):
    tracker = checked(endpoints, check)
    judge(tracker, verdicts)
    assert pool(tracker) == pool(tracker, protocol="udp") == left
    assert sum(problem.kind == "ejected" for problem in tracker.problems()) == len(endpoints) - len(left)
    assert frontend(tracker, IP).dead_addresses == ()
    judge(tracker, {})
    assert (pool(tracker), tracker.problems()) == (endpoints, [])


@pytest.mark.parametrize(
    ("endpoints", "verdicts", "left"),
    [
        ([R, S, T], {T: REFUSING}, [R, S]),
        ([R, S, T, U], dict.fromkeys([R, S, T], REFUSING), [T, U]),
        ([R, S], dict.fromkeys([R, S], REFUSING), [R, S]),
        ([R, S, T], dict.fromkeys([R, S], DEAD), [T]),
        ([R, S], {R: SUSPECT}, [R, S]),
        ([R, S], {R: LONG_DEAD}, [S]),
    ],
)
def test_by_default_only_new_flows_are_steered(endpoints, verdicts, left):
    tracker = checked(endpoints, "")
    judge(tracker, verdicts)
    tcp, udp = (frontend(tracker, IP, protocol=protocol) for protocol in ("tcp", "udp"))
    assert pool(tracker) == pool(tracker, protocol="udp") == left
    assert [problem.kind for problem in tracker.problems()] == ["steered"] * (len(endpoints) - len(left))
    assert ([target.address for target in udp.serving], tcp.dead_addresses) == (endpoints, ())
    assert (tcp.pod.retries, [target.address for target in tcp.pod.failing]) == (
        True,
        [target for target in left if target in verdicts],
    )


@pytest.mark.parametrize("sticky", [{"spec": {"sessionAffinity": "ClientIP"}}, {"scheduler": "source-hash"}])
@pytest.mark.parametrize("verdict", [REFUSING, DEAD])
def test_by_default_a_sticky_or_hashed_pool_only_gets_retries(sticky, verdict):
    tracker = checked([R, S, T], "", **sticky)
    judge(tracker, {T: verdict})
    assert (pool(tracker)[:3], frontend(tracker, IP).pod.failing) == ([R, S, T], (Endpoint(T, 8080),))


def test_a_closed_udp_port_says_nothing_of_the_tcp_port():
    tracker = checked([R, S], "")
    judge(tracker, {S: Verdict("refusing", "why", protocol="udp")})
    assert (pool(tracker), pool(tracker, protocol="udp")) == ([R, S], [R])


@pytest.mark.parametrize(("verdict", "left"), [(DEAD, [S]), (REFUSING, [S]), (SUSPECT, [R])])
def test_by_default_hints_give_way_when_their_endpoints_are_dead_or_refuse(verdict, left):
    tracker = checked([hinted(R, "zone-a", "x"), hinted(S, "zone-b", "y")], "")
    judge(tracker, {R: verdict})
    assert pool(tracker) == left


def test_one_that_has_to_stay_is_reported():
    tracker = checked([R], "tcp")
    judge(tracker, {R: FAILING})
    assert [problem.message for problem in tracker.problems()] == [
        f"endpoint {R}:8080 (on node-2) stays, since no other endpoint passes, though why"
    ]


@pytest.mark.parametrize(
    ("check", "verdict", "udp"),
    [("passive", SILENT, [R, S]), ("tcp", UNREACHABLE, [R, S]), ("tcp", FAILING, [S]), ("passive", DEAD, [S])],
)
def test_udp_flows_stay_where_only_probes_may_be_blocked(check, verdict, udp):
    tracker = checked([R, S], check)
    judge(tracker, {R: verdict})
    serving = [
        [target.address for target in frontend(tracker, IP, protocol=protocol).serving] for protocol in ("tcp", "udp")
    ]
    assert serving == [[S], udp]


@pytest.mark.parametrize(
    ("endpoints", "verdicts", "reset"),
    [
        ([R, T], {T: LONG_DEAD}, (T,)),
        ([R, endpoint(T, "unready")], {T: LONG_DEAD}, (T,)),
        ([R], {T: LONG_DEAD}, (T,)),
        ([R, T], {T: DEAD}, ()),
        ([T], {T: LONG_DEAD}, ()),
        ([], {T: LONG_DEAD}, (T,)),
        ([endpoint(T, "unready")], {T: LONG_DEAD}, (T,)),
        ([U], {T: LONG_DEAD, U: DEAD}, ()),
    ],
)
def test_connections_are_reset_unless_their_clients_could_only_return_to_a_dead_endpoint(endpoints, verdicts, reset):
    tracker = checked(endpoints)
    judge(tracker, verdicts)
    assert frontend(tracker, IP).dead_addresses == reset


def hinted(address, zone, for_node):
    return endpoint(address, hints={"forZones": [{"name": zone}], "forNodes": [{"name": for_node}]})


def test_health_comes_before_hints_and_the_probes_follow_the_pool():
    tracker = checked([hinted(A, "zone-a", "node-1"), hinted(R, "zone-a", "x"), hinted(S, "zone-b", "y")], "tcp")
    assert pool(tracker) == [A]
    for failing, left, probed in ([A], [R], [A, R]), ([A, R], [S], [A, R, S]), ([], [A], [A]):
        probes = judge(tracker, dict.fromkeys(failing, FAILING))
        assert (pool(tracker), [target.address for target in probes.targets]) == (left, probed)


def test_health_never_overrides_a_local_policy():
    tracker = checked([A, R], "tcp", {"internalTrafficPolicy": "Local"})
    judge(tracker, {A: FAILING})
    assert pool(tracker) == [A]


@pytest.mark.parametrize(
    ("named", "failing", "left"),
    [({}, 8080, [[S], [S]]), ({}, 8081, [[R, S], [S]]), ({"health_check_port": "9000"}, 9000, [[S], [S]])],
)
def test_http_judges_the_address_by_one_port_and_the_others_must_be_open(named, failing, left):
    web_slice = endpoint_slice("web", [R, S]) | {"ports": [{"name": "a", "port": 8080}, {"name": "b", "port": 8081}]}
    tracker = tracked(annotated(service("web", IP, ports=TWO_PORTS), health_check="http", **named))
    feed(tracker, web_slice)
    probes = tracker.collect().probes["default/web"]
    ports = [{target.port for target in listed} for listed in (probes.targets, probes.other_ports)]
    assert ports == ([{9000}, set()] if named else [{8080}, {8081}])
    judge(tracker, {Endpoint(R, failing): FAILING})
    assert [pool(tracker, port) for port in (80, 81)] == left


def test_the_members_say_where_each_address_is_and_whether_the_api_believes_in_it():
    tracker = checked([])
    feed(tracker, endpoint_slice("web", [A, endpoint(R, "draining"), endpoint(S, "unready")], protocols=["UDP"]))
    assert tuple(TrackedMembers(tracker, from_files=True).of_service("default/web").values()) == (
        Member(A, 8080, "node-1", True),
        Member(R, 8080, "node-2", True, is_terminating=True),
        Member(S, 8080, "node-2", False),
    )
