"""Reading frontends back from a table's elements, so that `diff` can say what a plan changes for clients."""

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from ipaddress import ip_network

from vipline.addresses import Network, unpack
from vipline.kernel.nftables.expressions import unpack_verdict
from vipline.model import Block, Endpoint, Frontend, FrontendKey, Kind, Outcome
from vipline_backends.kit.nft import elements, names
from vipline_backends.kit.nft.datatypes import host_u32
from vipline_backends.kit.nft.reader import TableSnapshot
from vipline_backends.kit.rules import actual_pool
from vipline_backends.kit.slot_orders import NO_ENDPOINT

_SLOT_TABLE = re.compile(f"{names.SLOT_TABLE}[0-9a-f]+")

# A function that returns the weighted endpoints that a frontend's internal or external traffic gets.
Pools = Callable[[FrontendKey, str], Counter[Endpoint]]


def actual_frontends(table: TableSnapshot, pools: Pools | None = None) -> Iterator[Frontend]:
    """Without `pools`, the endpoints are those in the table's maps."""
    sources = _sources(table)
    owners = table.owners()
    rejected, cluster_ips = (
        set(map(elements.key_of, table.elements.get(name, ()))) for name in (names.REJECTED, names.CLUSTER_IPS)
    )
    chains = {
        elements.key_of(packed): unpack_verdict(elements.fields_of(packed).get(elements.NFTA_SET_ELEM_DATA, b""))[1]
        for packed in table.elements.get(names.SHAPES, ())
    }
    dispatch = (
        packed for name in (names.FRONTEND_SHAPES, names.NODE_PORT_SHAPES) for packed in table.elements.get(name, ())
    )
    chain_of = {elements.key_of(packed): chains.get(elements.value_of(packed)) for packed in dispatch}
    pools = pools or _pools_in_maps(table, chain_of)
    for packed_key, chain in chain_of.items():
        key = elements.unpack_key(packed_key)
        if key is None or key not in owners or chain is None:
            continue
        internal: Outcome = actual_pool(pools(key, names.INTERNAL)) or (
            Block.REJECT if packed_key in rejected else Block.DROP
        )
        outside = internal if "-outside-" not in chain else actual_pool(pools(key, names.EXTERNAL)) or Block.DROP
        kind = (
            Kind.NODE_PORT
            if key.is_node_port
            else Kind.CLUSTER_IP
            if packed_key[:-8] in cluster_ips
            else Kind.EXTERNAL_IP
        )
        allowed = (
            tuple(sorted(sources[packed_key], key=lambda network: network.network_address.packed))
            if "-from-" in chain
            else None
        )
        yield Frontend(key, kind, owners[key], "", internal, internal, outside, allowed)


class ActualSlots:
    """The endpoints in the kernel's slots. They are indexed on first use, since most restarts need none."""

    def __init__(self, table: TableSnapshot) -> None:
        self._table = table

    @cached_property
    def _by_key(self) -> dict[bytes, bytes]:
        maps = (self._table.elements.get(name, ()) for name in (*names.ENDPOINT_MAPS, names.NODE_PORT_ENDPOINTS))
        return {elements.key_of(packed): packed for listed in maps for packed in listed}

    def at(self, key: FrontendKey, traffic: str, slot: int) -> Endpoint:
        packed = self._by_key.get(elements.pack_key(key) + host_u32(names.SLOT_BASES[traffic] + slot))
        value = elements.value_of(packed) if packed else b""
        return elements.unpack_endpoint(value) if len(value) in (8, 20) else NO_ENDPOINT

    def first(self, frontend: Frontend, is_outside: bool) -> Endpoint:
        return self.at(frontend.key, names.EXTERNAL if is_outside else names.INTERNAL, 0)


def _slots(table: TableSnapshot) -> Iterator[tuple[bytes, bytes]]:
    """Each slot's key, which ends in the slot's number, and its packed endpoint."""
    for name in *names.ENDPOINT_MAPS, names.NODE_PORT_ENDPOINTS:
        for packed in table.elements.get(name, ()):
            if len(value := elements.value_of(packed)) in (8, 20):
                yield elements.key_of(packed), value


def _pools_in_maps(table: TableSnapshot, chain_of: Mapping[bytes, str | None]) -> Pools:
    """A slot counts once or, where the frontend's chain names a shared table, as often as that leads to it."""
    kinds = {base: traffic for traffic, base in names.SLOT_BASES.items()}
    found: dict[tuple[bytes, str | None], Counter[Endpoint]] = defaultdict(Counter)

    @cache
    def shared_counts(chain: str) -> Counter[bytes]:
        internal, _, outside = chain.partition("-outside-")
        return Counter(
            slot
            for traffic, part in ((names.INTERNAL, internal), (names.EXTERNAL, outside))
            for name in _SLOT_TABLE.findall(part)
            for slot in map(elements.value_of, table.elements.get(name, ()))
            if traffic_of(slot) == traffic
        )

    def traffic_of(slot: bytes) -> str | None:
        return kinds.get(int.from_bytes(slot, sys.byteorder) & names.SLOT_TRAFFIC_MASK)

    for key, value in _slots(table):
        frontend = key[:-4]
        slot = key[-4:]
        found[frontend, traffic_of(slot)][elements.unpack_endpoint(value)] += (
            shared_counts(chain_of.get(frontend) or "")[slot] or 1
        )
    return lambda key, traffic: found[elements.pack_key(key), traffic]


def _sources(table: TableSnapshot) -> dict[bytes, list[Network]]:
    found = defaultdict(list)
    for name, listed in table.elements.items():
        length = name.removeprefix("sources-")
        for key in map(elements.key_of, listed) if length != name and length.isdecimal() else ():
            size = 4 if len(key) == 16 else 16
            if len(key) in (16, 40) and int(length) <= 8 * size:
                found[key[:-size]].append(ip_network((unpack(key[-size:]), int(length)), strict=False))
    return found
