"""What `diff`, `explain` and `status` show: as data for `-o json`, and as text made from that same data."""

from collections.abc import Iterable
from typing import NamedTuple


class Styled(NamedTuple):
    """One line. `style` is a colour, "bold", "dim" or empty."""

    text: str
    style: str = ""


Text = Iterable[Styled]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Iterable[object], most: int = 5) -> str:
    """The first few, and a count of the rest."""
    listed = list(map(str, names))
    more = len(listed) - most
    return ", ".join(listed[:most]) + f" and {more:,} more" * (more > 0)
