"""A balancer that takes HTTP/2 over TLS, and passes each request to a `ScriptedApi`."""

import asyncio
import contextlib
import threading
import time

import h11
from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

_HOP_BY_HOP = b"transfer-encoding", b"connection"


class Http2Front(contextlib.AbstractContextManager):
    def __init__(self, api, tls, most_streams=100):
        self.api = api
        self.tls = tls
        self.most_streams = most_streams
        self.links = set()
        self.attempt_times = []
        self.pings = 0
        self.is_down = False
        # Like kube-apiserver with a client that has not logged in, it takes one request for each connection.
        self.always_goes_away = False
        tls.set_alpn_protocols(["h2"])
        self._loop = asyncio.new_event_loop()
        listening = self._loop.create_server(lambda: _Link(self), "127.0.0.1", 0, backlog=1024)
        self._server = self._loop.run_until_complete(listening)
        self.url = f"https://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_forever)
        self._thread.start()

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._close(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _close(self):
        self._server.close()
        for link in list(self.links):
            link.cut()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
        await asyncio.sleep(0.01)

    def tell_links(self, what, *arguments):
        """Call a method of each open connection, and wait until that is done."""

        async def call():
            for link in list(self.links):
                getattr(link, what)(*arguments)

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()


class _Link(asyncio.Protocol):
    def __init__(self, front):
        self._front = front
        self._tasks = {}
        self._bodies = {}
        self._is_frozen = False
        self._last_stream = None
        self._early = b""
        self._socket = self._transport = None
        self._window_opened = asyncio.Event()
        self._http = H2Connection(H2Configuration(client_side=False))
        self._http.local_settings = Settings(False, {SettingCodes.MAX_CONCURRENT_STREAMS: front.most_streams})

    def connection_made(self, transport):
        self._front.attempt_times.append(time.monotonic())
        self._socket = transport
        if self._front.is_down:
            transport.abort()
        else:
            transport.pause_reading()
            self._front.links.add(self)
            self._tasks[0] = asyncio.create_task(self._shake_hands())

    async def _shake_hands(self):
        try:
            loop = asyncio.get_running_loop()
            self._transport = await loop.start_tls(self._socket, self, self._front.tls, server_side=True)
        except OSError:
            self.cut()
        else:
            self._http.initiate_connection()
            self.data_received(self._early)

    def connection_lost(self, _):
        self.cut()

    def cut(self):
        self._front.links.discard(self)
        self._socket.abort()
        for task in self._tasks.values():
            task.cancel()

    def freeze(self):
        self._is_frozen = True

    def go_away(self):
        """The h2 library would refuse to go on after its own GOAWAY."""
        self._flush()
        self._last_stream = self._last_stream or max(self._tasks)
        self._transport.write(GoAwayFrame(last_stream_id=self._last_stream).serialize())

    def send_raw(self, data):
        self._transport.write(data)

    def _flush(self):
        if (data := self._http.data_to_send()) and not self._is_frozen and not self._socket.is_closing():
            self._transport.write(data)

    def data_received(self, data):
        if self._transport is None or self._is_frozen:
            self._early += data
            return
        for event in self._http.receive_data(data):
            if isinstance(event, events.RequestReceived):
                self._bodies[event.stream_id] = dict(event.headers), bytearray()
            elif isinstance(event, events.DataReceived):
                self._bodies[event.stream_id][1].extend(event.data)
            elif isinstance(event, events.StreamEnded) and self._last_stream is None:
                number = event.stream_id
                self._tasks[number] = asyncio.create_task(self._forward(number, *self._bodies.pop(number)))
                if self._front.always_goes_away:
                    self.go_away()
            elif isinstance(event, events.StreamReset) and event.stream_id in self._tasks:
                self._tasks[event.stream_id].cancel()
            elif isinstance(event, events.WindowUpdated):
                self._window_opened.set()
            elif isinstance(event, events.PingReceived):
                self._front.pings += 1
        self._flush()

    async def _forward(self, number, headers, body):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._front.api.server_port)
        try:
            http = h11.Connection(h11.CLIENT)
            plain = [
                (b"host", headers[b":authority"]),
                *(header for header in headers.items() if header[0][:1] != b":"),
            ]
            request = h11.Request(method=headers[b":method"], target=headers[b":path"], headers=plain)
            writer.write(b"".join(map(http.send, (request, h11.Data(bytes(body)), h11.EndOfMessage()))))
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await reader.read(1 << 16))
                elif isinstance(event, h11.Response):
                    kept = [header for header in event.headers if header[0] not in _HOP_BY_HOP]
                    self._http.send_headers(number, [(":status", str(event.status_code)), *kept])
                else:
                    await self._send(number, bytes(event.data))
                self._flush()
            self._http.end_stream(number)
        except (OSError, h11.RemoteProtocolError, H2Error):
            with contextlib.suppress(H2Error):
                self._http.reset_stream(number, 2)
        finally:
            writer.transport.abort()
            self._flush()

    async def _send(self, number, data):
        while data:
            size = min(self._http.local_flow_control_window(number), self._http.max_outbound_frame_size)
            if size:
                self._http.send_data(number, data[:size])
                data = data[size:]
            else:
                self._flush()
                self._window_opened.clear()
                await self._window_opened.wait()
