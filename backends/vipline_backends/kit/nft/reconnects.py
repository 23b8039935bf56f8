"""Noting clients that send a new SYN on an answered conntrack entry, as one that reconnects from a fixed port does."""

from collections.abc import Iterator

from vipline.addresses import Family
from vipline.backend import Reconnect
from vipline.kernel.nftables.messages import Nftables, Table
from vipline_backends.kit.nft import datatypes, elements, matches, values
from vipline_backends.kit.nft.objects import Set
from vipline_backends.kit.nft.statements import Dynset, Match, Rule

SET_NAME = "reconnects"
# The core reads the set twice a second, and a client repeats its SYN.
_TIMEOUT_SECONDS = 2
_MAX_ELEMENTS = 4096


def declaration(family: Family) -> Set:
    return Set(SET_NAME, (datatypes.ADDRESS[family], datatypes.PORT) * 2, size=_MAX_ELEMENTS)


def rule(family: Family) -> Rule:
    """For a hook after DNAT and before masquerade."""
    syn = datatypes.TCP_FLAGS["syn"]
    ack = datatypes.TCP_FLAGS["ack"]
    key = values.concatenate(values.SADDR[family], values.SPORT, values.DADDR[family], values.DPORT)
    return (
        matches.is_protocol("tcp"),
        Match(values.Bitwise(values.TCP_FLAGS, "&", bytes([syn | ack])), bytes([syn])),
        matches.in_state("established"),
        matches.has_any_bit(values.CT_STATUS, datatypes.CT_STATUSES["dnat"]),
        Dynset("add", SET_NAME, key, timeout_seconds=_TIMEOUT_SECONDS),
    )


def read(nftables: Nftables, table: Table) -> Iterator[Reconnect]:
    for packed in nftables.changing_elements(table, SET_NAME):
        if key := elements.key_of(packed):
            client = key[: len(key) // 2]
            endpoint = key[len(key) // 2 :]
            yield Reconnect(elements.unpack_endpoint(client), elements.unpack_endpoint(endpoint))
