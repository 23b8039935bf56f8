"""Laying changed manifests over a cluster, and doing what its control plane would then do."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from vipline.kube.objects import (
    Container,
    ContainerPort,
    Endpoints,
    EndpointSlice,
    Key,
    Pod,
    PodCondition,
    PodIP,
    PodMetadata,
    PodSpec,
    PodStatus,
    Service,
    ServiceSpec,
    SliceEndpoint,
    key_of,
)
from vipline.resolve.candidates import pod_addresses, referenced_pod
from vipline.resolve.derived import slices_of_endpoints
from vipline.review.cluster import Cluster, PodsByLabel
from vipline.review.pods import PodMaker, unnamed
from vipline.tracker.store import owner_of


def apply(base: Cluster, changed: Cluster, removed: Cluster, maker: PodMaker) -> Cluster:
    """`removed` are the manifests before the change. Those that `changed` no longer has are deleted."""
    result = Cluster(base)
    listed = PodsByLabel(base.of(Pod))
    for workload in removed.workloads():
        if key_of(workload) not in changed.of(type(workload)):
            for pod in maker.pods_of(workload, listed):
                result.delete(Pod, key_of(pod))
    for obj in removed:
        if key_of(obj) not in changed.of(type(obj)):
            result.delete(type(obj), key_of(obj))
    for obj in changed:
        running = base.of(Pod).get(key_of(obj)) if isinstance(obj, Pod) and not obj.status else None
        result.put(replace(obj, status=running.status) if running else obj)
    return result


def _slices_by_service(cluster: Cluster) -> dict[Key, list[EndpointSlice]]:
    found = defaultdict(list)
    for key, endpoint_slice in sorted(cluster.of(EndpointSlice).items()):
        if owner := owner_of(key, endpoint_slice):
            found[owner].append(endpoint_slice)
    for key, endpoints in cluster.of(Endpoints).items():
        found.setdefault(key, list(slices_of_endpoints(endpoints)))
    return found


def infer_pods(cluster: Cluster) -> set[Key]:
    """Add the Pods that slices list and the cluster lacks, with the labels and ports that their Services name."""
    pods = cluster.of(Pod)
    inferred: set[Key] = set()
    known = {address for pod in pods.values() for address in pod_addresses(pod)}
    for key, slices in _slices_by_service(cluster).items():
        spec = service.spec if (service := cluster.of(Service).get(key)) else None
        for endpoint_slice in slices if spec and spec.selector else ():
            for listed in (endpoint for endpoint in endpoint_slice.endpoints or () if endpoint.addresses):
                address = (listed.addresses or ("",))[0]
                name = referenced_pod(listed.target_ref, key[0]) or (key[0], unnamed(address))
                if spec and (name in inferred or (name not in pods and address not in known)):
                    inferred.add(name)
                    blank = Pod(metadata=PodMetadata(name=name[1], namespace=name[0]))
                    pods[name] = _completed_from_slice(pods.get(name, blank), spec, endpoint_slice, listed)
    return inferred


def _completed_from_slice(pod: Pod, service: ServiceSpec, endpoint_slice: EndpointSlice, listed: SliceEndpoint) -> Pod:
    containers = (
        *(pod.spec.containers or () if pod.spec else ()),
        Container(ports=tuple(_ports(service, endpoint_slice))),
    )
    addresses = dict.fromkeys((*pod_addresses(pod), *(listed.addresses or ())[:1]))
    is_ready = not listed.conditions or listed.conditions.ready is not False
    return Pod(
        metadata=replace(pod.metadata, labels=(pod.metadata.labels or {}) | (service.selector or {})),
        spec=PodSpec(node_name=listed.node_name, containers=containers),
        status=PodStatus(
            conditions=(PodCondition(type="Ready", status=is_ready),),
            pod_ips=tuple(PodIP(ip=address) for address in addresses),
        ),
    )


def _ports(service: ServiceSpec, endpoint_slice: EndpointSlice) -> Iterator[ContainerPort]:
    numbers = {port.name or "": port.port for port in endpoint_slice.ports or ()}
    for port in service.ports or ():
        name = port.target_port if isinstance(port.target_port, str) else None
        yield ContainerPort(container_port=numbers.get(port.name or ""), name=name, protocol=port.protocol)


def drop_outdated_slices(before: Cluster, after: Cluster) -> None:
    """Delete the slices that the control plane would rewrite, so that the Service's Pods give its endpoints.

    They are deleted from both revisions: what differs must come from the change, and not from our way of reading Pods.
    """
    slices = _slices_by_service(before), _slices_by_service(after)
    pods = PodsByLabel(before.of(Pod)), PodsByLabel(after.of(Pod))
    for key, service in after.of(Service).items():
        earlier = before.of(Service).get(key)
        if not (earlier and service.spec and service.spec.selector) or slices[0].get(key) != slices[1].get(key):
            continue
        if _slice_inputs(earlier, pods[0]) != _slice_inputs(service, pods[1]):
            for cluster in before, after:
                cluster.delete(Endpoints, key)
                for endpoint_slice in slices[0].get(key, ()):
                    cluster.delete(EndpointSlice, key_of(endpoint_slice))


def _slice_inputs(service: Service, pods: PodsByLabel) -> object:
    spec = service.spec or ServiceSpec()
    ports = [(port.name or "", port.protocol or "TCP", port.target_port or port.port) for port in spec.ports or ()]
    selected = pods.select(key_of(service)[0], spec.selector)
    return ports, bool(spec.publish_not_ready_addresses), spec.traffic_distribution, selected
