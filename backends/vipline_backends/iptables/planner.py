"""Working out which chains of one family to rewrite."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Set
from functools import partial

from vipline.addresses import Family
from vipline.backend import Action
from vipline.model import Change, FamilyRules, Frontend, FrontendKey, Kind
from vipline_backends.iptables.actual_frontends import first_turn
from vipline_backends.iptables.fixed import MARK_CHAIN_WAS_FOUND, RuleOptions, fixed_chains
from vipline_backends.iptables.frontends import FrontendRules, Translator, counting_chains
from vipline_backends.iptables.plan import FamilyPlan, Rewrite
from vipline_backends.iptables.syntax import (
    BUILT_IN,
    ENTRY_CHAIN,
    ENTRY_RULES,
    FILTER,
    MARK_CHAIN,
    NAT,
    ChainId,
    Chains,
    Rules,
    comment,
    hooked_chain,
    is_ours,
)
from vipline_backends.iptables.tables import FamilySnapshot
from vipline_backends.iptables.tree import ADDRESSES, NODE_PORTS, Path, path_to
from vipline_backends.kit.round_robin import RoundRobinOffsets


class ChainPlanner:
    """Plans one family's chains. `rules` is None if the family is off. If they change, a new planner is made."""

    def __init__(self, family: Family, rules: FamilyRules | None, options: RuleOptions) -> None:
        self.family = family
        self.rules = rules
        # What the kernel holds once the last plan is applied.
        self.chains: Chains = {}
        # The chains that count connections, by name, and the frontends whose endpoints' health is watched.
        self.counted: dict[str, tuple[FrontendKey, Action]] = {}
        self._options = options
        self._translator = Translator(family, rules or FamilyRules(), options)
        self._leaves: dict[Path, dict[FrontendKey, tuple[Frontend, FrontendRules]]] = defaultdict(dict)
        self._branches: dict[ChainId, set[str]] = defaultdict(set)
        # For each node port, whether or not it exists, these are the `skip_node_port` rules that go before its own.
        self._skips: dict[FrontendKey, set[str]] = defaultdict(set)
        self._health_check_ports: Set[int] | None = None
        self._owned: Counter[str] = Counter()
        self._round_robin = RoundRobinOffsets()

    def plan(self, frontends: Iterable[Frontend], health_check_ports: Set[int], actual: FamilySnapshot) -> FamilyPlan:
        """Plan from `actual` to these frontends. It is called once, and `plan_changes` goes on from its result."""
        frontends = self._round_robin.adopt(frontends, partial(first_turn, actual.chains))
        plan = self._plan_changes((Change(None, frontend) for frontend in frontends), health_check_ports)
        ours = dict(self._ours(actual.chains))
        kept = {chain for chain in actual.pinned if chain in ours}
        is_first_start = not any(chain.table == NAT and is_ours(chain.name) for chain in ours)
        if MARK_CHAIN in ours and (is_first_start or MARK_CHAIN_WAS_FOUND in ours):
            kept.add(MARK_CHAIN_WAS_FOUND)
        self.chains = dict.fromkeys(kept, ()) | self.chains
        pairs = (
            (chain, Rewrite(ours.get(chain), self.chains.get(chain))) for chain in ours.keys() | self.chains.keys()
        )
        plan.rewrites = {chain: rewrite for chain, rewrite in pairs if rewrite.old != rewrite.new}
        return plan

    def _ours(self, actual: Chains) -> Iterator[tuple[ChainId, Rules]]:
        """Our chains and hooks. A jump to KUBE-MARK-MASQ is not ours, nor is that chain in a family that is off."""
        for chain, rules in actual.items():
            if chain.name in BUILT_IN:
                hooks = tuple(rule for rule in rules if is_ours(hooked_chain(chain.table, rule).name))
                if chain.table in (NAT, FILTER) and hooks:
                    yield chain, hooks
            elif (chain, rules) == (ENTRY_CHAIN, ENTRY_RULES) or (
                chain.table in (NAT, FILTER) and (is_ours(chain.name) or chain in self.chains)
            ):
                yield chain, rules

    def plan_changes(self, changes: Iterable[Change], health_check_ports: Set[int]) -> FamilyPlan:
        return self._plan_changes(map(self._round_robin.advance, changes), health_check_ports)

    def _plan_changes(self, changes: Iterable[Change], health_check_ports: Set[int]) -> FamilyPlan:
        plan = FamilyPlan(self.family, owned=self._owned)
        if self.rules is None:
            return plan
        desired: dict[ChainId, Rules | None] = {}
        paths = {path for change in changes for path in self._place(change, desired)}
        if health_check_ports is not self._health_check_ports:
            self._health_check_ports = health_check_ports
            desired |= fixed_chains(self.family, self.rules, health_check_ports, self._options)
            roots = (ChainId(table, root) for table in (NAT, FILTER) for root in (ADDRESSES, NODE_PORTS))
            desired |= {root: self.chains.get(root, ()) for root in roots}
        for path in paths:
            self._rebuild(path, desired)
        for chain, new in desired.items():
            old = self.chains.pop(chain, None)
            if new is not None:
                self.chains[chain] = new
            if old != new:
                plan.rewrites[chain] = Rewrite(old, new)
                self._owned[chain.table] += len(new or ()) - len(old or ())
        return plan

    def _place(self, change: Change, desired: dict[ChainId, Rules | None]) -> Iterator[Path]:
        """Put the frontend in its leaf, or take it out, and yield each leaf that this changes."""
        key = change.key
        path = path_to(key)
        yield path
        _, old = self._leaves[path].pop(key, (None, _NO_RULES))
        new = self._translator.translate(change.new) if change.new else _NO_RULES
        if change.new:
            self._leaves[path][key] = change.new, new
        if self._options.counts_connections:
            self._place_counters(change, desired)
        if old.chain_name:
            desired[ChainId(NAT, old.chain_name)] = None
        if new.chain_name:
            desired[ChainId(NAT, new.chain_name)] = new.chain
        if old.skip_node_port != new.skip_node_port:
            node_port = key.as_node_port()
            skips = self._skips[node_port]
            skips ^= {old.skip_node_port, new.skip_node_port} - {""}
            if not skips:
                del self._skips[node_port]
            if node_port in self._leaves.get(path_to(node_port), ()):
                yield path_to(node_port)

    def _place_counters(self, change: Change, desired: dict[ChainId, Rules | None]) -> None:
        for action, name in counting_chains(change.key).items():
            if change.new:
                desired[ChainId(NAT, name)] = (f"{comment(change.new.service)} -j RETURN",)
                self.counted[name] = change.key, action
            else:
                desired[ChainId(NAT, name)] = None
                self.counted.pop(name, None)

    def _rebuild(self, path: Path, desired: dict[ChainId, Rules | None]) -> None:
        """Write the leaf again, and grow or prune the branches that lead to it."""
        for table, content in self._leaf_rules(path).items():
            for branch in reversed(path):
                desired[ChainId(table, branch.child)] = content or None
                siblings = self._branches[ChainId(table, branch.parent)]
                (siblings.add if content else siblings.discard)(branch.rule)
                content = tuple(sorted(siblings))
            desired[ChainId(table, path[0].parent)] = content
        if not self._leaves[path]:
            del self._leaves[path]

    def _leaf_rules(self, path: Path) -> dict[str, Rules]:
        nat: list[str] = []
        blocks: list[str] = []
        cluster_ips: dict[str, str] = {}
        for key, (frontend, rules) in sorted(self._leaves[path].items()):
            if skips := sorted(self._skips.get(key, ())):
                nat += skips if rules.nat else ()
                blocks += skips if rules.filter else ()
            nat += rules.nat
            blocks += rules.filter
            if frontend.kind is Kind.CLUSTER_IP:
                cluster_ips[key.address] = frontend.service
        blocks += (self._translator.close_other_ports(*pair) for pair in cluster_ips.items())
        return {NAT: tuple(nat), FILTER: tuple(blocks)}

    def frontends_with(self, refused: Collection[str]) -> list[FrontendKey]:
        """The frontends that have any of these rules."""
        desired = set(refused)
        return [
            key
            for leaf in self._leaves.values()
            for key, (_, rules) in leaf.items()
            if not desired.isdisjoint(rules.nat + rules.filter + rules.chain)
        ]


_NO_RULES = FrontendRules((), ())
