"""Deciding where the API server's address and the credentials come from."""

import os
from pathlib import Path

from vipline.addresses import host_port
from vipline.config.settings import Settings
from vipline.errors import ConfigError
from vipline.sources.api.kubeconfig import Access, ClusterConfig, User, read_kubeconfigs

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def find_access(settings: Settings, read_only: bool) -> Access:
    """A `read_only` command finds a person's kubeconfig as kubectl does. The proxy itself never does.

    Otherwise a shell in which $KUBECONFIG is set could program this host for some other cluster.
    """
    paths = [settings.kubeconfig] if settings.kubeconfig else []
    # No credentials are sent over plain HTTP, so there is nothing to find for it.
    if not paths and read_only and not settings.master.lower().startswith("http://"):
        paths = _personal_kubeconfigs()
    if settings.context and not paths:
        raise ConfigError("--context needs a kubeconfig: give --kubeconfig")
    access = read_kubeconfigs(paths, settings.context) if paths else Access(ClusterConfig(), User())
    if not access.cluster.server and not settings.kubeconfig and not settings.context:
        access = _service_account(settings.master) or access
    access.cluster.server = settings.master or access.cluster.server
    if access.cluster.server:
        return access
    if paths:
        context = f"the context {settings.context!r}" if settings.context else "its current-context"
        raise ConfigError(f"{os.pathsep.join(paths)}: {context} names no cluster with a server")
    hint = " ($KUBECONFIG is read only by the commands that change nothing)"
    raise ConfigError(
        "no source of Services: give -f PATH, --kubeconfig or --master, or run in a Pod"
        + hint * bool(os.environ.get("KUBECONFIG") and not read_only)
    )


def _personal_kubeconfigs() -> list[str]:
    paths = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    return [path for path in dict.fromkeys(paths.split(os.pathsep)) if os.path.exists(path)]


def _service_account(master: str) -> Access | None:
    """The Pod's own credentials, if this is a Pod. With `master`, the Pod need not have any."""
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT", "")
    token = SERVICE_ACCOUNT / "token"
    ca = SERVICE_ACCOUNT / "ca.crt"
    if not (os.path.exists(token) if master else host and port.isdecimal()):
        return None
    return Access(
        ClusterConfig(
            master or f"https://{host_port(host or '', int(port))}",
            certificate_authority=str(ca) if os.path.exists(ca) else None,
        ),
        User(token_file=str(token)),
    )
