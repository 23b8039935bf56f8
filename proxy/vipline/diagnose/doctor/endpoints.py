"""Endpoints that do not answer as they should. Clients' flows name suspects, and probes from this node try them."""

import shlex
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing
from ipaddress import ip_address
from itertools import islice

from vipline.addresses import family_of, pack, parse_address
from vipline.diagnose.doctor import clients, probes
from vipline.diagnose.doctor.classify import MIN_FAILED_FLOWS, ProbeEvidence
from vipline.diagnose.doctor.context import INTERNET_ADDRESS, Context, ready_endpoints
from vipline.diagnose.doctor.firewall import enforces_policies
from vipline.diagnose.doctor.probes import Result, Target
from vipline.diagnose.doctor.services import list_endpoints
from vipline.diagnose.traffic.flows import Counts
from vipline.diagnose.traffic.frontends import endpoints_of
from vipline.kernel import routing
from vipline.kernel.conntrack.entries import flow_of, identity_of, route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.kube.objects import Node
from vipline.model import Endpoint, Protocol
from vipline.report import plural
from vipline.report.diagnosis import EndpointProbe, Finding, Note, Results
from vipline.resolve.health import Unhealthy, Verdict
from vipline.wording import some

_MIN_UDP_FLOWS = 3
_PILE_UP_FACTOR = 3
_PEERS_TO_COMPARE = 3
_MAX_RECHECKED_SERVICES = 20
FindNodes = Callable[[list[str]], Mapping[str, Node | None]]
# Gives the endpoints of these Services that are ready a moment from now.
StillReady = Callable[[list[str]], Collection[Target]]


