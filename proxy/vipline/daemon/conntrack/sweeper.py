"""Finding and deleting stale flows: the half of the cleaner that blocks. A *sweep* is one pass over the table."""

import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Set
from concurrent.futures import CancelledError
from functools import lru_cache
from itertools import islice

from vipline.addresses import Family, unpack
from vipline.backend import Reconnect
from vipline.daemon.conntrack.markers import marked_frontend
from vipline.daemon.conntrack.staleness import HostAddresses, ServingEndpoints, StalenessTest, SweepScope
from vipline.kernel.conntrack.entries import Route, flow_of, protocol_of, route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.model import Endpoint, FrontendKey, Kind, Protocol, Ruleset, match_frontend

# Rules reach the kernel a moment before we hear of them. Until then a flow to a new endpoint looks stale.
_SETTLE_SECONDS = 0.05
MAX_FLOWS_IN_MEMORY = 10_000
# Other threads get the interpreter at each system call, so the work between two is kept short.
_DELETIONS_PER_CALL = 32
_VERDICTS_KEPT = 4096
_SCTP_UNESTABLISHED = "NONE", "CLOSED", "COOKIE_WAIT", "COOKIE_ECHOED"


class Sweeper:
    """The event loop keeps `udp_targets` and `ruleset` current, even during a sweep, and sets `interrupt`.

    All else is for one thread, in the network namespace to be swept. After an `OSError`, close it and go on.
    """

    def __init__(self) -> None:
        self.udp_targets: dict[FrontendKey, frozenset[Endpoint]] = {}
        self.ruleset = Ruleset({}, {})
        self.interrupt = threading.Event()
        self._table = FlowTable()

    def close(self) -> None:
        self._table.close()

    def delete_stale_udp(self, family: Family, scope: SweepScope, host: HostAddresses) -> int:
        """Returns how many flows it deleted."""
        # A marker is written before its rule goes, so that of a frontend which still looks live has to stay.
        finished = {key for key in scope.keys if key not in self.udp_targets}
        markers: dict[FrontendKey, bytes] = {}
        deleted = self._sweep_udp(family, scope, host, markers)
        inherited = {key for key in markers.keys() - finished if scope.everything and key not in self.udp_targets}
        if inherited:
            deleted += self._sweep_udp(family, SweepScope(inherited), host, {})
        for batch in self._batches(markers[key] for key in markers.keys() & (finished | inherited)):
            self._table.delete(batch)
        return deleted

    def _sweep_udp(
        self, family: Family, scope: SweepScope, host: HostAddresses, markers: dict[FrontendKey, bytes]
    ) -> int:
        """Delete stale UDP flows, and add each marker that the dump contains to `markers`."""

        def candidates() -> Iterator[bytes]:
            is_stale = self._staleness_test("udp", scope, host)
            for entry in self._table.entries(family, "udp", () if scope.everything else scope.keys):
                self._stop_if_interrupted()
                route = route_of(entry)
                if key := marked_frontend(route):
                    markers[key] = entry
                elif is_stale(route):
                    yield entry

        def make_test() -> Callable[[bytes], bool]:
            is_stale = self._staleness_test("udp", scope, host)
            return lambda entry: is_stale(route_of(entry))

        return self._delete_if_still_stale(candidates(), make_test)

    def delete_stale_sctp(self, family: Family, scope: SweepScope, host: HostAddresses) -> int:
        """Returns how many associations it deleted."""

        def make_test() -> Callable[[bytes], bool]:
            ruleset = self.ruleset
            strict = StalenessTest("sctp", scope, ServingEndpoints(ruleset), host, ruleset)
            lenient = strict._replace(targets=ServingEndpoints(ruleset, with_lingering=True))

            def is_stale(entry: bytes) -> bool:
                self._stop_if_interrupted()
                flow = flow_of(entry)
                return (strict if flow.state in _SCTP_UNESTABLISHED else lenient).is_stale(flow.route)

            return is_stale

        entries = self._table.entries(family, "sctp", () if scope.everything else scope.keys)
        return self._delete_if_still_stale(filter(make_test(), entries), make_test)

    def _delete_if_still_stale(self, entries: Iterator[bytes], make_test: Callable[[], Callable[[bytes], bool]]) -> int:
        """Check the entries again just before deleting them. `make_test` builds a test from the current frontends."""
        deleted = 0
        while chunk := list(islice(entries, MAX_FLOWS_IN_MEMORY)):
            self.interrupt.wait(_SETTLE_SECONDS)
            is_stale = make_test()
            for batch in self._batches(chunk):
                deleted += self._table.delete(filter(is_stale, batch))
        return deleted

    def find_stale_syns(self, family: Family, scope: SweepScope, host: HostAddresses) -> list[bytes]:
        """Up to `MAX_FLOWS_IN_MEMORY` TCP entries that wait for an answer from the wrong place."""
        found = []
        is_stale = None
        for entry in self._table.waiting(family):
            self._stop_if_interrupted()
            is_stale = is_stale or self._staleness_test("tcp", scope, host)  # Most sweeps find nothing to judge.
            if is_stale(route_of(entry)):
                found.append(entry)
                if len(found) == MAX_FLOWS_IN_MEMORY:
                    self._table.close()  # That abandons the rest of the dump.
                    break
        return found

    def delete_stale_syns(self, found: Iterable[bytes], scope: SweepScope, host: HostAddresses) -> int:
        """Delete those of the entries that are still stale, and still unanswered."""
        is_stale = self._staleness_test("tcp", scope, host)
        return self._delete_waiting(entry for entry in found if is_stale(route_of(entry)))

    def delete_reused_entries(self, family: Family, reconnects: Set[Reconnect]) -> int:
        """Delete the answered TCP entries that these clients sent a new SYN on, if the endpoint has left."""
        ruleset = self.ruleset
        node_port_addresses = ruleset.node_port_addresses(family)
        stale = []
        for entry in self._table.answered(family, {reconnect.endpoint.address for reconnect in reconnects}):
            self._stop_if_interrupted()
            if protocol_of(entry) != socket.IPPROTO_TCP:
                continue
            flow = flow_of(entry)
            address, port, endpoint_address, endpoint_port = flow.route
            endpoint = Endpoint(unpack(endpoint_address), endpoint_port)
            if Reconnect(Endpoint(unpack(flow.client[0]), flow.client[1]), endpoint) not in reconnects:
                continue
            key = FrontendKey(unpack(address), "tcp", port)
            frontend = match_frontend(ruleset.frontends, key, has_node_ports=key.address in node_port_addresses)
            if frontend and endpoint not in frontend.serving:
                stale.append(entry)
        return sum(self._table.delete(batch) for batch in self._batches(stale))

    def _delete_waiting(self, entries: Iterable[bytes]) -> int:
        """Look each entry up again before deleting it, so that a handshake that has just completed is not broken."""
        deleted = 0
        for entry in entries:
            self._stop_if_interrupted()
            if self._table.is_still_waiting(entry):
                deleted += self._table.delete([entry])
        return deleted

    def _staleness_test(self, protocol: Protocol, scope: SweepScope, host: HostAddresses) -> Callable[[Route], bool]:
        """A staleness test from the current frontends. It is cached, since many flows share a route."""
        ruleset = self.ruleset
        if protocol == "tcp":
            frontends = ruleset.frontends.values() if scope.everything else map(ruleset.frontends.get, scope.keys)
            cluster_ips = {
                frontend.key.address for frontend in frontends if frontend and frontend.kind is Kind.CLUSTER_IP
            }
            return lru_cache(_VERDICTS_KEPT)(
                StalenessTest(protocol, scope, ServingEndpoints(ruleset), host, ruleset, cluster_ips).is_stale
            )
        is_stale = lru_cache(_VERDICTS_KEPT)(StalenessTest(protocol, scope, self.udp_targets, host, ruleset).is_stale)
        ports = {key.port for key in scope.keys}
        return is_stale if scope.everything else lambda route: route[1] in ports and is_stale(route)

    def _batches(self, entries: Iterable[bytes]) -> Iterator[list[bytes]]:
        remaining = iter(entries)
        while batch := list(islice(remaining, _DELETIONS_PER_CALL)):
            self._stop_if_interrupted()
            yield batch

    def _stop_if_interrupted(self) -> None:
        if self.interrupt.is_set():
            raise CancelledError
