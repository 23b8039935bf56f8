"""Small HTTP listeners on the event loop, which no client can block."""

import asyncio
import os
import socket
from collections.abc import Callable, Mapping
from http import HTTPStatus
from typing import NamedTuple, cast

import h11

from vipline.config.values import BindAddress
from vipline.daemon.other_proxy import SERVER_NAME
from vipline.kernel import netns
from vipline.runtime import descriptors

_CLIENT_SECONDS = 10.0
_MAX_HEAD = 16384


class Reply(NamedTuple):
    status: int
    body: str
    content_type: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = {}


NOT_FOUND = Reply(404, "404 page not found\n")
# Called with the request's path.
Handler = Callable[[str], Reply]


class Listeners:
    """Listeners with a shared limit on clients. At the limit the oldest is dropped, so a probe always gets in."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace
        self.servers: dict[BindAddress, asyncio.Server] = {}
        self._clients: dict[asyncio.Transport, None] = {}

    async def open(self, address: BindAddress, handler: Handler, *, both_families: bool = False, vrf: str = "") -> None:
        """`both_families` lets a wildcard address take IPv4 and IPv6, as it does in Go. Raises OSError."""
        with netns.inside(self._namespace):
            dual = both_families and address.host in ("0.0.0.0", "::") and socket.has_dualstack_ipv6()
            host = "::" if dual else address.host
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.socket(family)
        try:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if family == socket.AF_INET6:
                listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not dual)
            if vrf:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(vrf))
            listener.bind((host, address.port))
            self.servers[address] = await asyncio.get_running_loop().create_server(
                lambda: _ServerConnection(handler, self._clients), sock=listener, start_serving=False
            )
        except BaseException:
            listener.close()
            raise
        await self.servers[address].start_serving()

    def close_one(self, address: BindAddress) -> None:
        self.servers.pop(address).close()

    def close(self) -> None:
        for address in list(self.servers):
            self.close_one(address)
        for client in list(self._clients):
            client.abort()


class _ServerConnection(asyncio.Protocol):
    """One request and its reply."""

    def __init__(self, handler: Handler, clients: dict[asyncio.Transport, None]) -> None:
        self._handler = handler
        self._clients = clients
        self._http = h11.Connection(h11.SERVER, _MAX_HEAD)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(_CLIENT_SECONDS, self._transport.abort)
        self._clients[self._transport] = None
        if len(self._clients) > descriptors.for_http_clients():
            oldest = next(iter(self._clients))
            del self._clients[oldest]
            oldest.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        self._clients.pop(self._transport, None)

    def data_received(self, data: bytes) -> None:
        self._http.receive_data(data)
        try:
            request = self._http.next_event()
        except h11.RemoteProtocolError:
            self._reply(Reply(400, "400 Bad Request"), has_body=True)
            return
        if isinstance(request, h11.Request):
            path = request.target.partition(b"?")[0].decode("latin-1")
            self._reply(self._handler(path), has_body=request.method != b"HEAD")

    def _reply(self, reply: Reply, has_body: bool) -> None:
        body = reply.body.encode()
        headers = {
            "Content-Type": reply.content_type,
            "Content-Length": str(len(body)),
            "X-Content-Type-Options": "nosniff",
            "Connection": "close",
            "Server": SERVER_NAME,
            **reply.headers,
        }
        head = h11.Response(
            status_code=reply.status, reason=HTTPStatus(reply.status).phrase, headers=[*headers.items()]
        )
        self._transport.write((self._http.send(head) or b"") + (body if has_body else b""))
        self._transport.close()
