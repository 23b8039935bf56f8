"""The conntrack entry as netlink carries it. The constants are those of linux/netfilter/nfnetlink_conntrack.h.

An entry is kept as the bytes that the kernel sent, and only the fields that are asked for are decoded.
"""

import socket
import struct
from typing import NamedTuple

from vipline.addresses import Family
from vipline.kernel.netlink import attribute, attributes, nested

CTA_TUPLE_ORIG, CTA_TUPLE_REPLY, CTA_STATUS, CTA_PROTOINFO = 1, 2, 3, 4
CTA_TIMEOUT, CTA_ID, CTA_ZONE, CTA_FILTER, CTA_STATUS_MASK = 7, 12, 18, 25, 26
CTA_TUPLE_IP, CTA_TUPLE_PROTO, CTA_TUPLE_ZONE = 1, 2, 3
CTA_IP_V4_SRC, CTA_IP_V4_DST, CTA_IP_V6_SRC, CTA_IP_V6_DST = 1, 2, 3, 4
CTA_PROTO_NUM, CTA_PROTO_SRC_PORT, CTA_PROTO_DST_PORT = 1, 2, 3
IPS_SEEN_REPLY, IPS_ASSURED, IPS_CONFIRMED = 1 << 1, 1 << 2, 1 << 3
NLA_TYPE_MASK = 0x3FFF

# The members of `enum tcp_conntrack` and `enum sctp_conntrack`, as `conntrack -L` prints them.
_STATES: dict[int, tuple[str, ...]] = {
    socket.IPPROTO_TCP: (
        *("NONE", "SYN_SENT", "SYN_RECV", "ESTABLISHED", "FIN_WAIT"),
        *("CLOSE_WAIT", "LAST_ACK", "TIME_WAIT", "CLOSE", "SYN_SENT2"),
    ),
    socket.IPPROTO_SCTP: (
        *("NONE", "CLOSED", "COOKIE_WAIT", "COOKIE_ECHOED", "ESTABLISHED"),
        *("SHUTDOWN_SENT", "SHUTDOWN_RECD", "SHUTDOWN_ACK_SENT", "HEARTBEAT_SENT", "HEARTBEAT_ACKED"),
    ),
}

NFGENMSG = struct.Struct("=B3x")
ADDRESS_FAMILIES = {4: socket.AF_INET, 6: socket.AF_INET6}
_NLATTR = struct.Struct("=HH")

# An entry starts with its original tuple and its reply tuple. Each holds the source address, destination
# address, protocol, source port and destination port, in that order, and may end with a zone. Reading them in
# place is ten times quicker than walking the attributes.
_TUPLE: dict[int, struct.Struct] = {
    socket.AF_INET: struct.Struct("!12x4s4x4s8xB7xH6xH"),
    socket.AF_INET6: struct.Struct("!12x16s4x16s8xB7xH6xH"),
}
_PROTOCOL_OFFSET: dict[int, int] = {socket.AF_INET: NFGENMSG.size + 32, socket.AF_INET6: NFGENMSG.size + 56}
# The state is the first attribute inside the one attribute of CTA_PROTOINFO, so three headers come before it.
_STATE_OFFSET = 3 * _NLATTR.size

# A packed address and a port.
Peer = tuple[bytes, int]
# The packed address and port that the client sends to, then those that really get the packets.
# A plain tuple, because one is made for every entry in the table.
Route = tuple[bytes, int, bytes, int]


class Flow(NamedTuple):
    """One entry, decoded. Its addresses are packed: `vipline.addresses.unpack` gives their text."""

    client: Peer
    route: Route
    # Empty for UDP, which has no states.
    state: str
    is_answered: bool


def header(family: Family) -> bytes:
    return NFGENMSG.pack(ADDRESS_FAMILIES[family])


def tuple_attribute(kind: int, protocol: int, source: Peer, destination: Peer) -> bytes:
    kinds = (CTA_IP_V4_SRC, CTA_IP_V4_DST) if len(source[0]) == 4 else (CTA_IP_V6_SRC, CTA_IP_V6_DST)
    return nested(
        kind,
        nested(CTA_TUPLE_IP, attribute(kinds[0], source[0]), attribute(kinds[1], destination[0])),
        nested(
            CTA_TUPLE_PROTO,
            attribute(CTA_PROTO_NUM, bytes([protocol])),
            attribute(CTA_PROTO_SRC_PORT, source[1].to_bytes(2)),
            attribute(CTA_PROTO_DST_PORT, destination[1].to_bytes(2)),
        ),
    )


def protocol_of(entry: bytes) -> int:
    return entry[_PROTOCOL_OFFSET[entry[0]]]


def route_of(entry: bytes) -> Route:
    read = _TUPLE[entry[0]].unpack_from
    _, address, _, _, port = read(entry, NFGENMSG.size)
    target, _, _, target_port, _ = read(entry, NFGENMSG.size + _NLATTR.unpack_from(entry, NFGENMSG.size)[0])
    return address, port, target, target_port


def reply_destination_of(entry: bytes) -> Peer:
    """The client as the endpoint sees it, which is after any masquerade."""
    offset = NFGENMSG.size + _NLATTR.unpack_from(entry, NFGENMSG.size)[0]
    _, address, _, _, port = _TUPLE[entry[0]].unpack_from(entry, offset)
    return address, port


def flow_of(entry: bytes) -> Flow:
    client, _, protocol, client_port, _ = _TUPLE[entry[0]].unpack_from(entry, NFGENMSG.size)
    offset = NFGENMSG.size
    state = ""
    is_answered = False
    while offset < len(entry):
        length, kind = _NLATTR.unpack_from(entry, offset)
        if kind == CTA_STATUS:
            is_answered = bool(entry[offset + 7] & IPS_SEEN_REPLY)
        elif kind & NLA_TYPE_MASK == CTA_PROTOINFO:
            names = _STATES.get(protocol, ())
            number = entry[offset + _STATE_OFFSET]
            state = names[number] if number < len(names) else str(number)
        offset += (length + 3) & ~3
    return Flow((client, client_port), route_of(entry), state, is_answered)


def reply_zone_of(entry: bytes) -> int:
    """The zone in which the entry is found by its reply tuple."""
    fields = attributes(entry, NFGENMSG.size)
    return int.from_bytes(fields.get(CTA_ZONE) or attributes(fields[CTA_TUPLE_REPLY]).get(CTA_TUPLE_ZONE, b""))


def identity_of(entry: bytes) -> bytes:
    """The payload of a request about this entry. Its id tells it from a newer flow that has taken the same ports.

    A zone of the original direction alone is inside the tuple. One of both directions is an attribute of its own.
    """
    fields = attributes(entry, NFGENMSG.size)
    zone = attribute(CTA_ZONE, fields[CTA_ZONE]) if CTA_ZONE in fields else b""
    return (
        entry[: NFGENMSG.size]
        + nested(CTA_TUPLE_ORIG, fields[CTA_TUPLE_ORIG])
        + attribute(CTA_ID, fields[CTA_ID])
        + zone
    )
