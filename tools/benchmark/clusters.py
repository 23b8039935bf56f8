"""The objects that are measured with."""

from collections.abc import Iterator
from ipaddress import ip_address
from typing import Any

from support.manifests import annotated, endpoint_slice, pod_endpoint, service, serving

Objects = list[dict[str, Any]]


def address_of(number: int) -> str:
    return str(ip_address("10.96.1.0") + number)


def pod_addresses(first: int, count: int) -> list[str]:
    return [str(ip_address("10.128.0.1") + first + offset) for offset in range(count)]


def plain(number: int, endpoints: int) -> Objects:
    """As the controller makes them, a slice has at most 100 endpoints."""
    name, addresses = f"s{number}", pod_addresses(number * endpoints, endpoints)
    more = (
        endpoint_slice(name, addresses[n : n + 100], name=f"{name}-{n}", protocols=["TCP"])
        for n in range(100, endpoints, 100)
    )
    return [*serving(name, address_of(number), addresses[:100], protocols=["TCP"]), *more]


def mixed(number: int, endpoints: int) -> Objects:
    """Every feature, in about the shares of a busy cluster. Endpoint counts are uneven."""
    name, count = f"s{number}", 1 + number * 7 % (2 * endpoints - 1)
    protocols, fields = ["TCP", "UDP"][: 1 + (number % 10 == 1)], {}
    if number % 10 == 2 and number < 27_000:
        fields |= {
            "node_port": 30000 + number // 10,
            "externalTrafficPolicy": "Local" if number % 20 == 2 else "Cluster",
        }
    if number % 20 == 2:
        fields |= {"ingress": [str(ip_address("100.64.0.0") + number)], "loadBalancerSourceRanges": ["192.168.0.0/16"]}
    if number % 20 == 3:
        fields["sessionAffinity"] = "ClientIP"
    addresses = [address_of(number), str(ip_address("fd00:96::100") + number)][: 1 + (number % 5 == 4)]
    objects = [
        service(name, *addresses, protocols=protocols, **fields),
        endpoint_slice(name, pod_addresses(number * 2 * endpoints, count), protocols=protocols),
    ]
    if len(addresses) > 1:
        objects.append(
            endpoint_slice(name, [f"fd00:244:2::{number % 65536:x}:{k + 1}" for k in range(count)], protocols=protocols)
        )
    return objects


def weighted(number: int, endpoints: int) -> Objects:
    """One endpoint is a canary with a tenth of the connections."""
    name, addresses = f"s{number}", pod_addresses(number * endpoints, endpoints)
    pods = [pod_endpoint(f"main-{place}" if place else "canary-0", it) for place, it in enumerate(addresses)]
    return [annotated(plain(number, endpoints)[0], split="canary=10"), endpoint_slice(name, pods, protocols=["TCP"])]


def hashed(number: int, endpoints: int) -> Objects:
    its_service, *slices = plain(number, endpoints)
    return [annotated(its_service, scheduler="source-hash"), *slices]


def turns(number: int, endpoints: int) -> Objects:
    its_service, *slices = plain(number, endpoints)
    return [annotated(its_service, scheduler="round-robin"), *slices]


KINDS = {"plain": plain, "mixed": mixed, "weighted": weighted, "hashed": hashed, "turns": turns}


def cluster(kind: str, services: int, endpoints: int) -> Iterator[dict[str, Any]]:
    for number in range(services):
        yield from KINDS[kind](number, endpoints)
