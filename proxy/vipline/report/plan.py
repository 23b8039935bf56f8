"""A plan: what it means for each Service, and then its rules, grouped by Service."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from vipline.backend import Line
from vipline.impact.consequences import Consequence
from vipline.report import Styled, plural
from vipline.report.previews import placeholders_in, placeholders_text, remarks_text, tag
from vipline.runtime.logs import printable

# GitHub refuses a comment of more than 65,536 characters.
_MAX_MARKDOWN, _MAX_MARKDOWN_REMARKS = 28_000, 6_000
_MAX_RULES_OF_A_RANGE, _MAX_SHARED_RULES = 10, 500


class Rule(Struct):
    sign: str
    text: str


class ServiceChange(Struct):
    service: str | None
    rules: list[Rule]
    environment: str | None = None


class PlanReport(Struct):
    mode: str
    added: int
    removed: int
    changes: list[ServiceChange]
    consequences: list[Consequence] = []
    # The made-up addresses in the rules, with what each stands for.
    placeholders: dict[str, str] = {}
    # What was not checked, or not in the usual way.
    remarks: list[str] = []

    @property
    def differs(self) -> bool:
        return bool(self.changes or self.consequences)

    @property
    def breaks(self) -> bool:
        return any(it.breaks for it in self.consequences)

    def text(self) -> Iterator[Styled]:
        for it in self.consequences:
            yield _marked(it)
        if self.consequences:
            yield Styled("")
        yield from self._rules()
        yield from remarks_text(self.remarks)
        yield Styled(self._summary(), "bold")

    def _rules(self) -> Iterator[Styled]:
        with_ranges = {it.service for it in self.consequences if it.is_of_a_range}
        for change in self.changes:
            yield Styled(
                tag(change.environment) + (f"Service {change.service}" if change.service else "Shared rules"), "bold"
            )
            # A range's table of weights or of a hash is among the shared rules.
            is_table = with_ranges and not change.service and len(change.rules) > _MAX_SHARED_RULES
            shown = change.rules[:_MAX_RULES_OF_A_RANGE] if is_table or change.service in with_ranges else change.rules
            for rule in shown:
                yield Styled(f"{rule.sign} {rule.text}", "green" if rule.sign == "+" else "red")
            if more := len(change.rules) - len(shown):
                yield Styled(f"  and {more:,} more for a port range, which `-o json` lists", "dim")
            yield Styled("")
        yield from placeholders_text(self.placeholders)

    def _summary(self) -> str:
        if not self.differs:
            return f"No changes ({self.mode})."
        services = {(it.environment, it.service) for it in self.changes if it.service}
        services |= {(it.environment, it.service) for it in self.consequences}
        summary = (
            f"{self.added:,} to add, {self.removed:,} to remove, in {plural(len(services), 'Service')} ({self.mode})."
        )
        if broken := {(it.environment, it.service) for it in self.consequences if it.breaks}:
            summary += f" It breaks traffic to {plural(len(broken), 'Service')} (!)."
        if uncertain := {(it.environment, it.service) for it in self.consequences if it.uncertain}:
            summary += f" {plural(len(uncertain), 'Service')} cannot be judged (?)."
        return summary

    def markdown(self) -> str:
        """All that users have written is inside fences, where no mention, link or tag has any effect."""
        parts = [f"**vipline:** {self._summary()}\n"]
        if self.consequences:
            parts.append(_fenced(_marked(it).text for it in self.consequences))
        if self.remarks:
            parts.append(_fenced((it.text for it in remarks_text(self.remarks)), _MAX_MARKDOWN_REMARKS))
        if self.changes:
            parts += "<details><summary>Rules</summary>\n", _fenced(it.text for it in self._rules()), "</details>\n"
        return "\n".join(parts)


def _marked(it: Consequence) -> Styled:
    mark, style = ("!", "red") if it.breaks else ("?", "yellow") if it.uncertain else (" ", "")
    return Styled(f"{mark} {tag(it.environment)}{it}", style)


def _fenced(lines: Iterable[str], most: int = _MAX_MARKDOWN) -> str:
    text = "\n".join(map(printable, lines)).rstrip("\n")
    if len(text) > most:
        kept = text[:most].rpartition("\n")[0]
        text = f"{kept}\n  and {plural(text.count(chr(10), len(kept)), 'more line')}"
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", text)))
    return f"{fence}diff\n{text}\n{fence}\n"


def report_plan(
    mode: str,
    lines: Iterable[Line],
    consequences: Sequence[Consequence] = (),
    placeholders: Mapping[str, str] | None = None,
) -> PlanReport:
    by_service: dict[str | None, list[Line]] = defaultdict(list)
    for line in lines:
        by_service[line.service].append(line)
    changes = [
        ServiceChange(service, [Rule(line.sign, line.text) for line in by_service[service]])
        for service in sorted(by_service, key=lambda service: service or "")
    ]
    rules = [rule for change in changes for rule in change.rules]
    signs = [rule.sign for rule in rules]
    used = placeholders_in((rule.text for rule in rules), placeholders or {})
    return PlanReport(mode, signs.count("+"), signs.count("-"), changes, _worst_first(consequences), used)


def _worst_first(consequences: Iterable[Consequence]) -> list[Consequence]:
    return sorted(consequences, key=lambda it: (not it.breaks, not it.uncertain))


def combine_plans(mode: str, by_environment: Mapping[str, PlanReport], remarks: Sequence[str]) -> PlanReport:
    total = PlanReport(mode, 0, 0, [], remarks=list(remarks))
    for name, report in by_environment.items():
        total.added += report.added
        total.removed += report.removed
        total.changes += (replace(it, environment=name or None) for it in report.changes)
        total.consequences += (replace(it, environment=name or None) for it in report.consequences)
        total.placeholders |= report.placeholders
    total.consequences = _worst_first(total.consequences)
    return total
