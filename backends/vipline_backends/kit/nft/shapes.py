"""A frontend's shape: all that its chain depends on. Frontends of one shape share one chain."""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from vipline.addresses import Network
from vipline.model import Block, Origin
from vipline_backends.kit.nft.names import SLOT_TABLE

# Source ranges with more prefix lengths than this are looked up by a run of lengths.
_MAX_EXACT_LENGTHS = 2


@lru_cache(64)
def table_name(table: bytes) -> str:
    from hashlib import shake_128

    return SLOT_TABLE + shake_128(table).hexdigest(8)


class PoolShape(NamedTuple):
    # Zero where the rules do not depend on the number of slots.
    slots: int = 0
    affinity_seconds: int = 0
    # How a slot is picked: "pick" for at random, or "srchash", "flowhash" or "turns" (round robin).
    method: str = "pick"
    # A chain has one round-robin counter, so each round-robin frontend needs a shape of its own, named here.
    owner: str = ""
    is_monitored: bool = False
    # The lookup table that frontends share, if any: for each picked number, an endpoint's slot in 16 bits.
    table: bytes = b""
    # The pool is one port of a sticky port range, whose ports share what they remember.
    is_sticky_range: bool = False
    monitors_data: bool = False
    retries: bool = False
    # The size of its retry list. Without one, a retry takes the next slot.
    retry_list: int = 0

    def __str__(self) -> str:
        sticky = f"sticky{self.affinity_seconds}" if self.affinity_seconds else ""
        sticky += "-range" if self.is_sticky_range else ""
        method = f"{self.method}{self.slots}" if self.slots else "forward"
        table = table_name(self.table) if self.table else ""
        retry = f"retry{self.retry_list or ''}" if self.retries else "monitored" * self.is_monitored
        failover = retry + "-data" * self.monitors_data
        return "-".join(filter(None, (method, self.owner, table, sticky, failover)))


class Shape(NamedTuple):
    is_node_port: bool
    # The outcome for Pods and the node.
    internal: PoolShape | Block
    # None if outside clients get the same.
    outside: PoolShape | Block | None
    # In the order of `Origin`.
    masquerade: tuple[bool, bool, bool]
    source_prefix_lengths: tuple[int, ...] | None

    def pools(self) -> list[PoolShape]:
        return [outcome for outcome in (self.internal, self.outside) if isinstance(outcome, PoolShape)]


def prefix_lengths(sources: Iterable[Network]) -> tuple[int, ...]:
    """The lengths to look a client up by. A run lies between whole bytes, so that many shapes share it."""
    lengths = sorted({network.prefixlen for network in sources})
    if len(lengths) <= _MAX_EXACT_LENGTHS:
        return tuple(lengths)
    shortest = lengths[0] // 8 * 8
    longest = (lengths[-1] + 7) // 8 * 8
    return tuple(range(max(shortest, 1), longest + 1))


def sources_chain_name(lengths: tuple[int, ...]) -> str:
    if len(lengths) > _MAX_EXACT_LENGTHS:
        return f"from-{lengths[0]}-to-{lengths[-1]}"
    return "from-" + ("-".join(map(str, lengths)) or "nobody")


def chain_name(shape: Shape) -> str:
    """No two shapes have one name, and none is a keyword of nft."""
    parts = ["nodeport" if shape.is_node_port else "ip", str(shape.internal)]
    if shape.outside is not None:
        parts.append(f"outside-{shape.outside}")
    if any(shape.masquerade):
        initials = "".join(origin[0] for origin, on in zip(Origin, shape.masquerade, strict=True) if on)
        parts.append({"pno": "masq", "no": "masq-nonpod", "n": "masq-node"}.get(initials, f"masq-{initials}"))
    if shape.source_prefix_lengths is not None:
        parts.append(sources_chain_name(shape.source_prefix_lengths))
    return "-".join(parts)
