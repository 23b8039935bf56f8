"""How a setting is declared."""

from dataclasses import field
from typing import Any, NamedTuple, TypeVar

from vipline.config.values import ValueType

T = TypeVar("T")


class Spelling(NamedTuple):
    """A flag and a field of KubeProxyConfiguration. Either may be empty."""

    flag: str
    field: str = ""
    # kube-proxy reads some settings from the section of the mode in use. Empty means every mode.
    modes: tuple[str, ...] = ()


class Option(NamedTuple):
    type: ValueType
    default: Any
    help: str
    spellings: tuple[Spelling, ...]
    # Without this, a zero in a configuration file means the default.
    zero_is_kept: bool = False


def setting(default: T, type: ValueType, help: str, *names: str | Spelling, zero_is_kept: bool = False) -> T:
    """`names` is a flag and optionally a field, or several spellings."""
    plain = [name for name in names if isinstance(name, str)]
    spellings = tuple(name for name in names if isinstance(name, Spelling))
    option = Option(type, default, help, spellings or (Spelling(plain[0], "".join(plain[1:])),), zero_is_kept)
    return field(default=default, metadata={"option": option})
