"""Reporting a Service's problems to its owner as Events. Every node sees the same problem, so only one posts it."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import nsmallest
from itertools import islice

from vipline.kube.objects import Key, parse_key
from vipline.model import Problem
from vipline.sources.api.events import REPEAT_SECONDS, Event
from vipline.tracker import Tracker
from vipline.tracker.store import Store

# A problem gets an Event only if two polls in a row see it. A brief one, as at the start of a rollout, gets none.
POLL_SECONDS = 3.0
_MAX_SERVICES_PER_POLL = 10
_MAX_EVENTS_PER_SERVICE = 3
# However often a tenant edits a Service, it gets at most one batch of Events in this time.
_QUIET_SECONDS = 30.0
_REASONS = {"degraded": "AnnotationNotMet", "conflict": "ServiceConflict", "skipped": "NotServed"}
_MAX_FALLBACK_SERVICES = 20


def reporting_node(store: Store, service: Key) -> str | None:
    """The one node that posts a Service's Events: that of its lowest ready endpoint.

    For a Service with no such endpoint, the cluster's DNS decides, and then the first Services by name.
    """

    def candidates() -> Iterator[Key]:
        yield service
        yield "kube-system", "kube-dns"
        yield from nsmallest(_MAX_FALLBACK_SERVICES, store.services)

    for key in candidates():
        ready = []
        for endpoint_slice in store.slices_of(key):
            for endpoint in endpoint_slice.endpoints or ():
                is_ready = not endpoint.conditions or endpoint.conditions.ready is not False
                if is_ready and endpoint.node_name and endpoint.addresses:
                    ready.append((endpoint.addresses, endpoint.node_name))
        if ready:
            return min(ready)[1]
    return None


class ProblemReporter:
    def __init__(self, tracker: Tracker, own_node: str) -> None:
        self._tracker = tracker
        self._own_node = own_node
        self._seen: set[Problem] = set()
        # When each problem was last posted, or left to the reporting node.
        self._posted_at: dict[Problem, float] = {}
        self._quiet_until: dict[str, float] = {}

    def due(self, now: float) -> list[Event]:
        present = {
            problem for problem in self._tracker.problems() if problem.kind in _REASONS and not problem.is_of_health
        }
        lasting = present & self._seen
        self._seen = present
        self._posted_at = {problem: time for problem, time in self._posted_at.items() if now < time + REPEAT_SECONDS}
        self._quiet_until = {service: time for service, time in self._quiet_until.items() if now < time}
        unposted = defaultdict(list)
        for problem in sorted(lasting - self._posted_at.keys()):
            if problem.service not in self._quiet_until:
                unposted[problem.service].append(problem)
        batches = (list(self._events(service, problems, now)) for service, problems in unposted.items())
        return [event for batch in islice(filter(None, batches), _MAX_SERVICES_PER_POLL) for event in batch]

    def _events(self, service: str, problems: list[Problem], now: float) -> Iterator[Event]:
        self._posted_at |= dict.fromkeys(problems, now)
        self._quiet_until[service] = now + _QUIET_SECONDS
        found = self._tracker.find_service(service)
        if found and reporting_node(self._tracker.store, parse_key(service)) == self._own_node:
            uid = found.metadata.uid or ""
            for problem in problems[:_MAX_EVENTS_PER_SERVICE]:
                yield Event(
                    "Warning", _REASONS[problem.kind], "Serve", problem.message, service, uid=uid, is_shared=True
                )
