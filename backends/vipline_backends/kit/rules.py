"""Helpers for all backends that translate frontends into rules."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from vipline.model import Endpoint, Forward, Frontend, Origin


def outside_differs(frontend: Frontend) -> bool:
    """Whether outside clients get other endpoints, or another block, than pods and the node."""
    internal = frontend.pod
    outside = frontend.outside
    if isinstance(internal, Forward) and isinstance(outside, Forward):
        return (internal.affinity, internal.endpoints) != (outside.affinity, outside.endpoints)
    return internal is not outside


def actual_pool(weights: Mapping[Endpoint, int]) -> Forward | None:
    """For `Snapshot.frontends`: the pool that the kernel holds, if any."""
    endpoints = tuple(sorted(weights))
    return Forward(endpoints, weights=tuple(weights[endpoint] for endpoint in endpoints)) if endpoints else None


def masquerade_flags(frontend: Frontend) -> tuple[bool, bool, bool]:
    pod = frontend.pod
    node = frontend.node
    outside = frontend.outside
    return (
        isinstance(pod, Forward) and pod.masquerade,
        isinstance(node, Forward) and node.masquerade,
        isinstance(outside, Forward) and outside.masquerade,
    )


def masquerade_tests(pod: bool, node: bool, outside: bool, detects_pods: bool) -> list[tuple[Origin, ...]]:
    """The masqueraded origins, in as few groups as can be told by one rule each.

    A group is every origin, one origin, or the node and outside together.
    """
    if node and outside and (pod or not detects_pods):
        return [tuple(Origin)]
    groups: list[tuple[Origin, ...]] = [(Origin.POD,)] if pod and detects_pods else []
    others = (Origin.NODE,) * node + (Origin.OUTSIDE,) * outside
    return [*groups, others] if others else groups


def changed_rules(old: Sequence[str], new: Sequence[str]) -> Iterator[tuple[Literal["+", "-"], int]]:
    """The indexes of a chain's removed rules, then of its added ones. If the order changed, all rules count."""
    if old == new:
        return
    kept = Counter(old) & Counter(new)

    def split(rules: Sequence[str]) -> tuple[list[str], list[int]]:
        left = kept.copy()
        staying = []
        places = []
        for place, rule in enumerate(rules):
            left[rule] -= 1
            if left[rule] >= 0:
                staying.append(rule)
            else:
                places.append(place)
        return staying, places

    (before, gone) = split(old)
    (after, come) = split(new)
    yield from (("-", place) for place in (gone if before == after else range(len(old))))
    yield from (("+", place) for place in (come if before == after else range(len(new))))
