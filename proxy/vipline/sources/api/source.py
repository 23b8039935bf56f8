"""The resources that a proxy follows."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime

import msgspec

from vipline.config.settings import Settings
from vipline.kube.objects import EndpointSlice, Node, Pod, Service, ServiceCIDR
from vipline.runtime.tasks import task_group
from vipline.sources import Sink, SourceStatus
from vipline.sources.api.access import find_access
from vipline.sources.api.client import Client
from vipline.sources.api.failures import FAILURES, describe
from vipline.sources.api.kubeconfig_watch import KubeconfigWatch
from vipline.sources.api.lister import Resource
from vipline.sources.api.reflector import Reflector

log = logging.getLogger(__name__)

# Another proxy's Services are watched too, since their ClusterIPs must be spared.
_NOT_HEADLESS = {"fieldSelector": "spec.clusterIP!=None"}
_SLICES = {"labelSelector": "!service.kubernetes.io/headless"}
# ServiceCIDRs only close unused addresses, so Services are not kept waiting for them.
_OPTIONAL_SECONDS = 2.0
_MOST_NOTE_BYTES = 1024


def _resources(settings: Settings) -> list[Resource]:
    name = settings.node_name.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
    # The zones of other Nodes are needed only to give hints to Pods.
    nodes = {} if settings.watch_pods else {"fieldSelector": f"metadata.name={name}"}
    resources = [
        Resource(Service, "/api/v1/services", {}, optional_selectors=_NOT_HEADLESS),
        Resource(EndpointSlice, "/apis/discovery.k8s.io/v1/endpointslices", _SLICES),
        Resource(Node, "/api/v1/nodes", nodes),
        Resource(ServiceCIDR, "/apis/networking.k8s.io/v1/servicecidrs", {}, "skip"),
    ]
    return [*resources, Resource(Pod, "/api/v1/pods", {}, "fail")] if settings.watch_pods else resources


class ApiSource:
    """With `only_looks`, it serves a command that changes nothing, and so may use a person's kubeconfig."""

    def __init__(self, settings: Settings, only_looks: bool = False) -> None:
        access = find_access(settings, only_looks)
        self.client = Client(access)
        self._kubeconfig = KubeconfigWatch(settings, access)
        self._resources = _resources(settings)
        self._node_name = settings.node_name

    @property
    def status(self) -> SourceStatus:
        return self.client.health.status

    async def load(self, sink: Sink) -> None:
        await self.client.credentials.current()
        async with self.client.session(sink.set_api_addresses), task_group() as tasks:
            for resource in self._resources:
                tasks.create_task(Reflector(self.client, resource, sink).list_once())

    async def follow(self, sink: Sink, on_complete: Callable[[], None]) -> None:
        await self.client.credentials.current()  # Credentials that cannot even be loaded need an operator.
        reflectors = [(resource, Reflector(self.client, resource, sink)) for resource in self._resources]
        async with self.client.session(sink.set_api_addresses), task_group() as tasks:
            tasks.create_task(self._keep_following([reflector for _, reflector in reflectors]))
            for resource, reflector in sorted(reflectors, key=lambda pair: pair[0].when_refused == "skip"):
                try:
                    async with asyncio.timeout(_OPTIONAL_SECONDS if resource.when_refused == "skip" else None):
                        await reflector.listed.wait()
                except TimeoutError:
                    log.warning("starting without %s", resource.name)
            on_complete()

    async def _keep_following(self, reflectors: Sequence[Reflector]) -> None:
        while True:
            async with task_group() as tasks:
                following = [tasks.create_task(it.follow()) for it in reflectors]
                access = await self._kubeconfig.changed()
                for task in following:
                    task.cancel()
                tasks.keep_cancelling()
            server = self.client.server
            await self.client.switch_to(access)
            log.info("the kubeconfig has changed: connecting to %s", self.client.server)
            if self.client.server != server:
                for reflector in reflectors:
                    reflector.forget_version()

    async def post_event(self, kind: str, reason: str, action: str, note: str, service: str = "") -> None:
        """Post an Event about a Service, or else about this Node. Events are optional, so a failure is only logged."""
        namespace, _, name = service.partition("/") if service else ("default", "", self._node_name)
        subject = {"kind": "Service", "namespace": namespace} if service else {"kind": "Node", "uid": name}
        event = {
            "apiVersion": "events.k8s.io/v1",
            "kind": "Event",
            "metadata": {"name": f"{name[:200]}.{time.time_ns():x}", "namespace": namespace},
            "eventTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            "reportingController": "kube-proxy",
            "reportingInstance": f"kube-proxy-{self._node_name}"[:128],
            "regarding": {**subject, "apiVersion": "v1", "name": name},
            "type": kind,
            "reason": reason,
            "action": action,
            "note": note.encode()[:_MOST_NOTE_BYTES].decode(errors="ignore"),
        }
        path = f"/apis/events.k8s.io/v1/namespaces/{namespace}/events"
        try:
            async with self.client.request("POST", path, {}, msgspec.json.encode(event)):
                log.debug("posted the Event %s", reason)
        except FAILURES as error:
            log.warning("cannot post the Event %s: %s", reason, describe(error))
