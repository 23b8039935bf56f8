"""The cache of resolved Services must give the same result as resolving each one."""

import random

import pytest

from support.manifests import STATES, endpoint, endpoint_slice, pod_endpoint, service
from support.tracking import CLUSTER_CIDRS, slim, tracked
from vipline.capabilities import Capabilities
from vipline.kube.objects import TRIGGER_TIME
from vipline.resolve import cache
from vipline.resolve.service import resolve
from vipline_backends.nftables.backend import NftablesBackend

HINT = {"forZones": [{"name": "zone-a"}], "forNodes": [{"name": "node-1"}]}
ODD_ADDRESSES = (
    "127.0.0.1",
    "0.0.0.0",
    "169.254.0.1",
    "010.244.2.1",
    "junk",
    "::1",
    "FD00::1",
    "::ffff:10.0.0.1",
    "None",
)


def random_objects(rng, name):
    """Each field is nearly always the usual one, so that an odd Service meets others that differ in just that."""

    def usually(usual, *others):
        return usual if rng.random() < 0.97 else rng.choice(others)

    def address(family, prefix):
        number = rng.randint(1, 30)
        return usually(f"10.{prefix}.1.{number}" if family == 4 else f"fd00:{prefix}:1::{number}", *ODD_ADDRESSES)

    family = rng.choice([4, 6])
    protocols = rng.choice([["TCP"], ["UDP", "SCTP", "TCP"]])
    its_service = service(
        name,
        address(family, 96),
        *usually([], ["fd00:96::99"], ["10.96.9.9"]),
        protocols=usually(protocols, ["TCP", "TCP"], ["ICMP"], []),
        port=usually(80, 81, 0),
        node_port=usually(None, 30000),
        ingress=usually([], ["203.0.113.1"], [{"ip": "203.0.113.1", "ipMode": "Proxy"}]),
        labels=usually({"app": name}, {"service.kubernetes.io/service-proxy-name": "other"}),
        externalIPs=usually([], ["198.51.100.1"]),
        internalTrafficPolicy=usually("Cluster", "Local"),
        externalTrafficPolicy=usually(None, "Local"),
        healthCheckNodePort=usually(None, 31000),
        sessionAffinity=usually("None", "ClientIP"),
        trafficDistribution=usually(None, "PreferClose"),
        publishNotReadyAddresses=usually(None, True),
    )
    spec = its_service["spec"]
    spec["type"] = usually("ClusterIP", "ExternalName", "LoadBalancer", "NodePort", None)
    spec["clusterIPs"] = usually(spec["clusterIPs"], None, [], ["10.96.9.9"])
    its_service["metadata"]["annotations"] = usually({"team": "a"}, {"vipline/scheduler": "source-hash"})
    endpoints = [
        endpoint(address(family, 244), nodeName=rng.choice(["node-1", "node-2"]), hints=usually(None, HINT))
        | {"conditions": usually(STATES["ready"], *STATES.values(), None, {"serving": False}, {"terminating": True})}
        | usually({}, {"addresses": []}, {"addresses": ["10.244.7.7", "10.244.7.8"]})
        for _ in range(rng.randint(0, 3))
    ]
    its_slice = endpoint_slice(
        name,
        [],
        protocols=usually(protocols, ["TCP"], []),
        port=usually(8080, 8081, 0),
        family=usually(family, 4, 6, 5),
    )
    its_slice["endpoints"] = endpoints
    its_slice["ports"] += usually([], [{"name": "tcp", "port": 9090}])
    its_slice["metadata"]["annotations"] = usually({TRIGGER_TIME: "now"}, None, {"vipline/weight": "0"})
    return slim(its_service), [slim(its_slice)]


@pytest.mark.parametrize(
    "fields", [{}, {"cluster_cidrs": (), "failover": False}, {"masquerade_all": True, "passive_health_checks": True}]
)
def test_a_cached_resolution_equals_an_uncached_one(fields, monkeypatch):
    rng = random.Random(len(fields))
    view = tracked(capabilities=Capabilities.of(NftablesBackend), **{"cluster_cidrs": CLUSTER_CIDRS, **fields}).view
    known = cache.ResolutionCache(view)
    decided = []
    monkeypatch.setattr(cache, "resolve", lambda *arguments: decided.append(1) or resolve(*arguments))
    answered = 0
    for number in range(4000):
        its_service, slices = random_objects(rng, f"s{number}")
        if resolution := known.resolve(f"default/s{number}", its_service, slices):
            assert resolution == resolve(its_service, slices, view, {}, {})
            answered += 1
    assert answered - len(decided) > 1000


def test_typical_services_share_one_cache_entry(monkeypatch):
    decided = []
    monkeypatch.setattr(cache, "resolve", lambda *arguments: decided.append(1) or resolve(*arguments))
    objects = []
    for number in range(1, 10):
        name = f"s{number}"
        its_service = service(name, f"10.96.0.{number}", selector={"app": name}, labels={"app": name})
        its_service["metadata"]["annotations"] = {"meta.helm.sh/release-name": name}
        pods = [pod_endpoint(f"{name}-{n}", f"10.244.{n}.{number}", zone=f"zone-{n}") for n in (1, 2)]
        its_slice = endpoint_slice(name, pods)
        its_slice["metadata"]["annotations"] = {TRIGGER_TIME: f"2026-01-0{number}T00:00:00Z"}
        objects += its_service, its_slice
    monkeypatch.setattr("vipline.tracker.tracker.resolve", None)
    assert len(tracked(*objects).ruleset.frontends) == 18
    assert len(decided) == 1
