"""What the checks yield, and the report that is made of it."""

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from vipline.report import Styled, plural
from vipline.resolve.names import Names
from vipline.wording import some


class Finding(Struct):
    """Something that harms Service traffic. `fix` is a shell command, in which a word in capitals is a placeholder."""

    check: str
    summary: str
    evidence: list[str]
    fix: str
    services: list[str] = []
    # The `EndpointProbe.target` that the finding is about, if it comes from a probe.
    endpoint: str | None = None
    # The clients that were seen to fail.
    clients: list[str] = []

    def text(self, *more_evidence: str) -> Iterator[Styled]:
        yield Styled(f"{self.check}: {self.summary}", "red")
        yield from (Styled(f"    {line}") for line in (*more_evidence, *self.evidence))
        if self.clients:
            yield Styled(f"    Clients: {some(self.clients)}.")
        if self.services:
            yield Styled(f"    Affects {some(self.services)}.")
        yield Styled(f"    Fix: {self.fix}", "bold")
        yield Styled("")


class Note(Struct, frozen=True, rename="camel"):
    """Something that could not be checked, or that does no harm as far as we can see."""

    check: str
    text: str
    ran_out_of_time: bool = False
    # As for `Finding`.
    endpoint: str | None = None


Results = Iterator[Finding | Note]


# ok: it accepts connections or, for UDP, its address answers.
# silent: it does not answer, but its node does or is not known. node-silent: neither does.
# mtu: it answers only small packets. slow: it is much slower to connect than its peers.
# rejected: a firewall answers with ICMP. hung, closing: the kernel accepts, and the server stalls or closes at once.
ProbeState = Literal["ok", "refused", "silent", "node-silent", "mtu", "slow", "rejected", "hung", "closing"]


def no_findings(checked: Sequence[str], *not_checked: str) -> Styled:
    """A bare "No findings" would be read as "no outage", which a Service proxy cannot know."""
    beyond = ", ".join(["what servers reply (such as HTTP 503)", "DNS names", *not_checked])
    return Styled(f"No findings. Checked: {', '.join(checked) or 'the nodes'}. Not checked: {beyond}.", "green")


class EndpointProbe(Struct, rename="camel"):
    """How one endpoint of the Service that was named answers this node."""

    endpoint: str
    protocol: str
    state: ProbeState
    pod: str | None = None
    node: str | None = None
    connect_ms: float | None = None
    # For the state "mtu": the largest IP packet that passes.
    passing_bytes: int | None = None
    is_finding: bool = False

    @property
    def target(self) -> str:
        return f"{self.endpoint}/{self.protocol}"

    def __str__(self) -> str:
        return Names(self.pod, self.node).after(self.target)


class Diagnosis(Struct):
    findings: list[Finding]
    notes: list[Note]
    endpoints: list[EndpointProbe] = []
    checked: list[str] = []

    @property
    def exit_status(self) -> int:
        return 1 if self.findings else 2 if any(note.ran_out_of_time for note in self.notes) else 0

    def text(self) -> Iterator[Styled]:
        if fine := sum(endpoint.state == "ok" for endpoint in self.endpoints):
            yield Styled(f"{fine} of {plural(len(self.endpoints), 'endpoint')} answer this node.", "dim")
        for finding in self.findings:
            yield from finding.text()
        yield from (Styled(f"Note: {note.text}.", "yellow") for note in self.notes)
        if self.findings:
            yield Styled(f"{plural(len(self.findings), 'finding')}.", "red")
        elif self.exit_status:
            yield Styled("Nothing was found, but a check ran out of time, so the result is incomplete.", "yellow")
        else:
            yield no_findings(self.checked, "other nodes")
