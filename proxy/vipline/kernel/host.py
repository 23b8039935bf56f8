"""The addresses and IP families of the calling thread's network namespace."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vipline.addresses import FAMILIES, Family, unpack
from vipline.kernel.netlink import DUMP, NETLINK_ROUTE, Netlink, attributes

_RTM_GETADDR = 22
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


def host_families() -> tuple[Family, ...]:
    """IPv6 is off where the kernel lacks it, or where it is disabled and no interface has opted back in."""
    try:
        disabled = Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").read_text().strip() != "0"
        return (4,) if disabled and not Path("/proc/thread-self/net/if_inet6").read_text() else FAMILIES
    except FileNotFoundError:
        return (4,)
