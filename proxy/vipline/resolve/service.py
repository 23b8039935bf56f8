"""From one Service and its slices to its frontends."""

from collections.abc import Iterator, Mapping, Sequence, Set

from msgspec import Struct

from vipline.addresses import FAMILIES, Family
from vipline.kube.objects import EndpointSlice, Key, Pod, Service, ServicePort, ServiceSpec, key_of
from vipline.model import Frontend, FrontendKey, HealthCheck, Problem, Scheduler
from vipline.resolve.annotations import DEFAULT_WEIGHT, Balancing, Check, read_balancing, read_weight
from vipline.resolve.candidates import Candidate, PortKey, gather
from vipline.resolve.exposure import Exposure, exposures, proxied_addresses
from vipline.resolve.health import Probes, Unhealthy, probes_for, why_it_stays
from vipline.resolve.mistakes import unmatched_names
from vipline.resolve.node import NodeView
from vipline.resolve.port import PROTOCOLS, PortPolicy, Reasons
from vipline.resolve.probe_targets import restricted_addresses
from vipline.resolve.quota import NO_QUOTA, Quota
from vipline.resolve.ranges import read_ranges
from vipline.resolve.shares import name_for_hashes, with_drains
from vipline.resolve.size import within_size


class Resolution(Struct, frozen=True, gc=False):
    frontends: tuple[Frontend, ...] = ()
    health_check: HealthCheck | None = None
    problems: tuple[Problem, ...] = ()
    probes: Probes | None = None
    # The Service's own addresses and ports that get no frontend, and that no other's externalIPs may take.
    reserved: tuple[FrontendKey, ...] = ()
    # What its annotations cost against the limits of its namespace and of the node.
    cost: int = 0
    check: Check | None = None


def resolve(
    service: Service,
    slices: Sequence[EndpointSlice],
    node: NodeView,
    pods: Mapping[Key, Pod],
    unhealthy: Unhealthy,
    quota: Quota = NO_QUOTA,
    reasons: dict[FrontendKey, Reasons] | None = None,
) -> Resolution:
    """`reasons`, if given, is filled with the reasons behind each frontend."""
    spec = service.spec or ServiceSpec()
    name = "/".join(key_of(service))
    # Errors are about what is not served at all, and warnings about what is not served as it was asked for.
    errors: list[str] = []
    warnings: list[str] = []
    problems: list[Problem] = []
    exposed = exposures(service, spec, node, errors)
    if not exposed:
        return Resolution(problems=tuple(Problem(name, "skipped", message) for message in sorted(set(errors))))
    is_obeyed = node.obeys_annotations_in(service.metadata.namespace or "default")
    candidates = gather(
        slices, node.name, pods, errors, lambda annotations: read_weight(annotations, is_obeyed, warnings)
    )
    balancing = read_balancing(service.metadata.annotations, is_obeyed, node, warnings)
    if balancing.split or balancing.drain or balancing.scheduler:
        unmatched = unmatched_names(balancing, [candidate for offered in candidates.values() for candidate in offered])
        problems += (Problem(name, "degraded", message, may_be_meant=True) for message in unmatched)
        candidates = _as_annotated(candidates, spec, balancing, node, warnings)
    policies = []
    for exposure in exposed:
        for index, port in enumerate(spec.ports or ()):
            if problem := _port_problem(port, index):
                errors.append(problem)
                continue
            offered = candidates.get((exposure.family, port.name or "", port.protocol or "TCP"), [])
            policies.append(PortPolicy(name, spec, port, exposure, offered, node, balancing))
    probes = None
    restricted: Set[str] = frozenset()
    check = balancing.check
    if check and check.is_active:
        restricted = restricted_addresses(check, slices, node, warnings)
        probes = _apply_active_check(check, restricted, policies, unhealthy)
    elif check and unhealthy:
        for policy in policies:
            policy.apply_health(check, None, unhealthy)
    elif unhealthy:
        unhealthy = {}
    is_weighted = any([candidate.weight != DEFAULT_WEIGHT for offered in candidates.values() for candidate in offered])  # noqa: C419
    if is_weighted or unhealthy or balancing.split or balancing.scheduler:
        for policy in policies:
            policy.balance(warnings)
            problems += _health_problems(name, policy) if policy.verdicts else ()

    frontends: dict[FrontendKey, Frontend] = {}
    for policy in policies:
        for frontend in policy.frontends(unhealthy):
            if frontends.setdefault(frontend.key, frontend) is frontend and reasons is not None:
                reasons[frontend.key] = policy.reasons(frontend.kind)
    cost = 0
    if is_weighted or balancing.split or balancing.scheduler or balancing.port_ranges:
        spans = read_ranges(balancing.port_ranges, spec.ports or (), node, warnings)
        frontends, cost = within_size(frontends, spans, node, quota, warnings)
    if probes and not probes.targets and not restricted and any(candidates.values()):
        warnings.append("it has no TCP endpoint to probe: name a port with vipline/health-check-port")
    if errors or warnings:
        problems += [Problem(name, "skipped", message) for message in errors] + [
            Problem(name, "degraded", message) for message in warnings
        ]
    health_check = _health_check(name, spec, exposed, candidates)
    reserved = tuple(
        FrontendKey(address, PROTOCOLS[port.protocol or "TCP"], port.port or 0)
        for address in proxied_addresses(service)
        for index, port in enumerate(spec.ports or ())
        if not _port_problem(port, index)
    )
    return Resolution(
        tuple(frontends.values()), health_check, tuple(sorted(set(problems))), probes, reserved, cost, check
    )


