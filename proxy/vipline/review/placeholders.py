"""Addresses and node ports for objects to which only a cluster would give them.

They come from reserved ranges that no Service or Pod can have. Each follows from a name, so that an object has the
same ones in both revisions of a comparison.
"""

from ipaddress import ip_network
from zlib import crc32

from msgspec.structs import replace

from vipline.addresses import Family, Network, parse_address
from vipline.errors import ConfigError
from vipline.kube.objects import Ingress, LoadBalancerStatus, Service, ServicePort, ServiceSpec, ServiceStatus, key_of
from vipline.model import FrontendKey
from vipline.review.cluster import Cluster
from vipline.review.workloads import AddressRequest

RANGES: dict[Family, Network] = {4: ip_network("240.0.0.0/8"), 6: ip_network("100::/104")}
# Above the range in which Kubernetes allocates node ports by default.
NODE_PORTS = range(40000, 65536)
_WITH_NODE_PORTS = "NodePort", "LoadBalancer"


class Placeholders:
    def __init__(self) -> None:
        # This says what each address stands for, such as "Pod shop/cart-0".
        self.addresses: dict[str, str] = {}
        self.node_ports: set[int] = set()
        self._numbers: dict[tuple[int, str], int] = {}
        self._taken: set[tuple[int, int]] = set()

    def _number(self, name: str, count: int) -> int:
        if (count, name) not in self._numbers:
            first = crc32(name.encode())
            free = (it for step in range(count) if (count, it := (first + step) % count) not in self._taken)
            if (number := next(free, None)) is None:
                raise ConfigError(f"more than the limit of {count:,} placeholders would be needed")
            self._numbers[count, name] = number
            self._taken.add((count, number))
        return self._numbers[count, name]

    def address(self, family: Family, stands_for: str) -> str:
        address = str(RANGES[family][self._number(stands_for, RANGES[family].num_addresses)])
        self.addresses[address] = stands_for
        return address

    def node_port(self, stands_for: str) -> int:
        port = NODE_PORTS[self._number(stands_for, len(NODE_PORTS))]
        self.node_ports.add(port)
        return port

    def __contains__(self, key: FrontendKey) -> bool:
        return key.port in self.node_ports if key.is_node_port else key.address in self.addresses


def fill_in_services(before: Cluster, after: Cluster, placeholders: Placeholders) -> None:
    """As with `kubectl apply`, a Service keeps what it was allocated, where the new manifest is silent."""
    old = before.of(Service)
    new = after.of(Service)
    for key in sorted(old.keys() | new.keys()):
        if key in old:
            old[key] = _filled_in(old[key], new.get(key), placeholders, is_earlier=True)
        if key in new:
            new[key] = _filled_in(new[key], old.get(key), placeholders, is_earlier=False)


def grant_requests(cluster: Cluster) -> None:
    """Give each Service the `loadBalancerIP` that it asks for."""
    for key, request in cluster.of(AddressRequest).items():
        service = cluster.of(Service)[key]
        ingress = tuple(Ingress(ip=address) for address in request.addresses if parse_address(address))
        if ingress and not (service.status and service.status.load_balancer and service.status.load_balancer.ingress):
            cluster.put(replace(service, status=ServiceStatus(load_balancer=LoadBalancerStatus(ingress=ingress))))


def cluster_ips(spec: ServiceSpec | None) -> tuple[str, ...]:
    return (spec.cluster_ips or ((spec.cluster_ip,) if spec.cluster_ip else ())) if spec else ()


def _filled_in(service: Service, other: Service | None, placeholders: Placeholders, *, is_earlier: bool) -> Service:
    """`other` is the same Service in the other revision. The old one takes only the immutable cluster IP from it."""
    spec = service.spec or ServiceSpec()
    name = "/".join(key_of(service))
    if spec.type == "ExternalName" or "None" in cluster_ips(spec):
        return service
    if not cluster_ips(spec):
        families: list[Family] = [6 if family == "IPv6" else 4 for family in spec.ip_families or ("IPv4",)]
        kept = tuple(address for address in cluster_ips(other.spec if other else None) if address != "None")
        made = (placeholders.address(family, f"the cluster IP of {name}") for family in families)
        spec = replace(spec, cluster_ips=kept or tuple(made))
    earlier = None if is_earlier else other
    if spec.type in _WITH_NODE_PORTS:
        earlier_ports = earlier.spec.ports or () if earlier and earlier.spec else ()
        ports = tuple(_with_node_port(port, earlier_ports, name, placeholders) for port in spec.ports or ())
        spec = replace(spec, ports=ports)
    status = service.status
    if spec.type == "LoadBalancer" and not (status and status.load_balancer and status.load_balancer.ingress):
        if earlier and earlier.spec and earlier.spec.type == "LoadBalancer":
            status = earlier.status
        else:
            address = placeholders.address(6 if ":" in cluster_ips(spec)[0] else 4, f"the load balancer of {name}")
            status = ServiceStatus(load_balancer=LoadBalancerStatus(ingress=(Ingress(ip=address),)))
    if earlier and earlier.spec and not spec.health_check_node_port:
        spec = replace(spec, health_check_node_port=earlier.spec.health_check_node_port)
    return replace(service, spec=spec, status=status)


def _with_node_port(
    port: ServicePort, earlier: tuple[ServicePort, ...], service: str, placeholders: Placeholders
) -> ServicePort:
    """`kubectl apply` matches ports by their numbers, and the API server by their names."""
    if port.node_port:
        return port
    by_number = (old for old in earlier if (old.port, old.protocol or "TCP") == (port.port, port.protocol or "TCP"))
    by_name = (old for old in earlier if (old.name or "") == (port.name or ""))
    kept = next((old.node_port for old in (*by_number, *by_name) if old.node_port), None)
    return replace(port, node_port=kept or placeholders.node_port(f"{service} {port.name or ''}"))
