"""Matching packets and conntrack entries to frontends."""

from collections.abc import Set
from functools import lru_cache

from vipline.addresses import unpack
from vipline.model import Endpoint, Forward, Frontend, FrontendKey, Origin, Protocol, Ruleset, match_frontend

_CACHED_DESTINATIONS = 1 << 16


class FrontendMatcher:
    """Finds the frontends of one Service or, with an empty `service`, of all."""

    def __init__(self, ruleset: Ruleset, host_addresses: Set[str], service: str = "") -> None:
        self.ruleset = ruleset
        self.host_addresses = host_addresses
        self.service = service
        self.frontends = [frontend for frontend in ruleset.frontends.values() if service in ("", frontend.service)]
        self.match_packed = lru_cache(_CACHED_DESTINATIONS)(self._match_packed)

    def match(self, destination: FrontendKey) -> Frontend | None:
        rules = self.ruleset.families.get(destination.family)
        is_local = destination.address in self.host_addresses
        has_node_ports = rules is not None and is_local and rules.has_node_ports_on(destination.address)
        frontend = match_frontend(self.ruleset.frontends, destination, has_node_ports=has_node_ports)
        return frontend if frontend and self.service in ("", frontend.service) else None

    def _match_packed(self, address: bytes, protocol: Protocol, port: int) -> Frontend | None:
        return self.match(FrontendKey(unpack(address), protocol, port))


def endpoints_of(frontend: Frontend) -> set[Endpoint]:
    """The endpoints that get new connections from any origin."""
    outcomes = map(frontend.outcome, Origin)
    return {endpoint for outcome in outcomes if isinstance(outcome, Forward) for endpoint in outcome.endpoints}


def at_listed_port(endpoint: Endpoint, frontend: Frontend) -> Endpoint:
    """Reports count all ports of a range as the one that the Service lists."""
    if frontend.port_range is None:
        return endpoint
    return Endpoint(endpoint.address, endpoint.port - frontend.key.port + frontend.port_range.listed)
