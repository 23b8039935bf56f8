"""Cutting a write into transactions."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import TypeVar

_T = TypeVar("_T")


def batches(items: Iterable[_T], size_of: Callable[[_T], int], limit: int) -> Iterator[list[_T]]:
    batch: list[_T] = []
    room = limit
    for item in items:
        size = size_of(item)
        if batch and size > room:
            yield batch
            batch = []
            room = limit
        batch.append(item)
        room -= size
    if batch:
        yield batch


def commit_each(
    transactions: Iterator[_T], commit: Callable[[_T], None], around_large: Callable[[], AbstractContextManager[None]]
) -> None:
    """`around_large` wraps each commit, unless there is only one, as for most changes."""
    upcoming = deque(islice(transactions, 2))
    around = around_large if len(upcoming) > 1 else nullcontext
    while upcoming:
        with around():
            commit(upcoming.popleft())
        if not upcoming:
            upcoming.extend(islice(transactions, 1))
