"""How much a Service's annotations may cost the kernel, so that no Service holds up another's change."""

from collections.abc import Callable, Mapping

from msgspec.structs import replace

from vipline.model import Forward, Frontend, FrontendKey, Outcome, PortRange, Scheduler
from vipline.resolve import ranges
from vipline.resolve.node import NodeView
from vipline.resolve.quota import Quota

Frontends = dict[FrontendKey, Frontend]

# A table of weights or of a hash has about this many entries. So has a weighted round robin, at most.
_TABLE_SIZE = 1000
# Up to this many frontends, with up to this many endpoints, each has a table of its own.
_FEW_FRONTENDS = 8
_FEW_ENDPOINTS = 128
# Round robin and affinity take a chain or a list for each frontend, which costs as much as this many endpoints.
_STATE_SIZE = 8
# A port of a range costs as much as this many endpoints, even if it has fewer.
_MIN_PORT_SIZE = 4


def within_size(
    frontends: Frontends, spans: Mapping[str, PortRange], node: NodeView, quota: Quota, warnings: list[str]
) -> tuple[Frontends, int]:
    """Expand the ranges, and leave out the annotations that do not fit. Drains and ejections are free, and stay.

    Also returns what the Service costs against the limits of its namespace and of the node.
    """
    limit = node.max_annotated_size
    past_limit = f"ports times addresses times endpoints is past --max-annotated-size, which is {limit}"
    if spans and _size(frontends, spans, node, _plain_size) > limit:
        warnings.append(_ranges_ignored(past_limit))
        spans = {}
    if _size_with_balancing(frontends, spans, node) > limit:
        warnings.append(_balancing_ignored(past_limit))
        frontends = _without_balancing(frontends)

    cost = _balancing_cost(frontends, spans, node)
    if range_ports := sum(_ports(frontend, spans, node) - 1 for frontend in frontends.values()):
        cost += max(_size(frontends, spans, node, _plain_size), _MIN_PORT_SIZE * range_ports)
    cost = min(cost, limit)
    if cost and quota != Quota(cost):
        if spans:
            warnings.append(_ranges_ignored(quota.denial))
            spans = {}
        if _balancing_cost(frontends, spans, node):
            warnings.append(_balancing_ignored(quota.denial))
            frontends = _without_balancing(frontends)

    count = sum(_ports(frontend, spans, node) for frontend in frontends.values())
    is_large = any(len(pool.endpoints) > _FEW_ENDPOINTS for pool in _all_pools(frontends))
    if _tables(frontends) and (count > _FEW_FRONTENDS or (count > 1 and is_large)):
        frontends = _with_pools(frontends, lambda pool: replace(pool, shares_table=bool(pool.hashing or pool.weights)))
    return ranges.expand(frontends, spans, node, warnings) if spans else frontends, cost


def _ranges_ignored(reason: str) -> str:
    return f"the annotation vipline/port-range is ignored: {reason}"


def _balancing_ignored(reason: str) -> str:
    return f"its scheduler, split and weights are ignored, except weights of 0: {reason}"


def _ports(frontend: Frontend, spans: Mapping[str, PortRange], node: NodeView) -> int:
    """How many frontends a listed one becomes."""
    span = spans.get(frontend.port_name)
    return span.last - span.first + 1 if span and ranges.covers(frontend.kind, frontend.key.address, node) else 1


def _size(
    frontends: Frontends, spans: Mapping[str, PortRange], node: NodeView, of_pool: Callable[[Forward], int]
) -> int:
    return sum(
        _ports(frontend, spans, node) * of_pool(pool) for frontend in frontends.values() for pool in _pools(frontend)
    )


def _size_with_balancing(frontends: Frontends, spans: Mapping[str, PortRange], node: NodeView) -> int:
    """The Service's size under its scheduler and weights, or 0 if it has neither."""
    tables = _tables(frontends)
    if not tables and not any(pool.scheduler for pool in _all_pools(frontends)):
        return 0
    return _size(frontends, spans, node, _balanced_size) + _TABLE_SIZE * max(tables - 2, 0)


def _balancing_cost(frontends: Frontends, spans: Mapping[str, PortRange], node: NodeView) -> int:
    """What the scheduler and weights add. One table's worth is free, so that any number of small Services fit."""
    added = _size_with_balancing(frontends, spans, node) - _size(frontends, spans, node, _plain_size)
    return max(added - _TABLE_SIZE, 0)


def _tables(frontends: Frontends) -> int:
    return len({pool.hashing or pool.weights for pool in _all_pools(frontends)} - {()})


def _all_pools(frontends: Frontends) -> list[Forward]:
    return [pool for frontend in frontends.values() for pool in _pools(frontend)]


def _pools(frontend: Frontend) -> list[Forward]:
    pools = [outcome for outcome in (frontend.pod, frontend.outside) if isinstance(outcome, Forward)]
    return pools[:1] if len(pools) == 2 and pools[0].endpoints == pools[1].endpoints else pools


def _plain_size(pool: Forward) -> int:
    return len(pool.endpoints) * (_STATE_SIZE if pool.affinity else 1)


def _balanced_size(pool: Forward) -> int:
    if pool.scheduler is not Scheduler.ROUND_ROBIN:
        return len(pool.endpoints)
    return _STATE_SIZE + max(len(pool.endpoints), min(sum(pool.weights), max(_TABLE_SIZE, 10 * len(pool.weights))))


def _without_balancing(frontends: Frontends) -> Frontends:
    return _with_pools(frontends, lambda pool: replace(pool, weights=(), scheduler=None, hashing=None))


def _with_pools(frontends: Frontends, change: Callable[[Forward], Forward]) -> Frontends:
    def changed(outcome: Outcome) -> Outcome:
        return change(outcome) if isinstance(outcome, Forward) else outcome

    return {
        key: replace(
            frontend, pod=changed(frontend.pod), node=changed(frontend.node), outside=changed(frontend.outside)
        )
        for key, frontend in frontends.items()
    }
