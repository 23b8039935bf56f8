"""Chains and sets: their declarations in nft's syntax, and their netlink attributes in both directions."""

from typing import NamedTuple

from msgspec import Struct

from vipline.kernel.netlink import attribute, attributes, nested, string, text_of
from vipline.kernel.nftables.messages import (
    NFTA_CHAIN_HOOK,
    NFTA_CHAIN_NAME,
    NFTA_CHAIN_POLICY,
    NFTA_CHAIN_TYPE,
    Fields,
    Table,
    hook_attribute,
    hook_of,
)
from vipline_backends.kit.nft import datatypes
from vipline_backends.kit.nft.datatypes import Type, host_u32
from vipline_backends.kit.nft.statements import Rule

NFTA_SET_NAME, NFTA_SET_FLAGS = 2, 3
_NFTA_SET_KEY_TYPE, _NFTA_SET_KEY_LEN, _NFTA_SET_DATA_TYPE, _NFTA_SET_DATA_LEN = 4, 5, 6, 7
_NFTA_SET_DESC, _NFTA_SET_ID, _NFTA_SET_USERDATA, _NFTA_SET_DESC_SIZE = 9, 10, 13, 1
NFT_SET_ANONYMOUS, _NFT_SET_MAP, _NFT_SET_TIMEOUT, _NFT_SET_EVAL = 0x1, 0x8, 0x10, 0x20
_NFTNL_UDATA_SET_KEYBYTEORDER, _NFTNL_UDATA_SET_DATABYTEORDER = 0, 1
_BYTEORDER_INVALID, _BYTEORDER_HOST_ENDIAN, _BYTEORDER_BIG_ENDIAN = 0, 1, 2
_POLICIES = "drop", "accept"  # NF_DROP, NF_ACCEPT


class Hook(NamedTuple):
    type: str
    name: str
    priority: int
    policy: str = "accept"

    def __str__(self) -> str:
        return f"type {self.type} hook {self.name} priority {self.priority}; policy {self.policy};"


class Chain(Struct, frozen=True):
    name: str
    rules: tuple[Rule, ...] = ()
    hook: Hook | None = None

    def declaration(self, table: Table) -> str:
        return f"chain {table} {self.name}" + (f" {{ {self.hook} }}" if self.hook else "")

    def attributes(self) -> bytes:
        name = string(NFTA_CHAIN_NAME, self.name)
        hook = self.hook
        if hook is None:
            return name
        where = hook_attribute(hook.name, hook.priority)
        return name + where + _u32(NFTA_CHAIN_POLICY, _POLICIES.index(hook.policy)) + string(NFTA_CHAIN_TYPE, hook.type)

    @classmethod
    def parse(cls, fields: Fields, rules: tuple[Rule, ...]) -> "Chain":
        hook = None
        if NFTA_CHAIN_HOOK in fields:
            hook = Hook(
                text_of(fields[NFTA_CHAIN_TYPE]),
                *hook_of(fields),
                _POLICIES[int.from_bytes(fields[NFTA_CHAIN_POLICY])],
            )
        return cls(text_of(fields[NFTA_CHAIN_NAME]), rules, hook)


class Set(Struct, frozen=True):
    """A set, or with a value type a map. One that has a size is filled by packets, and its elements time out."""

    name: str
    key_type: Type
    value_type: Type = ()
    size: int = 0
    # Flags that we would not give to such a set, found on one in the kernel.
    odd_flags: int = 0

    @property
    def _flags(self) -> int:
        return (_NFT_SET_MAP if self.value_type else 0) | (_NFT_SET_EVAL | _NFT_SET_TIMEOUT if self.size else 0)

    def declaration(self, table: Table) -> str:
        types = " : ".join(
            " . ".join(part.name for part in parts) for parts in (self.key_type, self.value_type) if parts
        )
        dynamic = f" size {self.size}; flags dynamic,timeout;" if self.size else ""
        return f"{'map' if self.value_type else 'set'} {table} {self.name} {{ type {types};{dynamic} }}"

    def attributes(self) -> bytes:
        parts = [string(NFTA_SET_NAME, self.name), _u32(NFTA_SET_FLAGS, self._flags), _u32(_NFTA_SET_ID, 0)]
        parts += _u32(_NFTA_SET_KEY_TYPE, datatypes.type_number(self.key_type)), _size(_NFTA_SET_KEY_LEN, self.key_type)
        # The userdata is for nft, which would otherwise list marks and priorities with their bytes swapped.
        userdata = _byte_order(_NFTNL_UDATA_SET_KEYBYTEORDER, self.key_type)
        if self.value_type:
            parts.append(_u32(_NFTA_SET_DATA_TYPE, datatypes.type_number(self.value_type)))
            parts.append(_size(_NFTA_SET_DATA_LEN, self.value_type))
            userdata += _byte_order(_NFTNL_UDATA_SET_DATABYTEORDER, self.value_type)
        if self.size:
            parts.append(nested(_NFTA_SET_DESC, _u32(_NFTA_SET_DESC_SIZE, self.size)))
        return b"".join(parts) + attribute(_NFTA_SET_USERDATA, userdata)

    @classmethod
    def parse(cls, fields: Fields) -> "Set":
        def number(kind: int) -> int:
            return int.from_bytes(fields.get(kind, b""))

        name = text_of(fields[NFTA_SET_NAME])
        value_type = Type()
        key_type = datatypes.type_from_kernel(number(_NFTA_SET_KEY_TYPE), number(_NFTA_SET_KEY_LEN))
        if _NFTA_SET_DATA_TYPE in fields:
            value_type = datatypes.type_from_kernel(number(_NFTA_SET_DATA_TYPE), number(_NFTA_SET_DATA_LEN))
        size = int.from_bytes(attributes(fields.get(_NFTA_SET_DESC, b"")).get(_NFTA_SET_DESC_SIZE, b""))
        return cls(
            name, key_type, value_type, size, number(NFTA_SET_FLAGS) ^ cls(name, key_type, value_type, size)._flags
        )


class StaticElement(NamedTuple):
    """An element that is part of the table's structure, and not one frontend's: it comes and goes with the chains."""

    set: str
    packed: bytes


Item = Chain | Set | StaticElement


def _u32(kind: int, number: int) -> bytes:
    return attribute(kind, number.to_bytes(4))


def _size(kind: int, parts: Type) -> bytes:
    return _u32(kind, datatypes.type_size(parts))


def _byte_order(kind: int, parts: Type) -> bytes:
    order = _BYTEORDER_HOST_ENDIAN if parts[0].is_host_endian else _BYTEORDER_BIG_ENDIAN
    return bytes([kind, 4]) + host_u32(order if len(parts) == 1 and parts[0].size else _BYTEORDER_INVALID)
