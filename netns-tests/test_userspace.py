"""What is particular to the relay."""

import hashlib
import random
import re
import select
import socket
import threading
from pathlib import Path

import pytest

from lab import traffic
from lab.hammer import hammering
from lab.network import V4, V6
from lab.proxy import USERSPACE
from support.manifests import endpoint_slice, service, serving
from support.waiting import eventually

pytestmark = pytest.mark.modes(USERSPACE)


def connected_pair(proxy, at=V4):
    """A client's socket, and the endpoint's end of it."""
    with proxy.lab.listen("pod-a", at.a, 9000) as listener:
        proxy.serve(service("raw", at.cluster + "1"), endpoint_slice("raw", [at.a], port=9000))
        with proxy.lab.inside("client"):
            client = proxy.lab.enter_context(socket.create_connection((at.cluster + "1", 80), 10))
        server = proxy.lab.enter_context(listener.accept()[0])
    server.settimeout(10)
    return client, server


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 20), b""))


def test_a_large_request_is_answered_after_a_half_close(proxy):
    client, server = connected_pair(proxy)
    data = random.Random(1).randbytes(30 << 20)
    sender = threading.Thread(target=lambda: (client.sendall(data), client.shutdown(socket.SHUT_WR)))
    sender.start()
    server.sendall(hashlib.sha256(read_to_end(server)).digest())
    server.close()
    sender.join()
    assert read_to_end(client) == hashlib.sha256(data).digest()


def test_a_receiver_that_stalls_stops_the_sender_and_nobody_else(proxy):
    def resident_kilobytes():
        return int(re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{proxy.process.pid}/status").read_text())[1])

    client, server = connected_pair(proxy)
    proxy.serve(*serving("other", "10.96.0.2", [V4.r]))
    before, sent = resident_kilobytes(), 0
    client.settimeout(0.5)
    with pytest.raises(TimeoutError):  # noqa: PT012
        while sent < 200 << 20:
            sent += client.send(bytes(1 << 20))
    assert resident_kilobytes() - before < 4000
    assert proxy.lab.reached("10.96.0.2") == {V4.r}
    client.close()
    assert len(read_to_end(server)) == sent


def test_a_reset_is_passed_on(proxy):
    client, server = connected_pair(proxy)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1, 0, 0, 0, 0, 0, 0, 0]))
    server.close()
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_urgent_data_arrives_as_urgent_and_the_stream_goes_on(proxy, at):
    client, server = connected_pair(proxy, at)
    for sender, receiver in (client, server), (server, client):
        sender.sendall(b"before")
        sender.send(b"!", socket.MSG_OOB)
        assert select.select([], [], [receiver], 10)[2]
        receiver.settimeout(None)  # With a timeout, Python would first wait for ordinary data.
        assert receiver.recv(1, socket.MSG_OOB) == b"!"
        receiver.settimeout(10)
        sender.sendall(b"after")
        sender.shutdown(socket.SHUT_WR)
        assert read_to_end(receiver) == b"beforeafter"


def test_no_byte_is_lost_among_many_urgent_ones_to_a_slow_receiver(proxy):
    client, server = connected_pair(proxy)
    server.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)
    rng = random.Random(3)
    chunks = [rng.randbytes(rng.choice([1, 1, 2, 5000, 400_000])) for _ in range(200)]

    def send():
        for chunk in chunks:
            client.sendall(chunk, socket.MSG_OOB)
        client.shutdown(socket.SHUT_WR)

    sender = threading.Thread(target=send)
    sender.start()
    sender.join(0.3)
    is_whole = read_to_end(server) == b"".join(chunks)
    sender.join()
    assert is_whole


def test_short_connections_to_one_endpoint_never_use_up_the_nodes_ports(lab, mode):
    lab.sysctl("ipv4/ip_local_port_range", "40000 40099")
    lab.sysctl("ipv4/ip_local_reserved_ports", "40090-40099")
    lab.proxy(mode).start().serve(*serving("four", V4.cluster + "1", [V4.r]), *serving("six", V6.cluster + "1", [V6.r]))
    for at in V4, V6:
        with lab.inside("client"):
            for _ in range(400):
                with socket.create_connection((at.cluster + "1", 80), 10) as sock:
                    sock.send(b"?")
                    assert sock.recv(100).split()[0] == at.r.encode()
                    sock.shutdown(socket.SHUT_WR)  # So the relay is the one that closes first towards the endpoint.
                    assert sock.recv(1) == b""
        assert lab.reached(at.r, 8080, origin="node", times=50) == {at.r}
    assert ":4009" not in lab.sh("ss -Htan state time-wait sport ge 40090")


def test_a_failed_dial_is_tried_on_another_endpoint(proxy):
    refusing, silent = endpoint_slice("web", [V4.a], name="closed", port=9), "10.250.0.1"
    proxy.serve(*serving("web", "10.96.0.1", [V4.r, silent]), refusing)
    sockets = [proxy.lab.enter_context(traffic.dial(proxy.lab, "client", "10.96.0.1", 80, "tcp")) for _ in range(9)]
    assert {answer.who for answer in traffic.exchange(sockets, seconds=20)} == {V4.r}


def test_endpoints_take_turns(proxy):
    proxy.serve(*serving("web", "10.96.0.1", [V4.a, V4.r, V4.s]))
    order = [proxy.lab.reached("10.96.0.1", times=1).pop() for _ in range(6)]
    assert order[:3] == order[3:]
    assert set(order) == {V4.a, V4.r, V4.s}


