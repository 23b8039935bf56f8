"""Reading frontends back from a table's elements, so that `diff` can say what a plan changes for clients."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from ipaddress import ip_network

from vipline.addresses import Network, unpack
from vipline.kernel.nftables.expressions import unpack_verdict
from vipline.model import Block, Endpoint, Frontend, FrontendKey, Kind, Outcome
from vipline_backends.kit.nft import elements, names
from vipline_backends.kit.nft.reader import HeldTable
from vipline_backends.kit.rules import held_pool

# It gives the endpoints, each with its weight, that one side of a frontend gets.
Pools = Callable[[FrontendKey, str], Counter[Endpoint]]


def held_frontends(table: HeldTable, pools: Pools | None = None) -> Iterator[Frontend]:
    """Without `pools`, the endpoints are those in the table's maps."""
    pools, sources, owners = pools or _pools_in_maps(table), _sources(table), table.owners()
    rejected, cluster_ips = (
        set(map(elements.key_of, table.elements.get(it, ()))) for it in (names.REJECTED, names.CLUSTER_IPS)
    )
    chains = {
        elements.key_of(it): unpack_verdict(elements.fields_of(it).get(elements.NFTA_SET_ELEM_DATA, b""))[1]
        for it in table.elements.get(names.SHAPES, ())
    }
    for packed in (
        it for name in (names.FRONTEND_SHAPES, names.NODE_PORT_SHAPES) for it in table.elements.get(name, ())
    ):
        packed_key, chain = elements.key_of(packed), chains.get(elements.value_of(packed))
        key = elements.unpack_key(packed_key)
        if key is None or key not in owners or chain is None:
            continue
        inner: Outcome = held_pool(pools(key, names.INNER)) or (Block.REJECT if packed_key in rejected else Block.DROP)
        outside = inner if "-outside-" not in chain else held_pool(pools(key, names.OUTSIDE)) or Block.DROP
        kind = (
            Kind.NODE_PORT
            if key.is_node_port
            else Kind.CLUSTER_IP
            if packed_key[:-8] in cluster_ips
            else Kind.EXTERNAL_IP
        )
        allowed = (
            tuple(sorted(sources[packed_key], key=lambda it: it.network_address.packed)) if "-from-" in chain else None
        )
        yield Frontend(key, kind, owners[key], "", inner, inner, outside, allowed)


def _pools_in_maps(table: HeldTable) -> Pools:
    sides = {base: side for side, base in names.SLOT_BASES.items()}
    found: dict[tuple[bytes, str | None], Counter[Endpoint]] = defaultdict(Counter)
    for name in *names.ENDPOINT_MAPS, names.NODE_PORT_ENDPOINTS:
        for packed in table.elements.get(name, ()):
            key, value = elements.key_of(packed), elements.value_of(packed)
            if len(value) in (8, 20):
                side = sides.get(int.from_bytes(key[-4:], sys.byteorder) & names.SLOT_SIDE_MASK)
                found[key[:-4], side][elements.unpack_endpoint(value)] += 1
    return lambda key, side: found[elements.pack_key(key), side]


def _sources(table: HeldTable) -> dict[bytes, list[Network]]:
    found = defaultdict(list)
    for name, listed in table.elements.items():
        length = name.removeprefix("sources-")
        for key in map(elements.key_of, listed) if length != name and length.isdecimal() else ():
            size = 4 if len(key) == 16 else 16
            if len(key) in (16, 40) and int(length) <= 8 * size:
                found[key[:-size]].append(ip_network((unpack(key[-size:]), int(length)), strict=False))
    return found
