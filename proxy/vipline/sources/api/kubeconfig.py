"""Reading kubeconfig files, as kubectl does."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct, field

from vipline.errors import ConfigError, SourceError


class NamedExtension(Struct):
    name: str = ""
    extension: Any = None


class ClusterConfig(Struct, rename="kebab"):
    server: str | None = None
    certificate_authority: str | None = None
    certificate_authority_data: str | None = None
    insecure_skip_tls_verify: bool | None = None
    tls_server_name: str | None = None
    proxy_url: str | None = None
    disable_compression: bool | None = None
    extensions: list[NamedExtension] | None = None


class Variable(Struct):
    name: str
    value: str


class Plugin(Struct, rename="camel"):
    command: str
    api_version: str = "client.authentication.k8s.io/v1"
    args: list[str] | None = None
    env: list[Variable] | None = None
    provide_cluster_info: bool | None = None
    install_hint: str | None = None


class User(Struct, rename="kebab"):
    token: str | None = None
    token_file: str | None = field(default=None, name="tokenFile")
    client_certificate: str | None = None
    client_certificate_data: str | None = None
    client_key: str | None = None
    client_key_data: str | None = None
    exec: Plugin | None = None
    auth_provider: Any = None
    username: str | None = None
    password: str | None = None
    impersonates: str | None = field(default=None, name="as")
    as_uid: str | None = None
    as_groups: list[str] | None = None
    as_user_extra: dict[str, list[str]] | None = None


class _Context(Struct):
    cluster: str | None = None
    user: str | None = None


class _Entry(Struct):
    name: str
    cluster: ClusterConfig | None = None
    user: User | None = None
    context: _Context | None = None


class _Kubeconfig(Struct, rename="kebab"):
    current_context: str | None = None
    clusters: list[_Entry] | None = None
    users: list[_Entry] | None = None
    contexts: list[_Entry] | None = None


class Access(NamedTuple):
    cluster: ClusterConfig
    user: User


def read_kubeconfigs(paths: Sequence[str], context_name: str) -> Access:
    """Of several files, the first that has a current-context, or an entry of some name, decides it."""
    configs = list(map(_read, paths))
    where = os.pathsep.join(paths)
    current = next((config.current_context for config in configs if config.current_context), None)

    def find(section: str, name: str | None) -> _Entry:
        entries = (entry for config in configs for entry in getattr(config, section) or ())
        return next((entry for entry in entries if entry.name == (name or "")), _Entry(""))

    name = context_name or current
    context = find("contexts", name).context
    if name and context is None:
        known = sorted({entry.name for config in configs for entry in config.contexts or ()})
        raise ConfigError(f"{where}: there is no context {name!r}, only {', '.join(known) or 'none'}")
    context = context or _Context()
    user = find("users", context.user).user or User()
    if user.auth_provider:
        raise ConfigError(f"{where}: auth-provider is not supported: use a token, a certificate or an exec plugin")
    return Access(find("clusters", context.cluster).cluster or ClusterConfig(), user)


def _read(path: str) -> _Kubeconfig:
    from vipline.config.documents import read_documents

    try:
        documents = [document.value for document in read_documents(path)]
        config = msgspec.convert(documents[0] if documents else {}, _Kubeconfig)
    except SourceError as error:
        raise ConfigError(str(error)) from None
    except msgspec.ValidationError as error:
        raise ConfigError(f"{path}: {error}") from None
    for entry in (*(config.clusters or ()), *(config.users or ())):
        _anchor_paths(entry, os.path.dirname(os.path.abspath(path)))
    return config


def _anchor_paths(entry: _Entry, directory: str) -> None:
    """A relative path starts at the directory of the file that it is written in."""

    def anchored(path: str | None) -> str | None:
        return path and os.path.join(directory, path)

    if entry.cluster:
        entry.cluster.certificate_authority = anchored(entry.cluster.certificate_authority)
    if user := entry.user:
        user.token_file = anchored(user.token_file)
        user.client_certificate = anchored(user.client_certificate)
        user.client_key = anchored(user.client_key)
        if user.exec and "/" in user.exec.command:
            user.exec.command = os.path.join(directory, user.exec.command)
