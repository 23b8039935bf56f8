"""What the annotations make of a pool, before any backend sees it."""

import pytest

from support.manifests import annotated, endpoint, endpoint_slice, node, pod, pod_endpoint, service
from support.tracking import brief, frontend, tracked
from vipline.capabilities import Capabilities
from vipline.model import Endpoint, Scheduler
from vipline.resolve.health import Verdict

IP, A, R, S, T, U = "10.96.0.1", "10.244.1.11", "10.244.2.31", "10.244.2.32", "10.244.2.33", "10.244.2.34"
RELEASED_PLUGIN = Capabilities(supports_weights=False, schedulers=frozenset(), notices_unanswered=False)


def web(spec=None, **annotations):
    return annotated(service("web", IP, **(spec or {})), **annotations)


def weighted(weight, *endpoints):
    return annotated(endpoint_slice("web", endpoints, name=f"web-{weight}"), weight=weight)


def percentages(outcome):
    return {it.address: round(100 * share, 1) for it, share in outcome.shares().items()}


def messages(tracker, kind="degraded"):
    return [problem.message for problem in tracker.problems() if problem.kind == kind]


def failing(tracker, *addresses, port=8080):
    tracker.set_unhealthy(
        "default/web", {Endpoint(address, port): Verdict("failing", "it refuses") for address in addresses}
    )
    tracker.collect()
    return tracker


@pytest.mark.parametrize("failover", [False, True])
def test_a_service_without_annotations_has_failover_and_nothing_else(failover):
    pool = frontend(tracked(web(), endpoint_slice("web", [R, S]), failover=failover), IP).pod
    assert (pool.weights, pool.scheduler, pool.drained, pool.monitors_data) == ((), None, (), False)
    assert (pool.is_monitored, pool.retries) == (failover, failover)


@pytest.mark.parametrize("weight", ["300", 300, " 300 "])
def test_a_weight_counts_against_the_default_of_100(weight):
    pool = frontend(tracked(web(), weighted(weight, R), endpoint_slice("web", [S])), IP).pod
    assert (pool.weights, percentages(pool)) == ((3, 1), {R: 75, S: 25})


def test_equal_weights_are_no_weights():
    assert frontend(tracked(web(), weighted("7", R, S)), IP).pod.weights == ()


def test_a_pods_weight_comes_before_its_slices():
    heavy = annotated(pod("heavy", R), weight="400")
    tracker = tracked(
        web(), heavy, pod("plain", S), weighted("100", pod_endpoint("heavy", R), pod_endpoint("plain", S))
    )
    assert percentages(frontend(tracker, IP).pod) == {R: 80, S: 20}


def test_pods_that_stand_for_a_slice_bring_their_weights():
    pods = annotated(pod("a", R, labels={"app": "web"}), weight="25"), pod("b", S, labels={"app": "web"})
    assert percentages(frontend(tracked(web({"selector": {"app": "web"}}), *pods), IP).pod) == {R: 20, S: 80}


@pytest.mark.parametrize("capabilities", [None, RELEASED_PLUGIN])
def test_weight_0_gets_no_connection_and_keeps_its_flows(capabilities):
    found = frontend(
        tracked(web(), weighted("0", R), endpoint_slice("web", [S]), capabilities=capabilities), IP, protocol="udp"
    )
    assert (brief(found.pod), found.pod.drained) == (S, (Endpoint(R, 8080),))
    assert found.serving == (Endpoint(R, 8080), Endpoint(S, 8080))


def test_if_every_weight_is_0_they_are_ignored():
    tracker = tracked(web(), weighted("0", R, S))
    assert brief(frontend(tracker, IP).pod) == f"{R} {S}"
    assert messages(tracker) == ["every endpoint of a pool is drained or has weight 0, so all of them serve"]


def test_the_pool_is_chosen_before_the_weights_apply():
    local = {"node_port": 30080, "externalTrafficPolicy": "Local"}
    tracker = tracked(node(), web(local), weighted("0", A), weighted("900", endpoint(T, "unready")), weighted("5", R))
    node_port = frontend(tracker, "0.0.0.0", 30080)
    assert (brief(frontend(tracker, IP).pod), brief(node_port.outside)) == (R, A)


@pytest.mark.parametrize("weight", ["-1", "1.5", "heavy", "99999999", True, ["1"], "٣"])
def test_a_weight_that_makes_no_sense_is_named_and_harms_nothing(weight):
    tracker = tracked(web(), weighted(weight, R), endpoint_slice("web", [S]))
    assert percentages(frontend(tracker, IP).pod) == {R: 50, S: 50}
    assert "vipline/weight is ignored" in messages(tracker)[0]


PODS = [pod_endpoint("web-1", R), pod_endpoint("web-2", S), pod_endpoint("web-canary-1", T)]


@pytest.mark.parametrize(
    ("split", "desired"),
    [
        ("web-canary=10", {R: 45, S: 45, T: 10}),
        ("web-canary=0.5%", {R: 49.8, S: 49.8, T: 0.5}),
        ("web-canary=10, web-1=20", {R: 20, S: 70, T: 10}),
        ("web=40,web-canary=60", {R: 20, S: 20, T: 60}),
        ("web-canary=10,absent=50", {R: 45, S: 45, T: 10}),
        ("web-canary=0", {R: 50, S: 50}),
        ("web-canary=100", {T: 100}),
        ("absent=100", {R: 33.3, S: 33.3, T: 33.3}),
        ("web=0", {R: 33.3, S: 33.3, T: 33.3}),
    ],
)
def test_a_split_gives_each_group_its_share(split, desired):
    assert percentages(frontend(tracked(web(split=split), endpoint_slice("web", PODS)), IP).pod) == desired


