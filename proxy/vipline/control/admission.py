"""Who may use the control socket: a process with CAP_NET_ADMIN in the network namespace, or in the same container.

Being root proves nothing, since any Pod on the host's network can be. And a proxy in a Pod cannot see the host's
processes in /proc. So a command hands over a socket in TCP_REPAIR mode, which the kernel grants for that capability
alone.
"""

import contextlib
import fcntl
import os
import socket

from vipline.kernel import netns
from vipline.kernel.unix_sockets import peer_of

_TCP_REPAIR = 19
_SIOCGSKNS = 0x894C
_PROOF_SECONDS = 5.0


def send_proof(connection: socket.socket, namespace: str) -> None:
    """The command's side. Without the capability it sends a plain socket, so that a refusal comes at once."""
    with netns.inside(namespace):
        proof = socket.socket()
    # A proxy that needs no proof may already have answered, and closed.
    with proof, contextlib.suppress(ConnectionError):
        with contextlib.suppress(PermissionError):
            proof.setsockopt(socket.IPPROTO_TCP, _TCP_REPAIR, 1)
        socket.send_fds(connection, [b"\n"], [proof.fileno()])


def is_in_our_container(client: socket.socket) -> bool:
    peer = peer_of(client)
    try:
        return peer.uid in (0, os.geteuid()) and os.path.samefile(f"/proc/{peer.pid}/ns/mnt", "/proc/self/ns/mnt")
    except OSError:
        return False


async def proves_net_admin(client: socket.socket) -> bool:
    """Raises OSError if the client sends nothing in time, or something that is no socket."""
    import asyncio  # Imported late: commands import this module too, and would start a tenth slower.

    loop = asyncio.get_running_loop()
    readable = asyncio.Event()
    loop.add_reader(client.fileno(), readable.set)
    try:
        async with asyncio.timeout(_PROOF_SECONDS):
            await readable.wait()
    finally:
        loop.remove_reader(client.fileno())
    descriptors = socket.recv_fds(client, 1, 1)[1]
    try:
        return len(descriptors) == 1 and _is_proof(descriptors[0], client)
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _is_proof(descriptor: int, client: socket.socket) -> bool:
    with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as proof:
        kind = [proof.getsockopt(socket.SOL_SOCKET, option) for option in (socket.SO_DOMAIN, socket.SO_PROTOCOL)]
        return (
            kind == [socket.AF_INET, socket.IPPROTO_TCP]
            and proof.getsockopt(socket.IPPROTO_TCP, _TCP_REPAIR) == 1
            # Anybody has the capability in a namespace of their own.
            and _namespace_of(proof) == _namespace_of(client)
        )


def _namespace_of(sock: socket.socket) -> int:
    with open(fcntl.ioctl(sock, _SIOCGSKNS)) as namespace:
        return os.fstat(namespace.fileno()).st_ino
