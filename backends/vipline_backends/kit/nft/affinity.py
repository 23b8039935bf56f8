"""Session affinity, which the packets keep by themselves.

The map `affinity` remembers, for a client and a group, the hash of an endpoint. Another map leads from that hash
to a slot, and holds only the present pool. So an entry whose endpoint has left leads nowhere, the client's next
connection replaces it, and no change ever has to read or purge what is remembered.

While the map is full, new clients are placed by a hash of their address, so they still stay with one endpoint.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from vipline.addresses import Family, pack
from vipline.model import PROTOCOL_NUMBERS, Endpoint
from vipline_backends.kit.nft import datatypes, elements, matches, names
from vipline_backends.kit.nft.datatypes import CLASSID, host_u32
from vipline_backends.kit.nft.jhash import jhash
from vipline_backends.kit.nft.layout import Entries
from vipline_backends.kit.nft.names import EXTERNAL, INTERNAL, SLOT_BASES
from vipline_backends.kit.nft.objects import Chain, Item, Set
from vipline_backends.kit.nft.shapes import Shape
from vipline_backends.kit.nft.statements import RETURN, Assign, Counter, Dynset, InSet, Rule, goto
from vipline_backends.kit.nft.values import DADDR, DPORT, PRIORITY, SADDR, Bitwise, Jhash, Key, Mapped, concatenate

AFFINITY = "affinity"
REMEMBER = "remember"
REMEMBER_ENDPOINT = "remember-endpoint"
MAX_REMEMBERED_CLIENTS = 262144
# This set is non-empty for a time after the affinity map overflows. That time is Kubernetes' default affinity timeout.
_FULL = "affinity-full"
_FULL_SECONDS = 10800
_HASHES = 0xFFFFFFFF
_SEED = 1
# Layout 1 knew an IPv6 client by these bits, so its entries can be carried across only if we do too.
_IPV6_CLIENT_BITS = bytes(4) + b"\xff" * 12


class Timeout(NamedTuple):
    seconds: int
    # A port range remembers its endpoints by address alone, since each of its ports has other target ports.
    is_for_range: bool = False

    @property
    def set_name(self) -> str:
        """The set of the groups that have this timeout."""
        return f"affinity-for-{self.seconds}s" + ("-range" if self.is_for_range else "")


def timeouts_of(shape: Shape) -> set[Timeout]:
    return {Timeout(pool.affinity_seconds, pool.is_sticky_range) for pool in shape.pools() if pool.affinity_seconds}


def was_full(family: Family) -> InSet:
    """A test of whether the map has lately had no room for a client."""
    return InSet(_full_key(family), _FULL)


def _full_key(family: Family) -> Key:
    """The same key for every packet."""
    return matches.prefix_of(DADDR[family], 0)


def recall_chain(traffic: str, is_node_port: bool) -> str:
    return f"{traffic}recall" + "-node-port" * is_node_port


def forget_rules(family: Family, traffic: str, is_node_port: bool) -> list[Rule]:
    """Rules that expire the client's affinity entry at once, so that its next endpoint is remembered."""
    prepare, client = _client(family)
    find_client = Assign(PRIORITY, Mapped(matches.frontend_key(family, is_node_port), f"{traffic}affinity-groups"))
    has_entry = Assign(PRIORITY, Mapped(client, AFFINITY))
    # This is an update without a timeout. A `delete` would leak the entry's place in the map before Linux 6.5.
    return [(find_client, *prepare, has_entry, find_client, *prepare, Dynset("update", AFFINITY, client, PRIORITY))]


@lru_cache(4096)
def endpoint_hash(packed_endpoint: bytes) -> bytes:
    return host_u32(jhash(packed_endpoint, _HASHES, _SEED))


def client_key(family: Family, address: bytes, group: bytes) -> bytes:
    """The key that `_client` makes in the kernel. An IPv6 address is given by its last 96 bits."""
    return address + group if family == 4 else host_u32(jhash(bytes(4) + address + group, _HASHES, _SEED))


def _client(family: Family) -> tuple[Rule, Key]:
    """Given the group in the priority, these statements prepare this key of `affinity`.

    An IPv6 address and a group are too long for nft 1.0.6, so their hash is the key.
    """
    if family == 4:
        return (), concatenate(SADDR[4], PRIORITY)
    hashed = Jhash(concatenate(Bitwise(SADDR[6], "&", _IPV6_CLIENT_BITS), PRIORITY), _HASHES, seed=_SEED)
    return (Assign(PRIORITY, hashed),), PRIORITY


