"""Hearing of other programs' changes to nftables, which holds the rules of iptables-nft too."""

import contextlib
import ctypes
import socket
import struct
from collections.abc import Callable, Iterator

from vipline.kernel.netlink import NETLINK_NETFILTER, Netlink, attributes

_NFNLGRP_NFTABLES = 7
_GET_GENERATION, _NFTA_GEN_ID = 0xA10, 1
_SO_ATTACH_FILTER = 26


class Monitor:
    """`concerns_us` is given the type and payload of each notification. Those of `writer` are never seen."""

    def __init__(self, writer: Netlink, concerns_us: Callable[[int, bytes], bool]) -> None:
        self._writer, self._concerns_us = writer, concerns_us
        self._notifications = Netlink(NETLINK_NETFILTER, [_NFNLGRP_NFTABLES])
        self._is_suspicious = False
        _ignore_sender(self._notifications.socket, writer.port_id)

    def close(self) -> None:
        self._notifications.close()

    def reset(self) -> None:
        """Call it before reading the kernel."""
        self._notifications.discard_pending()
        self._is_suspicious = False

    def heard_of_changes(self) -> bool:
        try:
            for kind, _, payload in self._notifications.pending():
                self._is_suspicious = self._is_suspicious or self._concerns_us(kind, payload)
        except OSError:
            self._is_suspicious = True  # some were lost
        return self._is_suspicious

    @contextlib.contextmanager
    def writing(self, commits: int = 1) -> Iterator[None]:
        """For writes through a socket that is not ours to know. The kernel's count of commits tells them apart."""
        before = self._generation()
        self.heard_of_changes()
        yield
        self._notifications.discard_pending()
        if self._generation() != before + commits:
            self._is_suspicious = True

    def _generation(self) -> int:
        (reply,) = self._writer.request(_GET_GENERATION, 0, bytes(4))
        return int.from_bytes(attributes(reply, 4)[_NFTA_GEN_ID])


def _ignore_sender(listener: socket.socket, port_id: int) -> None:
    """Filtered in the kernel, the echo of a large load neither overflows the socket nor costs us any time."""
    load_word, jump_if_equal, keep_bytes = 0x20, 0x15, 0x06
    steps = [
        (load_word, 0, 0, 12),  # the header's port id, which the filter reads as big-endian
        (jump_if_equal, 0, 1, socket.htonl(port_id)),
        (keep_bytes, 0, 0, 0),
        (keep_bytes, 0, 0, 0xFFFFFFFF),
    ]
    program = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in steps))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, struct.pack("HP", len(steps), ctypes.addressof(program)))
