"""TCP packets that conntrack handles badly: a segment beyond the window, and a new SYN on an old entry."""

import socket
import struct
import time

import pytest

from lab import traffic
from lab.network import V4
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, NFTABLES, USERSPACE
from support.manifests import endpoint_slice, service, serving
from support.waiting import eventually
from vipline.addresses import pack
from vipline.kernel.packets import with_checksum

pytestmark = pytest.mark.modes(NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY, USERSPACE)
TCP_REPAIR, TCP_REPAIR_QUEUE, TCP_QUEUE_SEQ, TCP_RECV_QUEUE, TCP_SEND_QUEUE = 19, 20, 21, 1, 2


def send_beyond_the_window(lab, host, sock):
    sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)
    numbers = []
    for queue, step in (TCP_SEND_QUEUE, 1 << 29), (TCP_RECV_QUEUE, 0):
        sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR_QUEUE, queue)
        numbers.append((sock.getsockopt(socket.IPPROTO_TCP, TCP_QUEUE_SEQ) + step) % 2**32)
    sock.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, -1)
    (source, source_port), (peer, peer_port) = sock.getsockname()[:2], sock.getpeername()[:2]
    segment = struct.pack("!HHIIBBH4x", source_port, peer_port, *numbers, 0x50, 0x10, 512) + b"late"
    pseudo_header = pack(source) + pack(peer) + struct.pack("!HH", socket.IPPROTO_TCP, len(segment))
    with lab.inside(host), socket.socket(sock.family, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
        raw.bind((source, 0))
        try:
            raw.sendto(with_checksum(segment, 16, pseudo_header), (peer, 0))
        except PermissionError:
            assert host == "node"  # Its own rules have dropped the segment.


def test_a_connection_survives_a_segment_beyond_the_window_from_either_end(lab, mode, at):
    proxy = lab.proxy(mode).start()
    cluster_ip = at.cluster + "1"
    for host, address in ("remote", at.r), ("node", at.node):
        listener = lab.listen(host, address, 8003)
        listener.settimeout(5)
        proxy.serve(service("files", cluster_ip, node_port=30080), endpoint_slice("files", [address], port=8003))
        for origin, *target in ("client", cluster_ip, 80), ("node", cluster_ip, 80), ("outside", at.node, 30080):
            client = lab.enter_context(traffic.dial(lab, origin, *target, "tcp"))
            server = lab.enter_context(listener.accept()[0])
            for sock in client, server:
                sock.settimeout(5)
            for stray in None, (host, server), (origin, client):
                if stray:
                    send_beyond_the_window(lab, *stray)
                client.send(b"?")
                assert server.recv(9) == b"?"
                server.send(b"!")
                assert client.recv(9) == b"!"


@pytest.mark.modes(NFTABLES, USERSPACE)
def test_other_programs_invalid_packets_pass(proxy):
    lab = proxy.lab
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]))
    assert lab.reached("10.96.0.1", times=1) == {V4.r}
    with lab.inside("remote"):
        capture = lab.enter_context(socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP))
    capture.settimeout(5)
    with lab.inside("client"), socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP) as raw:
        for port, flags in (8080, 0x12), (9999, 0x04):  # A SYN-ACK to an endpoint, and a reset to its other port.
            segment = struct.pack("!HH8xBB6x", 777, port, 0x50, flags)
            raw.sendto(segment, (V4.r, 0))
            while capture.recv(100)[20:] != segment:
                pass


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY)
def test_a_client_that_reconnects_from_a_fixed_port_reaches_a_live_endpoint(lab, mode, at):
    proxy = lab.proxy(mode).start()
    cluster_ip = at.cluster + "1"
    proxy.serve(*serving("share", cluster_ip, [at.a]))
    other_connection = lab.flow(cluster_ip, protocol="tcp")
    assert other_connection() == at.a
    with traffic.dial(lab, "client", cluster_ip, 80, "tcp", source_port=806) as first:
        assert traffic.exchange([first])[0].who == at.a
        first.setsockopt(socket.IPPROTO_TCP, TCP_REPAIR, 1)  # It closes without sending anything.
    lab.sh("nft 'table inet gone { chain in { type filter hook input priority 0; tcp sport 806 drop; }; }'", "pod-a")

    def entries():
        return lab.sh(f"conntrack -L -f ipv{4 if at is V4 else 6} -p tcp --sport 806 --state ESTABLISHED")

    second = lab.enter_context(traffic.dial(lab, "client", cluster_ip, 80, "tcp", source_port=806))
    time.sleep(1.2)
    assert at.a in entries()  # The endpoint is still in the Service.
    proxy.serve(*serving("share", cluster_ip, [at.r]))
    eventually(lambda: traffic.exchange([second])[0].who, at.r, seconds=15)
    assert other_connection() == at.a
