"""Taking a packet through one base chain, as the kernel would.

Where we cannot tell whether a rule applies, the walk goes on, and keeps in mind that the packet may have left there.
So a drop counts as certain only if no rule before it could have let the packet through.
"""

from dataclasses import dataclass
from typing import NamedTuple

from vipline.diagnose.doctor.rules.model import ForeignRule, ForeignTable, Packet

# The kernel's NFT_JUMP_STACK_SIZE is 16, and legacy tables have no limit.
_MAX_DEPTH = 64
_MAX_CHAINS = 10_000


class RuleLocation(NamedTuple):
    """`path` leads from the base chain to the rule's own. Without a rule, it is the base chain's policy."""

    table: ForeignTable
    path: tuple[str, ...]
    rule: ForeignRule | None


@dataclass
class Walk:
    """One packet's walk through a base chain. Rules that set a mark modify `packet`."""

    table: ForeignTable
    packet: Packet
    # The bits of the mark that must stay set.
    guarded_mark: int = 0
    # Where the packet is dropped, rejected or translated.
    end: RuleLocation | None = None
    untracked_at: RuleLocation | None = None
    unmarked_at: RuleLocation | None = None
    # A drop that the packet may meet.
    risk: RuleLocation | None = None
    # The first accept that is sure to match if the packet gets that far, and the first that may.
    accepted_at: RuleLocation | None = None
    maybe_accepted_at: RuleLocation | None = None
    _may_have_left: bool = False
    _chains: int = 0

    def through(self, chain: str) -> None:
        if not self._chain((chain,), is_certain=True) and self.table.hooks[chain].drops_by_policy:
            self._stop(RuleLocation(self.table, (chain,), None), is_certain=True)

    def _stop(self, place: RuleLocation, is_certain: bool) -> None:
        if is_certain and not self._may_have_left:
            self.end = place
        elif not place.rule or place.rule.verdict in ("drop", "reject"):
            self.risk = self.risk or place

    def _accept(self, location: RuleLocation, is_sure: bool) -> None:
        self.maybe_accepted_at = self.maybe_accepted_at or location
        if is_sure:
            self.accepted_at = self.accepted_at or location

    def _chain(self, path: tuple[str, ...], is_certain: bool) -> bool:
        """Walk one chain. Returns whether a packet that enters it is sure to get a final verdict."""
        self._chains += 1
        if len(path) > _MAX_DEPTH or self._chains > _MAX_CHAINS:
            self._may_have_left = True
            return False
        may_return = False
        for rule in self.table.rules_for(path[-1], self.packet):
            if (applies := rule.applies_to(self.packet)) is False:
                continue
            is_sure = is_certain and bool(applies) and not may_return
            verdict = rule.verdict
            if rule.assignments or rule.untracks:
                self._change(RuleLocation(self.table, path, rule), is_sure)
            is_final = bool(verdict)
            if verdict in ("jump", "goto"):
                is_final = self._chain((*path, rule.target), is_sure)
            elif verdict in ("accept", "queue"):
                self._accept(RuleLocation(self.table, path, rule), is_sure and verdict == "accept")
                self._may_have_left = True
            elif verdict and verdict != "return":
                self._stop(RuleLocation(self.table, path, rule), is_sure)
            if verdict == "return" or (verdict == "goto" and not is_final):
                if applies:
                    return False
                may_return = True
            elif is_final and applies:
                return not may_return
        return False

    def _change(self, place: RuleLocation, is_sure: bool) -> None:
        assert place.rule
        packet = self.packet
        is_certain = is_sure and not self._may_have_left
        if place.rule.untracks and is_certain:
            self.untracked_at = place
        for name, value in place.rule.assignments:
            old = packet.get(name)
            new = value(packet)
            packet[name] = new if is_sure or new == old else None
            if name == "mark" and is_certain and old and new is not None and old & ~new & self.guarded_mark:
                self.unmarked_at = place
