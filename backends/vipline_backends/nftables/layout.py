"""Picking a slot, and translating to the endpoint in it.

The slot's number rides in `meta priority`, from the shape's chain to just after DNAT. The packet's mark would not
do: its bits belong to network plug-ins.
"""

from array import array
from collections.abc import Hashable, Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.model import FamilyRules, Forward, Frontend, Scheduler
from vipline_backends.kit.hashing import HASH_SEED
from vipline_backends.kit.ids import Ids
from vipline_backends.kit.nft import (
    affinity,
    datatypes,
    elements,
    evidence,
    matches,
    names,
    placeholder,
    reconnects,
    retries,
    retry_picks,
)
from vipline_backends.kit.nft.datatypes import host_u32
from vipline_backends.kit.nft.fixed import (
    AFTER_DNAT_PRIORITY,
    CLEAR_PRIORITY,
    HookRules,
    TableConfig,
    base_chain,
    note_used_endpoint,
)
from vipline_backends.kit.nft.layout import Entries, Layout, pools
from vipline_backends.kit.nft.names import EXTERNAL, INTERNAL, SLOT_BASES
from vipline_backends.kit.nft.objects import Chain, Item, Set, StaticElement
from vipline_backends.kit.nft.shapes import PoolShape, Shape, table_name
from vipline_backends.kit.nft.statements import DROP, RETURN, Assign, Dnat, Rule, Statement, VerdictMap, goto, jump
from vipline_backends.kit.nft.values import (
    DADDR,
    PRIORITY,
    SADDR,
    SPORT,
    Bitwise,
    Constant,
    Jhash,
    Mapped,
    Numgen,
    Value,
    concatenate,
)
from vipline_backends.kit.slot_orders import has_free_order
from vipline_backends.kit.slots import is_hashed, pool_slots, slot_count, table_of

_TRANSLATE = {False: "translate", True: "translate-node-port"}
_METHODS: Mapping[Scheduler | None, str] = {
    Scheduler.RANDOM: "pick",
    Scheduler.ROUND_ROBIN: "turns",
    Scheduler.SOURCE_HASH: "srchash",
    Scheduler.FLOW_HASH: "flowhash",
}


