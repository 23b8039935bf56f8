"""Reading, writing and removing chains, with the legacy programs."""

import contextlib
from collections.abc import Collection

from vipline.addresses import Family
from vipline.errors import Unavailable
from vipline.kernel import xtables
from vipline_backends.iptables import accepts
from vipline_backends.iptables.legacy import programs, raw
from vipline_backends.iptables.legacy.watch import Watch
from vipline_backends.iptables.plan import FamilyPlan, Rewrite
from vipline_backends.iptables.syntax import BUILT_IN, FILTER, INPUT, NAT, TABLES, ChainId, Chains, hooked_chain
from vipline_backends.iptables.tables import FamilySnapshot, Selector, Variant

# Older versions of iptables are not tested, and before 1.8.6 they cannot be told which lock file to take.
_MIN_VERSION = (1, 8, 7)


class LegacyTables(Variant):
    variant = "legacy"

    def __init__(self) -> None:
        self._watch: Watch | None = None

    def check(self) -> None:
        if (found := programs.version()) < _MIN_VERSION:
            minimum, installed = (".".join(map(str, version)) for version in (_MIN_VERSION, found))
            raise Unavailable(f"iptables-legacy is version {installed or 'unknown'}, and must be {minimum} or later")

    def close(self) -> None:
        self._watch = None

    def watch(self) -> None:
        self._watch = Watch()

    def drifted(self) -> bool:
        return self._watch is not None and self._watch.drifted()

    def chains(self, family: Family) -> list[ChainId]:
        return [ChainId(table, name) for table in TABLES for name in raw.chain_names(family, table)]

    def read(self, family: Family, is_selected: Selector) -> FamilySnapshot:
        chains: Chains = {}
        pinned: set[ChainId] = set()
        tables = {chain.table for chain in self.chains(family) if is_selected(chain)}
        if is_selected(INPUT) and raw.has_direct_guard(family):  # That rule outlasts the deletion of our chains.
            tables.add(FILTER)
        for table in sorted(tables):
            for chain, rules in programs.save(family, table).items():
                if is_selected(chain):
                    chains[chain] = rules
                elif jumps := tuple(rule for rule in rules if is_selected(hooked_chain(table, rule))):
                    if chain.name in BUILT_IN:
                        chains[chain] = jumps
                    else:
                        pinned.update(hooked_chain(table, rule) for rule in jumps)
        return FamilySnapshot(chains, pinned)

    def packets(self, family: Family, names: Collection[str]) -> dict[str, int]:
        # A writer replaces the table, and only then puts the old counts back.
        with programs.locked():
            copy = xtables.fetch(family, NAT)
        return {name: count for name, count in raw.first_packet_counts(copy) if name in names}

    def write(self, plan: FamilyPlan) -> None:
        if plan.rewrites:
            watching = self._watch.writing(plan.family, plan.tables()) if self._watch else contextlib.nullcontext()
            with programs.locked() as lock, watching:
                programs.restore(plan.family, plan.script(_accept_positions(plan)), lock)

    def unhook(self, family: Family, is_selected: Selector) -> None:
        actual = self.read(family, is_selected).chains
        self.write(
            FamilyPlan(
                family, {chain: Rewrite(rules, None) for chain, rules in actual.items() if chain.name in BUILT_IN}
            )
        )

    def delete(self, family: Family, is_selected: Selector, *, with_hooks: bool = False) -> None:
        """A legacy table always has all of its built-in chains, and cannot be deleted."""
        chains, pinned = self.read(family, is_selected)
        rewrites = {chain: Rewrite(rules, () if chain in pinned else None) for chain, rules in chains.items()}
        self.write(
            FamilyPlan(family, {chain: rewrite for chain, rewrite in rewrites.items() if rewrite.old != rewrite.new})
        )


def _accept_positions(plan: FamilyPlan) -> dict[str, int]:
    """Where to insert the jumps to our accepts. Hold the xtables lock, since a position is a rule number."""
    hooks = [chain for chain in plan.rewrites if chain.name in BUILT_IN and chain.table == FILTER]
    saved = programs.save(plan.family, FILTER) if hooks else {}
    positions = {}
    for chain in hooks:
        others = [rule for rule in saved.get(chain, ()) if rule not in (plan.rewrites[chain].old or ())]
        positions[chain.name] = accepts.position(others, lambda name: saved.get(ChainId(FILTER, name), ()))
    return positions
