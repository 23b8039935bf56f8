"""`vipline_service_connections_total`: the backend's counts by frontend, summed by Service and port."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping

from vipline.backend import Action, ConnectionCounters
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.kernel import netns
from vipline.model import Frontend, FrontendKey, Kind, Ruleset
from vipline.runtime.budget import CpuBudget
from vipline.runtime.worker import Worker

log = logging.getLogger(__name__)

NAME = "vipline_service_connections_total"
_HEAD = f"# HELP {NAME} New connections to a Service's port, by what became of them\n# TYPE {NAME} counter\n"
_OUTCOMES: Mapping[Action, str] = {"forward": "forwarded", "reject": "rejected", "drop": "dropped"}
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
        # The start of each port's lines, up to the outcome.
        self._prefixes: dict[_Port, str] = {}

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
                while True:
                    await asyncio.sleep(max(_MIN_PAUSE_SECONDS, budget.seconds_to_wait()))
                    if self._ruleset:
                        await worker.call(self._refresh, counters, self._ruleset, budget)
            finally:
                worker.submit(counters.close)

    def _refresh(self, counters: ConnectionCounters, ruleset: Ruleset, budget: CpuBudget) -> None:
        with budget.spending():
            try:
                self.update(counters.read(), ruleset)
            except Exception as error:
                log.warning("cannot read the counts of connections: %s", error)

    def update(self, counts: Mapping[tuple[FrontendKey, Action], int], ruleset: Ruleset) -> None:
        before = self._counted or ruleset
        has_new_frontends = not self._counted or self._counted.frontends is not ruleset.frontends
        if counts == self._last_read and not has_new_frontends:
            return
        for (key, action), count in counts.items():
            last = self._last_read.get((key, action), 0)
            if count != last and (frontend := ruleset.frontends.get(key) or before.frontends.get(key)):
                self._totals[_port_of(frontend), action] += count - last if count > last else count
        self._last_read = dict(counts)
        self._counted = ruleset
        if has_new_frontends:
            cluster_ips = (frontend for frontend in ruleset.frontends.values() if frontend.kind is Kind.CLUSTER_IP)
            self._prefixes = {_port_of(frontend): _prefix(frontend) for frontend in cluster_ips}
            self._totals = Counter({key: total for key, total in self._totals.items() if key[0] in self._prefixes})
        totals = self._totals
        lines = [f'{prefix}forwarded"}} {totals[port, "forward"]}\n' for port, prefix in self._prefixes.items()]
        # The other two outcomes get a series with their first connection, since most ports never have one.
        lines += (
            f'{self._prefixes[port]}{_OUTCOMES[action]}"}} {total}\n'
            for (port, action), total in totals.items()
            if action != "forward" and port in self._prefixes
        )
        self.text = _HEAD + "".join(lines)


def _prefix(frontend: Frontend) -> str:
    namespace, _, name = _escaped(frontend.service).partition("/")
    port = f'port="{frontend.port_range or frontend.key.port}",protocol="{frontend.key.protocol}"'
    return f'{NAME}{{namespace="{namespace}",service="{name}",{port},outcome="'
