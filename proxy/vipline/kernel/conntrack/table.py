"""Listing, finding and deleting the entries of the connection tracking table, over netlink."""

import errno
import os
import socket
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence

from vipline.addresses import Family, pack
from vipline.kernel.conntrack.entries import (
    CTA_FILTER,
    CTA_IP_V4_DST,
    CTA_IP_V4_SRC,
    CTA_PROTO_DST_PORT,
    CTA_PROTO_NUM,
    CTA_PROTO_SRC_PORT,
    CTA_STATUS,
    CTA_STATUS_MASK,
    CTA_TUPLE_IP,
    CTA_TUPLE_ORIG,
    CTA_TUPLE_PROTO,
    CTA_TUPLE_REPLY,
    CTA_ZONE,
    IPS_SEEN_REPLY,
    NFGENMSG,
    Flow,
    Peer,
    flow_of,
    header,
    identity_of,
    protocol_of,
    reply_destination_of,
    route_of,
    tuple_attribute,
)
from vipline.kernel.netlink import NETLINK_NETFILTER, NLM_F_DUMP, Netlink, attribute, message, nested
from vipline.model import PROTOCOL_NAMES, PROTOCOL_NUMBERS, FrontendKey, Protocol

# Each includes NFNL_SUBSYS_CTNETLINK in its high byte.
IPCTNL_MSG_CT_NEW, IPCTNL_MSG_CT_GET, IPCTNL_MSG_CT_DELETE, IPCTNL_MSG_CT_GET_STATS = 0x100, 0x101, 0x102, 0x105
CTA_FILTER_ORIG_FLAGS, CTA_FILTER_REPLY_FLAGS = 1, 2
CTA_FILTER_F_CTA_IP_SRC, CTA_FILTER_F_CTA_IP_DST, CTA_FILTER_F_CTA_PROTO_NUM = 1 << 0, 1 << 1, 1 << 3
CTA_FILTER_F_CTA_PROTO_SRC_PORT, CTA_FILTER_F_CTA_PROTO_DST_PORT = 1 << 4, 1 << 5

# The kernel walks the whole table for each dump, however little of it is asked for.
_MAX_FILTERED_DUMPS = 4
# Each entry that has gone causes an error message, and those must fit in the socket buffer.
_DELETIONS_PER_WRITE = 64
_UNANSWERED, _ANSWERED = (
    attribute(CTA_STATUS, status.to_bytes(4)) + attribute(CTA_STATUS_MASK, IPS_SEEN_REPLY.to_bytes(4))
    for status in (0, IPS_SEEN_REPLY)
)


def load_conntrack() -> None:
    """Any request makes the kernel load the modules, even from a container that cannot see them."""
    with Netlink(NETLINK_NETFILTER) as netlink:
        list(netlink.request(IPCTNL_MSG_CT_GET_STATS, 0, NFGENMSG.pack(socket.AF_UNSPEC)))


def _filter_flags(original: int, reply: int) -> bytes:
    return nested(
        CTA_FILTER,
        attribute(CTA_FILTER_ORIG_FLAGS, struct.pack("=I", original)),
        attribute(CTA_FILTER_REPLY_FLAGS, struct.pack("=I", reply)),
    )


def _filter(protocol: Protocol, key: FrontendKey | None = None) -> bytes:
    """The attributes of a dump that includes the flows to `key`, or else all of this protocol."""
    flags = CTA_FILTER_F_CTA_PROTO_NUM
    address = b""
    ports = attribute(CTA_PROTO_NUM, bytes([PROTOCOL_NUMBERS[protocol]]))
    if key:
        flags |= CTA_FILTER_F_CTA_PROTO_DST_PORT
        ports += attribute(CTA_PROTO_DST_PORT, key.port.to_bytes(2))
        # Many kernels since 5.8 invert the test of an IPv6 address, and return every entry but the matching ones.
        if key.family == 4 and not key.is_node_port:
            flags |= CTA_FILTER_F_CTA_IP_DST
            address = nested(CTA_TUPLE_IP, attribute(CTA_IP_V4_DST, pack(key.address)))
    return nested(CTA_TUPLE_ORIG, address, nested(CTA_TUPLE_PROTO, ports)) + _filter_flags(flags, 0)


def _original(protocol: Protocol, client: Peer, destination: Peer) -> bytes:
    family: Family = 4 if len(client[0]) == 4 else 6
    return header(family) + tuple_attribute(CTA_TUPLE_ORIG, PROTOCOL_NUMBERS[protocol], client, destination)


def _is_waiting(entry: bytes) -> bool:
    flow = flow_of(entry)
    return flow.state == "SYN_SENT" and not flow.is_answered


