"""The file in which the author of a change accepts a breakage that is meant."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from vipline.config.stream import read_whole
from vipline.errors import SourceError
from vipline.impact.consequences import Consequence
from vipline.report.plan import PlanReport

FILE_NAME = ".vipline-accept"
# The start of a line of the report, so that one can be pasted. Any text after it is the author's reason.
_LINE = re.compile(r"(?:!\s*)?(?:\[(.+?)\]\s*)?([a-z0-9-]+/[a-z0-9-]+)(?::([\d-]+(?:/udp|/sctp)?)(?:/tcp)?)?(?:\s.*)?")


class Acceptance(NamedTuple):
    environment: str | None
    service: str
    port: str | None

    def covers(self, consequence: Consequence) -> bool:
        environment = (consequence.environment or ".").rstrip("/")
        is_there = self.environment is None or self.environment.rstrip("/") == environment
        return is_there and self.service == consequence.service and self.port in (None, consequence.port)


def added(old_files: Iterable[Path], new_files: Iterable[Path]) -> list[Acceptance]:
    """Only lines that the change adds count, so that a line which is left behind accepts no later breakage."""
    old_lines = Counter(line for file in old_files for line in _lines(file, errors="replace"))
    acceptances = []
    for file in new_files:
        for number, line in enumerate(_lines(file, errors="strict"), 1):
            if old_lines[line]:
                old_lines[line] -= 1
            elif match := _LINE.fullmatch(line):
                acceptances.append(Acceptance(*match.groups()))
            elif line and not line.startswith("#"):
                raise SourceError(f"{FILE_NAME}:{number}: expected NAMESPACE/SERVICE or NAMESPACE/SERVICE:PORT")
    return acceptances


def _lines(file: Path, errors: str) -> list[str]:
    if file.is_symlink() or not file.is_file():
        return []
    try:
        return [line.strip() for line in read_whole(str(file)).decode("utf-8-sig", errors).splitlines()]
    except UnicodeDecodeError as error:
        raise SourceError(f"{FILE_NAME}: {error.reason} at byte {error.start}: save it as UTF-8") from None


def accept(report: PlanReport, acceptances: Sequence[Acceptance]) -> None:
    breakages = [consequence for consequence in report.consequences if consequence.breaks]
    accepted = [breakage for breakage in breakages if any(acceptance.covers(breakage) for acceptance in acceptances)]
    report.consequences = [consequence for consequence in report.consequences if consequence not in accepted]
    report.accepted = [replace(breakage, breaks=False) for breakage in accepted]
    for acceptance in acceptances:
        if not any(map(acceptance.covers, breakages)):
            report.remarks.append(f"{FILE_NAME} has a new line for {acceptance.service} that matches no breakage")
