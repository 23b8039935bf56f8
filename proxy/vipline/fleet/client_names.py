"""Naming client addresses with the user's own rights, so that the proxy needs none to read Pods."""

import time
from collections.abc import Mapping, Set

from msgspec import Struct

from vipline.addresses import parse_address
from vipline.errors import Unavailable
from vipline.fleet.kubectl import Kubectl
from vipline.report.connections import ClientName, FlowReport

# With --watch, listing every Pod for each round would load the API server.
_RELIST_SECONDS = 30
# A Pod that has ended keeps its address in the API, though another Pod may have it by now.
_NOT_ENDED = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"


class _Owner(Struct):
    kind: str
    name: str
    controller: bool = False


class _PodMetadata(Struct, rename="camel"):
    name: str
    namespace: str = "default"
    labels: dict[str, str] = {}
    owner_references: list[_Owner] = []


class _Address(Struct):
    ip: str


class _PodStatus(Struct, rename={"pod_ips": "podIPs"}):
    pod_ips: list[_Address] = []


class _PodSpec(Struct, rename="camel"):
    host_network: bool = False
    node_name: str = ""


class _Pod(Struct):
    metadata: _PodMetadata
    spec: _PodSpec
    status: _PodStatus | None = None


class _Pods(Struct):
    items: list[_Pod]


class ClientNamer:
    def __init__(self, kubectl: Kubectl, fallback_namespace: str) -> None:
        self._kubectl = kubectl
        self._fallback_namespace = fallback_namespace
        self._names: dict[str, ClientName] = {}
        self._warning = ""
        self._listed_at: float | None = None

    def name_clients(self, report: FlowReport) -> None:
        report.name_clients(self.names_for(report.client_addresses()))
        if self._warning:
            report.warnings.append(self._warning)

    def names_for(self, addresses: Set[str]) -> Mapping[str, ClientName]:
        if addresses and (self._listed_at is None or time.monotonic() > self._listed_at + _RELIST_SECONDS):
            self._list()
        return self._names

    def _list(self) -> None:
        self._listed_at = time.monotonic()
        self._warning = ""
        for scope in "--all-namespaces", f"--namespace={self._fallback_namespace}":
            try:
                pods = self._kubectl.get(_Pods, "pods", scope, _NOT_ENDED).items
            except Unavailable as error:
                self._warning = self._warning or f"some clients are not named: {error}"
                continue
            self._names = {}
            for pod in pods:
                for listed in pod.status.pod_ips if pod.status else ():
                    self._names[parse_address(listed.ip) or listed.ip] = _name_of(pod)
            return


def _name_of(pod: _Pod) -> ClientName:
    if pod.spec.host_network:
        return ClientName(f"node {pod.spec.node_name}")
    metadata = pod.metadata
    name = f"{metadata.namespace}/{metadata.name}"
    for owner in metadata.owner_references:
        if owner.controller:
            # A Deployment names each ReplicaSet after itself and the template's hash.
            workload = owner.name.removesuffix(f"-{metadata.labels.get('pod-template-hash')}")
            return ClientName(name, f"{metadata.namespace}/{workload}")
    return ClientName(name)
