"""What happens to a connection, and why. It reads the core's frontends and their reasons, and decides nothing."""

from collections.abc import Iterator, Mapping, Sequence, Set
from ipaddress import ip_address
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from vipline.addresses import family_of, parse_address
from vipline.errors import ConfigError
from vipline.impact.consequences import percent
from vipline.model import (
    PROTOCOL_NUMBERS,
    Block,
    FamilyRules,
    Forward,
    Frontend,
    FrontendKey,
    Kind,
    Origin,
    PodInterface,
    match_frontend,
    one_for_each_range,
)
from vipline.report import Styled
from vipline.report.previews import placeholders_in, placeholders_text, remarks_text, tag
from vipline.resolve.names import Names
from vipline.resolve.port import Reasons
from vipline.resolve.ranges import reasons_at
from vipline.resolve.unowned import outcome_without_frontend
from vipline.tracker import Tracker, queries

_ORIGIN_NAMES = {Origin.POD: "Pods", Origin.NODE: "this node", Origin.OUTSIDE: "outside"}
_BASES = {"node hints": "hinted for this node", "zone hints": "hinted for this zone", "terminating": "none is ready"}


class LocalHost(NamedTuple):
    addresses: frozenset[str]
    # The interface that the source's packets arrive on, if one was given.
    source_interface: str | None


class LeftOut(Struct):
    endpoint: str
    reason: str


class Decision(Struct, rename="camel"):
    origins: list[Origin]
    action: str  # forward, reject or drop
    reason: str | None = None
    endpoints: list[str] = []
    left_out: list[LeftOut] = []
    masquerade: bool = False
    # The endpoint that is the source itself, and so is masqueraded in any case.
    hairpin: list[str] = []
    affinity_seconds: int | None = None
    # Each endpoint's share of new connections, from 0 to 1.
    shares: dict[str, float] = {}
    scheduler: str | None = None

    def text(self, names: Mapping[str, Names]) -> Iterator[Styled]:
        how = [self.action, *(["with masquerade"] if self.masquerade else [])]
        how += [f"by {self.scheduler}"] if self.scheduler else []
        how += [f"sticky for {self.affinity_seconds} s"] if self.affinity_seconds else []
        origins = (
            "anywhere"
            if len(self.origins) == len(Origin)
            else " and ".join(map(_ORIGIN_NAMES.__getitem__, self.origins))
        )
        yield Styled(f"  From {origins}: {', '.join(how)}" + (f" ({self.reason})" if self.reason else ""))
        for endpoint in self.endpoints:
            hairpin = ", hairpin, masqueraded" if endpoint in self.hairpin else ""
            line = f"    + {endpoint}  {percent(self.shares[endpoint])}{hairpin}  {names.get(endpoint, '')}"
            yield Styled(line.rstrip(), "green")
        for left in self.left_out:
            yield Styled(f"    - {left.endpoint}  {left.reason}  {names.get(left.endpoint, '')}".rstrip(), "dim")


class Explained(Struct, rename="camel"):
    frontend: str
    decisions: list[Decision]
    service: str | None = None
    port_name: str | None = None
    kind: Kind | None = None
    policy: str | None = None
    allowed_sources: list[str] | None = None
    environment: str | None = None
    names: dict[str, Names] = {}

    def text(self) -> Iterator[Styled]:
        port = f", port {self.port_name}" if self.port_name else ""
        owner = f"{self.kind} of Service {self.service}{port}" if self.service else "no Service's frontend"
        yield Styled(f"{tag(self.environment)}{self.frontend}: {owner}", "bold")
        if self.policy:
            yield Styled(f"  {self.policy}")
        if self.allowed_sources is not None:
            yield Styled(f"  Sources allowed: {', '.join(self.allowed_sources) or 'none'}")
        for decision in self.decisions:
            yield from decision.text(self.names)


class Explanation(Struct):
    frontends: list[Explained]
    # The parts of the Service that are not served at all.
    problems: list[str]
    # The parts that are served differently from what the Service asks, and the ejected endpoints.
    notes: list[str] = []
    placeholders: dict[str, str] = {}
    remarks: list[str] = []

    def text(self) -> Iterator[Styled]:
        for index, frontend in enumerate(self.frontends):
            if index:
                yield Styled("")
            yield from frontend.text()
        if not self.frontends:
            yield Styled("This Service has no frontend: it is headless, an ExternalName, another proxy's, or skipped.")
        yield from (Styled(f"Not served: {problem}", "yellow") for problem in self.problems)
        yield from (Styled(f"Note: {note}", "yellow") for note in self.notes)
        yield from placeholders_text(self.placeholders)
        yield from remarks_text(self.remarks)


def parse_target(text: str) -> FrontendKey | str:
    """A frontend, or else a Service's namespace/name."""
    where, _, protocol = text.partition("/")
    if ":" not in where and protocol:
        return text
    host, _, port = where.rpartition(":")
    address = parse_address(host.removeprefix("[").removesuffix("]"))
    known = [name for name in PROTOCOL_NUMBERS if name == (protocol.lower() or "tcp")]
    if not (address and known and port.isdecimal() and len(port) < 6 and 0 < int(port) < 65536):
        raise ConfigError(f"{text!r} is not ADDRESS:PORT[/PROTOCOL], like 10.96.0.10:53/udp, or NAMESPACE/SERVICE")
    return FrontendKey(address, known[0], int(port))


