"""A small multimap, for the tracker's joins."""

from collections.abc import Collection
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Index(Generic[K, V]):
    """Most keys have one value, which is held in a tuple: a set would take four times the memory."""

    def __init__(self) -> None:
        self._values: dict[K, tuple[V] | set[V]] = {}

    def __getitem__(self, key: K) -> Collection[V]:
        return self._values.get(key, ())

    def keys(self) -> Collection[K]:
        return self._values.keys()

    def add(self, key: K, value: V) -> None:
        values = self._values.get(key)
        if values is None:
            self._values[key] = (value,)
        elif isinstance(values, set):
            values.add(value)
        elif value not in values:
            self._values[key] = {*values, value}

    def discard(self, key: K, value: V) -> None:
        values = self._values.get(key, ())
        if value not in values:
            return
        if isinstance(values, set) and len(values) > 1:
            values.remove(value)
        else:
            del self._values[key]