class FlowTable:
    """The table of the network namespace that it is first used in, in every zone.

    Read each listing to its end, or else close the table. Close it after an error too: it can then be used again.
    The sockets stay open between uses, because closing one takes the lock that nftables commits under.
    """

    def __init__(self) -> None:
        self._sockets: dict[bool, Netlink] = {}

    def close(self) -> None:
        while self._sockets:
            self._sockets.popitem()[1].close()

    def _socket(self, *, for_dumps: bool) -> Netlink:
        """Dumps have their own socket, so that other requests can be made in the middle of one."""
        if for_dumps not in self._sockets:
            self._sockets[for_dumps] = Netlink(NETLINK_NETFILTER)
        return self._sockets[for_dumps]

    def _dump(self, family: Family, protocol: Protocol, desired: bytes) -> Iterator[bytes]:
        """An older kernel ignores the filters that it does not know, so callers check each entry again."""
        entries = self._socket(for_dumps=True).request(IPCTNL_MSG_CT_GET, NLM_F_DUMP, header(family) + desired)
        number = PROTOCOL_NUMBERS[protocol]
        return (entry for entry in entries if protocol_of(entry) == number)

    def entries(self, family: Family, protocol: Protocol, keys: Collection[FrontendKey] = ()) -> Iterator[bytes]:
        """Every entry of the protocol, once. Given `keys`, the kernel may leave out those to other destinations."""
        by_port: dict[int, FrontendKey] = {}
        for key in keys:
            # Two addresses with one port share a dump, which then has no test of the address.
            by_port[key.port] = key.as_node_port() if key.port in by_port else key
        for desired in by_port.values() if 0 < len(by_port) <= _MAX_FILTERED_DUMPS else [None]:
            yield from self._dump(family, protocol, _filter(protocol, desired))

    def flows(self, family: Family, protocol: Protocol, keys: Collection[FrontendKey] = ()) -> Iterator[Flow]:
        """The same as `entries`, decoded."""
        return map(flow_of, self.entries(family, protocol, keys))

    def waiting(self, family: Family) -> Iterator[bytes]:
        """The TCP entries whose SYN has had no answer. The kernel sends us no established one."""
        return filter(_is_waiting, self._dump(family, "tcp", _filter("tcp") + _UNANSWERED))

    def answered(self, family: Family, addresses: Collection[str]) -> Iterator[bytes]:
        """The entries of any protocol that have had a reply. The kernel may leave out those of other addresses."""
        desired = [b""]
        if family == 4 and len(addresses) <= _MAX_FILTERED_DUMPS:
            sources = (nested(CTA_TUPLE_IP, attribute(CTA_IP_V4_SRC, pack(address))) for address in addresses)
            desired = [
                nested(CTA_TUPLE_REPLY, source) + _filter_flags(0, CTA_FILTER_F_CTA_IP_SRC) for source in sources
            ]
        for tuple_filter in desired:
            entries = self._socket(for_dumps=True).request(
                IPCTNL_MSG_CT_GET, NLM_F_DUMP, header(family) + tuple_filter + _ANSWERED
            )
            yield from (entry for entry in entries if protocol_of(entry) in PROTOCOL_NAMES)

    def is_still_waiting(self, entry: bytes) -> bool:
        """Look the entry up again by its tuple, which needs no dump of the table."""
        now = self._get(identity_of(entry))
        return now is not None and _is_waiting(now) and identity_of(now) == identity_of(entry)

    def answered_by(self, family: Family, protocol: Protocol, target: Peer, client_port: int = 0) -> Iterator[bytes]:
        """The entries whose replies come from `target` and, if it is given, go to `client_port`."""
        flags = CTA_FILTER_F_CTA_PROTO_NUM | CTA_FILTER_F_CTA_PROTO_SRC_PORT
        ports = attribute(CTA_PROTO_NUM, bytes([PROTOCOL_NUMBERS[protocol]]))
        ports += attribute(CTA_PROTO_SRC_PORT, target[1].to_bytes(2))
        if client_port:
            flags |= CTA_FILTER_F_CTA_PROTO_DST_PORT
            ports += attribute(CTA_PROTO_DST_PORT, client_port.to_bytes(2))
        desired = nested(CTA_TUPLE_REPLY, nested(CTA_TUPLE_PROTO, ports)) + _filter_flags(0, flags)
        for entry in self._dump(family, protocol, desired):
            if route_of(entry)[2:] == target and client_port in (0, reply_destination_of(entry)[1]):
                yield entry

    def find_by_reply(self, family: Family, protocol: Protocol, target: Peer, client: Peer, zone: int) -> bytes | None:
        """The entry in this zone whose replies go from `target` to `client`."""
        reply = tuple_attribute(CTA_TUPLE_REPLY, PROTOCOL_NUMBERS[protocol], target, client)
        return self._get(header(family) + reply + (attribute(CTA_ZONE, zone.to_bytes(2)) if zone else b""))

    def find_by_original(self, protocol: Protocol, client: Peer, destination: Peer) -> bytes | None:
        """The entry in the default zone whose first packet went from `client` to `destination`."""
        return self._get(_original(protocol, client, destination))

    def delete_by_original(self, flows: Sequence[tuple[Protocol, Peer, Peer]]) -> None:
        for start in range(0, len(flows), _DELETIONS_PER_WRITE):
            self._delete(_original(*flow) for flow in flows[start : start + _DELETIONS_PER_WRITE])

    def _get(self, payload: bytes) -> bytes | None:
        try:
            (entry,) = self._socket(for_dumps=False).request(IPCTNL_MSG_CT_GET, 0, payload)
        except FileNotFoundError:
            return None
        return entry

    def delete(self, entries: Iterable[bytes]) -> int:
        """Delete entries that were listed, and return how many of them were still there."""
        return self._delete(map(identity_of, entries))

    def _delete(self, identities: Iterable[bytes]) -> int:
        deletions = [message(IPCTNL_MSG_CT_DELETE, 0, identity, number) for number, identity in enumerate(identities)]
        if not deletions:
            return 0
        failures = self._socket(for_dumps=False).write(b"".join(deletions))
        for number in failures.values():
            if number != errno.ENOENT:
                raise OSError(number, os.strerror(number))
        return len(deletions) - len(failures)
