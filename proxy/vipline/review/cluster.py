"""One revision of a comparison: a plain collection of objects, which any source can fill."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from typing import Any, TypeVar

from msgspec.structs import replace

from vipline.kube.objects import Key, Object, Pod, key_of
from vipline.review.workloads import Deployment, Manifest, Workload
from vipline.tracker.labels import LabelIndex

T = TypeVar("T")
Labels = Mapping[str, str | None]


class Cluster:
    """The objects of one cluster, by kind and key. It implements a source's `Sink`."""

    def __init__(self, objects: Iterable[Manifest] = ()) -> None:
        self._by_kind: dict[type[Any], dict[Key, Any]] = defaultdict(dict)
        for obj in objects:
            self.put(obj)

    def of(self, kind: type[T]) -> dict[Key, T]:
        return self._by_kind[kind]

    def __iter__(self) -> Iterator[Manifest]:
        return iter([obj for objects in self._by_kind.values() for obj in objects.values()])

    def workloads(self) -> list[Workload]:
        """A ReplicaSet that has an owner is left out, since its Deployment has the same Pods."""
        kinds = sorted((kind for kind in self._by_kind if issubclass(kind, Workload)), key=lambda kind: kind.kind)
        found = (workload for kind in kinds for _, workload in sorted(self.of(kind).items()))
        return [self._with_template(workload) for workload in found if not workload.metadata.owner_references]

    def _with_template(self, workload: Workload) -> Workload:
        if not (workload.spec and workload.spec.workload_ref) or workload.spec.template:
            return workload
        deployment = self.of(Deployment).get((key_of(workload)[0], workload.spec.workload_ref.name or ""))
        return replace(
            workload, spec=replace(workload.spec, template=deployment and deployment.spec and deployment.spec.template)
        )

    def put(self, obj: Manifest) -> None:
        self._by_kind[type(obj)][key_of(obj)] = obj

    def holds(self, obj: Manifest) -> bool:
        return bool(self._by_kind[type(obj)].get(key_of(obj)) == obj)

    def delete(self, kind: type[Manifest], key: Key) -> None:
        self._by_kind[kind].pop(key, None)

    def retain(self, kind: type[Object], keys: Collection[Key]) -> None:
        self._by_kind[kind] = {key: obj for key, obj in self._by_kind[kind].items() if key in keys}

    def set_api_addresses(self, addresses: Set[str]) -> None:
        """A comparison has no use for them."""


def matches(selector: Labels | None, labels: Labels | None) -> bool:
    """As for a Service, an empty selector matches nothing."""
    return bool(selector) and (selector or {}).items() <= (labels or {}).items()


class PodsByLabel:
    """Finding the Pods of each of thousands of selectors, without reading every Pod for each. They come sorted."""

    def __init__(self, pods: Mapping[Key, Pod]) -> None:
        self._pods = dict(pods)
        self._index = LabelIndex()
        for key, pod in pods.items():
            self._index.add(key, pod.metadata.labels)

    def having(self, namespace: str, labels: Labels | None) -> Iterator[list[Pod]]:
        """For each of the labels, the Pods that have it."""
        return (self.select(namespace, {name: value}) for name, value in (labels or {}).items())

    def select(self, namespace: str, selector: Labels | None) -> list[Pod]:
        return [self._pods[key] for key in sorted(self._index.select(namespace, selector))]
