"""Annotations as tenants write them: mistakes, drains, ranges, and the operator's limits."""

import pytest

from support.manifests import annotated, endpoint_slice, node, pod_endpoint, service
from support.tracking import brief, feed, frontend, tracked
from vipline.addresses import parse_network
from vipline.capabilities import Capabilities
from vipline.daemon.monitoring.owners import ProblemReporter
from vipline.model import Endpoint, Scheduler
from vipline.sources.api.events import REPEAT_SECONDS
from vipline_backends.kit.slots import pool_slots

IP, A, R, S, T = "10.96.0.1", "10.244.1.11", "10.244.2.31", "10.244.2.32", "10.244.2.33"
PODS = endpoint_slice("web", [pod_endpoint("web-a", A), pod_endpoint("web-b", R), pod_endpoint("web-canary-a", S)])


def web(spec=None, **annotations):
    return annotated(service("web", IP, **(spec or {})), **annotations)


def with_keys(obj, annotations):
    return obj | {"metadata": obj["metadata"] | {"annotations": annotations}}


def messages(tracker):
    return [problem.message for problem in tracker.problems()]


@pytest.mark.parametrize(
    "key", ["vipline/spilt", "vipline.io/split", "Vipline/Split", "vipeline/split", "vipline-split", "vipline/splits"]
)
def test_a_misspelt_key_is_named_with_the_right_one(key):
    tracker = tracked(with_keys(web(), {key: "web-canary=10"}), PODS)
    assert messages(tracker) == [f"the annotation {key!r} is ignored: did you mean vipline/split?"]


def test_others_annotations_are_neither_kept_nor_named():
    theirs = {"kube-vip.io/loadbalancerIPs": "x", "pipeline/split": "x", "tekton.dev/pipeline": "x", 7: "x"}
    tracker = tracked(with_keys(web(), theirs), PODS)
    assert (messages(tracker), tracker.find_service("default/web").metadata.annotations) == ([], {})


def test_an_annotation_on_the_wrong_object_is_named():
    assert messages(tracked(web(), annotated(PODS, split="web-a=1", wieght="3"))) == [
        "the annotation 'vipline/wieght' is ignored: did you mean vipline/weight?",
        "the annotation vipline/split is ignored: it belongs on the Service",
    ]


@pytest.mark.parametrize(
    ("annotations", "ending"),
    [
        ({"split": "web-canry=10"}, "if it is scaled to zero, or did you mean 'web-canary'?"),
        ({"split": "web-blue=10"}, "That is expected if it is scaled to zero"),
        ({"drain": "web-canary-b"}, "did you mean 'web-canary-a'?"),
    ],
)
def test_a_name_that_matches_no_pod_is_noted_gently(annotations, ending):
    (problem,) = tracked(web(**annotations), PODS).problems()
    assert (problem.message.endswith(ending), problem.may_be_meant) == (True, True)


@pytest.mark.parametrize(("prefix", "drained"), [("db-1", [1]), ("db-", list(range(13))), ("db-10", [10])])
def test_a_prefix_does_not_match_part_of_a_number(prefix, drained):
    pods = [pod_endpoint(f"db-{n}", f"10.244.2.{50 + n}") for n in range(13)]
    tracker = tracked(web(split=f"{prefix}=0"), endpoint_slice("web", [*pods, pod_endpoint("other", R)]))
    assert frontend(tracker, IP).pod.drained == tuple(Endpoint(f"10.244.2.{50 + n}", 8080) for n in drained)


@pytest.mark.parametrize("name", ["web-a", A, f"web-a, {A}\n"])
def test_a_drain_leaves_the_canary_its_share(name):
    pool = frontend(tracked(web(split="web-canary=10", drain=name), PODS), IP).pod
    assert (brief(pool), pool.weights, pool.drained) == (f"{R} {S}", (9, 1), (Endpoint(A, 8080),))


@pytest.mark.parametrize(
    ("annotations", "local"),
    [({}, 1), ({"drain": "web-a"}, 0), ({"split": "web-a=0"}, 0), ({"drain": "web-a,web-b,web-canary-a"}, 1)],
)
def test_a_node_whose_pods_are_drained_turns_the_load_balancer_away_and_serves_what_arrives(annotations, local):
    spec = {"ingress": ["203.0.113.1"], "externalTrafficPolicy": "Local", "healthCheckNodePort": 31000}
    tracker = tracked(PODS)
    feed(tracker, web(spec, **annotations))
    assert tracker.collect().health_checks[31000].local_endpoints == {4: local}
    assert brief(frontend(tracker, "203.0.113.1").outside) == A


