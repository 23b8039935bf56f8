"""`connections` for the cluster: every node's flows, added up."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial

import msgspec

from vipline.fleet.fanout import Fleet, NodeCoverage, node_list
from vipline.report import Styled
from vipline.report.connections import EndpointFlows, FlowReport, View, merge_rows


class EndpointTotal(EndpointFlows):
    by_node: dict[str, int] = msgspec.field(default_factory=dict)


class ClusterFlowReport(FlowReport):
    coverage: NodeCoverage

    @property
    def exit_status(self) -> int:
        return 0 if self.coverage.is_complete else 2

    def text(self) -> Iterator[Styled]:
        yield from self.tables()
        yield from self.coverage.text()


def count_connections(fleet: Fleet, service: str | None, view: View, seconds: int) -> ClusterFlowReport:
    flags = {"endpoint": [], "client": ["--by=client", f"--seconds={seconds}"], "service": [f"--seconds={seconds}"]}
    command = ["connections", "-o", "json", *flags[view], *(["--", service] if service else [])]
    answers, coverage = fleet.ask(command, partial(msgspec.json.decode, type=FlowReport))
    endpoints = _add_up_endpoints(answers)
    warnings: dict[str, list[str]] = {}
    for node, answer in answers.items():
        for warning in answer.warnings:
            warnings.setdefault(warning, []).append(node)
    return ClusterFlowReport(
        coverage,
        service=service,
        by=view,
        flows=sum(row.flows for row in endpoints),
        endpoints=endpoints,
        clients=merge_rows(row for answer in answers.values() for row in answer.clients),
        blocked=merge_rows(row for answer in answers.values() for row in answer.blocked),
        services=merge_rows(row for answer in answers.values() for row in answer.services),
        seconds=max((answer.seconds for answer in answers.values()), default=0.0),
        warnings=[f"on {node_list(nodes)}, {warning}" for warning, nodes in warnings.items()],
    )


def _add_up_endpoints(answers: Mapping[str, FlowReport]) -> list[EndpointTotal]:
    """An endpoint is out of the pool if no node has it in one. Under a Local policy, only its own node does."""
    totals: dict[tuple[str, str], EndpointTotal] = {}
    for node, answer in answers.items():
        for row in answer.endpoints:
            empty = EndpointTotal(row.endpoint, row.protocol, flows=0, states={}, in_pool=False)
            total = totals.setdefault((row.endpoint, row.protocol), empty)
            total.pod = total.pod or row.pod
            total.node = total.node or row.node
            total.in_pool |= row.in_pool
            total.flows += row.flows
            total.states = dict((Counter(total.states) + Counter(row.states)).most_common())
            total.frontends = dict(Counter(total.frontends) + Counter(row.frontends))
            if row.flows:
                total.by_node[node] = row.flows
    return sorted(totals.values(), key=lambda total: (-total.live, -total.flows, total.endpoint))
