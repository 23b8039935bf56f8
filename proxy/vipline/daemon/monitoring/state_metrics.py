"""Metrics that are read off the tracker and the API client when Prometheus asks."""

import collections
import time
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

from vipline import __version__
from vipline.daemon.monitoring.metrics import SYNC
from vipline.sources.api.client import ApiClient
from vipline.tracker import Tracker


class StateMetrics(Collector):
    def __init__(self, mode: str, tracker: Tracker, client: ApiClient | None) -> None:
        self._mode = mode
        self._tracker = tracker
        self._client = client
        self._started = time.time()

    def collect(self) -> Iterator[Metric]:
        tracker = self._tracker
        for noun, kind in ("service", "Service"), ("endpoint", "EndpointSlice"):
            yield CounterMetricFamily(f"{SYNC}_{noun}_changes", f"{kind} events", tracker.event_counts[kind])
            yield GaugeMetricFamily(
                f"{SYNC}_{noun}_changes_pending", f"{kind} changes waiting", tracker.pending_counts[kind]
            )
        problems = collections.Counter(problem.kind for problem in tracker.problems() if not problem.may_be_meant)
        yield GaugeMetricFamily("vipline_skipped_objects", "Parts of Services that are not served", problems["skipped"])
        yield GaugeMetricFamily("vipline_conflicts", "Claims that another Service won", problems["conflict"])
        yield GaugeMetricFamily("vipline_degraded", "Annotations that do not have their effect", problems["degraded"])
        yield GaugeMetricFamily("vipline_ejected_endpoints", "Endpoints that are ejected now", problems["ejected"])
        yield GaugeMetricFamily("vipline_steered_endpoints", "Endpoints that new flows avoid now", problems["steered"])
        yield GaugeMetricFamily("vipline_frontends", "Desired frontends", len(tracker.ruleset.frontends))
        yield InfoMetricFamily("vipline_build", "The release and mode", {"version": __version__, "mode": self._mode})
        if self._client:
            age = time.time() - (self._client.health.last_contact or self._started)
            yield GaugeMetricFamily(
                "vipline_api_last_contact_age_seconds", "Seconds since the last response from the API server", age
            )
            requests = CounterMetricFamily(
                "rest_client_requests", "Requests to the API", labels=("code", "method", "host")
            )
            for labels, count in self._client.request_counts.items():
                requests.add_metric((*labels, self._client.host), count)
            yield requests
