"""What silence means. Every rule that turns findings into a verdict is here, and none does I/O or reads a clock."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from vipline.kernel.probe import Failure
from vipline.resolve.health import Member, Verdict

# TCP outlives a live migration or a switch's failover, so open connections get this long to recover.
RECOVERY_SECONDS = 15.0
# Kubernetes notices a dead node in under a minute. If it has not by now, the node lives and only we cannot reach it.
API_SECONDS = 120.0

_SILENCE = "it answers neither clients nor probes"
SILENT = Verdict("silent", _SILENCE)


class Findings(NamedTuple):
    """What came of asking one address, or a node and its endpoints."""

    answers_probes: bool = False
    answers_clients: bool = False
    # Nothing else off this node answered either, just before or just after.
    is_cut_off: bool = False
    has_answered_datagrams: bool = False

    @property
    def is_silent(self) -> bool:
        return not (self.answers_probes or self.answers_clients or self.is_cut_off)


def judge_address(found: Findings, *, by_datagrams: bool, from_files: bool) -> Literal["silent", "dead"] | None:
    """Many UDP servers never reply. Without Kubernetes there is no policy that could explain silence."""
    if not found.is_silent or (by_datagrams and not found.has_answered_datagrams):
        return None
    return "dead" if from_files else "silent"


def is_node_dead(found: Findings, *, another_node_answers: bool) -> bool:
    """A firewall may keep the own address of every node silent."""
    return found.is_silent and another_node_answers


def death_verdict(node: str, *, ends_connections: bool) -> Verdict:
    reason = f"its node {node} is dead: neither it nor its endpoints answer" if node else _SILENCE
    return Verdict("dead", reason, ends_connections)


def connections_are_lost(member: Member, silent_seconds: float) -> bool:
    return not member.is_serving or silent_seconds >= RECOVERY_SECONDS


def api_overrules(members: Iterable[Member], silent_seconds: float, *, is_api_reachable: bool) -> bool:
    return silent_seconds >= API_SECONDS and is_api_reachable and any(it.is_serving for it in members)


def judge_check(failure: Failure, *, answers_clients: bool, is_cut_off: bool) -> Verdict | None:
    """For an active check that has failed several times in a row. A policy may stop this node's probes alone."""
    if failure.had_connected:
        return Verdict("failing", failure.reason)
    if answers_clients or (failure.is_silence and is_cut_off):
        return None
    return Verdict("unreachable" if failure.is_silence else "failing", failure.reason)
