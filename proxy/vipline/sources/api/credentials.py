"""The token and the TLS context for a request, kept fresh."""

import asyncio
import base64
import contextlib
import os
import signal
import ssl
import time
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import msgspec

from vipline.errors import SourceError
from vipline.sources.api.kubeconfig import Access, Plugin

_REREAD_SECONDS = 50
_PLUGIN_SECONDS = 60


class Proof(NamedTuple):
    token: str
    tls: ssl.SSLContext | None


class _Issued(msgspec.Struct, rename="camel"):
    token: str = ""
    client_certificate_data: str = ""
    client_key_data: str = ""
    expiration_timestamp: datetime | None = None


class _ExecCredential(msgspec.Struct):
    status: _Issued


class Credentials:
    def __init__(self, access: Access) -> None:
        self._cluster, self._user = access
        self._proof: Proof | None = None
        self._issued = _Issued()
        self._good_until = 0.0
        self._refreshing = asyncio.Lock()

    def rejected(self) -> None:
        self._good_until, self._issued = 0.0, _Issued()

    async def current(self) -> Proof:
        """If files that were readable no longer are, the last credentials are tried."""
        async with self._refreshing:
            if self._user.exec and not self._has_unexpired_issue():
                self._issued, self._good_until = await self._run_plugin(self._user.exec), 0.0
            if self._proof is None or time.monotonic() > self._good_until:
                try:
                    self._proof = Proof(self._token(), self._tls())
                except (OSError, ValueError) as error:
                    if self._proof is None:
                        raise SourceError(f"cannot load the credentials for the API: {error}") from None
                self._good_until = time.monotonic() + _REREAD_SECONDS
            return self._proof

    def _has_unexpired_issue(self) -> bool:
        expiry = self._issued.expiration_timestamp
        return self._issued != _Issued() and (expiry is None or expiry.timestamp() > time.time())

    def _token(self) -> str:
        token = Path(self._user.token_file).read_text() if self._user.token_file else self._user.token
        token = (token or self._issued.token).strip()
        if not (token.isascii() and token.isprintable()) or (self._user.token_file and not token):
            raise ValueError("the token is empty, or has characters that a header cannot hold")
        return token

    def _tls(self) -> ssl.SSLContext | None:
        cluster, user = self._cluster, self._user
        if not cluster.server.startswith("https"):
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if cluster.insecure_skip_tls_verify:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        elif authority := _pem(cluster.certificate_authority_data, cluster.certificate_authority):
            context.load_verify_locations(cadata=authority.decode("ascii", "ignore"))
        else:
            context.load_default_certs()
        certificate = _pem(user.client_certificate_data, user.client_certificate)
        key = _pem(user.client_key_data, user.client_key)
        if not certificate:
            certificate, key = (self._issued.client_certificate_data.encode(), self._issued.client_key_data.encode())
        if certificate:
            # ssl loads a key only by its path. This one is in memory, and is gone when it is closed.
            with open(os.memfd_create("client-key"), "wb", buffering=0) as file:
                file.write(certificate + b"\n" + key)
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
        return context

    async def _run_plugin(self, plugin: Plugin) -> _Issued:
        spec: dict[str, object] = {"interactive": False}
        if plugin.provide_cluster_info:
            spec["cluster"] = {name: it for name, it in msgspec.to_builtins(self._cluster).items() if it}
        request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
        environment = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
        environment["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
        try:
            async with asyncio.timeout(_PLUGIN_SECONDS):
                output = await _output_of([plugin.command, *(plugin.args or ())], environment)
            return msgspec.json.decode(output, type=_ExecCredential).status
        except (OSError, ValueError) as error:
            raise SourceError(f"the exec plugin {plugin.command} failed: {str(error) or 'no answer'}") from None


def _pem(data: str | None, path: str | None) -> bytes:
    return base64.b64decode(data) if data else Path(path).read_bytes() if path else b""


async def _output_of(command: list[str], environment: dict[str, str]) -> bytes:
    """asyncio's own subprocesses can outlive a cancellation that comes while they are being started."""
    import subprocess

    with open(os.memfd_create("plugin-output"), "w+b") as output:
        process = subprocess.Popen(  # noqa: ASYNC220
            command, stdin=subprocess.DEVNULL, stdout=output, env=environment, start_new_session=True
        )
        try:
            while process.poll() is None:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if process.returncode:
            raise OSError(f"exit status {process.returncode}")
        output.seek(0)
        return output.read()
