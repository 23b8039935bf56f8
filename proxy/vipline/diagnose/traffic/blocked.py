"""The connections that our rules drop or reject. They never enter conntrack, so a packet capture finds them.

The capture sees packets as they arrive, before netfilter. It does not see those of the node's own programs.
"""

import socket
import struct
from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from ipaddress import ip_address
from typing import Literal, NamedTuple

from vipline.addresses import unpack
from vipline.diagnose.traffic.frontends import FrontendMatcher
from vipline.kernel import socket_filter as bpf
from vipline.kernel.netlink import enlarge_buffers
from vipline.kernel.routing import Router
from vipline.kernel.socket_filter import Instruction
from vipline.model import PROTOCOL_NAMES, Block, Frontend, FrontendKey, Kind, Origin, Protocol
from vipline.report.explain import origin_of
from vipline.resolve.unowned import outcome_without_frontend

_ETH_P_ALL = 0x0003
_ETH_P_IP = 0x0800
_ETH_P_IPV6 = 0x86DD
_SYN = 0x02
_ACK = 0x10
_IP_OFFSET = 0x1FFF
_SNAP_LENGTH = 80
# A filter can jump over 255 instructions at most. With more ports than this, it passes all UDP.
_MAX_FILTERED_PORTS = 200
_MAX_PACKETS_PER_READ = 20_000
_MAX_CONNECTIONS = 50_000
_PORTS = struct.Struct("!HH")

Cause = Literal["no-endpoints", "local-policy", "source-range", "no-such-port"]


class Blocked(NamedTuple):
    client: str
    service: str
    destination: str
    action: Block
    cause: Cause
    reason: str


def can_block(frontend: Frontend) -> bool:
    return frontend.allowed_sources is not None or any(isinstance(frontend.outcome(origin), Block) for origin in Origin)


def local_policy_of(frontend: Frontend) -> str:
    return f"{'internal' if frontend.kind is Kind.CLUSTER_IP else 'external'}TrafficPolicy: Local"


def _first_packets(udp_ports: Collection[int]) -> list[Instruction | str]:
    """A filter for arriving TCP SYNs, and for datagrams to these ports. X holds the length of the IP header."""
    udp_tests = [Instruction(bpf.BPF_JEQ_K, port, if_true="accept") for port in udp_ports]
    if len(udp_tests) > _MAX_FILTERED_PORTS:
        udp_tests = [Instruction(bpf.BPF_JEQ_K, 0, if_false="accept")]
    return [
        Instruction(bpf.BPF_LD_W_ABS, bpf.SKF_AD_PKTTYPE),
        Instruction(bpf.BPF_JEQ_K, socket.PACKET_OUTGOING, if_true="drop"),
        Instruction(bpf.BPF_LD_W_ABS, bpf.SKF_AD_PROTOCOL),
        Instruction(bpf.BPF_JEQ_K, _ETH_P_IPV6, if_true="ipv6"),
        Instruction(bpf.BPF_JEQ_K, _ETH_P_IP, if_false="drop"),
        Instruction(bpf.BPF_LD_H_ABS, 6),
        Instruction(bpf.BPF_JSET_K, _IP_OFFSET, if_true="drop"),
        Instruction(bpf.BPF_LDX_B_MSH, 0),
        Instruction(bpf.BPF_LD_B_ABS, 9),
        Instruction(bpf.BPF_JEQ_K, socket.IPPROTO_TCP, if_true="tcp", if_false="not tcp"),
        "ipv6",
        Instruction(bpf.BPF_LDX_IMM, 40),
        Instruction(bpf.BPF_LD_B_ABS, 6),
        Instruction(bpf.BPF_JEQ_K, socket.IPPROTO_TCP, if_false="not tcp"),
        "tcp",
        Instruction(bpf.BPF_LD_B_IND, 13),
        Instruction(bpf.BPF_AND_K, _SYN | _ACK),
        Instruction(bpf.BPF_JEQ_K, _SYN, if_true="accept", if_false="drop"),
        "not tcp",
        Instruction(bpf.BPF_JEQ_K, socket.IPPROTO_UDP, if_false="drop"),
        Instruction(bpf.BPF_LD_H_IND, 2),
        *udp_tests,
    ]


