"""A frontend's shape: all that its chain depends on. Frontends of one shape share one chain."""

from functools import lru_cache
from typing import NamedTuple

from vipline.model import Block, Origin, Protocol


class PoolShape(NamedTuple):
    # Zero where the rules do not depend on it.
    size: int = 0
    affinity_seconds: int = 0

    def __str__(self) -> str:
        sticky = f"-sticky{self.affinity_seconds}" if self.affinity_seconds else ""
        return (f"pick{self.size}" if self.size else "forward") + sticky


class Shape(NamedTuple):
    protocol: Protocol
    is_node_port: bool
    inner: PoolShape | Block  # for pods and the node
    outside: PoolShape | Block | None  # None if it is the same
    masquerade: tuple[bool, bool, bool]  # in the order of `Origin`
    source_prefix_lengths: tuple[int, ...] | None


def sources_chain_name(lengths: tuple[int, ...]) -> str:
    if len(lengths) > 8:
        return f"from-x{sum(1 << length for length in lengths):x}"
    return "from-" + ("-".join(map(str, lengths)) or "nobody")


@lru_cache(1024)
def chain_name(shape: Shape) -> str:
    parts = [shape.protocol, "nodeport" if shape.is_node_port else "", str(shape.inner)]
    if shape.outside is not None:
        parts.append(f"outside-{shape.outside}")
    if any(shape.masquerade):
        initials = "".join(origin[0] for origin, on in zip(Origin, shape.masquerade, strict=True) if on)
        parts.append({"pno": "masq", "no": "masq-nonpod", "n": "masq-node"}.get(initials, f"masq-{initials}"))
    if shape.source_prefix_lengths is not None:
        parts.append(sources_chain_name(shape.source_prefix_lengths))
    return "-".join(filter(None, parts))
