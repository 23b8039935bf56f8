"""Within a pool that has been chosen: who is drained, who is ejected, and what share each of the rest gets."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from vipline.model import MOST_WEIGHT, Endpoint, Hashing
from vipline.resolve.annotations import Balancing
from vipline.resolve.candidates import Candidate
from vipline.resolve.health import Unhealthy, to_eject
from vipline.resolve.pools import Pool

_Split = Sequence[tuple[str, Fraction]]


def has_prefix(pod_name: str, prefix: str) -> bool:
    """A prefix that ends in a digit does not match part of a longer number: db-1 is not db-10's."""
    return pod_name.startswith(prefix) and not (prefix[-1].isdigit() and pod_name[len(prefix) :][:1].isdigit())


def _group_of(member: Candidate, split: _Split) -> str | None:
    return next((prefix for prefix, _ in split if has_prefix(member.pod_name, prefix)), None)


def with_drains(candidates: list[Candidate], balancing: Balancing) -> list[Candidate]:
    """Those that the Service's annotations leave no share get weight 0, if any ready endpoint keeps one."""
    drain = balancing.drain
    if drain:
        candidates = [
            replace(it, weight=0) if it.pod_name in drain or it.endpoint.address in drain else it for it in candidates
        ]
    if balancing.split:
        shares = _shares([it for it in candidates if it.ready], balancing.split)
        candidates = [replace(it, weight=0) if it.ready and it.endpoint not in shares else it for it in candidates]
    return candidates


def balance(
    pool: Pool, candidates: Sequence[Candidate], balancing: Balancing, verdicts: Unhealthy, warnings: list[str]
) -> Pool:
    chosen = set(pool.endpoints)
    members = [candidate for candidate in candidates if candidate.endpoint in chosen]
    if members and not any(member.weight for member in members):
        # A node whose own Pods are drained serves what still arrives. That is no mistake.
        if not any(it.ready and it.weight for it in candidates):
            warnings.append("every endpoint of a pool is drained or has weight 0, so all of them serve")
        members = [replace(member, weight=1) for member in members]
    shares = _shares(members, balancing.split)
    drained = tuple(endpoint for endpoint in pool.endpoints if endpoint not in shares)
    members = [it for it in members if it.endpoint in shares]
    if ejected := to_eject(list(shares), verdicts) if verdicts else ():
        members = [it for it in members if it.endpoint not in ejected]
        shares = _shares(members, balancing.split)
    endpoints = tuple(sorted(shares)) if drained or ejected else pool.endpoints
    weights = _weights(endpoints, shares)
    hashing = _hashing(members, weights, balancing.split) if balancing.is_hashed else None
    return replace(pool, endpoints=endpoints, weights=weights, drained=drained, ejected=ejected, hashing=hashing)


def _hashing(members: Sequence[Candidate], weights: tuple[int, ...], split: _Split) -> Hashing:
    names = tuple([it.hashed_as or it.endpoint for it in members])
    places = {prefix: place for place, (prefix, _) in enumerate(split)}
    groups = tuple([places.get(_group_of(it, split) or "", len(split)) for it in members]) if split else ()
    # A group of 0% is in a pool only where nobody else is, and then the split does not count.
    if not split or any(place < len(split) and not split[place][1] for place in set(groups)):
        return Hashing(names, weights)
    own = tuple([it.weight for it in members])
    return Hashing(names, own if len(set(own)) > 1 else (), tuple(float(percent) for _, percent in split), groups)


def name_for_hashes(ports: Sequence[list[Candidate]]) -> None:
    """Give each Pod, in place, the name that it has at its first port. An address may be listed twice in a port."""
    names: dict[tuple[str, int], Endpoint] = {}
    for candidates in ports:
        seen: Counter[str] = Counter()
        for place, it in enumerate(candidates):
            address = it.endpoint.address
            seen[address] += 1
            candidates[place] = replace(it, hashed_as=names.setdefault((address, seen[address]), it.endpoint))


def _shares(members: Sequence[Candidate], split: _Split) -> Mapping[Endpoint, Fraction | int]:
    """Each endpoint's share, in any unit. Those without one are left out."""
    weighted = {member.endpoint: member.weight for member in members if member.weight}
    if not split:
        return weighted
    groups: dict[str | None, list[Candidate]] = defaultdict(list)
    for member in members:
        if member.weight:
            groups[_group_of(member, split)].append(member)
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
