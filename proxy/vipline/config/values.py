"""The types of settings: how each is read from a flag or a file, checked, and written back."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from vipline.addresses import Network, host_port, parse_address, parse_network

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}
_DURATION_PART = r"([0-9]+\.?[0-9]*|\.[0-9]+)(ns|us|µs|μs|ms|s|m|h)"
# As in Go, whose durations are 64-bit numbers of nanoseconds.
_MAX_DURATION_SECONDS = 2**63 / 1e9
# What the keywords of `nodePortAddresses` stand for. The ranges of `primary` depend on the Node.
_NODE_PORT_KEYWORDS = {"primary": (), "localhost": ("127.0.0.0/8", "::1/128"), "all": ("0.0.0.0/0", "::/0")}
_BOOLEANS = dict.fromkeys(("1", "t", "true"), True) | dict.fromkeys(("0", "f", "false"), False)


class ValueType(NamedTuple):
    """`parse` takes a flag's text, or a file's value of one of `file_types`, and raises ValueError."""

    metavar: str
    parse: Callable[[Any], Any]
    file_types: tuple[type, ...] = (str,)
    dump: Callable[[Any], Any] = lambda value: value
    repeatable: bool = False


class BindAddress(NamedTuple):
    host: str
    port: int | None = None

    def __str__(self) -> str:
        return host_port(self.host, self.port) if self.port else self.host


def parse_duration(value: str | int) -> float:
    text = str(value).removeprefix("+")
    if text == "0":
        return 0.0
    if not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        raise ValueError("must not be negative" if text.startswith("-") else "is not a duration like 30s or 1h30m")
    seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, text))
    if seconds > _MAX_DURATION_SECONDS:
        raise ValueError("is too long a duration")
    return seconds


def format_duration(seconds: float) -> str:
    if 0 < seconds < 1:
        return f"{seconds * 1000:.6f}".rstrip("0").rstrip(".") + "ms"
    hours, minutes = divmod(int(seconds // 60), 60)
    return (f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else "") + f"{seconds % 60:g}s"


def _period(value: str | int) -> float:
    if seconds := parse_duration(value):
        return seconds
    raise ValueError("must be greater than 0")


def _boolean(value: str | bool) -> bool:
    try:
        return _BOOLEANS[str(value).lower()]
    except KeyError:
        raise ValueError("is not true or false") from None


def integer(lowest: int = 0, highest: int = 2**31 - 1) -> ValueType:
    def parse(value: str | int) -> int:
        if not re.fullmatch(r"[-+]?[0-9]{1,20}", str(value)) or not lowest <= int(value) <= highest:
            raise ValueError(f"is not a whole number from {lowest} to {highest}")
        return int(value)

    return ValueType("N", parse, (int,))


def choice(*choices: str) -> ValueType:
    def parse(value: str) -> str:
        if value not in choices:
            raise ValueError(f"is not one of {', '.join(choices)}")
        return value

    return ValueType("NAME", parse)


def _address(text: str) -> str:
    if address := parse_address(text):
        return address
    raise ValueError("is not an IP address")


def _bind_address(text: str) -> BindAddress | None:
    if not text:
        return None
    if address := parse_address(text.strip("[]")):
        return BindAddress(address)
    host, _, port = text.rpartition(":")
    address = parse_address(host.strip("[]"))
    if address is None or not re.fullmatch("[0-9]{1,5}", port) or not 0 < int(port) < 65536:
        raise ValueError("is not an IP address with an optional port, like 0.0.0.0:10256")
    return BindAddress(address, int(port))


def _items(value: str | list[Any]) -> list[str]:
    return [str(item).strip() for item in (value.split(",") if isinstance(value, str) else value) if item != ""]


def _networks(value: str | list[Any]) -> tuple[Network, ...]:
    parsed = [parse_network(item) for item in _items(value)]
    if None in parsed:
        raise ValueError("is not a list of CIDRs like 10.0.0.0/8")
    return tuple(filter(None, parsed))


def _cluster_cidrs(value: str) -> tuple[Network, ...]:
    networks = _networks(value)
    if len({network.version for network in networks}) < len(networks):
        raise ValueError("must be one CIDR, or one of each family")
    return networks


def _node_port_addresses(value: str | list[Any]) -> tuple[Network | str, ...] | str:
    """Either "primary" alone, or the ranges, with "primary" ahead of them if it is among the keywords."""
    items = _items(value)
    for keyword in _NODE_PORT_KEYWORDS:
        if items.count(keyword) > 1:
            raise ValueError(f"has {keyword} twice")
    try:
        networks = _networks([text for item in items for text in _NODE_PORT_KEYWORDS.get(item, [item])])
    except ValueError as error:
        raise ValueError(f"{error}, and of the keywords {', '.join(_NODE_PORT_KEYWORDS)}") from None
    if "primary" not in items:
        return networks
    return ("primary", *networks) if networks else "primary"


def _interface(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_.-]{0,15}", text):
        raise ValueError("is not an interface name: up to 15 letters, digits and _.-")
    return text


def _feature_gates(value: str | dict[Any, Any]) -> tuple[tuple[str, bool], ...]:
    pairs = value.items() if isinstance(value, dict) else (item.partition("=")[::2] for item in _items(value))
    return tuple((str(name).strip(), _boolean(str(state).strip())) for name, state in pairs)


def _backend_options(texts: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    if not all(re.match(r"[^.=]+\.[^=]+=", text) for text in texts):
        raise ValueError("is not MODE.NAME=VALUE")
    return tuple(text.partition("=")[::2] for text in texts)


def _texts(value: tuple[Network | str, ...] | str) -> list[str] | None:
    return [value] if isinstance(value, str) else list(map(str, value)) or None


TEXT = ValueType("TEXT", str)
PATH = ValueType("PATH", str)
PATHS = ValueType("PATH", tuple, repeatable=True)
NUMBER = ValueType("N", float, (int, float))
ANYTHING = ValueType("TEXT", lambda value: value, (object,))
NODE_NAME = ValueType("NAME", lambda text: text.strip().lower())
BOOLEAN = ValueType("", _boolean, (bool,))
DURATION = ValueType("DURATION", parse_duration, (str, int), format_duration)
PERIOD = ValueType("DURATION", _period, (str, int), format_duration)
ADDRESS = ValueType("IP", _address)
BIND_ADDRESS = ValueType("IP:PORT", _bind_address, dump=lambda value: str(value or ""))
NETWORKS = ValueType("CIDRS", _networks, (list,), _texts, repeatable=True)
NAMES = ValueType("NAMES", lambda value: tuple(_items(value)), (list,), list, repeatable=True)
CLUSTER_CIDRS = ValueType("CIDRS", _cluster_cidrs, dump=lambda value: ",".join(map(str, value)))
NODE_PORT_ADDRESSES = ValueType("CIDRS", _node_port_addresses, (list,), _texts, repeatable=True)
INTERFACE = ValueType("NAME", _interface)
BACKEND_OPTIONS = ValueType("MODE.NAME=VALUE", _backend_options, repeatable=True)
FEATURE_GATES = ValueType("NAME=BOOL", _feature_gates, (dict,), dict, repeatable=True)