def test_hints_that_lead_only_to_drained_pods_are_passed_over():
    zones = {"web-a": (A, "zone-a"), "web-b": (R, "zone-b")}
    pods = [pod_endpoint(name, at, hints={"forZones": [{"name": zone}]}) for name, (at, zone) in zones.items()]
    assert brief(frontend(tracked(node(), web(drain="web-a"), endpoint_slice("web", pods)), IP).pod) == R


def with_ports(obj, ports, addresses=(R, S, T)):
    """Each port is a name, a number and a target."""
    obj["spec"]["ports"] = [{"name": name, "port": number, "protocol": "UDP"} for name, number, _ in ports]
    targets = [{"name": name, "port": target, "protocol": "UDP"} for name, _, target in ports]
    return obj, endpoint_slice(obj["metadata"]["name"], addresses) | {"ports": targets}


def test_every_port_is_hashed_as_the_first_alone_would_be():
    ports = [("sip", 5060, 5080), ("rtp", 10000, 20000)]
    alone = tracked(*with_ports(web(scheduler="source-hash"), ports[:1]))
    tracker = tracked(*with_ports(web(scheduler="source-hash", port_range="rtp=10000-10099"), ports))
    pools = [frontend(alone, IP, 5060, "udp").pod, *(served.pod for served in tracker.ruleset.frontends.values())]
    assert len({tuple(slot.address for slot in pool_slots(pool)) for pool in pools}) == 1


def test_a_mode_that_hashes_each_port_by_itself_says_so():
    objects = with_ports(web(scheduler="source-hash"), [("a", 1, 1), ("b", 2, 2)])
    (message,) = messages(tracked(*objects, capabilities=Capabilities(hashes_alike_on_all_ports=False)))
    assert "each target port by itself" in message


def media(spec=None, name="web", address=IP, text="rtp=10000-10009", **annotations):
    obj = annotated(service(name, address, **(spec or {})), port_range=text, **annotations)
    return with_ports(obj, [("rtp", 10000, 20000)])


def test_each_port_of_a_range_goes_to_the_same_offset_and_needs_no_probe_of_its_own():
    tracker = tracked(*media(health_check="tcp", health_check_port="9"))
    assert {key.port: served.pod.endpoints[0].port for key, served in tracker.ruleset.frontends.items()} == {
        10000 + n: 20000 + n for n in range(10)
    }
    assert len(tracker.probes("default/web").targets) == 3


def test_a_range_covers_only_the_outer_addresses_that_the_operator_lists():
    obj, media_slice = media({"externalIPs": ["192.168.50.2", "203.0.113.1"]})
    obj["spec"]["ports"][0]["nodePort"] = 30000
    tracker = tracked(obj, media_slice, port_range_addresses=(parse_network("203.0.113.0/24"),))
    assert sorted(key.address for key in tracker.ruleset.frontends if key.port % 100 == 1) == [IP, "203.0.113.1"]
    assert messages(tracker) == ["10000-10009 is not served on 192.168.50.2, which is not in --port-range-addresses"]


def test_a_listed_port_wins_over_an_older_services_range_and_the_conflict_is_one_line():
    shared = {"externalIPs": ["203.0.113.1"]}
    other = with_ports(service("other", "10.96.0.2", **shared), [("a", 10003, 1), ("b", 10004, 2)])
    objects = *media(shared | {"created": "2020-01-01T00:00:00Z"}), *other
    tracker = tracked(*objects, port_range_addresses=(parse_network("0.0.0.0/0"),))
    assert frontend(tracker, "203.0.113.1", 10003, "udp").service == "default/other"
    assert messages(tracker) == ["some of 203.0.113.1:10000-10009/udp belongs to default/other"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("rpt=10000-10009", "did you mean 'rtp'?"),
        ("10000-10009", "is not PORT-NAME=FIRST-LAST"),
        ("rtp=10009-10000", "is not PORT-NAME=FIRST-LAST"),
        ("rtp=1-9", "is 10000, which is not in 1-9"),
        ("rtp=10000-12048", "more than the 2048 ports"),
        ("rtp=10000-10009,rtp=9999-10000", "overlaps"),
    ],
)
def test_a_wrong_range_is_named_and_the_listed_port_stays(text, cause):
    tracker = tracked(*media(text=text))
    assert (len(tracker.ruleset.frontends), cause in messages(tracker)[0]) == (1, True)


