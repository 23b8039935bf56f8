"""Reading the addresses, routes and IP families of the calling thread's network namespace.

These requests are packed here, and not by pyroute2, because every mode makes them as it starts.
"""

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

_RTM_GETADDR = 22
_IFA_ADDRESS, _IFA_LOCAL = 1, 2
_IFADDRMSG = struct.Struct("=BBBBI")  # family, prefix length, flags, scope, interface index
_EMPTY_NETFILTER_REQUEST = 0xFF

# kube-proxy's IPVS mode puts every Service's address on this dummy device.
KUBE_IPVS_DEVICE = "kube-ipvs0"


class InterfaceAddress(NamedTuple):
    address: str
    interface_index: int


def read_host(route_ranges: Collection[Network] = ()) -> HostFacts:
    """Of the routes, only those inside `route_ranges` are kept: a host may hold the whole Internet's."""
    return HostFacts(read_families(), read_addresses(), read_routes(route_ranges))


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
    """IPv6 link-local addresses are left out: every Pod's interface has one, and nothing is served on them."""
    dummy = interface_index(KUBE_IPVS_DEVICE)
    return frozenset(
        address for address, index in interface_addresses() if index != dummy and not address.startswith("fe80:")
    )


def read_families() -> tuple[Family, ...]:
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
