"""Making one connection: the name, its addresses, a proxy, TLS, and the version of HTTP."""

import asyncio
import socket
import ssl
import time
from collections.abc import Callable, Set

from aiohappyeyeballs import AddrInfoType, start_connection

from vipline.addresses import parse_address
from vipline.runtime.worker import Worker
from vipline.sources.api.credentials import Tls
from vipline.sources.api.transport.connection import READ_BYTES, Connection
from vipline.sources.api.transport.http1 import Http1Connection
from vipline.sources.api.transport.proxies import open_tunnel
from vipline.sources.api.urls import Url

# The resolver may wait 5 s for each of three name servers.
_RESOLVE_SECONDS = 20.0
CONNECT_SECONDS = 7.0
HANDSHAKE_SECONDS = 7.0
_NEXT_ADDRESS_SECONDS = 0.25
# X509_V_ERR_CERT_SIGNATURE_FAILURE and X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY
_WRONG_CA = 7, 20


class Dialer:
    def __init__(self, server: Url, server_name: str | None, proxy: Url | None, on_alive: Callable[[], None]) -> None:
        # Called with the addresses of the server, or of the proxy, before any of them is tried.
        self.on_resolved: Callable[[Set[str]], None] = lambda _: None
        self._server = server
        self._proxy = proxy
        self._on_alive = on_alive
        self._server_name = (server_name or server.host).rstrip(".")
        self._last_good: object = None
        # The addresses of failing servers are tried last, and the latest of them last of all.
        self._avoided: dict[object, float] = {}
        self._good_context: ssl.SSLContext | None = None

    def avoid_last_address(self) -> None:
        self._avoided[self._last_good] = time.monotonic()
        self._last_good = None

    async def dial(self, tls: Tls) -> Connection:
        """Raises OSError, once every address has failed."""
        contexts = tls.for_server, *tls.for_each_ca
        errors = []
        for context in sorted(contexts, key=lambda other: other is not self._good_context):
            try:
                connection = await self._dial(tls._replace(for_server=context))
            except ssl.SSLCertVerificationError as error:
                errors.append(error)
            else:
                self._good_context = context
                return connection
        # The error from the CA that signed the certificate is the most informative.
        raise min(errors, key=lambda error: error.verify_code in _WRONG_CA)

    async def _dial(self, tls: Tls) -> Connection:
        addresses = await _resolve(self._proxy or self._server)
        self.on_resolved({parsed for *_, address in addresses if (parsed := parse_address(str(address[0])))})
        self._avoided = {info[4]: self._avoided.get(info[4], 0.0) for info in addresses}
        addresses.sort(key=lambda info: (info[4] != self._last_good, self._avoided[info[4]]))
        while True:
            async with asyncio.timeout(CONNECT_SECONDS):
                sock, chosen = await _connect(addresses)
            try:
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    connection = await self._handshake(sock, tls)
            except OSError:
                # A balancer with nothing behind it accepts connections too.
                addresses = [info for info in addresses if info != chosen]
                if not addresses:
                    raise
            else:
                self._last_good = chosen[4]
                return connection

    async def _handshake(self, sock: socket.socket, tls: Tls) -> Connection:
        server = self._server
        proxy = self._proxy
        reader, writer = await asyncio.open_connection(sock=sock, limit=READ_BYTES)
        try:
            if proxy and tls.for_proxy:
                await writer.start_tls(tls.for_proxy, server_hostname=proxy.host)
            if proxy and not tls.for_server and proxy.scheme in ("http", "https"):
                return Http1Connection(reader, writer, server, proxy)
            if proxy:
                await open_tunnel(reader, writer, proxy, server)
            if tls.for_server:
                await writer.start_tls(tls.for_server, server_hostname=self._server_name)
            session: ssl.SSLObject | None = writer.get_extra_info("ssl_object")
            if not session or session.selected_alpn_protocol() != "h2":
                return Http1Connection(reader, writer, server)
            from vipline.sources.api.transport.http2 import Http2Connection

            connection = Http2Connection(reader, writer, server, self._on_alive)
            await connection.start()
            return connection
        except BaseException:
            writer.transport.abort()
            raise


async def _resolve(url: Url) -> list[AddrInfoType]:
    def look_up() -> list[AddrInfoType]:
        return list(socket.getaddrinfo(url.host.encode(), url.port, type=socket.SOCK_STREAM))

    if parse_address(url.host):
        return look_up()
    # The event loop's own resolver would hold up a shutdown for as long as the name servers are silent.
    try:
        async with Worker("resolver", stop_timeout=0) as worker, asyncio.timeout(_RESOLVE_SECONDS):
            return await worker.call(look_up)
    except OSError as error:
        raise ConnectionError(f"cannot resolve {url.host}: {error.strerror or 'no answer in time'}") from None


async def _connect(addresses: list[AddrInfoType]) -> tuple[socket.socket, AddrInfoType]:
    """Try the addresses in order, without waiting long for one before the next is tried beside it (RFC 8305)."""
    opened: dict[socket.socket, AddrInfoType] = {}

    def open_socket(info: AddrInfoType) -> socket.socket:
        sock = socket.socket(*info[:3])
        opened[sock] = info
        return sock

    sock = await start_connection(addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS, socket_factory=open_socket)
    return sock, opened[sock]
