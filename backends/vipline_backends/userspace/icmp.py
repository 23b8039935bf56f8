"""Telling a UDP client that its endpoint is unreachable.

We send the error as if the relay's own address had refused the datagram. Conntrack relates it to the client's flow,
and puts the frontend's address in the place of ours.
"""

import socket
import struct
from typing import NamedTuple

from vipline.addresses import Family, pack
from vipline.kernel.packets import ip_packet, with_checksum
from vipline_backends.userspace.layout import RELAY_ADDRESSES

ICMP_DEST_UNREACH, ICMP_FRAG_NEEDED, ICMPV6_DEST_UNREACH = 3, 4, 1
_PORT_UNREACHABLE = {4: (ICMP_DEST_UNREACH, 3), 6: (ICMPV6_DEST_UNREACH, 4)}
_UDP_HEADER = struct.Struct("!HHH2x")


class IcmpError(NamedTuple):
    kind: int
    code: int
    # The start of the payload of the datagram that caused it.
    quoted: bytes

    def is_port_unreachable(self, family: Family) -> bool:
        return (self.kind, self.code) == _PORT_UNREACHABLE[family]

    def concerns_client(self, family: Family) -> bool:
        """Whether to pass the error on. An MTU error is not: this host learns the MTU, and fragments for the relay."""
        if family == 6:
            return self.kind == ICMPV6_DEST_UNREACH
        return self.kind == ICMP_DEST_UNREACH and self.code != ICMP_FRAG_NEEDED


def send_error(error: IcmpError, family: Family, client: tuple[str, int], relay_port: int) -> None:
    """Raises `PermissionError` without CAP_NET_RAW."""
    addresses = pack(client[0].partition("%")[0]), pack(RELAY_ADDRESSES[family])
    datagram = _UDP_HEADER.pack(client[1], relay_port, _UDP_HEADER.size + len(error.quoted)) + error.quoted
    packet = bytes([error.kind, error.code]) + bytes(6) + ip_packet(*addresses, socket.IPPROTO_UDP, datagram)
    if family == 4:
        packet = with_checksum(packet, 2)
        domain = socket.AF_INET
        protocol = socket.IPPROTO_ICMP
    else:  # The kernel computes an ICMPv6 checksum.
        domain = socket.AF_INET6
        protocol = socket.IPPROTO_ICMPV6
    # A raw socket that stayed open would be given a copy of all the ICMP that this host receives.
    with socket.socket(domain, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol) as sock:
        sock.sendto(packet, (client[0], 0, *client[2:]))
