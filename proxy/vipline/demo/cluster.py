"""A node, which is the current network namespace, and Pods around it."""

import contextlib
import socket
import subprocess
import threading
import time
from collections import Counter
from typing import Any

from pyroute2 import IPRoute
from pyroute2.netns import create as create_namespace

from vipline.kernel import netns
from vipline.kernel.sysctl import set_sysctl

POD_RANGE, SERVICE_ADDRESS = "10.244.0.0/16", "10.96.0.10"
PODS = {"web-1": "10.244.0.11", "web-2": "10.244.0.12", "web-canary": "10.244.0.13"}
_CLIENT, _GATEWAY, _POD_PORT = "10.244.0.20", "10.244.0.1", 8080
_DNS_PORT = 53
_listeners: dict[str, socket.socket] = {}


def build() -> None:
    subprocess.run(["mount", "-t", "tmpfs", "demo", "/run"], check=True)
    set_sysctl("net.ipv4.ip_forward", 1)
    with IPRoute() as node:
        node.link("set", ifname="lo", state="up")
        for name, address in {**PODS, "client": _CLIENT}.items():
            create_namespace(f"/run/netns/{name}")
            with open(f"/run/netns/{name}") as there:
                node.link("add", ifname=name, kind="veth", peer={"ifname": "eth0", "net_ns_fd": there.fileno()})
            _connect(node, name, _GATEWAY, address)
            with netns.inside(name), IPRoute() as pod:
                _connect(pod, "eth0", address, _GATEWAY)
                pod.route("add", dst="default", gateway=_GATEWAY)
    for name in PODS:
        with netns.inside(name):
            name_server = socket.socket(type=socket.SOCK_DGRAM)
            name_server.bind(("", _DNS_PORT))
        threading.Thread(target=_answer_queries, args=(name_server,), daemon=True).start()
        _start_server(name)


def _start_server(name: str) -> None:
    with netns.inside(name):
        _listeners[name] = socket.create_server(("", _POD_PORT))
    threading.Thread(target=_answer_with, args=(name, _listeners[name]), daemon=True).start()


def _stop_server(name: str) -> None:
    with _listeners.pop(name) as listener:
        listener.shutdown(socket.SHUT_RDWR)


def _connect(iproute: IPRoute, interface: str, address: str, peer: str) -> None:
    index = socket.if_nametoindex(interface)
    iproute.link("set", index=index, state="up")
    iproute.addr("add", index=index, local=address, address=peer, prefixlen=32)


def _answer_with(name: str, listener: socket.socket) -> None:
    def converse(client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            while client.recv(64):
                client.sendall(name.encode())

    with contextlib.suppress(OSError):  # The server has been stopped.
        while True:
            threading.Thread(target=converse, args=(listener.accept()[0],), daemon=True).start()


def _answer_queries(server: socket.socket) -> None:
    while True:
        server.sendto(*server.recvfrom(512))


def disconnect(name: str) -> None:
    """The Pod falls silent, as it does when its node dies."""
    with netns.inside(name), IPRoute() as pod:
        pod.addr("del", index=socket.if_nametoindex("eth0"), local=PODS[name], address=_GATEWAY, prefixlen=32)


def request(times: int) -> Counter[str]:
    """Who answered. A connection that takes more than ten seconds has "failed"."""
    answers: Counter[str] = Counter()
    with netns.inside("client"):
        for _ in range(times):
            try:
                with socket.create_connection((SERVICE_ADDRESS, 80), timeout=10) as connection:
                    answers[_ask(connection)] += 1
            except OSError:
                answers["failed"] += 1
    return answers


def _ask(connection: socket.socket) -> str:
    connection.sendall(b"?")
    return connection.recv(64).decode()


def request_during_rollout(times_per_pod: int) -> Counter[str]:
    """Each Pod in turn closes its port for a while, and is called ready all the time."""
    answers: Counter[str] = Counter()
    for name in PODS:
        _stop_server(name)
        answers += request(times_per_pod)
        _start_server(name)
    return answers


def query(times: int) -> list[float]:
    """Send twenty UDP queries a second, each from a port of its own, and return when the lost ones were sent."""
    start = time.monotonic()
    sent = []
    lost = []
    with netns.inside("client"):
        for _ in range(times):
            resolver = socket.socket(type=socket.SOCK_DGRAM)
            resolver.sendto(b"?", (SERVICE_ADDRESS, _DNS_PORT))
            sent.append((resolver, time.monotonic() - start))
            time.sleep(0.05)
    time.sleep(0.5)
    for resolver, when in sent:
        with resolver:
            try:
                resolver.recv(512, socket.MSG_DONTWAIT)
            except BlockingIOError:
                lost.append(when)
    return lost


def manifests(annotations: dict[str, str]) -> list[dict[str, Any]]:
    ports = [
        {"name": "http", "port": 80, "targetPort": _POD_PORT},
        {"name": "dns", "port": _DNS_PORT, "protocol": "UDP"},
    ]
    spec = {"clusterIP": SERVICE_ADDRESS, "selector": {"app": "web"}, "ports": ports}
    pods = (
        {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "namespace": "shop", "labels": {"app": "web"}},
            "status": {
                "phase": "Running",
                "podIP": address,
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }
        for name, address in PODS.items()
    )
    metadata = {"name": "web", "namespace": "shop", "annotations": annotations}
    return [{"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}, *pods]