@pytest.mark.parametrize(
    ("text", "frontends"),
    [
        ("rtp=10000-10005,rtcp=10005-10009", 2),
        ("rtcp=10005-10009,rtp=10000-10005", 2),
        ("rtp=10000-10004,rtcp=10005-10009", 10),
        ("rtcp=10005-10009,rtp=10000-10004", 10),
    ],
)
def test_two_ranges_may_touch_but_not_share_an_edge_port(text, frontends):
    tracker = tracked(*with_ports(web(port_range=text), [("rtp", 10000, 20000), ("rtcp", 10009, 30009)]))
    assert len(tracker.ruleset.frontends) == frontends
    assert ["overlaps" in message for message in messages(tracker)] == [True] * (frontends == 2)


def test_a_ranges_drained_endpoints_are_shifted_like_the_others():
    tracker = tracked(*media(drain="10.244.2.31"))
    for key, shifted in tracker.ruleset.frontends.items():
        assert [str(endpoint) for endpoint in shifted.pod.drained] == [f"10.244.2.31:{key.port + 10000}"]
    assert len(tracker.ruleset.frontends) == 10


def test_a_range_may_not_run_off_the_end_of_the_ports():
    tracker = tracked(*with_ports(web(port_range="rtp=10-20"), [("rtp", 10, 65530)]))
    assert (len(tracker.ruleset.frontends), len(messages(tracker))) == (1, 1)


def test_past_the_limit_a_service_keeps_its_plain_ports_and_its_drains():
    objects = media(scheduler="source-hash", drain=R)
    fitting, tracker = (tracked(*objects, max_annotated_size=size) for size in (20, 1))
    assert (len(fitting.ruleset.frontends), messages(fitting)) == (10, [])
    (only,) = tracker.ruleset.frontends.values()
    assert (brief(only.pod), only.pod.scheduler, len(messages(tracker))) == (f"{S} {T}", None, 2)


@pytest.mark.parametrize(
    ("settings", "is_obeyed"),
    [
        ({"annotations": False}, False),
        ({"annotation_namespaces": ("shop",)}, False),
        ({"annotation_namespaces": ("default",)}, True),
    ],
)
def test_the_operator_confines_annotations(settings, is_obeyed):
    tracker = tracked(
        web(scheduler="source-hash"), annotated(endpoint_slice("web", [T], name="t"), weight="0"), PODS, **settings
    )
    pool = frontend(tracker, IP).pod
    assert (pool.scheduler is Scheduler.SOURCE_HASH, bool(pool.drained), not messages(tracker)) == (is_obeyed,) * 3


def events_of(tracker, name, times):
    owners = ProblemReporter(tracker, name)
    return [(now, event.service, event.reason) for now in times for event in owners.due(now)]


def test_one_node_tells_the_owner_once_and_again_before_the_event_expires():
    tracker = tracked(web(scheduler="fastest"), endpoint_slice("web", [R, S]))
    times = 0, 3, 6, 60, REPEAT_SECONDS + 6
    assert [now for now, _, _ in events_of(tracker, "node-2", times)] == [3, REPEAT_SECONDS + 6]
    assert events_of(tracker, "node-3", times) == []


def test_another_services_node_reports_for_one_without_endpoints():
    rivals = (service(name, IP, protocols=["TCP"]) for name in ("a", "b"))
    tracker = tracked(*rivals, service("web", "10.96.0.2"), endpoint_slice("web", [R]))
    assert events_of(tracker, "node-2", (0, 3)) == [(3, "default/b", "ServiceConflict")]


def test_a_tenant_that_keeps_editing_causes_few_events():
    tracker = tracked(endpoint_slice("web", [R]))
    owners, count = ProblemReporter(tracker, "node-2"), 0
    for now in range(0, 120, 3):
        feed(tracker, web(scheduler=f"wrong-{now // 6}"))
        tracker.collect()
        count += len(owners.due(now))
    assert count == 4
