"""Endpoints that do not answer as they should. Conntrack names suspects, and connections from this node try them."""

import shlex
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from ipaddress import ip_address

from vipline.addresses import family_of, pack, parse_address
from vipline.diagnose.doctor import probes
from vipline.diagnose.doctor.classify import Evidence
from vipline.diagnose.doctor.context import INTERNET_ADDRESS, Context, endpoints_of
from vipline.diagnose.doctor.probes import Result, Target
from vipline.diagnose.doctor.services import list_endpoints
from vipline.kernel import routing
from vipline.kernel.conntrack.entries import flow_of, identity_of, route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.kube.objects import Node
from vipline.model import Endpoint, Protocol
from vipline.report import plural, some
from vipline.report.diagnosis import EndpointProbe, Finding, Note, Results
from vipline.resolve.names import Names
from vipline.tracker import queries

_MIN_UDP_FLOWS = 3
FindNodes = Callable[[list[str]], Mapping[str, Node | None]]


def _entries(
    context: Context, table: FlowTable, protocol: Protocol, targets: Collection[Endpoint], *, only_waiting: bool = False
) -> Iterator[tuple[Endpoint, bytes]]:
    """In every mode, the reply tuple of a connection to an endpoint has that endpoint as its source."""
    packed = {(pack(it.address), it.port): it for it in targets}
    for family in context.families if targets else ():
        for entry in table.waiting(family) if only_waiting else table.entries(family, protocol):
            if endpoint := packed.get(route_of(entry)[2:]):
                yield endpoint, entry


def _answered(context: Context, table: FlowTable, targets: Collection[Endpoint]) -> set[tuple[Endpoint, bytes]]:
    entries = _entries(context, table, "tcp", targets)
    return {(endpoint, identity_of(entry)) for endpoint, entry in entries if flow_of(entry).is_answered}


def _waiting(context: Context, table: FlowTable, targets: Collection[Target]) -> Counter[Target]:
    """A client's connection was translated, unless the relay made it. Any other may be an earlier probe."""
    entries = _entries(context, table, "tcp", [it for it, protocol in targets if protocol == "tcp"], only_waiting=True)
    return Counter(
        (endpoint, "tcp")
        for endpoint, entry in entries
        if context.path.kind == "relayed" or route_of(entry)[:2] != route_of(entry)[2:]
    )


def check_suspects(context: Context, probes_all: bool, find_nodes: FindNodes) -> Results:
    """Without a Service."""
    targets = {it: services for it, services in context.endpoints.items() if it[1] == "tcp"}
    # `check_routes` reports those that have no route.
    targets = {it: services for it, services in targets.items() if context.router.towards(it[0].address)}
    yield from _check(context, targets, find_nodes, [], tries_all=probes_all)
    if targets and not probes_all:
        yield Note(
            "not-tried",
            "only endpoints that have left a client waiting were probed. To try all of a Service's, for refusals, "
            "slowness and MTU too: vipline doctor NAMESPACE/SERVICE",
        )


def check_service(
    context: Context, find_nodes: FindNodes, still_ready: Callable[[], Collection[Target]], tried: list[EndpointProbe]
) -> Results:
    """It fills `tried`. An endpoint that fails, and has left the pool a moment later, was part of a rollout."""
    results = list(
        _check(context, dict.fromkeys(context.ready_endpoints(), (context.service,)), find_nodes, tried, tries_all=True)
    )
    if failed := [it for it in tried if it.state != "ok"]:
        ready = {(str(endpoint), protocol) for endpoint, protocol in still_ready()}
        for gone in (it for it in failed if (it.endpoint, it.protocol) not in ready):
            tried.remove(gone)
            results = [it for it in results if it.endpoint != gone.target]
    yield from results


