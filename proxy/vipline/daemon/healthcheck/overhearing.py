"""Listening for open connections that still work. Conntrack does not tell whether the far side of one still answers."""

import asyncio
import contextlib
import ctypes
import socket
import struct
from collections import defaultdict
from collections.abc import Collection

from vipline.addresses import pack
from vipline.kernel import netns

_ETH_P_ALL, _SO_ATTACH_FILTER = 3, 26
_BPF_LD_B_ABS, _BPF_LD_W_ABS, _BPF_JSET, _BPF_JEQ, _BPF_JA, _BPF_RET = 0x30, 0x20, 0x45, 0x15, 0x05, 0x06
_INSTRUCTION = struct.Struct("=HBBI").pack
_CAPTURED_BYTES = 80
# The filter tests them in turn, and has to fit in a socket's option memory.
_MAX_ADDRESSES = 500
_MAX_PACKETS = 10_000
# A sender that hears nothing from us repeats one or two segments, and always acknowledges the same.
_MAX_REPEATED_SEGMENTS = 3


def _filter(addresses: Collection[bytes]) -> bytes:
    """It passes the packets whose source ends in the same 32 bits as one of the addresses."""
    load_source = [
        _INSTRUCTION(_BPF_LD_B_ABS, 0, 0, 0),
        _INSTRUCTION(_BPF_JSET, 2, 0, 0x20),  # That bit tells version 6 from version 4.
        _INSTRUCTION(_BPF_LD_W_ABS, 0, 0, 12),
        _INSTRUCTION(_BPF_JA, 0, 0, 1),
        _INSTRUCTION(_BPF_LD_W_ABS, 0, 0, 20),
    ]
    accept = _INSTRUCTION(_BPF_RET, 0, 0, _CAPTURED_BYTES)
    tests = [_INSTRUCTION(_BPF_JEQ, 0, 1, int.from_bytes(it[-4:])) + accept for it in list(addresses)[:_MAX_ADDRESSES]]
    return b"".join([*load_source, *tests, _INSTRUCTION(_BPF_RET, 0, 0, 0)])


class Progress:
    """Takes IP packets, and tells when a TCP connection from one of the addresses has moved on."""

    def __init__(self, addresses: Collection[bytes]) -> None:
        self._addresses = addresses
        self._segments: dict[tuple[bytes, bytes], set[bytes]] = defaultdict(set)

    def is_shown_by(self, packet: bytes) -> bool:
        if not packet:
            return False
        if packet[0] >> 4 == 6:
            protocol, source, tcp = packet[6:7], packet[8:24], packet[40:]
        else:
            protocol, source, tcp = packet[9:10], packet[12:16], packet[4 * (packet[0] & 0xF) :]
        if protocol != bytes([socket.IPPROTO_TCP]) or source not in self._addresses:
            return False
        segments = self._segments[source, tcp[:4]]
        segments.add(tcp[4:12])  # The sequence number, and the acknowledgement.
        return len(segments) > _MAX_REPEATED_SEGMENTS or len({it[4:] for it in segments}) > 1


async def overhear(namespace: str, addresses: Collection[str], seconds: float) -> bool:
    """Raises `OSError` without CAP_NET_RAW, or a kernel with packet sockets."""
    packed = set(map(pack, addresses))
    with netns.inside(namespace):
        sock = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK, socket.htons(_ETH_P_ALL))
    with sock, contextlib.suppress(TimeoutError):
        code, progress = _filter(packed), Progress(packed)
        program = ctypes.create_string_buffer(code)
        sock.setsockopt(
            socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(code) // 8, ctypes.addressof(program))
        )
        async with asyncio.timeout(seconds):
            for _ in range(_MAX_PACKETS):
                if progress.is_shown_by(await asyncio.get_running_loop().sock_recv(sock, _CAPTURED_BYTES)):
                    return True
    return False
