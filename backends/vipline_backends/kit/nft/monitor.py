"""Notifications of other programs' commits to nftables, which include those of iptables-nft."""

import contextlib
import socket
from collections.abc import Callable, Iterator

from vipline.kernel.netlink import NETLINK_NETFILTER, Netlink
from vipline.kernel.nftables.messages import NFT_MSG_NEWGEN, Nftables
from vipline.kernel.socket_filter import BPF_JEQ_K, BPF_LD_W_ABS, Instruction, attach_filter

_NFNLGRP_NFTABLES = 7
_NLMSG_PID_OFFSET = 12
_Test = Callable[[int, bytes], bool]


class Monitor:
    """`concerns_us` is given the type and payload of each notification. Those of `writer` are never seen."""

    def __init__(self, writer: Nftables, concerns_us: _Test, is_our_own: _Test = lambda *_: False) -> None:
        self._writer = writer
        self._concerns_us = concerns_us
        self._is_our_own = is_our_own
        self._notifications = Netlink(NETLINK_NETFILTER, [_NFNLGRP_NFTABLES])
        self._saw_change = self._others_write = False
        _ignore_sender(self._notifications.socket, writer.port_id)

    def close(self) -> None:
        self._notifications.close()

    def reset(self) -> None:
        """Forget earlier notifications. Call it before reading the kernel."""
        self._notifications.discard_pending()
        self._saw_change = self._others_write = False

    def listen(self, is_on: bool) -> None:
        if is_on:
            self._notifications.subscribe([_NFNLGRP_NFTABLES])
        else:
            self._notifications.unsubscribe(_NFNLGRP_NFTABLES)

    @contextlib.contextmanager
    def unsubscribed(self) -> Iterator[None]:
        """Unsubscribe for one large commit of ours, which takes twice as long while any socket is subscribed.

        The generation shows whether another program has committed meanwhile, but not what. That costs a whole read, so
        where others are seen to write, we keep listening.
        """
        generation = self._writer.generation()
        self.saw_changes()
        if self._others_write:
            yield
            return
        self._notifications.unsubscribe(_NFNLGRP_NFTABLES)
        try:
            yield
        finally:
            self._notifications.subscribe([_NFNLGRP_NFTABLES])
        if self._writer.generation() != generation + 1:
            self._saw_change = self._others_write = True

    def saw_changes(self) -> bool:
        """Whether any notification since `reset` has concerned us, or has been lost."""
        self.saw_since_last_call(self._concerns_us)
        return self._saw_change

    def saw_since_last_call(self, matters: _Test) -> bool:
        """Whether any notification since the last call passes this test, or has been lost."""
        found = False
        try:
            for kind, payload in self.notifications():
                self._others_write |= kind != NFT_MSG_NEWGEN and not self._is_our_own(kind, payload)
                self._saw_change = self._saw_change or self._concerns_us(kind, payload)
                found = found or matters(kind, payload)
        except OSError:
            self._saw_change = self._others_write = found = True
        return found

    def notifications(self) -> Iterator[tuple[int, bytes]]:
        """Take the pending notifications. OSError(ENOBUFS), raised last, means that some were lost."""
        return ((kind, payload) for kind, _, payload in self._notifications.pending())


def _ignore_sender(listener: socket.socket, port_id: int) -> None:
    """Drop our own notifications in the kernel, so that a large load neither overflows the socket nor costs CPU."""
    load_sender = Instruction(BPF_LD_W_ABS, _NLMSG_PID_OFFSET)
    # BPF loads every word as big-endian.
    attach_filter(listener, [load_sender, Instruction(BPF_JEQ_K, socket.htonl(port_id), "drop", "accept")])
