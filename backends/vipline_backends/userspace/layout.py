"""The nftables rules that lead to the relay.

They DNAT to an address of our own. REDIRECT would take the address of the interface that a packet came in on,
and a Pod's often has none.
"""

from collections.abc import Hashable, Iterator, Mapping
from collections.abc import Set as AbstractSet

from vipline.addresses import Family
from vipline.model import Endpoint, Forward, Frontend
from vipline_backends.kit.nft import matches
from vipline_backends.kit.nft.datatypes import host_u32
from vipline_backends.kit.nft.fixed import CLEAR_PRIORITY, HookRules, TableConfig
from vipline_backends.kit.nft.layout import Entries, Layout
from vipline_backends.kit.nft.names import EXTERNAL, INTERNAL
from vipline_backends.kit.nft.objects import Chain, Item
from vipline_backends.kit.nft.shapes import PoolShape, Shape
from vipline_backends.kit.nft.statements import ACCEPT, Dnat, Match, Rule, goto
from vipline_backends.kit.nft.values import PRIORITY
from vipline_backends.kit.slots import pool_slots

RELAY_ADDRESSES: Mapping[Family, str] = {4: "169.254.86.76", 6: "fd76:6970:6c69:6e65::1"}
# The port tells the relay which pool the kernel chose. Both are above the usual ephemeral range.
RELAY_PORTS = {INTERNAL: 61001, EXTERNAL: 61002}
# On the relay's own sockets, so that an endpoint that is also a frontend cannot make a loop.
RELAY_PRIORITY = 0x76700000


class RelayLayout(Layout):
    table_name = "vipline-userspace"
    masquerades = False
    hook_rules = HookRules(output=((Match(PRIORITY, host_u32(RELAY_PRIORITY)), ACCEPT),))

    def pool_rules(self, shape: Shape, traffic: str, pool: PoolShape) -> list[Rule]:
        return [(CLEAR_PRIORITY, goto(f"{traffic}relay"))]

    def fixed_items(self, config: TableConfig, features: AbstractSet[Hashable]) -> Iterator[Item]:
        yield from super().fixed_items(config, features)
        yield from self.endpoint_maps()
        for traffic, port in RELAY_PORTS.items():
            to_relay = Dnat(self.family, Endpoint(RELAY_ADDRESSES[self.family], port))
            yield Chain(
                f"{traffic}relay", ((matches.is_protocol("tcp"), to_relay), (matches.is_protocol("udp"), to_relay))
            )

    def add_pool_entries(self, entries: Entries, frontend: Frontend, key: bytes, traffic: str, pool: Forward) -> None:
        """No rule reads these. They let `diff` and `status`, in another process, see what the relay serves."""
        # A table for each of a thousand ports would take seconds to write, so those go without their shares.
        self.add_slots(entries, frontend, key, traffic, pool.endpoints if pool.shares_table else pool_slots(pool))
