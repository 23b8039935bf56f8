"""The desired content of a table: a chain for each shape, and elements for each frontend."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Sequence
from collections.abc import Set as AbstractSet
from itertools import compress, count
from operator import is_not
from typing import ClassVar

from msgspec import Struct

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.kernel.nftables.messages import Table
from vipline.model import Block, Endpoint, FamilyRules, Forward, Frontend, Kind, Origin, Outcome
from vipline_backends.kit.labels import label
from vipline_backends.kit.nft import counters, datatypes, elements, fixed, matches, names
from vipline_backends.kit.nft.elements import Elements
from vipline_backends.kit.nft.fixed import TableConfig
from vipline_backends.kit.nft.names import EXTERNAL, INTERNAL
from vipline_backends.kit.nft.objects import Chain, Item, Set, StaticElement
from vipline_backends.kit.nft.shapes import PoolShape, Shape, chain_name, prefix_lengths, sources_chain_name
from vipline_backends.kit.nft.statements import RETURN, InSet, Rule, jump
from vipline_backends.kit.nft.values import SADDR, concatenate
from vipline_backends.kit.rules import masquerade_flags, masquerade_tests, outside_differs
from vipline_backends.kit.slot_orders import SlotOrders

_NO_MASQUERADE = False, False, False
# An attribute of an enumeration is slow to look up, and these are needed for every frontend.
_CLUSTER_IP = Kind.CLUSTER_IP
_NODE_PORT = Kind.NODE_PORT


class Slots(Struct, gc=False):
    """A pool's elements in a map of endpoints. They are packed late, since a change needs few of them."""

    map_name: str
    key: bytes
    first: int
    endpoints: Sequence[Endpoint]

    def packed(self) -> list[bytes]:
        return elements.slot_elements(self.key, self.first, self.endpoints)

    def packed_unless_in(self, other: "Slots | None") -> list[bytes]:
        """`other` has the same map, key and first slot."""
        if other is None:
            return self.packed()
        ours = self.endpoints
        theirs = other.endpoints
        # Most slots hold the very same object, which is the quickest test.
        changed = [slot for slot in compress(count(), map(is_not, ours, theirs)) if ours[slot] != theirs[slot]]
        changed += range(len(theirs), len(ours))
        if len(changed) > len(ours) // 4:
            return list(map(self.packed().__getitem__, changed))
        return [elements.slot_element(self.key, self.first + slot, ours[slot]) for slot in changed]


class Entries(Struct, gc=False):
    # The elements that belong to this frontend alone, apart from `slots`. Their keys start with the frontend's key.
    own: Elements
    # The elements that several frontends may share, each with the name of its set.
    shared: list[tuple[str, bytes]]
    slots: list[Slots]


def pools(frontend: Frontend) -> list[tuple[str, Forward]]:
    """Each pool of the frontend, with the traffic that it is for: internal or external."""
    found = [(INTERNAL, frontend.pod)] if isinstance(frontend.pod, Forward) else []
    if isinstance(frontend.outside, Forward) and outside_differs(frontend):
        found.append((EXTERNAL, frontend.outside))
    return found


