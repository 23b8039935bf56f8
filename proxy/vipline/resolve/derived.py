"""The slices that the control plane would write for an Endpoints object, or for the Pods of a selector."""

from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from vipline.addresses import family_of, parse_address
from vipline.kube.objects import (
    SLICE_CONTROLLER,
    Conditions,
    EndpointPort,
    Endpoints,
    EndpointSlice,
    Hints,
    Named,
    Pod,
    PodSpec,
    ProxyLabels,
    Service,
    ServicePort,
    ServiceSpec,
    SliceEndpoint,
    TargetRef,
)
from vipline.resolve.candidates import pod_addresses


def slices_of_endpoints(endpoints: Endpoints) -> Iterator[EndpointSlice]:
    # Drop the labels, so that the Endpoints' author cannot pose as the EndpointSlice controller.
    metadata = replace(endpoints.metadata, labels=None)
    for subset in endpoints.subsets or ():
        unready = {parse_address(entry.ip or "") for entry in subset.not_ready_addresses or ()}
        for entry in (*(subset.addresses or ()), *(subset.not_ready_addresses or ())):
            address = parse_address(entry.ip or "")
            endpoint = SliceEndpoint(
                addresses=(entry.ip or "",),
                conditions=Conditions(ready=address not in unready),
                node_name=entry.node_name,
                target_ref=entry.target_ref,
            )
            yield EndpointSlice(
                metadata=metadata,
                address_type=f"IPv{family_of(address or '')}",
                ports=subset.ports,
                endpoints=(endpoint,),
            )


def slices_of_pods(service: Service, pods: Iterable[Pod], zones: Mapping[str, str]) -> Iterator[EndpointSlice]:
    """Terminal Pods are listed too. Their reference rules them out later, where the reason can be told."""
    spec = service.spec or ServiceSpec()
    metadata = replace(service.metadata, annotations=None, labels=ProxyLabels(managed_by=SLICE_CONTROLLER))
    for pod in pods:
        pod_spec = pod.spec or PodSpec()
        conditions = _conditions(pod, bool(spec.publish_not_ready_addresses))
        hints = _hints(spec, pod_spec.node_name, zones) if conditions.ready else None
        ports = tuple(
            EndpointPort(name=port.name, protocol=port.protocol, port=_target_port(port, pod_spec))
            for port in spec.ports or ()
        )
        for address in pod_addresses(pod):
            endpoint = SliceEndpoint(
                addresses=(address,),
                conditions=conditions,
                node_name=pod_spec.node_name,
                hints=hints,
                target_ref=TargetRef(name=pod.metadata.name),
            )
            yield EndpointSlice(
                metadata=metadata, address_type=f"IPv{family_of(address)}", ports=ports, endpoints=(endpoint,)
            )


def _conditions(pod: Pod, publish_not_ready: bool) -> Conditions:
    listed = pod.status.conditions or () if pod.status else ()
    serving = any(condition.type == "Ready" and condition.status in ("True", True) for condition in listed)
    terminating = bool(pod.metadata.deletion_timestamp)
    ready = publish_not_ready or (serving and not terminating)
    return Conditions(ready=ready, serving=serving, terminating=terminating)


def _hints(spec: ServiceSpec, node_name: str | None, zones: Mapping[str, str]) -> Hints | None:
    if spec.traffic_distribution not in ("PreferClose", "PreferSameZone", "PreferSameNode") or not node_name:
        return None
    return Hints(
        for_zones=(Named(name=zones[node_name]),) if node_name in zones else None,
        for_nodes=(Named(name=node_name),) if spec.traffic_distribution == "PreferSameNode" else None,
    )


def _target_port(port: ServicePort, pod: PodSpec) -> int | None:
    if not port.target_port:
        return port.port
    if isinstance(port.target_port, int):
        return port.target_port
    sidecars = (container for container in pod.init_containers or () if container.restart_policy == "Always")
    for container in (*(pod.containers or ()), *sidecars):
        for declared in container.ports or ():
            if declared.name == port.target_port and (declared.protocol or "TCP") == (port.protocol or "TCP"):
                return declared.container_port
    return None
