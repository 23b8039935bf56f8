"""Sharing the limits on costly annotations among the Services of a namespace, and among the namespaces of a node.

A Service that does not fit is still served, without its port ranges or its scheduler and weights. Ordinary Services
have no cost here, so nothing can push them out.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from vipline.config.settings import Settings
from vipline.kube.objects import Key

# The default limits, as multiples of one Service's.
_NAMESPACE_FACTOR = 2
_NODE_FACTOR = 3


class QuotaRequest(NamedTuple):
    created: str
    cost: int


class Quota(NamedTuple):
    """The answer to a Service's request. It holds only while the Service has this very cost."""

    cost: int = 0
    # Why the request was denied. Empty if it was granted.
    denial: str = ""


NO_QUOTA = Quota()


def allot(requests: Mapping[Key, QuotaRequest], settings: Settings) -> dict[Key, Quota]:
    """Within a namespace, older Services come first. On the node, the namespaces that ask for most lose first."""
    namespace_limit = settings.max_namespace_annotated_size or _NAMESPACE_FACTOR * settings.max_annotated_size
    node_limit = settings.max_node_annotated_size or _NODE_FACTOR * settings.max_annotated_size
    past_namespace_limit = (
        f"its namespace's Services are past --max-namespace-annotated-size, which is {namespace_limit}"
    )
    past_node_limit = f"the cluster's Services are past --max-node-annotated-size, which is {node_limit}"

    quotas = {}
    namespace_totals: Counter[str] = Counter()
    within_namespace_limit = []
    for key in sorted(requests, key=lambda key: (requests[key].created, key)):
        namespace = key[0]
        created, cost = requests[key]
        if namespace_totals[namespace] + cost > namespace_limit:
            quotas[key] = Quota(cost, past_namespace_limit)
        else:
            namespace_totals[namespace] += cost
            within_namespace_limit.append((namespace_totals[namespace], created, key))

    node_total = 0
    for _, _, key in sorted(within_namespace_limit):
        cost = requests[key].cost
        if node_total + cost > node_limit:
            quotas[key] = Quota(cost, past_node_limit)
        else:
            node_total += cost
            quotas[key] = Quota(cost)
    return quotas
