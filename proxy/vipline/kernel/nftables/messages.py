"""Listing what tables hold, and committing transactions."""

import contextlib
import errno
import os
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from vipline.addresses import FAMILIES, Family
from vipline.kernel.netlink import (
    NETLINK_NETFILTER,
    NLM_F_DUMP,
    Netlink,
    attribute,
    attributes,
    each_attribute,
    message,
    nested,
    string,
    text_of,
)

_NFNL_SUBSYS_NFTABLES = 10
_NFNL_MSG_BATCH_BEGIN, _NFNL_MSG_BATCH_END = 0x10, 0x11
# A message's type has the subsystem in its upper byte.
NFT_MSG_NEWTABLE, NFT_MSG_GETTABLE, NFT_MSG_DELTABLE = 0xA00, 0xA01, 0xA02
NFT_MSG_NEWCHAIN, NFT_MSG_GETCHAIN, NFT_MSG_DELCHAIN = 0xA03, 0xA04, 0xA05
NFT_MSG_NEWRULE, NFT_MSG_GETRULE, NFT_MSG_DELRULE = 0xA06, 0xA07, 0xA08
NFT_MSG_NEWSET, NFT_MSG_GETSET, NFT_MSG_DELSET = 0xA09, 0xA0A, 0xA0B
NFT_MSG_NEWSETELEM, NFT_MSG_GETSETELEM, NFT_MSG_DELSETELEM = 0xA0C, 0xA0D, 0xA0E
NFT_MSG_NEWGEN, NFT_MSG_GETGEN = 0xA0F, 0xA10
NLM_F_NONREC, NLM_F_APPEND = 0x100, 0x800

NFTA_TABLE_NAME, NFTA_TABLE_FLAGS, NFTA_TABLE_USERDATA = 1, 2, 6
NFT_TABLE_F_DORMANT = 0x1
NFTA_CHAIN_HANDLE, NFTA_CHAIN_NAME, NFTA_CHAIN_HOOK, NFTA_CHAIN_POLICY, NFTA_CHAIN_USE = 2, 3, 4, 5, 6
NFTA_CHAIN_TYPE, NFTA_CHAIN_FLAGS = 7, 10
NFTA_HOOK_HOOKNUM, NFTA_HOOK_PRIORITY, NFTA_HOOK_DEV, NFTA_HOOK_DEVS = 1, 2, 3, 4
# In the order of enum nf_inet_hooks.
HOOKS = "prerouting", "input", "forward", "output", "postrouting", "ingress"
NFTA_RULE_CHAIN, NFTA_RULE_HANDLE, NFTA_RULE_EXPRESSIONS, NFTA_RULE_COMPAT, NFTA_RULE_USERDATA = 2, 3, 4, 5, 7
NFTA_SET_ELEM_LIST_SET, NFTA_SET_ELEM_LIST_ELEMENTS = 2, 3
NFTA_LIST_ELEM, NFTA_EXPR_NAME, NFTA_EXPR_DATA = 1, 1, 2
_NFTA_GEN_ID = 1

NFPROTO: dict[Family, int] = {4: 2, 6: 10}
NFPROTO_BY_NAME = {"inet": 1, "ip": 2, "netdev": 5, "ip6": 10}
NFT_FAMILIES: dict[Family, str] = {4: "ip", 6: "ip6"}
NFGENMSG_SIZE = 4
_BATCH_HEADER = struct.pack("!xxH", _NFNL_SUBSYS_NFTABLES)
_NLA_LENGTH = struct.Struct("=H").unpack_from
_ELEMENT_DUMP_ATTEMPTS = 5

# The attributes of one object, by their numbers.
Fields = dict[int, bytes]


class Table(NamedTuple):
    family: Family
    name: str

    def __str__(self) -> str:
        return f"{NFT_FAMILIES[self.family]} {self.name}"

    def header(self) -> bytes:
        """Every message about a table, or about anything in it, starts with these bytes."""
        return bytes([NFPROTO[self.family], 0, 0, 0]) + string(NFTA_TABLE_NAME, self.name)

    def is_subject_of(self, payload: bytes) -> bool:
        header = self.header()
        return payload[0] == header[0] and payload.startswith(header[NFGENMSG_SIZE:], NFGENMSG_SIZE)


