"""How much a Service's annotations may cost the kernel, so that no Service holds up another's change."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from vipline.model import Forward, Frontend, FrontendKey, Outcome, PortRange, Scheduler
from vipline.resolve import ranges
from vipline.resolve.node import NodeView

Frontends = dict[FrontendKey, Frontend]

# A table of weights or of a hash has about this many entries. So has a round of turns with weights, at most.
_TABLE = 1000
# Up to this many frontends, with up to this many endpoints, each has a table of its own.
_FEW_FRONTENDS, _FEW_ENDPOINTS = 8, 128
# Turns and affinity take a chain or a list for each frontend, which costs as much as this many endpoints.
_STATE = 8


def within_size(frontends: Frontends, spans: Mapping[str, PortRange], node: NodeView, warnings: list[str]) -> Frontends:
    """Expand the ranges, and do without what does not fit. Drains and ejections cost nothing, and always stay."""
    limit = node.max_annotated_size
    past_limit = f"ports times addresses times endpoints is past --max-annotated-size, which is {limit}"

    def copies(it: Frontend) -> int:
        span = spans.get(it.port_name)
        return span.last - span.first + 1 if span and ranges.covers(it.kind, it.key.address, node) else 1

    def size(of_pool: Callable[[Forward], int]) -> int:
        return sum(copies(it) * of_pool(pool) for it in frontends.values() for pool in _pools(it))

    if spans and size(_plain_size) > limit:
        warnings.append(f"the annotation vipline/port-range is ignored: {past_limit}")
        spans = {}
    pools = [pool for it in frontends.values() for pool in _pools(it)]
    tables = {pool.hashing or pool.weights for pool in pools} - {()}
    if tables or any(pool.scheduler for pool in pools):
        count = sum(map(copies, frontends.values()))
        if size(_balanced_size) + _TABLE * max(len(tables) - 2, 0) > limit:
            warnings.append(f"its scheduler, split and weights are ignored, but for those of 0: {past_limit}")
            frontends = _with_pools(frontends, lambda it: replace(it, weights=(), scheduler=None, hashing=None))
        elif count > _FEW_FRONTENDS or (count > 1 and any(len(it.endpoints) > _FEW_ENDPOINTS for it in pools)):
            frontends = _with_pools(frontends, lambda it: replace(it, shares_table=bool(it.hashing or it.weights)))
    return ranges.expand(frontends, spans, node, warnings) if spans else frontends


def _pools(frontend: Frontend) -> list[Forward]:
    pools = [it for it in (frontend.pod, frontend.outside) if isinstance(it, Forward)]
    return pools[:1] if len(pools) == 2 and pools[0].endpoints == pools[1].endpoints else pools


def _plain_size(pool: Forward) -> int:
    return len(pool.endpoints) * (_STATE if pool.affinity else 1)


def _balanced_size(pool: Forward) -> int:
    if pool.scheduler is not Scheduler.ROUND_ROBIN:
        return len(pool.endpoints)
    return _STATE + max(len(pool.endpoints), min(sum(pool.weights), max(_TABLE, 10 * len(pool.weights))))


def _with_pools(frontends: Frontends, change: Callable[[Forward], Forward]) -> Frontends:
    def changed(outcome: Outcome) -> Outcome:
        return change(outcome) if isinstance(outcome, Forward) else outcome

    return {
        key: replace(it, pod=changed(it.pod), node=changed(it.node), outside=changed(it.outside))
        for key, it in frontends.items()
    }
