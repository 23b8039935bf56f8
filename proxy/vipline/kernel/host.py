"""The addresses and IP families of the calling thread's network namespace."""

import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vipline.addresses import FAMILIES, Family, pack, unpack
from vipline.errors import Unavailable
from vipline.kernel.netlink import DUMP, NETLINK_NETFILTER, NETLINK_ROUTE, Netlink, attribute, attributes

_RTM_GETADDR, _RTM_GETROUTE = 22, 26
_RTMSG_SIZE, _RTA_DST, _RTA_OIF = 12, 1, 4
_EMPTY_NETFILTER_REQUEST = 0xFF
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_IFADDRMSG = struct.Struct("=BBBBI")


class HostAddress(NamedTuple):
    address: str
    interface_index: int


def host_addresses() -> Iterator[HostAddress]:
    with Netlink(NETLINK_ROUTE) as netlink:
        for reply in netlink.request(_RTM_GETADDR, DUMP, bytes(_IFADDRMSG.size)):
            fields = attributes(reply, _IFADDRMSG.size)
            packed = fields.get(_IFA_LOCAL) or fields.get(_IFA_ADDRESS, b"")
            if len(packed) in (4, 16):
                yield HostAddress(unpack(packed), _IFADDRMSG.unpack_from(reply)[4])


def interface_towards(address: str) -> str | None:
    """The interface that packets to `address` leave by, and so the one that its own should arrive on."""
    packed = pack(address)
    request = bytes([socket.AF_INET if len(packed) == 4 else socket.AF_INET6, 8 * len(packed)]).ljust(
        _RTMSG_SIZE, b"\0"
    )
    try:
        with Netlink(NETLINK_ROUTE) as netlink:
            (reply,) = netlink.request(_RTM_GETROUTE, 0, request + attribute(_RTA_DST, packed))
        return socket.if_indextoname(struct.unpack("=I", attributes(reply, _RTMSG_SIZE)[_RTA_OIF])[0])
    except (OSError, KeyError):
        return None


def host_families() -> tuple[Family, ...]:
    """IPv6 is off where the kernel lacks it, or where it is disabled and no interface has opted back in."""
    try:
        disabled = Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").read_text().strip() != "0"
        return (4,) if disabled and not Path("/proc/thread-self/net/if_inet6").read_text() else FAMILIES
    except FileNotFoundError:
        return (4,)


def require_net_admin() -> None:
    """Netfilter tests the privilege before it looks at a request, so an empty one will do."""
    try:
        with Netlink(NETLINK_NETFILTER) as netlink:
            list(netlink.request(_EMPTY_NETFILTER_REQUEST, 0, b""))
    except PermissionError:
        raise Unavailable("no permission to program the network: run as root, or with CAP_NET_ADMIN") from None
    except OSError as error:
        raise Unavailable(f"this kernel has no netfilter ({error.strerror}): load the nfnetlink module") from None
