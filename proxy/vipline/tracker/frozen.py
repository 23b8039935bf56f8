"""A mapping that never changes, and that is cheap to copy with a few changes."""

from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, TypeVar, cast

K = TypeVar("K")
V = TypeVar("V")


class CopiedMap(dict[K, V]):
    """For a Python for which `immutables` has no wheel, and would need a compiler. Each change copies it whole."""

    def mutate(self) -> "CopiedMap[K, V]":
        return CopiedMap(self)

    def finish(self) -> "CopiedMap[K, V]":
        return self


try:
    from immutables import Map
except ImportError:
    if not TYPE_CHECKING:
        Map = CopiedMap


class FrozenMap(Mapping[K, V]):
    """The library's own views lack the set operations that a `Mapping` promises to backends, so it is wrapped."""

    def __init__(self, content: "Map[K, V] | None" = None) -> None:
        self._content: Map[K, V] = Map() if content is None else content

    def updated(self, changes: Iterable[tuple[K, V | None]]) -> "FrozenMap[K, V]":
        """Return a copy with these values, in which None deletes a key. It shares all that is unchanged."""
        draft = self._content.mutate()
        for key, value in changes:
            if value is None:
                del draft[key]
            else:
                draft[key] = value
        return FrozenMap(draft.finish())

    def __getitem__(self, key: K) -> V:
        return self._content[key]

    def __contains__(self, key: object) -> bool:
        return key in self._content

    def __iter__(self) -> Iterator[K]:
        return iter(self._content)

    def __len__(self) -> int:
        return len(self._content)

    def __repr__(self) -> str:
        return f"FrozenMap({dict(self.items())})"

    def get(self, key: K, default: Any = None) -> Any:
        return self._content.get(key, default)

    def items(self) -> ItemsView[K, V]:
        return _Items(self)

    def values(self) -> ValuesView[V]:
        return cast(ValuesView[V], self._content.values())


class _Items(ItemsView[K, V]):
    _mapping: FrozenMap[K, V]

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return iter(self._mapping._content.items())
