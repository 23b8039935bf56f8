"""The chains to rewrite, as lines to read and as input for iptables-restore."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from zlib import crc32

from vipline.addresses import Family
from vipline.backend import Line, Plan, RuleCount
from vipline_backends.iptables.accepts import is_accept_jump
from vipline_backends.iptables.syntax import BUILT_IN, FILTER, NAT, ChainId, Rules, owners, program_of
from vipline_backends.kit.nft.tables import TablesPlan
from vipline_backends.kit.rules import changed_rules

ROUTE_LOCALNET = "net.ipv4.conf.all.route_localnet"


class Rewrite(NamedTuple):
    """A chain's rules before and after, or None where it does not exist. For a built-in chain, only our rules."""

    old: Rules | None
    new: Rules | None


@dataclass
class FamilyPlan:
    family: Family
    rewrites: dict[ChainId, Rewrite] = field(default_factory=dict)
    owned: Counter[str] = field(default_factory=Counter)

    @property
    def program(self) -> str:
        return program_of(self.family)

    def lines(self) -> Iterator[Line]:
        for (table, name), (old, new) in sorted(self.rewrites.items()):
            command = f"{self.program} -t {table}"
            sides = {"-": (old or (), owners(old or ())), "+": (new or (), owners(new or ()))}
            if name not in BUILT_IN and (old is None or new is None):
                owner = owners(old or new or ("",))[0] if "-SVC-" in name else None
                yield Line(owner, "+" if old is None else "-", f"{command} -N {name}")
            for sign, place in changed_rules(old or (), new or ()):
                rules, services = sides[sign]
                yield Line(
                    services[place], sign, f"{command} {'-I' if name in BUILT_IN else '-A'} {name} {rules[place]}"
                )

    def tables(self) -> list[str]:
        """The nat table comes first, because the filter table's old blocks ignore what has been translated."""
        return sorted({chain.table for chain in self.rewrites}, key=lambda table: (table != NAT, table))

    def script(self, accept_positions: Mapping[str, int] | None = None) -> list[str]:
        """The input of `iptables-restore --noflush`, which empties each chain that is declared.

        `accept_positions` has `accepts.position` for each built-in chain. Without it, the accepts go last.
        """
        lines = []
        for table in self.tables():
            chains = sorted((chain.name, rewrite) for chain, rewrite in self.rewrites.items() if chain.table == table)
            lines += [f"*{table}", *(f":{name} - [0:0]" for name, _ in chains if name not in BUILT_IN)]
            for name, (old, new) in chains:
                if name in BUILT_IN:
                    lines += (f"-D {name} {rule}" for rule in old or ())
                    for rule in reversed(new or ()):
                        if not is_accept_jump(rule):
                            lines.append(f"-I {name} {rule}")
                        elif accept_positions is None:
                            lines.append(f"-A {name} {rule}")
                        else:
                            lines.append(f"-I {name} {accept_positions[name] + 1} {rule}")
                else:
                    lines += (f"-A {name} {rule}" for rule in new or ())
            deletions = (f"-X {name}" for name, (_, new) in chains if new is None and name not in BUILT_IN)
            # In the order of their names, iptables-legacy would rebuild its index of chains again and again.
            lines += [*sorted(deletions, key=lambda line: crc32(line.encode(errors="surrogateescape"))), "COMMIT"]
        return lines


@dataclass
class IptablesPlan(Plan):
    families: list[FamilyPlan]
    # The new value of route_localnet, if it changes. It goes off before the rules change, and on after.
    route_localnet: bool | None = None
    retry_tables: TablesPlan | None = None

    def lines(self) -> Iterator[Line]:
        for plan in self.families:
            yield from plan.lines()
        if self.route_localnet is not None:
            yield Line(None, "+" if self.route_localnet else "-", f"sysctl -w {ROUTE_LOCALNET}=1")
        if self.retry_tables:
            yield from self.retry_tables.lines()

    def __bool__(self) -> bool:
        return (
            self.route_localnet is not None or bool(self.retry_tables) or any(plan.rewrites for plan in self.families)
        )

    def rule_counts(self) -> Iterator[RuleCount]:
        for plan in self.families:
            for table in NAT, FILTER:
                written = sum(
                    len(rewrite.new or ()) for chain, rewrite in plan.rewrites.items() if chain.table == table
                )
                yield RuleCount(plan.family, table, plan.owned[table], written)
