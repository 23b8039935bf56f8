"""Failover for iptables mode, in a small nftables table beside our chains.

iptables can neither tell a refusal from any other reset, nor know a SYN by its sequence number. And this table's
hooks see every packet, where another program's ACCEPT would hide some from our filter chains.

The table translates only retries, and later connections of the sticky clients that a retry has moved. Most pools are
listed here only while one of their endpoints is failing. Until then, the iptables rules pick a retry's endpoint.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Hashable, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from functools import cached_property

from msgspec.structs import replace

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.errors import Unavailable
from vipline.model import Change, FamilyRules, Forward, Frontend, Ruleset
from vipline_backends.kit.ids import Ids
from vipline_backends.kit.nft import (
    affinity,
    datatypes,
    elements,
    evidence,
    fixed,
    lease,
    matches,
    names,
    reconnects,
    retries,
    retry_picks,
)
from vipline_backends.kit.nft.fixed import AFTER_DNAT_PRIORITY, CLEAR_PRIORITY, EARLY_PRIORITY, TableConfig, base_chain
from vipline_backends.kit.nft.layout import Entries, Layout, pools
from vipline_backends.kit.nft.names import EXTERNAL, INTERNAL, SLOT_BASES
from vipline_backends.kit.nft.objects import Chain, Item, Set
from vipline_backends.kit.nft.shapes import PoolShape, Shape
from vipline_backends.kit.nft.statements import RETURN, Dnat, InSet, Rule, goto, jump
from vipline_backends.kit.nft.tables import Tables, TablesPlan, TablesSnapshot
from vipline_backends.kit.nft.values import CT_PROTOCOL, PRIORITY, SADDR, Mapped, concatenate

log = logging.getLogger(__name__)

TABLE_NAME = "vipline-failover"
_STICKY_ENDPOINTS = "sticky-endpoints"
_TRANSLATE = {False: "translate", True: "translate-node-port"}


def _has_list(pool: Forward) -> bool:
    """Whether the pool needs a retry list. A sticky pool always does: its first retry sets the affinity."""
    return pool.retries and bool(pool.failing or pool.affinity)


class RetryLayout(Layout):
    table_name = TABLE_NAME

    def __init__(self, settings: Settings, family: Family) -> None:
        super().__init__(dataclasses.replace(settings, service_metrics=False), family)
        self._groups = Ids(fixed_bits=0x80000000, free_bits=0x7FFEFFFF)

    def pool_shape(self, frontend: Frontend, pool: Forward) -> PoolShape:
        sticky = pool.affinity if pool.retries else None
        return PoolShape(
            affinity_seconds=sticky.seconds if sticky else 0,
            is_sticky_range=bool(sticky and sticky.range_group),
            is_monitored=pool.is_monitored,
            monitors_data=pool.monitors_data,
            retries=pool.retries,
            retry_list=retry_picks.list_size(pool) if _has_list(pool) else 0,
        )

    def features(self, shape: Shape) -> Iterable[Hashable]:
        return [*affinity.timeouts_of(shape), *evidence.features(shape)]

    def shape_items(self, shape: Shape, rules: FamilyRules) -> Iterator[Item]:
        for traffic, pool in (INTERNAL, shape.internal), (EXTERNAL, shape.outside):
            if isinstance(pool, PoolShape) and pool.retry_list:
                yield retry_picks.list_chain(self.family, traffic, pool, shape.is_node_port)
        yield from super().shape_items(shape, rules)

    def pool_rules(self, shape: Shape, traffic: str, pool: PoolShape) -> list[Rule]:
        rules: list[Rule] = []
        if pool.retry_list:
            chain = retry_picks.list_chain(self.family, traffic, pool, shape.is_node_port)
            rules.append(retry_picks.entry_rule(self.family, chain))
        if pool.affinity_seconds:
            rules.append((jump(affinity.recall_chain(traffic, shape.is_node_port)),))
        return [*rules, (RETURN,)]

    def fixed_items(self, config: TableConfig, features: AbstractSet[Hashable]) -> Iterator[Item]:
        """The table changes traffic only while the lease lasts, so one that is left behind does no harm."""
        family = self.family
        monitors_data = evidence.MONITORED_DATA in features
        yield lease.LEASE
        yield from fixed.dispatch_items(family, config.rules, if_unknown=RETURN)
        yield from retries.items(
            family,
            monitors_data=monitors_data,
            rewrites_packets=self.rewrites_packets,
            guard=(InSet(CT_PROTOCOL, lease.LEASE.name),),
        )
        yield from retry_picks.fixed_items(family)
        translated: list[Rule] = [(CLEAR_PRIORITY,)]
        may_translate: Rule = (InSet(SADDR[family], retries.CLIENTS),)
        if timeouts := sorted(feature for feature in features if isinstance(feature, affinity.Timeout)):
            yield from self._sticky_items(timeouts)
            translated.insert(0, (jump(affinity.REMEMBER),))
            may_translate = ()
        yield Chain("translated", tuple(translated))
        yield Chain("look-up", ((jump("services"),), (CLEAR_PRIORITY,)))
        monitor_rule, monitor_chain = evidence.after_dnat_items()
        yield monitor_chain
        yield reconnects.declaration(family)
        has_slot = matches.bits_equal(PRIORITY, names.SLOT_TAG_MASK, SLOT_BASES[INTERNAL])
        for hook in "prerouting", "output":
            look_up = *may_translate, matches.is_protocol("tcp"), lease.IS_HELD, goto("look-up")
            yield base_chain(f"retry-{hook}", "nat", hook, EARLY_PRIORITY, look_up)
            after_dnat = reconnects.rule(family), monitor_rule, (has_slot, goto("translated"))
            yield base_chain(f"after-dnat-{hook}", "filter", hook, AFTER_DNAT_PRIORITY, *after_dnat)

    def _sticky_items(self, timeouts: Sequence[affinity.Timeout]) -> Iterator[Item]:
        family = self.family
        yield from affinity.items(family, timeouts, _TRANSLATE)
        key_type = *matches.key_type(family), datatypes.CLASSID
        yield Set(_STICKY_ENDPOINTS, key_type, (datatypes.ADDRESS[family], datatypes.PORT))
        for is_node_port, name in _TRANSLATE.items():
            key = concatenate(matches.frontend_key(family, is_node_port), PRIORITY)
            yield Chain(name, ((Dnat(family, Mapped(key, _STICKY_ENDPOINTS)),),))

    def numbered_names(self, frontend: Frontend) -> Iterable[str]:
        sticky = (pool.affinity for _, pool in pools(frontend) if pool.affinity and pool.retries)
        return [shared.range_group or shared.group for shared in sticky]

    def acquire(self, name: str) -> None:
        self._groups.acquire(name)

    def release(self, name: str) -> None:
        self._groups.release(name)

    def entries(self, frontend: Frontend, shape: Shape, shape_number: bytes) -> Entries:
        """Rejecting is left to the iptables rules."""
        entries = super().entries(frontend, shape, shape_number)
        entries.own.pop(names.REJECTED, None)
        entries.shared = [element for element in entries.shared if element[0] != names.CLUSTER_IPS]
        return entries

    def add_pool_entries(self, entries: Entries, frontend: Frontend, key: bytes, traffic: str, pool: Forward) -> None:
        if _has_list(pool):
            retry_picks.add_list(entries, key, traffic, pool)
        if pool.affinity and pool.retries:
            slots = elements.slot_elements(key, SLOT_BASES[traffic], pool.endpoints)
            entries.own.setdefault(_STICKY_ENDPOINTS, []).extend(slots)
            group = self._groups.numbers[pool.affinity.range_group or pool.affinity.group]
            timeout = affinity.Timeout(pool.affinity.seconds, bool(pool.affinity.range_group))
            affinity.add_entries(entries, key, traffic, group, timeout, pool.endpoints)


def _if_monitored(frontend: Frontend | None) -> Frontend | None:
    return frontend if frontend and any(pool.is_monitored for _, pool in pools(frontend)) else None


class RetryTables(Tables[RetryLayout]):
    """Subscribes to notifications only during a read, since those of our own iptables rules would flood it."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(lambda family: RetryLayout(settings, family), takes_lease=True)
        self._is_always_there = settings.failover
        self._monitored_count = 0

    @cached_property
    def is_supported(self) -> bool:
        try:
            self.check("nat", "hash", "counter")
        except (Unavailable, OSError) as error:
            log.warning("there is no failover, which needs nftables in iptables mode too: %s", error)
            return False
        return True

    def read(self) -> TablesSnapshot:
        self.sockets.monitor.listen(True)
        try:
            return super().read()
        finally:
            self.sockets.monitor.listen(False)

    @contextlib.contextmanager
    def _without_notifications(self) -> Iterator[None]:
        yield

    def drifted(self) -> bool:
        """A deleted or flushed table is noticed. Other edits wait for the next repair of the iptables rules."""
        tables = [planner.layout.table for planner in self.planners.values() if planner.structure.sets]
        return any(not self.sockets.nftables.rules(table, "after-dnat-prerouting") for table in tables)

    def _narrowed(self, desired: Ruleset) -> Ruleset:
        is_there = self._is_always_there or self._monitored_count
        families = {family: replace(rules, service_cidrs=()) for family, rules in desired.families.items()}
        return Ruleset(families if is_there else {}, {})

    def plan(self, desired: Ruleset, actual: TablesSnapshot | None) -> TablesPlan:
        frontends = {key: frontend for key, frontend in desired.frontends.items() if _if_monitored(frontend)}
        self._monitored_count = len(frontends)
        return super().plan(replace(self._narrowed(desired), frontends=frontends), actual)

    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> TablesPlan:
        narrowed = (Change(_if_monitored(old), _if_monitored(new)) for old, new in changes)
        changes = [change for change in narrowed if change.old or change.new]
        self._monitored_count += sum(bool(new) - bool(old) for old, new in changes)
        return super().plan_changes(self._narrowed(desired), changes)
