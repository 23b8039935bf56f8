"""A mapping that never changes, and whose next version costs what differs rather than a copy of it all."""

from collections.abc import ItemsView, Iterator, KeysView, Mapping, ValuesView
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")

_MAX_OVERRIDES = 256


class Versioned(Mapping[K, V]):
    """Versions share one large dict, and each has a small one of overrides, in which None is a deletion."""

    def __init__(self, shared: dict[K, V] | None = None, overrides: dict[K, V | None] | None = None) -> None:
        self._shared = shared or {}
        self._overrides = overrides or {}

    def updated(self, changes: dict[K, V | None]) -> "Versioned[K, V]":
        version = Versioned(self._shared, self._overrides | changes)
        return version if len(version._overrides) <= _MAX_OVERRIDES else Versioned(version._merged())

    def _merged(self) -> dict[K, V]:
        if not self._overrides:
            return self._shared
        merged = self._shared.copy()
        for key, value in self._overrides.items():
            if value is None:
                merged.pop(key, None)
            else:
                merged[key] = value
        return merged

    def get(self, key: K, default: V | None = None) -> V | None:  # type: ignore[override]
        value = self._overrides[key] if key in self._overrides else self._shared.get(key)
        return default if value is None else value

    def __getitem__(self, key: K) -> V:
        if (value := self.get(key)) is None:
            raise KeyError(key)
        return value

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None  # type: ignore[arg-type]

    def __len__(self) -> int:
        steps = ((value is not None) - (key in self._shared) for key, value in self._overrides.items())
        return len(self._shared) + sum(steps)

    def __iter__(self) -> Iterator[K]:
        return iter(self._merged())

    def keys(self) -> KeysView[K]:
        return self._merged().keys()

    def values(self) -> ValuesView[V]:
        return self._merged().values()

    def items(self) -> ItemsView[K, V]:
        return self._merged().items()
