"""What the review takes from each kind of object."""

import re
from collections.abc import Iterator
from typing import Any

from vipline.addresses import parse_address
from vipline.did_you_mean import probably_meant
from vipline.errors import SourceError
from vipline.kube.objects import Metadata, Service
from vipline.review.workloads import (
    WORKLOADS,
    AddressRequest,
    IngressBackends,
    Manifest,
    OperatorResource,
    Workload,
    workload_kind,
)
from vipline.sources.files.manifests import convert, objects_in

BUILT_IN_WORKLOADS = {workload.kind: workload for workload in WORKLOADS}
# The kinds that make Services from something that is not read, each with its API group.
_UNSUPPORTED = {
    "HelmRelease": "fluxcd.io",
    "Kustomization": "fluxcd.io",
    "OCIRepository": "fluxcd.io",
    "Application": "argoproj.io",
    "ApplicationSet": "argoproj.io",
    "HelmChart": "helm.cattle.io",
    "HelmChartConfig": "helm.cattle.io",
    "Service": "serving.knative.dev",
    "Template": "template.openshift.io",
}
# The annotations that load balancers take in place of `loadBalancerIP`.
_ADDRESS_ANNOTATIONS = (
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
    "lbipam.cilium.io/ips",
    "io.cilium/lb-ipam-ips",
    "kube-vip.io/loadbalancerIPs",
)
# A custom resource with one of these fields in its spec is taken to run Pods. A ServiceMonitor has none.
_POD_FIELDS = {"replicas", "instances", "size", "image", "podTemplate", "podMetadata", "nodeSets", "chart", "chartRef"}
# As in `--port=8080` or `0.0.0.0:8080`, but not another host's port, as in `db:5432`.
_PORT_IN_ARGUMENT = re.compile(r"(?<![\w.-])(?<![A-Za-z]:)\d{2,5}(?![\w.])")


def field_at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _list_at(value: Any, *path: str) -> list[Any]:
    return found if isinstance(found := field_at(value, *path), list) else []


def _labels_at(value: Any, *path: str) -> dict[str, Any]:
    return found if isinstance(found := field_at(value, *path), dict) else {}


def is_unsupported(kind: str, api_version: str) -> bool:
    return kind in _UNSUPPORTED and _UNSUPPORTED[kind] in api_version


def manifests_in(value: dict[str, Any], where: str) -> Iterator[Manifest]:
    if workloads := list(filter(None, _workloads(value, where))):
        yield from workloads
        return
    if value.get("kind") == "Pod":
        _declare_argument_ports(value)
    for obj in objects_in(value, where):
        yield obj
        if isinstance(obj, Service) and (addresses := _requested_addresses(value)):
            metadata = Metadata(name=obj.metadata.name, namespace=obj.metadata.namespace)
            yield AddressRequest(metadata=metadata, addresses=addresses)
    name = field_at(value, "metadata", "name")
    if isinstance(name, str) and isinstance(spec := value.get("spec"), dict):
        metadata = Metadata(name=name, namespace=str(field_at(value, "metadata", "namespace") or "default"))
        group = str(value.get("apiVersion")).rpartition("/")[0]
        if value.get("kind") == "Ingress":
            yield IngressBackends(metadata=metadata, named_ports=tuple(_named_backend_ports(spec)))
        elif "." in group and not group.endswith(".k8s.io") and _may_run_pods(spec):
            yield OperatorResource(metadata=metadata, resource_kind=str(value.get("kind")))


def _may_run_pods(spec: dict[str, Any]) -> bool:
    return any(isinstance(fields, dict) and not _POD_FIELDS.isdisjoint(fields) for fields in (spec, *spec.values()))


def _named_backend_ports(spec: dict[str, Any]) -> Iterator[tuple[str, str]]:
    paths = (path for rule in _list_at(spec, "rules") for path in _list_at(rule, "http", "paths"))
    for backend in spec.get("defaultBackend"), *(field_at(path, "backend") for path in paths):
        if port_name := field_at(backend, "service", "port", "name"):
            yield str(field_at(backend, "service", "name")), str(port_name)


