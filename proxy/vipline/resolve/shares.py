"""Within a chosen pool: which endpoints are drained or ejected, and the weights of the rest."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction

from msgspec.structs import replace

from vipline.model import MOST_WEIGHT, Endpoint, Hashing
from vipline.resolve.annotations import Balancing
from vipline.resolve.candidates import Candidate
from vipline.resolve.health import Unhealthy, to_leave_out
from vipline.resolve.pools import Pool

_Split = Sequence[tuple[str, Fraction]]


def has_prefix(pod_name: str, prefix: str) -> bool:
    """A prefix that ends in a digit does not match part of a longer number: db-1 is not db-10's."""
    return pod_name.startswith(prefix) and not (prefix[-1].isdigit() and pod_name[len(prefix) :][:1].isdigit())


def _group_of(member: Candidate, split: _Split) -> str | None:
    return next((prefix for prefix, _ in split if has_prefix(member.pod_name, prefix)), None)


def with_drains(candidates: list[Candidate], balancing: Balancing) -> list[Candidate]:
    """Give weight 0 to the endpoints that `vipline/drain` names, or that `vipline/split` leaves no share."""
    drain = balancing.drain
    if drain:
        candidates = [
            replace(candidate, weight=0)
            if candidate.pod_name in drain or candidate.endpoint.address in drain
            else candidate
            for candidate in candidates
        ]
    if balancing.split:
        shares = _shares([candidate for candidate in candidates if candidate.ready], balancing.split)
        candidates = [
            replace(candidate, weight=0) if candidate.ready and candidate.endpoint not in shares else candidate
            for candidate in candidates
        ]
    return candidates


def balance(
    pool: Pool, candidates: Sequence[Candidate], balancing: Balancing, verdicts: Unhealthy, warnings: list[str]
) -> Pool:
    chosen = set(pool.endpoints)
    members = [candidate for candidate in candidates if candidate.endpoint in chosen]
    if members and not any(member.weight for member in members):
        # A node whose own Pods are drained serves what still arrives. That is no mistake.
        if not any(candidate.ready and candidate.weight for candidate in candidates):
            warnings.append("every endpoint of a pool is drained or has weight 0, so all of them serve")
        members = [replace(member, weight=1) for member in members]
    shares = _shares(members, balancing.split)
    drained = tuple(endpoint for endpoint in pool.endpoints if endpoint not in shares)
    members = [member for member in members if member.endpoint in shares]
    if ejected := to_leave_out(list(shares), verdicts) if verdicts else ():
        members = [member for member in members if member.endpoint not in ejected]
        shares = _shares(members, balancing.split)
    endpoints = tuple(sorted(shares)) if drained or ejected else pool.endpoints
    weights = _weights(endpoints, shares)
    hashing = _hashing(members, weights, balancing.split) if balancing.is_hashed else None
    return replace(pool, endpoints=endpoints, weights=weights, drained=drained, ejected=ejected, hashing=hashing)


def _hashing(members: Sequence[Candidate], weights: tuple[int, ...], split: _Split) -> Hashing:
    names = tuple([member.hashed_as or member.endpoint for member in members])
    places = {prefix: place for place, (prefix, _) in enumerate(split)}
    groups = tuple([places.get(_group_of(member, split) or "", len(split)) for member in members]) if split else ()
    # A group of 0% is in a pool only if no other endpoint is, and then the split is ignored.
    if not split or any(place < len(split) and not split[place][1] for place in set(groups)):
        return Hashing(names, weights)
    own = tuple([member.weight for member in members])
    return Hashing(names, own if len(set(own)) > 1 else (), tuple(float(percent) for _, percent in split), groups)


def name_for_hashes(ports: Sequence[list[Candidate]]) -> None:
    """Name each Pod by its endpoint at the first port, in place. An address may be listed twice in a port."""
    names: dict[tuple[str, int], Endpoint] = {}
    for candidates in ports:
        seen: Counter[str] = Counter()
        for place, candidate in enumerate(candidates):
            address = candidate.endpoint.address
            seen[address] += 1
            candidates[place] = replace(
                candidate, hashed_as=names.setdefault((address, seen[address]), candidate.endpoint)
            )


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
    """The smallest whole weights in these proportions, or the nearest that fit a backend. Empty if all are equal."""
    distinct = set(shares.values())
    if len(distinct) < 2:
        return ()
    unit = Fraction(
        math.gcd(*(share.numerator for share in distinct)), math.lcm(*(share.denominator for share in distinct))
    )
    unit = max(unit, Fraction(max(distinct)) / MOST_WEIGHT)
    whole = {share: max(1, round(share / unit)) for share in distinct}
    return tuple(whole[shares[endpoint]] for endpoint in endpoints)
