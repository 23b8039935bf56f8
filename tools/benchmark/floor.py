"""The least that a start can cost in Python: decode the two lists, pack their elements, and commit them.

Run it as a script with the two files, in a network namespace that has `TABLE`. It has no policy and no checks.
"""

import contextlib
import socket
import struct
import sys
from pathlib import Path

import msgspec

TABLE = """table ip floor {
    set addresses { type ipv4_addr; }
    map frontends { type ipv4_addr . inet_proto . inet_service : mark; }
    map endpoints { type ipv4_addr . inet_proto . inet_service . mark : ipv4_addr . inet_service; }
}"""
_NETLINK_NETFILTER = 12
_SO_SNDBUFFORCE = 32
_NFNL_MSG_BATCH_BEGIN, _NFNL_MSG_BATCH_END, _NFT_MSG_NEWSETELEM = 0x10, 0x11, 0xA0C
_NLM_F_REQUEST, _NLM_F_CREATE = 0x1, 0x400
_ELEMENTS_PER_MESSAGE = 1000
_MESSAGES_PER_BATCH = 5


class Port(msgspec.Struct, gc=False):
    port: int


class Spec(msgspec.Struct, gc=False):
    cluster_ip: str = msgspec.field(name="clusterIP")
    ports: list[Port]


class Endpoint(msgspec.Struct, gc=False):
    addresses: list[str]


class Item(msgspec.Struct, gc=False):
    spec: Spec | None = None
    ports: list[Port] = []
    endpoints: list[Endpoint] = []


class Page(msgspec.Struct):
    items: list[Item]


def _attribute(kind: int, data: bytes) -> bytes:
    return struct.pack("=HH", 4 + len(data), kind) + data + bytes(-len(data) % 4)


def _message(kind: int, flags: int, payload: bytes) -> bytes:
    return struct.pack("=IHHII", 16 + len(payload), kind, _NLM_F_REQUEST | flags, 0, 0) + payload


def _headers(key_size: int, value_size: int) -> tuple[bytes, bytes]:
    """What comes before an element's key, and between its key and its value."""
    value = _attribute(2, _attribute(1, bytes(value_size))) if value_size else b""
    return _attribute(1, _attribute(1, _attribute(1, bytes(key_size))) + value)[:12], value[:8]


def _elements(services: list[Item], slices: list[Item]) -> dict[str, list[bytes]]:
    """Each Service has one port and one slice, and both lists are in the same order."""
    addresses, frontends, endpoints = [], [], []
    address_head, _ = _headers(4, 0)
    frontend_head, frontend_middle = _headers(12, 4)
    endpoint_head, endpoint_middle = _headers(16, 8)
    for service, endpoint_slice in zip(services, slices, strict=True):
        address = socket.inet_aton(service.spec.cluster_ip)
        key = address + struct.pack("!B3xH2x", socket.IPPROTO_TCP, service.spec.ports[0].port)
        port = struct.pack("!H2x", endpoint_slice.ports[0].port)
        addresses.append(address_head + address)
        frontends.append(frontend_head + key + frontend_middle + bytes(4))
        for slot, endpoint in enumerate(endpoint_slice.endpoints):
            target = socket.inet_aton(endpoint.addresses[0])
            endpoints.append(endpoint_head + key + slot.to_bytes(4) + endpoint_middle + target + port)
    return {"addresses": addresses, "frontends": frontends, "endpoints": endpoints}


def main() -> None:
    services, slices = (msgspec.json.decode(Path(path).read_bytes(), type=Page).items for path in sys.argv[1:])
    batch_header = struct.pack("!BBH", 0, 0, _NFT_MSG_NEWSETELEM >> 8)
    begin, end = (_message(kind, 0, batch_header) for kind in (_NFNL_MSG_BATCH_BEGIN, _NFNL_MSG_BATCH_END))
    messages = []
    table = struct.pack("!BBH", socket.AF_INET, 0, 0) + _attribute(1, b"floor\0")
    for name, elements in _elements(services, slices).items():
        head = table + _attribute(2, f"{name}\0".encode())
        for start in range(0, len(elements), _ELEMENTS_PER_MESSAGE):
            listed = _attribute(3, b"".join(elements[start : start + _ELEMENTS_PER_MESSAGE]))
            messages.append(_message(_NFT_MSG_NEWSETELEM, _NLM_F_CREATE, head + listed))
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, _NETLINK_NETFILTER) as netlink:
        netlink.setsockopt(socket.SOL_SOCKET, _SO_SNDBUFFORCE, 1 << 20)
        for start in range(0, len(messages), _MESSAGES_PER_BATCH):
            netlink.send(b"".join([begin, *messages[start : start + _MESSAGES_PER_BATCH], end]))
        with contextlib.suppress(BlockingIOError):  # The kernel answers only with errors.
            sys.exit(f"the kernel refused the batch: {netlink.recv(20).hex()}")


if __name__ == "__main__":
    main()
