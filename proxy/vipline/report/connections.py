"""What `connections` shows, for one node and for the cluster."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from vipline.impact.consequences import percent
from vipline.report import Styled, plural, table
from vipline.resolve.names import Names

View = Literal["endpoint", "client", "service"]

_MAX_ROWS = 40
# Closed and half-closed flows stay in conntrack for minutes, long after their Pod is gone. UDP has no states.
_LIVE_STATES = "ESTABLISHED", "REPLIED", "UNREPLIED"


class EndpointFlows(Struct, rename="camel"):
    endpoint: str
    protocol: str
    flows: int
    states: dict[str, int]
    # False for an endpoint that gets no new connections, or is no longer the Service's.
    in_pool: bool = True
    frontends: dict[str, int] = {}
    pod: str | None = None
    node: str | None = None

    @property
    def live(self) -> int:
        return sum(self.states.get(state, 0) for state in _LIVE_STATES)

    @property
    def label(self) -> str:
        name = f"{self.endpoint}/{self.protocol} {Names(self.pod, self.node)}".rstrip()
        return name if self.in_pool else f"{name} (not in the pool)"


class _Row(Struct, kw_only=True, rename="camel"):
    """A row that can be merged with others of the same `key`."""

    @property
    def key(self) -> Hashable:
        raise NotImplementedError

    @property
    def rank(self) -> tuple[float, ...]:
        raise NotImplementedError


class _Counted(_Row, kw_only=True):
    open: int = 0
    new_per_second: float = 0.0
    unanswered: int = 0
    refused: int = 0
    reset: int = 0

    @property
    def failures(self) -> int:
        return self.unanswered + self.refused + self.reset

    @property
    def rank(self) -> tuple[float, ...]:
        return self.failures, self.open, self.new_per_second

    def cells(self) -> list[str]:
        failures = (f"{count:,}" for count in (self.unanswered, self.refused, self.reset))
        return [f"{self.open:,}", f"{self.new_per_second:,.1f}", *failures]


_COUNT_HEADINGS = "OPEN", "NEW/S", "UNANSWERED", "REFUSED", "RESET"


class ClientFlows(_Counted):
    # An address, a node, a Pod or a workload.
    client: str
    addresses: list[str]
    # ADDRESS:PORT, or in brackets why there is none.
    endpoint: str
    protocol: str
    pod: str | None = None
    node: str | None = None

    @property
    def key(self) -> Hashable:
        return self.client, self.endpoint, self.protocol


class BlockedFlows(_Row):
    """Connections that our own rules dropped or rejected."""

    client: str
    addresses: list[str]
    frontend: str
    action: str
    reason: str
    connections: int

    @property
    def key(self) -> Hashable:
        return self.client, self.frontend, self.reason

    @property
    def rank(self) -> tuple[float, ...]:
        return (self.connections,)


class ServiceFlows(_Counted):
    service: str
    blocked: int = 0

    @property
    def key(self) -> Hashable:
        return self.service

    @property
    def failures(self) -> int:
        return self.unanswered + self.refused + self.reset + self.blocked


_RowT = TypeVar("_RowT", bound=_Row)


def merge_rows(rows: Iterable[_RowT]) -> list[_RowT]:
    """Add up the rows that have the same key. Those with the most failures come first."""
    merged: dict[Hashable, _RowT] = {}
    for row in rows:
        total = merged.get(row.key)
        if total is None:
            merged[row.key] = total = replace(row)
            if isinstance(total, ClientFlows | BlockedFlows):
                total.addresses = list(total.addresses)
            continue
        for name in row.__struct_fields__:
            value = getattr(row, name)
            if isinstance(value, list):
                getattr(total, name).extend(value)
            elif isinstance(value, int | float):
                setattr(total, name, round(getattr(total, name) + value, 2))
    return sorted(merged.values(), key=lambda row: ([-number for number in row.rank], str(row.key)))


class ClientName(NamedTuple):
    name: str
    # The Deployment, StatefulSet or other controller of a Pod, as namespace/name.
    workload: str = ""


_NamedT = TypeVar("_NamedT", ClientFlows, BlockedFlows)


def _with_names(rows: Sequence[_NamedT], names: Mapping[str, ClientName]) -> list[_NamedT]:
    renamed = []
    for row in rows:
        known = names.get(row.client)
        renamed.append(replace(row, client=known.workload or known.name) if known else row)
    merged = merge_rows(renamed)
    for row in merged:
        row.addresses = sorted(set(row.addresses))
        pods = {names[address] for address in row.addresses if address in names}
        if pods and all(pod.workload == row.client for pod in pods):
            row.client = pods.pop().name if len(pods) == 1 else f"{row.client} ({len(pods)} Pods)"
    return merged


class FlowReport(Struct, kw_only=True, rename="camel"):
    """`endpoints` is filled for a Service. The view by client adds `clients` and `blocked`."""

    service: str | None = None
    by: View = "endpoint"
    flows: int = 0
    endpoints: Sequence[EndpointFlows] = []
    clients: list[ClientFlows] = []
    blocked: list[BlockedFlows] = []
    services: list[ServiceFlows] = []
    # How long traffic was watched.
    seconds: float = 0.0
    warnings: list[str] = []

    def client_addresses(self) -> set[str]:
        return {address for rows in (self.clients, self.blocked) for row in rows for address in row.addresses}

    def name_clients(self, names: Mapping[str, ClientName]) -> None:
        self.clients = _with_names(self.clients, names)
        self.blocked = _with_names(self.blocked, names)

    def tables(self, where: str = "") -> Iterator[Styled]:
        watched = f"Watched {self.service or 'all Services'}{where} for {self.seconds:.0f} s."
        if self.by == "endpoint":
            yield from self._endpoint_table()
            yield Styled(f"{plural(self.flows, 'flow')} to {self.service}{where}.")
        elif self.by == "client":
            yield from self._client_tables()
            yield Styled(watched)
        else:
            rows = [[row.service, *row.cells(), f"{row.blocked:,}"] for row in self.services]
            yield from _limited(("SERVICE", *_COUNT_HEADINGS, "BLOCKED"), rows, range(1, 7))
            yield Styled(f"{watched} To see who fails, name a Service and add --by client.")
        yield from (Styled(f"Warning: {warning}.", "yellow") for warning in self.warnings)

    def _endpoint_table(self) -> Iterator[Styled]:
        live = sum(row.live for row in self.endpoints)
        rows = []
        for row in self.endpoints:
            states = ", ".join(f"{count:,} {state}" for state, count in row.states.items())
            rows.append([row.label, f"{row.flows:,}", percent(row.live / live) if live else "-", states])
        yield from table(("ENDPOINT", "FLOWS", "SHARE", "STATES"), rows, numeric=(1, 2))
        yield Styled("")

    def _client_tables(self) -> Iterator[Styled]:
        targets = {(row.pod, row.endpoint, row.protocol) for row in self.clients}
        has_several_ports = len(targets) > len({pod or endpoint for pod, endpoint, _ in targets})
        out_of_pool = {(row.endpoint, row.protocol) for row in self.endpoints if not row.in_pool}
        rows = []
        for row in self.clients:
            endpoint = row.pod or row.endpoint
            if has_several_ports:
                endpoint += f":{row.endpoint.rpartition(':')[2]}/{row.protocol}" if row.pod else f"/{row.protocol}"
            if (row.endpoint, row.protocol) in out_of_pool:
                endpoint += " (not in the pool)"
            rows.append([row.client, endpoint, *row.cells()])
        yield from _limited(("CLIENT", "ENDPOINT", *_COUNT_HEADINGS), rows, range(2, 7))
        if self.blocked:
            rows = [
                [blocked.client, blocked.frontend, f"{blocked.connections:,}", f"{blocked.action}: {blocked.reason}"]
                for blocked in self.blocked
            ]
            yield from _limited(("CLIENT", "FRONTEND", "BLOCKED", "REASON"), rows, (2,))


def _limited(headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: Sequence[int]) -> Iterator[Styled]:
    yield from table(headings, rows[:_MAX_ROWS], numeric)
    if len(rows) > _MAX_ROWS:
        yield Styled(f"and {len(rows) - _MAX_ROWS:,} more, which -o json lists", "dim")
    yield Styled("")


class NodeFlowReport(FlowReport):
    source: str = "conntrack"

    def text(self) -> Iterator[Styled]:
        return self.tables(" through this node")
