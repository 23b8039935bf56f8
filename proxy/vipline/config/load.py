"""From flags and a KubeProxyConfiguration to checked settings, and back to a file."""

import socket
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from vipline.config import values
from vipline.config.option import Option, Spelling
from vipline.config.settings import INERT_OPTIONS, OPTIONS, Settings
from vipline.config.values import BindAddress
from vipline.errors import ConfigError, SourceError

_HEADER = {"apiVersion": "kubeproxy.config.k8s.io/v1alpha1", "kind": "KubeProxyConfiguration"}
_ALL_OPTIONS = [*OPTIONS.values(), *INERT_OPTIONS]
_FIELDS = {spelling.field for option in _ALL_OPTIONS for spelling in option.spellings} | set(_HEADER)
_SECTIONS = {field[:end] for field in _FIELDS for end, letter in enumerate(field) if letter == "."}
_KUBE_PROXY_MODES = ("iptables", "ipvs", "nftables")
_FEATURE_GATES = ("PreferSameTrafficDistribution", "AllowServiceExternalIPs")
_UNSET: Any = object()


class LoadedSettings(NamedTuple):
    settings: Settings
    warnings: list[str]
    # These flags and fields were given, but have no effect.
    ignored: list[str]


def load_settings(flags: Mapping[str, Any], default_mode: str = "nftables") -> LoadedSettings:
    """`flags` holds the text of those that were given, by their long names."""
    path = flags.get("--config", "")
    warnings: list[str] = []
    given = _Given(flags, dict(_read_fields(path, warnings)) if path else {}, path)
    mode = given.value(OPTIONS["mode"], "")
    mode = ("iptables" if path else default_mode) if mode in (_UNSET, "") else mode
    found = {name: value for name, option in OPTIONS.items() if (value := given.value(option, mode)) is not _UNSET}
    found["mode"] = mode
    found["node_name"] = found.get("node_name") or socket.gethostname().strip().lower()
    found["ipvs_scheduler"] = found.get("ipvs_scheduler") or Settings.ipvs_scheduler
    settings = Settings(**found | _listening_addresses(found))
    _check(settings)
    warnings += (
        f"feature gate {name} is unknown here, and has no effect"
        for name, _ in settings.feature_gates
        if name not in _FEATURE_GATES
    )
    ignored = [
        option.spellings[0].flag or option.spellings[0].field
        for option in INERT_OPTIONS
        if given.value(option, mode) not in (_UNSET, option.default)
    ]
    return LoadedSettings(settings, warnings, ignored)


def _listening_addresses(found: Mapping[str, Any]) -> dict[str, Any]:
    """The default addresses follow the family of the bind address, and a port of 0 turns a server off."""
    on_ipv6 = ":" in found.get("bind_address", "")
    addresses = {}
    for server, host in (("healthz", "::" if on_ipv6 else "0.0.0.0"), ("metrics", "::1" if on_ipv6 else "127.0.0.1")):
        address = found.get(f"{server}_address", BindAddress(host))
        port = found.get(f"{server}_port", OPTIONS[f"{server}_port"].default)
        addresses[f"{server}_address"] = BindAddress(address.host, address.port or port) if address and port else None
    return addresses


class _Given(NamedTuple):
    flags: Mapping[str, Any]
    fields: Mapping[str, Any]
    path: str

    def value(self, option: Option, mode: str) -> Any:
        """Every spelling is checked, but only that of `mode` counts. Modes of our own read as nftables."""
        mode = mode if mode in _KUBE_PROXY_MODES else "nftables"
        chosen = _UNSET
        for spelling in option.spellings:
            value = self._from_file(option, spelling)
            if spelling.flag in self.flags:
                value = _parse(option, self.flags[spelling.flag], spelling.flag)
            if not spelling.modes or mode in spelling.modes:
                chosen = value
        return chosen

    def _from_file(self, option: Option, spelling: Spelling) -> Any:
        written = self.fields.get(spelling.field)
        where = f"{self.path}: {spelling.field}"
        if written is None:
            return _UNSET
        types = option.type.file_types
        if not isinstance(written, types) or (isinstance(written, bool) and int in types):
            raise ConfigError(f"{where}: expected {types[0].__name__}, got {type(written).__name__}")
        is_period = option.type is values.PERIOD
        parsed = written and _parse(option._replace(type=values.DURATION) if is_period else option, written, where)
        return parsed or (_parse(option, written, where) if option.zero_is_kept else _UNSET)


def _parse(option: Option, written: Any, where: str) -> Any:
    try:
        return option.type.parse(written)
    except ValueError as error:
        raise ConfigError(f"{where}: {written!r} {error}") from None


def _check(settings: Settings) -> None:
    if settings.min_sync_period > settings.sync_period:
        raise ConfigError("the minimum sync period must not be longer than the sync period")
    if settings.detect_local_mode == "BridgeInterface" and not settings.pod_bridge_interface:
        raise ConfigError("--detect-local-mode=BridgeInterface needs --pod-bridge-interface")
    if settings.detect_local_mode == "InterfaceNamePrefix" and not settings.pod_interface_name_prefix:
        raise ConfigError("--detect-local-mode=InterfaceNamePrefix needs --pod-interface-name-prefix")
    if settings.ipvs_steering_mark == 1 << settings.masquerade_bit:
        raise ConfigError("--ipvs-steering-bit must differ from --iptables-masquerade-bit")
    if settings.ipvs_routing_table in (253, 254, 255):
        raise ConfigError("--ipvs-routing-table cannot be 253, 254 or 255: those are default, main and local")


def _read_fields(path: str, warnings: list[str]) -> Iterator[tuple[str, Any]]:
    from vipline.config.documents import read_documents

    try:
        documents = [document.value for document in read_documents(path, on_duplicate=warnings.append)]
    except SourceError as error:
        raise ConfigError(str(error)) from None
    ours = [document for document in documents if isinstance(document, dict) and _HEADER.items() <= document.items()]
    if len(ours) != 1:
        raise ConfigError(f"{path}: expected one {_HEADER['kind']} with apiVersion {_HEADER['apiVersion']}")

    def walk(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in section.items():
            field = prefix + name
            if field in _FIELDS:
                yield field, value
            elif field not in _SECTIONS:
                warnings.append(f"{path}: unknown field {field!r}")
            elif isinstance(value, dict):
                yield from walk(value, f"{field}.")
            elif value is not None:
                raise ConfigError(f"{path}: {field}: expected a mapping, got {type(value).__name__}")

    return walk(ours[0], "")


def as_configuration(settings: Settings) -> dict[str, Any]:
    """A KubeProxyConfiguration that gives these settings again, as far as they have fields."""
    document: dict[str, Any] = dict(_HEADER)
    pairs = [(option, getattr(settings, name)) for name, option in OPTIONS.items()]
    for option, value in pairs + [(option, option.default) for option in INERT_OPTIONS]:
        for field in filter(None, (spelling.field for spelling in option.spellings)):
            *sections, name = field.split(".")
            section = document
            for part in sections:
                section = section.setdefault(part, {})
            section[name] = option.type.dump(value)
    if settings.node_name == socket.gethostname().lower():
        document["hostnameOverride"] = ""  # The file should suit other nodes too.
    return document
