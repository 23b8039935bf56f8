"""Faults that clients meet and a probe from the node does not, since it takes another path."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from ipaddress import ip_address

from vipline.diagnose.doctor.context import Context
from vipline.diagnose.doctor.probes import Target
from vipline.diagnose.doctor.services import kubectl, list_endpoints
from vipline.diagnose.traffic.blocked import Blocked, local_policy_of
from vipline.diagnose.traffic.flows import OTHER_CLIENTS, Counts, FlowKey
from vipline.model import Block, Endpoint, Forward, Kind
from vipline.report import plural
from vipline.report.diagnosis import Finding, Note, Results
from vipline.wording import some

# One lost connection is no pattern.
_MIN_FAILURES = 2


def check_blocked(context: Context, explained: Collection[str]) -> Results:
    """Clients that our own rules stop. The Services in `explained` have a finding about their endpoints already."""
    groups: dict[tuple[str, str, str], list[Blocked]] = defaultdict(list)
    for blocked in context.traffic.blocked:
        groups[blocked.service, blocked.cause, blocked.reason].append(blocked)
    for (service, cause, reason), group in sorted(groups.items()):
        clients = sorted({blocked.client for blocked in group})
        count = plural(sum(context.traffic.blocked[blocked] for blocked in group), "connection")
        destinations = some(sorted({blocked.destination for blocked in group}))
        evidence = [f"{count} to {destinations} in {context.traffic.seconds:.0f} s."]
        if cause == "local-policy":
            hint = "run a Pod of it on this node, or set the policy to Cluster"
            if reason.startswith("external"):
                hint = "make the load balancer use healthCheckNodePort, or set the policy to Cluster"
            summary = f"This node drops clients of {service}: it has {reason}"
            fix = kubectl(service, "edit service", f"  # {hint}")
            yield Finding("local-policy", summary, evidence, fix, [service], clients=clients)
        elif cause != "no-endpoints":
            yield Note(
                "blocked", f"this node {group[0].action}s {some(clients)} at {destinations} of {service}: {reason}"
            )
        elif service not in explained:
            summary = f"Service {service} has no ready endpoint, so its clients are rejected"
            yield Finding("no-endpoints", summary, evidence, list_endpoints(service), [service], clients=clients)
    dropping = {service for service, cause, _ in groups if cause == "local-policy"}
    idle: dict[str, set[str]] = defaultdict(set)
    for frontend in context.frontends:
        # An external Local policy drops on most nodes by design, so it is mentioned only for a named Service.
        is_of_interest = frontend.kind is Kind.CLUSTER_IP or context.service
        if frontend.outside is Block.DROP and is_of_interest and frontend.service not in dropping:
            idle[local_policy_of(frontend)].add(frontend.service)
    for policy, services in idle.items():
        text = f"this node has no endpoint of {some(sorted(services))}, so {policy} drops its clients here"
        yield Note("local-policy", f"{text}. No Pod or outside client tried in {context.traffic.seconds:.0f} s")


def _failing(context: Context) -> Iterator[tuple[FlowKey, Endpoint, Counts]]:
    """Each client and endpoint that have had failures and no success."""
    for key, counts in context.traffic.flows.items():
        has_failed = counts.unanswered or counts.refused or counts.waiting
        if key.endpoint and key.client != OTHER_CLIENTS and has_failed and not counts.answered:
            yield key, key.endpoint, counts


def _serving_nodes(context: Context) -> Mapping[tuple[str, str], set[str]]:
    """For each client and Service, the nodes whose endpoints answer it."""
    nodes = defaultdict(set)
    for key, counts in context.traffic.flows.items():
        if key.endpoint and counts.answered:
            nodes[key.client, key.service].add(_node_of(context, key.service, key.endpoint))
    return nodes


def _node_of(context: Context, service: str, endpoint: Endpoint) -> str:
    """An endpoint that has no node stands for itself."""
    return context.names_of(service, endpoint).node or endpoint.address


def singled_out(context: Context) -> set[Target]:
    """The endpoints that fail a client whom other endpoints of the Service answer."""
    served = _serving_nodes(context)
    return {(endpoint, key.protocol) for key, endpoint, _ in _failing(context) if (key.client, key.service) in served}


def bypassed_flows(context: Context) -> list[FlowKey]:
    """Unanswered clients whose endpoint is reached through their own interface, and was given their own address.

    Such an endpoint replies to the client directly, unless it routes through this host. Then some flows are answered.
    """
    unmasqueraded = {
        frontend.service
        for frontend in context.frontends
        if isinstance(frontend.outside, Forward) and not frontend.outside.masquerade
    }
    returning = {
        key.endpoint
        for key, counts in context.traffic.flows.items()
        if _is_one_armed(context, key, counts, answered=True)
    }
    return [
        key
        for key, counts in context.traffic.flows.items()
        if counts.unanswered
        and key.service in unmasqueraded
        and key.endpoint not in returning
        and _is_one_armed(context, key, counts, answered=False)
    ]


def _is_one_armed(context: Context, key: FlowKey, counts: Counts, *, answered: bool) -> bool:
    if not (counts.answered_unmasqueraded if answered else counts.waiting_unmasqueraded):
        return False
    if key.endpoint is None or key.client == OTHER_CLIENTS or key.client in context.addresses:
        return False
    if _node_of(context, key.service, key.endpoint) == context.settings.node_name:
        return False
    to_client = context.router.towards(key.client)
    to_endpoint = context.router.towards(key.endpoint.address)
    if to_client is None or to_endpoint is None or to_client.interface != to_endpoint.interface:
        return False
    return not any(ip_address(key.client) in network for network in context.pod_ranges)


def check_client_paths(context: Context, reachable: Collection[Target]) -> Results:
    """Clients that fail at endpoints which are not at fault themselves."""
    bypassed = {key for key in bypassed_flows(context) if (key.endpoint, key.protocol) in reachable}
    if bypassed:
        yield _bypass_finding(context, bypassed)
    served = _serving_nodes(context)
    groups: dict[tuple[str, str, bool], dict[FlowKey, int]] = defaultdict(dict)
    for key, endpoint, counts in _failing(context):
        if (endpoint, key.protocol) in reachable and key not in bypassed and counts.unanswered + counts.refused:
            node = _node_of(context, key.service, endpoint)
            nodes = served.get((key.client, key.service), set())
            groups[key.service, node, bool(nodes) and node not in nodes][key] = counts.unanswered + counts.refused
    for (service, node, is_served_elsewhere), failures in sorted(groups.items()):
        clients = sorted({key.client for key in failures})
        failing = {key.endpoint for key in failures if key.endpoint}
        endpoints = some(context.names_of(service, endpoint).after(endpoint) for endpoint in sorted(failing))
        count = sum(failures.values())
        if is_served_elsewhere and count >= _MIN_FAILURES:
            summary = f"The path from {context.settings.node_name} to {node} fails for clients of {service}"
            evidence = [
                f"{plural(count, 'connection')} to {endpoints} failed, and none succeeded.",
                "The node itself gets through, and endpoints elsewhere answer the same clients.",
            ]
            fix = f"ip rule; nft list ruleset  # on both nodes, look for what matches {shlex.quote(clients[0])}"
            yield Finding("path", summary, evidence, fix, [service], clients=clients)
        else:
            text = f"{plural(count, 'connection')} from {some(clients)} to {endpoints} of {service} failed"
            yield Note("path", f"{text}, though the endpoint answers others. A NetworkPolicy may deny those clients")


def _bypass_finding(context: Context, flows: Collection[FlowKey]) -> Finding:
    count = sum(context.traffic.flows[key].unanswered for key in flows)
    endpoints = some(sorted({key.endpoint for key in flows if key.endpoint}))
    evidence = [
        f"No reply came back here for {plural(count, 'connection')} to {endpoints}. This host's own connections work.",
        "They are not masqueraded, so an endpoint replies directly, from an address that the client did not dial.",
    ]
    return Finding(
        "asymmetric",
        "Replies bypass this host, so clients on the endpoints' network fail",
        evidence,
        "vipline run --masquerade-all FLAGS  # or route the endpoints' replies through this host",
        sorted({key.service for key in flows}),
        clients=sorted({key.client for key in flows}),
    )
