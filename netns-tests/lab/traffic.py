"""Servers that say who they are and whom they see, and clients that ask them."""

import contextlib
import selectors
import socket
import threading
import time
from typing import NamedTuple

from support.waiting import SLOWDOWN

PORTS = 8080, 8081
REFUSED, SILENT = "refused", "silent"


class Answer(NamedTuple):
    """`who` is the endpoint's address, or REFUSED or SILENT."""

    who: str
    port: int = 0
    peer: str = ""


class Servers:
    def __init__(self, network, hosts):
        self._selector = selectors.DefaultSelector()
        self._stop = threading.Event()
        self.turn = threading.Lock()  # hold it to keep the servers still
        for host in hosts:
            with network.inside(host):
                for port in PORTS:
                    stream = socket.create_server(
                        ("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024
                    )
                    datagram = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
                    datagram.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
                    datagram.bind(("::", port))
                    self._selector.register(stream, selectors.EVENT_READ, self._accept)
                    self._selector.register(datagram, selectors.EVENT_READ, self._answer_datagram)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def close(self):
        self._stop.set()
        self._thread.join()
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()
        self._selector.close()

    def _serve(self):
        while not self._stop.is_set():
            for key, _ in self._selector.select(0.05):
                with self.turn, contextlib.suppress(OSError):
                    key.data(key.fileobj)

    def _accept(self, listener):
        self._selector.register(listener.accept()[0], selectors.EVENT_READ, self._answer_stream)

    def _answer_stream(self, sock):
        with contextlib.suppress(OSError):
            if sock.recv(4096):
                sock.send(_words(*sock.getsockname()[:2], sock.getpeername()[0]))
                return
        self._selector.unregister(sock)
        sock.close()

    def _answer_datagram(self, sock):
        _, ((level, kind, packet_info),), _, peer = sock.recvmsg(4096, 128)
        asked = socket.inet_ntop(socket.AF_INET6, packet_info[:16])
        sock.sendmsg(
            [_words(asked, sock.getsockname()[1], peer[0])], [(level, kind, packet_info[:16] + bytes(4))], 0, peer
        )


def _words(*parts):
    return " ".join(str(part).removeprefix("::ffff:") for part in parts).encode()


def dial(network, origin, address, port, protocol, source=None, source_port=0):
    with network.inside(origin):
        kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
        sock = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, kind | socket.SOCK_NONBLOCK)
    if source or source_port:
        sock.bind((source or "", source_port))
    sock.connect_ex((address, port))
    return sock


def exchange(sockets, seconds=1.2):
    """One question on each socket, all at once. Only silence takes the whole wait."""
    answers = dict.fromkeys(sockets, Answer(SILENT))
    deadline = time.monotonic() + seconds * (SLOWDOWN + 2) / 3
    with selectors.DefaultSelector() as selector:
        for sock in sockets:
            selector.register(sock, selectors.EVENT_WRITE)
        while selector.get_map() and (ready := selector.select(max(0, deadline - time.monotonic()))):
            for key, _ in ready:
                try:
                    if key.events == selectors.EVENT_WRITE:
                        _send(key.fileobj)
                        selector.modify(key.fileobj, selectors.EVENT_READ)
                        continue
                    who, port, peer = key.fileobj.recv(200).decode().split()
                    answers[key.fileobj] = Answer(who, int(port), peer)
                except (OSError, ValueError):
                    answers[key.fileobj] = Answer(REFUSED)
                selector.unregister(key.fileobj)
    return list(answers.values())


def _send(sock):
    with contextlib.suppress(BlockingIOError):
        while sock.recv(200):  # an answer that came too late for the last question
            pass
    with contextlib.suppress(PermissionError):  # the node's own datagram was stopped: an ICMP error may follow
        sock.send(b"?")
