"""The health and metrics servers, and Kubernetes Events."""

import asyncio
import contextlib
import json
import logging
import os

from prometheus_client import generate_latest

from vipline.config.settings import Settings
from vipline.config.values import BindAddress
from vipline.daemon.monitoring.configz import configz
from vipline.daemon.monitoring.earlier_rules import has_earlier_rules
from vipline.daemon.monitoring.events import Events
from vipline.daemon.monitoring.health import Health
from vipline.daemon.monitoring.http import NOT_FOUND, Handler, Listeners, Reply
from vipline.daemon.monitoring.metrics import Metrics
from vipline.daemon.monitoring.node_ports import HealthCheckPorts
from vipline.daemon.monitoring.service_metrics import OpenCounters, ServiceMetrics
from vipline.daemon.monitoring.state_metrics import StateMetrics
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.errors import Unavailable
from vipline.runtime.tasks import task_group
from vipline.runtime.worker import Worker
from vipline.sources import Source
from vipline.sources.api import ApiSource
from vipline.sources.api.events import Event
from vipline.tracker import Tracker

log = logging.getLogger(__name__)

_REBIND_SECONDS = 2.0
_LOOKUP_SECONDS = 3.0
_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"


class Monitoring(Observer):
    """`observers` has the monitor itself and its parts, all of which must be given to the sync loop."""

    def __init__(
        self,
        settings: Settings,
        source: Source,
        tracker: Tracker,
        open_counters: OpenCounters,
        *,
        beside_relay: bool = False,
    ) -> None:
        self._settings = settings
        self._tracker = tracker
        self._api = source if isinstance(source, ApiSource) else None
        self._health = Health(settings.sync_period)
        self._metrics = Metrics(settings.mode)
        self._metrics.registry.register(StateMetrics(settings.mode, tracker, self._api.client if self._api else None))
        self._service_metrics = ServiceMetrics(settings.netns, open_counters)
        ports = HealthCheckPorts(
            settings.netns, self._health, self._report_health_check_port, beside_relay=beside_relay
        )
        self._events = Events(self._api, settings.node_name, tracker)
        self.observers: list[Observer] = [self, ports, self._metrics, self._events]
        if settings.service_metrics:
            self.observers.append(self._service_metrics)

    def queued(self) -> None:
        self._health.queued()

    def synced(self, report: SyncReport) -> None:
        self._health.synced(report.ruleset.families)

    def failed(self, error: Exception, seconds: float) -> None:
        self._health.queued()

    async def run(self) -> None:
        settings = self._settings
        self._events.post(Event("Normal", "Starting", "StartKubeProxy", ""))
        with contextlib.closing(Listeners(settings.netns)) as listeners:
            async with task_group() as tasks:
                if address := settings.metrics_address:
                    reason = "FailedToStartMetricServer"
                    tasks.create_task(self._listen(listeners, address, self._answer_metrics, reason))
                if address := settings.healthz_address:
                    # One early 503 could make a load balancer drop a node that is only restarting its proxy.
                    await asyncio.wait([tasks.create_task(self._look_for_rules())], timeout=_LOOKUP_SECONDS)
                    reason = "FailedToStartProxierHealthcheck"
                    tasks.create_task(self._listen(listeners, address, self._answer_health, reason))
                await asyncio.Future()

    async def _look_for_rules(self) -> None:
        async with Worker("earlier-rules") as worker:
            self._health.has_earlier_rules = await worker.call(has_earlier_rules, self._settings)

    async def _listen(self, listeners: Listeners, address: BindAddress, handler: Handler, reason: str) -> None:
        has_warned = False
        while True:
            try:
                return await listeners.open(address, handler, both_families=True)
            except OSError as error:
                message = f"cannot listen on {address}: {os.strerror(error.errno or 0)}"
                if self._settings.bind_address_hard_fail:
                    raise Unavailable(message) from None
                if not has_warned:
                    log.error("%s; we keep trying", message)
                    self._events.post(Event("Warning", reason, "StartKubeProxy", message))
            has_warned = True
            await asyncio.sleep(_REBIND_SECONDS)

    def _report_health_check_port(self, service: str, message: str) -> None:
        self._events.post(Event("Warning", "FailedToStartServiceHealthcheck", "Listen", message, service))

    def _answer_health(self, path: str) -> Reply:
        if path == "/healthz":
            # Until the Node has been listed, it is not known to be ineligible.
            is_node_unknown = self._tracker.node is None and not self._health.has_synced
            reply = self._health.healthz(is_node_unknown or self._tracker.node_eligible)
            counter = self._metrics.healthz
        elif path == "/livez":
            reply = self._health.livez()
            counter = self._metrics.livez
        else:
            return NOT_FOUND
        counter.labels(str(reply.status)).inc()
        return reply

    def _answer_metrics(self, path: str) -> Reply:
        match path:
            case "/metrics":
                text = generate_latest(self._metrics.registry).decode() + self._service_metrics.text
                return Reply(200, text, _EXPOSITION)
            case "/metrics/slis":
                return Reply(200, "", _EXPOSITION)
            case "/healthz":
                return Reply(200, "ok")
            case "/proxyMode":
                return Reply(200, self._settings.mode)
            case "/configz":
                return Reply(200, json.dumps(configz(self._settings)), "application/json")
        return NOT_FOUND
