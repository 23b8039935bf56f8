"""Netlink with pre-packed messages.

pyroute2 builds an object for every attribute, which makes loading or dumping a large table 100 times slower.
"""

import contextlib
import errno
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from typing import Self

from vipline.errors import Unavailable

NETLINK_ROUTE = 0
NETLINK_NETFILTER = 12
NETLINK_GENERIC = 16
NLM_F_REQUEST = 0x1
NLM_F_ACK = 0x4
NLM_F_DUMP = 0x300
NLM_F_CREATE = 0x400
NLMSGHDR = struct.Struct("=IHHII")  # length, type, flags, sequence number, port id

_NLATTR = struct.Struct("=HH")
_NLA_F_NESTED = 0x8000
_NLA_TYPE_MASK = 0x3FFF
_NLMSG_ERROR = 2
_NLMSG_DONE = 3
_NLM_F_DUMP_INTR = 0x10
_SOL_NETLINK = 270
_NETLINK_ADD_MEMBERSHIP = 1
_NETLINK_CAP_ACK = 10
_NETLINK_DROP_MEMBERSHIP = 2
_SO_SNDBUFFORCE = 32
_SO_RCVBUFFORCE = 33
_BUFFER_BYTES = 8 << 20
_READ_BYTES = 1 << 16


def attribute(kind: int, value: bytes) -> bytes:
    return _NLATTR.pack(len(value) + 4, kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *children: bytes) -> bytes:
    return attribute(kind | _NLA_F_NESTED, b"".join(children))


def string(kind: int, text: str) -> bytes:
    return attribute(kind, text.encode(errors="surrogateescape") + b"\0")


def text_of(value: bytes) -> str:
    return value.partition(b"\0")[0].decode(errors="surrogateescape")


def each_attribute(data: bytes, offset: int = 0) -> Iterator[tuple[int, bytes]]:
    while offset + 4 <= len(data):
        length, kind = _NLATTR.unpack_from(data, offset)
        if length < 4:
            return
        yield kind & _NLA_TYPE_MASK, data[offset + 4 : offset + length]
        offset += (length + 3) & ~3


def attributes(data: bytes, offset: int = 0) -> dict[int, bytes]:
    return dict(each_attribute(data, offset))


def message(kind: int, flags: int, payload: bytes, sequence: int = 0) -> bytes:
    return NLMSGHDR.pack(NLMSGHDR.size + len(payload), kind, NLM_F_REQUEST | flags, sequence, 0) + payload


def _each_message(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    """Yield the type, flags, sequence number and payload of each message in a datagram."""
    offset = 0
    while offset + NLMSGHDR.size <= len(data):
        length, kind, flags, sequence, _ = NLMSGHDR.unpack_from(data, offset)
        if length < NLMSGHDR.size:
            return
        yield kind, flags, sequence, data[offset + NLMSGHDR.size : offset + length]
        offset += (length + 3) & ~3


def _error_number(payload: bytes) -> int:
    return -int(struct.unpack_from("=i", payload)[0])


def enlarge_buffers(sock: socket.socket, size: int = _BUFFER_BYTES) -> None:
    for forced, capped in (_SO_SNDBUFFORCE, socket.SO_SNDBUF), (_SO_RCVBUFFORCE, socket.SO_RCVBUF):
        try:
            sock.setsockopt(socket.SOL_SOCKET, forced, size)
        except PermissionError:  # in a user namespace
            sock.setsockopt(socket.SOL_SOCKET, capped, size)


class Netlink:
    """A socket in the network namespace of the thread that opens it, subscribed to `groups`."""

    def __init__(self, protocol: int, groups: Sequence[int] = ()) -> None:
        # Set when the kernel marks a dump as interrupted by a change. The caller clears it.
        self.was_interrupted = False
        if sys.platform != "linux":
            raise Unavailable("reading the kernel needs Linux")
        self.socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        try:
            self.socket.bind((0, 0))
            self.socket.setsockopt(_SOL_NETLINK, _NETLINK_CAP_ACK, 1)
            enlarge_buffers(self.socket)
            self.subscribe(groups)
        except OSError:
            self.socket.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.socket.close()

    def subscribe(self, groups: Sequence[int]) -> None:
        for group in groups:
            self.socket.setsockopt(_SOL_NETLINK, _NETLINK_ADD_MEMBERSHIP, group)

    def unsubscribe(self, group: int) -> None:
        self.socket.setsockopt(_SOL_NETLINK, _NETLINK_DROP_MEMBERSHIP, group)

    @property
    def port_id(self) -> int:
        return int(self.socket.getsockname()[0])

    @property
    def largest_write(self) -> int:
        return self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF) - 32

    def request(self, kind: int, flags: int, payload: bytes) -> Iterator[bytes]:
        """Yield the payload of each reply, or raise OSError. The caller must exhaust the iterator."""
        self.socket.send(message(kind, flags if flags & NLM_F_DUMP == NLM_F_DUMP else flags | NLM_F_ACK, payload))
        while True:
            for reply_kind, reply_flags, _, reply in _each_message(self.socket.recv(_READ_BYTES)):
                if reply_flags & _NLM_F_DUMP_INTR:
                    self.was_interrupted = True
                if reply_kind not in (_NLMSG_ERROR, _NLMSG_DONE):
                    yield reply
                elif number := _error_number(reply):
                    raise OSError(number, os.strerror(number))
                else:
                    return

    def write(self, messages: bytes) -> dict[int, int]:
        """Send messages in one call, and return the errno of each that failed, by sequence number.

        The kernel handles them during the call, so there are no acknowledgements to wait for.
        """
        self.socket.send(messages)
        replies = (reply for reply in self.pending() if reply[0] == _NLMSG_ERROR)
        return {sequence: number for _, sequence, payload in replies if (number := _error_number(payload))}

    def pending(self) -> Iterator[tuple[int, int, bytes]]:
        """Yield the type, sequence number and payload of each message that is waiting.

        OSError(ENOBUFS), raised last, means that some were lost.
        """
        overflow = None
        with contextlib.suppress(BlockingIOError):
            while True:
                try:
                    datagram = self.socket.recv(_READ_BYTES, socket.MSG_DONTWAIT)
                    yield from ((kind, sequence, payload) for kind, _, sequence, payload in _each_message(datagram))
                except OSError as error:
                    if error.errno != errno.ENOBUFS:
                        raise
                    overflow = error
        if overflow:
            raise overflow

    def discard_pending(self) -> None:
        while True:
            try:
                self.socket.recv(1, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