class Layout(ABC):
    """Matching, source ranges, origins, masquerade, reject and drop. A subclass says how a pool is reached."""

    table_name: ClassVar[str]
    masquerades: ClassVar[bool] = True
    drops_invalid: ClassVar[bool] = True
    # Whether `add_pool_entries` takes a free order from `slot_orders`, which the planner then keeps up to date.
    remembers_slots: ClassVar[bool] = False
    hook_rules: ClassVar[fixed.HookRules] = fixed.HookRules()

    def __init__(self, settings: Settings, family: Family) -> None:
        self.family = family
        self.table = Table(family, self.table_name)
        self.masquerade_mark = 1 << settings.masquerade_bit
        self._counts = settings.service_metrics
        # Whether the kernel lets rules rewrite a packet, which it does not in a user namespace.
        self.rewrites_packets = True
        # A pool's name there is its frontend's key and its traffic.
        self.slot_orders = SlotOrders()

    @abstractmethod
    def pool_rules(self, shape: Shape, traffic: str, pool: PoolShape) -> list[Rule]:
        """Rules that end the shape's chain for a packet that gets this pool."""

    @abstractmethod
    def add_pool_entries(
        self, entries: Entries, frontend: Frontend, key: bytes, traffic: str, pool: Forward
    ) -> None: ...

    def pool_shape(self, frontend: Frontend, pool: Forward) -> PoolShape:
        return PoolShape()

    def features(self, shape: Shape) -> Iterable[Hashable]:
        """What a shape needs of `fixed_items`, which is given the features of all shapes that are in use."""
        return ()

    def shape_members(self, shape: Shape, number: bytes) -> Iterator[StaticElement]:
        """The elements that have the shape's number as their key."""
        yield StaticElement(names.SHAPES, elements.element(number, elements.verdict("goto", chain_name(shape))))
        if any(pool.retries for pool in shape.pools()):
            yield StaticElement(names.RETRY_SHAPES, elements.element(number))

    def numbered_names(self, frontend: Frontend) -> Iterable[str]:
        """Names that need a number for as long as the frontend exists. The planner calls `acquire` and `release`."""
        return ()

    def acquire(self, name: str) -> None:  # noqa: B027
        pass

    def release(self, name: str) -> None:  # noqa: B027
        pass

    def fixed_items(self, config: TableConfig, features: AbstractSet[Hashable]) -> Iterator[Item]:
        yield from fixed.hook_items(self.family, self.hook_rules, counts=self._counts)
        yield from fixed.dispatch_items(self.family, config.rules)
        yield from fixed.masquerade_items(self.family, self.masquerade_mark)
        yield from fixed.filter_items(self.family, config, drops_invalid=self.drops_invalid)
        yield from counters.counter_sets(self.family) if self._counts else ()

    def shape(self, frontend: Frontend) -> Shape:
        sources = frontend.allowed_sources
        return Shape(
            frontend.kind is _NODE_PORT,
            self._outcome_shape(frontend, frontend.pod),
            self._outcome_shape(frontend, frontend.outside) if outside_differs(frontend) else None,
            masquerade_flags(frontend) if self.masquerades else _NO_MASQUERADE,
            None if sources is None else prefix_lengths(sources),
        )

    def _outcome_shape(self, frontend: Frontend, outcome: Outcome) -> PoolShape | Block:
        return self.pool_shape(frontend, outcome) if isinstance(outcome, Forward) else outcome

    def shape_items(self, shape: Shape, rules: FamilyRules) -> Iterator[Item]:
        """A shape's chain. It must name no large map, which the kernel would walk for each new chain."""
        family = self.family
        lines = list[Rule]()
        if shape.source_prefix_lengths is not None:
            yield from self._source_items(shape.source_prefix_lengths)
            lines += (jump(sources_chain_name(shape.source_prefix_lengths)),), fixed.RETURN_IF_BLOCKED
        for origins in masquerade_tests(*shape.masquerade, detects_pods=rules.pod_detector is not None):
            lines.append((*matches.origin_test(family, origins, rules), matches.set_mark_bits(self.masquerade_mark)))
        is_outside = matches.origin_test(family, (Origin.OUTSIDE,), rules)
        for traffic, test, outcome in (EXTERNAL, is_outside, shape.outside), (INTERNAL, (), shape.internal):
            if outcome is not None:
                lines += ((*test, *rule) for rule in self._outcome_rules(shape, traffic, outcome))
        yield Chain(chain_name(shape), tuple(lines))

    def _outcome_rules(self, shape: Shape, traffic: str, outcome: PoolShape | Block) -> list[Rule]:
        if isinstance(outcome, Block):
            return [fixed.block(outcome, shape.is_node_port)]
        counting = [counters.count(self.family, "forward", shape.is_node_port)] if self._counts else []
        return [*counting, *self.pool_rules(shape, traffic, outcome)]

    def _source_items(self, lengths: tuple[int, ...]) -> Iterator[Item]:
        """There is a hash set for each prefix length: a set of intervals is slow to load, and refuses overlaps."""
        family = self.family
        allowed = list[Rule]()
        for length in lengths:
            yield Set(f"sources-{length}", (*matches.key_type(family), datatypes.ADDRESS[family]))
            key = concatenate(matches.frontend_key(family), matches.prefix_of(SADDR[family], length))
            allowed.append((InSet(key, f"sources-{length}"), RETURN))
        yield Chain(sources_chain_name(lengths), (*allowed, fixed.block(Block.DROP, is_node_port=False)))

    def entries(self, frontend: Frontend, shape: Shape, shape_number: bytes) -> Entries:
        """`shape_number` is packed as the value of an element."""
        key = elements.pack_key(frontend.key)
        dispatch = elements.element(key, shape_number + elements.comment(label(frontend.service)))
        entries = Entries({names.NODE_PORT_SHAPES if shape.is_node_port else names.FRONTEND_SHAPES: [dispatch]}, [], [])
        if isinstance(frontend.pod, Forward):
            self.add_pool_entries(entries, frontend, key, INTERNAL, frontend.pod)
        elif frontend.pod is Block.REJECT:
            entries.own[names.REJECTED] = [elements.element(key)]
        if shape.outside is not None and isinstance(frontend.outside, Forward):
            self.add_pool_entries(entries, frontend, key, EXTERNAL, frontend.outside)
        for network in frontend.allowed_sources or ():
            allowed = elements.element(key + network.network_address.packed)
            entries.own.setdefault(f"sources-{network.prefixlen}", []).append(allowed)
        if frontend.kind is _CLUSTER_IP:
            entries.shared.append((names.CLUSTER_IPS, elements.element(key[:-8])))
        return entries

    def endpoint_maps(self) -> Iterator[Set]:
        key_type = (*matches.key_type(self.family), datatypes.CLASSID)
        for name in *names.ENDPOINT_MAPS, names.NODE_PORT_ENDPOINTS:
            yield Set(name, key_type, (datatypes.ADDRESS[self.family], datatypes.PORT))

    def add_slots(
        self, entries: Entries, frontend: Frontend, key: bytes, traffic: str, slots: Sequence[Endpoint]
    ) -> None:
        """Put the endpoints in those maps, each under the frontend's key and the number of its slot."""
        part = names.ENDPOINT_MAPS[key[-9] % len(names.ENDPOINT_MAPS)]  # That byte is the last of the address.
        map_name = names.NODE_PORT_ENDPOINTS if frontend.kind is _NODE_PORT else part
        entries.slots.append(Slots(map_name, key, names.SLOT_BASES[traffic], slots))
