"""Which Service wins when several ask for one address and port: what the cluster allocated beats what a user typed."""

from collections.abc import Mapping
from typing import NamedTuple

from vipline.addresses import Family, family_of
from vipline.kube.objects import Node, Service
from vipline.model import FamilyRules, Frontend, HealthCheck, HostFacts, Kind, Problem
from vipline.resolve.node import listed_addresses

_KIND_RANKS = {Kind.CLUSTER_IP: 0, Kind.NODE_PORT: 1, Kind.LOAD_BALANCER: 1, Kind.EXTERNAL_IP: 2}


def creation_time(service: Service | None) -> str:
    """RFC 3339 times in UTC sort as text. A Service without one has not been created yet, so it sorts last."""
    return (service and service.metadata.creation_timestamp) or "~"


def rank(claim: Frontend | HealthCheck, service: Service | None) -> tuple[int, bool, str, str]:
    """The lowest wins: ClusterIP, load balancer, externalIP. Then a listed port beats a range's, then age and name."""
    if isinstance(claim, HealthCheck):
        return 0, False, creation_time(service), claim.service
    return _KIND_RANKS[claim.kind], not claim.is_listed, creation_time(service), claim.service


class NodePortAddresses(NamedTuple):
    """Where node ports answer. A frontend with one of these addresses would be matched before the node port."""

    # In the Node's status.
    of_node: frozenset[str] = frozenset()
    # Those, and the host's other addresses, such as virtual IPs.
    of_host: frozenset[str] = frozenset()

    def give_precedence_over(self, frontend: Frontend) -> bool:
        """Whether another Service's node port of the same number is to win over this frontend."""
        if frontend.kind is Kind.LOAD_BALANCER and frontend.is_listed:
            # A load balancer's own address stays its own, also on the host that announces it.
            return frontend.key.address in self.of_node
        return frontend.kind is not Kind.CLUSTER_IP and frontend.key.address in self.of_host


def node_port_addresses(
    families: Mapping[Family, FamilyRules], host: HostFacts, node: Node | None
) -> NodePortAddresses:
    of_node = set(listed_addresses(node))
    answering = frozenset(
        address
        for address in host.addresses | of_node
        if (rules := families.get(family_of(address))) and rules.has_node_ports_on(address)
    )
    return NodePortAddresses(answering & of_node, answering)


def conflict(loser: Frontend | HealthCheck, winner: str) -> Problem:
    if isinstance(loser, Frontend) and not loser.is_listed:
        return Problem(loser.service, "conflict", f"some of {loser.label} belongs to {winner}")
    claimed = loser.key if isinstance(loser, Frontend) else f"health check port {loser.port}"
    return Problem(loser.service, "conflict", f"{claimed} belongs to {winner}")
