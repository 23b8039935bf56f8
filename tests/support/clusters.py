"""Random objects, from so few names and addresses that they often meet and clash."""

import itertools

from support.manifests import (
    STATES,
    annotated,
    endpoint,
    endpoint_slice,
    node,
    pod,
    pod_endpoint,
    service,
    service_cidr,
)

_NAMES = "abcd"
_ADDRESSES = {
    4: ["10.244.1.11", "10.244.1.12", *(f"10.244.2.{n}" for n in range(31, 41))],
    6: ["fd00:244:1::11", "fd00:244:2::31", "fd00:244:2::32"],
}
_RANGES = ["192.168.50.0/24", "192.168.50.100/32", "10.244.0.0/16", "fd00:50::/64", "0.0.0.0/0", "junk"]


def _service(rng):
    name = rng.choice(_NAMES)
    number = rng.randint(1, 5)
    return service(
        name,
        *[f"10.96.0.{number}", f"fd00:96::{number}"][: rng.randint(1, 2)],
        protocols=rng.sample(["TCP", "UDP"], rng.randint(1, 2)),
        node_port=rng.choice([None, 30001, 30002]),
        ingress=rng.sample(["203.0.113.1", "fd00:1b::1", "192.168.50.2"], rng.randint(0, 2)),
        externalIPs=rng.sample(["198.51.100.1", "10.96.0.1"], rng.randint(0, 1)),
        created=rng.choice([None, "2025-01-01T00:00:00Z", "2026-01-01T00:00:00Z"]),
        internalTrafficPolicy=rng.choice(["Cluster", "Local"]),
        externalTrafficPolicy=rng.choice(["Cluster", "Local"]),
        healthCheckNodePort=rng.choice([31001, 31002]),
        loadBalancerSourceRanges=rng.sample(_RANGES, rng.randint(0, 2)),
        sessionAffinity=rng.choice(["None", "ClientIP"]),
        sessionAffinityConfig={"clientIP": {"timeoutSeconds": rng.choice([60, 90])}},
        selector=rng.choice([None, {"app": "x"}, {"app": "x", "tier": "y"}]),
        trafficDistribution=rng.choice([None, "PreferClose"]),
    )


def _slice(rng):
    family = rng.choice([4, 4, 6])
    endpoints = [
        endpoint(
            address,
            rng.choice(["ready"] * 4 + list(STATES)),
            hints={"forZones": [{"name": rng.choice(["zone-a", "zone-b"])}]} if rng.random() < 0.5 else None,
            targetRef={"kind": "Pod", "name": rng.choice(_NAMES)},
        )
        for address in rng.sample(_ADDRESSES[family], rng.randint(0, len(_ADDRESSES[family])))
    ]
    return endpoint_slice(rng.choice(_NAMES), endpoints, name=f"slice-{rng.randint(1, 5)}", family=family)


def _pod(rng):
    labels = rng.choice([{}, {"app": "x"}, {"app": "x", "tier": "y"}])
    phase = rng.choice(["Running", "Running", "Failed"])
    where = rng.choice(["node-1", "node-2"])
    return pod(rng.choice(_NAMES), rng.choice(_ADDRESSES[4]), phase=phase, labels=labels, nodeName=where)


def _endpoints(rng):
    subset = {"addresses": [{"ip": rng.choice(_ADDRESSES[4])}], "ports": [{"name": "tcp", "port": 8080}]}
    metadata = {"name": rng.choice(_NAMES), "namespace": "default"}
    return {"apiVersion": "v1", "kind": "Endpoints", "metadata": metadata, "subsets": [subset]}


def _node(rng):
    addresses = rng.choice([("192.168.50.2", "fd00:50::2"), ("192.168.60.2",)])
    return node(rng.choice(["node-1", "node-2"]), rng.choice(["zone-a", "zone-b"]), addresses)


def _service_cidr(rng):
    return service_cidr(*rng.sample(["10.96.0.0/16", "fd00:96::/112"], rng.randint(1, 2)))


def mutate(rng, cluster):
    """Change one object of `cluster`. Returns it, and whether it is still there."""
    if cluster and rng.random() < 0.25:
        return cluster.pop(rng.choice(sorted(cluster))), False
    obj = rng.choice([_service] * 4 + [_slice] * 4 + [_pod, _pod, _endpoints, _node, _service_cidr])(rng)
    cluster[obj["kind"], obj["metadata"]["name"]] = obj
    return obj, True


def every_shape():
    pools = [], ["{}:1::11"], ["{}:2::31"], ["{}:1::11", "{}:2::31"]
    choices = itertools.product(
        ["Cluster", "Local"], ["None", "ClientIP"], [[], ["10.0.0.0/8", "fd00::1/128", "fc00::/64"], ["junk"]], pools
    )
    for n, (policy, affinity, ranges, pool) in enumerate(choices, 1):
        protocols = ["TCP", "UDP", "SCTP"]
        six = [template.format("fd00:244") for template in pool]
        four = [endpoint(f"10.244.{address.split(':')[2]}.{address[-2:]}") for address in six]
        fields = {"externalTrafficPolicy": policy, "internalTrafficPolicy": policy, "sessionAffinity": affinity}
        yield service(
            f"s{n}",
            f"10.96.0.{n}",
            f"fd00:96::{n}",
            protocols=protocols,
            node_port=30000 + n,
            ingress=[f"203.0.113.{n}", f"fd00:1b::{n}"],
            loadBalancerSourceRanges=ranges,
            **fields,
        )
        yield endpoint_slice(f"s{n}", four, protocols=protocols, family=4)
        yield endpoint_slice(f"s{n}", six, protocols=protocols, family=6)
    schedulers = "random", "round-robin", "source-hash", "flow-hash", "least-connections"
    for n, (scheduler, affinity) in enumerate(itertools.product(schedulers, ["None", "ClientIP"]), 101):
        balanced = service(f"s{n}", f"10.96.0.{n}", f"fd00:96::{n}", node_port=30000 + n, sessionAffinity=affinity)
        yield annotated(balanced, scheduler=scheduler, health_check="passive")
        for weight, last in (0, 30), (100, 31), (300, 32):
            for family, address in (4, f"10.244.2.{last}"), (6, f"fd00:244:2::{last}"):
                yield annotated(endpoint_slice(f"s{n}", [address], name=f"s{n}-{family}-{weight}"), weight=str(weight))
    # A range has so many frontends that they share one table, here with another for outside clients.
    for n, annotations in enumerate([{"scheduler": "source-hash"}, {"split": "canary=10"}], 121):
        ranged = service(f"s{n}", f"10.96.0.{n}", node_port=30000 + n, externalTrafficPolicy="Local", protocols=["TCP"])
        yield annotated(ranged, port_range="tcp=80-89", **annotations)
        pods = {"canary": "10.244.1.11", "a": "10.244.1.12", "b": "10.244.2.31"}
        yield endpoint_slice(f"s{n}", [pod_endpoint(*item) for item in pods.items()], protocols=["TCP"])
