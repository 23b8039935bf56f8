"""What becomes of a connection that belongs to no frontend. Only the Services' own addresses are blocked."""

from collections.abc import Iterable, Set
from ipaddress import ip_address

from vipline.addresses import Network, parse_address
from vipline.kube.objects import Service
from vipline.model import Block, Forward, Frontend, FrontendKey, HostFacts, Kind, Ruleset

# The endpoints of this Service are the API servers.
API_SERVICE = "default", "kubernetes"


def other_proxy_addresses(service: Service) -> tuple[str, ...]:
    if not service.metadata.is_hidden or service.spec is None:
        return ()
    return tuple(filter(None, map(parse_address, service.spec.cluster_ips or (service.spec.cluster_ip or "",))))


def spared_addresses(
    ranges: Iterable[Network],
    host: HostFacts,
    api_addresses: Set[str],
    api_frontends: Iterable[Frontend],
    other_proxy_ips: Iterable[str],
) -> frozenset[str]:
    """The addresses in the ServiceCIDRs that are known to be somebody else's."""
    pools = (frontend.node for frontend in api_frontends if isinstance(frontend.node, Forward))
    hosts = {*host.addresses, *api_addresses, *(endpoint.address for pool in pools for endpoint in pool.endpoints)}
    return frozenset(other_proxy_ips).union(
        address for network in ranges for address in hosts if ip_address(address) in network
    )


def outcome_without_frontend(ruleset: Ruleset, key: FrontendKey, host_addresses: Set[str]) -> tuple[Block | None, str]:
    """The block, or None if the connection passes, and the reason. Backends derive the same from the `Ruleset`."""
    if key.address not in host_addresses:
        for frontend in ruleset.frontends.values():
            if frontend.kind is Kind.CLUSTER_IP and frontend.key.address == key.address:
                return Block.REJECT, f"Service {frontend.service} has no such port"
        rules = ruleset.families.get(key.family)
        if rules and rules.service_cidrs and ruleset.is_for_services(key.address):
            return Block.DROP, "an unused address of a ServiceCIDR"
    return None, "routed as if there were no proxy"
