"""Noticing a kube-proxy that still runs on this node. A Pod cannot see its process, so its HTTP ports are asked."""

import asyncio
import contextlib
import logging
import socket

from vipline.config.settings import Settings
from vipline.config.values import BindAddress
from vipline.kernel import netns

log = logging.getLogger(__name__)

# The Server header of our own replies, which are otherwise like kube-proxy's.
SERVER_NAME = "vipline"
# kube-proxy may use its default ports though we were given others.
_DEFAULT_ADDRESSES = BindAddress("127.0.0.1", 10256), BindAddress("127.0.0.1", 10249)
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_KUBE_PROXY_MODES = b"iptables", b"ipvs", b"nftables"
_REPLY_SECONDS = 2.0
_RETRY_SECONDS = 0.5
_MAX_REPLY_BYTES = 4096


async def find_other_proxy(settings: Settings) -> BindAddress | None:
    """The address at which another Service proxy answers, if one does."""
    configured = filter(None, [settings.healthz_address, settings.metrics_address])
    local = [BindAddress(_LOOPBACK_FOR.get(host, host), port) for host, port in configured]
    addresses = list(dict.fromkeys([*local, *_DEFAULT_ADDRESSES]))
    answers = await asyncio.gather(*(_is_other_proxy(settings.netns, address) for address in addresses))
    return next((address for address, is_proxy in zip(addresses, answers, strict=True) if is_proxy), None)


async def wait_until_only_proxy(settings: Settings) -> None:
    address = await find_other_proxy(settings)
    if address is None:
        return
    log.error(
        "two proxies run on this node: another Service proxy, probably kube-proxy, answers at %s. "
        "Until it is stopped, vipline leaves its rules in place and is not ready",
        address,
    )
    while await _is_other_proxy(settings.netns, address) is not False:  # noqa: ASYNC110 (another process has no event)
        await asyncio.sleep(_RETRY_SECONDS)
    log.info("the other proxy has stopped")


async def _is_other_proxy(namespace: str, address: BindAddress) -> bool | None:
    """None if the reply is too slow to tell. The metrics port answers /proxyMode, and the health port /healthz."""
    try:
        async with asyncio.timeout(_REPLY_SECONDS):
            head, _, body = (await _get(namespace, address, "/proxyMode")).partition(b"\r\n\r\n")
            if f"\r\nServer: {SERVER_NAME}".encode() in head:
                return False
            return body in _KUBE_PROXY_MODES or b'"lastUpdated"' in await _get(namespace, address, "/healthz")
    except TimeoutError:
        return None
    except OSError:
        return False


async def _get(namespace: str, address: BindAddress, path: str) -> bytes:
    loop = asyncio.get_running_loop()
    with netns.inside(namespace):
        connection = socket.socket(socket.AF_INET6 if ":" in address.host else socket.AF_INET)
    with contextlib.closing(connection):
        connection.setblocking(False)
        await loop.sock_connect(connection, (address.host, address.port))
        await loop.sock_sendall(connection, f"GET {path} HTTP/1.0\r\n\r\n".encode())
        reply = b""
        while len(reply) < _MAX_REPLY_BYTES and (chunk := await loop.sock_recv(connection, _MAX_REPLY_BYTES)):
            reply += chunk
        return reply