def explain(tracker: Tracker, target: FrontendKey | str, source: str | None, host: LocalHost) -> Explanation:
    frontends = tracker.ruleset.frontends
    if isinstance(target, str):
        if target not in tracker.services():
            raise ConfigError(f"there is no Service {target}: `vipline status` lists them")
        service = target
        found = sorted(
            one_for_each_range(frontend for frontend in frontends.values() if frontend.service == target),
            key=lambda frontend: frontend.key,
        )
        found = [frontend for frontend in found if source is None or frontend.key.family == family_of(source)]
    else:
        if source and family_of(source) != target.family:
            raise ConfigError(f"the source {source} and {target.address} are not of one family")
        frontend = _match(tracker, target, host)
        if frontend is None:
            return Explanation([Explained(str(target), [_unmatched(tracker, target, host)])], [])
        service = frontend.service
        found = [frontend]
    reasons = queries.reasons(tracker, service)
    explained = [
        _explain(matched, reasons_at(matched, reasons), tracker.ruleset.families[matched.key.family], source, host)
        for matched in found
    ]
    for entry, frontend in zip(explained, found, strict=True):
        entry.frontend = frontend.label if isinstance(target, str) else entry.frontend
    problems = [problem for problem in tracker.problems() if problem.service == service]
    return Explanation(
        explained,
        [problem.message for problem in problems if problem.kind in ("skipped", "conflict")],
        [problem.message for problem in problems if problem.kind in ("degraded", "ejected", "steered")],
    )


def explain_preview(
    trackers: Mapping[str, Tracker],
    placeholders: Mapping[str, str],
    remarks: Sequence[str],
    target: FrontendKey | str,
    source: str | None,
) -> Explanation:
    """Explain the target in each environment of a repository that has it, ignoring this host's addresses."""
    host = LocalHost(frozenset(), None)
    total = Explanation([], [], remarks=list(remarks))
    having = [
        (name, tracker)
        for name, tracker in trackers.items()
        if (target in tracker.services() if isinstance(target, str) else _match(tracker, target, host))
    ]
    for name, tracker in having or [("", next(iter(trackers.values())))]:
        one = explain(tracker, target, source, host)
        total.frontends += (replace(frontend, environment=name or None) for frontend in one.frontends)
        total.problems += (tag(name) + problem for problem in one.problems)
        total.notes += (tag(name) + note for note in one.notes)
    total.placeholders = placeholders_in((line.text for line in total.text()), placeholders)
    return total


def _match(tracker: Tracker, key: FrontendKey, host: LocalHost) -> Frontend | None:
    rules = tracker.ruleset.families.get(key.family)
    has_node_ports = rules is not None and key.address in host.addresses and rules.has_node_ports_on(key.address)
    return match_frontend(tracker.ruleset.frontends, key, has_node_ports=has_node_ports)


def _unmatched(tracker: Tracker, key: FrontendKey, host: LocalHost) -> Decision:
    block, reason = outcome_without_frontend(tracker.ruleset, key, host.addresses)
    return Decision(list(Origin), block or "pass", reason)


def _origins(rules: FamilyRules, source: str | None, host: LocalHost) -> list[Origin]:
    if source is None:
        return list(Origin)[rules.pod_detector is None :]
    return [origin_of(rules, source, host.addresses, host.source_interface)]


def origin_of(rules: FamilyRules, source: str, host_addresses: Set[str], interface: str | None) -> Origin:
    """The origin that the rules give to a packet from `source` that arrives on `interface`."""
    detector = rules.pod_detector
    if isinstance(detector, PodInterface):
        name = interface or ""
        is_pod = name.startswith(detector.name) if detector.is_prefix else name == detector.name
    else:
        is_pod = detector is not None and ip_address(source) in detector
    return Origin.POD if is_pod else Origin.NODE if source in host_addresses else Origin.OUTSIDE


def _explain(
    frontend: Frontend, reasons: Reasons, rules: FamilyRules, source: str | None, host: LocalHost
) -> Explained:
    decisions: list[Decision] = []
    for origin in _origins(rules, source, host):
        decision = _decide(frontend, reasons, origin, source)
        if decisions and replace(decisions[-1], origins=[origin]) == decision:
            decisions[-1].origins.append(origin)
        else:
            decisions.append(decision)
    sources = None if frontend.allowed_sources is None else list(map(str, frontend.allowed_sources))
    names = {
        str(candidate.endpoint): Names(candidate.pod_name or None, candidate.node or None)
        for candidate in reasons.candidates
    }
    names = {endpoint: name for endpoint, name in names.items() if name}
    return Explained(
        str(frontend.key),
        decisions,
        frontend.service,
        frontend.port_name,
        frontend.kind,
        reasons.policy,
        sources,
        names=names,
    )


def _decide(frontend: Frontend, reasons: Reasons, origin: Origin, source: str | None) -> Decision:
    allowed = frontend.allowed_sources
    if source and allowed is not None and not any(ip_address(source) in network for network in allowed):
        return Decision([origin], Block.DROP, f"{source} is outside loadBalancerSourceRanges")
    outcome = frontend.outcome(origin)
    pool = reasons.pools[origin]
    chosen = set(pool.endpoints)
    left_out = [
        LeftOut(str(candidate.endpoint), pool.reason_against(candidate))
        for candidate in reasons.candidates
        if candidate.endpoint not in chosen
    ]
    if not isinstance(outcome, Forward):
        lack = "no endpoint on this node" if outcome is Block.DROP else "no endpoint is usable"
        return Decision([origin], outcome, "this mode cannot serve it" if chosen else lack, left_out=left_out)
    return Decision(
        [origin],
        "forward",
        _BASES.get(pool.basis),
        list(map(str, outcome.endpoints)),
        left_out,
        outcome.masquerade,
        [str(endpoint) for endpoint in outcome.endpoints if endpoint.address == source],
        outcome.affinity.seconds if outcome.affinity else None,
        {str(endpoint): share for endpoint, share in outcome.shares().items()},
        outcome.scheduler,
    )
