"""HTTP/2: all requests share one connection, and pings tell whether it is alive."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable

from h2 import events
from h2.config import H2Configuration
from h2.connection import ConnectionInputs, H2Connection, H2ConnectionStateMachine
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings

from vipline.sources.api.failures import NotProcessed, ReadTimeout
from vipline.sources.api.transport.connection import READ_BYTES, Head, HttpRequest
from vipline.sources.api.urls import Url

QUIET_SECONDS = 22.0
PING_SECONDS = 8.0
# This bounds how much of one response can wait in memory, or on the wire ahead of a watch event. It lets a list
# flow at 10 MB/s, before decompression, over a round trip of 100 ms.
STREAM_WINDOW = 1 << 20
# Larger than the windows of all our streams together, so that no stream can hold up another.
_CONNECTION_WINDOW = 32 * STREAM_WINDOW


class _DrainingStateMachine(H2ConnectionStateMachine):
    """The h2 library takes GOAWAY for the end, but the server still answers the requests that it has accepted."""

    def process_input(self, input_: ConnectionInputs) -> list[events.Event]:
        return [] if input_ is ConnectionInputs.RECV_GOAWAY else super().process_input(input_)


class Http2Connection:
    """`on_alive` is called whenever anything arrives, be it only the answer to a ping."""

    has_pings = True

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, server: Url, on_alive: Callable[[], None]
    ) -> None:
        self.is_closed = False
        self.failure: BaseException | None = None
        self._reader = reader
        self._writer = writer
        self._server = server
        self._on_alive = on_alive
        self._streams: dict[int, _Stream] = {}
        self._is_draining = self._awaits_ping = self._has_settings = False
        self._receiving: asyncio.Task[None] | None = None
        self._http = H2Connection(H2Configuration(client_side=True))
        self._http.state_machine = _DrainingStateMachine()
        self._http.local_settings = Settings(
            initial_values={SettingCodes.ENABLE_PUSH: 0, SettingCodes.INITIAL_WINDOW_SIZE: STREAM_WINDOW}
        )

    async def start(self) -> None:
        """Wait for the server's settings. Under TLS 1.3, this is also when it refuses a client certificate."""
        self._http.initiate_connection()
        self._http.increment_flow_control_window(_CONNECTION_WINDOW)
        self._flush()
        while not self._has_settings:
            await self._receive()
        self._receiving = asyncio.create_task(self._keep_receiving())

    @property
    def is_available(self) -> bool:
        has_room = len(self._streams) < self._http.remote_settings.max_concurrent_streams
        return has_room and not self._is_draining and not self.is_closed

    def send(self, request: HttpRequest) -> "_Stream":
        number = self._http.get_next_available_stream_id()
        start = {":method": request.method, ":scheme": "https", ":authority": self._server.authority}
        headers = [*start.items(), (":path", request.target), *request.headers]
        try:
            self._http.send_headers(number, headers, end_stream=not request.body)
            if request.body:
                self._http.send_data(number, request.body, end_stream=True)
        except H2Error as error:
            self._end(ConnectionError(f"HTTP/2 failed: {error}"))
            raise ConnectionError(f"HTTP/2 failed: {error}") from None
        self._flush()
        stream = self._streams[number] = _Stream(self, number, request.read_timeout)
        return stream

    def consumed(self, number: int, size: int) -> None:
        """Let the server send this many more bytes."""
        if not self.is_closed:
            self._http.acknowledge_received_data(size, number)
            self._flush()

    def finish(self, number: int) -> None:
        del self._streams[number]
        if self._is_draining and not self._streams:
            self.close()
        elif not self.is_closed:
            with contextlib.suppress(H2Error):  # Most streams have ended already.
                self._http.reset_stream(number, ErrorCodes.CANCEL)
            self._flush()

    def close(self) -> None:
        self._end(None)

    async def wait_closed(self) -> None:
        if self._receiving:
            await asyncio.wait([self._receiving])

    def _end(self, failure: BaseException | None) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.failure = failure
            self._writer.transport.abort()
            if self._receiving:
                self._receiving.cancel()
            for stream in self._streams.values():
                stream.end(failure or ConnectionError("the connection was closed"))

    def _flush(self) -> None:
        if (data := self._http.data_to_send()) and not self._writer.is_closing():
            self._writer.write(data)

    async def _keep_receiving(self) -> None:
        try:
            while True:
                try:
                    async with asyncio.timeout(PING_SECONDS if self._awaits_ping else QUIET_SECONDS):
                        await self._receive()
                except TimeoutError:
                    if self._awaits_ping:
                        raise ReadTimeout(QUIET_SECONDS + PING_SECONDS) from None
                    self._ping()
        except Exception as error:
            self._end(error)  # The callers that wait for a response raise it, so not even a bug here goes unnoticed.

    def _ping(self) -> None:
        self._awaits_ping = True
        self._http.ping(bytes(8))
        self._flush()

    async def _receive(self) -> None:
        data = await self._reader.read(READ_BYTES)
        if not data:
            raise ConnectionError("the connection was closed")
        self._awaits_ping = False
        self._on_alive()
        try:
            for event in self._http.receive_data(data):
                self._handle(event)
        except H2Error as error:
            raise ConnectionError(f"HTTP/2 failed: {error}") from None
        self._flush()

    def _handle(self, event: events.Event) -> None:
        stream = self._streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.DataReceived) and stream:
            stream.add(event.data, event.flow_controlled_length)
        elif isinstance(event, events.ResponseReceived) and stream:
            stream.begin(dict(event.headers))
        elif isinstance(event, events.StreamEnded) and stream:
            stream.end(None)
        elif isinstance(event, events.StreamReset) and stream:
            kind = NotProcessed if event.error_code == ErrorCodes.REFUSED_STREAM else ConnectionError
            stream.end(kind(f"the server reset the stream ({getattr(event.error_code, 'name', event.error_code)})"))
        elif isinstance(event, events.RemoteSettingsChanged):
            self._has_settings = True
        elif isinstance(event, events.ConnectionTerminated):
            self._drain(event.last_stream_id or 0)

    def _drain(self, last_accepted: int) -> None:
        """After GOAWAY, new requests need a new connection. The accepted ones go on, if the server really does."""
        self._is_draining = True
        for number, stream in self._streams.items():
            if number > last_accepted:
                stream.end(NotProcessed("the server is closing the connection"))
        if self._streams:
            self._ping()
        else:
            self.close()


