"""Running a kubeconfig's exec plugin, which prints a token or a client certificate."""

import asyncio
import base64
import contextlib
import os
import signal
import time
from datetime import datetime

import msgspec

from vipline.errors import SourceError
from vipline.sources.api.kubeconfig import ClusterConfig, Plugin

_PLUGIN_SECONDS = 60
_MAX_OUTPUT_BYTES = 1 << 20
_CLUSTER_EXTENSION = "client.authentication.k8s.io/exec"


class ExecCredentialStatus(msgspec.Struct, rename="camel"):
    token: str | None = None
    client_certificate_data: str | None = None
    client_key_data: str | None = None
    expiration_timestamp: datetime | None = None

    @property
    def has_expired(self) -> bool:
        return self.expiration_timestamp is not None and self.expiration_timestamp.timestamp() <= time.time()


class _ExecCredential(msgspec.Struct):
    status: ExecCredentialStatus


async def run_plugin(plugin: Plugin, cluster: ClusterConfig, ca: bytes) -> ExecCredentialStatus:
    spec: dict[str, object] = {"interactive": False}
    if plugin.provide_cluster_info:
        spec["cluster"] = _cluster_info(cluster, ca)
    request = {"apiVersion": plugin.api_version, "kind": "ExecCredential", "spec": spec}
    environment = os.environ | {variable.name: variable.value for variable in plugin.env or ()}
    environment["KUBERNETES_EXEC_INFO"] = msgspec.json.encode(request).decode()
    try:
        async with asyncio.timeout(_PLUGIN_SECONDS):
            output = await _output_of([plugin.command, *(plugin.args or ())], environment)
        issued = msgspec.json.decode(output, type=_ExecCredential).status
        if not issued.token and not (issued.client_certificate_data and issued.client_key_data):
            raise ValueError("it gave neither a token nor a certificate with its key")
    except FileNotFoundError:
        hint = " ".join((plugin.install_hint or "").split())
        raise SourceError(f"the exec plugin {plugin.command} is not installed" + f": {hint}" * bool(hint)) from None
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise SourceError(f"the exec plugin {plugin.command} failed: {str(error) or 'no answer in time'}") from None
    return issued


def _cluster_info(cluster: ClusterConfig, ca: bytes) -> dict[str, object]:
    """A plugin gets the CA certificate and not its path, and only the extension that is meant for it."""
    info = msgspec.to_builtins(cluster) | {
        "certificate-authority": None,
        "certificate-authority-data": base64.b64encode(ca).decode(),
        "extensions": None,
        "config": next(
            (entry.extension for entry in cluster.extensions or () if entry.name == _CLUSTER_EXTENSION), None
        ),
    }
    return {name: value for name, value in info.items() if value}


async def _output_of(command: list[str], environment: dict[str, str]) -> bytes:
    """asyncio's own subprocesses can outlive a cancellation that comes while they are being started."""
    import subprocess

    with subprocess.Popen(  # noqa: ASYNC220
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment, start_new_session=True
    ) as process:
        assert process.stdout
        os.set_blocking(process.stdout.fileno(), False)
        output = b""
        try:
            while process.returncode is None:
                await asyncio.sleep(0.01)
                process.poll()
                output += process.stdout.read(_MAX_OUTPUT_BYTES) or b""
                if len(output) > _MAX_OUTPUT_BYTES:
                    raise ValueError(f"it printed more than {_MAX_OUTPUT_BYTES >> 20} MiB")
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
    if process.returncode:
        raise OSError(f"exit status {process.returncode}")
    return output