def _workloads(value: dict[str, Any], where: str) -> Iterator[Workload | None]:
    kind = value.get("kind")
    version = value.get("apiVersion")
    if not isinstance(kind, str):
        return
    if not isinstance(version, str):
        if kind in BUILT_IN_WORKLOADS:
            raise SourceError(f"{where}: this {kind} has no apiVersion")
        return
    template = field_at(value, "spec", "template")
    _declare_argument_ports(template)
    if version.startswith("apps/"):
        if kind in BUILT_IN_WORKLOADS:
            yield convert(value, BUILT_IN_WORKLOADS[kind], f"{where}:")
            return
        if meant := probably_meant(kind, BUILT_IN_WORKLOADS):
            raise SourceError(f"{where}: unknown kind {kind!r}: did you mean {meant!r}?")

    def workload(name_suffix: str, spec: dict[str, Any]) -> Workload | None:
        """Another kind has fields of its own, which must not be taken for misspellings of a Deployment's."""
        metadata = value.get("metadata")
        if name_suffix and isinstance(metadata, dict):
            metadata = metadata | {"name": f"{metadata.get('name')}{name_suffix}"}
        return convert({"metadata": metadata, "spec": spec}, workload_kind(kind), f"{where}:")

    borrowed = field_at(value, "spec", "workloadRef", "name")
    strategy = field_at(value, "spec", "strategy")
    if field_at(template, "spec", "containers") or borrowed:
        # Argo Rollouts adds these labels to the Pods that serve.
        serving = _labels_at(strategy, "canary", "stableMetadata", "labels")
        serving = serving | _labels_at(strategy, "blueGreen", "activeMetadata", "labels")
        replicas = field_at(value, "spec", "replicas")
        spec = {
            "template": _with_labels(template, serving) if template and serving else template,
            "workloadRef": {"name": borrowed} if borrowed else None,
            "replicas": replicas if isinstance(replicas, int) else None,
        }
        yield workload("", spec)
    if version.startswith("argoproj.io/"):
        # These Pods exist only during a rollout or an experiment, so they get no replicas.
        for number, temporary in enumerate(_temporary_templates(value)):
            yield workload(f" (temporary Pods {number + 1})", {"template": temporary, "replicas": 0})


def _temporary_templates(value: dict[str, Any]) -> Iterator[Any]:
    template = field_at(value, "spec", "template")
    strategy = field_at(value, "spec", "strategy")
    for path in ("canary", "canaryMetadata"), ("blueGreen", "previewMetadata"):
        if labels := _labels_at(strategy, *path, "labels"):
            yield _with_labels(template, labels)
    for step in _list_at(strategy, "canary", "steps"):
        for entry in _list_at(step, "experiment", "templates"):
            labels = _labels_at(entry, "selector", "matchLabels") | _labels_at(entry, "metadata", "labels")
            yield _with_labels(template, labels)
    if value.get("kind") == "Experiment":
        yield from (field_at(entry, "template") for entry in _list_at(value, "spec", "templates"))


def _with_labels(template: Any, labels: dict[str, Any]) -> dict[str, Any]:
    metadata = _labels_at(template, "metadata") | {"labels": _labels_at(template, "metadata", "labels") | labels}
    return {"metadata": metadata, "spec": field_at(template, "spec")}


def _declare_argument_ports(pod: Any) -> None:
    """Add the ports that a Pod's command lines name to those that it declares.

    A Pod that declares none may listen on any port, and stays so: a number in its arguments may be no port at all.
    """
    containers = _list_at(pod, "spec", "containers")
    declaring = next((container for container in containers if _list_at(container, "ports")), None)
    words = (
        str(word) for container in containers for name in ("command", "args") for word in _list_at(container, name)
    )
    numbers = sorted({int(number) for word in words for number in _PORT_IN_ARGUMENT.findall(word)})
    if declaring and numbers:
        named = ({"containerPort": number, "protocol": protocol} for number in numbers for protocol in ("TCP", "UDP"))
        declaring["ports"] = [*declaring["ports"], *named]


def _requested_addresses(service: dict[str, Any]) -> tuple[str, ...]:
    if str(field_at(service, "spec", "type")).lower() != "loadbalancer":
        return ()
    annotated = (field_at(service, "metadata", "annotations", name) for name in _ADDRESS_ANNOTATIONS)
    texts = [text for text in (*annotated, field_at(service, "spec", "loadBalancerIP")) if isinstance(text, str)]
    words = (word.strip() for text in texts for word in text.split(","))
    # kube-vip takes 0.0.0.0 to mean DHCP.
    return tuple(sorted({parse_address(word) or word for word in words} - {"", "0.0.0.0", "::"}))
