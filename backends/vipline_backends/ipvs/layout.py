"""The nftables rules around IPVS.

IPVS sees only packets that are addressed to this host. Making a Service's address local would expose the
host's own ports on it, and swallow all traffic to an external IP that is another node's. So we mark just the
packets of our frontends, and a routing rule delivers those. IPVS takes the node's own packets as they are.

A virtual server has one pool. Where outside clients get another, they get a mark that names a second server.
"""

import sys
from collections.abc import Hashable, Iterable, Iterator
from collections.abc import Set as AbstractSet

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.model import FamilyRules, Forward, Frontend, FrontendKey, Kind, Origin
from vipline_backends.kit.ids import Ids
from vipline_backends.kit.nft import datatypes, elements, evidence, matches, names, values
from vipline_backends.kit.nft.fixed import CLEAR_PRIORITY, TableConfig, base_chain
from vipline_backends.kit.nft.layout import Entries, Layout
from vipline_backends.kit.nft.objects import Chain, Item, Set
from vipline_backends.kit.nft.reader import TableSnapshot
from vipline_backends.kit.nft.shapes import PoolShape, Shape
from vipline_backends.kit.nft.statements import ACCEPT, DROP, RETURN, Assign, Dnat, InSet, Match, Rule, goto, jump
from vipline_backends.kit.nft.values import MARK, PRIORITY, Bitwise, Mapped, PacketField, concatenate

# Priorities of hooks. DNAT is at -100, and IPVS takes packets at 99 in input and at -98 in output.
_AFTER_DNAT = -90
_BEFORE_IPVS = 97
_AFTER_IPVS_INPUT = 101
_AFTER_IPVS_OUTPUT = -89
_NF_IP_PRI_RAW = -300
_STEERED = "steered"
_OUTSIDE_POOLS = "outside-pools"
_POOL_MARKS = "pool-marks"
_TWO_POOLS = "two-pools"
_MONITORED = "monitored"
_IS_NEW = matches.in_state("new")
_IS_INVALID = matches.in_state("invalid")
_IS_TCP_BUT_NO_SYN = (
    matches.is_protocol("tcp"),
    Match(Bitwise(values.TCP_FLAGS, "&", bytes([datatypes.TCP_FLAGS["syn"]])), b"\0"),
)
_IS_ORIGINAL = Match(values.CT_DIRECTION, b"\0")
_IS_REPLY = Match(values.CT_DIRECTION, b"\1")


def outside_pool_marks(table: TableSnapshot) -> Iterator[tuple[FrontendKey, int]]:
    for packed in table.elements.get(_OUTSIDE_POOLS, ()):
        if key := elements.unpack_key(elements.key_of(packed)):
            yield key, int.from_bytes(elements.value_of(packed), sys.byteorder)


