"""Which Services depend on which Pods."""

from collections.abc import Iterable, Iterator, Mapping

from vipline.kube.objects import Key, Pod
from vipline.tracker.index import Index
from vipline.tracker.labels import Label, LabelIndex, labels_in


class PodJoin:
    def __init__(self) -> None:
        self.pods: dict[Key, Pod] = {}
        self._pods_by_label = LabelIndex()
        # A selector is filed under its rarest label only, so that a label on every Pod costs nothing.
        self._services_by_label: Index[Label, Key] = Index()
        self._selectors: dict[Key, list[Label]] = {}
        self._services_by_reference: Index[Key, Key] = Index()
        self._references: dict[Key, frozenset[Key]] = {}

    def update(self, key: Key, old: Pod | None, new: Pod | None) -> Iterator[Key]:
        """Index a change that `pods` already has, and yield the Services that it may affect."""
        yield from self._services_by_reference[key]
        if old:
            self._pods_by_label.discard(key, old.metadata.labels)
        if new:
            self._pods_by_label.add(key, new.metadata.labels)
        for pod in filter(None, (old, new)):
            labels = labels_in(key[0], pod.metadata.labels)
            for label in labels:
                for service in self._services_by_label[label]:
                    if all(selected in labels for selected in self._selectors[service]):
                        yield service

    def select(self, service: Key, selector: Mapping[str, str | None] | None) -> list[Pod]:
        """The Pods that match the selector. From now on, changes to them affect `service`."""
        if previous := self._selectors.pop(service, None):
            self._services_by_label.discard(previous[0], service)
        labels = labels_in(service[0], selector)
        if not labels:
            return []
        labels.sort(key=lambda label: self._pods_by_label.count(label) + len(self._services_by_label[label]))
        self._selectors[service] = labels
        self._services_by_label.add(labels[0], service)
        return [self.pods[key] for key in self._pods_by_label.select(service[0], selector)]

    def refer(self, service: Key, pods: Iterable[Key]) -> None:
        """Note the Pods that the endpoints of `service` name."""
        before = self._references.pop(service, frozenset())
        after = frozenset(pods)
        for key in before - after:
            self._services_by_reference.discard(key, service)
        for key in after - before:
            self._services_by_reference.add(key, service)
        if after:
            self._references[service] = after