class BlockedCapture:
    """Needs CAP_NET_RAW. `counts` has connections: a retransmitted SYN counts once."""

    def __init__(self, matcher: FrontendMatcher, router: Router) -> None:
        self.counts: Counter[Blocked] = Counter()
        self.has_overflowed = False
        self._matcher = matcher
        self._router = router
        self._seen: set[bytes] = set()
        self._classify = lru_cache(4096)(self._why_blocked)
        self._cluster_ips = {
            frontend.key.address: frontend.service for frontend in matcher.frontends if frontend.kind is Kind.CLUSTER_IP
        }
        udp_ports = {
            frontend.key.port
            for frontend in matcher.frontends
            if frontend.key.protocol == "udp" and can_block(frontend)
        }
        self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_ETH_P_ALL))
        self._socket.setblocking(False)
        bpf.attach_filter(self._socket, _first_packets(udp_ports), _SNAP_LENGTH)
        # Discard what arrived before the filter was in place.
        for _ in range(_MAX_PACKETS_PER_READ):
            try:
                self._socket.recv(1)
            except BlockingIOError:
                break
        enlarge_buffers(self._socket)

    def close(self) -> None:
        self._socket.close()

    def read(self) -> None:
        """Count the packets since the last read. Never blocks."""
        for _ in range(_MAX_PACKETS_PER_READ):
            try:
                packet, (_, ethertype, packet_type, *_) = self._socket.recvfrom(_SNAP_LENGTH)
            except BlockingIOError:
                return
            self._count(packet, ethertype, packet_type)
        self.has_overflowed = True

    def _count(self, packet: bytes, ethertype: int, packet_type: int) -> None:
        if ethertype == _ETH_P_IP:
            number = packet[9]
            addresses = packet[12:20]
            offset = 4 * (packet[0] & 15)
        else:
            number = packet[6]
            addresses = packet[8:40]
            offset = 40
        ports = packet[offset : offset + _PORTS.size]
        half = len(addresses) // 2
        is_for_host = packet_type != socket.PACKET_OTHERHOST
        port = _PORTS.unpack(ports)[1]
        blocked = self._classify(addresses[:half], addresses[half:], PROTOCOL_NAMES[number], port, is_for_host)
        connection = bytes([number]) + addresses + ports
        if blocked is None or connection in self._seen:
            return
        if len(self._seen) < _MAX_CONNECTIONS:
            self._seen.add(connection)
            self.counts[blocked] += 1
        else:
            self.has_overflowed = True

    def _why_blocked(
        self, source: bytes, address: bytes, protocol: Protocol, port: int, is_for_host: bool
    ) -> Blocked | None:
        ruleset = self._matcher.ruleset
        destination = FrontendKey(unpack(address), protocol, port)
        frontend = self._matcher.match(destination)
        if not (can_block(frontend) if frontend else destination.address in self._cluster_ips):
            return None
        client = unpack(source)
        route = self._router.towards(client)
        rules = ruleset.families[destination.family]
        origin = origin_of(rules, client, self._matcher.host_addresses, route and route.interface)
        # A bridge's port shows a Pod's packet with the bridge's MAC address. Other such packets are other nodes'.
        if not is_for_host and origin is not Origin.POD:
            return None
        if frontend is None:
            action, _ = outcome_without_frontend(ruleset, destination, self._matcher.host_addresses)
            if action is None or destination in ruleset.frontends:
                return None
            service = self._cluster_ips[destination.address]
            return Blocked(client, service, str(destination), action, "no-such-port", "the Service has no such port")
        who = client, frontend.service, frontend.label
        allowed = frontend.allowed_sources
        if allowed is not None and not any(ip_address(client) in network for network in allowed):
            return Blocked(*who, Block.DROP, "source-range", "outside loadBalancerSourceRanges")
        outcome = frontend.outcome(origin)
        if outcome is Block.DROP:
            reason = f"{local_policy_of(frontend)}, and no endpoint on this node"
            return Blocked(*who, Block.DROP, "local-policy", reason)
        return Blocked(*who, Block.REJECT, "no-endpoints", "no ready endpoint") if outcome is Block.REJECT else None
