"""Reaching the API server through a proxy."""

import contextlib
import select
import socket
import socketserver
import threading

import pytest
import uvloop

from support.certificates import server_context
from support.served_api import PROTOCOLS, load, served_api, source
from support.tracking import tracked
from vipline.errors import ConfigError, SourceError
from vipline.sources.api.transport.proxies import choose_proxy
from vipline.sources.api.urls import parse_url

LOGIN = "me:p%40ss@"


@pytest.fixture(autouse=True)
def _no_proxy_of_this_machine(monkeypatch):
    for name in "https_proxy", "http_proxy", "no_proxy":
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
def api(request, tmp_path):
    with served_api(tmp_path, getattr(request, "param", "http2")) as server:
        yield server


class _Handler(socketserver.BaseRequestHandler):
    """It connects to the test's server whatever it is asked for, so only the proxy knows the name api.test."""

    def handle(self):
        proxy = self.server
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            near = stack.enter_context(proxy.tls.wrap_socket(self.request, True) if proxy.tls else self.request)
            first = self._socks5(near) if proxy.scheme == "socks5" else self._http(near)
            if first is not None:
                far = stack.enter_context(socket.create_connection(("127.0.0.1", proxy.upstream)))
                far.sendall(first)
                while data := (ready := select.select([near, far], [], [])[0][0]).recv(1 << 16):
                    (far if ready is near else near).sendall(data)

    def _http(self, near):
        head = near.recv(1 << 16)
        self.server.asked.append(head.partition(b"?")[0].partition(b" HTTP/")[0].decode())
        if b"proxy-authorization: Basic bWU6cEBzcw==" not in head:
            return near.sendall(b"HTTP/1.1 407 Proxy Authentication Required\r\n\r\n")
        if not head.startswith(b"CONNECT"):
            return head
        near.sendall(b"HTTP/1.0 200 Connection established\r\n\r\n")
        return b""

    def _socks5(self, near):
        near.recv(100)
        near.sendall(b"\5\2")
        if near.recv(100) != b"\1\2me\4p@ss":
            return near.sendall(b"\1\1")
        near.sendall(b"\1\0")
        request = near.recv(300)
        self.server.asked.append(f"CONNECT {request[5:-2].decode()}:{int.from_bytes(request[-2:])}")
        near.sendall(b"\5\0\0\1" + bytes(6))
        return b""


@contextlib.contextmanager
def running_proxy(api, scheme, upstream=None):
    with socketserver.ThreadingTCPServer(("127.0.0.2", 0), _Handler) as proxy:
        proxy.scheme, proxy.asked, proxy.daemon_threads = scheme, [], True
        proxy.upstream = int((upstream or api.front.url).rpartition(":")[2])
        proxy.tls = server_context(api.directory, "ca") if scheme == "https" else None
        proxy.url = f"{scheme}://{LOGIN}127.0.0.2:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.mark.parametrize("api", PROTOCOLS, indirect=True)
@pytest.mark.parametrize("scheme", ["http", "https", "socks5"])
def test_a_tunnel_to_a_name_that_only_the_proxy_knows(api, scheme):
    tracker, told = tracked(), set()
    tracker.set_api_addresses = told.update
    with running_proxy(api, scheme) as proxy:
        fields = {"server": "https://api.test:6443", "proxy-url": proxy.url}
        assert load(source(api, **fields)) == {"a", "b"}
        uvloop.run(source(api, **fields).load(tracker))  # The daemon's event loop has a TLS layer of its own.
    assert (set(proxy.asked), told, len(tracker.services())) == ({"CONNECT api.test:6443"}, {"127.0.0.2"}, 2)


def test_plain_http_is_forwarded_without_a_tunnel(api, monkeypatch):
    with running_proxy(api, "http", api.url) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url)
        assert load(source(api, server="http://api.test")) == {"a", "b"}
    assert "GET http://api.test/api/v1/services" in proxy.asked


@pytest.mark.parametrize(("scheme", "cause"), [("http", "answered 407 Proxy Auth"), ("socks5", "refused the login")])
def test_a_proxys_refusal_is_named_and_its_password_is_not(api, scheme, cause, monkeypatch):
    with running_proxy(api, scheme) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace(LOGIN, "me:secret@"))
        with pytest.raises(SourceError, match=f"through the proxy {proxy.url.replace(LOGIN, '')}: the proxy {cause}"):
            load(source(api, server="https://api.test"))


@pytest.mark.parametrize(
    ("server", "no_proxy", "is_proxied"),
    [
        ("api.example.test", "", True),
        ("api.example.test", "*", False),
        ("api.example.test", "other.test, EXAMPLE.test", False),
        ("api.example.test", ".example.test", False),
        ("api.example.test", "*.example.test", False),
        ("example.test", ".example.test", True),
        ("badexample.test", "example.test,,", True),
        ("example.test:6443", "example.test:6443", False),
        ("example.test:6443", "example.test:443", True),
        ("example.test", "10.0.0.0/8", True),
        ("10.96.0.1", "10.96.0.0/12", False),
        ("10.96.0.1", "10.96.0.1:443", False),
        ("10.96.0.1", "0.1,10.96.0.10", True),
        ("[fd00::443]", "fd00:0::443", False),
        ("[fd00::1]:6443", "[fd00::1]:6443", False),
        ("[fd00::1]", "fd00::/8", False),
        ("localhost", "", False),
        ("127.0.0.5", "", False),
        ("[::1]", "", False),
    ],
)
def test_no_proxy_is_read_as_go_reads_it(server, no_proxy, is_proxied, monkeypatch):
    monkeypatch.setenv("https_proxy", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    url = parse_url(server, "it", ("https",))
    assert str(choose_proxy(url, None)) == ("http://proxy.test:3128" if is_proxied else "None")
    assert str(choose_proxy(url, "socks5://named.test")) == "socks5://named.test"


def test_a_proxy_that_is_no_url_is_refused(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "ftp://proxy.test")
    with pytest.raises(ConfigError, match=r"\$HTTPS_PROXY 'ftp://proxy.test' is not an http or"):
        choose_proxy(parse_url("api.test", "it", ("https",)), None)
