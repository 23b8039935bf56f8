"""Requests to the API server, whose bodies are read as they arrive."""

import asyncio
import contextlib
import os
import random
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping, Set
from http import HTTPStatus
from urllib.parse import urlencode

import msgspec

from vipline import __version__
from vipline.errors import ConfigError
from vipline.sources.api.credentials import Credentials, RequestAuth
from vipline.sources.api.failures import ApiStatus, MalformedResponse, NotProcessed, StatusError
from vipline.sources.api.health import ApiHealth
from vipline.sources.api.kubeconfig import Access
from vipline.sources.api.transport.connection import Connection, Exchange, Head, HttpRequest
from vipline.sources.api.transport.dialer import Dialer
from vipline.sources.api.transport.pool import ConnectionPool
from vipline.sources.api.transport.proxies import choose_proxy
from vipline.sources.api.urls import is_host, parse_url

Query = Mapping[str, str | int]

# HTTP/1.1 has no pings. Its watches are asked to end early, so that a longer silence means a dead connection.
HTTP1_WATCH_SECONDS = (24, 28)
HTTP1_SILENCE_SECONDS = 33.0
HTTP2_WATCH_SECONDS = (300, 599)
# The server gives up on a request after 60 s.
_HTTP2_SILENCE_SECONDS = 65.0
# A body is handed on in chunks of at most this size, each of which is decoded in under a millisecond.
_CHUNK_BYTES = 96 << 10
_MAX_ERROR_BYTES = 64 << 10
_ERROR_BODY_SECONDS = 5.0
_MAX_RESENDS = 5
_USER_AGENT = f"vipline/{__version__} (linux/{os.uname().machine})"


class Response:
    def __init__(self, exchange: Exchange, head: Head) -> None:
        self._exchange = exchange
        is_compressed = head.headers.get(b"content-encoding", b"").lower() == b"gzip"
        self._gzip = zlib.decompressobj(16 + zlib.MAX_WBITS) if is_compressed else None
        self._unread = b""
        self.on_data: Callable[[], None] = lambda: None

    async def read(self) -> bytes:
        """The next chunk of the body, which is empty at its end."""
        while not (chunk := self._next_chunk()):
            self._unread = await self._exchange.read()
            if not self._unread:
                return b""
        self.on_data()
        return chunk

    def _next_chunk(self) -> bytes:
        if self._gzip is None:
            chunk = self._unread[:_CHUNK_BYTES]
            self._unread = self._unread[_CHUNK_BYTES:]
            return chunk
        try:
            chunk = self._gzip.decompress(self._unread, _CHUNK_BYTES)
        except zlib.error as error:
            raise MalformedResponse(f"the response cannot be decompressed ({error})") from None
        self._unread = self._gzip.unconsumed_tail
        return chunk


