"""Choosing a proxy as Go programs do, and opening a tunnel through it."""

import asyncio
import os
from ipaddress import ip_address

import h11

from vipline.addresses import host_port, parse_address, parse_network
from vipline.sources.api.transport.http1 import proxy_headers
from vipline.sources.api.urls import Url, parse_url

_SCHEMES = ("http", "https", "socks5", "socks5h")
_SOCKS_IPV4 = 1
_SOCKS_IPV6 = 4


def choose_proxy(server: Url, proxy_url: str | None) -> Url | None:
    """A kubeconfig's `proxy-url` always counts. The environment's does not count for NO_PROXY, nor for loopback."""
    if proxy_url:
        return parse_url(proxy_url, "proxy-url", _SCHEMES)
    name = f"{server.scheme}_proxy"
    address = parse_address(server.host)
    if not _variable(name) or server.host == "localhost" or (address and ip_address(address).is_loopback):
        return None
    if any(_matches(entry.strip().lower(), server, address) for entry in _variable("no_proxy").split(",")):
        return None
    return parse_url(_variable(name), f"${name.upper()}", _SCHEMES)


def _variable(name: str) -> str:
    return os.environ.get(name.upper()) or os.environ.get(name, "")


def _matches(entry: str, server: Url, address: str | None) -> bool:
    """An entry of NO_PROXY is *, a CIDR, or an address or a domain with an optional port."""
    if entry == "*":
        return True
    if network := parse_network(entry):
        return address is not None and ip_address(address) in network
    host = entry if parse_address(entry) else entry.removesuffix(f":{server.port}").strip("[]")
    if address:
        return parse_address(host) == address
    # A leading dot stands for the subdomains only, and a plain domain for itself as well.
    domain = host.removeprefix("*") if host.startswith("*.") else host
    return bool(domain) and (server.host == domain or server.host.endswith("." + domain.removeprefix(".")))


async def open_tunnel(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, proxy: Url, server: Url) -> None:
    """Ask the proxy at the other end to connect to the server. The proxy resolves the server's name."""
    try:
        await (_socks5 if proxy.scheme.startswith("socks") else _http_connect)(reader, writer, proxy, server)
    except EOFError:
        raise ConnectionError("the proxy closed the connection") from None


async def _http_connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, proxy: Url, server: Url) -> None:
    http = h11.Connection(h11.CLIENT)
    target = host_port(server.host, server.port)
    headers = {"host": target} | proxy_headers(proxy)
    writer.write(http.send(h11.Request(method="CONNECT", target=target, headers=list(headers.items()))))
    try:
        while not isinstance(response := http.next_event(), h11.Response):
            if response is h11.NEED_DATA:
                http.receive_data(await reader.readexactly(1))  # What follows the response belongs to TLS.
    except h11.RemoteProtocolError:
        raise ConnectionError("the proxy does not speak HTTP") from None
    if response.status_code >= 300:
        raise ConnectionError(f"the proxy answered {response.status_code} {response.reason.decode('latin-1')}")


async def _socks5(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, proxy: Url, server: Url) -> None:
    from socksio import SOCKSError, socks5

    methods = socks5.SOCKS5AuthMethod
    offered = [methods.NO_AUTH_REQUIRED, *([methods.USERNAME_PASSWORD] if proxy.username else [])]
    try:
        writer.write(socks5.SOCKS5AuthMethodsRequest(offered).dumps())
        method = socks5.SOCKS5AuthReply.loads(await reader.readexactly(2)).method
        is_accepted = method in offered
        if is_accepted and method is methods.USERNAME_PASSWORD:
            writer.write(socks5.SOCKS5UsernamePasswordRequest(proxy.username.encode(), proxy.password.encode()).dumps())
            is_accepted = socks5.SOCKS5UsernamePasswordReply.loads(await reader.readexactly(2)).success
        if not is_accepted:
            raise ConnectionError("the proxy refused the login")
        target = server.host, server.port
        writer.write(socks5.SOCKS5CommandRequest.from_address(socks5.SOCKS5Command.CONNECT, target).dumps())
        # The reply ends with an address and a port. A name there begins with its length.
        start = await reader.readexactly(5)
        rest = await reader.readexactly({_SOCKS_IPV4: 3, _SOCKS_IPV6: 15}.get(start[3], start[4]) + 2)
        code = socks5.SOCKS5Reply.loads(start + rest).reply_code
    except (SOCKSError, ValueError, OverflowError) as error:
        raise ConnectionError(f"SOCKS5 failed: {error}") from None
    if code is not socks5.SOCKS5ReplyCode.SUCCEEDED:
        raise ConnectionError(f"the proxy answered {code.name.lower().replace('_', ' ')}")
