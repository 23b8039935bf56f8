"""Whether the proxy keeps up, and the bodies of /healthz and /livez."""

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
    """Unhealthy once a change has waited two sync periods. So an idle proxy, or one without its API, is healthy."""

    def __init__(self, sync_period: float) -> None:
        self._longest_wait = 2 * sync_period
        self._waiting_since: float | None = None
        self._last_synced: float | None = None
        self._families: list[Family] = []

    def queued(self) -> None:
        if self._waiting_since is None:
            self._waiting_since = time.monotonic()

    def synced(self, families: Iterable[Family]) -> None:
        self._waiting_since, self._last_synced, self._families = None, time.time(), list(families)

    @property
    def is_healthy(self) -> bool:
        return self._waiting_since is None or time.monotonic() - self._waiting_since < self._longest_wait

    def reply(self, node_eligible: bool | None) -> Reply:
        """None leaves eligibility out, as /livez does."""
        healthy, now = self.is_healthy, time.time()
        passes = healthy and node_eligible is not False
        of_family = {"lastUpdated": _rfc3339(self._last_synced), "healthy": healthy}
        body = {
            "lastUpdated": _rfc3339(now if passes else self._last_synced),
            "currentTime": _rfc3339(now),
            "nodeEligible": node_eligible,
            "healthy": healthy,
            "status": {f"IPv{family}": of_family for family in self._families} or None,
        }
        text = json.dumps({name: it for name, it in body.items() if it is not None}, separators=(",", ":"))
        return Reply(200 if passes else 503, text, "application/json")
