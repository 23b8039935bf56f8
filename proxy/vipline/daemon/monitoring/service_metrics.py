"""`--service-metrics`: the backend's counts of connections and conntrack's failures, summed by Service and port."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from vipline.addresses import unpack
from vipline.backend import Action, ConnectionCounters
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.kernel import netns
from vipline.kernel.conntrack.entries import route_of
from vipline.kernel.conntrack.outcomes import FailedConnections
from vipline.model import Frontend, FrontendKey, Kind, Ruleset, match_frontend
from vipline.runtime.budget import CpuBudget
from vipline.runtime.worker import Worker

log = logging.getLogger(__name__)

NAME = "vipline_service_connections_total"
_HEAD = f"# HELP {NAME} New connections to a Service's port, by what became of them\n# TYPE {NAME} counter\n"
_OUTCOMES: Mapping[Action, str] = {"forward": "forwarded", "reject": "rejected", "drop": "dropped"}
FAILURES = "vipline_service_connection_failures_total"
_FAILURES_HEAD = (
    f"# HELP {FAILURES} Failed attempts to connect to a Service's port, including those that were then retried\n"
    f"# TYPE {FAILURES} counter\n"
)
_BLOCK_REASONS: Mapping[Action, str] = {"reject": "no_endpoints", "drop": "dropped"}
_MIN_PAUSE_SECONDS = 2.0
# A Service, and the name and protocol of one of its ports. All frontends of that port count together.
_Port = tuple[str, str, str]
OpenCounters = Callable[[], Awaitable[ConnectionCounters | None]]


def _port_of(frontend: Frontend) -> _Port:
    return frontend.service, frontend.port_name, frontend.key.protocol


def _escaped(text: str) -> str:
    return text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")


class ServiceMetrics(Observer):
    """A thread reads the counts and prepares `text`, so that a scrape of 10,000 Services holds up no sync."""

    is_critical = False

    def __init__(self, namespace: str, open_counters: OpenCounters) -> None:
        self.text = ""
        self._namespace = namespace
        self._open_counters = open_counters
        self._ruleset: Ruleset | None = None
        self._counted: Ruleset | None = None
        self._last_read: Mapping[tuple[FrontendKey, Action], int] = {}
        self._totals: Counter[tuple[_Port, Action]] = Counter()
        self._failures: Counter[tuple[_Port, str]] = Counter()
        # The labels that all series of a port share.
        self._labels: dict[_Port, str] = {}
        self._events: FailedConnections | None = None

    def synced(self, report: SyncReport) -> None:
        self._ruleset = report.ruleset

    async def run(self) -> None:
        counters = await self._open_counters()
        if counters is None:
            log.warning("this mode cannot count connections, so --service-metrics has no effect")
            return
        budget = CpuBudget(share=0.01, burst=0.5, longest_wait=60)
        async with Worker("counters") as worker:
            try:
                await worker.call(netns.enter, self._namespace)
                await worker.call(self._listen_for_failures)
                while True:
                    await asyncio.sleep(max(_MIN_PAUSE_SECONDS, budget.seconds_to_wait()))
                    if self._ruleset:
                        await worker.call(self._refresh, counters, self._ruleset, budget)
            finally:
                worker.submit(counters.close)
                if self._events:
                    worker.submit(self._events.close)

    def _listen_for_failures(self) -> None:
        try:
            self._events = FailedConnections()
        except OSError as error:
            log.warning("cannot count refused, unanswered and reset connections: conntrack events: %s", error.strerror)

    def _read_failures(self, ruleset: Ruleset) -> Counter[tuple[_Port, str]]:
        """The socket's buffer bounds the work. In a flood of failures, the kernel discards the rest."""
        by_destination: Counter[tuple[bytes, int, str]] = Counter()
        for reason, entry in self._events.read() if self._events else ():
            address, port, _, _ = route_of(entry)
            by_destination[address, port, reason] += 1
        node_port_addresses = {
            address for family in ruleset.families for address in ruleset.node_port_addresses(family)
        }
        failures: Counter[tuple[_Port, str]] = Counter()
        for (address, port, why), count in by_destination.items():
            key = FrontendKey(unpack(address), "tcp", port)
            if frontend := match_frontend(ruleset.frontends, key, has_node_ports=key.address in node_port_addresses):
                failures[_port_of(frontend), why] += count
        return failures

    def _refresh(self, counters: ConnectionCounters, ruleset: Ruleset, budget: CpuBudget) -> None:
        with budget.spending():
            try:
                self.update(counters.read(), self._read_failures(ruleset), ruleset)
            except Exception as error:
                log.warning("cannot read the counts of connections: %s", error)

    def update(
        self,
        counts: Mapping[tuple[FrontendKey, Action], int],
        failures: Mapping[tuple[_Port, str], int],
        ruleset: Ruleset,
    ) -> None:
        before = self._counted or ruleset
        has_new_frontends = not self._counted or self._counted.frontends is not ruleset.frontends
        if counts == self._last_read and not failures and not has_new_frontends:
            return
        self._failures.update(failures)
        for (key, action), count in counts.items():
            last = self._last_read.get((key, action), 0)
            if count != last and (frontend := ruleset.frontends.get(key) or before.frontends.get(key)):
                self._totals[_port_of(frontend), action] += count - last if count > last else count
        self._last_read = dict(counts)
        self._counted = ruleset
        if has_new_frontends:
            cluster_ips = (frontend for frontend in ruleset.frontends.values() if frontend.kind is Kind.CLUSTER_IP)
            self._labels = {_port_of(frontend): _labels_of(frontend) for frontend in cluster_ips}
            self._totals = Counter({key: total for key, total in self._totals.items() if key[0] in self._labels})
            self._failures = Counter({key: total for key, total in self._failures.items() if key[0] in self._labels})
        self.text = self._render()

    def _render(self) -> str:
        """Most ports never have a failure, so only `forwarded` has a series from the start."""
        connections = [
            f'{NAME}{{{labels},outcome="forwarded"}} {self._totals[port, "forward"]}\n'
            for port, labels in self._labels.items()
        ]
        failures = dict(self._failures)
        for (port, action), total in self._totals.items():
            if action != "forward" and port in self._labels:
                connections.append(f'{NAME}{{{self._labels[port]},outcome="{_OUTCOMES[action]}"}} {total}\n')
                failures[port, _BLOCK_REASONS[action]] = total
        failure_lines = (
            f'{FAILURES}{{{self._labels[port]},reason="{reason}"}} {total}\n'
            for (port, reason), total in failures.items()
            if port in self._labels
        )
        return "".join([_HEAD, *connections, _FAILURES_HEAD, *failure_lines])


def _labels_of(frontend: Frontend) -> str:
    namespace, _, name = _escaped(frontend.service).partition("/")
    port = f'port="{frontend.port_range or frontend.key.port}",protocol="{frontend.key.protocol}"'
    return f'namespace="{namespace}",service="{name}",{port}'
