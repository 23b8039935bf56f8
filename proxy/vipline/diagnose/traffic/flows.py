"""Counting conntrack's entries and events by client, Service and endpoint, in bounded memory."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, fields
from typing import NamedTuple

from vipline.addresses import pack, unpack
from vipline.diagnose.traffic.frontends import FrontendMatcher, at_listed_port
from vipline.kernel.conntrack.entries import Flow, Peer, Route, flow_of, protocol_of, reply_destination_of, route_of
from vipline.kernel.conntrack.outcomes import FailureReason, tcp_details_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.kernel.sysctl import read_sysctl
from vipline.model import PROTOCOL_NAMES, Endpoint, Frontend, Protocol

# Past this many groups, further clients are counted together. Clients that fail get some more room.
_MAX_GROUPS = 10_000
_MAX_GROUPS_WITH_FAILURES = 15_000
_MAX_REMEMBERED_RESETS = 50_000
_MAX_REMEMBERED_SYNS = 5_000
OTHER_CLIENTS = "other clients"


@dataclass(slots=True)
class Counts:
    # Entries in the table, by state.
    open: int = 0
    # A SYN with no reply yet, however recent.
    waiting: int = 0
    answered: int = 0
    # The client has closed the connection, and the server has not closed its end.
    abandoned: int = 0
    # Both ends have closed it.
    completed: int = 0
    # Waiting or answered flows that kept the client's address, so that the reply must find its own way back.
    waiting_unmasqueraded: int = 0
    answered_unmasqueraded: int = 0
    # While we watched.
    new: int = 0
    refused: int = 0
    reset: int = 0
    # A SYN that has had no reply for over a second, or was retried. Conntrack keeps one for two minutes.
    unanswered: int = 0

    @property
    def ended(self) -> int:
        return self.abandoned + self.completed + self.reset

    def add(self, other: "Counts") -> None:
        for name in _COUNT_NAMES:
            setattr(self, name, getattr(self, name) + getattr(other, name))


_COUNT_NAMES = [field.name for field in fields(Counts)]


class FlowKey(NamedTuple):
    client: str
    service: str
    protocol: Protocol
    # None for a flow that no rule translated, and for a client's flow to the userspace relay.
    endpoint: Endpoint | None
    # The relay's own connection to an endpoint.
    is_from_relay: bool = False


class FlowCounter:
    def __init__(self, matcher: FrontendMatcher, *, is_relayed: bool) -> None:
        self._matcher = matcher
        self._is_relayed = is_relayed
        self._groups: dict[tuple[bytes, Route, Protocol], Counts] = {}
        self._resets: set[int] = set()
        self._earlier_syns: dict[tuple[Peer, Route], Flow] = {}
        self._host_addresses = set(map(pack, matcher.host_addresses))
        # The relay connects to endpoints directly.
        self._relay_targets: dict[tuple[bytes, Protocol, int], Frontend] = {}
        for frontend in matcher.frontends if is_relayed else ():
            for endpoint in frontend.serving:
                self._relay_targets[pack(endpoint.address), frontend.key.protocol, endpoint.port] = frontend

    def remember_waiting(self) -> None:
        """Record the unanswered SYNs when subscribing. Deleting an entry that is older gives no event."""
        with closing(FlowTable()) as table:
            for family in sorted({frontend.key.family for frontend in self._matcher.frontends}):
                for _, flow, _ in self._ours(table.waiting(family)):
                    if len(self._earlier_syns) < _MAX_REMEMBERED_SYNS:
                        self._earlier_syns[flow.client, flow.route] = flow

    def add_new(self, entries: Iterable[bytes]) -> None:
        for _, flow, protocol in self._ours(entries):
            self._counts(flow, protocol).new += 1

    def add_failures(self, failures: Iterable[tuple[FailureReason, bytes]]) -> None:
        for reason, entry in failures:
            for _, flow, protocol in self._ours([entry]):
                self._earlier_syns.pop((flow.client, flow.route), None)
                counts = self._counts(flow, protocol, has_failed=True)
                if reason == "reset":
                    self._count_reset(flow, counts)
                elif reason == "refused":
                    counts.refused += 1
                else:
                    counts.unanswered += 1

    def add_table(self, watched_seconds: float, *, only_tcp: bool = False) -> None:
        """Read the table, once. An entry's age follows from the time that it has left."""
        syn_timeout = read_sysctl("net.netfilter.nf_conntrack_tcp_timeout_syn_sent") or 120
        close_timeout = read_sysctl("net.netfilter.nf_conntrack_tcp_timeout_close") or 10
        for entry, flow, protocol in self._ours(self._dump(only_tcp)):
            counts = self._counts(flow, protocol, has_failed=flow.state in ("SYN_SENT", "CLOSE"))
            self._earlier_syns.pop((flow.client, flow.route), None)
            keeps_client = reply_destination_of(entry)[0] == flow.client[0]
            counts.answered += flow.is_answered
            counts.answered_unmasqueraded += flow.is_answered and keeps_client
            if flow.state in ("ESTABLISHED", ""):
                counts.open += 1
            elif flow.state == "SYN_SENT" and not flow.is_answered:
                counts.waiting += 1
                counts.waiting_unmasqueraded += keeps_client
                counts.unanswered += tcp_details_of(entry).seconds_to_expiry < syn_timeout - 1
            elif flow.state in ("FIN_WAIT", "CLOSE_WAIT"):
                counts.abandoned += tcp_details_of(entry).client_closed_first
            elif flow.state in ("LAST_ACK", "TIME_WAIT"):
                counts.completed += 1
            # A connection that is older than our subscription gives no event.
            elif (
                flow.state == "CLOSE" and close_timeout - tcp_details_of(entry).seconds_to_expiry <= watched_seconds + 1
            ):
                self._count_reset(flow, counts)
        for flow in self._earlier_syns.values():
            self._counts(flow, "tcp", has_failed=True).unanswered += 1

    def totals(self) -> dict[FlowKey, Counts]:
        totals: dict[FlowKey, Counts] = {}
        for (client, route, protocol), counts in self._groups.items():
            key = self._key(unpack(client) if client else OTHER_CLIENTS, route, protocol)
            if totals.setdefault(key, counts) is not counts:
                totals[key].add(counts)
        return totals

    def _dump(self, only_tcp: bool) -> Iterator[bytes]:
        keys = [frontend.key for frontend in self._matcher.frontends]
        with closing(FlowTable()) as table:
            for family, protocol in sorted({(key.family, key.protocol) for key in keys}):
                if protocol == "tcp" or not only_tcp:
                    destinations = [key for key in keys if (key.family, key.protocol) == (family, protocol)]
                    yield from table.entries(family, protocol, () if self._is_relayed else destinations)

    def _ours(self, entries: Iterable[bytes]) -> Iterator[tuple[bytes, Flow, Protocol]]:
        for entry in entries:
            if (protocol := PROTOCOL_NAMES.get(protocol_of(entry))) is None:
                continue
            address, port, _, _ = route_of(entry)
            if self._matcher.match_packed(address, protocol, port):
                yield entry, flow_of(entry), protocol
            elif (address, protocol, port) in self._relay_targets:
                flow = flow_of(entry)
                if flow.client[0] in self._host_addresses:
                    yield entry, flow, protocol

    def _counts(self, flow: Flow, protocol: Protocol, *, has_failed: bool = False) -> Counts:
        key = flow.client[0], flow.route, protocol
        if key not in self._groups and len(self._groups) >= (_MAX_GROUPS_WITH_FAILURES if has_failed else _MAX_GROUPS):
            key = b"", flow.route, protocol
        if key not in self._groups:
            self._groups[key] = Counts()
        return self._groups[key]

    def _count_reset(self, flow: Flow, counts: Counts) -> None:
        """Both an event and the table may show the same reset."""
        identity = hash((flow.client, flow.route))
        if identity not in self._resets:
            counts.reset += 1
            if len(self._resets) < _MAX_REMEMBERED_RESETS:
                self._resets.add(identity)

    def _key(self, client: str, route: Route, protocol: Protocol) -> FlowKey:
        address, port, target, target_port = route
        endpoint = Endpoint(unpack(target), target_port)
        frontend = self._matcher.match_packed(address, protocol, port)
        if frontend is None:
            frontend = self._relay_targets[address, protocol, port]
            return FlowKey(client, frontend.service, protocol, at_listed_port(endpoint, frontend), is_from_relay=True)
        is_translated = (address, port) != (target, target_port) or endpoint in frontend.serving
        has_endpoint = is_translated and not self._is_relayed
        return FlowKey(client, frontend.service, protocol, at_listed_port(endpoint, frontend) if has_endpoint else None)
