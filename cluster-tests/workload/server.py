"""It runs in a Pod, and answers each line with the Pod's name and the client's address."""

import signal
import socket
import socketserver
import sys


class Answer(socketserver.StreamRequestHandler):
    def handle(self):
        for _ in self.rfile:
            self.wfile.write(f"{socket.gethostname()} {self.client_address[0].removeprefix('::ffff:')}\n".encode())


class Server(socketserver.ThreadingTCPServer):
    address_family, daemon_threads, request_queue_size = socket.AF_INET6, True, 128


signal.signal(signal.SIGTERM, lambda *_: sys.exit())
Server(("", 8080), Answer).serve_forever()
