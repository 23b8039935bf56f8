"""Debian's nginx and Redis in the lab's Pods, and clients that speak to them."""

import contextlib
import socket
import subprocess

from lab import debian
from support.waiting import SLOWDOWN, eventually

PORT = 7000
GET, PING = b"GET / HTTP/1.1\r\nHost: web\r\n\r\n", b"PING\r\n"
_NGINX = """
daemon off; master_process off; pid {directory}/pid; events {{}}
http {{
    access_log off;
    {temporary_paths}
    server {{ listen {address}:{port}; return 200 ok; }}
}}
"""


def nginx(lab, host, address):
    directory = lab.directory / f"nginx-{address}"
    directory.mkdir()
    kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
    paths = " ".join(f"{kind}_temp_path {directory};" for kind in kinds)
    configuration = _NGINX.format(directory=directory, temporary_paths=paths, address=address, port=PORT)
    (directory / "conf").write_text(configuration)
    return _start(lab, host, address, GET, "nginx", "usr/sbin/nginx", "-e", "stderr", "-c", directory / "conf")


def redis(lab, host, address, *options):
    options = "--bind", address, "--port", str(PORT), "--protected-mode", "no", "--save", "", *options
    return _start(lab, host, address, PING, "redis-server", "usr/bin/redis-server", *options, "--dir", lab.directory)


def _start(lab, host, address, question, package, program, *arguments):
    command = debian.command(debian.unpacked("bookworm", package), program)
    process = lab.spawn(*command, *arguments, host=host, stdout=subprocess.DEVNULL)
    eventually(lambda: bool(request(lab, address, PORT, question, "node")))
    return process


def request(lab, address, port, question, origin="client", seconds=0.15):
    """The start of the reply. As real clients do, it gives up after a while and closes the connection."""
    with (
        lab.inside(origin),
        contextlib.suppress(OSError),
        socket.create_connection((address, port), seconds * SLOWDOWN) as sock,
    ):
        sock.sendall(question)
        return sock.recv(4096)
    return b""
