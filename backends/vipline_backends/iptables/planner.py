"""Working out which chains of one family to rewrite."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Set

from vipline.addresses import Family
from vipline.model import Change, FamilyRules, Frontend, FrontendKey, Kind
from vipline_backends.iptables.fixed import fixed_chains
from vipline_backends.iptables.frontends import FrontendRules, Translator
from vipline_backends.iptables.plan import FamilyPlan, Rewrite
from vipline_backends.iptables.syntax import (
    BUILT_IN,
    FILTER,
    MARK_MASQUERADE,
    NAT,
    PREFIX,
    ChainId,
    Chains,
    Rules,
    target_of,
)
from vipline_backends.iptables.tree import ADDRESSES, NODE_PORTS, Path, path_to


class Planner:
    """It serves one set of family rules. When they change, a new planner takes over from `chains`."""

    def __init__(self, family: Family, rules: FamilyRules | None, mark: int, drops_invalid: bool) -> None:
        self.family, self.rules = family, rules
        self.chains: Chains = {}
        self._mark, self._drops_invalid = mark, drops_invalid
        self._translator = Translator(rules or FamilyRules(), mark, family == 4)
        self._leaves: dict[Path, dict[FrontendKey, tuple[Frontend, FrontendRules]]] = defaultdict(dict)
        self._branches: dict[ChainId, set[str]] = defaultdict(set)
        self._health_check_ports: Set[int] | None = None
        self._owned: Counter[str] = Counter()

    def plan(self, frontends: Iterable[Frontend], health_check_ports: Set[int], held: Chains) -> FamilyPlan:
        """The first plan of this planner. `held` may have other programs' chains too."""
        plan = self.plan_changes((Change(None, frontend) for frontend in frontends), health_check_ports)
        ours: Chains = {}
        pinned: Chains = {}
        for chain, rules in held.items():
            if chain.table not in (NAT, FILTER):
                continue
            if chain.name.startswith(PREFIX) or (chain.name == MARK_MASQUERADE and chain in self.chains):
                ours[chain] = rules
                continue
            jumps = tuple(rule for rule in rules if PREFIX in rule and target_of(rule).startswith(PREFIX))
            if chain.name not in BUILT_IN:
                # A chain that somebody else's rule jumps to cannot be deleted, only emptied.
                pinned |= {ChainId(chain.table, target_of(rule)): () for rule in jumps}
            elif jumps:
                ours[chain] = jumps
        self.chains = pinned | self.chains
        pairs = (
            (chain, Rewrite(ours.get(chain), self.chains.get(chain))) for chain in ours.keys() | self.chains.keys()
        )
        plan.rewrites = {chain: rewrite for chain, rewrite in pairs if rewrite.old != rewrite.new}
        return plan

    def plan_changes(self, changes: Iterable[Change], health_check_ports: Set[int]) -> FamilyPlan:
        plan = FamilyPlan(self.family, owned=self._owned)
        if self.rules is None:
            return plan
        wanted: dict[ChainId, Rules | None] = {}
        if health_check_ports is not self._health_check_ports:
            self._health_check_ports = health_check_ports
            wanted |= fixed_chains(self.family, self.rules, health_check_ports, self._mark, self._drops_invalid)
            roots = (ChainId(table, root) for table in (NAT, FILTER) for root in (ADDRESSES, NODE_PORTS))
            wanted |= {root: self.chains.get(root, ()) for root in roots}
        for path in {self._place(change, wanted) for change in changes}:
            self._rebuild(path, wanted)
        for chain, new in wanted.items():
            old = self.chains.pop(chain, None)
            if new is not None:
                self.chains[chain] = new
            if old != new:
                plan.rewrites[chain] = Rewrite(old, new)
                self._owned[chain.table] += len(new or ()) - len(old or ())
        return plan

    def _place(self, change: Change, wanted: dict[ChainId, Rules | None]) -> Path:
        path = path_to(change.key)
        if (old := self._leaves[path].pop(change.key, None)) and old[1].chain_name:
            wanted[ChainId(NAT, old[1].chain_name)] = None
        if change.new:
            rules = self._translator.translate(change.new)
            self._leaves[path][change.key] = change.new, rules
            if rules.chain_name:
                wanted[ChainId(NAT, rules.chain_name)] = rules.chain
        return path

    def _rebuild(self, path: Path, wanted: dict[ChainId, Rules | None]) -> None:
        """Write the leaf again, and grow or prune the branches that lead to it."""
        members = [member for _, member in sorted(self._leaves[path].items())]
        if not members:
            del self._leaves[path]
        cluster_ips = {it.key.address: it.service for it, _ in members if it.kind is Kind.CLUSTER_IP}
        closing = (self._translator.close_other_ports(*pair) for pair in cluster_ips.items())
        leaves = {
            NAT: tuple(rule for _, rules in members for rule in rules.nat),
            FILTER: (*(rule for _, rules in members for rule in rules.filter), *closing),
        }
        for table, content in leaves.items():
            for branch in reversed(path):
                wanted[ChainId(table, branch.child)] = content or None
                siblings = self._branches[ChainId(table, branch.parent)]
                (siblings.add if content else siblings.discard)(branch.rule)
                content = tuple(sorted(siblings))
            wanted[ChainId(table, path[0].parent)] = content

    def frontends_with(self, rule: str) -> list[FrontendKey]:
        return [
            key
            for leaf in self._leaves.values()
            for key, (_, rules) in leaf.items()
            if rule in rules.nat or rule in rules.filter or rule in rules.chain
        ]
