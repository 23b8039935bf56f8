"""The nftables rules that lead to the relay.

They DNAT to an address of our own. REDIRECT would take the address of the interface that a packet came in on,
and a Pod's often has none.
"""

from collections.abc import Iterable, Mapping

from vipline.addresses import Family, host_port
from vipline.model import Forward, Frontend, Protocol
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.layout import INNER, OUTSIDE, Entries, Layout
from vipline_backends.kit.nft.objects import Chain, Set
from vipline_backends.kit.nft.shapes import PoolShape, Shape
from vipline_backends.kit.slots import slots

RELAY_ADDRESSES: Mapping[Family, str] = {4: "169.254.86.76", 6: "fd76:6970:6c69:6e65::1"}
# The port tells the relay which pool the kernel chose. Both are above the usual ephemeral range.
RELAY_PORTS = {INNER: 61001, OUTSIDE: 61002}
# On the relay's own sockets, so that an endpoint that is also a frontend cannot make a loop.
RELAY_PRIORITY = 0x76700000


class RelayLayout(Layout):
    table_name = "vipline-userspace"
    masquerades = False

    def entry_rules(self) -> list[str]:
        return [f"meta priority {RELAY_PRIORITY >> 16:x}:0 accept"]

    def pool_rules(self, shape: Shape, side: str, pool: PoolShape) -> list[str]:
        relay = host_port(RELAY_ADDRESSES[self.table.family], RELAY_PORTS[side])
        return [f"meta l4proto {shape.protocol} dnat {self.syntax.ip} to {relay}"]

    def pool_objects(self, protocol: Protocol, side: str, pool: PoolShape) -> Iterable[Chain | Set]:
        return [self.endpoints_map(protocol, side)]

    def add_pool_entries(self, entries: Entries, frontend: Frontend, key: bytes, side: str, pool: Forward) -> None:
        """No rule reads these. They let `diff` and `status`, in another process, see what the relay serves."""
        name = f"{side}endpoints-{frontend.key.protocol}"
        entries.own.extend(elements.numbered_endpoints(name, key, slots(pool.endpoints)))
