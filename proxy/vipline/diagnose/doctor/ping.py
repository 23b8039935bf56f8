"""Pings of a chosen size, to find an MTU black hole: a path that drops large packets with no ICMP error."""

import asyncio
import contextlib
import errno
import os
import socket
import struct
from collections.abc import Collection

from vipline.kernel.packets import with_checksum

_IP_MTU_DISCOVER = 10
_IPV6_MTU_DISCOVER = 23
_PMTUDISC_DO = 2
_IP_HEADER = {socket.AF_INET: 20, socket.AF_INET6: 40}
_ECHO = {socket.AF_INET: 8, socket.AF_INET6: 128}
_ECHO_REPLY = {socket.AF_INET: 0, socket.AF_INET6: 129}
# The type, the code, the checksum, an identifier, and in place of a sequence number the packet's size.
_HEADER = struct.Struct("!BBH2sH")
SMALL = 64
_SIZES_PER_ROUND = 12
_WAIT_SECONDS = 0.4


async def answered_sizes(address: str, sizes: Collection[int]) -> set[int]:
    """The IP packet sizes that get an echo reply. Raises EMSGSIZE if the path reports a smaller MTU."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    is_ipv6 = family == socket.AF_INET6
    identifier = os.urandom(2)
    answered = set[int]()
    with socket.socket(family, socket.SOCK_RAW, socket.IPPROTO_ICMPV6 if is_ipv6 else socket.IPPROTO_ICMP) as sock:
        option = (socket.IPPROTO_IPV6, _IPV6_MTU_DISCOVER) if is_ipv6 else (socket.IPPROTO_IP, _IP_MTU_DISCOVER)
        sock.setsockopt(*option, _PMTUDISC_DO)
        sock.setblocking(False)
        sock.connect((address, 0))
        for size in *sizes, *sizes:  # Twice, so that one lost packet decides nothing.
            sock.send(_echo(family, identifier, size))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_SECONDS):
                while len(answered) < len(sizes):
                    packet = await asyncio.get_running_loop().sock_recv(sock, 128)
                    icmp = packet if is_ipv6 else packet[4 * (packet[0] & 15) :]
                    kind, _, _, echoed, size = _HEADER.unpack_from(icmp.ljust(_HEADER.size))
                    if (kind, echoed) == (_ECHO_REPLY[family], identifier) and size in sizes:
                        answered.add(size)
    return answered


def _echo(family: socket.AddressFamily, identifier: bytes, size: int) -> bytes:
    """The padding is zeros, which add nothing to the checksum. For IPv6 the kernel puts in its own."""
    header = with_checksum(_HEADER.pack(_ECHO[family], 0, 0, identifier, size), 2)
    return header.ljust(size - _IP_HEADER[family], b"\0")


async def largest_passing(address: str, full_size: int) -> int | None:
    """The largest packet size that passes, up to `full_size`. None if pings get no reply at all."""
    try:
        if full_size in (answered := await answered_sizes(address, {SMALL, full_size})):
            return full_size
        if not answered:
            return None
        passes = SMALL
        fails = full_size
        while fails - passes > 1:
            sizes = set(range(passes + 1, fails, -((passes - fails) // _SIZES_PER_ROUND)))
            passes = max(await answered_sizes(address, sizes), default=passes)
            fails = min([fails, *(size for size in sizes if size > passes)])
        # A path that loses packets of every size now and then may have lost just the first two.
        return full_size if await answered_sizes(address, {full_size}) else passes
    except OSError as error:
        return full_size if error.errno == errno.EMSGSIZE else None
