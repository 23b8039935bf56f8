"""The Prometheus metrics of syncs: kube-proxy's names, labels and buckets, and our own under `vipline_`."""

import collections
import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime

import prometheus_client
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from vipline.addresses import FAMILIES, Family
from vipline.backend import Observations
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.model import Block, Frontend, Kind

SYNC = "kubeproxy_sync_proxy_rules"
_DOUBLING = [0.001 * 2**power for power in range(15)]
_PROGRAMMING = [0.25, 0.5, *range(1, 60), *range(60, 120, 5), *range(120, 301, 30)]
_BY_FAMILY = ("ip_family",)
_FAILURE_COUNTERS = {
    "nftables": ("nftables_sync_failures_total", "nftables_cleanup_failures_total"),
    "iptables": ("iptables_restore_failures_total", "iptables_partial_restore_failures_total"),
    "ipvs": ("iptables_restore_failures_total",),
}


class Metrics(Observer):
    """One sync covers both families, so it is recorded for each."""

    is_critical = False

    def __init__(self, mode: str) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._started = time.time()
        self._families: Iterable[Family] = FAMILIES
        self._no_local_ports: dict[tuple[str, Family], collections.Counter[tuple[str, str]]] = {}

        self._duration = self._histogram(f"{SYNC}_duration_seconds", "Time that syncs took, failed ones included")
        self._full = self._histogram("kubeproxy_sync_full_proxy_rules_duration_seconds", "Syncs that read the kernel")
        self._partial = self._histogram("kubeproxy_sync_partial_proxy_rules_duration_seconds", "Syncs of a change")
        self._programming = self._histogram(
            "kubeproxy_network_programming_duration_seconds", "From an endpoint's change to its rules", _PROGRAMMING
        )
        self._sweeps = self._histogram(
            "kubeproxy_conntrack_reconciler_sync_duration_seconds", "Searches for stale flows"
        )
        self._deleted = self._counter("kubeproxy_conntrack_reconciler_deleted_entries_total", "Stale flows deleted")
        self._last_synced = self._gauge(f"{SYNC}_last_timestamp_seconds", "When a sync last succeeded")
        self._last_queued = self._gauge(f"{SYNC}_last_queued_timestamp_seconds", "When a sync was last asked for")
        self._no_local = self._gauge(
            f"{SYNC}_no_local_endpoints_total", "Service ports whose Local policy finds no endpoint", "traffic_policy"
        )
        self._mode_failures = [
            self._counter(f"{SYNC}_{name}", "Failed writes") for name in _FAILURE_COUNTERS.get(mode, ())
        ]
        self._rules_owned = self._gauge(f"{SYNC}_iptables_total", "Rules owned", "table")
        self._rules_written = self._gauge(f"{SYNC}_iptables_last", "Rules that the last sync wrote", "table")
        self.healthz = self._counter("kubeproxy_proxy_healthz_total", "Answers of /healthz", ("code",))
        self.livez = self._counter("kubeproxy_proxy_livez_total", "Answers of /livez", ("code",))
        self._repairs = self._counter("vipline_drift_repairs_total", "Repairs of rules that others changed", ())
        self._failures = self._counter("vipline_sync_failures_total", "Syncs that failed", ())
        self._ejections = self._counter("vipline_ejections_total", "Times that an endpoint was ejected", ())
        self._steerings = self._counter(
            "vipline_steerings_total", "Times that new flows began to avoid an endpoint", ()
        )
        self._retries = self._counter("vipline_retries_total", "Connections retried on another endpoint", ())
        self._overflows = self._counter(
            "vipline_affinity_overflows_total", "Connections whose client found the affinity table full", ()
        )
        for family in FAMILIES:
            for counter in self._deleted, *self._mode_failures:
                counter.labels(f"IPv{family}")
            for policy in "internal", "external":
                self._no_local_ports[policy, family] = collections.Counter()
                self._no_local.labels(f"IPv{family}", policy)

    def _histogram(self, name: str, help: str, buckets: Sequence[float] = _DOUBLING) -> Histogram:
        return Histogram(name, help, _BY_FAMILY, registry=self.registry, buckets=buckets)

    def _counter(self, name: str, help: str, labels: Sequence[str] = _BY_FAMILY) -> Counter:
        return Counter(name, help, labels, registry=self.registry)

    def _gauge(self, name: str, help: str, *labels: str) -> Gauge:
        return Gauge(name, help, (*_BY_FAMILY, *labels), registry=self.registry)

    def _labels(self) -> Iterator[str]:
        return (f"IPv{family}" for family in self._families)

    def queued(self) -> None:
        for family in self._labels():
            self._last_queued.labels(family).set_to_current_time()

    def synced(self, report: SyncReport) -> None:
        self._families = report.ruleset.families
        self._repairs.inc(report.repaired)
        self._ejections.inc(sum(problem.kind == "ejected" for problem in report.new_problems))
        self._steerings.inc(sum(problem.kind == "steered" for problem in report.new_problems))
        delays = list(self._delays(report.trigger_times))
        for family in self._labels():
            self._duration.labels(family).observe(report.seconds)
            (self._full if report.full else self._partial).labels(family).observe(report.seconds)
            self._last_synced.labels(family).set_to_current_time()
            self._programming.labels(family)
        for slice_family, seconds in delays:
            self._programming.labels(f"IPv{slice_family}").observe(seconds)
        for count in report.plan.rule_counts():
            self._rules_owned.labels(f"IPv{count.family}", count.table).set(count.owned)
            self._rules_written.labels(f"IPv{count.family}", count.table).set(count.written)
        for old, new in report.changes:
            for frontend, step in (old, -1), (new, 1):
                if frontend and frontend.outside is Block.DROP:
                    self._count_no_local(frontend, step)

    def _delays(self, trigger_times: Iterable[tuple[Family, str]]) -> Iterator[tuple[Family, float]]:
        for family, text in trigger_times:
            with contextlib.suppress(ValueError, OverflowError):
                # A time without fractions may be rounded down to just before our start.
                if (moment := datetime.fromisoformat(text).timestamp()) >= int(self._started):
                    yield family, max(0.0, time.time() - moment)

    def _count_no_local(self, frontend: Frontend, step: int) -> None:
        policy = "internal" if frontend.kind is Kind.CLUSTER_IP else "external"
        family = frontend.key.family
        ports = self._no_local_ports[policy, family]
        port = (frontend.service, frontend.port_name)
        ports[port] += step
        if not ports[port]:
            del ports[port]
        self._no_local.labels(f"IPv{family}", policy).set(len(ports))

    def failed(self, error: Exception, seconds: float) -> None:
        self._failures.inc()
        for family in self._labels():
            self._duration.labels(family).observe(seconds)
            for counter in self._mode_failures[:1]:
                counter.labels(family).inc()

    def observed(self, observations: Observations) -> None:
        self._overflows.inc(observations.affinity_overflows)
        self._retries.inc(observations.retries)

    def retried(self, count: int) -> None:
        self._retries.inc(count)

    def flows_cleaned(self, family: Family, deleted: int, seconds: float) -> None:
        self._sweeps.labels(f"IPv{family}").observe(seconds)
        self._deleted.labels(f"IPv{family}").inc(deleted)
