"""How a Service's flows through all nodes are spread over its Pods."""

from collections import Counter
from collections.abc import Iterator
from functools import partial

import msgspec
from msgspec import Struct

from vipline.fleet.fanout import Coverage, Fleet
from vipline.impact.consequences import percent
from vipline.report import Styled, plural
from vipline.resolve.names import Names


class _Flows(Struct):
    endpoint: str
    protocol: str
    flows: int
    states: dict[str, int]
    pod: str | None = None
    node: str | None = None


class _Connections(Struct):
    endpoints: list[_Flows]


class EndpointTotal(_Flows, rename="camel"):
    by_node: dict[str, int] = msgspec.field(default_factory=dict)


class ClusterConnections(Struct):
    service: str
    flows: int
    endpoints: list[EndpointTotal]
    coverage: Coverage

    @property
    def exit_status(self) -> int:
        return 0 if self.coverage.answered else 2

    def text(self) -> Iterator[Styled]:
        rows = [("ENDPOINT", "FLOWS", "SHARE", "STATES")]
        for it in self.endpoints:
            name = f"{it.endpoint}/{it.protocol} {Names(it.pod, it.node)}".rstrip()
            states = ", ".join(f"{count:,} {state}" for state, count in it.states.items())
            rows.append((name, f"{it.flows:,}", percent(it.flows / (self.flows or 1)), states))
        widths = [max(len(row[column]) for row in rows) for column in range(3)]
        for index, (name, flows, share, states) in enumerate(rows):
            line = f"{name:{widths[0]}}  {flows:>{widths[1]}}  {share:>{widths[2]}}  {states}"
            yield Styled(line.rstrip(), "" if index else "bold")
        yield Styled("")
        yield Styled(f"{plural(self.flows, 'flow')} to {self.service}.")
        yield from self.coverage.text()


def count_connections(fleet: Fleet, service: str) -> ClusterConnections:
    answers, coverage = fleet.ask(
        ["connections", "-o", "json", "--", service], partial(msgspec.json.decode, type=_Connections)
    )
    totals: dict[tuple[str, str], EndpointTotal] = {}
    for node, it in ((node, it) for node, answer in answers.items() for it in answer.endpoints):
        total = totals.setdefault((it.endpoint, it.protocol), EndpointTotal(it.endpoint, it.protocol, 0, {}))
        total.pod = total.pod or it.pod
        total.node = total.node or it.node
        total.flows += it.flows
        total.states = dict((Counter(total.states) + Counter(it.states)).most_common())
        total.by_node |= {node: it.flows} if it.flows else {}
    endpoints = sorted(totals.values(), key=lambda it: (-it.flows, it.endpoint))
    return ClusterConnections(service, sum(it.flows for it in endpoints), endpoints, coverage)
