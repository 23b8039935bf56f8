"""Reading routes and routing rules, and asking how a packet would be routed.

pyroute2 is not used for this. Every mode reads routes as it starts, and importing it takes 170 ms and 10 MB.
"""

import contextlib
import errno
import socket
import struct
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from ipaddress import ip_network
from typing import NamedTuple

from vipline.addresses import FAMILIES, Family, Network, pack, unpack
from vipline.kernel.netlink import NETLINK_ROUTE, NLM_F_DUMP, Netlink, attribute, attributes

RTM_NEWROUTE = 24
RTM_DELROUTE = 25
_RTM_GETROUTE = 26
_RTM_GETRULE = 34
_RTN_UNICAST = 1
RTN_LOCAL = 2
RT_TABLE_UNSPEC = 0
RT_TABLE_LOCAL = 255
DOMAINS: Mapping[Family, int] = {4: socket.AF_INET, 6: socket.AF_INET6}
_RTA_DST = 1
_RTA_SRC = 2
_RTA_IIF = 3
_RTA_OIF = 4
_RTA_GATEWAY = 5
_RTA_PREFSRC = 7
_RTA_TABLE = 15
_RTA_VIA = 18
_FRA_PRIORITY = 6
_FRA_FWMARK = 10
_FRA_TABLE = 15
_FRA_FWMASK = 16
_FRA_PROTOCOL = 21
_RTM_F_CLONED = 0x200
_SOL_NETLINK = 270
_NETLINK_GET_STRICT_CHK = 12
_RTMSG = struct.Struct("=BBBxxBxBI")
_U32 = struct.Struct("=I")


class _Header(NamedTuple):
    """The fields of `struct rtmsg` that we use."""

    domain: int = socket.AF_UNSPEC
    dst_len: int = 0
    src_len: int = 0
    protocol: int = 0
    type: int = 0
    flags: int = 0

    @classmethod
    def of(cls, message: bytes) -> "_Header":
        return cls(*_RTMSG.unpack_from(message))

    def packed(self) -> bytes:
        return _RTMSG.pack(*self)


class RouteEntry(NamedTuple):
    family: Family
    table: int
    address: str
    length: int
    type: int
    protocol: int


class RoutingRule(NamedTuple):
    family: Family
    table: int
    mark: int
    mask: int
    priority: int
    protocol: int


def _number(fields: Mapping[int, bytes], kind: int) -> int:
    return int(_U32.unpack(fields.get(kind, bytes(4)))[0])


def list_routes(table: int = RT_TABLE_UNSPEC, protocol: int = 0) -> Iterator[RouteEntry]:
    """The kernel filters the routes by `table` and `protocol`, where those are not 0."""
    with Netlink(NETLINK_ROUTE) as netlink:
        netlink.socket.setsockopt(_SOL_NETLINK, _NETLINK_GET_STRICT_CHK, 1)
        for family in FAMILIES:
            request = _Header(DOMAINS[family], protocol=protocol).packed() + attribute(_RTA_TABLE, _U32.pack(table))
            with contextlib.suppress(FileNotFoundError):  # The table has never had a route.
                for reply in netlink.request(_RTM_GETROUTE, NLM_F_DUMP, request):
                    head = _Header.of(reply)
                    fields = attributes(reply, _RTMSG.size)
                    if head.domain == DOMAINS[family] and protocol in (0, head.protocol):
                        address = unpack(fields.get(_RTA_DST, bytes(4 if family == 4 else 16)))
                        yield RouteEntry(
                            family, _number(fields, _RTA_TABLE), address, head.dst_len, head.type, head.protocol
                        )


def list_rules() -> Iterator[RoutingRule]:
    with Netlink(NETLINK_ROUTE) as netlink:
        for reply in netlink.request(_RTM_GETRULE, NLM_F_DUMP, _Header().packed()):
            domain = reply[0]
            fields = attributes(reply, _RTMSG.size)
            if domain in DOMAINS.values():
                table, mark, mask, priority = (
                    _number(fields, kind) for kind in (_FRA_TABLE, _FRA_FWMARK, _FRA_FWMASK, _FRA_PRIORITY)
                )
                protocol = fields.get(_FRA_PROTOCOL, b"\0")[0]
                yield RoutingRule(4 if domain == socket.AF_INET else 6, table, mark, mask, priority, protocol)


def read_routes(ranges: Collection[Network]) -> frozenset[Network]:
    if not ranges:
        return frozenset()
    with Netlink(NETLINK_ROUTE) as netlink:
        replies = netlink.request(_RTM_GETROUTE, NLM_F_DUMP, _Header().packed())
        return frozenset(filter(None, (route_inside(ranges, reply) for reply in replies)))


def route_inside(ranges: Collection[Network], route_message: bytes) -> Network | None:
    """The route's destination, if it is inside one of the ranges and more specific than that range."""
    domain, length, _, _, _, flags = _Header.of(route_message)
    if domain not in (socket.AF_INET, socket.AF_INET6) or not length or flags & _RTM_F_CLONED:
        return None
    destination = attributes(route_message, _RTMSG.size).get(_RTA_DST, b"")
    for network in ranges:
        host_bits = network.max_prefixlen - network.prefixlen
        is_comparable = 8 * len(destination) == network.max_prefixlen and length > network.prefixlen
        if is_comparable and int.from_bytes(destination) >> host_bits == int(network.network_address) >> host_bits:
            return ip_network((destination, length), strict=False)
    return None


def interface_towards(address: str) -> str | None:
    """The outgoing interface for `address`, on which packets from it should also arrive."""
    with Netlink(NETLINK_ROUTE) as netlink:
        route = Router(netlink).towards(address)
    return route.interface if route else None


class Route(NamedTuple):
    interface: str
    # The address that the host's own packets get.
    source: str | None
    gateway: str | None
    # True for another host that is reached without a router.
    is_on_link: bool


class Router:
    def __init__(self, netlink: Netlink) -> None:
        self._netlink = netlink
        self._interface_name = cache(socket.if_indextoname)
        self.towards = cache(self._towards)

    def _ask(self, destination: str, source: bytes = b"", more: bytes = b"") -> bytes:
        packed = pack(destination)
        head = _Header(DOMAINS[4 if len(packed) == 4 else 6], 8 * len(packed), 8 * len(source)).packed()
        (reply,) = self._netlink.request(_RTM_GETROUTE, 0, head + attribute(_RTA_DST, packed) + more)
        return reply

    def _towards(self, address: str) -> Route | None:
        """None means that there is no route, or one of type blackhole, unreachable or prohibit."""
        try:
            reply = self._ask(address)
            fields = attributes(reply, _RTMSG.size)
            interface = self._interface_name(_U32.unpack(fields[_RTA_OIF])[0])
        except (OSError, KeyError):
            return None
        source, gateway = (unpack(fields[kind]) if kind in fields else None for kind in (_RTA_PREFSRC, _RTA_GATEWAY))
        is_on_link = _Header.of(reply).type == _RTN_UNICAST and not gateway and _RTA_VIA not in fields
        return Route(interface, source, gateway, is_on_link)

    def fails_reverse_path(self, source: str, destination: str, interface: str) -> bool:
        """Whether rp_filter would drop such a packet as it arrives on the interface."""
        arrival = attribute(_RTA_SRC, pack(source)) + attribute(_RTA_IIF, _U32.pack(socket.if_nametoindex(interface)))
        try:
            self._ask(destination, pack(source), arrival)
        except OSError as error:
            return error.errno in (errno.EXDEV, errno.EINVAL)  # The errno depends on the kernel's release.
        return False
