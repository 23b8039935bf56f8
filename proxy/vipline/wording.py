"""Phrases that reports and log lines share."""

from collections.abc import Iterable


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and a count of the rest."""
    listed = list(map(str, names))
    more = len(listed) - most
    return ", ".join(listed[:most]) + f" and {more:,} more" * (more > 0)