def test_weights_apply_within_a_group_of_a_split():
    tracker = tracked(web(split="web-canary=20"), weighted("300", PODS[0]), endpoint_slice("web", PODS[1:]))
    assert percentages(frontend(tracker, IP).pod) == {R: 60, S: 20, T: 20}


@pytest.mark.parametrize("split", ["web-canary", "a=60,b=60", "a=1,a=2", "=10", "a=-1", "a=1e3", 10, {"a": 1}])
def test_a_split_that_makes_no_sense_is_named_and_harms_nothing(split):
    tracker = tracked(web(split=split), endpoint_slice("web", PODS))
    assert frontend(tracker, IP).pod.weights == ()
    assert "vipline/split is ignored" in messages(tracker)[0]


def test_a_mode_without_weights_says_so():
    tracker = tracked(web(), weighted("300", R), endpoint_slice("web", [S]), capabilities=RELEASED_PLUGIN)
    assert frontend(tracker, IP).pod.weights == ()
    assert "cannot weigh" in messages(tracker)[0]


@pytest.mark.parametrize(
    ("asked", "offered", "chosen", "note"),
    [
        ("Source-Hash", set(Scheduler), "source-hash", None),
        ("least-connections", {Scheduler.RANDOM, Scheduler.ROUND_ROBIN}, "round-robin", "uses round-robin"),
        ("flow-hash", {Scheduler.RANDOM, Scheduler.ROUND_ROBIN}, "random", "uses random"),
        ("round-robin", set(), None, "uses its own"),
        ("fastest", set(Scheduler), None, "'fastest' is not one of random"),
    ],
)
def test_a_mode_serves_with_the_nearest_scheduler_and_says_so(asked, offered, chosen, note):
    tracker = tracked(
        web(scheduler=asked), endpoint_slice("web", [R, S]), capabilities=Capabilities(schedulers=frozenset(offered))
    )
    assert frontend(tracker, IP).pod.scheduler == chosen
    assert [note in message for message in messages(tracker)] == [True] * bool(note)


def test_a_drained_endpoint_does_not_count_as_one_that_remains():
    tracker = failing(tracked(web(health_check="tcp"), weighted("0", R), endpoint_slice("web", [S])), S)
    assert brief(frontend(tracker, IP).pod) == S


def test_an_ejected_canary_gives_its_share_to_the_rest():
    tracker = failing(tracked(web(split="web-canary=10", health_check="tcp"), endpoint_slice("web", PODS)), T)
    assert percentages(frontend(tracker, IP).pod) == {R: 50, S: 50}


def test_the_flag_checks_every_service_but_one_that_opts_out():
    def is_monitored(**annotations):
        tracker = tracked(web(**annotations), endpoint_slice("web", [R, S]), passive_health_checks=True)
        return frontend(tracker, IP).pod.is_monitored

    assert (is_monitored(), is_monitored(health_check="none")) == (True, False)


@pytest.mark.parametrize(
    "annotation",
    [
        {"health_check": "ping"},
        {"health_check_path": "/a b"},
        {"health_check_path": "/\r\nHost: other"},
        {"health_check_port": "http"},
        {"health_check_interval": "1ns"},
        {"health_check_timeout": "soon"},
    ],
)
def test_a_check_that_makes_no_sense_is_named_and_harms_nothing(annotation):
    tracker = tracked(web(**{"health_check": "http"} | annotation), endpoint_slice("web", [R, S]))
    assert brief(frontend(tracker, IP).pod) == f"{R} {S}"
    assert f"vipline/{next(iter(annotation)).replace('_', '-')} is ignored" in messages(tracker)[0]


@pytest.mark.parametrize(("check", "is_reported"), [("tcp", True), ("passive", False)])
def test_a_probe_that_has_no_tcp_port_to_go_to_is_reported(check, is_reported):
    udp = {"protocols": ["UDP"]}
    tracker = tracked(web(udp, health_check=check), endpoint_slice("web", [R, S], **udp))
    assert any("no TCP endpoint to probe" in message for message in messages(tracker)) == is_reported


def test_a_port_that_fails_is_ejected_though_another_port_of_its_address_answers():
    ports = [{"name": "a", "port": 80}, {"name": "b", "port": 81}]
    web_slice = endpoint_slice("web", [R, S]) | {"ports": [{"name": "a", "port": 8080}, {"name": "b", "port": 8081}]}
    tracker = failing(tracked(web({"ports": ports}, health_check="tcp"), web_slice), R)
    assert [brief(frontend(tracker, IP, port).pod) for port in (80, 81)] == [S, f"{R} {S}"]


def test_a_split_takes_an_endpoint_without_a_pod_for_one_of_the_rest():
    tracker = tracked(web(split="canary=10"), endpoint_slice("web", [R, pod_endpoint("canary-1", S)]))
    assert percentages(frontend(tracker, IP).pod) == {R: 90, S: 10}


def test_a_tiny_share_is_not_rounded_to_nothing():
    pods = [pod_endpoint(f"canary-{number}", f"10.244.3.{number}") for number in range(1, 10)]
    tracker = tracked(web(split="canary=0.001"), endpoint_slice("web", [R, *pods]))
    assert sorted(frontend(tracker, IP).pod.weights) == [*[1] * 9, 65535]


@pytest.mark.parametrize("order", [1, -1])
def test_of_two_copies_of_an_endpoint_the_drained_one_wins(order):
    copies = [weighted("0", R), weighted("100", R, S)][::order]
    assert brief(frontend(tracked(web(), *copies), IP).pod) == S
