"""What the two versions of HTTP have in common."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

READ_BYTES = 1 << 18
# The names are in lower case, and one may come several times.
Headers = Sequence[tuple[str, str]]


class HttpRequest(NamedTuple):
    method: str
    target: str
    headers: Headers
    body: bytes
    # The response fails with `ReadTimeout` if nothing of it arrives for this many seconds.
    read_timeout: float


class Head(NamedTuple):
    code: int
    headers: Mapping[bytes, bytes]  # The names are in lower case.


class Exchange(Protocol):
    """One request's response. Its methods raise OSError."""

    async def head(self) -> Head: ...

    async def read(self) -> bytes:
        """The next chunk of the body, which is empty at its end."""

    def close(self) -> None:
        """This must be called, whether or not the response was read to its end."""


class Connection(Protocol):
    @property
    def has_pings(self) -> bool:
        """Whether it notices by itself that the other end has gone silent."""

    @property
    def is_available(self) -> bool:
        """Whether it can take a request now."""

    @property
    def is_closed(self) -> bool: ...

    @property
    def failure(self) -> BaseException | None:
        """Why it is closed, unless that was in good order."""

    def send(self, request: HttpRequest) -> Exchange: ...

    def close(self) -> None:
        """Any response that is under way fails."""

    async def wait_closed(self) -> None: ...
