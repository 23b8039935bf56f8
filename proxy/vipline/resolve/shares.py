"""Within a pool that has been chosen: who is drained, who is ejected, and what share each of the rest gets."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from vipline.model import MOST_WEIGHT, Endpoint
from vipline.resolve.annotations import Balancing
from vipline.resolve.candidates import Candidate
from vipline.resolve.health import Unhealthy, to_eject
from vipline.resolve.pools import Pool

_Split = Sequence[tuple[str, Fraction]]


def balance(
    pool: Pool, candidates: Sequence[Candidate], balancing: Balancing, verdicts: Unhealthy, notes: list[str]
) -> Pool:
    chosen = set(pool.endpoints)
    members = [candidate for candidate in candidates if candidate.endpoint in chosen]
    if members and not any(member.weight for member in members):
        notes.append("every endpoint of a pool has weight 0, so the weights are ignored")
        members = [replace(member, weight=1) for member in members]
    shares = _shares(members, balancing.split)
    drained = tuple(endpoint for endpoint in pool.endpoints if endpoint not in shares)
    if ejected := to_eject(list(shares), verdicts) if verdicts else ():
        shares = _shares(
            [it for it in members if it.endpoint in shares and it.endpoint not in ejected], balancing.split
        )
    endpoints = tuple(sorted(shares)) if drained or ejected else pool.endpoints
    return replace(pool, endpoints=endpoints, weights=_weights(endpoints, shares), drained=drained, ejected=ejected)


def _shares(members: Sequence[Candidate], split: _Split) -> Mapping[Endpoint, Fraction | int]:
    """Each endpoint's share, in any unit. Those without one are left out."""
    weighted = {member.endpoint: member.weight for member in members if member.weight}
    if not split:
        return weighted
    groups: dict[str | None, list[Candidate]] = defaultdict(list)
    for member in members:
        if member.weight:
            groups[next((prefix for prefix, _ in split if member.pod_name.startswith(prefix)), None)].append(member)
    percentages: dict[str | None, Fraction] = {prefix: percent for prefix, percent in split if prefix in groups}
    percentages[None] = 100 - sum(percentages.values(), Fraction())
    shares: dict[Endpoint, Fraction] = {}
    for prefix, group in groups.items():
        if per_weight := percentages[prefix] / sum(member.weight for member in group):
            shares |= {member.endpoint: per_weight * member.weight for member in group}
    return shares or weighted


def _weights(endpoints: Sequence[Endpoint], shares: Mapping[Endpoint, Fraction | int]) -> tuple[int, ...]:
    """The smallest whole numbers in these proportions, or the nearest that a backend can hold. Equal ones are none."""
    distinct = set(shares.values())
    if len(distinct) < 2:
        return ()
    unit = Fraction(math.gcd(*(it.numerator for it in distinct)), math.lcm(*(it.denominator for it in distinct)))
    unit = max(unit, Fraction(max(distinct)) / MOST_WEIGHT)
    whole = {share: max(1, round(share / unit)) for share in distinct}
    return tuple(whole[shares[endpoint]] for endpoint in endpoints)
