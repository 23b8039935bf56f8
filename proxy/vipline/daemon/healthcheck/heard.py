"""When each endpoint last sent a client a packet, as the backend reports it."""

from collections.abc import Collection

from vipline.model import Endpoint, Protocol

# A report covers the last second, so a packet may be this much older than the report that shows it.
_REPORT_SECONDS = 1.0
_MEMORY_SECONDS = 60.0


class Heard:
    def __init__(self) -> None:
        # The last report.
        self.now: Collection[tuple[Endpoint, Protocol]] = ()
        self._reported_at: dict[str, float] = {}

    def report(self, endpoints: Collection[tuple[Endpoint, Protocol]], now: float) -> None:
        self.now = endpoints
        self._reported_at.update(dict.fromkeys([endpoint.address for endpoint, _ in endpoints], now))

    def since(self, address: str, moment: float) -> bool:
        """Whether the address has surely sent a packet after that moment."""
        return self._reported_at.get(address, -float("inf")) - _REPORT_SECONDS > moment

    def forget_old(self, now: float) -> None:
        self._reported_at = {address: at for address, at in self._reported_at.items() if at > now - _MEMORY_SECONDS}
