"""Which of a port's endpoints get new connections."""

from collections.abc import Container, Sequence
from typing import Literal

from msgspec import Struct

from vipline.model import Endpoint, Hashing
from vipline.resolve.candidates import Candidate
from vipline.resolve.node import NodeView

Scope = Literal["Cluster", "Local"]


class Pool(Struct, frozen=True, gc=False):
    scope: Scope
    endpoints: tuple[Endpoint, ...]
    # What the endpoints were chosen by.
    basis: Literal["ready", "node hints", "zone hints", "terminating"]
    # `vipline.resolve.shares` fills these in. The weights are those of the endpoints, or none if all are equal.
    weights: tuple[int, ...] = ()
    drained: tuple[Endpoint, ...] = ()
    ejected: tuple[Endpoint, ...] = ()
    hashing: Hashing | None = None
    # Those of `ejected` that only new flows avoid.
    steered: tuple[Endpoint, ...] = ()

    def reason_against(self, candidate: Candidate) -> str:
        """Why a candidate is not among the endpoints."""
        if candidate.terminal:
            return "terminal Pod"
        if candidate.endpoint in self.drained:
            return "weight 0"
        if candidate.endpoint in self.ejected:
            return "steered away from" if candidate.endpoint in self.steered else "ejected"
        if not candidate.ready and not candidate.is_draining:
            return "terminating, not serving" if candidate.terminating else "not ready"
        if self.scope == "Local" and not candidate.local:
            return "other node"
        if not candidate.ready:
            return "terminating"
        return "other zone" if self.basis == "zone hints" else "other node"


def cluster_pool(candidates: Sequence[Candidate], node: NodeView, unhealthy: Container[Endpoint] = ()) -> Pool:
    """Health comes before hints: hints that lead only to unhealthy or drained endpoints are ignored."""
    ready = [candidate for candidate in candidates if candidate.ready]
    if not ready:
        return _draining("Cluster", candidates)
    if ready[0].hints:
        if node.obeys_node_hints and (chosen := _hinted(ready, "for_nodes", node.name, unhealthy)):
            return Pool("Cluster", chosen, "node hints")
        if node.zone and (chosen := _hinted(ready, "for_zones", node.zone, unhealthy)):
            return Pool("Cluster", chosen, "zone hints")
    return Pool("Cluster", tuple([candidate.endpoint for candidate in ready]), "ready")


def local_pool(candidates: Sequence[Candidate]) -> Pool:
    local = [candidate for candidate in candidates if candidate.local]
    ready = tuple(candidate.endpoint for candidate in local if candidate.ready)
    return Pool("Local", ready, "ready") if ready else _draining("Local", local)


def _draining(scope: Scope, candidates: Sequence[Candidate]) -> Pool:
    return Pool(scope, tuple(candidate.endpoint for candidate in candidates if candidate.is_draining), "terminating")


def _hinted(ready: Sequence[Candidate], field: str, name: str, unhealthy: Container[Endpoint]) -> tuple[Endpoint, ...]:
    """The endpoints whose hint names this node or zone. If any endpoint lacks such a hint, all are ignored."""
    chosen = []
    for candidate in ready:
        targets = getattr(candidate.hints, field, None)
        if not targets:
            return ()
        if any(target.name == name for target in targets):
            chosen.append(candidate)
    is_usable = any(candidate.weight and candidate.endpoint not in unhealthy for candidate in chosen)
    return tuple([candidate.endpoint for candidate in chosen]) if is_usable else ()
