"""Kubernetes objects, cut down to the fields that a proxy reads.

msgspec decodes straight into these and skips the rest. They mirror the wire: almost any field may be
null, and an enumeration may hold a value that we do not know. `vipline.resolve` applies the defaults.
"""

import re
from typing import Any, ClassVar, Protocol

from msgspec import UNSET, Struct, UnsetType, field

_LIKE_OURS = re.compile("v[iy]p[-_.e]?l|vpil|vilp|vipin|vpline|viline|ivpl", re.IGNORECASE)


class Slim(Struct, frozen=True, gc=False, kw_only=True, rename="camel", omit_defaults=True):
    pass


class Metadata(Slim, frozen=True):
    name: str
    namespace: str | None = None
    uid: str | None = None
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None


class ProxyLabels(Slim, frozen=True):
    service_name: str | None = field(default=None, name="kubernetes.io/service-name")
    proxy_name: str | UnsetType | None = field(default=UNSET, name="service.kubernetes.io/service-proxy-name")
    headless: str | UnsetType | None = field(default=UNSET, name="service.kubernetes.io/headless")
    managed_by: str | None = field(default=None, name="endpointslice.kubernetes.io/managed-by")


# The `managed_by` of slices that list a selector's Pods. Mirrors of Endpoints objects have another value.
SLICE_CONTROLLER = "endpointslice-controller.k8s.io"
TRIGGER_TIME = "endpoints.kubernetes.io/last-change-trigger-time"
# These take any type, so that a wrong one costs only its own effect, and not the whole object.
Annotations = dict[Any, Any]


def drop_foreign(annotations: Annotations | None) -> None:
    """Others' annotations can be large. Keys that may be ours, misspelt, stay for `vipline.resolve` to report."""
    if annotations and (len(annotations) > 1 or TRIGGER_TIME not in annotations):
        for key in [name for name in annotations if name != TRIGGER_TIME and not _LIKE_OURS.search(str(name))]:
            del annotations[key]


class ProxyMetadata(Metadata, frozen=True):
    labels: ProxyLabels | None = None
    annotations: Annotations | None = None

    def __post_init__(self) -> None:
        drop_foreign(self.annotations)

    @property
    def is_hidden(self) -> bool:
        """Either label hides a Service from the default proxy, whatever its value."""
        return self.is_headless or (self.labels is not None and self.labels.proxy_name is not UNSET)

    @property
    def is_headless(self) -> bool:
        """Whatever its value, the label hides a slice. Another proxy's name does not."""
        return self.labels is not None and self.labels.headless is not UNSET


class LabelledMetadata(Metadata, frozen=True):
    labels: dict[str, str | None] | None = None


class PodMetadata(LabelledMetadata, frozen=True):
    annotations: Annotations | None = None

    def __post_init__(self) -> None:
        drop_foreign(self.annotations)


class ServicePort(Slim, frozen=True):
    port: int | None = None
    name: str | None = None
    protocol: str | None = None
    target_port: int | str | None = None
    node_port: int | None = None


class ClientIPConfig(Slim, frozen=True):
    timeout_seconds: int | None = None


class AffinityConfig(Slim, frozen=True):
    client_ip: ClientIPConfig | None = field(default=None, name="clientIP")


class ServiceSpec(Slim, frozen=True):
    type: str | None = None
    cluster_ip: str | None = field(default=None, name="clusterIP")
    cluster_ips: tuple[str, ...] | None = field(default=None, name="clusterIPs")
    ip_families: tuple[str, ...] | None = None
    external_ips: tuple[str, ...] | None = field(default=None, name="externalIPs")
    ports: tuple[ServicePort, ...] | None = None
    selector: dict[str, str | None] | None = None
    internal_traffic_policy: str | None = None
    external_traffic_policy: str | None = None
    health_check_node_port: int | None = None
    load_balancer_source_ranges: tuple[str, ...] | None = None
    session_affinity: str | None = None
    session_affinity_config: AffinityConfig | None = None
    publish_not_ready_addresses: bool | None = None
    traffic_distribution: str | None = None


class Ingress(Slim, frozen=True):
    ip: str | None = None
    ip_mode: str | None = None


class LoadBalancerStatus(Slim, frozen=True):
    ingress: tuple[Ingress, ...] | None = None


class ServiceStatus(Slim, frozen=True):
    load_balancer: LoadBalancerStatus | None = None


class Service(Slim, frozen=True):
    kind: ClassVar[str] = "Service"
    metadata: ProxyMetadata
    spec: ServiceSpec | None = None
    status: ServiceStatus | None = None


