"""The headers and the TLS context for a request, kept fresh."""

import asyncio
import base64
import contextlib
import fcntl
import os
import ssl
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from vipline.errors import SourceError
from vipline.sources.api.kubeconfig import Access
from vipline.sources.api.plugin import ExecCredentialStatus, run_plugin
from vipline.sources.api.transport.connection import Headers
from vipline.sources.api.urls import Url, basic_authorization

_REREAD_SECONDS = 50


class _Pems(NamedTuple):
    ca: bytes
    certificate: bytes
    key: bytes


class Tls(NamedTuple):
    """The same object is handed out for as long as the certificates stay the same."""

    for_server: ssl.SSLContext | None
    for_proxy: ssl.SSLContext | None
    pems: _Pems
    # Of CAs with the same subject, OpenSSL tries only the first, unless the certificate has an authority key id.
    # Go tries them all. So each of them also has a context of its own, for when `for_server` fails.
    for_each_ca: Sequence[ssl.SSLContext]


class RequestAuth(NamedTuple):
    headers: Headers
    tls: Tls


class Credentials:
    def __init__(self, access: Access, server: Url, proxy: Url | None) -> None:
        self._cluster, self._user = access
        self._is_server_https = server.scheme == "https"
        self._is_proxy_https = proxy is not None and proxy.scheme == "https"
        user = self._user
        has_own = user.token or user.token_file or user.username or user.client_certificate
        self._plugin = None if has_own or user.client_certificate_data else user.exec
        self._issued: ExecCredentialStatus | None = None
        self._auth: RequestAuth | None = None
        self._good_until = 0.0
        self._refreshing = asyncio.Lock()

    def rejected(self, auth: RequestAuth) -> None:
        """Several requests may fail with the same credentials, and only the first of them triggers a refresh."""
        if auth is self._auth:
            self._good_until = 0.0
            self._issued = None

    async def current(self) -> RequestAuth:
        """If files that were readable no longer are, the last credentials are tried. Raises SourceError."""
        async with self._refreshing:
            try:
                if self._plugin and (self._issued is None or self._issued.has_expired):
                    self._issued = await run_plugin(self._plugin, self._cluster, self._ca())
                    self._good_until = 0.0
                if self._auth is None or time.monotonic() > self._good_until:
                    self._good_until = time.monotonic() + _REREAD_SECONDS
                    self._auth = RequestAuth(self._headers() if self._is_server_https else (), self._tls())
            except (OSError, ValueError) as error:
                if self._auth is None:
                    cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) else error
                    raise SourceError(f"cannot load the credentials for the API: {cause}") from None
            return self._auth

    def _headers(self) -> Headers:
        user = self._user
        extra = (user.as_user_extra or {}).items()
        headers = [
            ("authorization", self._authorization()),
            ("impersonate-user", user.impersonates),
            ("impersonate-uid", user.as_uid),
            *(("impersonate-group", group) for group in user.as_groups or ()),
            *((f"impersonate-extra-{quote(key, safe='')}".lower(), value) for key, values in extra for value in values),
        ]
        given = [(name, value.strip()) for name, value in headers if value]
        for name, value in given:
            if not (value.isascii() and value.isprintable()):
                raise ValueError(f"the value for {name} has characters that a header cannot hold")
        return given

    def _authorization(self) -> str:
        user = self._user
        token = Path(user.token_file).read_text("utf-8-sig") if user.token_file else user.token
        token = (token or (self._issued and self._issued.token) or "").strip()
        if user.token_file and not token:
            raise ValueError(f"{user.token_file} is empty")
        if not token and user.username:
            return basic_authorization(user.username, user.password or "")
        return f"Bearer {token}" if token else ""

    def _ca(self) -> bytes:
        cluster = self._cluster
        return _pem("certificate-authority", cluster.certificate_authority_data, cluster.certificate_authority)

    def _pems(self) -> _Pems:
        user = self._user
        issued = self._issued or ExecCredentialStatus()
        if not self._is_server_https:
            return _Pems(b"", b"", b"")
        return _Pems(
            b"" if self._cluster.insecure_skip_tls_verify else self._ca(),
            _pem("client-certificate", user.client_certificate_data, user.client_certificate)
            or (issued.client_certificate_data or "").encode(),
            _pem("client-key", user.client_key_data, user.client_key) or (issued.client_key_data or "").encode(),
        )

    def _tls(self) -> Tls:
        pems = self._pems()
        if self._auth and self._auth.tls.pems == pems:
            return self._auth.tls
        for_server = for_proxy = None
        for_each_ca = []
        if self._is_server_https:
            for_server = self._server_context(pems)
            if pems.ca:
                for_each_ca = [
                    self._server_context(pems._replace(ca=pem)) for pem in _cas_with_same_subject(for_server)
                ]
        if self._is_proxy_https:
            for_proxy = self._context(pems.ca, trusts_system=True)
        return Tls(for_server, for_proxy, pems, for_each_ca)

    def _server_context(self, pems: _Pems) -> ssl.SSLContext:
        context = self._context(pems.ca, trusts_system=not pems.ca)
        context.set_alpn_protocols(["http/1.1"] if os.environ.get("DISABLE_HTTP2") else ["h2", "http/1.1"])
        if pems.certificate:
            _load_client_certificate(context, pems.certificate, pems.key)
        return context

    def _context(self, ca: bytes, trusts_system: bool) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        # As in Go, any certificate in the CA file is trusted, even an intermediate without its root.
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if self._cluster.insecure_skip_tls_verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        elif trusts_system:
            context.load_default_certs()
        if ca:
            try:
                context.load_verify_locations(cadata=ca.decode("ascii", "ignore"))
            except (ssl.SSLError, ValueError):
                raise ValueError("the certificate-authority is not a certificate in PEM") from None
        return context


def _cas_with_same_subject(context: ssl.SSLContext) -> list[bytes]:
    """The CA certificates that share their subject with another, in PEM."""
    subjects = [certificate["subject"] for certificate in context.get_ca_certs()]
    counts = Counter(subjects)
    certificates = zip(subjects, context.get_ca_certs(binary_form=True), strict=True)
    return [ssl.DER_cert_to_PEM_cert(der).encode() for subject, der in certificates if counts[subject] > 1]


def _pem(name: str, data: str | None, path: str | None) -> bytes:
    try:
        pem = base64.b64decode(data) if data else Path(path).read_bytes() if path else b""
    except ValueError:
        raise ValueError(f"{name}-data is not base64") from None
    if (data or path) and not pem:
        raise ValueError(f"the {name} is empty")  # An empty CA file must not mean the system's CAs.
    return pem


def _load_client_certificate(context: ssl.SSLContext, certificate: bytes, key: bytes) -> None:
    with _as_file(certificate) as certificate_path, _as_file(key or certificate) as key_path:
        try:
            context.load_cert_chain(certificate_path, key_path, password="")
        except OSError:
            raise ValueError("the client-certificate and client-key are not an unencrypted pair in PEM") from None


@contextlib.contextmanager
def _as_file(data: bytes) -> Iterator[str]:
    """The ssl module loads a key only by its path. A pipe's path keeps the key off the disk."""
    read_end, write_end = os.pipe()
    try:
        with open(write_end, "wb") as pipe:
            if sys.platform == "linux" and len(data) > fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, len(data))
            pipe.write(data)
        yield f"/dev/fd/{read_end}"
    finally:
        os.close(read_end)
