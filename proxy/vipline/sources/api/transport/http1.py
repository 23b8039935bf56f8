"""HTTP/1.1, for plain HTTP and for balancers that offer no more. A connection carries one request at a time."""

import asyncio
import time

import h11

from vipline.sources.api.failures import NotProcessed, ReadTimeout
from vipline.sources.api.transport.connection import READ_BYTES, Head, HttpRequest
from vipline.sources.api.urls import Url, basic_authorization

# A connection that has been idle for longer may have been forgotten by a firewall, which nothing would tell us.
_IDLE_SECONDS = 10.0


def proxy_headers(proxy: Url) -> dict[str, str]:
    return {"proxy-authorization": basic_authorization(proxy.username, proxy.password)} if proxy.username else {}


class Http1Connection:
    """If `proxy` is given, the other end is that HTTP proxy, which forwards each request to `server`."""

    has_pings = False

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, server: Url, proxy: Url | None = None
    ) -> None:
        self.failure: BaseException | None = None
        self._reader = reader
        self._writer = writer
        self._origin = f"http://{server.authority}" if proxy else ""
        self._headers = {"host": server.authority} | (proxy_headers(proxy) if proxy else {})
        self._http = h11.Connection(h11.CLIENT)
        self._idle_since: float | None = time.monotonic()
        self._may_be_stale = False

    @property
    def is_available(self) -> bool:
        return self._idle_since is not None and not self.is_closed

    @property
    def is_closed(self) -> bool:
        if self._idle_since is not None and time.monotonic() - self._idle_since > _IDLE_SECONDS:
            return True
        return self._writer.is_closing() or (self._idle_since is not None and self._reader.at_eof())

    def send(self, request: HttpRequest) -> "_Exchange":
        headers = [*self._headers.items(), *request.headers]
        head = h11.Request(method=request.method, target=self._origin + request.target, headers=headers)
        events = head, h11.Data(request.body), h11.EndOfMessage()
        self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
        self._idle_since = None
        return _Exchange(self, request)

    async def next_event(self, request: HttpRequest) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._receive(request))
        except h11.RemoteProtocolError as error:
            is_cut_short = self._http.trailing_data[1]
            raise ConnectionError("the connection was closed" if is_cut_short else f"not HTTP: {error}") from None
        return event

    async def _receive(self, request: HttpRequest) -> bytes:
        # A server may close an idle connection just as the next request is sent on it.
        can_resend = self._may_be_stale and request.method == "GET"
        self._may_be_stale = False
        try:
            async with asyncio.timeout(request.read_timeout):
                data = await self._reader.read(READ_BYTES)
        except TimeoutError:
            self.failure = ReadTimeout(request.read_timeout)
            raise self.failure from None
        except ConnectionError:
            if not can_resend:
                raise
            data = b""
        if can_resend and not data:
            raise NotProcessed("the connection was closed")
        return data

    def finish(self, request: HttpRequest) -> None:
        """Keep the connection for the next request, if the response was read whole. Events are too rare for that."""
        if self._http.our_state is self._http.their_state is h11.DONE and request.method == "GET":
            self._http.start_next_cycle()
            self._idle_since = time.monotonic()
            self._may_be_stale = True
        else:
            self.close()

    def close(self) -> None:
        self._writer.transport.abort()

    async def wait_closed(self) -> None:
        await asyncio.sleep(0)  # An aborted transport closes its socket in the next turn of the loop.


class _Exchange:
    def __init__(self, connection: Http1Connection, request: HttpRequest) -> None:
        self._connection = connection
        self._request = request

    async def head(self) -> Head:
        while isinstance(event := await self._connection.next_event(self._request), h11.InformationalResponse):
            pass
        if not isinstance(event, h11.Response):
            raise ConnectionError("the connection was closed")
        return Head(event.status_code, dict(event.headers))

    async def read(self) -> bytes:
        event = await self._connection.next_event(self._request)
        return bytes(event.data) if isinstance(event, h11.Data) else b""

    def close(self) -> None:
        self._connection.finish(self._request)