class IpvsLayout(Layout):
    table_name = "vipline-ipvs"
    # IPVS translates a packet whatever conntrack makes of it.
    drops_invalid = False

    def __init__(self, settings: Settings, family: Family) -> None:
        super().__init__(settings, family)
        self._steering_mark = settings.ipvs_steering_mark
        self._pool_marks = Ids(fixed_bits=0x76000000, free_bits=0x00FFFFFF)

    def pool_mark(self, key: FrontendKey) -> int | None:
        return self._pool_marks.numbers.get(str(key))

    def numbered_names(self, frontend: Frontend) -> Iterable[str]:
        return () if frontend.kind is Kind.CLUSTER_IP else (str(frontend.key),)

    def acquire(self, name: str) -> None:
        self._pool_marks.acquire(name)

    def release(self, name: str) -> None:
        self._pool_marks.release(name)

    def pool_shape(self, frontend: Frontend, pool: Forward) -> PoolShape:
        return PoolShape(is_monitored=pool.is_monitored, monitors_data=pool.monitors_data)

    def features(self, shape: Shape) -> Iterable[Hashable]:
        return evidence.features(shape)

    def pool_rules(self, shape: Shape, traffic: str, pool: PoolShape) -> list[Rule]:
        """A DNAT to the same address changes nothing, but keeps later nat chains, such as a host port's, away."""
        return [(CLEAR_PRIORITY, Dnat(self.family, values.DADDR[self.family]))]

    def add_pool_entries(self, entries: Entries, frontend: Frontend, key: bytes, traffic: str, pool: Forward) -> None:
        if pool.is_monitored:
            entries.own[_MONITORED] = [elements.element(key)]
        if traffic == names.EXTERNAL and (number := self.pool_mark(frontend.key)):
            mark = datatypes.host_u32(number)
            entries.own[_OUTSIDE_POOLS] = [elements.element(key, elements.value(mark))]
            entries.own[_TWO_POOLS] = [elements.element(key)]
            entries.shared.append((_POOL_MARKS, elements.element(mark)))

    def entries(self, frontend: Frontend, shape: Shape, shape_number: bytes) -> Entries:
        entries = super().entries(frontend, shape, shape_number)
        if not shape.is_node_port:  # Even a blocked frontend may have connections that are draining.
            entries.own[_STEERED] = [elements.element(elements.pack_key(frontend.key))]
        return entries

    def fixed_items(self, config: TableConfig, features: AbstractSet[Hashable]) -> Iterator[Item]:
        yield from super().fixed_items(config, features)
        yield from self._steering_items()
        yield from self._outside_pool_items(config.rules)
        yield from self._after_ipvs_items(features)

    def _steering_items(self) -> Iterator[Item]:
        key = matches.frontend_key(self.family)
        steer = matches.set_mark_bits(self._steering_mark)
        flow = concatenate(values.CT_ORIGINAL_DADDR[self.family], values.CT_PROTOCOL, values.CT_ORIGINAL_DPORT)
        # ICMP errors about a connection, which tell the endpoint of a smaller MTU.
        errors: list[Rule] = [
            (
                matches.in_state("related"),
                matches.is_protocol(protocol, values.CT_PROTOCOL),
                InSet(flow, _STEERED),
                steer,
            )
            for protocol in ("tcp", "udp")
        ]
        yield Set(_STEERED, matches.key_type(self.family))
        yield base_chain(
            "steer",
            "filter",
            "prerouting",
            _AFTER_DNAT,
            (_IS_REPLY, ACCEPT),
            (_IS_NEW, InSet(key, names.REJECTED), ACCEPT),
            *errors,
            (matches.in_state("established", "new"), InSet(key, _STEERED), steer),
            # The FIN of a forgotten connection is invalid, and needs a reset. An invalid SYN skips source ranges.
            (_IS_INVALID, *_IS_TCP_BUT_NO_SYN, InSet(key, _STEERED), steer),
        )
        # IPVS keeps the old route of a packet that it gives to an endpoint on this host. A new mark reroutes it.
        is_leaving = matches.is_interface(values.OIFNAME, "lo", negated=True)
        yield base_chain(
            "reroute", "route", "output", _AFTER_DNAT, (_IS_ORIGINAL, is_leaving, matches.IS_TO_HOST, steer)
        )

    def _outside_pool_items(self, rules: FamilyRules) -> Iterator[Item]:
        is_outside = matches.origin_test(self.family, (Origin.OUTSIDE,), rules)
        by_address, by_port = (matches.frontend_key(self.family, is_node_port) for is_node_port in (False, True))
        yield Set(_TWO_POOLS, matches.key_type(self.family))
        yield Set(_OUTSIDE_POOLS, matches.key_type(self.family), (datatypes.MARK,))
        yield Set(_POOL_MARKS, (datatypes.MARK,))
        # IPVS compares the whole mark, so ours must replace the network plug-in's. Calico needs its mark again after
        # IPVS, to apply policy to a new connection. So the packet's priority holds that mark in between.
        yield Chain("stash-packet-mark", tuple(_copying(MARK, PRIORITY)))
        yield Chain("unstash-packet-mark", (*_copying(PRIORITY, MARK), (CLEAR_PRIORITY,)))
        for name, key in ("outside-address", by_address), ("outside-node-port", by_port):
            yield Chain(name, ((_IS_NEW, jump("stash-packet-mark")), (Assign(MARK, Mapped(key, _OUTSIDE_POOLS)),)))
        was_not_steered = matches.bits_equal(MARK, self._steering_mark, 0)
        node_ports: list[Rule] = [
            (was_not_steered, _IS_ORIGINAL, InSet(by_port, _TWO_POOLS), *test, *is_outside, goto("outside-node-port"))
            for test in matches.node_port_tests(self.family, rules)
        ]
        yield base_chain(
            "choose-pool",
            "filter",
            "input",
            _BEFORE_IPVS,
            *node_ports,
            (was_not_steered, ACCEPT),
            (_IS_INVALID, ACCEPT),
            (matches.flip_mark_bits(self._steering_mark),),
            (InSet(by_address, _TWO_POOLS), *is_outside, goto("outside-address")),
        )
        has_pool_mark = InSet(MARK, _POOL_MARKS)
        yield base_chain(
            "forget-pool",
            "filter",
            "output",
            _NF_IP_PRI_RAW,
            (has_pool_mark, _IS_NEW, goto("unstash-packet-mark")),
            (has_pool_mark, matches.set_number(MARK, 0)),
            # Only an invalid packet has kept the bit. It would miss masquerade, and its endpoint would answer a reset.
            (matches.has_any_bit(MARK, self._steering_mark), DROP),
        )

    def _after_ipvs_items(self, features: AbstractSet[Hashable]) -> Iterator[Item]:
        """A packet that IPVS has passed over belongs to no connection, as after the removal of its real server.

        The host's own stack could not answer it from an address that is not local, and must not accept it either.
        """
        is_left_over = (
            InSet(matches.frontend_key(self.family), _STEERED),
            Match(values.DADDR_TYPE, datatypes.host_u32(datatypes.RTN_LOCAL), negated=True),
        )
        # The mark is cleared because a reset inherits it under net.ipv4.fwmark_reflect, and would then be steered.
        # A SYN is dropped, so that the client repeats it when its virtual server has been written.
        reset = *_IS_TCP_BUT_NO_SYN, goto("refuse")
        yield Chain("left-over", ((matches.set_number(MARK, 0),), reset, (DROP,)))
        yield base_chain("after-ipvs-input", "filter", "input", _AFTER_IPVS_INPUT, (*is_left_over, goto("left-over")))
        rules: list[Rule] = [(matches.in_state("invalid", "new"), *_IS_TCP_BUT_NO_SYN, *is_left_over, goto("refuse"))]
        yield Set(_MONITORED, matches.key_type(self.family))
        if evidence.MONITORED in features:
            yield from evidence.items(self.family, monitors_data=evidence.MONITORED_DATA in features)
            keys = [evidence.flow_frontend(self.family, is_node_port) for is_node_port in (False, True)]
            protocols = [matches.is_protocol(protocol, values.CT_PROTOCOL) for protocol in ("tcp", "udp")]
            tests = [(is_protocol, InSet(key, _MONITORED)) for is_protocol in protocols for key in keys]
            # IPVS sends every packet that it has translated through the output hook. Replies it translates later.
            rules += ((_IS_ORIGINAL, *test, goto(evidence.REQUEST_CHAIN)) for test in tests)
            replies = ((_IS_REPLY, *test, goto(evidence.REPLY_CHAIN)) for test in tests)
            yield base_chain("note-replies", "filter", "prerouting", _AFTER_DNAT, *replies)
        yield base_chain("after-ipvs-output", "filter", "output", _AFTER_IPVS_OUTPUT, *rules)


def _copying(source: PacketField, target: PacketField) -> Iterator[Rule]:
    """Rules that copy one field to another bit by bit, because nft refuses an assignment between types."""
    yield (matches.set_number(target, 0),)
    yield Match(source, bytes(4)), RETURN
    for bit in (1 << place for place in range(32)):
        yield matches.has_any_bit(source, bit), Assign(target, Bitwise(target, "|", datatypes.host_u32(bit)))
