"""How endpoints answer the relay: the same evidence that the kernel's sets hold in the other modes."""

import time
from typing import Literal

from vipline.backend import Sign
from vipline.model import Endpoint, FrontendKey, Protocol

Outcome = Literal["unanswered", "refused", "accepted"]

_HEARD_SECONDS, _SIGN_SECONDS, _MIN_UNANSWERED_SECONDS = 1.0, 0.9, 0.25
# An endpoint that has not replied to a datagram for this long counts as one that never does.
_REPLIED_SECONDS = 3600.0
_MAX_SIGNS = 16384


class Evidence:
    """The relay's thread writes and the backend's reads. Each access is atomic in CPython."""

    def __init__(self) -> None:
        self.retries = 0
        self._heard_at: dict[tuple[Endpoint, Protocol], float] = {}
        self._signs: dict[tuple[FrontendKey, Endpoint, Outcome], float] = {}

    def heard(self, endpoint: Endpoint, protocol: Protocol, at: float) -> None:
        self._heard_at[endpoint, protocol] = at

    def silent_seconds(self, endpoint: Endpoint, protocol: Protocol) -> float:
        return time.monotonic() - self._heard_at.get((endpoint, protocol), -float("inf"))

    def note(self, destination: FrontendKey, endpoint: Endpoint, outcome: Outcome, at: float) -> None:
        if len(self._signs) < _MAX_SIGNS:
            self._signs.setdefault((destination, endpoint, outcome), at)

    def accepted(self, destination: FrontendKey, endpoint: Endpoint) -> None:
        now = self._heard_at[endpoint, "tcp"] = time.monotonic()
        if self._signs and (destination, endpoint, "refused") in self._signs:
            self.note(destination, endpoint, "accepted", now)

    def sent_datagram(self, destination: FrontendKey, endpoint: Endpoint, now: float) -> None:
        """Many UDP servers never reply, so only one that has done so can be found silent."""
        if now - self._heard_at.get((endpoint, "udp"), now) > _HEARD_SECONDS:
            self.note(destination, endpoint, "unanswered", now)

    def read(self) -> tuple[list[Sign], set[tuple[Endpoint, Protocol]]]:
        now = time.monotonic()
        heard = set()
        signs = []
        for key, at in self._heard_at.copy().items():
            if now - at <= _HEARD_SECONDS:
                heard.add(key)
            elif now - at > (_REPLIED_SECONDS if key[1] == "udp" else 10 * _HEARD_SECONDS):
                del self._heard_at[key]
        for (destination, endpoint, outcome), at in self._signs.copy().items():
            age = now - at
            protocol = destination.protocol
            if age > _SIGN_SECONDS:
                del self._signs[destination, endpoint, outcome]
            elif outcome != "unanswered" or (age >= _MIN_UNANSWERED_SECONDS and (endpoint, protocol) not in heard):
                signs.append(Sign(endpoint.address, "", protocol == "udp", destination, endpoint.port, outcome, age))
        return signs, heard
