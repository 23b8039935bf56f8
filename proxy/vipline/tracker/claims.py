"""The claims of Services on frontends and health check ports. `vipline.resolve.claims` says which claim wins."""

from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from vipline.model import NODE_PORT_ADDRESS, Frontend, FrontendKey, HealthCheck, Kind
from vipline.resolve.claims import NodePortAddresses
from vipline.resolve.service import Resolution
from vipline.tracker.index import Index
from vipline.tracker.versioned import Versioned

K = TypeVar("K")
V = TypeVar("V", Frontend, HealthCheck)

_CLUSTER_IP = Kind.CLUSTER_IP
_EXTERNAL_KINDS = Kind.EXTERNAL_IP, Kind.LOAD_BALANCER


class Settled(Struct, Generic[K, V], gc=False):
    key: K
    old: V | None
    new: V | None
    # Each with the Service that it lost to.
    losers: Sequence[tuple[V, str]]


class Claims(Generic[K, V]):
    """The claim with the lowest `rank` wins, unless `reserved_for` names a Service that it must yield to."""

    def __init__(self, rank: Callable[[V], Any], reserved_for: Callable[[V], str | None] = lambda _: None) -> None:
        self.winners: Versioned[K, V] = Versioned()
        self.touched: set[K] = set()
        self._rank: Callable[[V], Any] = rank
        self._reserved_for: Callable[[V], str | None] = reserved_for
        # The claims by Service, only for keys that have a loser or have been touched since `settle`.
        self._claims: dict[K, dict[str, V]] = {}
        # Claims on new keys that nothing has contested since `settle`. At a start, these are nearly all.
        self._uncontested: dict[K, V] = {}

    def touch(self, key: K) -> dict[str, V]:
        """Have the next `settle` choose this key's winner again. Returns the key's claims, by Service."""
        self.touched.add(key)
        claims = self._claims.get(key)
        if claims is None:
            winner = self.winners.get(key) or self._uncontested.pop(key, None)
            claims = self._claims[key] = {winner.service: winner} if winner else {}
        return claims

    def claimants(self, key: K) -> list[str]:
        if key in self._claims:
            return list(self._claims[key])
        only = self.winners.get(key) or self._uncontested.get(key)
        return [only.service] if only else []

    def claim(self, key: K, value: V) -> None:
        self.touch(key)[value.service] = value

    def claim_unreserved(self, key: K, value: V) -> None:
        """A quicker `claim`, for a value that `reserved_for` never names an owner for."""
        if key in self._uncontested or key in self._claims or key in self.winners:
            self.claim(key, value)
        else:
            self._uncontested[key] = value

    def withdraw(self, key: K, value: V) -> None:
        del self.touch(key)[value.service]

    def settle(self) -> list[Settled[K, V]]:
        """Choose a winner for each key that has been touched since the last call, and replace `winners`."""
        settled = [self._choose(key) for key in self.touched]
        self.touched = set()
        for result in settled:
            if not result.losers:
                del self._claims[result.key]
        if len(settled) > len(self._claims):
            self._claims = dict(self._claims)  # A dict never releases the memory of deleted keys.
        settled += [Settled(key, None, value, ()) for key, value in self._uncontested.items()]
        self._uncontested = {}
        if changed := {result.key: result.new for result in settled if result.old is not result.new}:
            self.winners = self.winners.updated(changed)
        return settled

    def _choose(self, key: K) -> Settled[K, V]:
        claims = self._claims[key].values()
        winner: V | None = None
        losers: list[tuple[V, str]] = []
        for claim in sorted(claims, key=self._rank) if len(claims) > 1 else claims:
            if owner := self._reserved_for(claim) or (winner and winner.service):
                losers.append((claim, owner))
            else:
                winner = claim
        return Settled(key, self.winners.get(key), winner, losers)


class ServiceClaims:
    """Frontends and health check ports together, since a claim on one key can decide the winner of another."""

    def __init__(self, rank: Callable[[Frontend | HealthCheck], Any]) -> None:
        self.frontends: Claims[FrontendKey, Frontend] = Claims(rank, self._reserved_for)
        self.health_checks: Claims[int, HealthCheck] = Claims(rank)
        self._node_port_addresses = NodePortAddresses()
        # The claimed external and load-balancer keys, by the node port that has their protocol and port.
        self._external_keys: Index[FrontendKey, FrontendKey] = Index()
        self._reservations: Index[FrontendKey, str] = Index()

    def replace(self, service: str, old: Resolution, new: Resolution) -> None:
        for frontend in old.frontends:
            self.frontends.withdraw(frontend.key, frontend)
            if frontend.kind in _EXTERNAL_KINDS and not self.frontends.claimants(frontend.key):
                self._external_keys.discard(frontend.key.as_node_port(), frontend.key)
        for frontend in new.frontends:
            if frontend.kind is _CLUSTER_IP:
                self.frontends.claim_unreserved(frontend.key, frontend)
                continue
            self.frontends.claim(frontend.key, frontend)
            if frontend.kind in _EXTERNAL_KINDS:
                self._external_keys.add(frontend.key.as_node_port(), frontend.key)
        if old.health_check:
            self.health_checks.withdraw(old.health_check.port, old.health_check)
        if new.health_check:
            self.health_checks.claim(new.health_check.port, new.health_check)
        for key in old.reserved:
            self._reservations.discard(key, service)
            self.frontends.touch(key)
        for key in new.reserved:
            self._reservations.add(key, service)
            self.frontends.touch(key)

    def set_node_port_addresses(self, addresses: NodePortAddresses) -> None:
        before = self._node_port_addresses
        self._node_port_addresses = addresses
        if changed := (before.of_node ^ addresses.of_node) | (before.of_host ^ addresses.of_host):
            for node_port in self._external_keys.keys():  # noqa: SIM118 (it is no dict)
                for key in self._external_keys[node_port]:
                    if key.address in changed:
                        self.frontends.touch(key)

    def settle(self) -> tuple[list[Settled[FrontendKey, Frontend]], list[Settled[int, HealthCheck]]]:
        node_ports = [key for key in self.frontends.touched if key.is_node_port]
        for port in self.health_checks.touched:
            node_ports += (FrontendKey(address, "tcp", port) for address in NODE_PORT_ADDRESS.values())
        for node_port in node_ports:
            for key in self._external_keys[node_port]:
                if key.address in self._node_port_addresses.of_host:
                    self.frontends.touch(key)
        return self.frontends.settle(), self.health_checks.settle()

    def rivals(self, resolution: Resolution) -> list[str]:
        """The Services whose claims can decide whether this one's win."""
        rivals = self.health_checks.claimants(resolution.health_check.port) if resolution.health_check else []
        for frontend in resolution.frontends:
            rivals += self.frontends.claimants(frontend.key) + self._allocated_to(frontend)
        return rivals

    def _allocated_to(self, frontend: Frontend) -> list[str]:
        """The Services that the cluster has given this address and port to, though they do not claim this key."""
        if frontend.kind not in _EXTERNAL_KINDS:
            return []
        key = frontend.key
        owners = list(self._reservations[key]) if frontend.kind is Kind.EXTERNAL_IP else []
        if self._node_port_addresses.give_precedence_over(frontend):
            owners += self.frontends.claimants(key.as_node_port())
            owners += self.health_checks.claimants(key.port) if key.protocol == "tcp" else ()
        return owners

    def _reserved_for(self, frontend: Frontend) -> str | None:
        owners = self._allocated_to(frontend)
        return min(owners) if owners and frontend.service not in owners else None