def items(family: Family, timeouts: Sequence[Timeout], translate: Mapping[bool, str]) -> Iterator[Item]:
    """`translate` names the chains that take a slot, for an address and for a node port."""
    key_type = matches.key_type(family)
    (prepare, client) = _client(family)
    client_type = (datatypes.ADDRESS[4], CLASSID) if family == 4 else (CLASSID,)
    yield Set(AFFINITY, client_type, (CLASSID,), MAX_REMEMBERED_CLIENTS)
    yield Set(_FULL, (datatypes.ADDRESS[family],), size=16)
    note_full = Dynset("update", _FULL, _full_key(family), timeout_seconds=_FULL_SECONDS)
    for traffic in INTERNAL, EXTERNAL:
        yield Set(f"{traffic}affinity-groups", key_type, (CLASSID,))
        yield Set(f"{traffic}affinity-slots", (*key_type, CLASSID), (CLASSID,))
        for is_node_port in False, True:
            key = matches.frontend_key(family, is_node_port)
            find_client = Assign(PRIORITY, Mapped(key, f"{traffic}affinity-groups")), *prepare
            find_endpoint = Assign(PRIORITY, Mapped(client, AFFINITY))
            find_slot = Assign(PRIORITY, Mapped(concatenate(key, PRIORITY), f"{traffic}affinity-slots"))
            recall = *find_client, find_endpoint, find_slot, goto(translate[is_node_port])
            # If a race has left an entry that cannot expire, the hash places the client.
            still_there = *find_client, find_endpoint, note_full
            yield Chain(
                recall_chain(traffic, is_node_port), (recall, *forget_rules(family, traffic, is_node_port), still_there)
            )

    is_outside = matches.bits_equal(PRIORITY, names.SLOT_TRAFFIC_MASK, SLOT_BASES[EXTERNAL])
    yield Chain(REMEMBER, ((is_outside, goto(EXTERNAL + REMEMBER)), *_group_lookup_rules(family, INTERNAL)))
    yield Chain(EXTERNAL + REMEMBER, tuple(_group_lookup_rules(family, EXTERNAL)))
    updates: list[Rule] = []
    for timeout in timeouts:
        endpoint = DADDR[family] if timeout.is_for_range else concatenate(DADDR[family], DPORT)
        update = Dynset("update", AFFINITY, client, Jhash(endpoint, _HASHES, seed=_SEED), timeout.seconds)
        updates.append((InSet(PRIORITY, timeout.set_name), *prepare, update, RETURN))
        yield Set(timeout.set_name, (CLASSID,))
    # An update fails only if the map is full, which the last rule counts.
    yield Chain(REMEMBER_ENDPOINT, (*updates, (Counter(), note_full)))


def _group_lookup_rules(family: Family, traffic: str) -> Iterator[Rule]:
    """After DNAT, only conntrack knows the frontend. nft reads its port only after a test of the protocol."""
    for is_node_port in False, True:
        group = Mapped(matches.frontend_key(family, is_node_port, before_dnat=True), f"{traffic}affinity-groups")
        for protocol in PROTOCOL_NUMBERS:
            yield matches.is_protocol(protocol), Assign(PRIORITY, group), goto(REMEMBER_ENDPOINT)


def add_entries(
    entries: Entries, key: bytes, traffic: str, group: int, timeout: Timeout, slots: Sequence[Endpoint]
) -> None:
    entries.own[f"{traffic}affinity-groups"] = [elements.element(key, elements.value(host_u32(group)))]
    entries.shared.append((timeout.set_name, elements.element(host_u32(group))))
    places = {endpoint: place for place, endpoint in enumerate(slots)}
    by_hash = {}
    for endpoint, place in places.items():
        packed = pack(endpoint.address) if timeout.is_for_range else elements.pack_endpoint(endpoint)
        by_hash[endpoint_hash(packed)] = place
    entries.own[f"{traffic}affinity-slots"] = [
        elements.element(key + hashed, elements.value(host_u32(SLOT_BASES[traffic] + place)))
        for hashed, place in by_hash.items()
    ]
