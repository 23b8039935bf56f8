"""The nftables rules around IPVS.

IPVS sees only packets that are addressed to this host. Making a Service's address local would expose the
host's own ports on it, and swallow all traffic to an external IP that is another node's. So we mark just the
packets of our frontends, and a routing rule delivers those. IPVS takes the node's own packets as they are.

A virtual server has one pool. Where outside clients get another, they get a mark that names a second server.
"""

from collections.abc import Iterable, Iterator

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.model import FamilyRules, Forward, Frontend, FrontendKey, Kind, Origin, Protocol
from vipline_backends.kit.ids import Ids
from vipline_backends.kit.nft import elements
from vipline_backends.kit.nft.layout import OUTSIDE, Entries, Layout
from vipline_backends.kit.nft.objects import Chain, Set, base_chain
from vipline_backends.kit.nft.shapes import PoolShape, Shape

# After DNAT, and just before IPVS, which takes packets at 99 on their way in.
_AFTER_DNAT, _BEFORE_IPVS = -90, 97


def steering_mark(settings: Settings) -> int:
    return 0x8000 if settings.masquerade_bit == 12 else 0x1000


class IpvsLayout(Layout):
    table_name = "vipline-ipvs"

    def __init__(self, settings: Settings, family: Family) -> None:
        super().__init__(settings, family)
        self._steering_mark = f"0x{steering_mark(settings):08x}"
        self._pool_marks = Ids(fixed_bits=0x76000000, free_bits=0x00FFFFFF)

    def pool_mark(self, key: FrontendKey) -> int | None:
        return self._pool_marks.numbers.get(str(key))

    def retain(self, frontend: Frontend) -> None:
        if frontend.kind is not Kind.CLUSTER_IP:
            self._pool_marks.acquire(str(frontend.key))

    def release(self, frontend: Frontend) -> None:
        if frontend.kind is not Kind.CLUSTER_IP:
            self._pool_marks.release(str(frontend.key))

    def pool_rules(self, shape: Shape, side: str, pool: PoolShape) -> list[str]:
        return ["accept"]

    def pool_objects(self, protocol: Protocol, side: str, pool: PoolShape) -> Iterable[Chain | Set]:
        return ()

    def add_pool_entries(self, entries: Entries, frontend: Frontend, key: bytes, side: str, pool: Forward) -> None:
        if side == OUTSIDE and (number := self.pool_mark(frontend.key)):
            mark = elements.pack_number(number)
            entries.own.append(("outside-pools", elements.element(key, elements.value(mark))))
            entries.shared.append(("pool-marks", elements.element(mark)))

    def entries(self, frontend: Frontend) -> Entries:
        entries = super().entries(frontend)
        if not frontend.key.is_node_port:  # even one that is blocked may have connections that are draining
            entries.own.append(("steered", elements.element(elements.pack_key(frontend.key))))
        return entries

    def fixed_objects(self, rules: FamilyRules) -> Iterator[Chain | Set]:
        yield from super().fixed_objects(rules)
        syntax, mark, key = self.syntax, self._steering_mark, self.syntax.key()
        yield Set("steered", (f"type {syntax.key_type}",))
        yield Set("outside-pools", (f"type {syntax.key_type} : mark",))
        yield Set("pool-marks", ("type mark",))
        steer = f"@steered meta mark set meta mark | {mark}"
        flow = f"ct original {syntax.ip} daddr . ct protocol . ct original proto-dst"
        yield base_chain(
            "steer",
            "filter",
            "prerouting",
            _AFTER_DNAT,
            "ct direction reply accept",
            f"ct state new {key} @rejected accept",
            # ICMP errors about a connection, which tell the endpoint of a smaller MTU.
            *(f"ct state related ct protocol {protocol} {flow} {steer}" for protocol in ("tcp", "udp")),
            f"ct state established,new {key} {steer}",
        )
        outside = syntax.origins((Origin.OUTSIDE,), rules)
        yield Chain(
            "outside-node-port", (f"{outside}meta mark set {syntax.key(is_node_port=True)} map @outside-pools",)
        )
        yield base_chain(
            "choose-pool",
            "filter",
            "input",
            _BEFORE_IPVS,
            f"meta mark & {mark} == 0x00000000 ct direction original goto outside-node-port",
            f"meta mark & {mark} == 0x00000000 accept",
            f"meta mark set meta mark ^ {mark}",
            f"{outside}meta mark set {key} map @outside-pools",
        )
        # IPVS keeps the old route of a packet that it gives to an endpoint on this host. A new mark reroutes it.
        strayed = 'ct direction original oifname != "lo" fib daddr type local'
        yield base_chain("reroute", "route", "output", _AFTER_DNAT, f"{strayed} meta mark set meta mark | {mark}")
        yield base_chain("forget-pool", "filter", "output", -300, "meta mark @pool-marks meta mark set 0x00000000")
