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
_MAX_MARKDOWN = 26_000
_MAX_MARKDOWN_WARNINGS = 6_000
_MAX_RULES_OF_A_RANGE = 10
_MAX_SHARED_RULES = 500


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
    # Warnings, such as that a part was not checked in the usual way.
    remarks: list[str] = []
    # The fields below are for a comparison of manifests. First, the breakages that the change's author accepted.
    accepted: list[Consequence] = []
    # The errors that the change brought. The files or directories that have them were not checked.
    errors: list[str] = []
    # The changed files that could affect Services but were not understood, each with the reason.
    unchecked: list[str] = []
    # How many Services were checked, counting each once in each environment.
    checked: int | None = None

    @property
    def differs(self) -> bool:
        return bool(self.changes or self.consequences or self.accepted)

    @property
    def breaks(self) -> bool:
        return any(consequence.breaks for consequence in self.consequences)

    def text(self, with_rules: bool = True) -> Iterator[Styled]:
        yield from self._consequences()
        if self.consequences or self.accepted:
            yield Styled("")
        if with_rules:
            yield from self._rules()
        yield from remarks_text(self.remarks)
        yield from self._unchecked()
        if self.checked is not None:
            yield Styled(self._count())
        yield Styled(self._summary(), "bold")

    def _consequences(self) -> Iterator[Styled]:
        yield from map(_marked, self.consequences)
        yield from (Styled(f"  Accepted: {tag(consequence.environment)}{consequence}") for consequence in self.accepted)

    def _unchecked(self) -> Iterator[Styled]:
        return (Styled(f"Not checked: {line}", "yellow") for line in self.unchecked)

    def _count(self) -> str:
        return f"Checked {plural(self.checked or 0, 'Service')}."

    def _rules(self) -> Iterator[Styled]:
        with_ranges = {consequence.service for consequence in self.consequences if consequence.is_of_a_range}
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
        if self.differs:
            services = {(change.environment, change.service) for change in self.changes if change.service}
            services |= {
                (consequence.environment, consequence.service) for consequence in (*self.consequences, *self.accepted)
            }
            counts = f"{self.added:,} to add, {self.removed:,} to remove"
            summary = f"{counts}, in {plural(len(services), 'Service')} ({self.mode})."
        elif self.errors or self.unchecked:
            summary = f"Nothing differs in what could be read ({self.mode})."
        else:
            summary = f"No changes ({self.mode})."
        if broken := {
            (consequence.environment, consequence.service) for consequence in self.consequences if consequence.breaks
        }:
            summary += f" It breaks traffic to {plural(len(broken), 'Service')} (!)."
        if uncertain := {
            (consequence.environment, consequence.service) for consequence in self.consequences if consequence.uncertain
        }:
            summary += f" {plural(len(uncertain), 'Service')} cannot be judged (?)."
        if self.unchecked:
            summary += f" {plural(len(self.unchecked), 'change')} could not be checked."
        if self.errors:
            summary += f" The check fails with {plural(len(self.errors), 'error')}."
        return summary

    def markdown(self, with_rules: bool = True) -> str:
        """All that users have written is inside fences, where no mention, link or tag has any effect."""
        parts = [f"**vipline:** {self._summary()}\n"]
        if self.errors:
            parts.append(errors_markdown(self.errors))
        if self.consequences or self.accepted:
            parts.append(_fenced(line.text for line in self._consequences()))
        if self.changes and with_rules:
            parts += "<details><summary>Rules</summary>\n", _fenced(rule.text for rule in self._rules()), "</details>\n"
        if self.remarks or self.unchecked:
            lines = *self._unchecked(), *remarks_text(self.remarks)
            parts.append(_fenced((line.text for line in lines), _MAX_MARKDOWN_WARNINGS))
        if self.checked is not None:
            parts.append(f"{self._count()}\n")
        return "\n".join(parts)


def errors_markdown(errors: Iterable[str]) -> str:
    return _fenced((f"- Error: {error}" for error in errors), _MAX_MARKDOWN_WARNINGS)


def _marked(consequence: Consequence) -> Styled:
    mark, style = ("!", "red") if consequence.breaks else ("?", "yellow") if consequence.uncertain else (" ", "")
    return Styled(f"{mark} {tag(consequence.environment)}{consequence}", style)


def _fenced(lines: Iterable[str], limit: int = _MAX_MARKDOWN) -> str:
    text = "\n".join(map(printable, lines)).rstrip("\n")
    if len(text) > limit:
        kept = text[:limit].rpartition("\n")[0]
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
    return sorted(consequences, key=lambda consequence: (not consequence.breaks, not consequence.uncertain))


def combine_plans(mode: str, by_environment: Mapping[str, PlanReport]) -> PlanReport:
    total = PlanReport(mode, 0, 0, [])
    for name, report in by_environment.items():
        total.added += report.added
        total.removed += report.removed
        total.changes += (replace(change, environment=name or None) for change in report.changes)
        total.consequences += (replace(consequence, environment=name or None) for consequence in report.consequences)
        total.placeholders |= report.placeholders
    total.consequences = _worst_first(total.consequences)
    return total
