"""The messages of the control socket. An answer is a JSON line of `ProxyState`, one per `Batch`, and an empty line.

The command first sends a line with a `Question`, a `NodesQuestion` or `Everything`.
"""

import dataclasses
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Any

from msgspec import Raw, Struct

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.config.values import BindAddress
from vipline.model import Endpoint, FrontendKey, HostFacts
from vipline.resolve.health import Verdict


class Question(Struct, frozen=True, tag="service"):
    """A request for the objects of one Service: the one that is named, or the one at `destination`."""

    service: str = ""
    destination: FrontendKey | None = None
    # A Pod to look for, as namespace/name.
    pod: str = ""


class Everything(Struct, frozen=True, tag="everything"):
    """A request for all of the proxy's objects."""


class NodesQuestion(Struct, tag="nodes"):
    """The answer is one line: each Node by its name, or null if there is none. One that was not read is left out."""

    names: list[str]


class SourceState(Struct):
    # The API server's URL, or the paths of the manifests.
    description: str
    # All times here are Unix times.
    last_contact: float | None = None
    failure: str | None = None


class SyncState(Struct):
    last_success: float | None = None
    # The syncs that have failed since then, and the reason for the last.
    failures: int = 0
    failure: str | None = None
    # The times of the latest repairs of rules that another program had changed.
    repairs: list[float] = []

    @property
    def has_begun(self) -> bool:
        """Until a first sync has succeeded or failed, the objects may be only a part of the cluster."""
        return self.last_success is not None or self.failures > 0


class Host(Struct):
    families: tuple[Family, ...]
    addresses: frozenset[str]
    routes: list[str]
    vrfs: dict[str, str] = {}

    @classmethod
    def of(cls, facts: HostFacts) -> "Host":
        return cls(facts.families, facts.addresses, list(map(str, facts.routes)), dict(facts.vrfs))

    def facts(self) -> HostFacts:
        return HostFacts(self.families, self.addresses, frozenset(map(ip_network, self.routes)), self.vrfs)


class ProxyState(Struct):
    version: str
    started: float
    # When the state was taken.
    time: float
    settings: dict[str, Any]
    source: SourceState
    sync: SyncState
    host: Host
    api_addresses: frozenset[str] = frozenset()
    verdicts: list[tuple[str, Endpoint, Verdict]] = []
    refused: list[tuple[FrontendKey, str]] = []
    # The recent changes of each Service, with their times.
    history: dict[str, tuple[tuple[float, str], ...]] = {}
    # Of the whole cluster, also in the answer to a `Question`.
    service_count: int = 0
    # The addresses of the Pod in the `Question`, each with its node.
    pod_addresses: dict[str, str | None] = {}


class Batch(Struct):
    kind: str
    objects: Raw


def pack_settings(settings: Settings) -> dict[str, Any]:
    def packed(value: object) -> object:
        if isinstance(value, IPv4Network | IPv6Network):
            return {"network": str(value)}
        if isinstance(value, BindAddress):
            return {"bind": value}
        return list(map(packed, value)) if isinstance(value, tuple) else value

    return {field.name: packed(getattr(settings, field.name)) for field in dataclasses.fields(Settings)}


def unpack_settings(packed: dict[str, Any]) -> Settings:
    def unpacked(value: Any) -> Any:
        if isinstance(value, dict):
            return ip_network(value["network"]) if "network" in value else BindAddress(*value["bind"])
        return tuple(map(unpacked, value)) if isinstance(value, list) else value

    names = {field.name for field in dataclasses.fields(Settings)}
    return Settings(**{name: unpacked(value) for name, value in packed.items() if name in names})
