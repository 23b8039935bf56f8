"""The claims of Services on keys, of which each key keeps the best. `vipline.resolve.claims` says which that is."""

from collections.abc import Callable
from types import MappingProxyType
from typing import Any, Generic, NamedTuple, TypeVar

from vipline.model import Frontend, HealthCheck

K = TypeVar("K")
V = TypeVar("V", Frontend, HealthCheck)


class Settled(NamedTuple, Generic[K, V]):
    key: K
    old: V | None
    new: V | None
    losers: list[V]


class Claims(Generic[K, V]):
    """The claim with the lowest `rank` wins. `settle` replaces `winners` with a new value."""

    def __init__(self, rank: Callable[[V], Any]) -> None:
        self.winners: MappingProxyType[K, V] = MappingProxyType({})
        self._rank: Callable[[V], Any] = rank
        # The claims by Service, for keys that have several, or that have been touched since `settle`.
        self._claims: dict[K, dict[str, V]] = {}
        self._touched: set[K] = set()

    def _open(self, key: K) -> dict[str, V]:
        self._touched.add(key)
        claims = self._claims.get(key)
        if claims is None:
            winner = self.winners.get(key)
            claims = self._claims[key] = {winner.service: winner} if winner else {}
        return claims

    def claimants(self, key: K) -> list[str]:
        winner = self.winners.get(key)
        return list(self._claims.get(key) or ([winner.service] if winner else ()))

    def claim(self, key: K, value: V) -> None:
        self._open(key)[value.service] = value

    def withdraw(self, key: K, value: V) -> None:
        del self._open(key)[value.service]

    def settle(self) -> list[Settled[K, V]]:
        """Choose a winner for each key that has been touched since the last call."""
        touched, self._touched = self._touched, set()
        settled: list[Settled[K, V]] = []
        for key in touched:
            claims = list(self._claims[key].values())
            if len(claims) > 1:
                claims.sort(key=self._rank)
            else:
                del self._claims[key]
            settled.append(Settled(key, self.winners.get(key), claims[0] if claims else None, claims[1:]))
        if changed := [claim for claim in settled if claim.old is not claim.new]:
            # Earlier rulesets still refer to the old mapping. Copying 100,000 frontends takes about 1 ms.
            winners = self.winners.copy()
            for claim in changed:
                if claim.new:
                    winners[claim.key] = claim.new
                else:
                    del winners[claim.key]
            self.winners = MappingProxyType(winners)
        if len(touched) > len(self._claims):
            self._claims = dict(self._claims)  # A dict never gives back the room of deleted keys.
        return settled
