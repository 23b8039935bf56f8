"""The recent changes of each Service, for `vipline status SERVICE`. The loss of its last endpoint is also logged."""

import asyncio
import collections
import logging
import time
from collections.abc import Iterator, Sequence
from functools import cached_property

from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.impact.consequences import Facts, consequences
from vipline.kube.objects import SliceEndpoint
from vipline.model import Change, Forward, Kind
from vipline.resolve.names import Names, names_of
from vipline.runtime.clock import Clock
from vipline.tracker import Tracker, queries

log = logging.getLogger(__name__)

EVENTS_PER_SERVICE = 10
MAX_SERVICES = 1000
# A sync of more frontends, such as after a long outage, is noted without its details.
_MAX_DESCRIBED_CHANGES = 500
_LINES_PER_PERIOD = 30
_PERIOD_SECONDS = 30.0


class History(Observer):
    is_critical = False

    def __init__(self, tracker: Tracker, clock: Clock | None = None) -> None:
        self._tracker = tracker
        # Each event has a Unix time and a sentence. The Service that changed last comes last.
        self.events: dict[str, tuple[tuple[float, str], ...]] = {}
        self._clock = clock or Clock()
        self._has_synced = False
        self._lines = 0
        self._period_has_begun = asyncio.Event()

    def synced(self, report: SyncReport) -> None:
        if not self._has_synced:  # To the first sync, every Service is new.
            self._has_synced = True
            return
        for level, service, message in _availability_events(report.changes):
            self._period_has_begun.set()
            self._lines += 1
            if self._lines <= _LINES_PER_PERIOD:
                log.log(level, "Service %s %s", service, message)
        if len(report.changes) <= _MAX_DESCRIBED_CHANGES:
            named = _PodNames(self._tracker, report.changes)
            events = [
                (consequence.service, str(consequence)) for consequence in consequences(report.changes, named, named)
            ]
        else:
            services = dict.fromkeys(frontend.service for change in report.changes for frontend in change if frontend)
            events = [(service, f"{service} changed, with many others") for service in list(services)[-MAX_SERVICES:]]
        for service, text in events:
            self.events[service] = (*self.events.pop(service, ()), (time.time(), text))[-EVENTS_PER_SERVICE:]
            if len(self.events) > MAX_SERVICES:
                del self.events[next(iter(self.events))]

    async def run(self) -> None:
        while True:
            await self._period_has_begun.wait()
            await self._clock.sleep(_PERIOD_SECONDS)
            if (left_out := self._lines - _LINES_PER_PERIOD) > 0:
                log.warning(
                    "%d more time(s), a Service lost its last endpoint or got one back: see `vipline status`", left_out
                )
            self._lines = 0
            self._period_has_begun.clear()


class _PodNames(Facts):
    """Names addresses by Pod. The changed slices usually have the name, so other slices are rarely decoded."""

    def __init__(self, tracker: Tracker, changes: Sequence[Change]) -> None:
        self._tracker = tracker
        self._changes = changes

    def name(self, address: str) -> str:
        listed = self._in_changed_slices.get(address)
        return (names_of(listed) if listed else self._in_services.get(address, Names())).after(address)

    @cached_property
    def _in_changed_slices(self) -> dict[str, SliceEndpoint]:
        """By the address as it is written, which from an API server is nearly always the canonical form."""
        return {
            listed.addresses[0]: listed
            for endpoint_slice in self._tracker.collected_slices
            for listed in endpoint_slice.endpoints or ()
            if listed.addresses
        }

    @cached_property
    def _in_services(self) -> dict[str, Names]:
        services = {new.service for _, new in self._changes if new}
        return {
            endpoint.address: names
            for service in services
            for endpoint, names in queries.endpoint_names(self._tracker, service).items()
        }


def _availability_events(changes: Sequence[Change]) -> Iterator[tuple[int, str, str]]:
    """A log level, Service and message for each Service that lost its last endpoint or got one back."""
    ports: dict[tuple[str, bool], set[str]] = collections.defaultdict(set)
    for_outside: dict[tuple[str, bool], None] = {}
    for old, new in changes:
        if not old or not new or old.service != new.service:
            continue
        if (serves := isinstance(new.pod, Forward)) != isinstance(old.pod, Forward):
            if new.kind is Kind.CLUSTER_IP:
                ports[new.service, serves].add(f"{new.port_range or new.key.port}/{new.key.protocol}")
        elif (serves := isinstance(new.outside, Forward)) != isinstance(old.outside, Forward):
            for_outside[new.service, serves] = None
    for (service, serves), listed in ports.items():
        message = "has an endpoint here again" if serves else "has lost its last endpoint here"
        yield logging.INFO if serves else logging.WARNING, service, f"{message}, for port {', '.join(sorted(listed))}"
    for service, serves in (event for event in for_outside if event not in ports):
        message = "has an endpoint on this node again" if serves else "has lost its last endpoint on this node"
        yield logging.INFO, service, f"{message}, for outside clients"