class Request(NamedTuple):
    """One message of a transaction. `subject` says what it is about, for an error message."""

    kind: int
    flags: int
    payload: bytes
    subject: str = ""


class Refused(OSError):
    """The kernel refused a transaction, and so none of it took effect."""

    def __init__(self, number: int, request: Request | None) -> None:
        super().__init__(number, os.strerror(number))
        self.request = request


class ListedRule(NamedTuple):
    chain: str
    handle: int
    # The name and the packed attributes of each expression.
    expressions: list[tuple[str, bytes]]
    fields: Fields


class Nftables(Netlink):
    """A socket to nf_tables. After a listing, `was_interrupted` tells whether any commit came in the middle of one."""

    def __init__(self) -> None:
        super().__init__(NETLINK_NETFILTER)

    def is_supported(self) -> bool:
        try:
            self.generation()
        except OSError as error:
            if error.errno in (errno.EINVAL, errno.EOPNOTSUPP):
                return False
            raise
        return True

    def generation(self) -> int:
        """The ruleset's generation id, which each commit to any table increments."""
        (reply,) = self.request(NFT_MSG_GETGEN, 0, bytes(NFGENMSG_SIZE))
        return int.from_bytes(attributes(reply, NFGENMSG_SIZE)[_NFTA_GEN_ID])

    def _get(self, kind: int, payload: bytes) -> Fields | None:
        try:
            (reply,) = self.request(kind, 0, payload)
        except FileNotFoundError:
            return None
        return attributes(reply, NFGENMSG_SIZE)

    def dump_family(self, kind: int, nfproto: int, selector: bytes = b"") -> Iterator[Fields]:
        """The objects of every table of a family, or those that the selector's attributes name."""
        replies = self.request(kind, NLM_F_DUMP, bytes([nfproto, 0, 0, 0]) + selector)
        return (attributes(reply, NFGENMSG_SIZE) for reply in replies)

    def _dump(self, kind: int, table: Table, selector: bytes = b"") -> Iterator[Fields]:
        with contextlib.suppress(FileNotFoundError):
            for reply in self.request(kind, NLM_F_DUMP, table.header() + selector):
                if table.is_subject_of(reply):
                    yield attributes(reply, NFGENMSG_SIZE)

    def table(self, table: Table) -> Fields | None:
        return self._get(NFT_MSG_GETTABLE, table.header())

    def chain(self, table: Table, name: str) -> Fields | None:
        return self._get(NFT_MSG_GETCHAIN, table.header() + string(NFTA_CHAIN_NAME, name))

    def chains(self, table: Table) -> dict[str, Fields]:
        """The kernel lists every chain of the family, and keeps its place by counting them.

        So a commit that adds or deletes a chain of any table can make an interrupted listing skip some of these.
        """
        return {text_of(fields[NFTA_CHAIN_NAME]): fields for fields in self._dump(NFT_MSG_GETCHAIN, table)}

    def rules(self, table: Table, chain: str = "") -> list[ListedRule]:
        """The rules of one chain, or of the whole table, in order."""
        return [
            ListedRule(
                text_of(fields[NFTA_RULE_CHAIN]),
                int.from_bytes(fields[NFTA_RULE_HANDLE]),
                split_expressions(fields.get(NFTA_RULE_EXPRESSIONS, b"")),
                fields,
            )
            for fields in self._dump(NFT_MSG_GETRULE, table, string(NFTA_RULE_CHAIN, chain) if chain else b"")
        ]

    def sets(self, table: Table) -> list[Fields]:
        return list(self._dump(NFT_MSG_GETSET, table))

    def element(self, table: Table, name: str, identity: bytes) -> bytes | None:
        """The element with this key, as a listing would give it."""
        selector = string(NFTA_SET_ELEM_LIST_SET, name) + nested(NFTA_SET_ELEM_LIST_ELEMENTS, identity)
        fields = self._get(NFT_MSG_GETSETELEM, table.header() + selector)
        return fields[NFTA_SET_ELEM_LIST_ELEMENTS] if fields else None

    def elements(self, table: Table, name: str) -> set[bytes]:
        """The kernel does not mark an interrupted listing of elements, so this has a check of its own.

        A hash table that is resized during a listing repeats some elements and skips others.
        """
        for _ in range(_ELEMENT_DUMP_ATTEMPTS):
            found = self.changing_elements(table, name)
            distinct = set(found)
            if len(distinct) == len(found):
                break
        return distinct

    def changing_elements(self, table: Table, name: str) -> list[bytes]:
        """One listing, each element as its whole attribute. For a set that packets keep changing."""
        found: list[bytes] = []
        for fields in self._dump(NFT_MSG_GETSETELEM, table, string(NFTA_SET_ELEM_LIST_SET, name)):
            data = fields.get(NFTA_SET_ELEM_LIST_ELEMENTS, b"")
            offset = 0
            while offset < len(data):
                end = offset + (_NLA_LENGTH(data, offset)[0] or len(data))
                found.append(data[offset:end])
                offset = end
        return found

    def attempt(self, requests: Sequence[Request], *, commits: bool) -> dict[int, int]:
        """Return the errno of each request that fails, by its index, and of the batch as a whole under -1.

        One failure undoes them all. Without `commits`, the kernel checks the requests and then undoes them.
        """
        messages = [message(_NFNL_MSG_BATCH_BEGIN, 0, _BATCH_HEADER)]
        messages += (
            message(request.kind, request.flags, request.payload, number) for number, request in enumerate(requests, 1)
        )
        if commits:
            messages.append(message(_NFNL_MSG_BATCH_END, 0, _BATCH_HEADER))
        return {sequence - 1: number for sequence, number in self.write(b"".join(messages)).items()}

    def commit(self, requests: Sequence[Request]) -> None:
        for index, number in self.attempt(requests, commits=True).items() if requests else ():
            raise Refused(number, requests[index] if index >= 0 else None)


