"""How connections fare: an entry's details, and conntrack's events for new and failed connections.

With the default `nf_conntrack_events=2`, the kernel reports only on connections that start while somebody listens.
"""

import errno
import socket
from collections.abc import Iterator
from itertools import islice
from typing import Literal, NamedTuple

from vipline.kernel import socket_filter as bpf
from vipline.kernel.conntrack.entries import (
    CTA_PROTOINFO,
    CTA_STATUS,
    CTA_TIMEOUT,
    IPS_SEEN_REPLY,
    NFGENMSG,
    flow_of,
    protocol_of,
)
from vipline.kernel.netlink import NETLINK_NETFILTER, NLMSGHDR, Netlink, attributes
from vipline.kernel.socket_filter import Instruction

_NFNLGRP_CONNTRACK_NEW = 1
_NFNLGRP_CONNTRACK_UPDATE = 2
_NFNLGRP_CONNTRACK_DESTROY = 3
_IPCTNL_MSG_CT_DELETE = 0x102
_CTA_PROTOINFO_TCP = 1
_CTA_PROTOINFO_TCP_FLAGS_ORIGINAL = 4
_IP_CT_TCP_FLAG_CLOSE_INIT = 0x04
_TCP_CONNTRACK_CLOSE = 8
# More than a full socket buffer holds, so a read that reaches it is not keeping up.
_MAX_EVENTS_PER_READ = 50_000

FailureReason = Literal["refused", "unanswered", "reset"]


def _find_attribute(kind: int) -> list[Instruction]:
    """Filter instructions that put the attribute's offset in X, or drop a message without it."""
    return [
        Instruction(bpf.BPF_LD_IMM, NLMSGHDR.size + NFGENMSG.size),
        Instruction(bpf.BPF_LDX_IMM, kind),
        Instruction(bpf.BPF_LD_W_ABS, bpf.SKF_AD_NLATTR),
        Instruction(bpf.BPF_JEQ_K, 0, if_true="drop"),
        Instruction(bpf.BPF_TAX),
    ]


# Passes entries with no reply, and those that a reset has closed. Successful connections never leave the kernel.
_FAILURES_ONLY = [
    *_find_attribute(CTA_STATUS),
    Instruction(bpf.BPF_LD_B_IND, 7),
    Instruction(bpf.BPF_JSET_K, IPS_SEEN_REPLY, if_false="accept"),
    *_find_attribute(CTA_PROTOINFO),
    Instruction(bpf.BPF_LD_B_IND, 12),
    Instruction(bpf.BPF_JEQ_K, _TCP_CONNTRACK_CLOSE, if_true="accept"),
]


class TcpDetails(NamedTuple):
    seconds_to_expiry: int
    client_closed_first: bool


def tcp_details_of(entry: bytes) -> TcpDetails:
    fields = attributes(entry, NFGENMSG.size)
    tcp = attributes(attributes(fields.get(CTA_PROTOINFO, b"")).get(_CTA_PROTOINFO_TCP, b""))
    flags = tcp.get(_CTA_PROTOINFO_TCP_FLAGS_ORIGINAL, b"\0")[0]
    return TcpDetails(int.from_bytes(fields.get(CTA_TIMEOUT, b"")), bool(flags & _IP_CT_TCP_FLAG_CLOSE_INIT))


class _Events:
    def __init__(self, *groups: int) -> None:
        self._netlink = Netlink(NETLINK_NETFILTER, groups)
        # Set once events have been lost, because they came faster than they were read.
        self.has_overflowed = False

    def fileno(self) -> int:
        return self._netlink.socket.fileno()

    def close(self) -> None:
        self._netlink.close()

    def _pending(self) -> Iterator[tuple[int, bytes]]:
        count = 0
        try:
            for kind, _, entry in islice(self._netlink.pending(), _MAX_EVENTS_PER_READ):
                count += 1
                yield kind, entry
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            self.has_overflowed = True
        self.has_overflowed |= count == _MAX_EVENTS_PER_READ


class NewConnections(_Events):
    def __init__(self) -> None:
        super().__init__(_NFNLGRP_CONNTRACK_NEW)

    def read(self) -> Iterator[bytes]:
        """The entries created since the last read. Never blocks."""
        return (entry for _, entry in self._pending())


class FailedConnections(_Events):
    """TCP only. An unanswered SYN is reported when its entry is deleted: by a retry, or when it expires."""

    def __init__(self) -> None:
        super().__init__(_NFNLGRP_CONNTRACK_UPDATE, _NFNLGRP_CONNTRACK_DESTROY)
        bpf.attach_filter(self._netlink.socket, _FAILURES_ONLY)

    def read(self) -> Iterator[tuple[FailureReason, bytes]]:
        """The failures since the last read. Never blocks."""
        for kind, entry in self._pending():
            if protocol_of(entry) != socket.IPPROTO_TCP:
                continue
            flow = flow_of(entry)
            if kind != _IPCTNL_MSG_CT_DELETE:
                if flow.is_answered and flow.state == "CLOSE":
                    yield "reset", entry
            elif not flow.is_answered:
                # A reset that answers a SYN deletes the entry at once. Before Linux 5.11, the event has no state.
                yield "unanswered" if flow.state == "SYN_SENT" else "refused", entry
