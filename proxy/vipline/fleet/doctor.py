"""Comparing the nodes' diagnoses. What fails from all is the Pod's fault, and what fails from some the path's."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Literal

import msgspec
from msgspec import Struct

from vipline.fleet.client_names import ClientNamer
from vipline.fleet.fanout import Fleet, NodeCoverage, node_list
from vipline.report import Styled, plural
from vipline.report.diagnosis import Diagnosis, EndpointProbe, Finding, Note, ProbeState, no_findings
from vipline.wording import some

FaultLocation = Literal["pod", "node", "path", "policy"]
_SYMPTOMS: Mapping[ProbeState, str] = {
    "refused": "refuses connections",
    "silent": "is silent",
    "mtu": "loses full-sized packets",
    "slow": "is slow to connect",
    "rejected": "is rejected by a firewall",
    "hung": "is hung (its kernel accepts connections, and the server does not answer)",
    "closing": "accepts connections and closes them at once",
}
_VERBS: Mapping[ProbeState, str] = {
    "refused": "refused by",
    "silent": "cannot reach",
    "mtu": "cannot send full-sized packets to",
    "slow": "slow to connect to",
    "rejected": "rejected by a firewall on the way to",
}


class Fault(Struct, rename="camel"):
    # "policy" is not a finding: a NetworkPolicy that shuts out other nodes would look the same.
    place: FaultLocation
    text: str
    endpoints: list[str]
    pods: list[str]
    # The node that the endpoints are on, and those from which they fail.
    node: str | None
    from_nodes: list[str]


class SharedFinding(Finding):
    nodes: list[str] = msgspec.field(default_factory=list)


class SharedNote(Note, frozen=True):
    nodes: tuple[str, ...] = ()


class ClusterDiagnosis(Struct):
    service: str | None
    endpoints: int
    faults: list[Fault]
    findings: list[SharedFinding]
    notes: list[SharedNote]
    coverage: NodeCoverage
    # What every node that answered has checked.
    checked: list[str]

    @property
    def exit_status(self) -> int:
        if self.findings or any(fault.place != "policy" for fault in self.faults):
            return 1
        return 0 if self.coverage.is_complete and not any(note.ran_out_of_time for note in self.notes) else 2

    def text(self) -> Iterator[Styled]:
        faults = [fault for fault in self.faults if fault.place != "policy"]
        if failing := len({endpoint for fault in faults for endpoint in fault.endpoints}):
            verb = "fails" if failing == 1 else "fail"
            yield Styled(f"{self.service}: {failing} of {plural(self.endpoints, 'endpoint')} {verb}", "red")
            yield from (Styled(f"  {fault.text}") for fault in faults)
            yield Styled("")
        for finding in self.findings:
            yield from finding.text(f"On {node_list(finding.nodes)}.")
        yield from (Styled(f"Note: {fault.text}.", "yellow") for fault in self.faults if fault.place == "policy")
        yield from (Styled(f"Note, from {node_list(note.nodes)}: {note.text}.", "yellow") for note in self.notes)
        yield from self.coverage.text()
        if count := len(faults) + len(self.findings):
            yield Styled(f"{plural(count, 'finding')}.", "red")
        elif self.exit_status:
            yield Styled("Nothing was found, but some nodes or checks gave no result, so this is incomplete.", "yellow")
        else:
            yield no_findings(self.checked)


def diagnose(fleet: Fleet, service: str | None, probes_all: bool) -> ClusterDiagnosis:
    words = ["doctor", "-o", "json", *(["--probe"] if probes_all else []), *(["--", service] if service else [])]
    answers, coverage = fleet.ask(words, partial(msgspec.json.decode, type=Diagnosis))
    findings = dict[tuple[str, str], SharedFinding]()
    notes = defaultdict[Note, list[str]](list)
    for node, diagnosis in answers.items():
        # `compare` replaces each node's own verdict on the endpoints that failed its probes.
        compared = {probe.target for probe in diagnosis.endpoints if probe.state != "ok"}
        for finding in diagnosis.findings:
            if finding.endpoint not in compared:
                shared = SharedFinding(*msgspec.structs.astuple(finding))
                shared = findings.setdefault((finding.check, finding.summary), shared)
                shared.nodes.append(node)
                shared.clients = [*shared.clients, *finding.clients]
        for note in diagnosis.notes:
            if note.endpoint not in compared:
                notes[note].append(node)
    probes = {node: diagnosis.endpoints for node, diagnosis in answers.items()}
    _name_clients(findings.values(), ClientNamer(fleet.kubectl, (service or "default").partition("/")[0]))
    checked: list[str] = next((diagnosis.checked for diagnosis in answers.values()), [])
    return ClusterDiagnosis(
        service,
        len({probed.endpoint for listed in probes.values() for probed in listed}),
        compare(probes),
        sorted(findings.values(), key=lambda finding: -len(finding.nodes)),
        [SharedNote(**msgspec.structs.asdict(note), nodes=tuple(nodes)) for note, nodes in notes.items()],
        coverage,
        [name for name in checked if all(name in diagnosis.checked for diagnosis in answers.values())],
    )


def _name_clients(findings: Collection[SharedFinding], namer: ClientNamer) -> None:
    names = namer.names_for({client for finding in findings for client in finding.clients})
    for finding in findings:
        finding.clients = sorted({names[address].name if address in names else address for address in finding.clients})


def compare(probes: Mapping[str, Sequence[EndpointProbe]]) -> list[Fault]:
    by_endpoint: dict[tuple[str, str], dict[str, EndpointProbe]] = defaultdict(dict)
    for node, listed in probes.items():
        for probed in listed:
            by_endpoint[probed.endpoint, probed.protocol][node] = probed
    alike: dict[tuple[FaultLocation, ProbeState, str | None, tuple[str, ...], bool], list[EndpointProbe]] = defaultdict(
        list
    )
    for _, seen in sorted(by_endpoint.items()):
        for state in _SYMPTOMS:
            if failing := tuple(node for node, probe in seen.items() if probe.state.removeprefix("node-") == state):
                probe = seen[failing[0]]
                alike[_place(seen, failing, state), state, probe.node, failing, len(failing) == len(seen)].append(probe)
    return [
        Fault(
            key[0],
            _describe(*key, endpoint_probes),
            _distinct(probe.endpoint for probe in endpoint_probes),
            _distinct(probe.pod for probe in endpoint_probes),
            key[2],
            list(key[3]),
        )
        for key, endpoint_probes in alike.items()
    ]


def _distinct(names: Iterable[str | None]) -> list[str]:
    return sorted(set(filter(None, names)))


def _place(seen: Mapping[str, EndpointProbe], failing: Sequence[str], state: ProbeState) -> FaultLocation:
    """An endpoint's own node reaches it with no path between them, and past any NetworkPolicy."""
    home = next(iter(seen.values())).node
    if state in ("hung", "closing"):
        return "pod"
    if state == "rejected" and not any(seen[node].is_finding for node in failing):
        return "policy"
    if any(node not in failing and node != home for node in seen):
        return "path"
    if state == "silent" and not any(seen[node].is_finding for node in failing):
        return "policy"
    if all(seen[node].state == "node-silent" for node in failing):
        return "node"
    return "path" if state == "mtu" or (home in seen and home not in failing) else "pod"


