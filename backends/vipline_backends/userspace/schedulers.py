"""Picking one of a pool's endpoints for a client that session affinity does not place."""

import random
from collections import Counter
from collections.abc import Sequence

from vipline.addresses import pack
from vipline.model import Endpoint, Forward, Scheduler
from vipline_backends.kit.hashing import HASH_SEED
from vipline_backends.kit.nft.jhash import jhash
from vipline_backends.kit.slots import is_hashed, table_of, weighted_round_robin


class Schedule:
    """The scheduler's state for one pool of one frontend. The default is round robin."""

    __slots__ = "_slots", "pool", "turn"

    def __init__(self, pool: Forward, earlier: "Schedule | None") -> None:
        """Keep `earlier`'s round-robin position, or a pool that keeps changing would favour its first endpoint."""
        self.pool = pool
        self.turn: int = earlier.turn if earlier else -1
        # Each slot is the place of an endpoint in the pool, so that the ports of a Service share one table.
        self._slots: Sequence[int] = range(len(pool.endpoints))
        if is_hashed(pool) or (pool.weights and pool.scheduler is Scheduler.RANDOM):
            self._slots = table_of(pool)
        elif pool.weights and pool.scheduler is not Scheduler.LEAST_CONNECTIONS:
            self._slots = weighted_round_robin(pool.weights)

    def pick(
        self, allowed: Sequence[Endpoint], client: tuple[str, int], load: Counter[Endpoint], *, is_retry: bool
    ) -> Endpoint:
        """`allowed` is all or a part of the pool, and `load` counts the open connections to each endpoint."""
        endpoints = self.pool.endpoints
        slots = self._slots
        if len(allowed) < len(endpoints):
            kept = set(allowed)
            places = {place for place, endpoint in enumerate(endpoints) if endpoint in kept}
            # A small weight may have won no slot of a hash.
            slots = [slot for slot in slots if slot in places] or sorted(places)
        return endpoints[self._pick(slots, client, load, is_retry)]

    def pick_by_address(self, allowed: Sequence[Endpoint], client_address: str) -> Endpoint:
        """For a sticky client that there is no room to remember."""
        endpoint = self.pool.endpoints[self._slots[jhash(pack(client_address), len(self._slots), HASH_SEED)]]
        return endpoint if endpoint in allowed else allowed[jhash(pack(client_address), len(allowed), HASH_SEED)]

    def _pick(self, slots: Sequence[int], client: tuple[str, int], load: Counter[Endpoint], is_retry: bool) -> int:
        scheduler = self.pool.scheduler
        if scheduler is Scheduler.RANDOM:
            return random.choice(slots)
        if scheduler in (Scheduler.SOURCE_HASH, Scheduler.FLOW_HASH):
            # The hash of nftables mode, so clients stay where they are while that mode covers a restart.
            port = client[1].to_bytes(2) + bytes(2) if scheduler is Scheduler.FLOW_HASH else b""
            return slots[jhash(pack(client[0]) + port, len(slots), HASH_SEED)]
        if scheduler is Scheduler.LEAST_CONNECTIONS:
            slots = self._least_loaded(slots, load)
        # A retry does not advance round robin, or a dead endpoint in a pool of two would be every first choice.
        self.turn += not is_retry
        return slots[self.turn % len(slots)]

    def _least_loaded(self, places: Sequence[int], load: Counter[Endpoint]) -> Sequence[int]:
        """A tie is drawn by weight, so that short connections, which leave all endpoints idle, follow the weights."""
        endpoints = self.pool.endpoints
        weights = self.pool.weights
        loads = [load[endpoints[place]] / (weights[place] if weights else 1) for place in places]
        least = min(loads)
        tied = [place for place, its_load in zip(places, loads, strict=True) if its_load == least]
        return random.choices(tied, [weights[place] for place in tied]) if weights else tied
