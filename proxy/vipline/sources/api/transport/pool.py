"""The open connections: one with HTTP/2, and one for each request under way with HTTP/1.1."""

import asyncio
import random
import time

from vipline.sources.api.backoff import Backoff
from vipline.sources.api.credentials import Tls
from vipline.sources.api.failures import ReadTimeout, Unreachable, describe
from vipline.sources.api.transport.connection import Connection
from vipline.sources.api.transport.dialer import Dialer

# When a server goes, all its clients lose their connections at once. Their handshakes are spread over this long.
_RECONNECT_SECONDS = 1.0


class ConnectionPool:
    """All requests share one back-off, so an outage costs the same attempts however many resources are watched."""

    def __init__(self, dialer: Dialer) -> None:
        self._dialer = dialer
        self._connections: list[Connection] = []
        self._tls: Tls | None = None
        self._dialing = asyncio.Lock()
        self._backoff = Backoff(0.5)
        self._not_before = 0.0

    async def acquire(self, tls: Tls) -> Connection:
        """The caller must send its request before it next awaits. Raises `Unreachable`."""
        async with self._dialing:
            if tls is not self._tls:
                # The server would go on judging an open connection by the certificate that it was made with.
                await self.close()
                self._tls = tls
            self._forget_closed()
            for connection in self._connections:
                if connection.is_available:
                    return connection
            return await self._dial(tls)

    def _forget_closed(self) -> None:
        if any(isinstance(connection.failure, ReadTimeout) for connection in self._connections):
            for connection in self._connections:
                if connection.is_available:
                    connection.close()  # An idle connection on the same path is likely to be silent too.
        elif any(connection.failure for connection in self._connections):
            self._not_before = time.monotonic() + random.uniform(0, _RECONNECT_SECONDS)
        for connection in [known for known in self._connections if known.is_closed]:
            connection.close()
            self._connections.remove(connection)

    async def _dial(self, tls: Tls) -> Connection:
        await asyncio.sleep(self._not_before - time.monotonic())
        started = time.monotonic()
        try:
            connection = await self._dialer.dial(tls)
            self._connections.append(connection)
            if not connection.is_available:
                connection.close()
                raise ConnectionError("the server takes no requests")
        except OSError as error:
            self._not_before = started + self._backoff.next()
            raise Unreachable(describe(error)) from None
        self._backoff.reset()
        return connection

    async def close(self) -> None:
        connections = self._connections
        self._connections = []
        for connection in connections:
            connection.close()
        for connection in connections:
            await connection.wait_closed()
