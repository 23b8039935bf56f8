"""What sockets cannot show: the headers on the wire, the ICMP reject, and SCTP on a kernel without its sockets."""

import contextlib
import itertools
import socket

import pytest

from lab.network import V4
from lab.proxy import USERSPACE
from support.manifests import endpoint, serving
from support.waiting import SLOWDOWN, eventually

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


@pytest.fixture(scope="module")
def layers():
    from scapy.layers import inet, inet6, sctp

    return inet, inet6, sctp


def send_and_catch(lab, packet, host, protocol, parse, origin="client"):
    """Return the first packet of `protocol` that reaches `host`."""
    domain, ethertype = (socket.AF_INET, 0x0800) if packet.version == 4 else (socket.AF_INET6, 0x86DD)
    with lab.inside(host):
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(ethertype))
    with tap, lab.inside(origin), socket.socket(domain, socket.SOCK_RAW, socket.IPPROTO_RAW) as sender:
        tap.settimeout(2 * SLOWDOWN)
        sender.sendto(bytes(packet), (packet.dst, 0))
        while protocol not in (caught := parse(tap.recv(2000))):
            pass
        return caught


@pytest.mark.beyond(USERSPACE, "carry SCTP", raises=TimeoutError)
def test_sctp_is_translated_with_a_valid_checksum(proxy, at, layers):
    inet, inet6, sctp = layers
    ip = inet.IP if at is V4 else inet6.IPv6
    proxy.serve(*serving("signalling", at.cluster + "1", [at.a], protocols=["SCTP"]))
    init = sctp.SCTPChunkInit(init_tag=7, a_rwnd=1500, n_out_streams=1, n_in_streams=1)
    packet = ip(src=at.client, dst=at.cluster + "1") / sctp.SCTP(sport=5000, dport=80, tag=0) / init
    caught = send_and_catch(proxy.lab, packet, "pod-a", sctp.SCTP, ip)
    assert (caught.src, caught.dst, caught.dport) == (at.client, at.a, 8080)
    assert bytes(caught[sctp.SCTP]) == bytes(sctp.SCTP(sport=5000, dport=8080, tag=0) / init)


@pytest.mark.beyond(USERSPACE, "carry SCTP", raises=TimeoutError)
def test_an_sctp_peer_with_a_fixed_port_keeps_an_unready_pod_and_leaves_one_that_has_gone(proxy, at, layers):
    inet, inet6, sctp = layers
    lab, ip, address = proxy.lab, inet.IP if at is V4 else inet6.IPv6, at.cluster + "2"
    sizes, tags = {"a_rwnd": 1500, "n_out_streams": 1, "n_in_streams": 1}, itertools.count(100)

    def serve(*endpoints):
        proxy.serve(*serving("signalling", address, endpoints, protocols=["SCTP"]))

    def send(port, tag, chunk, host):
        packet = ip(src=at.client, dst=address) / sctp.SCTP(sport=port, dport=80, tag=tag) / chunk
        return send_and_catch(lab, packet, host, sctp.SCTP, ip).dst

    def reply(chunk):
        packet = ip(src=at.a, dst=at.client) / sctp.SCTP(sport=8080, dport=2905, tag=11) / chunk
        assert send_and_catch(lab, packet, "client", sctp.SCTP, ip, origin="pod-a").src == address

    def init_reaches_b(port):
        with contextlib.suppress(TimeoutError):
            return send(port, 0, sctp.SCTPChunkInit(init_tag=next(tags), **sizes), "pod-b") == at.b

    for host in "client", "pod-a", "pod-b":  # Their kernels would answer with an error.
        lab.sh(
            "nft 'table inet mute { chain in { type filter hook input priority 0; meta l4proto 132 drop; }; }'", host
        )
    serve(at.a)
    for port in 2905, 2906:
        send(port, 0, sctp.SCTPChunkInit(init_tag=11, **sizes), "pod-a")
    reply(sctp.SCTPChunkInitAck(init_tag=22, **sizes))
    send(2905, 22, sctp.SCTPChunkCookieEcho(cookie=b"cook"), "pod-a")
    reply(sctp.SCTPChunkCookieAck())
    serve(endpoint(at.a, "unready"), at.b)
    eventually(lambda: init_reaches_b(2906), seconds=8)  # The entry would expire by itself in 10 s.
    assert send(2905, 22, sctp.SCTPChunkData(data=b"data"), "pod-a") == at.a
    serve(at.b)
    eventually(lambda: init_reaches_b(2905), seconds=8)


@pytest.mark.beyond(USERSPACE, "pass on a SYN, since it answers that itself", raises=TimeoutError)
def test_a_pods_syn_changes_only_in_its_destination(proxy, layers):
    inet = layers[0]
    proxy.serve(*serving("web", "10.96.0.1", [V4.a]))
    packet = inet.IP(src=V4.client, dst="10.96.0.1") / inet.TCP(sport=5001, dport=80, seq=1234, flags="S")
    caught = send_and_catch(proxy.lab, packet, "pod-a", inet.TCP, inet.IP)
    assert (caught.src, caught.sport, caught.seq, caught.dst, caught.dport) == (V4.client, 5001, 1234, V4.a, 8080)


def test_a_reject_is_a_reset_for_tcp_and_port_unreachable_for_udp(proxy, at, layers):
    inet, inet6, _ = layers
    ip, icmp, expected = (inet.IP, inet.ICMP, (3, 3)) if at is V4 else (inet6.IPv6, inet6.ICMPv6DestUnreach, (1, 4))
    proxy.serve(*serving("empty", at.cluster + "1", []))
    head = ip(src=at.client, dst=at.cluster + "1")
    reset = send_and_catch(proxy.lab, head / inet.TCP(sport=5002, dport=80, flags="S"), "client", inet.TCP, ip)
    assert (reset.src, reset.sport, "R" in reset[inet.TCP].flags) == (at.cluster + "1", 80, True)
    error = send_and_catch(proxy.lab, head / inet.UDP(sport=5002, dport=80), "client", icmp, ip)[icmp]
    assert (error.type, error.code) == expected


def test_a_smaller_mtu_towards_the_client_is_learnt(lab, mode, layers):
    """The error comes from beyond the node and names the Service's address. It has to reach whoever sends."""
    inet = layers[0]
    lab.proxy(mode).start().serve(
        *serving("web", "10.96.0.1", [V4.a], ingress=["203.0.113.1"], externalTrafficPolicy="Local")
    )
    with lab.inside("outside"):
        tap = lab.enter_context(socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_TCP))
        sender = lab.enter_context(socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW))
    assert lab.flow("203.0.113.1", 80, "tcp", "outside")() == V4.a
    while b"8080" not in (answer := tap.recv(2000)):
        pass
    error = inet.IP(src=V4.outside, dst="203.0.113.1") / inet.ICMP(type=3, code=4, nexthopmtu=1300) / answer
    with lab.inside("node" if mode == USERSPACE else "pod-a"):
        errors = lab.enter_context(socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_ICMP))
    errors.settimeout(2 * SLOWDOWN)
    sender.sendto(bytes(error), ("203.0.113.1", 0))
    assert inet.IP(errors.recv(2000)).nexthopmtu == 1300
