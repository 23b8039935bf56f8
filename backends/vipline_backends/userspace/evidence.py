"""How endpoints answer the relay: the same evidence that the kernel's sets hold in the other modes."""

import time
from typing import Literal

from vipline.backend import Sign
from vipline.model import Endpoint, FrontendKey, Protocol
from vipline_backends.kit.nft.evidence import HEARD_SECONDS, MIN_UNANSWERED_SECONDS, REPLIED_SECONDS, SIGN_SECONDS

Outcome = Literal["unanswered", "refused", "accepted"]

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
        if now - self._heard_at.get((endpoint, "udp"), now) > HEARD_SECONDS:
            self.note(destination, endpoint, "unanswered", now)

    def read(self) -> tuple[list[Sign], set[tuple[Endpoint, Protocol]]]:
        now = time.monotonic()
        heard = set()
        signs = []
        for key, at in self._heard_at.copy().items():
            if now - at <= HEARD_SECONDS:
                heard.add(key)
            elif now - at > (REPLIED_SECONDS if key[1] == "udp" else 10 * HEARD_SECONDS):
                del self._heard_at[key]
        for (destination, endpoint, outcome), at in self._signs.copy().items():
            age = now - at
            protocol = destination.protocol
            if age > SIGN_SECONDS:
                del self._signs[destination, endpoint, outcome]
            elif outcome != "unanswered" or (age >= MIN_UNANSWERED_SECONDS and (endpoint, protocol) not in heard):
                signs.append(Sign(endpoint.address, "", protocol == "udp", destination, endpoint.port, outcome, age))
        return signs, heard
