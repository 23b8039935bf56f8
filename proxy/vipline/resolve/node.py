"""What this node and its settings contribute to every decision."""

from collections.abc import Iterable, Mapping
from ipaddress import ip_address, ip_network

from msgspec import Struct

from vipline.addresses import Family, Network, family_of, merge_networks, parse_address, parse_network
from vipline.capabilities import Capabilities
from vipline.config.settings import Settings
from vipline.kube.objects import Node, ServiceCIDR
from vipline.model import FamilyRules, HostFacts, PodDetector, PodInterface

_LOOPBACK = ip_address("127.0.0.1")


class NodeView(Struct, frozen=True):
    """When this changes, every Service is resolved again."""

    name: str
    zone: str | None
    addresses: Mapping[Family, str]
    families: tuple[Family, ...]
    detects_pods: frozenset[Family]
    masquerade_all: bool
    obeys_node_hints: bool
    serves_external_ips: bool
    fails_over: bool
    checks_passively: bool
    capabilities: Capabilities
    # With None, annotations count in every namespace.
    annotation_namespaces: frozenset[str] | None
    # Where hand-written endpoints may get any health check. None is everywhere: files are the operator's own.
    health_check_addresses: tuple[Network, ...] | None
    max_annotated_size: int
    max_range_ports: int
    port_range_addresses: tuple[Network, ...]

    def obeys_annotations_in(self, namespace: str) -> bool:
        return self.annotation_namespaces is None or namespace in self.annotation_namespaces


def zone_of(node: Node | None) -> str | None:
    return (node.metadata.labels or {}).get("topology.kubernetes.io/zone") or None if node else None


def is_eligible(settings: Settings, node: Node | None) -> bool:
    """Whether load balancers should send traffic here. Files need not describe the node."""
    if node is None:
        return bool(settings.files)
    taints = node.spec.taints or () if node.spec else ()
    is_tainted = any(taint.key == "ToBeDeletedByClusterAutoscaler" for taint in taints)
    return not node.metadata.deletion_timestamp and not is_tainted


def view_node(settings: Settings, capabilities: Capabilities, host: HostFacts, node: Node | None) -> NodeView:
    return NodeView(
        name=settings.node_name,
        zone=zone_of(node),
        addresses=_node_addresses(settings, node),
        families=host.families,
        detects_pods=frozenset(f for f in host.families if _pod_detector(settings, node, f)),
        masquerade_all=settings.masquerade_all,
        obeys_node_hints=dict(settings.feature_gates).get("PreferSameTrafficDistribution", True),
        serves_external_ips=dict(settings.feature_gates).get("AllowServiceExternalIPs", True),
        fails_over=settings.failover,
        checks_passively=settings.passive_health_checks,
        capabilities=capabilities,
        annotation_namespaces=(frozenset(settings.annotation_namespaces) or None)
        if settings.annotations
        else frozenset(),
        health_check_addresses=None if settings.files else settings.health_check_addresses,
        max_annotated_size=settings.max_annotated_size,
        max_range_ports=settings.max_range_ports,
        port_range_addresses=settings.port_range_addresses,
    )


def service_ranges(service_cidrs: Iterable[ServiceCIDR]) -> tuple[Network, ...]:
    networks = _networks(text for cidr in service_cidrs if cidr.spec for text in cidr.spec.cidrs or ())
    return (*merge_networks(networks, 4), *merge_networks(networks, 6))


def family_rules(
    settings: Settings, capabilities: Capabilities, host: HostFacts, node: Node | None, service_cidrs: Iterable[Network]
) -> dict[Family, FamilyRules]:
    rules = {}
    for family in host.families:
        ranges = _node_port_ranges(settings, capabilities, node, family)
        loopback = family == 4 and capabilities.offers_loopback_node_ports and settings.iptables_localhost_node_ports
        rules[family] = FamilyRules(
            pod_detector=_pod_detector(settings, node, family),
            node_port_ranges=ranges,
            loopback_node_ports=loopback and (ranges is None or any(map(_covers_loopback, ranges))),
            service_cidrs=merge_networks(service_cidrs, family) if capabilities.drops_unused_service_addresses else (),
            # A VRF is there to keep a network apart, so its addresses get node ports only if a range names them.
            vrf_node_port_addresses=tuple(
                sorted(address for address in host.vrfs if _is_in_any(address, ranges or ()))
            ),
        )
    return rules


