"""The dispatch tree, which leads a packet to the one small chain that can hold its frontend.

It branches on an address's lowest bits, not on its prefix. ClusterIPs are drawn at random from a large range,
so prefixes would give nearly each its own leaf, and chains are what iptables is slow to load.
"""

from functools import cache
from typing import NamedTuple

from vipline.addresses import Family, pack
from vipline.model import FrontendKey, Protocol
from vipline_backends.iptables.syntax import PREFIX, masked

ADDRESSES, NODE_PORTS = f"{PREFIX}IP", f"{PREFIX}PORT"
_ADDRESS_BITS = (4, 7, 10)
_PORT_SPANS = (256, 16)


class Branch(NamedTuple):
    parent: str
    rule: str
    child: str


# From a root to a leaf.
Path = tuple[Branch, ...]


def path_to(key: FrontendKey) -> Path:
    if key.is_node_port:
        return _port_path(key.protocol, key.port - key.port % _PORT_SPANS[-1])
    return _address_path(key.family, int.from_bytes(pack(key.address)[-2:]) % (1 << _ADDRESS_BITS[-1]))


@cache
def _address_path(family: Family, low_bits: int) -> Path:
    path, parent = [], ADDRESSES
    for digits, bits in enumerate(_ADDRESS_BITS, 1):
        mask = (1 << bits) - 1
        child = f"{ADDRESSES}-{low_bits & mask:0{digits}x}"
        path.append(Branch(parent, f"-d {masked(family, low_bits & mask, mask)} -g {child}", child))
        parent = child
    return tuple(path)


@cache
def _port_path(protocol: Protocol, port: int) -> Path:
    path, parent = [], NODE_PORTS
    for span in _PORT_SPANS:
        first = port - port % span
        child = f"{NODE_PORTS}-{protocol}-{first}+{span}"
        path.append(Branch(parent, f"-p {protocol} -m {protocol} --dport {first}:{first + span - 1} -g {child}", child))
        parent = child
    return tuple(path)
