"""From one Service and its slices to its frontends."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from vipline.addresses import Family
from vipline.kube.objects import EndpointSlice, Key, Pod, Service, ServicePort, ServiceSpec, key_of
from vipline.model import Frontend, FrontendKey, HealthCheck, Problem
from vipline.resolve.annotations import DEFAULT_WEIGHT, Balancing, Check, read_balancing
from vipline.resolve.candidates import Candidate, PortKey, gather
from vipline.resolve.exposure import Exposure, exposures
from vipline.resolve.health import Probes, Unhealthy, probes_for, why_it_stays
from vipline.resolve.node import NodeView
from vipline.resolve.port import PROTOCOLS, Grounds, PortPolicy

# A hash's table has about a thousand slots, which is too few to share evenly among more.
_MOST_HASHED_ENDPOINTS = 128


class Resolution(Struct, frozen=True, gc=False):
    frontends: tuple[Frontend, ...] = ()
    health_check: HealthCheck | None = None
    problems: tuple[Problem, ...] = ()
    probes: Probes | None = None


def resolve(
    service: Service,
    slices: Iterable[EndpointSlice],
    node: NodeView,
    pods: Mapping[Key, Pod],
    unhealthy: Unhealthy,
    grounds: dict[FrontendKey, Grounds] | None = None,
) -> Resolution:
    """`grounds`, if given, is filled with the reasons behind each frontend."""
    spec, name = service.spec or ServiceSpec(), "/".join(key_of(service))
    # Complaints are about what is not served at all, and notes about what is served otherwise than was asked.
    complaints, notes, ejections = list[str](), list[str](), list[str]()
    exposed = exposures(service, spec, node, complaints)
    if not exposed:
        return Resolution(problems=tuple(Problem(name, "skipped", it) for it in sorted(set(complaints))))
    candidates = gather(slices, node.name, pods, complaints, notes)
    balancing = read_balancing(service.metadata.annotations, node, notes)
    policies = []
    for exposure in exposed:
        for index, port in enumerate(spec.ports or ()):
            if problem := _port_problem(port, index):
                complaints.append(problem)
                continue
            offered = candidates.get((exposure.family, port.name or "", port.protocol or "TCP"), [])
            policies.append(PortPolicy(name, spec, port, exposure, offered, node, balancing))
    probes = _apply_check(balancing.check, candidates, policies, unhealthy) if balancing.check else None
    unhealthy = unhealthy if probes else {}
    is_weighted = any([it.weight != DEFAULT_WEIGHT for offered in candidates.values() for it in offered])  # noqa: C419
    if is_weighted or unhealthy or balancing.split or balancing.scheduler:
        for policy in policies:
            _balance(policy, balancing, notes, ejections)

    frontends: dict[FrontendKey, Frontend] = {}
    for policy in policies:
        for frontend in policy.frontends(unhealthy):
            if frontends.setdefault(frontend.key, frontend) is frontend and grounds is not None:
                grounds[frontend.key] = policy.grounds(frontend.kind)
    if probes and probes.check.kind != "passive" and not probes.targets and any(candidates.values()):
        notes.append("it has no TCP endpoint to probe: name a port with vipline/health-check-port")
    problems = [Problem(name, "skipped", it) for it in complaints]
    if notes or ejections:
        problems += [Problem(name, "degraded", it) for it in notes] + [Problem(name, "ejected", it) for it in ejections]
    health_check = _health_check(name, spec, exposed, candidates)
    return Resolution(tuple(frontends.values()), health_check, tuple(sorted(set(problems))), probes)


def _apply_check(
    check: Check, candidates: Mapping[PortKey, list[Candidate]], policies: Sequence[PortPolicy], unhealthy: Unhealthy
) -> Probes:
    # TCP ports come first, since an address is probed at the first port that it has.
    by_port = sorted(candidates.items(), key=lambda item: (item[0][2] != "TCP", item[0]))
    offered = [it for _, listed in by_port for it in listed]
    probes = probes_for(check, offered, (it.endpoints() for it in policies))
    # A pool may widen from a node's endpoints to its zone's, and from there to all. Each step brings new targets.
    for _ in range(3 if unhealthy else 0):
        for policy in policies:
            policy.heed(probes, unhealthy)
        probes = probes_for(check, offered, (it.endpoints() for it in policies))
    return probes


def _balance(policy: PortPolicy, balancing: Balancing, notes: list[str], ejections: list[str]) -> None:
    policy.balance(notes)
    in_use = set(policy.endpoints().endpoints)
    for endpoint, verdict in policy.verdicts.items():
        if endpoint in policy.ejected:
            ejections.append(f"endpoint {endpoint} is ejected: {verdict.reason}")
        elif endpoint in in_use:
            notes.append(why_it_stays(endpoint, verdict))
    if balancing.scheduler and balancing.scheduler.endswith("-hash") and len(in_use) > _MOST_HASHED_ENDPOINTS:
        notes.append(f"a hash shares clients unevenly among more than {_MOST_HASHED_ENDPOINTS} endpoints")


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
            local[family].update(c.endpoint.address for c in offered if c.ready and c.local)
    return HealthCheck(port, name, {family: len(addresses) for family, addresses in local.items()})
