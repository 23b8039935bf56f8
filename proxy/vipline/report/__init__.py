"""What `diff`, `explain` and `status` show: as data for `-o json`, and as text made from that same data."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple


class Styled(NamedTuple):
    """One line. `style` is a colour, "bold", "dim" or empty."""

    text: str
    style: str = ""


Text = Iterable[Styled]


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], numeric: Container[int] = ()) -> Iterator[Styled]:
    """The columns whose indexes are in `numeric` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for number, row in enumerate([headings, *rows]):
        cells = (cell.rjust(widths[at]) if at in numeric else cell.ljust(widths[at]) for at, cell in enumerate(row))
        yield Styled("  ".join(cells).rstrip(), "" if number else "bold")
