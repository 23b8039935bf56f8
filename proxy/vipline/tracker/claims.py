"""One winner for each thing that several Services may ask for."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from vipline.model import Frontend, HealthCheck

K = TypeVar("K")
V = TypeVar("V", Frontend, HealthCheck)


class Claims(Generic[K, V]):
    """The claim with the lowest `rank` wins. `winners` changes in `settle` alone."""

    def __init__(self, rank: Callable[[V], Any]) -> None:
        self.winners: dict[K, V] = {}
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

    def claim(self, key: K, value: V) -> None:
        self._open(key)[value.service] = value

    def withdraw(self, key: K, value: V) -> None:
        del self._open(key)[value.service]

    def settle(self) -> Iterator[tuple[K, V | None, V | None, list[V]]]:
        """Yield each touched key with its old winner, its new winner and its losers."""
        touched, self._touched = self._touched, set()
        for key in touched:
            claims = list(self._claims[key].values())
            if len(claims) > 1:
                claims.sort(key=self._rank)
            else:
                del self._claims[key]
            old = self.winners.get(key)
            if claims:
                self.winners[key] = claims[0]
            elif old:
                del self.winners[key]
            yield key, old, claims[0] if claims else None, claims[1:]
        if len(touched) > len(self._claims):
            self._claims = dict(self._claims)  # a dict never gives back the room of deleted keys
