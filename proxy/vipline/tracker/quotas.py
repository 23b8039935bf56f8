"""What the Services with costly annotations ask for, and get. `vipline.resolve.quota` decides."""

from vipline.config.settings import Settings
from vipline.kube.objects import Key
from vipline.resolve.quota import Quota, QuotaRequest, allot


class Quotas:
    def __init__(self, settings: Settings) -> None:
        self.allotted: dict[Key, Quota] = {}
        self._settings = settings
        self._requests: dict[Key, QuotaRequest] = {}
        self._changed: set[Key] = set()

    def request(self, key: Key, request: QuotaRequest | None) -> None:
        if request != self._requests.pop(key, None):
            self._changed.add(key)
        if request:
            self._requests[key] = request

    def settle(self) -> list[Key]:
        """Allot the quotas again if a request has changed. Returns the Services that must be resolved again."""
        if not self._changed:
            return []
        before = self.allotted
        self.allotted = allot(self._requests, self._settings)
        self._changed.clear()
        return [key for key, quota in self.allotted.items() if quota != before.get(key)]