class EndpointCheck:
    """With a Service, every endpoint is probed. Without, only suspects are, and a few peers to compare them with."""

    def __init__(self, context: Context, find_nodes: FindNodes, still_ready: StillReady, *, probes_all: bool) -> None:
        self.probed: list[EndpointProbe] = []
        self._context = context
        self._find_nodes = find_nodes
        self._still_ready = still_ready
        self._probes_all = probes_all or bool(context.service)
        self._verdicts: dict[Target, Verdict] = {}
        self._ejected: set[Target] = set()
        self._services = self._targets()
        self._flows: dict[Target, Counts] = defaultdict(Counts)
        for key, counts in context.traffic.flows.items():
            if key.endpoint:
                self._flows[key.endpoint, key.protocol].add(counts)

    def _targets(self) -> dict[Target, set[str]]:
        """The ready endpoints, each with its Services."""
        context = self._context
        targets: dict[Target, set[str]] = defaultdict(set)
        if not context.service:
            for target, services in context.endpoints.items():
                # `check_routes` reports those that have no route.
                if target[1] == "tcp" and context.router.towards(target[0].address):
                    targets[target] = set(services)
        unhealthy = {"/".join(key): verdicts for key, verdicts in context.tracker.store.unhealthy.items() if verdicts}
        for service in [context.service] if context.service else unhealthy:
            verdicts = unhealthy.get(service, {})
            for target in ready_endpoints(context.tracker, service):
                is_ejected = service not in context.endpoints.get(target, ())
                if verdict := _verdict_on(target, verdicts, is_ejected=is_ejected):
                    self._verdicts[target] = verdict
                    if is_ejected:
                        self._ejected.add(target)
                if verdict or context.service:
                    targets[target].add(service)
        return dict(targets)

    def _suspects(self) -> set[Target]:
        by_service: dict[str, list[Target]] = defaultdict(list)
        for target, services in self._services.items():
            by_service[min(services)].append(target)
        suspects = set(self._verdicts)
        for targets in by_service.values():
            usual_open = statistics.median_low(
                self._flows[target].open if target in self._flows else 0 for target in targets
            )
            for target in filter(self._flows.__contains__, targets):
                flows = self._flows[target]
                if flows.waiting or flows.unanswered or flows.refused:
                    suspects.add(target)
                # Clients that wait for a hung server pile up, until they give up.
                piles_up = flows.open >= _PILE_UP_FACTOR * usual_open + MIN_FAILED_FLOWS
                if piles_up or max(flows.abandoned, flows.reset) >= MIN_FAILED_FLOWS:
                    peers = (peer for peer in targets if peer != target and peer[0].port == target[0].port)
                    suspects.update([target, *islice(peers, _PEERS_TO_COMPARE)])
        return suspects

    def run(self) -> Results:
        context = self._context
        suspects = sorted(self._services if self._probes_all else self._suspects())
        over_tcp = [endpoint for endpoint, protocol in suspects if protocol == "tcp"]
        with closing(FlowTable()) as table:
            before = _answered(table, over_tcp)
            results = probes.each(suspects, probes.probe_thoroughly if context.service else probes.probe_server)
            failed = [endpoint for endpoint in over_tcp if results.get((endpoint, "tcp"), Result()).failure]
            # A NetworkPolicy may stop this node and some clients, while other clients get through.
            alive = {(endpoint, "tcp") for endpoint, _ in _answered(table, failed) - before}
        evidence = self._gather(results)
        verdicts = {
            target: evidence.judge(target, self._services[target])
            for target in sorted(results)
            if target not in alive or evidence.server_state(target)
        }
        reachable = {outcome for outcome in results if outcome not in verdicts or verdicts[outcome][0].state == "ok"}
        for target in self._rolled_out([target for target, (_, result) in verdicts.items() if result]):
            del verdicts[target]
        self.probed = [probed for probed, _ in verdicts.values()]
        yield from (result for _, result in verdicts.values() if result)
        yield from clients.check_client_paths(context, reachable)
        unsized = sorted(target[0] for target, probe in results.items() if probe.full_size and not probe.passing_size)
        if context.service and unsized:
            yield Note("not-tried", f"the MTU on the way to {some(unsized)} was not tried, since no ping came back")
        if untried := len(suspects) - len(results):
            yield Note("endpoint", f"{plural(untried, 'endpoint')} could not be probed in {probes.SECONDS} s", True)
        if self._services and not self._probes_all:
            yield Note(
                "not-tried",
                "only endpoints whose clients seem to fail were probed. To try all of a Service's, for refusals, "
                "slowness and MTU too: vipline doctor NAMESPACE/SERVICE",
            )

    def _rolled_out(self, failing: Collection[Target]) -> list[Target]:
        """An endpoint that fails, and is no longer ready a moment later, was part of a rollout."""
        services = sorted({min(self._services[target]) for target in failing})[:_MAX_RECHECKED_SERVICES]
        ready = self._still_ready(services) if services else set()
        return [target for target in failing if min(self._services[target]) in services and target not in ready]

    def _gather(self, results: Mapping[Target, Result]) -> ProbeEvidence:
        context = self._context
        names = {target: context.names_of(min(self._services[target]), target[0]) for target in results}
        own_node = context.settings.node_name
        silent = [target for target, result in results.items() if result.failure and result.failure.is_silence]
        nodes = sorted({names[target].node or own_node for target in silent} - {own_node})
        addresses = {}
        for name, node in (self._find_nodes(nodes) if nodes else {}).items():
            if address := _address_of(node):
                addresses[name] = address
        answers = probes.each(set(addresses.values()), probes.answers)
        return ProbeEvidence(
            own_node,
            results,
            names,
            {name: answers[address] for name, address in addresses.items() if address in answers},
            {endpoint.address: fault for endpoint, _ in silent if (fault := _route_fault(context, endpoint.address))},
            is_from_files=bool(context.settings.files),
            has_policies=bool(silent) and enforces_policies(context),
            services=self._services,
            flows=self._flows,
            singled_out=clients.singled_out(context),
            verdicts=self._verdicts,
            ejected=self._ejected,
        )