def _as_annotated(
    candidates: Mapping[PortKey, list[Candidate]],
    spec: ServiceSpec,
    balancing: Balancing,
    node: NodeView,
    warnings: list[str],
) -> dict[PortKey, list[Candidate]]:
    found = {key: with_drains(offered, balancing) for key, offered in candidates.items()}
    if balancing.is_hashed:
        keys = [(family, port.name or "", port.protocol or "TCP") for port in spec.ports or () for family in FAMILIES]
        ports = [found[key] for key in keys if key in found]
        name_for_hashes(ports)
        has_other_ports = balancing.port_ranges or any(
            candidate.hashed_as != candidate.endpoint for port in ports for candidate in port
        )
        if (
            has_other_ports
            and balancing.scheduler is Scheduler.SOURCE_HASH
            and not node.capabilities.hashes_alike_on_all_ports
        ):
            warnings.append("this mode hashes each target port by itself, so a client may get another Pod on each")
    return found


def _apply_active_check(
    check: Check, restricted: Set[str], policies: Sequence[PortPolicy], unhealthy: Unhealthy
) -> Probes:
    probes = probes_for(check, (policy.endpoints() for policy in policies), restricted)
    # A pool may widen from a node's endpoints to its zone's, and from there to all. Each step brings new targets.
    for _ in range(3 if unhealthy else 0):
        for policy in policies:
            policy.apply_health(check, probes, unhealthy)
        probes = probes_for(check, (policy.endpoints() for policy in policies), restricted)
    return probes


def _health_problems(name: str, policy: PortPolicy) -> Iterator[Problem]:
    in_use = set(policy.endpoints().endpoints)
    for endpoint, verdict in policy.verdicts.items():
        named = policy.named(endpoint)
        is_evicted = endpoint in policy.evictions
        if endpoint in policy.ejected and is_evicted:
            yield Problem(name, "ejected", f"endpoint {named} is ejected: {verdict.reason}")
        elif endpoint in policy.ejected:
            yield Problem(name, "steered", f"new connections avoid endpoint {named}: {verdict.reason}")
        elif endpoint in in_use and is_evicted:
            yield Problem(name, "degraded", why_it_stays(named, verdict), is_of_health=True)


def _port_problem(port: ServicePort, index: int) -> str | None:
    if (port.protocol or "TCP") not in PROTOCOLS:
        return f"port {port.port}: protocol {port.protocol!r} is not TCP, UDP or SCTP"
    if not 0 < (port.port or 0) < 65536 or not 0 <= (port.node_port or 0) < 65536:
        return f"spec.ports[{index}]: port and nodePort must be from 1 to 65535"
    return None


def _health_check(
    name: str, spec: ServiceSpec, exposed: Sequence[Exposure], candidates: Mapping[PortKey, list[Candidate]]
) -> HealthCheck | None:
    port = spec.health_check_node_port
    if not port or not 0 < port < 65536 or not exposed:
        return None
    if spec.type != "LoadBalancer" or spec.external_traffic_policy != "Local":
        return None
    local: dict[Family, set[str]] = {exposure.family: set() for exposure in exposed}
    for (family, _, _), offered in candidates.items():
        if family in local:
            # Drained endpoints turn the load balancer away, as long as it has somewhere else to go.
            ready = [candidate for candidate in offered if candidate.ready and candidate.weight] or [
                candidate for candidate in offered if candidate.ready
            ]
            local[family].update(candidate.endpoint.address for candidate in ready if candidate.local)
    return HealthCheck(port, name, {family: len(addresses) for family, addresses in local.items()})
