"""Cutting a write into transactions, and preparing the next while the kernel takes one."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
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
    ready = list(islice(transactions, 2))
    if len(ready) < 2:
        return commit(ready[0]) if ready else None

    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1, "preparing") as thread:
        while ready:
            upcoming = thread.submit(lambda: list(islice(transactions, 1)))
            for transaction in ready:
                with around_large():
                    commit(transaction)
            ready = upcoming.result()
    return None
