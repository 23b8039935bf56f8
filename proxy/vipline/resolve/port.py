"""The policy for one port of a Service, in one family: what each origin gets at each of its addresses."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from msgspec.structs import replace

from vipline.addresses import family_of
from vipline.kube.objects import ServicePort, ServiceSpec
from vipline.model import (
    NODE_PORT_ADDRESS,
    Affinity,
    Block,
    Endpoint,
    Forward,
    Frontend,
    FrontendKey,
    Kind,
    Origin,
    Outcome,
    Protocol,
)
from vipline.resolve.annotations import Balancing, Check
from vipline.resolve.candidates import Candidate
from vipline.resolve.exposure import Exposure
from vipline.resolve.health import PortEndpoints, Probes, Unhealthy, is_eviction, verdicts_on
from vipline.resolve.names import Names
from vipline.resolve.node import NodeView
from vipline.resolve.pools import Pool, Scope, cluster_pool, local_pool
from vipline.resolve.shares import balance

PROTOCOLS: Mapping[str, Protocol] = {"TCP": "tcp", "UDP": "udp", "SCTP": "sctp"}
_DEFAULT_AFFINITY_SECONDS = 10800
_MAX_AFFINITY_SECONDS = 86400
_NO_VERDICTS: Unhealthy = {}


class Reasons(NamedTuple):
    """Why a frontend has its outcomes, for `explain`."""

    policy: str
    pools: Mapping[Origin, Pool]
    candidates: Sequence[Candidate]


class PortPolicy:
    """Readiness, `Local` policies and hints choose the pools. `apply_health` and `balance` then narrow them."""

    def __init__(
        self,
        service: str,
        spec: ServiceSpec,
        port: ServicePort,
        exposure: Exposure,
        candidates: Sequence[Candidate],
        node: NodeView,
        balancing: Balancing,
    ) -> None:
        self._service = service
        self._spec = spec
        self._port = port
        self._exposure = exposure
        self._candidates = candidates
        self._node = node
        self._balancing = balancing
        self._protocol = PROTOCOLS[port.protocol or "TCP"]
        is_external = bool(port.node_port or exposure.load_balancer_ips or exposure.external_ips)
        self._internal: Scope = "Local" if spec.internal_traffic_policy == "Local" else "Cluster"
        self._external: Scope = "Local" if spec.external_traffic_policy == "Local" else "Cluster"
        cluster = cluster_pool(candidates, node)
        self._has_endpoints = bool(cluster.endpoints)
        # The pools that some frontend of the port uses.
        self._pools: dict[Scope, Pool] = {"Cluster": cluster} if is_external or self._internal == "Cluster" else {}
        if self._internal == "Local" or (is_external and self._external == "Local"):
            self._pools["Local"] = local_pool(candidates)
        self.ejected: Set[Endpoint] = frozenset()
        self.verdicts: Unhealthy = _NO_VERDICTS
        # Those of the verdicts that may move sticky clients and open flows.
        self.evictions: Unhealthy = _NO_VERDICTS

    @property
    def _is_sticky(self) -> bool:
        return self._spec.session_affinity == "ClientIP" or self._balancing.is_hashed

    def endpoints(self) -> PortEndpoints:
        return PortEndpoints(
            self._protocol, tuple({endpoint for pool in self._pools.values() for endpoint in pool.endpoints})
        )

    def named(self, endpoint: Endpoint) -> str:
        found = self._candidates[bisect_left(self._candidates, endpoint, key=lambda candidate: candidate.endpoint)]
        return Names(found.pod_name or None, found.node or None).after(endpoint)

    def apply_health(self, check: Check, probes: Probes | None, unhealthy: Unhealthy) -> None:
        """Apply the health verdicts. That may widen the pool beyond its topology hints, which needs more probes."""
        offered = PortEndpoints(self._protocol, tuple(candidate.endpoint for candidate in self._candidates))
        self.verdicts = verdicts_on(offered, check, probes, unhealthy)
        self.evictions = {
            endpoint: verdict for endpoint, verdict in self.verdicts.items() if is_eviction(verdict, check)
        }
        if "Cluster" in self._pools:
            usable = ("suspect", "refusing") if self._is_sticky else ("suspect",)
            unusable = {endpoint for endpoint, verdict in self.verdicts.items() if verdict.state not in usable}
            self._pools["Cluster"] = cluster_pool(self._candidates, self._node, unusable)

    def balance(self, warnings: list[str]) -> None:
        # Do not steer in a sticky pool: removing an endpoint would move its clients permanently.
        verdicts = self.evictions if self._is_sticky else self.verdicts
        for scope, chosen in self._pools.items():
            pool = balance(chosen, self._candidates, self._balancing, verdicts, warnings)
            if steered := tuple(endpoint for endpoint in pool.ejected if endpoint not in self.evictions):
                pool = replace(pool, steered=steered)
            self._pools[scope] = pool
            if pool.weights and not self._node.capabilities.supports_weights:
                warnings.append(
                    "this mode cannot weigh endpoints: all get the same share, but those of weight 0 get none"
                )
        self.ejected = {endpoint for pool in self._pools.values() for endpoint in pool.ejected}

    def frontends(self, unhealthy: Unhealthy) -> Iterator[Frontend]:
        exposure = self._exposure
        protocol = self._protocol
        number = self._port.port or 0
        name = self._port.name or ""
        lingering = self._lingering() if protocol == "sctp" else ()
        dead = self._dead_addresses(unhealthy) if unhealthy and protocol == "tcp" else ()
        for_flows = self._serving(), lingering, dead
        key = FrontendKey(exposure.cluster_ip, protocol, number)
        yield Frontend(key, Kind.CLUSTER_IP, self._service, name, *self._internal_outcomes(), None, *for_flows)

        # A load balancer comes first, so that its ranges hold if its address is an externalIP as well.
        external = [(Kind.LOAD_BALANCER, address, number) for address in exposure.load_balancer_ips]
        external += [(Kind.EXTERNAL_IP, address, number) for address in exposure.external_ips]
        if self._port.node_port:
            external.append((Kind.NODE_PORT, NODE_PORT_ADDRESS[exposure.family], self._port.node_port))
        if external:
            outcomes = self._external_outcomes()
            for kind, address, port in external:
                sources = exposure.load_balancer_sources if kind is Kind.LOAD_BALANCER else None
                key = FrontendKey(address, protocol, port)
                yield Frontend(key, kind, self._service, name, *outcomes, sources, *for_flows)

    def _serving(self) -> tuple[Endpoint, ...]:
        """The endpoints that open flows may stay with. If they equal the pool, its tuple is reused to save memory."""
        serving = [candidate.endpoint for candidate in self._candidates if candidate.serving or candidate.ready]
        if self.ejected:
            gone = self.ejected - set(self.endpoints().endpoints)
            if self._protocol == "tcp":  # Only handshakes are at stake, and a refused one has ended already.
                gone = {endpoint for endpoint in gone if self.verdicts[endpoint].state != "refusing"}
            else:  # Where it may be only our probes that do not get through, open flows stay.
                gone = {
                    endpoint
                    for endpoint in gone
                    if endpoint in self.evictions and self.verdicts[endpoint].state in ("failing", "dead")
                }
            serving = [endpoint for endpoint in serving if endpoint not in gone]
        pool = self._pools[self._internal].endpoints
        return pool if len(serving) == len(pool) else tuple(serving)

    def _dead_addresses(self, unhealthy: Unhealthy) -> tuple[str, ...]:
        """The addresses whose connections are to be reset. None while a client could only return to a dead one."""
        check = self._balancing.check
        in_use = self.endpoints().endpoints
        if not check or not check.evicts or (in_use and all(endpoint in self.evictions for endpoint in in_use)):
            return ()
        dead = {endpoint.address for endpoint, verdict in unhealthy.items() if verdict.ends_connections}
        dead -= {endpoint.address for endpoint in in_use}
        return tuple(sorted(address for address in dead if family_of(address) == self._exposure.family))

    def _lingering(self) -> tuple[Endpoint, ...]:
        return tuple(
            candidate.endpoint
            for candidate in self._candidates
            if not (candidate.serving or candidate.ready or candidate.terminal)
        )

    def reasons(self, kind: Kind) -> Reasons:
        if kind is Kind.CLUSTER_IP:
            pools = dict.fromkeys(Origin, self._pools[self._internal])
            return Reasons(f"internalTrafficPolicy: {self._internal}", pools, self._candidates)
        pools = dict.fromkeys(Origin, self._pools["Cluster"]) | {Origin.OUTSIDE: self._pools[self._external]}
        return Reasons(f"externalTrafficPolicy: {self._external}", pools, self._candidates)

    def _internal_outcomes(self) -> tuple[Outcome, Outcome, Outcome]:
        from_pod = self._outcome(self._internal, self._node.masquerade_all)
        detects_pods = self._exposure.family in self._node.detects_pods
        from_elsewhere = self._outcome(self._internal, True) if detects_pods else from_pod
        return from_pod, from_elsewhere, from_elsewhere

    def _external_outcomes(self) -> tuple[Outcome, Outcome, Outcome]:
        masqueraded = self._outcome("Cluster", True)
        if self._external == "Cluster":
            return masqueraded, masqueraded, masqueraded
        return self._outcome("Cluster", False), masqueraded, self._outcome("Local", False)

    def _outcome(self, scope: Scope, masquerade: bool) -> Outcome:
        pool = self._pools[scope]
        balancing = self._balancing
        capabilities = self._node.capabilities
        if not pool.endpoints:
            return Block.DROP if self._has_endpoints else Block.REJECT
        check = balancing.check
        is_tcp = self._protocol == "tcp"
        is_monitored = check is not None and self._protocol != "sctp" and capabilities.notices_unanswered
        # A pool of one needs retries if it has just lost a failing endpoint, or may soon widen beyond its hints.
        has_choice = len(pool.endpoints) > 1 or bool(pool.ejected) or pool.basis in ("node hints", "zone hints")
        retries = is_monitored and is_tcp and has_choice and self._node.fails_over and capabilities.retries_connections
        return Forward(
            pool.endpoints,
            masquerade,
            self._affinity(scope),
            pool.weights if capabilities.supports_weights else (),
            balancing.scheduler,
            pool.drained,
            is_monitored,
            pool.hashing,
            retries=retries,
            failing=tuple([endpoint for endpoint in pool.endpoints if endpoint in self.verdicts])
            if retries and self.verdicts
            else (),
            monitors_data=is_monitored and is_tcp and check is not None and check.evicts,
        )

    def _affinity(self, scope: Scope) -> Affinity | None:
        if self._spec.session_affinity != "ClientIP":
            return None
        config = self._spec.session_affinity_config
        seconds = (config.client_ip.timeout_seconds or 0) if config and config.client_ip else 0
        seconds = min(seconds, _MAX_AFFINITY_SECONDS) if seconds > 0 else _DEFAULT_AFFINITY_SECONDS
        # The names are quoted, so that no two Services can spell the same group.
        return Affinity(f"{self._service!r} {self._port.name or ''!r} {self._protocol} {scope}", seconds)
