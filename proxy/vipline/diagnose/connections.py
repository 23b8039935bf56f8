"""A Service's flows, counted by endpoint and state."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import closing

from msgspec import Struct
from msgspec.structs import astuple

from vipline.addresses import unpack
from vipline.backend import FlowGroup
from vipline.control import client
from vipline.diagnose.doctor.context import endpoints_of
from vipline.errors import ConfigError, Unavailable
from vipline.kernel import host, netns
from vipline.kernel.conntrack.table import FlowTable
from vipline.model import Endpoint, Frontend, FrontendKey, Protocol, match_frontend, one_for_each_range
from vipline.report import Styled, plural
from vipline.resolve.names import Names
from vipline.subject import Subject, load_offline
from vipline.tracker import queries


class EndpointFlows(Struct, rename="camel"):
    endpoint: str
    protocol: Protocol
    # False for an endpoint that gets no new connections, or is no longer the Service's.
    in_pool: bool
    flows: int
    states: dict[str, int]
    frontends: dict[str, int]
    pod: str | None = None
    node: str | None = None


class Connections(Struct):
    service: str
    source: str
    flows: int
    endpoints: list[EndpointFlows]

    def text(self) -> Iterator[Styled]:
        rows = [("ENDPOINT", "FLOWS", "STATES")]
        for it in self.endpoints:
            name = f"{it.endpoint}/{it.protocol} {Names(it.pod, it.node)}".rstrip() + " (not in the pool)" * (
                not it.in_pool
            )
            rows.append((name, f"{it.flows:,}", ", ".join(f"{n:,} {state}" for state, n in it.states.items())))
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        for index, (name, flows, states) in enumerate(rows):
            yield Styled(f"{name:{first}}  {flows:>{second}}  {states}".rstrip(), "" if index else "bold")
        yield Styled("")
        yield Styled(f"{plural(self.flows, 'flow')} to {self.service} through this node, from {self.source}.")


def report_connections(subject: Subject, name: str) -> Connections:
    service = name if "/" in name else f"default/{name}"
    namespace = subject.settings.netns
    backend, tracker = load_offline(subject, warn=False)
    if service not in tracker.services():
        raise ConfigError(f"there is no Service {service}: `vipline status` lists them")
    ruleset = tracker.ruleset
    is_relayed = backend.traffic_path().kind == "relayed"
    source = "the relay" if is_relayed else "conntrack"
    frontends = {key: it for key, it in ruleset.frontends.items() if it.service == service}
    with netns.inside(namespace):
        host.require_net_admin()
        addresses = host.read_addresses()
        try:
            counts = client.ask_flows("") if is_relayed else _count_in_conntrack(frontends)
        except OSError as error:
            raise Unavailable(f"cannot read the flows of {source}: {error.strerror}") from None

    def owner(destination: FrontendKey) -> Frontend | None:
        rules = ruleset.families.get(destination.family)
        has_node_ports = bool(
            rules and destination.address in addresses and rules.has_node_ports_on(destination.address)
        )
        return match_frontend(ruleset.frontends, destination, has_node_ports=has_node_ports)

    ours = {it: count for it, count in counts.items() if (found := owner(it.destination)) and found.service == service}
    return Connections(
        service,
        source,
        sum(ours.values()),
        _by_endpoint(frontends.values(), ours, queries.endpoint_names(tracker, service)),
    )


def _count_in_conntrack(keys: Collection[FrontendKey]) -> dict[FlowGroup, int]:
    """The kernel picks the entries by their port. Addresses become text once for each group, not for each flow."""
    groups: Counter[FlowGroup] = Counter()
    with closing(FlowTable()) as table:
        for family, protocol in {(key.family, key.protocol) for key in keys}:
            desired = [key for key in keys if (key.family, key.protocol) == (family, protocol)]
            ports = {key.port for key in desired}
            flows = Counter(it[1:] for it in table.flows(family, protocol, desired) if it.route[1] in ports)
            for ((address, port, target, target_port), state, is_answered), count in flows.items():
                destination = FrontendKey(unpack(address), protocol, port)
                endpoint = Endpoint(unpack(target), target_port)
                groups[FlowGroup(destination, endpoint, state or ("REPLIED" if is_answered else "UNREPLIED"))] += count
    return groups


def _by_endpoint(
    frontends: Collection[Frontend], counts: Mapping[FlowGroup, int], names: Mapping[Endpoint, Names]
) -> list[EndpointFlows]:
    by_key = {it.key: it for it in frontends}
    pool = {
        (endpoint, frontend.key.protocol)
        for frontend in one_for_each_range(frontends)
        for endpoint in endpoints_of(frontend)
    }
    states: dict[tuple[Endpoint, Protocol], Counter[str]] = defaultdict(Counter)
    destinations: dict[tuple[Endpoint, Protocol], Counter[str]] = defaultdict(Counter)
    for (destination, endpoint, state), count in sorted(counts.items()):
        label = str(destination)
        if (frontend := by_key.get(destination)) and frontend.port_range:
            # The ports of a range count as the listed one.
            endpoint = Endpoint(endpoint.address, endpoint.port - destination.port + frontend.port_range.listed)
            label = frontend.label
        states[endpoint, destination.protocol][state] += count
        destinations[endpoint, destination.protocol][label] += count
    return [
        EndpointFlows(
            str(it[0]),
            it[1],
            it in pool,
            states[it].total(),
            dict(states[it].most_common()),
            dict(destinations[it]),
            *astuple(names.get(it[0], Names())),
        )
        for it in sorted(pool | states.keys(), key=lambda it: (it[1], it[0]))
    ]
