"""A summary of every Service, and whether the kernel's rules match."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from vipline.errors import ConfigError
from vipline.impact.consequences import percent
from vipline.model import Forward, Frontend, Kind, Origin, Problem, one_for_each_range
from vipline.report import Styled, plural
from vipline.report.origin import timestamp
from vipline.report.plan import PlanReport
from vipline.report.previews import placeholders_in, placeholders_text, remarks_text, tag
from vipline.resolve.names import Names
from vipline.tracker import Tracker, queries

_MAX_SHARES = 12
_ONLY_A_PREVIEW = "The kernel was not read: placeholders take the place of what a cluster would add to these manifests."


class FrontendStatus(Struct):
    frontend: str
    kind: Kind
    # The endpoints that clients of any origin can get.
    endpoints: list[str]
    actions: dict[Origin, str]
    # Each endpoint's share of the new connections from Pods, from 0 to 1. A drained endpoint has 0.
    shares: dict[str, float] = {}
    scheduler: str | None = None

    def summary(self) -> str:
        blocked = {origin: action for origin, action in self.actions.items() if action != "forward"}
        if not self.endpoints:
            return f"0, {blocked[Origin.POD]}"
        details = [f"by {self.scheduler}"] if self.scheduler else []
        details += (f"{origin}: {action}" for origin, action in blocked.items())
        return ", ".join([str(len(self.endpoints)), *details])

    @property
    def has_unequal_shares(self) -> bool:
        return len(set(self.shares.values())) > 1

    def share_lines(self, names: Mapping[str, Names]) -> list[str]:
        lines = [
            f"  {endpoint}  {percent(share)}  {names.get(endpoint, '')}".rstrip()
            for endpoint, share in self.shares.items()
        ]
        more = len(lines) - _MAX_SHARES
        return [*lines[:_MAX_SHARES], f"  and {more} more: see `vipline explain`"] if more > 1 else lines


class ServiceSummary(Struct):
    service: str
    frontends: list[FrontendStatus]
    # None when the kernel could not be read.
    agrees: bool | None
    environment: str | None = None
    names: dict[str, Names] = {}
    # The same on all nodes that know the same Service and endpoints.
    revision: str = ""


class KernelStatus(Struct):
    agrees: bool | None
    detail: str


class HistoryEntry(Struct):
    time: str
    text: str


class Status(Struct):
    mode: str
    services: list[ServiceSummary]
    problems: list[Problem]
    kernel: KernelStatus
    # The recent changes of the one Service that was asked for. Only a running proxy knows them.
    history: list[HistoryEntry] | None = None
    placeholders: dict[str, str] = {}
    remarks: list[str] = []

    def text(self) -> Iterator[Styled]:
        rows = [(("SERVICE", "FRONTEND", "KIND", "ENDPOINTS"), "bold")]
        for service in self.services:
            style, mark = ("red", " *") if service.agrees is False else ("", "")
            name = tag(service.environment) + service.service + mark
            if not service.frontends:
                rows.append(((name, "-", "-", "-"), style or "dim"))
            for index, frontend in enumerate(service.frontends):
                rows.append((("" if index else name, frontend.frontend, frontend.kind, frontend.summary()), style))
                is_new = not index or frontend.shares != service.frontends[index - 1].shares
                if is_new and (frontend.has_unequal_shares or (len(self.services) == 1 and service.names)):
                    rows += ((("", "", "", line), "dim") for line in frontend.share_lines(service.names))
        widths = [max(len(cells[column]) for cells, _ in rows) for column in range(4)]
        for cells, style in rows:
            yield Styled("  ".join(map(str.ljust, cells, widths)).rstrip(), style)
        yield Styled("")
        shown = (frontend.frontend for service in self.services for frontend in service.frontends)
        yield from placeholders_text(placeholders_in(shown, self.placeholders))
        yield from remarks_text(self.remarks)
        for problem in self.problems:
            yield Styled(f"{problem.kind.capitalize()}: {problem.service}: {problem.message}", "yellow")
        if self.history is not None:
            yield Styled("Recent changes" if self.history else "The running proxy remembers no change of it.", "bold")
            yield from (Styled(f"  {entry.time}  {entry.text}") for entry in self.history)
            yield Styled("")
        frontends = sum(len(service.frontends) for service in self.services)
        yield Styled(f"{plural(len(self.services), 'Service')}, {plural(frontends, 'frontend')}, {self.mode} mode.")
        yield Styled(self.kernel.detail, {True: "green", False: "red", None: "yellow"}[self.kernel.agrees])


def report_status(mode: str, tracker: Tracker, plan: PlanReport | str) -> Status:
    """`plan` is what the kernel lacks, or the reason why it could not be read."""
    by_service: dict[str, list[Frontend]] = defaultdict(list)
    for frontend in tracker.ruleset.frontends.values():
        by_service[frontend.service].append(frontend)
    if isinstance(plan, str):
        kernel = KernelStatus(None, f"The kernel was not read: {plan}.")
        differing = None
    else:
        difference = f"The kernel differs (*): {plan.added:,} to add, {plan.removed:,} to remove. See `vipline diff`."
        kernel = KernelStatus(not plan.changes, difference if plan.changes else "The kernel agrees.")
        differing = {change.service for change in plan.changes}
    services = [
        ServiceSummary(
            name,
            _frontends(by_service[name]),
            None if differing is None else name not in differing,
            names={str(endpoint): pod for endpoint, pod in queries.endpoint_names(tracker, name).items()},
            revision=queries.revision(tracker, name),
        )
        for name in tracker.services()
    ]
    return Status(mode, services, tracker.problems(), kernel)


def preview_status(
    mode: str, trackers: Mapping[str, Tracker], placeholders: Mapping[str, str], remarks: Sequence[str]
) -> Status:
    """The combined status of a repository's environments."""
    total = Status(mode, [], [], KernelStatus(None, _ONLY_A_PREVIEW), remarks=list(remarks))
    for name, tracker in trackers.items():
        status = report_status(mode, tracker, "")
        total.services += (replace(service, environment=name or None) for service in status.services)
        total.problems += (
            Problem(problem.service, problem.kind, tag(name) + problem.message) for problem in status.problems
        )
    total.placeholders = _placeholders_of(total.services, placeholders)
    return total


