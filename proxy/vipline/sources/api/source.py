"""The resources that a proxy follows."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Sequence
from http import HTTPStatus
from typing import TypeVar
from urllib.parse import quote

import msgspec

from vipline.config.settings import Settings
from vipline.errors import SourceError
from vipline.kube.objects import EndpointSlice, Node, Pod, Service, ServiceCIDR
from vipline.model import Endpoint
from vipline.runtime.tasks import task_group
from vipline.sources import Sink, SourceStatus
from vipline.sources.api import events
from vipline.sources.api.access import find_access
from vipline.sources.api.client import ApiClient, Query
from vipline.sources.api.failures import FAILURES, StatusError, describe
from vipline.sources.api.kubeconfig_watch import KubeconfigWatch
from vipline.sources.api.lister import Resource
from vipline.sources.api.reflector import Reflector

log = logging.getLogger(__name__)

# Another proxy's Services are watched too, since their ClusterIPs must be spared.
_NOT_HEADLESS = {"fieldSelector": "spec.clusterIP!=None"}
_SLICES = {"labelSelector": "!service.kubernetes.io/headless"}
# ServiceCIDRs only close unused addresses, so Services are not kept waiting for them.
_OPTIONAL_SECONDS = 2.0
_NODES = "/api/v1/nodes"
_MAX_READ_BYTES = 8 << 20
_MAX_NODES = 10
_NODES_SECONDS = 3.0

T = TypeVar("T")


class _NodeList(msgspec.Struct):
    items: list[Node] | None = None


def _resources(settings: Settings) -> list[Resource]:
    name = settings.node_name.replace("\\", "\\\\").replace(",", "\\,").replace("=", "\\=")
    # The zones of other Nodes are needed only to give hints to Pods.
    nodes = {} if settings.watch_pods else {"fieldSelector": f"metadata.name={name}"}
    resources = [
        Resource(Service, "/api/v1/services", {}, optional_selectors=_NOT_HEADLESS),
        Resource(EndpointSlice, "/apis/discovery.k8s.io/v1/endpointslices", _SLICES),
        Resource(Node, _NODES, nodes),
        Resource(ServiceCIDR, "/apis/networking.k8s.io/v1/servicecidrs", {}, "skip"),
    ]
    return [*resources, Resource(Pod, "/api/v1/pods", {}, "fail")] if settings.watch_pods else resources


class ApiSource:
    """With `read_only`, it serves a command that changes nothing, and so may use a person's kubeconfig."""

    def __init__(self, settings: Settings, read_only: bool = False) -> None:
        access = find_access(settings, read_only)
        self.client = ApiClient(access)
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
                following = [tasks.create_task(reflector.follow()) for reflector in reflectors]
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

    async def post_event(self, event: events.Event) -> None:
        await events.post(self.client, self._node_name, event)

    @property
    def is_reachable(self) -> bool:
        return self.status.is_reachable

    def server_endpoints(self) -> list[Endpoint]:
        return [Endpoint(address, self.client.server.port) for address in self.client.addresses]

    async def read_node(self, name: str) -> Node | None:
        """From the server's cache. None means that there is no such Node."""
        return await self._read(f"{_NODES}/{quote(name, safe='')}", {"resourceVersion": 0}, Node)

    async def read_nodes(self, names: Sequence[str]) -> dict[str, Node | None]:
        """Read the first few Nodes, one after another. Those that cannot be read in time are left out."""
        found = {}
        with contextlib.suppress(SourceError, TimeoutError):
            async with asyncio.timeout(_NODES_SECONDS):
                for name in names[:_MAX_NODES]:
                    found[name] = await self.read_node(name)
        return found

    async def read_pod(self, namespace: str, name: str) -> Pod | None:
        return await self._read(f"/api/v1/namespaces/{quote(namespace, safe='')}/pods/{quote(name, safe='')}", {}, Pod)

    async def some_nodes(self, most: int) -> list[Node]:
        """With resourceVersion=0, the server would ignore the limit."""
        found = await self._read(_NODES, {"limit": most}, _NodeList)
        return found.items or [] if found else []

    async def _read(self, path: str, query: Query, kind: type[T]) -> T | None:
        try:
            async with self.client.request("GET", path, query) as response:
                body = bytearray()
                while len(body) < _MAX_READ_BYTES and (chunk := await response.read()):
                    body += chunk
            return msgspec.json.decode(body, type=kind)
        except (*FAILURES, msgspec.MsgspecError) as error:
            # A balancer in the server's place has a 404 of its own, which names no Node.
            if isinstance(error, StatusError) and error.code == HTTPStatus.NOT_FOUND and 'nodes "' in str(error):
                return None
            raise SourceError(describe(error)) from None
