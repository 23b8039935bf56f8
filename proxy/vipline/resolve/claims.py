"""Who wins when several Services claim one frontend, or one health check port."""

from vipline.kube.objects import Service
from vipline.model import Frontend, HealthCheck, Kind, Problem


def rank(claim: Frontend | HealthCheck, service: Service | None) -> tuple[bool, bool, str, str]:
    """The lowest wins: the owner of a ClusterIP, then a listed port, then the older Service, then the first by name."""
    owns_address = isinstance(claim, Frontend) and claim.kind is Kind.CLUSTER_IP
    # RFC 3339 times in UTC sort as text. A Service without one has not been created yet, so it is the youngest.
    is_in_range = isinstance(claim, Frontend) and not claim.is_listed
    return not owns_address, is_in_range, (service and service.metadata.creation_timestamp) or "~", claim.service


def conflict(loser: Frontend | HealthCheck, winner: Frontend | HealthCheck) -> Problem:
    if isinstance(loser, Frontend) and not loser.is_listed:
        return Problem(loser.service, "conflict", f"some of {loser.label} belongs to {winner.service}")
    claimed = loser.key if isinstance(loser, Frontend) else f"health check port {loser.port}"
    return Problem(loser.service, "conflict", f"{claimed} belongs to {winner.service}")
