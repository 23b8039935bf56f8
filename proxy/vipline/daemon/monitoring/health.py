"""Whether the proxy keeps up with changes, and the replies of /healthz and /livez."""

import json
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from vipline.addresses import Family
from vipline.daemon.monitoring.http import Reply


def _rfc3339(seconds: float | None) -> str:
    if seconds is None:
        return "0001-01-01T00:00:00Z"
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Health:
    """The proxy is unhealthy once a change has waited two sync periods. An idle or disconnected one is healthy."""

    def __init__(self, sync_period: float) -> None:
        # Set if the kernel had Service rules before the first sync.
        self.has_earlier_rules = False
        self._max_wait = 2 * sync_period
        self._waiting_since: float | None = None
        self._last_synced: float | None = None
        self._families: list[Family] = []

    def queued(self) -> None:
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()

    def synced(self, families: Iterable[Family]) -> None:
        self._waiting_since = None
        self._last_synced = time.time()
        self._families = list(families)

    @property
    def has_synced(self) -> bool:
        return self._last_synced is not None

    @property
    def is_healthy(self) -> bool:
        return self._waiting_since is None or time.monotonic() - self._waiting_since < self._max_wait

    def livez(self) -> Reply:
        """For the kubelet, which must not restart a proxy that is still waiting for its first list."""
        return self._reply(self.is_healthy, node_eligible=None)

    def healthz(self, node_eligible: bool) -> Reply:
        """For load balancers, which must send nothing to a node that has no rules yet."""
        return self._reply(self.is_healthy and (self.has_synced or self.has_earlier_rules), node_eligible)

    def _reply(self, healthy: bool, node_eligible: bool | None) -> Reply:
        now = time.time()
        passes = healthy and node_eligible is not False
        family_status = {"lastUpdated": _rfc3339(self._last_synced), "healthy": healthy}
        body = {
            "lastUpdated": _rfc3339(now if passes else self._last_synced),
            "currentTime": _rfc3339(now),
            "nodeEligible": node_eligible,
            "healthy": healthy,
            "status": {f"IPv{family}": family_status for family in self._families} or None,
        }
        text = json.dumps({name: value for name, value in body.items() if value is not None}, separators=(",", ":"))
        return Reply(200 if passes else 503, text, "application/json")
