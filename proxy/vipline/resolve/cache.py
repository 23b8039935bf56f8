"""A cache of resolved Services. Most Services differ from another only in their name and addresses.

No policy is decided here. The first Service with a cache key goes through `resolve`, and later ones get its result with
their own addresses. `_cache_key` must hold all else that `resolve` reads, which a property test checks.
"""

from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from vipline.addresses import are_canonical
from vipline.kube.objects import TRIGGER_TIME, EndpointSlice, Service
from vipline.model import Endpoint, Forward, Frontend, FrontendKey
from vipline.resolve.candidates import ADDRESS_TYPES, is_unroutable
from vipline.resolve.exposure import is_usable_frontend_address
from vipline.resolve.node import NodeView
from vipline.resolve.service import Resolution, resolve

_MAX_ENTRIES = 1000


class ResolutionCache:
    """For Services without Pod objects and without verdicts on their endpoints, and for one view of the node."""

    def __init__(self, node: NodeView) -> None:
        self._node = node
        self._examples: dict[Hashable, Resolution] = {}

    def resolve(self, name: str, service: Service, slices: Sequence[EndpointSlice]) -> Resolution | None:
        """What `resolve` gives, or None if the Service cannot be cached."""
        found = _cache_key(service, slices[0]) if len(slices) == 1 else None
        if found is None:
            return None
        cache_key, cluster_ip, addresses = found
        example = self._examples.get(cache_key)
        if example is None:
            resolution = resolve(service, slices, self._node, {}, {})
            if len(self._examples) == _MAX_ENTRIES:
                self._examples.clear()
            if not resolution.problems:
                self._examples[cache_key] = resolution
            return resolution
        frontends = [_filled_in(frontend, name, cluster_ip, addresses) for frontend in example.frontends]
        return replace(example, frontends=tuple(frontends))


def _cache_key(service: Service, endpoint_slice: EndpointSlice) -> tuple[Hashable, str, list[str]] | None:
    """The cache key, the ClusterIP and the endpoints' sorted addresses."""
    spec = service.spec
    metadata = service.metadata
    slice_annotations = endpoint_slice.metadata.annotations
    if (
        spec is None
        or spec.type not in ("ClusterIP", None)
        or spec.external_ips
        or spec.session_affinity == "ClientIP"
        or spec.internal_traffic_policy == "Local"
        or (service.status and service.status.load_balancer and service.status.load_balancer.ingress)
        or metadata.annotations
        or (metadata.labels and metadata.is_hidden)
        or (slice_annotations and (len(slice_annotations) > 1 or TRIGGER_TIME not in slice_annotations))
    ):
        return None
    cluster_ip = spec.cluster_ip
    family = ADDRESS_TYPES.get(endpoint_slice.address_type)
    if not family or not cluster_ip or spec.cluster_ips not in ((cluster_ip,), None):
        return None
    for port in spec.ports or ():
        if port.node_port:
            return None
    addresses = []
    for listed in endpoint_slice.endpoints or ():
        if listed.hints or not listed.addresses or (listed.conditions and listed.conditions.ready is False):
            return None
        addresses.append(listed.addresses[0])
    if (
        not are_canonical([cluster_ip, *addresses], family)
        or not is_usable_frontend_address(cluster_ip)
        or any(map(is_unroutable, addresses))
        or len(set(addresses)) < len(addresses)
    ):
        return None
    addresses.sort()
    # A slice that lists one port name twice has two endpoints at each address.
    slice_ports = endpoint_slice.ports or ()
    if len(slice_ports) > 1 and len({port.name or "" for port in slice_ports}) < len(slice_ports):
        return None
    return (family, spec.ports, slice_ports, len(addresses)), cluster_ip, addresses


def _filled_in(example: Frontend, name: str, cluster_ip: str, addresses: list[str]) -> Frontend:
    key = FrontendKey(cluster_ip, example.key.protocol, example.key.port)
    if not isinstance(example.pod, Forward) or not isinstance(example.node, Forward):
        return replace(example, key=key, service=name)
    port = example.pod.endpoints[0].port
    endpoints = tuple([Endpoint(address, port) for address in addresses])
    from_pod = replace(example.pod, endpoints=endpoints)
    # At a ClusterIP, the node and outside clients get the same.
    from_elsewhere = from_pod if example.node is example.pod else replace(example.node, endpoints=endpoints)
    return replace(
        example, key=key, service=name, pod=from_pod, node=from_elsewhere, outside=from_elsewhere, serving=endpoints
    )
