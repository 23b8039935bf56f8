"""Noticing endpoints that leave a SYN or a datagram unanswered, in sets that packets fill.

A client's packet adds an element to `waiting`, and the reply deletes it. `add` does not renew a timeout, so what is
left of that tells for how long the client has waited. A busy endpoint would have an element made and freed for each
connection, so one that has just answered anybody is in `answered`, and gets none.
"""

import socket
from collections.abc import Iterator

from vipline.addresses import Family, unpack
from vipline.backend import Sign
from vipline.kernel.nftables.messages import Nftables, Table
from vipline_backends.kit.nft import datatypes, elements, matches, values
from vipline_backends.kit.nft.objects import Chain, Item, Set
from vipline_backends.kit.nft.statements import RETURN, Dynset, InSet, Match, Rule, jump
from vipline_backends.kit.nft.values import DADDR, L4PROTO, SADDR, Bitwise, concatenate

WAITING, _ANSWERED, _CHAIN = "waiting", "answered", "note-waiting"
# The core asks twice a second. The kernel keeps a timeout in ticks, and these are whole at any rate of them.
_WAITING_SECONDS, _ANSWERED_SECONDS, _PATIENCE_SECONDS = 2, 0.3, 0.3
_MAX_ELEMENTS = 16384


def _has_tcp_flag(*names: str) -> Rule:
    mask = bytes([sum(datatypes.TCP_FLAGS[it] for it in names)])
    return matches.is_protocol("tcp"), Match(Bitwise(values.TCP_FLAGS, "&", mask), b"\0", negated=True)


def items(family: Family) -> Iterator[Item]:
    address, source, destination = datatypes.ADDRESS[family], SADDR[family], DADDR[family]
    yield Set(WAITING, (address, address, datatypes.PROTOCOL), size=_MAX_ELEMENTS)
    yield Set(_ANSWERED, (address,), size=_MAX_ELEMENTS)
    is_reply = Match(values.CT_DIRECTION, b"\1")
    forget = Dynset("delete", WAITING, concatenate(destination, source, L4PROTO))
    note = Dynset("add", WAITING, concatenate(source, destination, L4PROTO), timeout_seconds=_WAITING_SECONDS)
    rules: tuple[Rule, ...] = (
        (is_reply, forget, Dynset("update", _ANSWERED, source, timeout_seconds=_ANSWERED_SECONDS)),
        (is_reply, RETURN),
        (*_has_tcp_flag("rst"), RETURN),
        (InSet(destination, _ANSWERED, negated=True), note),
    )
    yield Chain(_CHAIN, rules)


def noting_rules(*tests: Rule) -> list[Rule]:
    """For a hook where packets have the endpoint's address. They note the flows that pass any of the tests.

    A packet of an established TCP connection costs two comparisons.
    """
    kinds = _has_tcp_flag("syn", "rst"), (matches.is_protocol("udp"),)
    return [(*kind, *test, jump(_CHAIN)) for kind in kinds for test in tests]


def read(nftables: Nftables, table: Table) -> Iterator[Sign]:
    size = datatypes.ADDRESS[table.family].size
    for packed in nftables.changing_elements(table, WAITING):
        milliseconds = int.from_bytes(elements.fields_of(packed).get(elements.NFTA_SET_ELEM_EXPIRATION, b""))
        if milliseconds <= 1000 * (_WAITING_SECONDS - _PATIENCE_SECONDS) and (key := elements.key_of(packed)):
            yield Sign(unpack(key[size : 2 * size]), unpack(key[:size]), key[2 * size] == socket.IPPROTO_UDP)
