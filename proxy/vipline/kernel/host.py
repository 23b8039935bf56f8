"""Reading the addresses, VRFs, routes and IP families of the calling thread's network namespace.

These requests are packed here, and not by pyroute2, because every mode makes them as it starts.
"""

import contextlib
import os
import re
import socket
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from vipline.addresses import FAMILIES, Family, Network, unpack
from vipline.errors import Unavailable
from vipline.kernel.netlink import NETLINK_NETFILTER, NETLINK_ROUTE, NLM_F_DUMP, Netlink, attributes
from vipline.kernel.routing import read_routes
from vipline.model import HostFacts

_RTM_GETLINK = 18
_RTM_GETADDR = 22
_IFLA_MASTER = 10
_IFLA_LINKINFO = 18
_IFLA_INFO_KIND = 1
_IFLA_INFO_SLAVE_KIND = 4
_IFA_ADDRESS = 1
_IFA_LOCAL = 2
_IFADDRMSG = struct.Struct("=BBBBI")  # family, prefix length, flags, scope, interface index
_IFINFOMSG = struct.Struct("=4xI8x")  # interface index
_EMPTY_NETFILTER_REQUEST = 0xFF
_OLDEST_KERNEL = 5, 13

# kube-proxy's IPVS mode puts every Service's address on this dummy device.
KUBE_IPVS_DEVICE = "kube-ipvs0"


class InterfaceAddress(NamedTuple):
    address: str
    interface_index: int


def read_host(route_ranges: Collection[Network] = ()) -> HostFacts:
    """Of the routes, only those inside `route_ranges` are kept: a host may hold the whole Internet's."""
    found = _host_addresses()
    return HostFacts(
        read_families(), frozenset(entry.address for entry in found), read_routes(route_ranges), _vrfs(found)
    )


def interface_addresses() -> Iterator[InterfaceAddress]:
    with Netlink(NETLINK_ROUTE) as netlink:
        for reply in netlink.request(_RTM_GETADDR, NLM_F_DUMP, bytes(_IFADDRMSG.size)):
            fields = attributes(reply, _IFADDRMSG.size)
            packed = fields.get(_IFA_LOCAL) or fields.get(_IFA_ADDRESS, b"")
            if len(packed) in (4, 16):
                yield InterfaceAddress(unpack(packed), _IFADDRMSG.unpack_from(reply)[4])


def interface_index(name: str) -> int | None:
    try:
        return socket.if_nametoindex(name)
    except OSError:
        return None


def read_addresses() -> frozenset[str]:
    return frozenset(entry.address for entry in _host_addresses())


def _host_addresses() -> list[InterfaceAddress]:
    """IPv6 link-local addresses are left out: every Pod's interface has one, and nothing is served on them."""
    dummy = interface_index(KUBE_IPVS_DEVICE)
    return [
        entry
        for entry in interface_addresses()
        if entry.interface_index != dummy and not entry.address.startswith("fe80:")
    ]


def _vrfs(addresses: Collection[InterfaceAddress]) -> dict[str, str]:
    with Netlink(NETLINK_ROUTE) as netlink:
        by_index = {index: _vrf_of(netlink, index) for index in {entry.interface_index for entry in addresses}}
    # Each VRF may have a 127.0.0.1 of its own, and any other address may be both inside one and outside.
    outside = {address for address, index in addresses if not by_index[index]}
    return {address: by_index[index] for address, index in addresses if address not in outside}


def _vrf_of(netlink: Netlink, index: int) -> str:
    """The name of the interface's VRF, or its own if it is a VRF device. Empty if there is none."""
    with contextlib.suppress(OSError):  # The interface has just gone.
        (reply,) = netlink.request(_RTM_GETLINK, 0, _IFINFOMSG.pack(index))
        fields = attributes(reply, _IFINFOMSG.size)
        kinds = attributes(fields.get(_IFLA_LINKINFO, b""))
        if kinds.get(_IFLA_INFO_KIND) == b"vrf\0":
            return socket.if_indextoname(index)
        if kinds.get(_IFLA_INFO_SLAVE_KIND) == b"vrf\0":
            return socket.if_indextoname(struct.unpack("=I", fields[_IFLA_MASTER])[0])
    return ""


def read_families() -> tuple[Family, ...]:
    """IPv6 is off where the kernel lacks it, or where it is disabled and no interface has opted back in."""
    try:
        disabled = Path("/proc/sys/net/ipv6/conf/all/disable_ipv6").read_text().strip() != "0"
        return (4,) if disabled and not Path("/proc/thread-self/net/if_inet6").read_text() else FAMILIES
    except FileNotFoundError:
        return (4,)


def old_kernel_warning() -> str | None:
    """An old kernel is no error, since distributions bring features back to older kernels."""
    release = os.uname().release
    if tuple(map(int, re.findall(r"[0-9]+", release)[:2])) >= _OLDEST_KERNEL:
        return None
    oldest = ".".join(map(str, _OLDEST_KERNEL))
    return f"Linux {release} is older than {oldest}, the oldest that vipline supports: rules may fail or misbehave"


def require_net_admin() -> None:
    """Netfilter tests the privilege before it looks at a request, so an empty one will do."""
    try:
        with Netlink(NETLINK_NETFILTER) as netlink:
            list(netlink.request(_EMPTY_NETFILTER_REQUEST, 0, b""))
    except PermissionError:
        raise Unavailable("no permission to program the network: run as root, or with CAP_NET_ADMIN") from None
    except OSError as error:
        raise Unavailable(f"this kernel has no netfilter ({error.strerror}): load the nfnetlink module") from None
