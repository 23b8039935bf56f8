"""iptables mode: the `Backend` that reads, plans and writes our chains."""

import logging
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from vipline.addresses import FAMILIES, Family
from vipline.backend import Backend, Document, Footprint, Line, Observations, Removal, Snapshot, WriteFailed
from vipline.config.settings import Settings
from vipline.kernel.host import read_families
from vipline.kernel.sysctl import read_sysctl
from vipline.model import Change, Frontend, FrontendKey, Ruleset, Scheduler
from vipline_backends.iptables import loopback
from vipline_backends.iptables.accepts import FORWARD_ACCEPT, INPUT_ACCEPT
from vipline_backends.iptables.actual_frontends import actual_frontends
from vipline_backends.iptables.counters import ChainCounters, Counted
from vipline_backends.iptables.fixed import FILTER_SERVICES, NAT_SERVICES, RuleOptions, offers_loopback_node_ports
from vipline_backends.iptables.frontends import OWN_CHAINS
from vipline_backends.iptables.loopback import RouteLocalnet
from vipline_backends.iptables.plan import ROUTE_LOCALNET, FamilyPlan, IptablesPlan
from vipline_backends.iptables.planner import ChainPlanner
from vipline_backends.iptables.removal import KUBE_PROXY, VIPLINE, Remover
from vipline_backends.iptables.retry_table import TABLE_NAME, RetryTables
from vipline_backends.iptables.syntax import PREFIX, frontend_of, is_managed
from vipline_backends.iptables.tables import FamilySnapshot, RulesRefused, Variant
from vipline_backends.iptables.tree import ADDRESSES, NODE_PORTS
from vipline_backends.iptables.variant import VARIANTS, choose_variant
from vipline_backends.kit.nft.tables import TablesSnapshot

log = logging.getLogger(__name__)

# A repair waits until no other program has edited our rules for this long. The wait has a deadline.
_QUIET_SECONDS = 0.3
_MAX_WAIT_SECONDS = 1.0
# While our chains are flushed but not yet deleted, a repair waits for this long.
_FLUSHED_SECONDS = 3.0
_POLL_SECONDS = 0.05


@dataclass
class IptablesSnapshot(Snapshot):
    families: dict[Family, FamilySnapshot]
    route_localnet: RouteLocalnet
    # None if the nftables retry table is not to be planned.
    retry_tables: TablesSnapshot | None = None

    def frontend_keys(self) -> Iterable[FrontendKey]:
        return {
            key
            for family, actual in self.families.items()
            for chain, rules in actual.chains.items()
            if chain.name.startswith((ADDRESSES, NODE_PORTS))
            for rule in rules
            if "--comment" in rule and "--dport" in rule and (key := frontend_of(rule, family))
        }

    def frontends(self) -> list[Frontend]:
        return [
            frontend for family, actual in self.families.items() for frontend in actual_frontends(family, actual.chains)
        ]


def _is_flushed(actual: FamilySnapshot) -> bool:
    return () in (actual.chains.get(NAT_SERVICES), actual.chains.get(FILTER_SERVICES))