def missing_node_warning(settings: Settings, capabilities: Capabilities, node: Node | None) -> str | None:
    """The warning for `primary` node ports while the Node has no address to open them on."""
    if not _uses_primary(settings, capabilities) or _node_addresses(settings, node):
        return None
    if _node_port_ranges(settings, capabilities, None, 4) is None:
        consequence = "answer on every address"
    else:
        consequence = "stay closed on its addresses" if _given_ranges(settings) else "stay closed"
    if node is not None:
        return f"Node {settings.node_name!r} has no InternalIP or ExternalIP yet, so node ports {consequence}"
    remedy = "check --hostname-override, or set --nodeport-addresses"
    return f"there is no Node named {settings.node_name!r}, so node ports {consequence}: {remedy}"


def localhost_warning(settings: Settings, capabilities: Capabilities) -> str | None:
    """The warning for node ports that were asked for on a loopback address, and will not answer there."""
    families = {network.version for network in _given_ranges(settings) if network.network_address.is_loopback}
    if families and not capabilities.offers_loopback_node_ports:
        return f"{settings.mode} mode cannot serve node ports on localhost: iptables mode can, on 127.0.0.1"
    if families and not settings.iptables_localhost_node_ports:
        return "node ports do not answer on localhost, because --iptables-localhost-nodeports is false"
    return "node ports on localhost answer over IPv4 only, and not on ::1" if 6 in families else None


def _given_ranges(settings: Settings) -> tuple[Network, ...]:
    given = settings.node_port_addresses
    return () if given == "primary" else tuple(network for network in given if network != "primary")


def _uses_primary(settings: Settings, capabilities: Capabilities) -> bool:
    if not settings.node_port_addresses:
        return capabilities.node_ports_default_to_primary
    return settings.node_port_addresses == "primary" or "primary" in settings.node_port_addresses


def _is_in_any(address: str, networks: Iterable[Network]) -> bool:
    parsed = ip_address(address)
    return not parsed.is_loopback and any(parsed in network for network in networks)


def _covers_loopback(network: Network) -> bool:
    return _LOOPBACK in network or network.network_address.is_loopback


def _networks(texts: Iterable[str]) -> list[Network]:
    return [network for text in texts if (network := parse_network(text))]


def listed_addresses(node: Node | None) -> list[str]:
    """The Node's InternalIPs, then its ExternalIPs."""
    listed = node.status.addresses or () if node and node.status else ()
    texts = [entry.address or "" for kind in ("InternalIP", "ExternalIP") for entry in listed if entry.type == kind]
    return [address for text in texts if (address := parse_address(text))]


def _node_addresses(settings: Settings, node: Node | None) -> dict[Family, str]:
    """The first address of each family: the bind address, then the Node's."""
    addresses: dict[Family, str] = {}
    for address in parse_address(settings.bind_address), *listed_addresses(node):
        if address and not ip_address(address).is_unspecified:
            addresses.setdefault(family_of(address), address)
    return addresses


def _pod_detector(settings: Settings, node: Node | None, family: Family) -> PodDetector | None:
    networks: Iterable[Network] = settings.cluster_cidrs
    match settings.detect_local_mode:
        case "BridgeInterface":
            return PodInterface(settings.pod_bridge_interface, is_prefix=False)
        case "InterfaceNamePrefix":
            return PodInterface(settings.pod_interface_name_prefix, is_prefix=True)
        case "NodeCIDR":
            networks = _networks(node.spec.pod_cidrs or [node.spec.pod_cidr or ""]) if node and node.spec else ()
    return next((network for network in networks if network.version == family), None)


def _node_port_ranges(
    settings: Settings, capabilities: Capabilities, node: Node | None, family: Family
) -> tuple[Network, ...] | None:
    desired = _given_ranges(settings)
    if _uses_primary(settings, capabilities):
        addresses = _node_addresses(settings, node).values()
        awaits_address = not addresses and (settings.node_port_addresses or not settings.files)
        if awaits_address and not merge_networks(desired, family):
            return ()  # They would otherwise open on every address, the public ones too.
        desired += tuple(ip_network(address) for address in addresses if not ip_address(address).is_loopback)
    ranges = merge_networks(desired, family)
    return ranges if ranges and ranges[0].prefixlen else None
