"""Which Services depend on which Pods."""

from collections.abc import Iterable, Iterator, Mapping

from vipline.kube.objects import Key, Pod
from vipline.tracker.index import Index

Label = tuple[str, str, str | None]  # namespace, name, value


def _labels(namespace: str, labels: Mapping[str, str | None] | None) -> list[Label]:
    return [(namespace, name, value) for name, value in (labels or {}).items()]


class PodJoin:
    def __init__(self) -> None:
        self.pods: dict[Key, Pod] = {}
        self._pods_by_label: Index[Label, Key] = Index()
        # A selector is filed under its rarest label only, so that a label on every Pod costs nothing.
        self._services_by_label: Index[Label, Key] = Index()
        self._selectors: dict[Key, list[Label]] = {}
        self._services_by_reference: Index[Key, Key] = Index()
        self._references: dict[Key, frozenset[Key]] = {}

    def update(self, key: Key, old: Pod | None, new: Pod | None) -> Iterator[Key]:
        """Index a change that `pods` already has, and yield the Services that it may affect."""
        yield from self._services_by_reference[key]
        for pod, reindex in (old, self._pods_by_label.discard), (new, self._pods_by_label.add):
            labels = _labels(key[0], pod.metadata.labels) if pod else []
            for label in labels:
                reindex(label, key)
                for service in self._services_by_label[label]:
                    if all(desired in labels for desired in self._selectors[service]):
                        yield service

    def select(self, service: Key, selector: Mapping[str, str | None] | None) -> list[Pod]:
        """The Pods that match. From now on, changes to them affect `service`."""
        if previous := self._selectors.pop(service, None):
            self._services_by_label.discard(previous[0], service)
        labels = _labels(service[0], selector)
        if not labels:
            return []
        labels.sort(key=lambda label: len(self._pods_by_label[label]) + len(self._services_by_label[label]))
        self._selectors[service] = labels
        self._services_by_label.add(labels[0], service)
        return [
            self.pods[key]
            for key in self._pods_by_label[labels[0]]
            if all(key in self._pods_by_label[label] for label in labels)
        ]

    def refer(self, service: Key, pods: Iterable[Key]) -> None:
        """Note the Pods that the endpoints of `service` name."""
        before, after = self._references.pop(service, frozenset()), frozenset(pods)
        for key in before - after:
            self._services_by_reference.discard(key, service)
        for key in after - before:
            self._services_by_reference.add(key, service)
        if after:
            self._references[service] = after