def _verdict_on(target: Target, verdicts: Unhealthy, *, is_ejected: bool) -> Verdict | None:
    endpoint, protocol = target
    verdict = verdicts.get(endpoint)
    if verdict and verdict.protocol in (None, protocol):
        return verdict
    if is_ejected:  # For its whole address, or by a health check of another port.
        return next((verdict for checked, verdict in verdicts.items() if checked.address == endpoint.address), None)
    return verdicts.get(Endpoint(endpoint.address, 0))


def _entries(table: FlowTable, protocol: Protocol, targets: Collection[Endpoint]) -> Iterator[tuple[Endpoint, bytes]]:
    """In every mode, the reply tuple of a connection to an endpoint has that endpoint as its source."""
    packed = {(pack(peer.address), peer.port): peer for peer in targets}
    for family in sorted({family_of(target.address) for target in targets}):
        for entry in table.entries(family, protocol):
            if endpoint := packed.get(route_of(entry)[2:]):
                yield endpoint, entry


def _answered(table: FlowTable, targets: Collection[Endpoint]) -> set[tuple[Endpoint, int]]:
    """Each answered flow's endpoint, and a hash that identifies the flow."""
    entries = _entries(table, "tcp", targets)
    return {(endpoint, hash(identity_of(entry))) for endpoint, entry in entries if flow_of(entry).is_answered}


def _address_of(node: Node | None) -> str | None:
    listed = node.status.addresses or () if node and node.status else ()
    return next((address for entry in listed if (address := parse_address(entry.address or ""))), None)


def _route_fault(context: Context, address: str) -> str | None:
    """Where the network routes Pods, as some clouds do, no node has a route for another's."""
    if context.router.towards(address) is None:
        return f"This node has no route to {address}."
    pods = [cidr for cidr in context.settings.cluster_cidrs if ip_address(address) in cidr]
    routes = routing.read_routes([pod.supernet() for pod in pods])
    if any(ip_address(address) in route for route in routes):
        return None
    default = context.router.towards(INTERNET_ADDRESS[family_of(address)])
    for network in sorted(route for route in routes if any(map(route.overlaps, pods))):
        if (route := context.router.towards(str(network[-1]))) and route.gateway and route != default:
            return f"This node has a route to the Pods in {network}, but only its default route leads to {address}."
    return None


def check_udp_endpoints(context: Context) -> Results:
    """Many UDP servers never reply, so silence counts only where the other endpoints of the port mostly do."""
    flows: dict[Endpoint, Counter[bool]] = defaultdict(Counter)
    with closing(FlowTable()) as table:
        for endpoint, entry in _entries(
            table, "udp", [endpoint for endpoint, kind in context.endpoints if kind == "udp"]
        ):
            flows[endpoint][flow_of(entry).is_answered] += 1
    silent: dict[Endpoint, Endpoint] = {}
    for pool in (sorted(endpoints_of(frontend)) for frontend in context.frontends if frontend.key.protocol == "udp"):
        if reference := next((endpoint for endpoint in pool if flows[endpoint][True] > flows[endpoint][False]), None):
            silent |= {
                endpoint: reference
                for endpoint in pool
                if not flows[endpoint][True] and flows[endpoint][False] >= _MIN_UDP_FLOWS
            }
    for endpoint, reference in sorted(silent.items()):
        evidence = [f"None of its {flows[endpoint][False]:,} flows has had a reply, while those to {reference} have."]
        services = sorted(context.endpoints[endpoint, "udp"])
        named = context.names_of(services[0], endpoint).after(f"{endpoint}/udp")
        fix = f"{list_endpoints(services[0])}  # then try it: vipline doctor {shlex.quote(services[0])}"
        yield Finding(
            "endpoint",
            f"Endpoint {named} of {some(services)} never answers",
            evidence,
            fix,
            services,
            f"{endpoint}/udp",
        )
