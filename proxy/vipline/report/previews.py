"""What the reports on a repository have in common: environments, placeholders and warnings."""

import re
from collections.abc import Iterable, Iterator, Mapping

from vipline.report import Styled

_ADDRESS = re.compile(r"[0-9]+(?:\.[0-9]+){3}|[0-9a-f]+::[0-9a-f:]*")


def tag(environment: str | None) -> str:
    """What comes before a Service's name. The directory that the user has named needs nothing."""
    return f"[{environment}] " if environment and environment != "." else ""


def placeholders_in(texts: Iterable[str], placeholders: Mapping[str, str]) -> dict[str, str]:
    words = {word for text in texts for word in _ADDRESS.findall(text)} if placeholders else set()
    return {address: placeholders[address] for address in sorted(words) if address in placeholders}


def placeholders_text(placeholders: Mapping[str, str]) -> Iterator[Styled]:
    for address, stands_for in placeholders.items():
        yield Styled(f"{address} is a placeholder for {stands_for}.", "dim")


def remarks_text(remarks: Iterable[str]) -> Iterator[Styled]:
    return (Styled(f"Remark: {remark}", "yellow") for remark in remarks)
