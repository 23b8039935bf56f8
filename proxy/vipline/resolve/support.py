"""What becomes of a frontend that the backend cannot serve, or that the kernel has refused."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from vipline.capabilities import Capabilities
from vipline.model import Block, Forward, Frontend, FrontendKey, Outcome, Problem, Ruleset
from vipline.resolve.annotations import nearest_scheduler
from vipline.resolve.service import Resolution

# `Backend.unsupported`.
Unsupported = Callable[[Frontend], str | None]


class Refusal(NamedTuple):
    frontend: Frontend
    reason: str


def without_unsupported(
    resolution: Resolution, unsupported: Unsupported, refusals: Mapping[FrontendKey, Refusal]
) -> Resolution:
    """An unsupported frontend rejects its clients. A refused one is left out for as long as it does not change."""
    frontends = []
    errors = []
    for frontend in resolution.frontends:
        if reason := unsupported(frontend):
            errors.append(f"{frontend.label} is rejected: {reason}")
            frontend = _rejecting(frontend)
        if (refusal := refusals.get(frontend.key)) and refusal.frontend == frontend:
            errors.append(f"{frontend.label} is left out: {refusal.reason}")
        else:
            frontends.append(frontend)
    if not errors:
        return resolution
    problems = (Problem(resolution.frontends[0].service, "skipped", message) for message in dict.fromkeys(errors))
    return replace(resolution, frontends=tuple(frontends), problems=(*resolution.problems, *problems))


def for_another_backend(ruleset: Ruleset, capabilities: Capabilities, unsupported: Unsupported) -> Ruleset:
    """The same frontends on the same addresses, without the features that the other backend lacks."""

    def limited(outcome: Outcome) -> Outcome:
        if not isinstance(outcome, Forward):
            return outcome
        return replace(
            outcome,
            weights=outcome.weights if capabilities.supports_weights else (),
            scheduler=outcome.scheduler and nearest_scheduler(outcome.scheduler, capabilities),
            is_monitored=outcome.is_monitored and capabilities.notices_unanswered,
            retries=outcome.retries and capabilities.retries_connections,
        )

    frontends = {}
    for key, original in ruleset.frontends.items():
        frontend = replace(
            original, pod=limited(original.pod), node=limited(original.node), outside=limited(original.outside)
        )
        frontends[key] = _rejecting(frontend) if unsupported(frontend) else frontend
    families = {
        family: replace(
            rules,
            loopback_node_ports=rules.loopback_node_ports and capabilities.offers_loopback_node_ports,
            service_cidrs=rules.service_cidrs if capabilities.drops_unused_service_addresses else (),
        )
        for family, rules in ruleset.families.items()
    }
    return replace(ruleset, families=families, frontends=frontends)


def _rejecting(frontend: Frontend) -> Frontend:
    return replace(frontend, pod=Block.REJECT, node=Block.REJECT, outside=Block.REJECT, serving=())