class DnatLayout(Layout):
    table_name = names.DNAT_TABLE
    remembers_slots = True
    hook_rules = HookRules(early=(placeholder.EARLY_RULE,), late=(placeholder.LATE_RULE,))

    def __init__(self, settings: Settings, family: Family) -> None:
        super().__init__(settings, family)
        # Layout 1 gave its groups the same numbers, which lets an upgrade carry affinity across.
        self._groups = Ids(fixed_bits=0x80000000, free_bits=0x7FFEFFFF)

    def pool_shape(self, frontend: Frontend, pool: Forward) -> PoolShape:
        method = "pick"
        owner = ""
        table = b""
        if (pool.scheduler is not None or pool.shares_table) and len(pool.endpoints) > 1:
            # An unsupported scheduler occurs only in pools that userspace mode hands over while it restarts.
            method = _METHODS.get(pool.scheduler, "pick")
            table = table_of(pool).tobytes() if _shares_table(pool) else b""
            if pool.scheduler is Scheduler.ROUND_ROBIN:
                owner = f"{frontend.key.address.replace(':', '_')}-{frontend.key.protocol}{frontend.key.port}"
        return PoolShape(
            slot_count(pool),
            pool.affinity.seconds if pool.affinity else 0,
            method,
            owner,
            pool.is_monitored,
            table,
            bool(pool.affinity and pool.affinity.range_group),
            pool.monitors_data,
            pool.retries,
            retry_picks.list_size(pool) if retry_picks.needs_list(pool) else 0,
        )

    def shape_items(self, shape: Shape, rules: FamilyRules) -> Iterator[Item]:
        for traffic, pool in (INTERNAL, shape.internal), (EXTERNAL, shape.outside):
            if isinstance(pool, PoolShape) and pool.table:
                name = table_name(pool.table)
                base = SLOT_BASES[traffic]
                yield Set(name, (datatypes.CLASSID,), (datatypes.CLASSID,))
                for number, slot in enumerate(array("H", pool.table), base):
                    yield StaticElement(name, elements.element(host_u32(number), elements.value(host_u32(base + slot))))
            if isinstance(pool, PoolShape) and pool.retries:
                yield from self._retry_rules(shape, traffic, pool)[1]
        yield from super().shape_items(shape, rules)

    def _retry_rules(self, shape: Shape, traffic: str, pool: PoolShape) -> tuple[list[Rule], list[Chain]]:
        if not pool.retry_list:
            return retry_picks.next_slot_rules(self.family, traffic, pool, _TRANSLATE[shape.is_node_port])
        chain = retry_picks.list_chain(self.family, traffic, pool, shape.is_node_port)
        return [retry_picks.entry_rule(self.family, chain)], [chain]

    def pool_rules(self, shape: Shape, traffic: str, pool: PoolShape) -> list[Rule]:
        look_up = [Assign(PRIORITY, Mapped(PRIORITY, table_name(pool.table)))] if pool.table else []
        translate: Rule = *look_up, goto(_TRANSLATE[shape.is_node_port])
        choose: Rule = Assign(PRIORITY, self._slot(pool, SLOT_BASES[traffic])), *translate
        retry = self._retry_rules(shape, traffic, pool)[0] if pool.retries else []
        if pool.retries and not pool.retry_list:
            choose = *retry_picks.slot_by_sequence(pool.slots, SLOT_BASES[traffic]), *translate
        if not pool.affinity_seconds:
            return [*retry, choose]
        recall = jump(affinity.recall_chain(traffic, shape.is_node_port))
        hashed_slot = self._slot(pool._replace(method="srchash"), SLOT_BASES[traffic])
        choose_by_hash: Rule = affinity.was_full(self.family), Assign(PRIORITY, hashed_slot), *translate
        return [*retry, (recall,), choose_by_hash, choose]

    def _slot(self, pool: PoolShape, base: int) -> Value:
        """The expression that picks a slot. A hash omits the destination, so all nodes and addresses agree."""
        if pool.slots == 1:
            return Constant(datatypes.CLASSID, datatypes.host_u32(base))
        if pool.method in ("pick", "turns"):
            return Numgen("inc" if pool.method == "turns" else "random", pool.slots, base)
        client = SADDR[self.family]
        return Jhash(client if pool.method == "srchash" else concatenate(client, SPORT), pool.slots, base, HASH_SEED)

    def features(self, shape: Shape) -> Iterable[Hashable]:
        return [*affinity.timeouts_of(shape), *evidence.features(shape)]

    def fixed_items(self, config: TableConfig, features: AbstractSet[Hashable]) -> Iterator[Item]:
        yield from super().fixed_items(config, features)
        yield from self._translation_items()
        after_dnat: list[Rule] = [(CLEAR_PRIORITY,)]
        if timeouts := sorted(feature for feature in features if isinstance(feature, affinity.Timeout)):
            yield from affinity.items(self.family, timeouts, _TRANSLATE)
            after_dnat.insert(0, (jump(affinity.REMEMBER),))
        # A packet is still tagged if another program has translated it.
        yield Chain("translated", ((*placeholder.REMOVE_TAG, RETURN), note_used_endpoint(self.family), *after_dnat))
        yield from placeholder.items(self.family, config.rules)
        yield reconnects.declaration(self.family)
        rules: list[Rule] = [reconnects.rule(self.family)]
        if evidence.MONITORED in features:
            monitors_data = evidence.MONITORED_DATA in features
            yield from retries.items(self.family, monitors_data=monitors_data, rewrites_packets=self.rewrites_packets)
            yield from retry_picks.fixed_items(self.family)
            monitor_rule, monitor_chain = evidence.after_dnat_items()
            yield monitor_chain
            rules.append(monitor_rule)
        rules.append((matches.bits_equal(PRIORITY, names.SLOT_TAG_MASK, SLOT_BASES[INTERNAL]), goto("translated")))
        for hook in "prerouting", "output":
            yield base_chain(f"after-dnat-{hook}", "filter", hook, AFTER_DNAT_PRIORITY, *rules)

    def _translation_items(self) -> Iterator[Item]:
        family = self.family
        address = datatypes.ADDRESS[self.family]

        def dnat(map_name: str, is_node_port: bool) -> Dnat:
            return Dnat(family, Mapped(concatenate(matches.frontend_key(family, is_node_port), PRIORITY), map_name))

        yield from self.endpoint_maps()
        yield Set(names.ENDPOINT_PARTS, (address,), (datatypes.VERDICT,))
        for part, map_name in enumerate(names.ENDPOINT_MAPS):
            yield Chain(f"dnat-{part}", ((dnat(map_name, False),),))
            link = elements.element(part.to_bytes(address.size), elements.verdict("jump", f"dnat-{part}"))
            yield StaticElement(names.ENDPOINT_PARTS, link)
        last_bits = Bitwise(DADDR[family], "&", (len(names.ENDPOINT_MAPS) - 1).to_bytes(address.size))
        yield Chain(_TRANSLATE[False], _with_fallbacks(VerdictMap(last_bits, names.ENDPOINT_PARTS)))
        yield Chain(_TRANSLATE[True], _with_fallbacks(dnat(names.NODE_PORT_ENDPOINTS, True)))

    def numbered_names(self, frontend: Frontend) -> Iterable[str]:
        return [pool.affinity.range_group or pool.affinity.group for _, pool in pools(frontend) if pool.affinity]

    def acquire(self, name: str) -> None:
        self._groups.acquire(name)

    def release(self, name: str) -> None:
        self._groups.release(name)

    def add_pool_entries(self, entries: Entries, frontend: Frontend, key: bytes, traffic: str, pool: Forward) -> None:
        if has_free_order(pool):
            endpoints = self.slot_orders.slots((frontend.key, traffic), pool)
        else:
            endpoints = pool.endpoints if _shares_table(pool) else pool_slots(pool)
        self.add_slots(entries, frontend, key, traffic, endpoints)
        if retry_picks.needs_list(pool):
            retry_picks.add_list(entries, key, traffic, pool)
        if pool.affinity:
            group = self._groups.numbers[pool.affinity.range_group or pool.affinity.group]
            timeout = affinity.Timeout(pool.affinity.seconds, bool(pool.affinity.range_group))
            affinity.add_entries(entries, key, traffic, group, timeout, endpoints)


def _shares_table(pool: Forward) -> bool:
    """Round robin shares no lookup table: it has a chain for each frontend, and each would need the whole table."""
    has_table = is_hashed(pool) or bool(pool.weights)
    return pool.shares_table and has_table and pool.scheduler is not Scheduler.ROUND_ROBIN


def _with_fallbacks(translate: Statement) -> tuple[Rule, ...]:
    """A slot that was picked just before its pool shrank is gone, but the first is always there.

    The drop is for an element that somebody has deleted: an untranslated flow would outlive the repair.
    """
    is_outside = matches.bits_equal(PRIORITY, names.SLOT_TRAFFIC_MASK, SLOT_BASES[EXTERNAL])
    return (
        (translate,),
        (is_outside, matches.set_number(PRIORITY, SLOT_BASES[EXTERNAL]), translate),
        (matches.set_number(PRIORITY, SLOT_BASES[INTERNAL]), translate),
        (DROP,),
    )
