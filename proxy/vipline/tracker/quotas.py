"""What the Services with costly annotations ask for, and get. `vipline.resolve.quota` decides."""

from vipline.config.settings import Settings
from vipline.kube.objects import Key
from vipline.resolve.quota import Quota, QuotaRequest, allot


class Quotas:
    def __init__(self, settings: Settings) -> None:
        self.allotted: dict[Key, Quota] = {}
        # Spread new grants over several syncs, so that other changes get in between. A first sync must be complete.
        self.is_paced = False
        self._settings = settings
        self._requests: dict[Key, QuotaRequest] = {}
        self._has_changed = False
        # The Services whose new quota has not been applied yet.
        self._waiting: set[Key] = set()
        self._cost_in_batch = 0

    def request(self, key: Key, request: QuotaRequest | None) -> None:
        if request != self._requests.pop(key, None):
            self._has_changed = True
        if request:
            self._requests[key] = request

    def settle(self) -> list[Key]:
        """Allot the quotas again if a request has changed. Returns the Services to resolve again for this sync."""
        if self._has_changed:
            before = self.allotted
            self.allotted = allot(self._requests, self._settings)
            self._has_changed = False
            self._waiting = {
                key for key, quota in self.allotted.items() if key in self._waiting or quota != before.get(key)
            }
        due = []
        for key in sorted(self._waiting, key=lambda key: (self.allotted[key].cost, key)):
            cost = 0 if self.allotted[key].denial else self.allotted[key].cost
            if not self.is_paced or self._cost_in_batch + cost <= self._settings.max_annotated_size:
                self._cost_in_batch += cost
                due.append(key)
        self._waiting.difference_update(due)
        return due

    def end_batch(self) -> bool:
        """Returns whether any Service waits for the next sync."""
        self._cost_in_batch = 0
        return bool(self._waiting)
