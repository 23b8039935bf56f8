"""Cutting a write into transactions, and preparing the next while the kernel takes one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

_T = TypeVar("_T")


def batches(things: Iterable[_T], size_of: Callable[[_T], int], limit: int) -> Iterator[list[_T]]:
    batch: list[_T] = []
    room = limit
    for thing in things:
        size = size_of(thing)
        if batch and size > room:
            yield batch
            batch, room = [], limit
        batch.append(thing)
        room -= size
    if batch:
        yield batch


def commit_each(
    transactions: Iterator[_T], commit: Callable[[_T], None], around_large: Callable[[], AbstractContextManager[None]]
) -> None:
    """A commit lets go of the interpreter's lock, so another thread can advance `transactions` on another core.

    Most changes are one transaction, and pay for no thread.
    """
    first = next(transactions, None)
    if (second := next(transactions, None)) is None:
        return None if first is None else commit(first)

    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "preparing") as thread:
        while first is not None:
            third = thread.submit(next, transactions, None)
            with around_large():
                commit(first)
            first, second = second, third.result()
    return None
