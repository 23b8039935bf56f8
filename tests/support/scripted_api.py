"""A small API server that misbehaves on demand."""

import contextlib
import json
import socket
import threading
from collections import defaultdict, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from urllib.parse import parse_qsl, urlsplit


def resource_of(obj):
    return obj["kind"].lower() + "s"


class ScriptedApi(ThreadingHTTPServer):
    """`faults[resource, verb]` holds functions, each of which answers one request in the server's place."""

    request_queue_size = 128

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.tls, self.url = tls, f"http{'s' * bool(tls)}://127.0.0.1:{self.server_port}"
        self.objects = defaultdict(dict)
        self.faults = defaultdict(deque)
        self.requests = []
        self.page_size = None
        self.token = None
        self.watches = defaultdict(list)
        self.history = []
        self.frozen = {}
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.end_watches()
        self.shutdown()
        self.server_close()

    def finish_request(self, request, client_address):
        with (
            contextlib.suppress(OSError),
            self.tls.wrap_socket(request, server_side=True) if self.tls else request as it,
        ):
            it.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            super().finish_request(it, client_address)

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
            self.frozen.clear()
            stamped = obj | {"metadata": obj["metadata"] | {"resourceVersion": str(len(self.history) + 2)}}
            line = json.dumps({"type": kind, "object": stamped}, ensure_ascii=False).encode() + b"\n"
            self.history.append((resource_of(obj), line))
            self.send_raw(resource_of(obj), line)

    def send_raw(self, resource, data):
        for watch in list(self.watches[resource]):
            watch.put(data)

    def end_watches(self):
        for resource in list(self.watches):
            self.send_raw(resource, None)

    def freeze(self):
        """Encode the lists ahead, so that a benchmark does not time this server. The next change undoes it."""
        metadata = {"resourceVersion": str(len(self.history) + 1)}
        for resource, objects in self.objects.items():
            self.frozen[resource] = json.dumps({"metadata": metadata, "items": list(objects.values())}).encode()

    def seen(self, resource, verb):
        return [query for *what, query in self.requests if what == [resource, verb]]


def status(code, **headers):
    return lambda handler: handler.reply(code, {"kind": "Status", "code": code, "message": "scripted"}, headers)


def raw(data):
    return lambda handler: handler.wfile.write(data)


def silence(handler):
    handler.connection.recv(1)  # until the client gives up


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, code, body, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(code)
        for name, value in {"Content-Length": len(data), **(headers or {})}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def do_POST(self):
        self.server.requests.append(
            ("events", "create", json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        )
        self.reply(201, {})

    def do_GET(self):
        url, api, self.close_connection = urlsplit(self.path), self.server, True
        resource, query = url.path.rpartition("/")[2], dict(parse_qsl(url.query))
        verb = "watch" if "watch" in query else "list"
        api.requests.append((resource, verb, query))
        if api.token and self.headers["Authorization"] != f"Bearer {api.token}":
            status(401)(self)
        elif api.faults[resource, verb] and (fault := api.faults[resource, verb].popleft()):
            fault(self)
        elif verb == "list":
            self._list(resource, query)
        else:
            self._watch(resource, int(query["resourceVersion"]))

    def _list(self, resource, query):
        metadata = {"resourceVersion": str(len(self.server.history) + 1)}
        items, start = list(self.server.objects[resource].values()), int(query.get("continue", 0))
        end = start + (self.server.page_size if self.server.page_size and "limit" in query else len(items))
        if end < len(items):
            metadata["continue"] = str(end)
        self.reply(200, self.server.frozen.get(resource) or {"metadata": metadata, "items": items[start:end]})

    def _watch(self, resource, version):
        api, queue = self.server, SimpleQueue()
        with api.lock:
            for line in (line for kind, line in api.history[version - 1 :] if kind == resource):
                queue.put(line)
            api.watches[resource].append(queue)
        try:
            self.send_response(200)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            while not api.closing.is_set() and (data := queue.get()):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")
        finally:
            api.watches[resource].remove(queue)
