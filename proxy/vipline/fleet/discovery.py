"""Finding each node's proxy, however it was installed: by the chart, by swapping kube-proxy's image, or by hand."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from vipline.errors import Unavailable
from vipline.fleet.kubectl import Kubectl


class _Metadata(Struct, rename="camel"):
    name: str
    namespace: str = "default"
    deletion_timestamp: str | None = None


class _Container(Struct):
    name: str
    image: str = ""
    command: list[str] = []


class _Spec(Struct, rename="camel"):
    node_name: str = ""
    host_network: bool = False
    containers: list[_Container] = []


class _Condition(Struct):
    type: str
    status: str


class _Status(Struct):
    conditions: list[_Condition] = []


class _Object(Struct):
    metadata: _Metadata
    spec: _Spec | None = None
    status: _Status | None = None


class _List(Struct):
    items: list[_Object]


class Proxy(NamedTuple):
    namespace: str
    pod: str
    container: str
    # False if the node's kubelet has stopped reporting, so that `kubectl exec` would only time out.
    is_reachable: bool = True


def find_proxies(kubectl: Kubectl, selector: str) -> dict[str, Proxy | None]:
    """Each node's proxy. A container named kube-proxy may run either kube-proxy or vipline."""
    nodes = kubectl.get(_List, "nodes", *([f"--selector={selector}"] if selector else [])).items
    if not nodes:
        raise Unavailable(f"no node matches {selector!r}" if selector else "the cluster has no nodes")
    best = {node: proxy for _, node, proxy in sorted(_candidates(_host_pods(kubectl)))}
    proxies = {}
    for node in nodes:
        proxy = best.get(node.metadata.name)
        is_lost = node.status is not None and _Condition("Ready", "Unknown") in node.status.conditions
        proxies[node.metadata.name] = proxy and proxy._replace(is_reachable=not is_lost)
    return proxies


def _host_pods(kubectl: Kubectl) -> list[_Object]:
    try:
        return kubectl.get(
            _List, "pods", "--all-namespaces", "--field-selector=spec.hostNetwork=true,status.phase=Running"
        ).items
    except Unavailable:  # The user may list only some Pods, or the server is older than that selector, from 1.28.
        return kubectl.get(_List, "pods", "--namespace=kube-system", "--field-selector=status.phase=Running").items


def _candidates(pods: list[_Object]) -> Iterator[tuple[tuple[bool, ...], str, Proxy]]:
    """Each possible proxy with its rank, highest best, and its node. Requiring hostNetwork excludes sidecars."""
    for metadata, spec in ((pod.metadata, pod.spec) for pod in pods if pod.spec and pod.spec.host_network):
        for container in spec.containers:
            words = " ".join([container.name, container.image, *container.command[:3]])
            if "vipline" in words or "kube-proxy" in words:
                rank = not metadata.deletion_timestamp, "vipline" in words, metadata.namespace == "kube-system"
                yield rank, spec.node_name, Proxy(metadata.namespace, metadata.name, container.name)
