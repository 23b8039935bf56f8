"""The shell commands that set up the network between the nodes. Pods get theirs from the bridge plug-in."""

import ipaddress

from testbed import CONTROL_ADDRESS, CONTROL_ADDRESS_6, HAS_VXLAN, NODES, in_each_family

POD_MTU = 1450 if HAS_VXLAN else 1500
_GATEWAYS = in_each_family(CONTROL_ADDRESS, CONTROL_ADDRESS_6)
_SYSCTLS = (
    *in_each_family("net.ipv4.ip_forward", "net.ipv6.conf.all.forwarding"),
    *in_each_family("net.bridge.bridge-nf-call-iptables", "net.bridge.bridge-nf-call-ip6tables"),
)


def of_control_plane():
    lines = ["ip link set lo up", "ip link add lan up type bridge", *_addresses(_GATEWAYS, "lan")]
    return "\n".join([*lines, *_direct_routes(NODES)])


def of_node(node):
    others = [other for other in NODES if other != node]
    lines = ["ip link set lo up", "ip link set eth0 up", *_addresses(node.addresses, "eth0")]
    lines += [f"ip route add default via {gateway}" for gateway in _GATEWAYS]
    lines += [f"sysctl --write {sysctl}=1" for sysctl in _SYSCTLS]
    return "\n".join([*lines, *(_tunnel(node, others) if HAS_VXLAN else _direct_routes(others))])


def _addresses(addresses, device):
    return [f"ip address add {address}{'/64 nodad' if ':' in address else '/24'} dev {device}" for address in addresses]


def _direct_routes(nodes):
    for node in nodes:
        for pods, address in zip(node.pod_ranges, node.addresses, strict=True):
            yield f"ip route add {pods} via {address}"


def _tunnel(node, others):
    """Each end has the first address of its node's Pod range."""
    yield f"ip link add tunnel address {_mac(node)} up type vxlan id 1 dstport 8472 local {node.address} dev eth0"
    for pods in node.pod_ranges:
        yield f"ip address add {_first(pods)}{' nodad' if ':' in pods else ''} dev tunnel"
    for other in others:
        yield f"bridge fdb add {_mac(other)} dev tunnel dst {other.address}"
        for pods in other.pod_ranges:
            yield f"ip neighbour add {_first(pods)} lladdr {_mac(other)} dev tunnel"
            yield f"ip route add {pods} via {_first(pods)} dev tunnel onlink"


def _first(pod_range):
    return ipaddress.ip_network(pod_range).network_address


def _mac(node):
    return f"02:00:00:00:00:{NODES.index(node) + 1:02x}"