class IptablesBackend(Backend[IptablesSnapshot, IptablesPlan]):
    limits = (
        "an endpoint remembers 100 clients for session affinity, unless xt_recent's ip_list_tot is raised",
        "the retry of a refused connection may take a second",
    )
    offers_loopback_node_ports = True
    drops_unused_service_addresses = False
    supports_weights = True
    schedulers = Scheduler.RANDOM, Scheduler.ROUND_ROBIN
    notices_unanswered = True
    retries_connections = True
    footprint = Footprint(
        nftables_tables=[TABLE_NAME], chain_prefixes=[PREFIX], accepting_chains=[INPUT_ACCEPT, FORWARD_ACCEPT]
    )
    removal_turn = 1  # Slow for a large cluster, so the modes that delete one table go first.

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._mark = 1 << settings.masquerade_bit
        self._drops_invalid = not settings.conntrack_tcp_be_liberal
        self._planners: dict[Family, ChainPlanner] = {}
        # The sysctl as the last plan leaves it, and whether it was on when we last read or set it.
        self._route_localnet = RouteLocalnet()
        self._was_routing = False
        self._has_warned = False
        self._is_incremental = False
        self._retry_tables = RetryTables(settings)
        # Only a running proxy keeps the retry table, since it does nothing without a lease.
        self._keeps_retry_tables = settings.dry_run and not settings.once
        self._plans_retry_tables = False

    @cached_property
    def _choice(self) -> tuple[str, str]:
        return choose_variant(self.settings.iptables_variant)

    @cached_property
    def _tables(self) -> Variant:
        return VARIANTS[self._choice[0]]()

    def check(self) -> None:
        log.info("using iptables-%s: %s", *self._choice)
        self._tables.check()
        self._follow_liberal_sysctl()

    def _follow_liberal_sysctl(self) -> None:
        self._drops_invalid &= not read_sysctl("net.netfilter.nf_conntrack_tcp_be_liberal")

    def tune(self) -> None:
        """An init container sets route_localnet for a proxy that cannot. No plan follows, so the guard comes now."""
        if self.settings.init_only and self.settings.iptables_localhost_node_ports:
            loopback.add_guard(self._tables)
            loopback.turn_on()

    def start(self) -> None:
        if not self.settings.once and self._retry_tables.is_supported:
            self._keeps_retry_tables = True
            self._retry_tables.keep_lease()

    def stop(self) -> None:
        self._retry_tables.close(shorten_lease=self.is_clean_stop)
        if tables := vars(self).pop("_tables", None):
            tables.close()

    def read(self) -> IptablesSnapshot:
        actual = self._read_when_quiet()
        if (self._keeps_retry_tables and self._retry_tables.is_supported) or self._retry_tables.removable():
            actual.retry_tables = self._retry_tables.read()
        return actual

    def _read_when_quiet(self) -> IptablesSnapshot:
        """After another program's edit, wait for its script to end.

        A repair between `iptables -F` and `iptables -X` would fail the second, and leave the firewall off.
        """
        if not self._tables.drifted():
            return self._read()
        started = time.monotonic()
        while True:
            quiet_at = time.monotonic() + _QUIET_SECONDS
            actual = self._read()
            ipv4 = actual.families.get(4, FamilySnapshot({}))
            if self._was_routing and loopback.add_direct_guard(self._tables, ipv4.chains):
                actual = self._read()
            is_flushed = any(map(_is_flushed, actual.families.values()))
            deadline = started + (_FLUSHED_SECONDS if is_flushed else _MAX_WAIT_SECONDS)
            time.sleep(max(0, min(quiet_at, deadline) - time.monotonic()))
            while is_flushed and time.monotonic() < deadline and not self._tables.drifted():
                time.sleep(_POLL_SECONDS)
            if not self._tables.drifted():
                return actual
            if time.monotonic() >= deadline:
                return self._read()

    def _read(self) -> IptablesSnapshot:
        self._tables.watch()
        route_localnet = loopback.read_route_localnet()
        self._was_routing = route_localnet.is_on
        return IptablesSnapshot(
            {family: self._tables.read(family, is_managed) for family in read_families()}, route_localnet
        )

    def plan(self, desired: Ruleset, actual: IptablesSnapshot | None) -> IptablesPlan:
        self._is_incremental = False
        actual = actual or IptablesSnapshot({}, RouteLocalnet())
        self._route_localnet = actual.route_localnet
        plan = self._finish(
            self._plan_from_scratch(desired, family, actual.families.get(family, FamilySnapshot({})))
            for family in FAMILIES
        )
        self._plans_retry_tables = actual.retry_tables is not None
        if self._plans_retry_tables:
            plan.retry_tables = self._retry_tables.plan(desired, actual.retry_tables)
        return plan

    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> IptablesPlan:
        def plan_family(planner: ChainPlanner) -> FamilyPlan:
            if planner.rules != desired.families.get(planner.family):
                return self._plan_from_scratch(desired, planner.family, FamilySnapshot(planner.chains))
            ours = (change for change in changes if change.key.family == planner.family)
            return planner.plan_changes(ours, desired.health_check_ports)

        self._is_incremental = True
        plan = self._finish(map(plan_family, list(self._planners.values())))
        if self._plans_retry_tables:
            plan.retry_tables = self._retry_tables.plan_changes(desired, changes)
        return plan

    def _finish(self, families: Iterable[FamilyPlan]) -> IptablesPlan:
        """Make the plans of the families, and add any change of route_localnet that they need."""
        was_on = self._route_localnet.is_on
        plans = list(families)
        return IptablesPlan(plans, None if self._route_localnet.is_on == was_on else not was_on)

    def _plan_from_scratch(self, desired: Ruleset, family: Family, actual: FamilySnapshot) -> FamilyPlan:
        rules = desired.families.get(family)
        guards_loopback = False
        if family == 4:
            is_desired = bool(rules and rules.loopback_node_ports)
            was_desired = offers_loopback_node_ports(actual.chains)
            self._route_localnet = self._route_localnet.after_plan(is_desired=is_desired, was_desired=was_desired)
            guards_loopback = is_desired or self._route_localnet.is_on
        options = RuleOptions(self._mark, self._drops_invalid, guards_loopback, self.settings.service_metrics)
        planner = self._planners[family] = ChainPlanner(family, rules, options)
        frontends = (frontend for key, frontend in desired.frontends.items() if key.family == family)
        return planner.plan(frontends, desired.health_check_ports, actual)

    def apply(self, plan: IptablesPlan) -> None:
        if plan.route_localnet is False and not loopback.turn_off():
            raise WriteFailed(f"cannot turn {ROUTE_LOCALNET} off, so the rule that guards loopback must stay")
        if self._is_incremental and plan and self._tables.drifted() and self._finds_flush():
            raise WriteFailed("another program has flushed our chains, and may be about to delete them")
        for part in plan.families:
            try:
                if part.rewrites:
                    self._tables.write(part)
            except RulesRefused as error:
                raise WriteFailed(str(error), self._planners[part.family].frontends_with(error.rules)) from None
        if plan.route_localnet:
            loopback.turn_on()
        if plan.route_localnet is not None:
            self._was_routing = loopback.is_on()
        if plan.retry_tables:
            self._retry_tables.apply(plan.retry_tables)
        self._warn_if_localhost_is_closed()

    def _finds_flush(self) -> bool:
        is_services_chain = (NAT_SERVICES, FILTER_SERVICES).__contains__
        return any(_is_flushed(self._tables.read(family, is_services_chain)) for family in read_families())

    def _warn_if_localhost_is_closed(self) -> None:
        rules = self._planners[4].rules
        if rules and rules.loopback_node_ports and not self._route_localnet.is_on and not self._has_warned:
            self._has_warned = True
            log.warning("cannot set %s=1: set it from outside if you need node ports on localhost", ROUTE_LOCALNET)

    def drifted(self) -> bool:
        if self._tables.drifted() or loopback.is_on() != self._was_routing:
            return True
        return self._plans_retry_tables and not self.settings.dry_run and self._retry_tables.drifted()

    def lacking(self, desired: Ruleset) -> Sequence[Line] | None:
        """Read just the chains that lead to these frontends. Only a whole comparison can say what is wrong in them."""
        self._follow_liberal_sysctl()
        for part in self.plan(desired, None).families:
            if part.family in desired.families and not self._is_in_kernel(part, desired):
                return None
        lines = self._retry_tables.lacking(desired) if self._retry_tables.removable() else []
        return [line for line in lines if line.service]  # The retry table's hooks depend on all other Services.

    def _is_in_kernel(self, part: FamilyPlan, desired: Ruleset) -> bool:
        """Whether the kernel has these rules in order. Other frontends' rules may stand between them."""
        actual = self._tables.read(part.family, lambda chain: chain in part.rewrites and is_managed(chain)).chains
        for chain, (_, rules) in part.rewrites.items():
            listed = actual.get(chain, ())
            expected = set(rules or ())
            if chain not in actual or (chain.name.startswith(OWN_CHAINS) and listed != rules):
                return False
            relevant = (
                rule for rule in listed if rule in expected or frontend_of(rule, part.family) in desired.frontends
            )
            if tuple(relevant) != rules:
                return False
        return True

    def observe_traffic(self) -> Observations:
        return self._retry_tables.observe() if self._plans_retry_tables else Observations()

    def open_counters(self) -> ChainCounters:
        def counted(family: Family) -> Counted:
            """Runs on the counters' thread. Copying a dict is atomic in CPython."""
            return planner.counted.copy() if (planner := self._planners.get(family)) else {}

        return ChainCounters(VARIANTS[self._choice[0]](), counted)

    def render(self, desired: Ruleset) -> Sequence[Document]:
        plan = self.plan(desired, None)
        rules = [
            Document(f"ipv{part.family}", f"{part.program}-restore --noflush", "\n".join(part.script()) + "\n")
            for part in plan.families
        ]
        return [*rules, Document("sysctl", "sysctl -p -", f"{ROUTE_LOCALNET} = 1\n")] if plan.route_localnet else rules

    def _remover(self, removal: Removal) -> Remover:
        variants = [variant for variant in VARIANTS if removal != "leftovers" or variant != self._choice[0]]
        return Remover(KUBE_PROXY if removal == "kube-proxy" else VIPLINE, variants, self.successor, self._mark)

    def removable(self, removal: Removal) -> Sequence[str]:
        return [*self._remover(removal).describe(), *(self._retry_tables.removable() if removal == "cleanup" else ())]

    def cleanup(self) -> None:
        self._retry_tables.cleanup()
        self._remover("cleanup").remove()

    def remove_leftovers(self) -> None:
        self._remover("leftovers").remove()

    def remove_kube_proxy(self) -> None:
        self._remover("kube-proxy").remove()