class _Stream:
    def __init__(self, connection: Http2Connection, number: int, read_timeout: float) -> None:
        self._connection = connection
        self._number = number
        self._read_timeout = read_timeout
        self._headers: dict[bytes, bytes] | None = None
        self._frames: deque[tuple[bytes, int]] = deque()  # Each has its size for flow control, which counts padding.
        self._has_ended = False
        self._failure: BaseException | None = None
        self._changed = asyncio.Event()

    def begin(self, headers: dict[bytes, bytes]) -> None:
        self._headers = headers
        self._changed.set()

    def add(self, data: bytes, size: int) -> None:
        self._frames.append((data, size))
        self._changed.set()

    def end(self, failure: BaseException | None) -> None:
        if not self._has_ended:
            self._has_ended = True
            self._failure = failure
            self._changed.set()

    async def head(self) -> Head:
        while self._headers is None and not self._has_ended:
            await self._wait()
        if self._headers is None or not self._headers[b":status"].isdigit():
            raise self._failure or ConnectionError("the response has no status")
        return Head(int(self._headers[b":status"]), self._headers)

    async def read(self) -> bytes:
        """What arrived before a failure is still delivered."""
        while self._frames or not self._has_ended:
            if not self._frames:
                await self._wait()
                continue
            data, size = self._frames.popleft()
            self._connection.consumed(self._number, size)
            if data:
                return data
        if self._failure:
            raise self._failure
        return b""

    async def _wait(self) -> None:
        self._changed.clear()
        try:
            async with asyncio.timeout(self._read_timeout):
                await self._changed.wait()
        except TimeoutError:
            raise ReadTimeout(self._read_timeout) from None

    def close(self) -> None:
        self._connection.consumed(self._number, sum(size for _, size in self._frames))
        self._connection.finish(self._number)
