"""What only a cluster would act on: the objects that make Pods, and requests for addresses. `run` reads none."""

from functools import cache
from typing import ClassVar

from vipline.kube.objects import Annotations, Metadata, Named, Object, PodSpec, Slim


class OwnedMetadata(Metadata, frozen=True):
    owner_references: tuple[Named, ...] | None = None


class TemplateMetadata(Slim, frozen=True):
    labels: dict[str, str | None] | None = None
    annotations: Annotations | None = None


class PodTemplate(Slim, frozen=True):
    metadata: TemplateMetadata | None = None
    spec: PodSpec | None = None


class LabelSelector(Slim, frozen=True):
    match_labels: dict[str, str | None] | None = None


class WorkloadSpec(Slim, frozen=True):
    replicas: int | None = None
    selector: LabelSelector | None = None
    template: PodTemplate | None = None
    # An Argo Rollout may take its template from this Deployment.
    workload_ref: Named | None = None


class Workload(Slim, frozen=True):
    kind: ClassVar[str]
    metadata: OwnedMetadata
    spec: WorkloadSpec | None = None


class Deployment(Workload, frozen=True):
    kind: ClassVar[str] = "Deployment"


class StatefulSet(Workload, frozen=True):
    kind: ClassVar[str] = "StatefulSet"


class DaemonSet(Workload, frozen=True):
    kind: ClassVar[str] = "DaemonSet"


class ReplicaSet(Workload, frozen=True):
    kind: ClassVar[str] = "ReplicaSet"


WORKLOADS = Deployment, StatefulSet, DaemonSet, ReplicaSet


@cache
def workload_kind(kind: str) -> type[Workload]:
    """The class for any other kind that has a Pod template where a Deployment has it."""
    return type("OtherWorkload", (Workload,), {"kind": kind})


class AddressRequest(Slim, frozen=True):
    """The `loadBalancerIP` of the Service of this name, which a proxy never reads."""

    kind: ClassVar[str] = "Service"
    metadata: Metadata
    addresses: tuple[str, ...]


class SupportingObject(Slim, frozen=True):
    """An object that only helps to judge Services. Two definitions of one are no error."""

    metadata: Metadata


class IngressBackends(SupportingObject, frozen=True):
    kind: ClassVar[str] = "Ingress"
    # The Service's name and the port's name, for each backend that names its port.
    named_ports: tuple[tuple[str, str], ...]


class OperatorResource(SupportingObject, frozen=True):
    """A custom resource for which an operator may make Pods."""

    kind: ClassVar[str] = "custom resource"
    resource_kind: str


Manifest = Object | Workload | AddressRequest | IngressBackends | OperatorResource
