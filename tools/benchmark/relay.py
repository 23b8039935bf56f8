"""The userspace relay beside HAProxy, with one thread in TCP mode, on the same node."""

import multiprocessing
import socket
import statistics
import struct
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmark import measure
from lab import Lab
from lab.network import V4
from lab.proxy import USERSPACE
from support.manifests import endpoint_slice, service
from support.waiting import eventually

_ROUNDS = 3
_HAPROXY = f"""
global
    nbthread 1
    maxconn 4000
listen relay
    mode tcp
    bind :7000
    timeout connect 5s
    timeout client 30s
    timeout server 30s
    server pod {V4.a}:9000
"""


def _serve(listener: socket.socket) -> None:
    """Answers one byte with one, or streams until the client leaves."""
    block = bytes(1 << 20)
    while True:
        with listener.accept()[0] as sock:
            try:
                wants_stream = sock.recv(1) == b"s"
                sock.send(b"!")
                while wants_stream:
                    sock.sendall(block)
                sock.recv(1)
            except OSError:
                continue


def _gigabits(target: tuple[str, int], seconds: float) -> float:
    buffer, total = bytearray(1 << 20), 0
    with socket.create_connection(target) as sock:
        sock.send(b"s")
        started = time.monotonic()
        while time.monotonic() - started < seconds:
            total += sock.recv_into(buffer)
    return total * 8 / seconds / 1e9


def _connections(target: tuple[str, int], seconds: float, pid: int) -> tuple[float, float]:
    """Connections a second, one after another, and the microseconds of processor time that each cost the proxy."""
    started, spent, count = time.monotonic(), _cpu_seconds(pid), 0
    while time.monotonic() - started < seconds:
        with socket.socket() as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # It leaves no TIME_WAIT.
            sock.connect(target)
            sock.send(b"?")
            count += len(sock.recv(1))
    return count / seconds, (_cpu_seconds(pid) - spent) / count * 1e6


def _cpu_seconds(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def relay(seconds: float) -> Iterator[measure.Row]:
    with Lab() as lab:
        server = multiprocessing.get_context("fork").Process(target=_serve, args=(lab.listen("pod-a", V4.a, 9000),))
        server.start()
        lab.callback(server.kill)
        lab.sysctl("ipv4/tcp_tw_reuse", 1)
        vipline = lab.proxy(USERSPACE).start()
        vipline.serve(service("it", "10.96.0.1"), endpoint_slice("it", [V4.a], port=9000))
        (lab.directory / "haproxy.cfg").write_text(_HAPROXY)
        with lab.inside():
            haproxy = subprocess.Popen(["haproxy", "-q", "-f", lab.directory / "haproxy.cfg"])
        lab.callback(haproxy.kill)
        eventually(lambda: ":7000" in lab.sh("ss -ltn"))
        proxies = (("10.96.0.1", 80), vipline.process.pid), ((V4.node, 7000), haproxy.pid)
        with lab.inside("client"):
            rounds = [
                [(_gigabits(target, seconds / 5), *_connections(target, seconds, pid)) for target, pid in proxies]
                for _ in range(_ROUNDS)
            ]
        for index, name in enumerate(("gigabits_per_s", "connections_per_s", "cpu_us_per_connection")):
            ours, theirs = (
                statistics.median(result[index] for result in results) for results in zip(*rounds, strict=True)
            )
            yield {"measure": name, "vipline": ours, "haproxy": theirs, "ratio": ours / theirs}
