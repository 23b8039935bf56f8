"""The Pods that workloads would make."""

import itertools
from collections.abc import Sequence, Set

from msgspec.structs import replace

from vipline.addresses import FAMILIES
from vipline.errors import ConfigError
from vipline.kube.objects import Key, Pod, PodCondition, PodIP, PodMetadata, PodSpec, PodStatus, key_of
from vipline.resolve.candidates import is_terminal
from vipline.review.cluster import Cluster, Labels, PodsByLabel, matches
from vipline.review.placeholders import Placeholders
from vipline.review.workloads import DaemonSet, PodTemplate, StatefulSet, TemplateMetadata, Workload, WorkloadSpec

MAX_PODS = 100_000
_READY = (PodCondition(type="Ready", status="True"),)
# A StatefulSet's controller adds these to each Pod.
_POD_NAME_LABEL = "statefulset.kubernetes.io/pod-name"
_POD_INDEX_LABEL = "apps.kubernetes.io/pod-index"


class PodMaker:
    """Its Pods are ready, and on this node, so that a `Local` policy does not hide what a change does.

    `inferred` are Pods that are known only from slices, and so have only some of their labels.
    """

    def __init__(self, node_name: str, placeholders: Placeholders, inferred: Set[Key] = frozenset()) -> None:
        self._node_name = node_name
        self._placeholders = placeholders
        self._inferred = inferred

    def fill_in(self, cluster: Cluster, earlier: Cluster | None = None) -> None:
        """A workload that has Pods keeps them. They follow its template only if it differs from `earlier`."""
        pods = cluster.of(Pod)
        for key, pod in pods.items():
            if not pod.status or pod.status == PodStatus():
                pods[key] = self._running(pod)
        listed = PodsByLabel(pods)
        made = 0
        for workload in cluster.workloads():
            own = self.pods_of(workload, listed)
            if own and (earlier is None or earlier.holds(workload)):
                continue
            count = _replicas(workload, own, earlier)
            if (made := made + count) > MAX_PODS:
                raise ConfigError(f"the workloads have more replicas than the limit of {MAX_PODS:,}")
            for pod in own:
                pods.pop(key_of(pod), None)
            for pod in own[:count]:
                cluster.put(_from_template(pod, workload))
            namespace, prefix = key_of(workload)
            free = (number for number in itertools.count() if (namespace, f"{prefix}-{number}") not in pods)
            for number in itertools.islice(free, max(0, count - len(own))):
                cluster.put(self._running(_from_template(_blank_pod(workload, number), workload)))

    def pods_of(self, workload: Workload, listed: PodsByLabel) -> list[Pod]:
        namespace, name = key_of(workload)
        labels = _template(workload)[0].labels
        selected = listed.select(namespace, _selector(workload))
        sharing_a_label = itertools.chain.from_iterable(listed.having(namespace, labels)) if self._inferred else ()
        selected += (
            pod for pod in sharing_a_label if key_of(pod) in self._inferred and matches(pod.metadata.labels, labels)
        )
        # Two workloads can have selectors that overlap, as a canary's often does.
        own = {key_of(pod): pod for pod in selected if pod.metadata.name.startswith(f"{name}-") or _is_unnamed(pod)}
        return [pod for _, pod in sorted(own.items()) if not is_terminal(pod) and not pod.metadata.deletion_timestamp]

    def _running(self, pod: Pod) -> Pod:
        stands_for = f"Pod {'/'.join(key_of(pod))}"
        addresses = tuple(PodIP(ip=self._placeholders.address(family, stands_for)) for family in FAMILIES)
        spec = pod.spec or PodSpec()
        status = PodStatus(phase="Running", conditions=_READY, pod_ips=addresses)
        return replace(pod, spec=replace(spec, node_name=spec.node_name or self._node_name), status=status)


def sample_pod(workload: Workload) -> Pod:
    """A Pod as the workload would make it, under a name that no real Pod has."""
    name = f"{workload.kind} {workload.metadata.name}"
    return _from_template(Pod(metadata=PodMetadata(name=name, namespace=workload.metadata.namespace)), workload)


def unnamed(address: str) -> str:
    """A name for the Pod behind an endpoint that names none."""
    return f"at {address}"


def _is_unnamed(pod: Pod) -> bool:
    return pod.metadata.name.startswith(unnamed(""))


def _template(workload: Workload) -> tuple[TemplateMetadata, PodSpec]:
    template = (workload.spec or WorkloadSpec()).template or PodTemplate()
    return template.metadata or TemplateMetadata(), template.spec or PodSpec()


def _selector(workload: Workload) -> Labels | None:
    selector = workload.spec.selector if workload.spec else None
    return (selector and selector.match_labels) or _template(workload)[0].labels


def _replicas(workload: Workload, own: Sequence[Pod], earlier: Cluster | None) -> int:
    """Where the manifest gives no number, an autoscaler or the number of nodes decides, and it stays as it is."""
    before = earlier.of(type(workload)).get(key_of(workload)) if earlier else None
    for known in workload, None if own else before:
        if known and known.spec and known.spec.replicas is not None and not isinstance(known, DaemonSet):
            return max(0, known.spec.replicas)
    return len(own) or 1


def _blank_pod(workload: Workload, number: int) -> Pod:
    name = f"{workload.metadata.name}-{number}"
    labels: dict[str, str | None] = {}
    if isinstance(workload, StatefulSet):
        labels = {_POD_NAME_LABEL: name, _POD_INDEX_LABEL: str(number)}
    return Pod(metadata=PodMetadata(name=name, namespace=workload.metadata.namespace, labels=labels))


def _from_template(pod: Pod, workload: Workload) -> Pod:
    """The labels that a StatefulSet's controller adds are kept, since a Service can select one Pod by them."""
    metadata, spec = _template(workload)
    added = {
        name: value
        for name, value in (pod.metadata.labels or {}).items()
        if name in (_POD_NAME_LABEL, _POD_INDEX_LABEL)
    }
    return replace(
        pod,
        metadata=replace(pod.metadata, labels=(metadata.labels or {}) | added, annotations=metadata.annotations),
        spec=replace(spec, node_name=pod.spec.node_name if pod.spec else None),
    )
