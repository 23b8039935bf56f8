"""A small API server that misbehaves on demand. It speaks HTTP/1.1, and `Http2Front` adds HTTP/2."""

import contextlib
import gzip
import json
import socket
import threading
import time
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from urllib.parse import parse_qsl, urlsplit

# kube-apiserver compresses only responses that are larger than this.
COMPRESSED_ABOVE = 128 << 10
TOO_NEW = {"message": "Timeout", "details": {"causes": [{"reason": "ResourceVersionTooLarge"}]}}


def resource_of(obj):
    return obj["kind"].lower() + "s"


def error_event(code, **fields):
    return json.dumps({"type": "ERROR", "object": {"kind": "Status", "code": code, **fields}}).encode() + b"\n"


class ScriptedApi(ThreadingHTTPServer):
    """`faults[resource, verb]` holds functions, each of which answers one request in the server's place.

    The verbs are list, watch, and peek, which is a list of one object.
    """

    request_queue_size = 1024

    def __init__(self, tls=None, address="127.0.0.1", port=0):
        super().__init__((address, port), _Handler)
        self.tls = tls
        self.url = f"http{'s' * bool(tls)}://{address}:{self.server_port}"
        self.objects = defaultdict(dict)
        self.faults = defaultdict(deque)
        self.requests = []
        self.request_times = []
        self.last_headers = {}
        self.page_size = None
        self.token = None
        self.watches = defaultdict(list)
        self.history = []
        self.oldest_version = 0
        self.frozen = {}
        self.connection_count = self.list_bytes = 0
        self.lock = threading.Lock()
        self.closing = threading.Event()
        self._open = set()
        self._compressed = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self.server_close()
        self.cut()

    def server_bind(self):
        """The standard one looks up this host's name."""
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def finish_request(self, request, client_address):
        self.connection_count += 1
        with (
            contextlib.suppress(OSError),
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as it,
        ):
            it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open.add(it)
            try:
                super().finish_request(it, client_address)
            finally:
                self._open.discard(it)

    @property
    def version(self):
        return len(self.history) + 1

    def put(self, *objects, quietly=False):
        for obj in objects:
            self.objects[resource_of(obj)][obj["metadata"]["name"]] = obj
            if not quietly:
                self._announce("MODIFIED", obj)

    def delete(self, obj, quietly=False):
        del self.objects[resource_of(obj)][obj["metadata"]["name"]]
        if not quietly:
            self._announce("DELETED", obj)

    def _announce(self, kind, obj):
        with self.lock:
            self.frozen.pop(resource_of(obj), None)
            stamped = obj | {"metadata": obj["metadata"] | {"resourceVersion": str(self.version + 1)}}
            line = json.dumps({"type": kind, "object": stamped}, ensure_ascii=False).encode() + b"\n"
            self.history.append((resource_of(obj), line))
            self.send_raw(resource_of(obj), line)

    def send_raw(self, resource, data):
        for watch in list(self.watches[resource]):
            watch.put(data)

    def end_watches(self):
        for resource in list(self.watches):
            self.send_raw(resource, None)

    def cut(self):
        """Break every connection."""
        for connection in list(self._open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        self.end_watches()

    def forget_history(self):
        """As after a restart, no watch can go on from an earlier version."""
        with self.lock:
            self.history.append((None, b""))
            self.oldest_version = self.version
            self.frozen.clear()

    def freeze(self):
        """Encode the lists ahead, so that a benchmark does not time this server. A change undoes it."""
        metadata = {"resourceVersion": str(self.version)}
        for resource, objects in list(self.objects.items()):
            self.frozen[resource] = json.dumps({"metadata": metadata, "items": list(objects.values())}).encode()
        self._compressed = {body: gzip.compress(body, 1) for body in self.frozen.values()}

    def compress(self, body):
        return self._compressed.get(body) or gzip.compress(body, 1)

    def seen(self, resource, verb):
        return [query for *what, query in self.requests if what == [resource, verb]]


def status(code, fields=None, **headers):
    body = {"kind": "Status", "code": code, "message": "scripted", **(fields or {})}
    return lambda handler: handler.reply(code, body, headers)


def raw(data):
    def answer(handler):
        handler.wfile.write(data)
        handler.close_connection = True

    return answer


def silence(handler):
    handler.connection.recv(1)  # This returns when the client gives up.
    handler.close_connection = True


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, code, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = headers or {}
        may_compress = "gzip" in self.headers.get("Accept-Encoding", "") and "Content-Encoding" not in headers
        if may_compress and len(data) > COMPRESSED_ABOVE:
            data = self.server.compress(data)
            headers = headers | {"Content-Encoding": "gzip"}
        self.server.list_bytes += len(data)
        self.send_response(code)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def _record(self, resource, verb, details):
        with self.server.lock:
            self.server.requests.append((resource, verb, details))
            self.server.request_times.append(time.monotonic())
            self.server.last_headers[verb] = self.headers

    def do_POST(self):
        self._record("events", "create", json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.reply(201, {})

    def do_GET(self):
        url = urlsplit(self.path)
        api = self.server
        resource = url.path.rpartition("/")[2]
        query = dict(parse_qsl(url.query))
        verb = "watch" if "watch" in query else "peek" if query.get("limit") == "1" else "list"
        self._record(resource, verb, query)
        if api.token and self.headers["Authorization"] != f"Bearer {api.token}":
            status(401)(self)
        elif api.faults[resource, verb] and (fault := api.faults[resource, verb].popleft()):
            fault(self)
        elif verb == "watch":
            self._watch(resource, int(query["resourceVersion"]), float(query["timeoutSeconds"]))
        elif int(query.get("resourceVersion", 0)) > api.version:
            status(504, TOO_NEW)(self)
        elif verb == "list" and resource in api.frozen:
            self.reply(200, api.frozen[resource])
        else:
            self._list(resource, query, 1 if verb == "peek" else api.page_size if "limit" in query else None)

    def _list(self, resource, query, page_size):
        metadata = {"resourceVersion": str(self.server.version)}
        items = list(self.server.objects[resource].values())
        start = int(query.get("continue", 0))
        end = start + (page_size or len(items))
        if end < len(items):
            metadata["continue"] = str(end)
        self.reply(200, {"metadata": metadata, "items": items[start:end]})

    def _watch(self, resource, version, seconds):
        api = self.server
        queue = SimpleQueue()
        deadline = time.monotonic() + seconds
        with api.lock:
            missed = [line for kind, line in api.history[version - 1 :] if kind == resource]
            for line in [error_event(410), None] if version < api.oldest_version else missed:
                queue.put(line)
            # Like the real server, this one tells nothing to a watch whose version it has not reached.
            watches = api.watches[resource if version <= api.version else "ahead"]
            watches.append(queue)
        try:
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            with contextlib.suppress(Empty):
                while not api.closing.is_set() and (data := queue.get(timeout=max(0, deadline - time.monotonic()))):
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")
        finally:
            watches.remove(queue)