def test_the_largest_datagram_passes_both_ways_from_the_address_that_was_asked(proxy, at):
    domain, data = socket.AF_INET if at is V4 else socket.AF_INET6, random.Random(2).randbytes(65507)
    proxy.serve(service("raw", at.cluster + "1"), endpoint_slice("raw", [at.a], port=9000))
    with proxy.lab.inside("pod-a"):
        server = socket.socket(domain, socket.SOCK_DGRAM)
    with server, proxy.lab.inside("client"), socket.socket(domain, socket.SOCK_DGRAM) as client:
        server.bind((at.a, 9000))
        server.settimeout(5)
        client.settimeout(5)
        client.sendto(data, (at.cluster + "1", 80))
        server.sendto(*server.recvfrom(65535))
        answer, sender = client.recvfrom(65535)
    assert (answer == data, sender[:2]) == (True, (at.cluster + "1", 80))


def test_an_endpoints_icmp_error_reaches_its_own_client_and_no_other(proxy, at):
    lab = proxy.lab
    closed = service("closed", at.cluster + "1", node_port=30053), endpoint_slice("closed", [at.r], port=9)
    proxy.serve(*closed, *serving("open", at.cluster + "2", [at.r]))
    other_flow = lab.flow(at.cluster + "2")
    for origin, target in (
        ("client", (at.cluster + "1", 80)),
        ("node", (at.cluster + "1", 80)),
        ("outside", (at.node, 30053)),
    ):
        assert other_flow() == at.r
        assert lab.reached(*target, "udp", origin=origin, times=3) == {traffic.REFUSED}
    assert other_flow() == at.r


def test_one_socket_can_ask_two_services(proxy):
    proxy.serve(*serving("one", "10.96.0.1", [V4.r]), *serving("two", "10.96.0.2", [V4.s]))
    with proxy.lab.inside("client"), socket.socket(type=socket.SOCK_DGRAM) as client:
        client.settimeout(5)
        for address, desired in [("10.96.0.1", V4.r), ("10.96.0.2", V4.s)] * 2:
            client.sendto(b"?", (address, 80))
            answer, sender = client.recvfrom(100)
            assert (answer.split()[0].decode(), sender[0]) == (desired, address)


@pytest.mark.flags("--userspace-max-connections=3", "--userspace-max-udp-sessions=3", "--userspace-udp-idle-timeout=3s")
def test_past_the_limits_new_clients_are_refused_and_the_rest_go_on(proxy):
    proxy.serve(*serving("web", "10.96.0.1", [V4.r]))
    for protocol, refusal in ("tcp", traffic.REFUSED), ("udp", traffic.SILENT):
        flows = [proxy.lab.flow("10.96.0.1", 80, protocol) for _ in range(3)]
        assert [flow() for flow in flows] == [V4.r] * 3
        assert proxy.lab.reached("10.96.0.1", 80, protocol, times=2) == {refusal}
        assert [flow() for flow in flows] == [V4.r] * 3
    eventually(lambda: proxy.lab.reached("10.96.0.1", 80, "udp", times=1), {V4.r})  # idle sessions expire


def test_the_relays_own_address_leads_nowhere_and_a_loop_ends_at_once(proxy):
    loop = service("loop", "10.96.0.2"), endpoint_slice("loop", ["10.96.0.2"], port=80)
    proxy.serve(*serving("web", "10.96.0.1", [V4.r], node_port=61001), *loop)
    assert (
        proxy.lab.reached("169.254.86.76", 61002, times=1)
        == proxy.lab.reached("10.96.0.2", times=1)
        == {traffic.REFUSED}
    )


@pytest.mark.flags("--userspace-drain-timeout=20s", "--cleanup-on-exit")
def test_a_stop_drains_and_then_removes_the_steering(proxy):
    assert "connections do not survive a restart" in proxy.log()
    client, server = connected_pair(proxy)
    proxy.process.terminate()
    eventually(lambda: proxy.lab.reached("10.96.0.1", times=1), {traffic.REFUSED})
    server.sendall(b"last words")
    server.close()
    assert read_to_end(client) == b"last words"
    client.close()
    assert proxy.process.wait(10) == 0
    assert "vipline" not in proxy.lab.kernel_state()


def test_kernel_rules_serve_from_a_stop_until_the_next_relay_has_taken_over(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*serving("four", "10.96.0.1", [V4.r]), *serving("six", "fd00:96::1", [V6.r], node_port=30080))
    flows = [lab.flow(at.cluster + "1") for at in (V4, V6)]
    assert [flow() for flow in flows] == [V4.r, V6.r]
    with hammering(lab, "10.96.0.1", ("outside", V6.node, 30080)) as seen:
        proxy.stop()
        assert "vipline-userspace" not in lab.kernel_state()
        assert [flow() for flow in flows] == [V4.r, V6.r]
        opened_meanwhile = lab.flow("10.96.0.1", 80, "tcp")
        assert opened_meanwhile() == V4.r
        proxy.start()
    assert seen == {V4.r, V6.r}
    assert "table ip vipline {" not in lab.kernel_state()
    assert V4.client not in {answer.peer for answer in lab.ask("10.96.0.1")}
    assert opened_meanwhile() == V4.r
    eventually(lambda: [flow() for flow in flows], [V4.r, V6.r])
