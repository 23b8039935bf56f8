"""Picking an endpoint, and remembering it for session affinity.

Affinity is a pair of maps, filled by packets, from a client and a group's number to an endpoint. The number rides in
`meta priority` from the lookup to just after DNAT, where the endpoint can be read and stored. The packet mark
would not do: its bits belong to network plug-ins.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.model import Endpoint, Forward, Frontend, Protocol
from vipline_backends.kit.ids import Ids
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.elements import Element
from vipline_backends.kit.nft.layout import Entries, Layout, pools
from vipline_backends.kit.nft.objects import Chain, Set, base_chain
from vipline_backends.kit.nft.shapes import PoolShape, Shape
from vipline_backends.kit.slots import slots

# nft 1.0.6 aborts on a rule that stores a key or a value of more than 16 bytes. So the endpoint takes two maps,
# and an IPv6 client is known by its last 96 bits. Two clients that share those merely share an endpoint.
_CLIENT = {4: "ip saddr . meta priority", 6: "@nh,96,96 . meta priority"}
AFFINITY_MAPS = _ADDRESSES, _PORTS = "affinity-addresses", "affinity-ports"
MOST_REMEMBERED_CLIENTS = 262144


class DnatLayout(Layout):
    table_name = "vipline"

    def __init__(self, settings: Settings, family: Family) -> None:
        super().__init__(settings, family)
        self._groups = Ids(fixed_bits=0x80000000, free_bits=0x7FFEFFFF)
        self._members: dict[str, tuple[Endpoint, ...]] = {}
        # Whether the affinity maps may lead to an endpoint that has left its pool.
        self.needs_purge = True

    def pool_shape(self, pool: Forward) -> PoolShape:
        return PoolShape(len(pool.endpoints), pool.affinity.seconds if pool.affinity else 0)

    def pool_rules(self, shape: Shape, side: str, pool: PoolShape) -> list[str]:
        ip, key = self.syntax.ip, self.syntax.key(shape.is_node_port, shape.protocol)
        pick = f"dnat {ip} to {key} . numgen random mod {pool.size} map @{side}endpoints-{shape.protocol}"
        client = _CLIENT[self.table.family]
        recall = [
            f"meta priority set {key} map @{side}affinity-groups",
            f"meta l4proto {shape.protocol} dnat {ip} to {client} map @{_ADDRESSES}:{client} map @{_PORTS}",
        ]
        # The drop is for an element that somebody has deleted: an untranslated flow would outlive the repair.
        return [*(recall if pool.affinity_seconds else ()), pick, "drop"]

    def pool_objects(self, protocol: Protocol, side: str, pool: PoolShape) -> Iterator[Chain | Set]:
        yield self.endpoints_map(protocol, side)
        if not pool.affinity_seconds:
            return
        client, seconds = _CLIENT[self.table.family], pool.affinity_seconds
        yield Set(f"{side}affinity-groups", (f"type {self.syntax.key_type} : classid",))
        yield Set("affinity-timeouts", ("type classid : verdict",))
        updates = []
        for name, field in (_ADDRESSES, f"{self.syntax.ip} daddr"), (_PORTS, "th dport"):
            size = f"size {MOST_REMEMBERED_CLIENTS}"
            yield Set(name, (f"typeof {client} : {field}", size, "flags dynamic,timeout"))
            updates.append(f"update @{name} {{ {client} timeout {seconds}s : {field} }}")
        yield Chain(f"remember-{seconds}", (" ".join(updates), "meta priority set none"))
        for hook in "prerouting", "output":
            yield base_chain(
                f"affinity-{hook}", "filter", hook, -99, "ct state new meta priority vmap @affinity-timeouts"
            )

    def add_pool_entries(self, entries: Entries, frontend: Frontend, key: bytes, side: str, pool: Forward) -> None:
        name = f"{side}endpoints-{frontend.key.protocol}"
        entries.own.extend(elements.numbered_endpoints(name, key, slots(pool.endpoints)))
        if pool.affinity:
            number = elements.pack_number(self._groups.numbers[pool.affinity.group])
            entries.own.append((f"{side}affinity-groups", elements.element(key, elements.value(number))))
            remember = elements.goto(f"remember-{pool.affinity.seconds}")
            entries.shared.append(("affinity-timeouts", elements.element(number, remember)))

    def retain(self, frontend: Frontend) -> None:
        for _, pool in pools(frontend):
            if pool.affinity:
                self._groups.acquire(pool.affinity.group)
                before = self._members.get(pool.affinity.group, ())
                self.needs_purge = self.needs_purge or not set(before).issubset(pool.endpoints)
                self._members[pool.affinity.group] = pool.endpoints

    def release(self, frontend: Frontend) -> None:
        for _, pool in pools(frontend):
            if pool.affinity:
                self._groups.release(pool.affinity.group)
                if pool.affinity.group not in self._groups.numbers:
                    del self._members[pool.affinity.group]
                    self.needs_purge = True

    def stale_affinity(self, addresses: Iterable[bytes], ports: Iterable[bytes]) -> Iterator[list[Element]]:
        """Of the elements of the affinity maps, those of each client whose endpoint has left its pool."""

        @cache
        def members(number: bytes) -> set[bytes]:
            group = self._groups.names.get(int.from_bytes(number, sys.byteorder), "")
            return set(map(elements.pack_endpoint, self._members.get(group, ())))

        by_client: dict[bytes, list[Element]] = defaultdict(list)
        for name, held in zip(AFFINITY_MAPS, (addresses, ports), strict=True):
            for packed in held:
                by_client[elements.key_of(packed)].append((name, packed))
        for client, pair in by_client.items():
            if b"".join(elements.value_of(packed) for _, packed in pair) not in members(client[-4:]):
                yield pair
