"""Telling a Service's owner of its problems, in Events. Every node sees the same mistake, so only one speaks."""

from collections import defaultdict
from collections.abc import Iterator
from heapq import nsmallest
from itertools import islice

from vipline.kube.objects import Key, parse_key
from vipline.model import Problem
from vipline.sources.api.events import REPEAT_SECONDS, Event
from vipline.tracker import Tracker
from vipline.tracker.store import Store

# A problem must last from one look to the next. One that passes, as while a rollout starts, gets no Event.
LOOK_SECONDS = 3.0
_MAX_FOR_A_LOOK, _MAX_FOR_A_SERVICE = 10, 3
# However a tenant edits a Service, it has at most those few Events in this time.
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


class Owners:
    def __init__(self, tracker: Tracker, own_node: str) -> None:
        self._tracker, self._own_node = tracker, own_node
        self._seen: set[Problem] = set()
        # When each was last said, or left to another node.
        self._said: dict[Problem, float] = {}
        self._quiet_until: dict[str, float] = {}

    def due(self, now: float) -> list[Event]:
        present = {it for it in self._tracker.problems() if it.kind in _REASONS and not it.is_of_health}
        lasting, self._seen = present & self._seen, present
        self._said = {it: time for it, time in self._said.items() if now < time + REPEAT_SECONDS}
        self._quiet_until = {it: time for it, time in self._quiet_until.items() if now < time}
        unsaid = defaultdict(list)
        for problem in sorted(lasting - self._said.keys()):
            if problem.service not in self._quiet_until:
                unsaid[problem.service].append(problem)
        batches = (list(self._events(service, problems, now)) for service, problems in unsaid.items())
        return [event for batch in islice(filter(None, batches), _MAX_FOR_A_LOOK) for event in batch]

    def _events(self, service: str, problems: list[Problem], now: float) -> Iterator[Event]:
        self._said |= dict.fromkeys(problems, now)
        self._quiet_until[service] = now + _QUIET_SECONDS
        found = self._tracker.find_service(service)
        if found and reporting_node(self._tracker.store, parse_key(service)) == self._own_node:
            uid = found.metadata.uid or ""
            for it in problems[:_MAX_FOR_A_SERVICE]:
                yield Event("Warning", _REASONS[it.kind], "Serve", it.message, service, uid=uid, is_shared=True)
