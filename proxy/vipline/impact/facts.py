"""The reasons that a tracker can give for its frontends."""

from collections.abc import Mapping, Set
from functools import lru_cache, partial
from typing import Protocol

from vipline.impact.consequences import Facts
from vipline.kube.objects import Key, Pod
from vipline.model import Endpoint, Forward, Frontend, FrontendKey, Origin
from vipline.resolve.candidates import is_terminal, pod_addresses
from vipline.tracker import Tracker, queries


class PlaceholderLookup(Protocol):
    """The addresses and node ports that a review made up, with what each address stands for."""

    addresses: dict[str, str]

    def __contains__(self, key: FrontendKey) -> bool: ...


class TrackerFacts(Facts):
    """`pods` are those whose declared ports are known in full."""

    def __init__(
        self, tracker: Tracker, pods: Mapping[Key, Pod] | None = None, placeholders: PlaceholderLookup | None = None
    ) -> None:
        self._tracker = tracker
        self._placeholders = placeholders
        self._services: Set[str] = set(tracker.services())
        self._served: Set[str] = {frontend.service for frontend in tracker.ruleset.frontends.values()}
        self._reasons = lru_cache(1)(partial(queries.reasons, tracker))
        # Pods on the host's network share an address.
        self._declared: dict[str, set[tuple[str, int | None]]] = {}
        for pod in (known for known in (pods or {}).values() if known.spec and not is_terminal(known)):
            containers = (*(pod.spec.containers or ()), *(pod.spec.init_containers or ())) if pod.spec else ()
            ports = {
                ((port.protocol or "TCP").lower(), port.container_port) for c in containers for port in c.ports or ()
            }
            for address in pod_addresses(pod):
                self._declared.setdefault(address, set()).update(ports)

    def why_left_out(self, frontend: Frontend, origin: Origin, endpoint: Endpoint) -> str | None:
        reasons = self._reasons(frontend.service)[frontend.key]
        candidate = next((candidate for candidate in reasons.candidates if candidate.endpoint == endpoint), None)
        return reasons.pools[origin].reason_against(candidate) if candidate else None

    def why_empty(self, frontend: Frontend) -> str | None:
        reasons = self._reasons(frontend.service)[frontend.key]
        pool = reasons.pools[Origin.POD]
        if pool.endpoints:
            return "this mode cannot serve it"
        if texts := sorted(set(map(pool.reason_against, reasons.candidates))):
            return f"its endpoints are left out: {'; '.join(texts)}"
        return queries.why_no_endpoint(self._tracker, frontend) or "it has no endpoint"

    def why_absent(self, frontend: Frontend) -> str | None:
        if frontend.service not in self._services:
            return "the Service is deleted"
        if frontend.service not in self._served:
            return "it is now headless, an ExternalName, another proxy's, or skipped"
        return None

    def undeclared_ports(self, frontend: Frontend) -> set[int]:
        if not self._declared or not isinstance(frontend.pod, Forward):
            return set()
        declared = ((endpoint, self._declared.get(endpoint.address)) for endpoint in frontend.pod.endpoints)
        return {
            endpoint.port
            for endpoint, ports in declared
            if ports and (frontend.key.protocol, endpoint.port) not in ports
        }

    def declares_ports(self, frontend: Frontend) -> bool:
        return isinstance(frontend.pod, Forward) and any(
            self._declared.get(endpoint.address) for endpoint in frontend.pod.endpoints
        )

    def name(self, address: str) -> str:
        stands_for = self._placeholders and self._placeholders.addresses.get(address)
        return f"placeholder {stands_for}" if stands_for else address

    def is_placeholder(self, key: FrontendKey) -> bool:
        return self._placeholders is not None and key in self._placeholders
