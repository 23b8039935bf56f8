"""Who holds a name in the abstract socket namespace. Anybody can take any name there, so the holder must be checked."""

import contextlib
import os
import re
import socket
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vipline.kernel.netlink import NLM_F_DUMP, Netlink, attributes

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_UDIAG_SHOW_NAME = 0x1
_UDIAG_SHOW_UID = 0x40
_UNIX_DIAG_NAME = 0
_UNIX_DIAG_UID = 7
_UNIX_DIAG_REQ = struct.Struct("=B3xIII8x")  # family, states, inode, what to show
_UNIX_DIAG_MSG = struct.Struct("=xB2xI8x")  # type, inode
_EVERY_STATE = 0xFFFFFFFF
_UCRED = struct.Struct("=iII")
_CAP_NET_ADMIN = 12


class Holder(NamedTuple):
    name: bytes
    inode: int
    # None on a kernel without the unix_diag module, where the owner of a socket cannot be told.
    uid: int | None


class Peer(NamedTuple):
    # 0 for a process outside our PID namespace.
    pid: int
    uid: int
    gid: int


def trusted_holders(name: bytes, kind: socket.SocketKind) -> list[Holder]:
    """The sockets of root, of our own user or of a privileged process that hold the name, or a name below it."""
    holders = [holder for holder in _holders(kind) if holder.name == name or holder.name.startswith(name + b"/")]
    trusted = [holder for holder in holders if holder.uid in (None, 0, os.geteuid())]
    if len(trusted) < len(holders):
        privileged = {inode for pid in _pids() if _has_ambient_net_admin(pid) for inode in _socket_inodes(pid)}
        trusted += (holder for holder in holders if holder.inode in privileged and holder not in trusted)
    return trusted


def peer_of(connection: socket.socket) -> Peer:
    return Peer(*_UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size)))


def is_peer_trusted(connection: socket.socket) -> bool:
    pid, uid, _ = peer_of(connection)
    return uid in (0, os.geteuid()) or _has_ambient_net_admin(pid)


def process_with_socket(inode: int) -> tuple[int, str] | None:
    """The id and name of a process that holds this socket, of any family, if one can be seen from here."""
    for pid in _pids():
        if inode in _socket_inodes(pid):
            with contextlib.suppress(OSError):
                return pid, Path(f"/proc/{pid}/comm").read_text(errors="replace").strip()
    return None


def _holders(kind: socket.SocketKind) -> Iterator[Holder]:
    request = _UNIX_DIAG_REQ.pack(socket.AF_UNIX, _EVERY_STATE, 0, _UDIAG_SHOW_NAME | _UDIAG_SHOW_UID)
    try:
        with Netlink(_NETLINK_SOCK_DIAG) as netlink:
            replies = list(netlink.request(_SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, request))
    except OSError:
        listing = Path("/proc/thread-self/net/unix").read_bytes()
        for found in re.finditer(rb"^(?:\S+ +){4}%04X \S+ +([0-9]+) @(.*)$" % kind, listing, re.MULTILINE):
            yield Holder(b"\0" + found[2], int(found[1]), None)
        return
    for reply in replies:
        (found_kind, inode) = _UNIX_DIAG_MSG.unpack_from(reply)
        fields = attributes(reply, _UNIX_DIAG_MSG.size)
        if found_kind == kind and _UNIX_DIAG_NAME in fields:
            uid = struct.unpack("=I", fields[_UNIX_DIAG_UID])[0] if _UNIX_DIAG_UID in fields else None
            yield Holder(fields[_UNIX_DIAG_NAME], inode, uid)


def _pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdecimal())


def _has_ambient_net_admin(pid: int) -> bool:
    """That is how systemd gives a proxy its privilege without making it root.

    Other ways to have the capability prove nothing: anybody gets it in a user namespace of their own, or can hand a
    socket to a set-user-ID program.
    """
    try:
        ambient = re.search(r"^CapAmb:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(errors="replace"), re.MULTILINE)
        has_capability = ambient is not None and bool(int(ambient[1], 16) >> _CAP_NET_ADMIN & 1)
        return has_capability and os.readlink(f"/proc/{pid}/ns/user") == os.readlink("/proc/self/ns/user")
    except OSError:
        return False


def _socket_inodes(pid: int) -> Iterator[int]:
    with contextlib.suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(OSError):
                if found := re.fullmatch(r"socket:\[([0-9]+)\]", os.readlink(descriptor)):
                    yield int(found[1])
