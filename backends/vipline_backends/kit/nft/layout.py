"""The chains, sets and elements that frontends call for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import ClassVar, NamedTuple

from vipline.addresses import Family, pack
from vipline.config.settings import Settings
from vipline.model import Block, FamilyRules, Forward, Frontend, Kind, Origin, Outcome, Protocol
from vipline_backends.kit.labels import label
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.elements import Element
from vipline_backends.kit.nft.objects import Chain, Set, Table, base_chain
from vipline_backends.kit.nft.shapes import PoolShape, Shape, chain_name, sources_chain_name
from vipline_backends.kit.nft.syntax import Syntax, prefix
from vipline_backends.kit.rules import masquerade_flags, masquerade_tests, outside_differs

# The kernel walks a verdict map once for each rule that uses it, whenever a goto is added. So each has its own.
FRONTENDS, NODE_PORTS = "frontends", "node-ports"
# What the names of a pool's sets start with.
INNER, OUTSIDE = "", "outside-"


class Entries(NamedTuple):
    shape: Shape
    # Their keys start with the frontend's.
    own: list[Element]
    # Several frontends may call for these.
    shared: list[Element]


def pools(frontend: Frontend) -> list[tuple[str, Forward]]:
    sides = [(INNER, frontend.pod), (OUTSIDE, frontend.outside)][: 1 + outside_differs(frontend)]
    return [(side, outcome) for side, outcome in sides if isinstance(outcome, Forward)]


class Layout(ABC):
    """Matching, source ranges, origins, masquerade, reject and drop. A subclass says how a pool is reached."""

    table_name: ClassVar[str]
    masquerades: ClassVar[bool] = True

    def __init__(self, settings: Settings, family: Family) -> None:
        self.table = Table(family, self.table_name)
        self.syntax = Syntax(family)
        self.masquerade_mark = f"0x{1 << settings.masquerade_bit:08x}"

    @abstractmethod
    def pool_rules(self, shape: Shape, side: str, pool: PoolShape) -> list[str]:
        """Rules that end the chain for a packet that gets this pool."""

    @abstractmethod
    def pool_objects(self, protocol: Protocol, side: str, pool: PoolShape) -> Iterable[Chain | Set]: ...

    @abstractmethod
    def add_pool_entries(self, entries: Entries, frontend: Frontend, key: bytes, side: str, pool: Forward) -> None: ...

    def pool_shape(self, pool: Forward) -> PoolShape:
        return PoolShape()

    def retain(self, frontend: Frontend) -> None:  # noqa: B027
        """The frontend has come into use. Called before its `entries` are asked for."""

    def release(self, frontend: Frontend) -> None:  # noqa: B027
        """The frontend has gone out of use."""

    def entry_rules(self) -> list[str]:
        """Rules that the node's own packets meet before any other."""
        return []

    def endpoints_map(self, protocol: Protocol, side: str) -> Set:
        # nft 1.0.6 takes new rules for an existing map only if its value names one protocol's port.
        value = f"{self.syntax.ip} daddr . {protocol} dport"
        key = f"{self.syntax.key(protocol=protocol)} . numgen random mod 1"
        return Set(f"{side}endpoints-{protocol}", (f"typeof {key} : {value}",))

    def fixed_objects(self, rules: FamilyRules) -> Iterator[Chain | Set]:
        syntax, mark = self.syntax, self.masquerade_mark
        yield from (Set(name, (f"type {syntax.key_type} : verdict",)) for name in (FRONTENDS, NODE_PORTS))
        yield Set("rejected", (f"type {syntax.key_type}",))
        yield Set("cluster-ips", (f"type {syntax.address_type}",))
        pairs = ", ".join(f"{byte} . {byte}" for byte in range(256))
        yield Set("same-byte", ("typeof @nh,0,8 . @nh,0,8", "flags constant"), pairs)

        dispatch = f"{syntax.key()} vmap @{FRONTENDS}", *syntax.node_port_lookups(rules, f"vmap @{NODE_PORTS}")
        yield Chain("services", dispatch)
        yield base_chain("nat-prerouting", "nat", "prerouting", -100, "jump services")
        yield base_chain("nat-output", "nat", "output", -100, *self.entry_rules(), "jump services")
        yield base_chain(
            "nat-postrouting",
            "nat",
            "postrouting",
            100,
            f"meta mark & {mark} != 0x00000000 meta mark set meta mark ^ {mark} masquerade fully-random",
            f'{syntax.is_hairpin()} oifname != "lo" masquerade fully-random',
        )

        reject = f"{syntax.key()} @rejected reject"
        untranslated = ("ct state != new accept", "ct status dnat accept")
        yield base_chain(
            "filter-input",
            "filter",
            "input",
            0,
            *untranslated,
            reject,
            *syntax.node_port_lookups(rules, "@rejected reject"),
        )
        leaving = (
            reject,
            f"{syntax.ip} daddr @cluster-ips reject",
            *(f"{syntax.ip} daddr {prefix(cidr)} drop" for cidr in rules.service_cidrs),
        )
        for hook in "forward", "output":
            yield base_chain(f"filter-{hook}", "filter", hook, 0, *untranslated, *leaving)

    def shape_objects(self, shape: Shape, rules: FamilyRules) -> Iterator[Chain | Set]:
        syntax, lines = self.syntax, []
        if shape.source_prefix_lengths is not None:
            yield from self._source_objects(shape.source_prefix_lengths)
            lines.append(f"jump {sources_chain_name(shape.source_prefix_lengths)}")
        for origins in masquerade_tests(*shape.masquerade, detects_pods=rules.pod_detector is not None):
            lines.append(f"{syntax.origins(origins, rules)}meta mark set meta mark | {self.masquerade_mark}")
        sides = (OUTSIDE, syntax.origins((Origin.OUTSIDE,), rules), shape.outside), (INNER, "", shape.inner)
        for side, test, outcome in sides:
            if isinstance(outcome, PoolShape):
                yield from self.pool_objects(shape.protocol, side, outcome)
                lines += (test + rule for rule in self.pool_rules(shape, side, outcome))
            elif outcome is not None:
                # A reject has to wait for the filter hooks, where the kernel has a route for its answer.
                lines.append(test + ("drop" if outcome is Block.DROP else "accept"))
        yield Chain(chain_name(shape), tuple(lines))

    def _source_objects(self, lengths: tuple[int, ...]) -> Iterator[Chain | Set]:
        """A hash set for each prefix length: a set of intervals is slow to load, and refuses overlaps."""
        syntax = self.syntax
        for length in lengths:
            yield Set(f"sources-{length}", (f"type {syntax.key_type} . {syntax.address_type}",))
        allow = (f"{syntax.key()} . {syntax.source_prefix(length)} @sources-{length} return" for length in lengths)
        yield Chain(sources_chain_name(lengths), (*allow, "drop"))

    def entries(self, frontend: Frontend) -> Entries:
        sources, differs = frontend.allowed_sources, outside_differs(frontend)
        shape = Shape(
            frontend.key.protocol,
            frontend.kind is Kind.NODE_PORT,
            self._outcome_shape(frontend.pod),
            self._outcome_shape(frontend.outside) if differs else None,
            masquerade_flags(frontend) if self.masquerades else (False, False, False),
            None if sources is None else tuple(sorted({network.prefixlen for network in sources})),
        )
        key = elements.pack_key(frontend.key)
        verdict = elements.goto(chain_name(shape)) + elements.comment(label(frontend.service))
        entries = Entries(
            shape, [(NODE_PORTS if shape.is_node_port else FRONTENDS, elements.element(key, verdict))], []
        )
        if isinstance(frontend.pod, Forward):
            self.add_pool_entries(entries, frontend, key, INNER, frontend.pod)
        elif frontend.pod is Block.REJECT:
            entries.own.append(("rejected", elements.element(key)))
        if differs and isinstance(frontend.outside, Forward):
            self.add_pool_entries(entries, frontend, key, OUTSIDE, frontend.outside)
        for network in sources or ():
            entries.own.append((f"sources-{network.prefixlen}", elements.element(key + network.network_address.packed)))
        if frontend.kind is Kind.CLUSTER_IP:
            entries.shared.append(("cluster-ips", elements.element(pack(frontend.key.address))))
        return entries

    def _outcome_shape(self, outcome: Outcome) -> PoolShape | Block:
        return self.pool_shape(outcome) if isinstance(outcome, Forward) else outcome
