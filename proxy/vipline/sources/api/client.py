"""HTTP requests to the API server, whose bodies can be streamed."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Mapping
from urllib.parse import urlencode, urlsplit

import h11
import msgspec

from vipline import __version__
from vipline.sources.api.credentials import Credentials
from vipline.sources.api.kubeconfig import Access

CONNECT_SECONDS = 7.0
# Watches are asked to end sooner than this, so a longer silence means a dead connection.
SILENCE_SECONDS = 35.0
_READ_BYTES = 1 << 18


class Status(msgspec.Struct):
    code: int = 0
    message: str = ""


class Refused(Exception):
    """The server answered, with an error."""

    def __init__(self, code: int, message: str, retry_after: float = 0) -> None:
        super().__init__(f"{code} {message}".strip())
        self.code, self.retry_after = code, retry_after


class Response:
    def __init__(self, client: "Client", reader: asyncio.StreamReader, http: h11.Connection) -> None:
        self._client, self._reader, self._http = client, reader, http

    async def next_event(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                async with asyncio.timeout(SILENCE_SECONDS):
                    self._http.receive_data(await self._reader.read(_READ_BYTES))
        except h11.RemoteProtocolError as error:
            raise ConnectionError(f"the answer was cut short or garbled ({error})") from None
        return event

    async def read_some(self) -> bytes:
        """Empty at the end of the body."""
        event = await self.next_event()
        self._client.last_contact = time.time()
        return event.data if isinstance(event, h11.Data) else b""

    async def read_all(self) -> bytearray:
        body = bytearray()
        while data := await self.read_some():
            body += data
        return body


class Client:
    """One connection for each request: nearly all of ours are watches, which hold theirs to the end."""

    def __init__(self, access: Access) -> None:
        self.server = access.cluster.server
        self.last_contact: float | None = None
        self.request_counts: Counter[tuple[str, str]] = Counter()  # by status and method
        self._url = urlsplit(self.server)
        self._server_name = access.cluster.tls_server_name or self._url.hostname
        self.host = self._url.netloc.rpartition("@")[2]
        self.credentials = Credentials(access)

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, query: Mapping[str, str | int], body: bytes = b""
    ) -> AsyncIterator[Response]:
        """Raises `Refused` or OSError."""
        token, tls = await self.credentials.current()
        headers = {"Host": self.host, "Accept": "application/json", "User-Agent": f"vipline/{__version__}"}
        if token and tls:
            headers["Authorization"] = f"Bearer {token}"
        if body:
            headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
        target = self._url.path.rstrip("/") + path + (f"?{urlencode(query)}" if query else "")
        http, code, writer = h11.Connection(h11.CLIENT), "<error>", None
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                reader, writer = await asyncio.open_connection(
                    self._url.hostname,
                    self._url.port or (443 if tls else 80),
                    ssl=tls,
                    server_hostname=self._server_name if tls else None,
                    limit=_READ_BYTES,
                )
            request = h11.Request(method=method, target=target, headers=list(headers.items()))
            writer.write(b"".join(http.send(event) or b"" for event in (request, h11.Data(body), h11.EndOfMessage())))
            response = Response(self, reader, http)
            head = await response.next_event()
            if not isinstance(head, h11.Response):
                raise ConnectionError("the server gave no answer")
            code = str(head.status_code)
            self.request_counts[code, method] += 1
            if head.status_code >= 300:
                raise await self._refusal(head, response)
            yield response
        finally:
            if code == "<error>":
                self.request_counts[code, method] += 1
            if writer:
                writer.transport.abort()

    async def _refusal(self, head: h11.Response, response: Response) -> Refused:
        if head.status_code == 401:
            self.credentials.rejected()
        contact, body = self.last_contact, await response.read_some()
        self.last_contact = contact  # an error tells nothing of the cluster
        try:
            message = msgspec.json.decode(body, type=Status).message
        except ValueError:
            message = head.reason.decode("ascii", "replace")
        delay = dict(head.headers).get(b"retry-after", b"")
        return Refused(head.status_code, message, float(delay) if delay.isdigit() else 0)
