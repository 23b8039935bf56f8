"""Where round robin starts after a change. The kernel's counter restarts whenever its rule is rewritten.

With few connections between changes, the same few endpoints would get them all. So each change advances the offset.
The offset is never drift: a plan from the kernel's state keeps the one that it finds.
"""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from vipline.model import Change, Endpoint, Forward, Frontend, FrontendKey, Outcome, Scheduler
from vipline_backends.kit.rules import outside_differs
from vipline_backends.kit.slots import pool_slots

# Multiples of the golden ratio spread the offsets evenly, even if only every second or third change sees a connection.
_GOLDEN_RATIO = 0.6180339887

# Gives the endpoint that round robin starts at in the kernel, for a frontend's outside clients (True) or its others.
ActualFirstEndpoint = Callable[[Frontend, bool], Endpoint | None]


def is_round_robin(frontend: Frontend) -> bool:
    pool = frontend.pod if isinstance(frontend.pod, Forward) else frontend.outside
    return isinstance(pool, Forward) and pool.scheduler is Scheduler.ROUND_ROBIN


class RoundRobinOffsets:
    def __init__(self) -> None:
        # For each frontend that has an offset: how often it has changed, and the frontend as it was last planned.
        self._planned: dict[FrontendKey, tuple[int, Frontend]] = {}

    def adopt(self, frontends: Iterable[Frontend], actual_first: ActualFirstEndpoint) -> list[Frontend]:
        def adopted(frontend: Frontend) -> Frontend:
            return self._start(frontend, 0, lambda _, is_outside: actual_first(frontend, is_outside))

        return [adopted(frontend) if is_round_robin(frontend) else frontend for frontend in frontends]

    def advance(self, change: Change) -> Change:
        old, new = change
        count, old = self._planned.pop(old.key, (0, old)) if old else (0, None)
        if not (old and new and is_round_robin(new)):
            return change if old is change.old else Change(old, new)

        def first(pool: Forward, is_outside: bool) -> Endpoint | None:
            was = old.outside if is_outside else old.pod
            if isinstance(was, Forward) and (was.endpoints, was.weights) == (pool.endpoints, pool.weights):
                return was.first_turn
            turns = pool_slots(pool)
            return turns[int((count + 1) * _GOLDEN_RATIO % 1 * len(turns))]

        return Change(old, self._start(new, count + 1, first))

    def _start(self, frontend: Frontend, count: int, first: Callable[[Forward, bool], Endpoint | None]) -> Frontend:
        def started(pool: Outcome, is_outside: bool) -> Outcome:
            if not isinstance(pool, Forward) or (endpoint := first(pool, is_outside)) not in pool.endpoints:
                return pool
            return replace(pool, first_turn=endpoint)

        pod = started(frontend.pod, False)
        node = started(frontend.node, False)
        frontend = replace(frontend, pod=pod, node=node, outside=started(frontend.outside, outside_differs(frontend)))
        self._planned[frontend.key] = count, frontend
        return frontend