class Conditions(Slim, frozen=True):
    ready: bool | None = None
    serving: bool | None = None
    terminating: bool | None = None


class Named(Slim, frozen=True):
    name: str | None = None


class Hints(Slim, frozen=True):
    for_zones: tuple[Named, ...] | None = None
    for_nodes: tuple[Named, ...] | None = None


class TargetRef(Slim, frozen=True):
    kind: str | None = None
    namespace: str | None = None
    name: str | None = None
    uid: str | None = None


class SliceEndpoint(Slim, frozen=True):
    addresses: tuple[str, ...] | None = None
    conditions: Conditions | None = None
    node_name: str | None = None
    hints: Hints | None = None
    target_ref: TargetRef | None = None


class EndpointPort(Slim, frozen=True):
    name: str | None = None
    port: int | None = None
    protocol: str | None = None


class EndpointSlice(Slim, frozen=True):
    kind: ClassVar[str] = "EndpointSlice"
    metadata: ProxyMetadata
    address_type: str | None = None
    ports: tuple[EndpointPort, ...] | None = None
    endpoints: tuple[SliceEndpoint, ...] | None = None


class SubsetAddress(Slim, frozen=True):
    ip: str | None = None
    node_name: str | None = None
    target_ref: TargetRef | None = None


class Subset(Slim, frozen=True):
    addresses: tuple[SubsetAddress, ...] | None = None
    not_ready_addresses: tuple[SubsetAddress, ...] | None = None
    ports: tuple[EndpointPort, ...] | None = None


class Endpoints(Slim, frozen=True):
    kind: ClassVar[str] = "Endpoints"
    metadata: ProxyMetadata
    subsets: tuple[Subset, ...] | None = None


class ContainerPort(Slim, frozen=True):
    container_port: int | None = None
    name: str | None = None
    protocol: str | None = None


class Container(Slim, frozen=True):
    ports: tuple[ContainerPort, ...] | None = None
    restart_policy: str | None = None


class PodSpec(Slim, frozen=True):
    node_name: str | None = None
    containers: tuple[Container, ...] | None = None
    init_containers: tuple[Container, ...] | None = None


class PodCondition(Slim, frozen=True):
    type: str | None = None
    status: str | bool | None = None  # YAML reads a bare True as a boolean


class PodIP(Slim, frozen=True):
    ip: str | None = None


class PodStatus(Slim, frozen=True):
    phase: str | None = None
    conditions: tuple[PodCondition, ...] | None = None
    pod_ip: str | None = field(default=None, name="podIP")
    pod_ips: tuple[PodIP, ...] | None = field(default=None, name="podIPs")


class Pod(Slim, frozen=True):
    kind: ClassVar[str] = "Pod"
    metadata: PodMetadata
    spec: PodSpec | None = None
    status: PodStatus | None = None


class Taint(Slim, frozen=True):
    key: str | None = None


class NodeSpec(Slim, frozen=True):
    pod_cidr: str | None = field(default=None, name="podCIDR")
    pod_cidrs: tuple[str, ...] | None = field(default=None, name="podCIDRs")
    taints: tuple[Taint, ...] | None = None


class NodeAddress(Slim, frozen=True):
    type: str | None = None
    address: str | None = None


class NodeStatus(Slim, frozen=True):
    addresses: tuple[NodeAddress, ...] | None = None


class Node(Slim, frozen=True):
    kind: ClassVar[str] = "Node"
    metadata: LabelledMetadata
    spec: NodeSpec | None = None
    status: NodeStatus | None = None


class ServiceCIDRSpec(Slim, frozen=True):
    cidrs: tuple[str, ...] | None = None


class ServiceCIDR(Slim, frozen=True):
    kind: ClassVar[str] = "ServiceCIDR"
    metadata: Metadata
    spec: ServiceCIDRSpec | None = None


Object = Service | EndpointSlice | Endpoints | Pod | Node | ServiceCIDR
Key = tuple[str, str]


class HasMetadata(Protocol):
    @property
    def metadata(self) -> Metadata: ...


def parse_key(name: str) -> Key:
    """The key of an object that is given as namespace/name."""
    namespace, _, name = name.partition("/")
    return namespace, name


def key_of(obj: HasMetadata) -> Key:
    """(namespace, name). The namespace is empty for the kinds that have none."""
    if isinstance(obj, Node | ServiceCIDR):
        return "", obj.metadata.name
    return obj.metadata.namespace or "default", obj.metadata.name
