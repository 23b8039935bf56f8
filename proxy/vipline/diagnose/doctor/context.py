"""What the checks share: the Services, the running proxy's state, and where this node's clients are."""

import socket
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_address
from typing import NamedTuple

from vipline.addresses import Family, Network, family_of, parse_address, parse_network
from vipline.backend import TrafficPath
from vipline.config.settings import Settings
from vipline.control.state import ProxyState
from vipline.diagnose.doctor.rules.listing import Listing, list_tables
from vipline.diagnose.doctor.rules.ownership import Ownership, installed_ownership
from vipline.diagnose.traffic.frontends import FrontendMatcher, endpoints_of
from vipline.diagnose.traffic.watch import Traffic
from vipline.kernel import host, routing
from vipline.kernel.routing import Router
from vipline.model import Endpoint, Frontend, Kind, Protocol, one_for_each_range
from vipline.resolve.names import Names
from vipline.tracker import Tracker, queries

# Reserved for documentation, so the route to them is the default one. Nothing is sent to them.
INTERNET_ADDRESS: dict[Family, str] = {4: "192.0.2.77", 6: "2001:db8::77"}


class Client(NamedTuple):
    """A representative client of one origin. A field is None if it is not known."""

    address: str | None
    interface: str | None


@dataclass
class Context:
    """Valid only inside the node's network namespace. The tracker is empty if the Services could not be read."""

    settings: Settings
    path: TrafficPath
    tracker: Tracker
    state: ProxyState | None
    router: Router
    # Whether the mode's backend says which rules are its own.
    has_footprint: bool
    # The one Service to look at, if any. The tracker may then hold little else.
    service: str = ""

    # What this node's clients met while the other checks ran. It is empty until then.
    traffic: Traffic = field(default_factory=Traffic)
    _names: dict[str, dict[Endpoint, Names]] = field(default_factory=dict)

    def names_of(self, service: str, endpoint: Endpoint) -> Names:
        if service not in self._names:
            self._names[service] = queries.endpoint_names(self.tracker, service)
        return self._names[service].get(endpoint, Names())

    @cached_property
    def matcher(self) -> FrontendMatcher:
        return FrontendMatcher(self.tracker.ruleset, self.addresses, self.service)

    @cached_property
    def foreign_tables(self) -> Listing:
        return list_tables(self.ownership)

    @cached_property
    def ownership(self) -> Ownership:
        return installed_ownership(self.settings)

    @cached_property
    def addresses(self) -> frozenset[str]:
        return host.read_addresses()

    @cached_property
    def frontends(self) -> list[Frontend]:
        ours = (
            frontend for frontend in self.tracker.ruleset.frontends.values() if self.service in ("", frontend.service)
        )
        return sorted(one_for_each_range(ours), key=lambda frontend: (frontend.service, frontend.key))

    @cached_property
    def families(self) -> list[Family]:
        """The IP families in which some Service has an endpoint."""
        return sorted({family_of(endpoint.address) for endpoint, _ in self.endpoints})

    @cached_property
    def endpoints(self) -> dict[tuple[Endpoint, Protocol], set[str]]:
        """The endpoints that get new connections, each with its Services."""
        found = defaultdict(set)
        for frontend in self.frontends:
            for endpoint in endpoints_of(frontend):
                found[endpoint, frontend.key.protocol].add(frontend.service)
        return dict(found)

    @cached_property
    def node_addresses(self) -> list[str]:
        """The Node's addresses that this host has."""
        node = self.tracker.node
        listed = node.status.addresses or () if node and node.status else ()
        return [it for entry in listed if (it := parse_address(entry.address or "")) and it in self.addresses]

    @cached_property
    def serves_others(self) -> bool:
        """False for a sidecar, or a host that has Services for its own programs alone."""
        if self.node_addresses:
            return True
        # A Pod has one interface beside loopback.
        is_router = len({address.interface_index for address in host.interface_addresses()}) > 2
        if not self.settings.files:
            return is_router
        kinds = {frontend.kind for frontend in self.frontends}
        is_load_balancer = Kind.EXTERNAL_IP in kinds or Kind.LOAD_BALANCER in kinds
        return is_load_balancer or (is_router and (Kind.NODE_PORT in kinds or bool(self.pod_ranges and self.pods)))

    @cached_property
    def pod_ranges(self) -> list[Network]:
        node = self.tracker.node
        texts = node.spec.pod_cidrs or [node.spec.pod_cidr or ""] if node and node.spec else ()
        return [*filter(None, map(parse_network, texts)), *self.settings.cluster_cidrs]

    @cached_property
    def pods(self) -> list[Client]:
        """A representative Pod for each route to this node's Pods."""
        routes = (
            route
            for pod_range in self.pod_ranges
            for route in routing.read_routes([pod_range.supernet()])
            if route.overlaps(pod_range)
        )
        addresses = [
            str(network[min(2, network.num_addresses - 1)])
            for network in sorted(set(routes), key=lambda route: (route.version, route))
        ]
        if not self.pod_ranges:
            uplinks = {client.interface for client in map(self.external_client, self.families)}
            endpoints = {endpoint.address: self.router.towards(endpoint.address) for endpoint, _ in self.endpoints}
            addresses = [address for address, route in endpoints.items() if route and route.interface not in uplinks]
        found = ((address, self.router.towards(address)) for address in addresses)
        return [Client(address, route.interface) for address, route in found if route and route.is_on_link]

    def external_client(self, family: Family) -> Client:
        """A representative external client: the default gateway, which a firewall is least likely to single out."""
        route = self.router.towards(INTERNET_ADDRESS[family])
        if route is None:
            return Client(None, None)
        is_usable = route.gateway and not ip_address(route.gateway).is_link_local
        return Client(route.gateway if is_usable else None, route.interface)

    def interfaces_with(self, address: str) -> list[str]:
        return [
            socket.if_indextoname(assigned.interface_index)
            for assigned in host.interface_addresses()
            if assigned.address == address
        ]


def ready_endpoints(tracker: Tracker, service: str) -> set[tuple[Endpoint, Protocol]]:
    """The Service's endpoints in this node's pools, including ejected ones."""
    reasons = queries.reasons(tracker, service).items() if tracker.find_service(service) else ()
    pools = ((key, pool) for key, port in reasons for pool in port.pools.values() if pool.basis != "terminating")
    return {(endpoint, key.protocol) for key, pool in pools for endpoint in (*pool.endpoints, *pool.ejected)}
