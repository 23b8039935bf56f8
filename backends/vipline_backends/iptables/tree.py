"""The dispatch tree, which leads a packet to the one small chain, or leaf, that can hold its frontend.

It branches on an address's lowest bits, not on its prefix. ClusterIPs are drawn at random from a large range,
so prefixes would give nearly each its own leaf, and chains are what iptables is slow to load.

Every step is a goto. So a packet that leaves a leaf goes on after the rule that jumped to the root.
"""

from functools import cache
from typing import NamedTuple

from vipline.addresses import Family, pack
from vipline.model import FrontendKey, Protocol
from vipline_backends.iptables.syntax import PREFIX, masked, top_bit

ADDRESSES = f"{PREFIX}IP"
NODE_PORTS = f"{PREFIX}PORT"
_ADDRESS_BITS = (4, 7, 10)
_PORT_SPANS = (256, 16)


class Branch(NamedTuple):
    parent: str
    rule: str
    child: str


# A path leads from a root to a leaf.
Path = tuple[Branch, ...]


def path_to(key: FrontendKey) -> Path:
    if key.is_node_port:
        return _port_path(key.protocol, key.port - key.port % _PORT_SPANS[-1])
    packed = pack(key.address)
    return _address_path(key.family, packed[0] >= 0x80, int.from_bytes(packed[-2:]) % (1 << _ADDRESS_BITS[-1]))


@cache
def _address_path(family: Family, is_high: bool, low_bits: int) -> Path:
    """A mask has to include the top bit, so the addresses in which that is set have a subtree of their own."""
    path = []
    parent = ADDRESSES
    top = top_bit(family)
    for digits, bits in enumerate(_ADDRESS_BITS, 1):
        mask = (1 << bits) - 1
        child = f"{ADDRESSES}-{'H' * is_high}{low_bits & mask:0{digits}x}"
        test = masked(family, top * is_high | low_bits & mask, top | mask)
        path.append(Branch(parent, f"-d {test} -g {child}", child))
        parent = child
    return tuple(path)


@cache
def _port_path(protocol: Protocol, port: int) -> Path:
    path = []
    parent = NODE_PORTS
    for span in _PORT_SPANS:
        first = port - port % span
        child = f"{NODE_PORTS}-{protocol}-{first}+{span}"
        path.append(Branch(parent, f"-p {protocol} -m {protocol} --dport {first}:{first + span - 1} -g {child}", child))
        parent = child
    return tuple(path)
