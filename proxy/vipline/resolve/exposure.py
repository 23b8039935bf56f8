"""Where a Service can be reached, and by whom."""

from collections.abc import Iterable
from ipaddress import ip_address, ip_network

from msgspec import Struct

from vipline.addresses import Family, Network, family_of, merge_networks, parse_address, parse_network
from vipline.kube.objects import Service, ServiceSpec
from vipline.resolve.node import NodeView


class Exposure(Struct, frozen=True, gc=False):
    """One family's addresses."""

    family: Family
    cluster_ip: str
    external_ips: list[str]
    load_balancer_ips: list[str]
    load_balancer_sources: tuple[Network, ...] | None


def exposures(service: Service, spec: ServiceSpec, node: NodeView, errors: list[str]) -> list[Exposure]:
    cluster_texts = spec.cluster_ips or ((spec.cluster_ip,) if spec.cluster_ip else ())
    if service.metadata.is_hidden or spec.type == "ExternalName" or "None" in (spec.cluster_ip, *cluster_texts):
        return []
    if not cluster_texts:
        errors.append("it has no clusterIP yet")
    external = _addresses("externalIP", spec.external_ips, errors) if spec.external_ips else []
    if external and not node.serves_external_ips:
        errors.append("its externalIPs are not served: the feature gate AllowServiceExternalIPs is off")
        external = []
    balanced = _addresses("load-balancer IP", _ingress_texts(service), errors) if service.status else []
    found: dict[Family, Exposure] = {}
    for cluster_ip in _addresses("clusterIP", cluster_texts, errors):
        family = family_of(cluster_ip)
        if family not in node.families:
            errors.append(f"clusterIP {cluster_ip} is not served: this host has no IPv{family}")
        elif family not in found:
            ours = [address for address in balanced if family_of(address) == family]
            found[family] = Exposure(
                family,
                cluster_ip,
                [address for address in external if family_of(address) == family],
                ours,
                _allowed_sources(spec, family, ours, node, errors) if ours else None,
            )
    return list(found.values())


def _ingress_texts(service: Service) -> list[str]:
    balancer = service.status.load_balancer if service.status else None
    return [entry.ip for entry in (balancer and balancer.ingress) or () if entry.ip and entry.ip_mode != "Proxy"]


def proxied_addresses(service: Service) -> list[str]:
    """The load-balancer addresses with `ipMode: Proxy`. Their traffic must reach the load balancer untranslated."""
    balancer = service.status.load_balancer if service.status else None
    texts = [entry.ip or "" for entry in (balancer and balancer.ingress) or () if entry.ip_mode == "Proxy"]
    return [address for text in texts if (address := parse_address(text))]


def is_usable_frontend_address(address: str) -> bool:
    """The unspecified address stands for node ports, and no packet to a loopback one can leave the host."""
    return address not in ("0.0.0.0", "::", "::1") and not address.startswith("127.")


def _addresses(what: str, texts: Iterable[str], errors: list[str]) -> list[str]:
    addresses = []
    for text in texts:
        address = parse_address(text)
        if address is None or not is_usable_frontend_address(address):
            errors.append(f"{what} {text!r} is not a usable address")
        else:
            addresses.append(address)
    return addresses


def _allowed_sources(
    spec: ServiceSpec, family: Family, addresses: list[str], node: NodeView, errors: list[str]
) -> tuple[Network, ...] | None:
    parsed = {text: parse_network(text) for text in spec.load_balancer_source_ranges or ()}
    broken = [text for text, network in parsed.items() if network is None]
    errors += (f"source range {text!r} is not a CIDR, and lets nobody in" for text in broken)
    ranges = merge_networks(filter(None, parsed.values()), family)
    if not ranges:
        # A broken range may have been meant for this family, so its frontends must not fall open.
        return () if broken else None
    if ranges[0].prefixlen == 0:
        return None
    if family in node.addresses and any(ip_address(node.addresses[family]) in network for network in ranges):
        # A host that holds the load balancer's address uses it as the source of its own connections.
        return merge_networks([*ranges, *map(ip_network, addresses)], family)
    return ranges