def hook_attribute(hook: str, priority: int) -> bytes:
    number = attribute(NFTA_HOOK_HOOKNUM, HOOKS.index(hook).to_bytes(4))
    return nested(NFTA_CHAIN_HOOK, number, attribute(NFTA_HOOK_PRIORITY, priority.to_bytes(4, signed=True)))


def hook_of(chain: Fields) -> tuple[str, int]:
    """The hook and priority of a base chain. The hooks of the netdev family have other names."""
    hook = attributes(chain[NFTA_CHAIN_HOOK])
    return HOOKS[int.from_bytes(hook[NFTA_HOOK_HOOKNUM])], int.from_bytes(hook[NFTA_HOOK_PRIORITY], signed=True)


def split_expressions(packed_list: bytes) -> list[tuple[str, bytes]]:
    listed = (attributes(packed) for _, packed in each_attribute(packed_list))
    return [(text_of(expression[NFTA_EXPR_NAME]), expression.get(NFTA_EXPR_DATA, b"")) for expression in listed]


def existing_tables(name: str) -> list[Table]:
    """The tables of this name, in both families. A kernel without nftables has none."""
    with Nftables() as nftables:
        tables = [Table(family, name) for family in FAMILIES] if nftables.is_supported() else []
        return [table for table in tables if nftables.table(table) is not None]


def delete_tables(name: str) -> None:
    if tables := existing_tables(name):
        with Nftables() as nftables:
            for table in tables:
                try:
                    nftables.commit([Request(NFT_MSG_DELTABLE, 0, table.header())])
                except Refused as error:
                    if error.errno != errno.ENOENT:
                        raise


def delete_if_empty(table: Table, chains: Iterable[str]) -> None:
    """Delete each of the chains, and then the table. The kernel refuses those that hold anything."""
    deletions = [
        Request(NFT_MSG_DELCHAIN, NLM_F_NONREC, table.header() + string(NFTA_CHAIN_NAME, chain)) for chain in chains
    ]
    with Nftables() as nftables:
        for deletion in *deletions, Request(NFT_MSG_DELTABLE, NLM_F_NONREC, table.header()):
            nftables.attempt([deletion], commits=True)