def _placeholders_of(services: Sequence[ServiceSummary], placeholders: Mapping[str, str]) -> dict[str, str]:
    frontends = (frontend for service in services for frontend in service.frontends)
    return placeholders_in(
        (text for frontend in frontends for text in (frontend.frontend, *frontend.endpoints)), placeholders
    )


def narrow_status(status: Status, service: str, history: Mapping[str, Sequence[tuple[float, str]]] | None) -> Status:
    """A Service that has been deleted can still be asked for, while the proxy remembers it."""
    found = [entry for entry in status.services if entry.service == service]
    if not found and service not in (history or {}):
        raise ConfigError(f"there is no Service {service}: `vipline status` lists them")
    events = (
        None
        if history is None
        else [HistoryEntry(timestamp(time) or "", text) for time, text in history.get(service, ())]
    )
    problems = [problem for problem in status.problems if problem.service == service]
    placeholders = _placeholders_of(found, status.placeholders)
    return replace(status, services=found, problems=problems, history=events, placeholders=placeholders)


def _frontends(frontends: Sequence[Frontend]) -> list[FrontendStatus]:
    statuses = []
    for frontend in sorted(
        one_for_each_range(frontends), key=lambda frontend: (list(Kind).index(frontend.kind), frontend.key)
    ):
        outcomes = {origin: frontend.outcome(origin) for origin in Origin}
        endpoints = {
            endpoint for outcome in outcomes.values() if isinstance(outcome, Forward) for endpoint in outcome.endpoints
        }
        actions = {
            origin: "forward" if isinstance(outcome, Forward) else str(outcome) for origin, outcome in outcomes.items()
        }
        status = FrontendStatus(frontend.label, frontend.kind, list(map(str, sorted(endpoints))), actions)
        if isinstance(pool := frontend.pod, Forward):
            shares = pool.shares() | dict.fromkeys(pool.drained, 0.0)
            status.shares = {str(endpoint): shares[endpoint] for endpoint in sorted(shares)}
            status.scheduler = pool.scheduler
        statuses.append(status)
    return statuses