class ApiClient:
    def __init__(self, access: Access) -> None:
        self.health = ApiHealth()
        self.request_counts: Counter[tuple[str, str]] = Counter()  # The keys are the status and the method.
        # The addresses of the server, or of the HTTP proxy in front of it.
        self.addresses: Set[str] = frozenset()
        self._configure(access)

    def _configure(self, access: Access) -> None:
        cluster = access.cluster
        self.server = parse_url(cluster.server or "", "the API server's address", ("https", "http"))
        if cluster.tls_server_name and not is_host(cluster.tls_server_name):
            raise ConfigError(f"tls-server-name {cluster.tls_server_name!r} is not a host name")
        proxy = choose_proxy(self.server, cluster.proxy_url)
        self.host = self.server.authority
        self.health.server = f"{self.server} through the proxy {proxy}" if proxy else str(self.server)
        self.credentials = Credentials(access, self.server, proxy)
        self._compresses = not cluster.disable_compression
        self._dialer = Dialer(self.server, cluster.tls_server_name, proxy, self.health.connection_is_alive)
        self._pool = ConnectionPool(self._dialer)

    async def switch_to(self, access: Access) -> None:
        """Requests that are under way fail."""
        pool = self._pool
        on_resolved = self._dialer.on_resolved
        self._configure(access)
        self._dialer.on_resolved = on_resolved
        await pool.close()

    async def reconnect(self) -> None:
        """Reconnect, to get away from a failing server behind a name or a load balancer. Requests under way fail."""
        self._dialer.avoid_last_address()
        await self._pool.close()

    @contextlib.asynccontextmanager
    async def session(self, on_resolved: Callable[[Set[str]], None]) -> AsyncIterator[None]:
        """Make requests inside this. `on_resolved` is given the addresses before they are connected to."""

        def note(addresses: Set[str]) -> None:
            self.addresses = addresses
            on_resolved(addresses)

        self._dialer.on_resolved = note
        try:
            yield
        finally:
            await self._pool.close()

    @contextlib.asynccontextmanager
    async def request(self, method: str, path: str, query: Query, body: bytes = b"") -> AsyncIterator[Response]:
        """Raises one of `FAILURES`. A watch's `timeoutSeconds` is set or lowered here, to suit the protocol."""
        auth = await self.credentials.current()
        try:
            exchange, head = await self._send(auth, method, path, query, body)
        except OSError:
            self.request_counts["<error>", method] += 1
            raise
        with contextlib.closing(exchange):
            self.request_counts[str(head.code), method] += 1
            response = Response(exchange, head)
            if head.code == HTTPStatus.UNAUTHORIZED:
                self.credentials.rejected(auth)
            if head.code >= 300:
                raise await _status_error(head, response)
            self.health.record_contact()
            response.on_data = self.health.record_contact
            yield response

    async def _send(
        self, auth: RequestAuth, method: str, path: str, query: Query, body: bytes
    ) -> tuple[Exchange, Head]:
        resends = 0
        while True:
            connection = await self._pool.acquire(auth.tls)
            exchange = connection.send(self._build(connection, auth, method, path, query, body))
            try:
                return exchange, await exchange.head()
            except BaseException as error:
                exchange.close()
                resends += 1
                if not isinstance(error, NotProcessed) or resends > _MAX_RESENDS:
                    raise

    def _build(
        self, connection: Connection, auth: RequestAuth, method: str, path: str, query: Query, body: bytes
    ) -> HttpRequest:
        headers = {"accept": "application/json", "user-agent": _USER_AGENT}
        read_timeout = _HTTP2_SILENCE_SECONDS if connection.has_pings else HTTP1_SILENCE_SECONDS
        if "watch" in query:
            seconds = random.randint(*HTTP2_WATCH_SECONDS if connection.has_pings else HTTP1_WATCH_SECONDS)
            seconds = min(seconds, int(query.get("timeoutSeconds", seconds)))
            query = {**query, "timeoutSeconds": seconds}
            read_timeout += seconds if connection.has_pings else 0
        elif self._compresses:
            # The server never compresses a watch, and a balancer that did might hold events back.
            headers["accept-encoding"] = "gzip"
        if body:
            headers |= {"content-type": "application/json", "content-length": str(len(body))}
        target = self.server.path + path + (f"?{urlencode(query)}" if query else "")
        return HttpRequest(method, target, [*headers.items(), *auth.headers], body, read_timeout)


async def _status_error(head: Head, response: Response) -> StatusError:
    """The body is a Status, unless a balancer or a proxy has answered in the server's place."""
    body = b""
    status = ApiStatus()
    with contextlib.suppress(OSError, ValueError, msgspec.DecodeError, RecursionError):
        async with asyncio.timeout(_ERROR_BODY_SECONDS):
            while len(body) < _MAX_ERROR_BYTES and (chunk := await response.read()):
                body += chunk
        status = msgspec.json.decode(body, type=ApiStatus)
    status.code = head.code
    status.message = status.message or next((known.phrase for known in HTTPStatus if known == head.code), "")
    delay = head.headers.get(b"retry-after", b"")
    return StatusError(status, float(delay) if delay.isdigit() else 0)
