"""Finding the ranges that may hold a number, among the tens of thousands of a ban list."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Generic, TypeVar

_T = TypeVar("_T")


class RangeIndex(Generic[_T]):
    """A range is filed under the upper bits of its two ends, without as many lower bits as its length has."""

    def __init__(self) -> None:
        self._by_width: dict[int, dict[int, list[_T]]] = defaultdict(lambda: defaultdict(list))

    def add(self, span: range, item: _T) -> None:
        bits = (span.stop - span.start - 1).bit_length()
        for upper in {span.start >> bits, (span.stop - 1) >> bits}:
            self._by_width[bits][upper].append(item)

    def near(self, number: int) -> Iterator[_T]:
        """The items whose range contains the number, and possibly a few others."""
        for bits, items in self._by_width.items():
            yield from items.get(number >> bits, ())
