"""The headers of the few packets that we make ourselves."""

import struct

_IPV4_HEADER = struct.Struct("!BxH4xBB2x4s4s")  # version and length, total length, TTL, protocol, addresses
_IPV6_HEADER = struct.Struct("!B3xHBB16s16s")  # version, payload length, next header, hop limit, addresses
_TTL = 64


def ip_packet(source: bytes, destination: bytes, protocol: int, payload: bytes) -> bytes:
    if len(source) == 16:
        return _IPV6_HEADER.pack(0x60, len(payload), protocol, _TTL, source, destination) + payload
    header = _IPV4_HEADER.pack(0x45, _IPV4_HEADER.size + len(payload), _TTL, protocol, source, destination)
    return with_checksum(header, 10) + payload


def with_checksum(data: bytes, offset: int, pseudo_header: bytes = b"") -> bytes:
    """The ones' complement sum of 16-bit words is the remainder of their number by 0xFFFF."""
    checksum = -int.from_bytes(pseudo_header + data + bytes(len(data) % 2)) % 0xFFFF
    return data[:offset] + checksum.to_bytes(2) + data[offset + 2 :]