def _describe(
    place: FaultLocation,
    state: ProbeState,
    home: str | None,
    failing: Sequence[str],
    is_all: bool,
    probes: Sequence[EndpointProbe],
) -> str:
    pods = _distinct(probe.pod or probe.endpoint for probe in probes)
    on_home = f" on {home}" * bool(home)
    subject = f"{pods[0]}{on_home}" if len(pods) == 1 else f"the {len(pods)} endpoints{on_home} ({some(pods, 3)})"
    origins = f"all {len(failing):,} nodes" if is_all and len(failing) > 1 else node_list(failing)
    if place == "node":
        return f"{home} is unreachable from {origins}, so the fault is in that node, which has {some(pods, 3)}"
    if place == "policy":
        return f"{origins} cannot reach {subject}, as when a NetworkPolicy shuts out other nodes"
    if place == "pod":
        each = subject if len(pods) == 1 else f"each of {subject}"
        seen_from = ", as seen from" if state in ("hung", "closing") else " from"
        return f"{each} {_SYMPTOMS[state]}{seen_from} {origins}, so the fault is in the Pod"
    verb = (
        _VERBS[state]
        if _VERBS[state].startswith("cannot")
        else f"{'is' if len(failing) == 1 else 'are'} {_VERBS[state]}"
    )
    size = f": {probes[0].passing_bytes} bytes pass" if state == "mtu" else ""
    return (
        f"{origins}{' alone' * (len(failing) == 1 and not is_all)} {verb} {subject}, so the fault is in the path{size}"
    )
