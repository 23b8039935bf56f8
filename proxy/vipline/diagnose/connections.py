"""`vipline connections` on one node: a Service's flows by endpoint or by client, or every Service's failures."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing

from vipline.addresses import unpack
from vipline.backend import FlowGroup
from vipline.control import client
from vipline.diagnose.traffic.flows import OTHER_CLIENTS
from vipline.diagnose.traffic.frontends import FrontendMatcher, at_listed_port, endpoints_of
from vipline.diagnose.traffic.watch import Traffic, TrafficWatch
from vipline.errors import Unavailable
from vipline.kernel import host, netns
from vipline.kernel.conntrack.table import FlowTable
from vipline.kernel.netlink import NETLINK_ROUTE, Netlink
from vipline.kernel.routing import Router
from vipline.model import Endpoint, FrontendKey, Protocol, one_for_each_range
from vipline.report.connections import (
    BlockedFlows,
    ClientFlows,
    EndpointFlows,
    NodeFlowReport,
    ServiceFlows,
    View,
    merge_rows,
)
from vipline.resolve.names import Names
from vipline.subject import Subject, load_offline, require_service
from vipline.tracker import queries


def report_connections(subject: Subject, service: str | None, view: View, seconds: float) -> NodeFlowReport:
    backend, tracker = load_offline(subject, warn=False)
    if service:
        require_service(tracker, service)
    is_relayed = backend.traffic_path().kind == "relayed"
    names = queries.endpoint_names(tracker, service) if service else {}
    report = NodeFlowReport(service=service, by=view, source="the relay" if is_relayed else "conntrack")
    with netns.inside(subject.settings.netns):
        host.require_net_admin()
        matcher = FrontendMatcher(tracker.ruleset, host.read_addresses(), service or "")
        try:
            traffic = Traffic() if view == "endpoint" else _watch(matcher, is_relayed, seconds)
            if service:
                counts = client.ask_flows("") if is_relayed else _count_in_conntrack(matcher)
                report.endpoints = _by_endpoint(matcher, counts, names)
        except OSError as error:
            raise Unavailable(f"cannot read the flows of {report.source}: {error.strerror}") from None
    report.flows = sum(row.flows for row in report.endpoints)
    report.seconds = round(traffic.seconds, 2)
    report.warnings = list(traffic.warnings)
    if view == "client":
        own = dict.fromkeys(matcher.host_addresses, f"node {subject.settings.node_name}")
        report.clients = merge_rows(_by_client(traffic, names, own, is_relayed))
        report.blocked = merge_rows(_blocked(traffic))
    elif view == "service":
        report.services = merge_rows(_by_service(traffic))
    return report


def _watch(matcher: FrontendMatcher, is_relayed: bool, seconds: float) -> Traffic:
    with (
        Netlink(NETLINK_ROUTE) as netlink,
        TrafficWatch(matcher, Router(netlink), is_relayed=is_relayed, only_failures=False) as watch,
    ):
        return watch.finish(seconds)


def _by_client(
    traffic: Traffic, names: Mapping[Endpoint, Names], own_addresses: Mapping[str, str], is_relayed: bool
) -> Iterator[ClientFlows]:
    for key, counts in traffic.flows.items():
        if not (counts.open or counts.new or counts.unanswered or counts.refused or counts.reset):
            continue
        named = names.get(key.endpoint, Names()) if key.endpoint else Names()
        yield ClientFlows(
            "(relay)" if key.is_from_relay else own_addresses.get(key.client, key.client),
            [] if key.client == OTHER_CLIENTS else [key.client],
            str(key.endpoint or ("(relay)" if is_relayed else "(not translated)")),
            key.protocol,
            named.pod,
            named.node,
            open=counts.open,
            new_per_second=round(counts.new / traffic.seconds, 2),
            unanswered=counts.unanswered,
            refused=counts.refused,
            reset=counts.reset,
        )


def _blocked(traffic: Traffic) -> Iterator[BlockedFlows]:
    for blocked, count in traffic.blocked.items():
        yield BlockedFlows(blocked.client, [blocked.client], blocked.destination, blocked.action, blocked.reason, count)


def _by_service(traffic: Traffic) -> Iterator[ServiceFlows]:
    for key, counts in traffic.flows.items():
        row = ServiceFlows(key.service, unanswered=counts.unanswered, refused=counts.refused)
        if not key.is_from_relay:  # The client's own flow to the relay has these already.
            row.open = counts.open
            row.new_per_second = round(counts.new / traffic.seconds, 2)
            row.reset = counts.reset
        if any(row.rank):
            yield row
    for blocked, count in traffic.blocked.items():
        yield ServiceFlows(blocked.service, blocked=count)


def _count_in_conntrack(matcher: FrontendMatcher) -> dict[FlowGroup, int]:
    """The kernel filters the entries by port. Addresses become text once for each group, not for each flow."""
    keys = [frontend.key for frontend in matcher.frontends]
    groups: Counter[FlowGroup] = Counter()
    with closing(FlowTable()) as table:
        for family, protocol in {(key.family, key.protocol) for key in keys}:
            matching_keys = [key for key in keys if (key.family, key.protocol) == (family, protocol)]
            flows = Counter(
                (flow.route, flow.state or ("REPLIED" if flow.is_answered else "UNREPLIED"))
                for flow in table.flows(family, protocol, matching_keys)
                if matcher.match_packed(flow.route[0], protocol, flow.route[1])
            )
            for ((address, port, target, target_port), state), count in flows.items():
                destination = FrontendKey(unpack(address), protocol, port)
                groups[FlowGroup(destination, Endpoint(unpack(target), target_port), state)] += count
    return groups


def _by_endpoint(
    matcher: FrontendMatcher, counts: Mapping[FlowGroup, int], names: Mapping[Endpoint, Names]
) -> list[EndpointFlows]:
    pool: set[tuple[Protocol, Endpoint]] = set()
    for listed in one_for_each_range(matcher.frontends):
        pool.update((listed.key.protocol, endpoint) for endpoint in endpoints_of(listed))
    states: dict[tuple[Protocol, Endpoint], Counter[str]] = defaultdict(Counter)
    destinations: dict[tuple[Protocol, Endpoint], Counter[str]] = defaultdict(Counter)
    for (destination, endpoint, state), count in sorted(counts.items()):
        if frontend := matcher.match(destination):
            target = destination.protocol, at_listed_port(endpoint, frontend)
            states[target][state] += count
            destinations[target][frontend.label if frontend.port_range else str(destination)] += count
    rows = []
    for target in sorted(pool | states.keys()):
        protocol, endpoint = target
        named = names.get(endpoint, Names())
        rows.append(
            EndpointFlows(
                str(endpoint),
                protocol,
                flows=states[target].total(),
                states=dict(states[target].most_common()),
                in_pool=target in pool,
                frontends=dict(destinations[target]),
                pod=named.pod,
                node=named.node,
            )
        )
    return rows
