"""The state machine of a node whose endpoints leave clients unanswered. It does no I/O and reads no clock.

Manifest files have no nodes that could be asked. There, each address stands for a node of its own.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

from vipline.daemon.healthcheck.endpoint_state import RECOVERY_SECONDS, VERDICT_SECONDS
from vipline.daemon.healthcheck.members import Member

# A silence may have begun this long before a client's packet shows it.
_LAG_SECONDS = 3.0
_PROBE_INTERVAL, _LATER_PROBE_INTERVAL = 0.5, 4.0


class NodePhase(Enum):
    # Clients go unanswered there, and it is being probed.
    SUSPECT = auto()
    DEAD = auto()
    ALIVE = auto()


@dataclass
class NodeState:
    # When the first client went unanswered.
    since: float
    state: NodePhase = NodePhase.SUSPECT
    # The addresses whose open connections have been given up.
    reset: set[str] = field(default_factory=set)

    def heard(self) -> None:
        """Any packet from the node or one of its endpoints shows life."""
        self.state = NodePhase.ALIVE

    def probed(self, *, answers: bool, reference_answers: bool, is_confirmed: bool, now: float) -> None:
        """Without an answer from a reference node, it is this node that is cut off, or a firewall that drops probes."""
        if answers or not reference_answers or now - self.since > VERDICT_SECONDS + RECOVERY_SECONDS:
            self.state = NodePhase.ALIVE
        elif self.state is NodePhase.SUSPECT and is_confirmed:
            self.state = NodePhase.DEAD

    def probe_interval(self, now: float) -> float:
        if self.state is NodePhase.SUSPECT:
            return 0.0
        return _PROBE_INTERVAL if now - self.since < RECOVERY_SECONDS + 5 else _LATER_PROBE_INTERVAL

    def connections_are_lost(self, member: Member, withdrawn_at: float, now: float) -> bool:
        """The API confirms a death by withdrawing an endpoint during the silence, unless that was shutting down."""
        is_confirmed = not member.is_serving and not member.is_terminating and withdrawn_at > self.since - _LAG_SECONDS
        return self.state is NodePhase.DEAD and (is_confirmed or now - self.since >= RECOVERY_SECONDS)