def _check(
    context: Context,
    targets: Mapping[Target, Collection[str]],
    find_nodes: FindNodes,
    tried: list[EndpointProbe],
    *,
    tries_all: bool,
) -> Results:
    with closing(FlowTable()) as table:
        waiting = _waiting(context, table, targets)
        suspects = sorted(targets if tries_all else waiting)
        over_tcp = [it for it, protocol in suspects if protocol == "tcp"]
        before = _answered(context, table, over_tcp)
        results = probes.each(suspects, probes.probe_thoroughly if context.service else probes.probe_once)
        failed = [it for it in over_tcp if results.get((it, "tcp"), Result()).failure]
        # A NetworkPolicy may stop this node and some clients, while other clients get through.
        alive = {(endpoint, "tcp") for endpoint, _ in _answered(context, table, failed) - before}
    evidence = _gather(context, {it: results[it] for it in results.keys() - alive}, targets, waiting, find_nodes)
    for target in sorted(evidence.results):
        probed, result = evidence.judge(target, targets[target])
        tried.append(probed)
        yield from filter(None, [result])
    if partly := sorted(it[0] for it in results if it in alive or (it in waiting and not results[it].failure)):
        yield Note("endpoint", f"some connections to {some(partly)} got no reply, but others do")
    if context.service and (
        unsized := sorted(it[0] for it, r in results.items() if r.full_size and not r.passing_size)
    ):
        yield Note("not-tried", f"the MTU on the way to {some(unsized)} was not tried, since no ping came back")
    if untried := len(suspects) - len(results):
        yield Note("endpoint", f"{plural(untried, 'endpoint')} could not be probed in {probes.SECONDS} s", True)


def _gather(
    context: Context,
    results: Mapping[Target, Result],
    services: Mapping[Target, Collection[str]],
    waiting: Mapping[Target, int],
    find_nodes: FindNodes,
) -> Evidence:
    known = {
        it: names
        for service in {min(services[it]) for it in results}
        for it, names in queries.endpoint_names(context.tracker, service).items()
    }
    names = {it: known.get(it[0], Names()) for it in results}
    own_node = context.settings.node_name
    silent = [it for it, result in results.items() if result.failure and result.failure.is_silence]
    nodes = sorted({names[it].node or own_node for it in silent} - {own_node})
    addresses = {
        name: address for name, it in (find_nodes(nodes) if nodes else {}).items() if (address := _address_of(it))
    }
    answers = probes.each(set(addresses.values()), probes.answers)
    node_answers = {name: answers[address] for name, address in addresses.items() if address in answers}
    faults = {it.address: fault for it, _ in silent if (fault := _route_fault(context, it.address))}
    return Evidence(own_node, results, names, node_answers, waiting, faults, bool(context.settings.files))


def _address_of(node: Node | None) -> str | None:
    listed = node.status.addresses or () if node and node.status else ()
    return next((address for it in listed if (address := parse_address(it.address or ""))), None)


def _route_fault(context: Context, address: str) -> str | None:
    """Where the network routes Pods, as some clouds do, no node has a route for another's."""
    if context.router.towards(address) is None:
        return f"This node has no route to {address}."
    pods = [it for it in context.settings.cluster_cidrs if ip_address(address) in it]
    routes = routing.read_routes([it.supernet() for it in pods])
    if any(ip_address(address) in it for it in routes):
        return None
    default = context.router.towards(INTERNET_ADDRESS[family_of(address)])
    for network in sorted(it for it in routes if any(map(it.overlaps, pods))):
        if (route := context.router.towards(str(network[-1]))) and route.gateway and route != default:
            return f"This node has a route to the Pods in {network}, but only its default route leads to {address}."
    return None


def check_udp_endpoints(context: Context) -> Results:
    """Many UDP servers never reply, so silence counts only where the other endpoints of the port mostly do."""
    flows: dict[Endpoint, Counter[bool]] = defaultdict(Counter)
    with closing(FlowTable()) as table:
        for endpoint, entry in _entries(context, table, "udp", [it for it, kind in context.endpoints if kind == "udp"]):
            flows[endpoint][flow_of(entry).is_answered] += 1
    silent: dict[Endpoint, Endpoint] = {}
    for pool in (sorted(endpoints_of(it)) for it in context.frontends if it.key.protocol == "udp"):
        if reference := next((it for it in pool if flows[it][True] > flows[it][False]), None):
            silent |= {it: reference for it in pool if not flows[it][True] and flows[it][False] >= _MIN_UDP_FLOWS}
    for endpoint, reference in sorted(silent.items()):
        evidence = [f"None of its {flows[endpoint][False]:,} flows has had a reply, while those to {reference} have."]
        services = sorted(context.endpoints[endpoint, "udp"])
        named = queries.endpoint_names(context.tracker, services[0]).get(endpoint, Names()).after(f"{endpoint}/udp")
        fix = f"{list_endpoints(services[0])}  # then try it: vipline doctor {shlex.quote(services[0])}"
        yield Finding("endpoint", f"Endpoint {named} of {some(services)} never answers", evidence, fix, services)
