"""From a stream of objects to the frontends that changed."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Set
from types import MappingProxyType
from typing import Any

from msgspec import Struct

from vipline.addresses import Family, Network
from vipline.capabilities import Capabilities
from vipline.config.settings import Settings
from vipline.kube.objects import TRIGGER_TIME, EndpointSlice, Key, Node, Object, Service, ServiceCIDR, key_of, parse_key
from vipline.model import Change, Frontend, FrontendKey, HealthCheck, HostFacts, Problem, Ruleset
from vipline.resolve import claims, unowned
from vipline.resolve.annotations import Check
from vipline.resolve.cache import ResolutionCache
from vipline.resolve.health import Probes, Unhealthy
from vipline.resolve.node import family_rules, is_eligible, missing_node_warning, service_ranges, view_node
from vipline.resolve.quota import NO_QUOTA, QuotaRequest
from vipline.resolve.service import Resolution, resolve
from vipline.resolve.support import Refusal, Unsupported, without_unsupported
from vipline.tracker.claims import ServiceClaims, Settled
from vipline.tracker.quotas import Quotas
from vipline.tracker.store import Store

_EMPTY = Resolution()
_MAX_TRIGGER_TIMES = 10_000


class Delta(Struct, frozen=True):
    changes: Sequence[Change]
    health_checks: Mapping[int, HealthCheck | None]
    new_problems: Sequence[Problem]
    trigger_times: Sequence[tuple[Family, str]]
    probes: Mapping[str, Probes | None]


class Tracker:
    """A source's `Sink`. What it hands out depends on the objects that it holds, not on their history.

    It stores, joins and marks dirty, and leaves every decision to `vipline.resolve`. `collect` replaces `ruleset`.
    """

    def __init__(
        self, settings: Settings, capabilities: Capabilities, unsupported: Unsupported = lambda _: None
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.event_counts: Counter[str] = Counter()
        self.pending_counts: Counter[str] = Counter()
        # Some of the slices that the last `collect` took in, before and after their change.
        self.collected_slices: Sequence[EndpointSlice] = ()
        self._settings = settings
        self._capabilities = capabilities
        self._unsupported = unsupported
        self.store = Store(settings.node_name)
        self._resolutions: dict[Key, Resolution] = {}
        self._claims = ServiceClaims(self._rank)
        self.quotas = Quotas(settings)
        self._problems: dict[Hashable, list[Problem]] = {}
        self._new_problems: list[Problem] = []
        self._trigger_times: list[tuple[Family, str]] = []
        self._changed_probes: dict[str, Probes | None] = {}
        self._other_proxy_ips: dict[Key, tuple[str, ...]] = {}
        self._spared: frozenset[str] | None = None  # None until `collect` has recomputed them.
        self.view = view_node(settings, capabilities, HostFacts(), None)
        self._resolution_cache = ResolutionCache(self.view)
        self._update_node()
        self.ruleset = Ruleset(self._families, self._claims.frontends.winners)

    def put(self, obj: Object) -> None:
        namespace, name = key_of(obj)
        # Thousands of keys have one namespace, and a Service's name is also in the index of slices.
        key = sys.intern(namespace), sys.intern(name) if isinstance(obj, Service) else name
        if self._write(type(obj), key, obj) and isinstance(obj, EndpointSlice):
            time = obj.metadata.annotations.get(TRIGGER_TIME) if obj.metadata.annotations else None
            if isinstance(time, str) and len(self._trigger_times) < _MAX_TRIGGER_TIMES:
                self._trigger_times.append((6 if obj.address_type == "IPv6" else 4, time))

    def holds(self, obj: Object) -> bool:
        return self.store.by_kind[type(obj)].get(key_of(obj)) == obj

    def delete(self, kind: type[Object], key: Key) -> None:
        self._write(kind, key, None)

    def retain(self, kind: type[Object], keys: Collection[Key]) -> None:
        for key in self.store.by_kind[kind].keys() - keys:
            self._write(kind, key, None)

    def _write(self, kind: type[Object], key: Key, obj: Object | None) -> bool:
        self.event_counts[kind.kind] += 1
        if not self.store.write(kind, key, obj):
            return False
        self.pending_counts[kind.kind] += 1
        if kind is ServiceCIDR or (kind is Node and key == self.store.node_key):
            self._update_node()
        self.on_change()
        return True

    def set_host(self, host: HostFacts) -> None:
        if host != self.store.host:
            self.store.host = host
            self._update_node()
            self.on_change()

    def set_unhealthy(self, service: str, unhealthy: Unhealthy) -> None:
        key = parse_key(service)
        if unhealthy != self.store.unhealthy.pop(key, {}):
            self.store.dirty.add(key)
            self.on_change()
        if unhealthy:
            self.store.unhealthy[key] = unhealthy

    def set_api_addresses(self, addresses: Set[str]) -> None:
        if addresses != self.store.api_addresses:
            self.store.api_addresses = frozenset(addresses)
            self._spared = None
            self.on_change()

    def _update_node(self) -> None:
        host = self.store.host or HostFacts()
        ranges = service_ranges(self.store.service_cidrs.values())
        # The host watcher reads the routes inside these ranges.
        self.route_ranges: tuple[Network, ...] = ranges
        self.node_warning = missing_node_warning(self._settings, self._capabilities, self.node)
        self._spared = None
        self._families = MappingProxyType(family_rules(self._settings, self._capabilities, host, self.node, ranges))
        self._claims.set_node_port_addresses(claims.node_port_addresses(self._families, host, self.node))
        view = view_node(self._settings, self._capabilities, host, self.node)
        if view != self.view:
            self.view = view
            self._resolution_cache = ResolutionCache(view)
            self.store.dirty.update(self.store.services)

    def refuse(self, keys: Iterable[FrontendKey], reason: str) -> None:
        """Leave out frontends that the kernel will not take, until they change or `retry_refused` is called."""
        for key in keys:
            if frontend := self._claims.frontends.winners.get(key):
                self.store.refused[key] = Refusal(frontend, reason)
                self.store.dirty.add(parse_key(frontend.service))

    def retry_refused(self) -> None:
        self.store.dirty.update(parse_key(refusal.frontend.service) for refusal in self.store.refused.values())
        if self.store.refused:
            self.store.refused.clear()
            self.on_change()

    def resolve_some(self, limit: int) -> bool:
        """Resolve up to `limit` dirty Services ahead of `collect`. Returns whether any are left."""
        dirty = self.store.dirty
        for _ in range(min(limit, len(dirty))):
            self._resolve(dirty.pop())
        if not dirty:
            dirty.update(self.quotas.settle())
        return bool(dirty)

    def collect(self) -> Delta:
        """All that changed since the last call."""
        while self.resolve_some(len(self.store.dirty)):
            pass
        self.store.dirty.clear()  # An empty set keeps its size until it is cleared.
        self.pending_counts.clear()
        self.collected_slices = tuple(self.store.written_slices)
        self.store.written_slices.clear()
        frontends, checks = self._claims.settle()
        self._report_conflicts(frontends)
        self._report_conflicts(checks)
        changes = [Change(result.old, result.new) for result in frontends if result.old != result.new]
        health_checks = {result.key: result.new for result in checks if result.old != result.new}
        ports = frozenset(self._claims.health_checks.winners) if health_checks else self.ruleset.health_check_ports
        if self._spared is None:
            self._spared = self._spared_addresses()
        self.ruleset = Ruleset(
            self._families, self._claims.frontends.winners, ports, self.store.host, self.route_ranges, self._spared
        )
        new_problems = list(dict.fromkeys(self._new_problems))  # The ports of a range share theirs.
        delta = Delta(changes, health_checks, new_problems, self._trigger_times, self._changed_probes)
        self._new_problems = []
        self._trigger_times = []
        self._changed_probes = {}
        if self.quotas.end_batch():
            self.on_change()
        return delta

    def _resolve(self, key: Key) -> None:
        service = self.store.services.get(key)
        slices = self.store.join(key, service)
        new = _EMPTY
        quota = self.quotas.allotted.get(key, NO_QUOTA)
        name = "/".join(key)
        if service:
            unhealthy = self.store.unhealthy.get(key, {})
            cached = None if unhealthy or self.store.pods else self._resolution_cache.resolve(name, service, slices)
            new = cached or resolve(service, slices, self.view, self.store.pods, unhealthy, quota)
        self.quotas.request(key, QuotaRequest(claims.creation_time(service), new.cost) if new.cost else None)
        if new.cost and new.cost != quota.cost:
            return  # The Service is resolved again once its new request has been answered.
        old = self._resolutions.pop(key, _EMPTY)
        if service:
            new = self._resolutions[key] = without_unsupported(new, self._unsupported, self.store.refused)
        theirs = unowned.other_proxy_addresses(service) if service else ()
        if theirs != self._other_proxy_ips.pop(key, ()) or key == unowned.API_SERVICE:
            self._spared = None
        if theirs:
            self._other_proxy_ips[key] = theirs
        self._claims.replace(name, old, new)
        if old.probes != new.probes:
            self._changed_probes[name] = new.probes
        if old.problems or new.problems:
            self._report(key, list(new.problems))

    def _spared_addresses(self) -> frozenset[str]:
        api_frontends = self._resolutions.get(unowned.API_SERVICE, _EMPTY).frontends
        theirs = (address for addresses in self._other_proxy_ips.values() for address in addresses)
        host = self.store.host or HostFacts()
        return unowned.spared_addresses(self.route_ranges, host, self.store.api_addresses, api_frontends, theirs)

    def _rank(self, claim: Frontend | HealthCheck) -> tuple[int, bool, str, str]:
        return claims.rank(claim, self.store.services.get(parse_key(claim.service)))

    def _report_conflicts(self, settled: Iterable[Settled[Any, Any]]) -> None:
        for result in settled:
            if result.losers or result.key in self._problems:
                self._report(result.key, [claims.conflict(loser, winner) for loser, winner in result.losers])

    def _report(self, subject: Hashable, problems: list[Problem]) -> None:
        known = set(self._problems.pop(subject, ()))
        self._new_problems += (problem for problem in problems if problem not in known)
        if problems:
            self._problems[subject] = problems

    @property
    def node(self) -> Node | None:
        return self.store.nodes.get(self.store.node_key)

    @property
    def node_eligible(self) -> bool:
        return is_eligible(self._settings, self.node)

    def problems(self) -> list[Problem]:
        return sorted({problem for problems in self._problems.values() for problem in problems})

    def claimants(self, key: FrontendKey) -> list[str]:
        """The Services that ask for this address and port."""
        return self._claims.frontends.claimants(key)

    def rivals(self, key: Key) -> list[str]:
        """The Services that ask for any address or port that this one does."""
        return self._claims.rivals(self._resolutions.get(key, _EMPTY))

    def services(self) -> list[str]:
        return sorted(map("/".join, self.store.services))

    @property
    def service_count(self) -> int:
        return len(self.store.services)

    def find_service(self, service: str) -> Service | None:
        return self.store.services.get(parse_key(service))

    def find_node(self, name: str) -> Node | None:
        return self.store.nodes.get(("", name))

    def probes(self, service: str) -> Probes | None:
        return self._resolutions.get(parse_key(service), _EMPTY).probes

    def check(self, service: str) -> Check | None:
        return self._resolutions.get(parse_key(service), _EMPTY).check
