"""The state machine of one endpoint of one Service, while clients fail there. It does no I/O and reads no clock."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Literal

# A lone lost packet proves nothing, so silence counts once unanswered packets lie this far apart.
_CONFIRMATION_SECONDS = 0.8
# A policy's reject looks like a closed port. Other clients get this long to be accepted, and so to tell them apart.
_REFUSAL_SECONDS = 0.25
# TCP's retransmissions come ever further apart, so unanswered packets are remembered for longer than their gaps.
_MEMORY_SECONDS = 20.0
# No probe may be able to reach an endpoint, so every verdict ends after this long, and clients try it again.
VERDICT_SECONDS = 120.0
# TCP outlives a live migration or a switch's failover, so open connections get this long to recover.
RECOVERY_SECONDS = 15.0
# A sticky or hashed client is moved only when its endpoint has answered nobody for this long.
STICKY_SECONDS = 3.0
_FIRST_PROBE_INTERVAL, _MAX_PROBE_INTERVAL = 1.0, 8.0
# An open UDP port ignores a probe. One ignored probe may only have met the rate limit of ICMP errors.
_IGNORED_PROBES = 2

# What the node's own probe met. "silent" is only reported while this node can reach others.
ProbeResult = Literal["answered", "refused", "silent", "unknown"]


class EndpointPhase(Enum):
    HEALTHY = auto()
    # A client has been refused, or has had no answer. Nothing is concluded yet.
    REFUSED = auto()
    UNANSWERED = auto()
    # Clients are refused, and none is accepted.
    REFUSING = auto()
    # Neither clients nor probes get an answer.
    SILENT = auto()


@dataclass
class EndpointState:
    state: EndpointPhase = EndpointPhase.HEALTHY
    # When clients first and last failed in the present way.
    since: float = 0.0
    last_failure: float = 0.0
    next_probe: float = 0.0
    _probe_interval: float = _FIRST_PROBE_INTERVAL
    _ignored_probes: int = 0

    def _fail(self, state: EndpointPhase, at: float) -> None:
        self.state = state
        self.since = self.last_failure = self.next_probe = at
        self._probe_interval = _FIRST_PROBE_INTERVAL
        self._ignored_probes = 0

    @property
    def is_unanswered(self) -> bool:
        return self.state in (EndpointPhase.UNANSWERED, EndpointPhase.SILENT)

    @property
    def is_confirmed(self) -> bool:
        return self.is_unanswered and self.last_failure - self.since >= _CONFIRMATION_SECONDS

    def client_refused(self, at: float) -> None:
        if self.state not in (EndpointPhase.REFUSED, EndpointPhase.REFUSING):
            self._fail(EndpointPhase.REFUSED, at)

    def client_accepted(self) -> None:
        self.state = EndpointPhase.HEALTHY

    def client_unanswered(self, at: float) -> None:
        if self.state is EndpointPhase.HEALTHY:
            self._fail(EndpointPhase.UNANSWERED, at)
        elif self.is_unanswered:
            self.last_failure = max(self.last_failure, at)

    def heard(self) -> None:
        """The endpoint has sent a client a packet. That may be a reset, so it does not end a refusal."""
        if self.is_unanswered:
            self.state = EndpointPhase.HEALTHY

    def tick(self, now: float) -> None:
        if self.state is EndpointPhase.REFUSED and now - self.since >= _REFUSAL_SECONDS:
            self.state = EndpointPhase.REFUSING
            self.next_probe = now + _FIRST_PROBE_INTERVAL
        elif self.state is EndpointPhase.UNANSWERED:
            if now - self.last_failure > _MEMORY_SECONDS:
                self.state = EndpointPhase.HEALTHY
        elif now - self.since > VERDICT_SECONDS:
            self.state = EndpointPhase.HEALTHY

    def wants_probe(self, now: float) -> bool:
        return self.state not in (EndpointPhase.HEALTHY, EndpointPhase.REFUSED) and now >= self.next_probe

    def probed(self, result: ProbeResult, now: float) -> None:
        if self.state is EndpointPhase.REFUSING:
            self._ignored_probes = 0 if result == "refused" else self._ignored_probes + 1
            if result == "answered" or self._ignored_probes == _IGNORED_PROBES:
                self.state = EndpointPhase.HEALTHY
            self.next_probe = now + _FIRST_PROBE_INTERVAL
        elif result == "silent" and self.state is EndpointPhase.UNANSWERED:
            if self.is_confirmed:
                self.state = EndpointPhase.SILENT
                self.since = max(self.since, now - RECOVERY_SECONDS)
                self._probe_interval = _FIRST_PROBE_INTERVAL
            self.next_probe = now + self._probe_interval
            self._probe_interval = min(2 * self._probe_interval, _MAX_PROBE_INTERVAL)
        elif self.state is EndpointPhase.SILENT and result != "silent":
            self.state = EndpointPhase.HEALTHY
        else:
            # A client that a policy denies may fail for ever, and must cause ever fewer probes.
            self.next_probe = now + self._probe_interval
            self._probe_interval = min(2 * self._probe_interval, _MAX_PROBE_INTERVAL)
