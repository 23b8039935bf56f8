"""Finding objects by a label selector, without reading every object."""

from collections.abc import Mapping

from vipline.kube.objects import Key
from vipline.tracker.index import Index

Label = tuple[str, str, str | None]  # namespace, name, value


def labels_in(namespace: str, labels: Mapping[str, str | None] | None) -> list[Label]:
    return [(namespace, name, value) for name, value in (labels or {}).items()]


class LabelIndex:
    def __init__(self) -> None:
        self._keys: Index[Label, Key] = Index()

    def add(self, key: Key, labels: Mapping[str, str | None] | None) -> None:
        for label in labels_in(key[0], labels):
            self._keys.add(label, key)

    def discard(self, key: Key, labels: Mapping[str, str | None] | None) -> None:
        for label in labels_in(key[0], labels):
            self._keys.discard(label, key)

    def count(self, label: Label) -> int:
        return len(self._keys[label])

    def select(self, namespace: str, selector: Mapping[str, str | None] | None) -> list[Key]:
        """The objects that have all of the labels. As for a Service, an empty selector matches nothing."""
        having = [self._keys[label] for label in labels_in(namespace, selector)]
        return [key for key in min(having, key=len, default=()) if all(key in keys for keys in having)]
