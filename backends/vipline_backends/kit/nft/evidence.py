"""Evidence of how endpoints answer clients, in sets that packets fill and the daemon reads.

The sets are keyed by endpoint and never by client, so their size does not follow the traffic. A healthy endpoint
costs a packet one lookup. Elements only expire: before Linux 6.5, a `delete` from the packet path leaks their place.
"""

import socket
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import Literal

from vipline.addresses import Family, unpack
from vipline.backend import Sign
from vipline.kernel.nftables.messages import Nftables, Table
from vipline.model import PROTOCOL_NAMES, Endpoint, Protocol
from vipline_backends.kit.nft import datatypes, elements, matches, values
from vipline_backends.kit.nft.objects import Chain, Item, Set
from vipline_backends.kit.nft.shapes import Shape
from vipline_backends.kit.nft.statements import RETURN, Dynset, InSet, Match, Rule, goto, jump
from vipline_backends.kit.nft.values import CT_STATUS, DADDR, DPORT, L4PROTO, SADDR, SPORT, Bitwise, Key, concatenate

# Sets keyed by endpoint: those that have just sent a client a packet, and those that have ever replied over UDP.
HEARD = "heard"
_REPLIED = "replied"
# Sets keyed by frontend and endpoint.
_ASKED = "asked"
_REFUSED = "refused"
_ACCEPTED = "accepted"
REQUEST_CHAIN = "monitor-request"
REPLY_CHAIN = "monitor-reply"
# Features of a table: some pool is monitored, and some pool's TCP data is.
MONITORED = "monitored"
MONITORED_DATA = "monitored-data"

# The core reads twice a second. `asked` must expire before `heard`, or an endpoint that answered would look silent.
# The kernel keeps a timeout in ticks, and these timeouts are whole ticks at any CONFIG_HZ.
HEARD_SECONDS = 1
SIGN_SECONDS = 0.9
# An endpoint that has not replied to a datagram for this long counts as one that never does.
REPLIED_SECONDS = 3600
# A younger element of `asked` may only be waiting out the round trip.
MIN_UNANSWERED_SECONDS = 0.25
# The kernel allocates buckets in advance for the low 16 bits of a size, and walks them all for each listing.
SET_SIZE = 65536

ICMP_PROTOCOLS = {4: socket.IPPROTO_ICMP, 6: socket.IPPROTO_ICMPV6}
_DEST_UNREACH = {4: 3, 6: 1}  # ICMP_DEST_UNREACH, ICMPV6_DEST_UNREACH
_PORT_UNREACH = {4: 3, 6: 4}  # ICMP_PORT_UNREACH, ICMPV6_PORT_UNREACH
# ICMP_NET_UNREACH and ICMP_HOST_UNREACH; ICMPV6_NOROUTE and ICMPV6_ADDR_UNREACH. Other codes are a firewall's verdict.
_NO_PATH = {4: (0, 1), 6: (0, 3)}

IS_REPLY = Match(values.CT_DIRECTION, b"\1")
IS_TCP_FLOW, _IS_UDP_FLOW = (matches.is_protocol(protocol, values.CT_PROTOCOL) for protocol in ("tcp", "udp"))
_IS_UDP = matches.is_protocol("udp")
# A packet between the node and itself meets the output hook and then prerouting, and must count once.
_SKIP_SECOND_PASS: Rule = matches.is_interface(values.IIFNAME, "lo"), RETURN


def _flag_bits(*names: str) -> bytes:
    return bytes([sum(datatypes.TCP_FLAGS[name] for name in names)])


def _has_any_flag(*names: str) -> Rule:
    return matches.is_protocol("tcp"), Match(Bitwise(values.TCP_FLAGS, "&", _flag_bits(*names)), b"\0", negated=True)


def _has_all_flags(*names: str) -> Rule:
    return matches.is_protocol("tcp"), Match(Bitwise(values.TCP_FLAGS, "&", _flag_bits(*names)), _flag_bits(*names))


def is_icmp(family: Family) -> Match:
    return Match(L4PROTO, bytes([ICMP_PROTOCOLS[family]]))


def flow_frontend(family: Family, is_node_port: bool = False) -> Key:
    """Where the client sent the flow. nft reads the port's type only after a test of the flow's protocol."""
    address = values.CT_ORIGINAL_DADDR[family]
    masked = matches.prefix_of(address, 0) if is_node_port else address
    return concatenate(masked, values.CT_PROTOCOL, values.CT_ORIGINAL_DPORT)


def flow_endpoint(family: Family) -> Key:
    return concatenate(values.CT_REPLY_SADDR[family], values.CT_REPLY_SPORT)


def items(family: Family, *, monitors_data: bool, on_failure: Rule = (), on_accept: Rule = ()) -> Iterator[Item]:
    """The two chains are for hooks where packets have the endpoint's address.

    `on_failure` gets a SYN that is refused, unreachable or retransmitted, and `on_accept` a SYN-ACK.
    """
    endpoint_type = datatypes.ADDRESS[family], datatypes.PORT
    for name in HEARD, _REPLIED:
        yield Set(name, matches.key_type(family), size=SET_SIZE)
    for name in _ASKED, _REFUSED, _ACCEPTED:
        yield Set(name, (*matches.key_type(family), *endpoint_type), size=SET_SIZE)
    yield from _request_chains(family, monitors_data, on_failure)
    yield from _reply_chains(family, on_failure, on_accept)
    yield from _icmp_chains(family, on_failure)


def features(shape: Shape) -> set[str]:
    pools = shape.pools()
    flags = {
        MONITORED: any(pool.is_monitored for pool in pools),
        MONITORED_DATA: any(pool.monitors_data for pool in pools),
    }
    return {feature for feature, is_used in flags.items() if is_used}


def after_dnat_items() -> tuple[Rule, Chain]:
    """For a hook just after DNAT: the rule that monitors translated flows, and the chain that it leads to."""
    is_translated = matches.has_any_bit(CT_STATUS, datatypes.CT_STATUSES["dnat"])
    return (is_translated, jump("monitor-flow")), Chain(
        "monitor-flow", ((IS_REPLY, goto(REPLY_CHAIN)), (goto(REQUEST_CHAIN),))
    )


def _note(name: str, family: Family) -> Dynset:
    """`add` does not renew a timeout, so the time that is left tells an element's age."""
    return Dynset("add", name, concatenate(flow_frontend(family), flow_endpoint(family)), timeout_seconds=SIGN_SECONDS)


def _request_chains(family: Family, monitors_data: bool, on_failure: Rule) -> Iterator[Chain]:
    endpoint = concatenate(DADDR[family], L4PROTO, DPORT)
    is_silent = InSet(endpoint, HEARD, negated=True)
    # A bare ACK expects no answer. Many UDP servers never give one.
    expects_answer = _has_any_flag("syn", "psh") if monitors_data else _has_any_flag("syn")
    yield Chain(
        REQUEST_CHAIN,
        (
            (*expects_answer, is_silent, goto("tcp-unanswered")),
            (_IS_UDP, is_silent, InSet(endpoint, _REPLIED), _note(_ASKED, family)),
        ),
    )
    rules: list[Rule] = [_SKIP_SECOND_PASS, (IS_TCP_FLOW, _note(_ASKED, family))]
    if on_failure:
        is_retransmitted = matches.has_any_bit(CT_STATUS, datatypes.CT_STATUSES["confirmed"])
        rules.append((*_has_any_flag("syn"), is_retransmitted, *on_failure))
    yield Chain("tcp-unanswered", tuple(rules))


def _reply_chains(family: Family, on_failure: Rule, on_accept: Rule) -> Iterator[Chain]:
    endpoint = concatenate(SADDR[family], L4PROTO, SPORT)
    yield Chain(
        REPLY_CHAIN,
        (
            (InSet(endpoint, HEARD, negated=True), jump("first-reply")),
            (*_has_any_flag("syn", "rst"), goto("handshake-reply")),
        ),
    )
    # Conntrack counts an ICMP error as a reply, though a router may have sent it.
    yield Chain(
        "first-reply",
        (
            (is_icmp(family), goto("icmp-error")),
            (_IS_UDP, Dynset("update", _REPLIED, endpoint, timeout_seconds=REPLIED_SECONDS)),
            (Dynset("add", HEARD, endpoint, timeout_seconds=HEARD_SECONDS),),
        ),
    )
    # Conntrack kills an entry whose first reply is a reset.
    dying = datatypes.CT_STATUSES["dying"]
    assured = datatypes.CT_STATUSES["assured"]
    answers_syn = matches.bits_equal(CT_STATUS, dying | assured, dying)
    has_refused = InSet(concatenate(flow_frontend(family), flow_endpoint(family)), _REFUSED)
    rules: list[Rule] = [
        (*_has_all_flags("rst", "ack"), answers_syn, goto("tcp-refused")),
        (*_has_any_flag("rst"), RETURN),
        (IS_TCP_FLOW, has_refused, _note(_ACCEPTED, family)),
        on_accept,
    ]
    yield Chain("handshake-reply", tuple(filter(None, rules)))
    rules = [_SKIP_SECOND_PASS, (IS_TCP_FLOW, _note(_REFUSED, family)), on_failure]
    yield Chain("tcp-refused", tuple(filter(None, rules)))


def _icmp_chains(family: Family, on_failure: Rule) -> Iterator[Chain]:
    def has_code(code: int) -> Rule:
        return is_icmp(family), Match(values.ICMP_CODE[family], bytes([code]))

    is_other_type = Match(values.ICMP_TYPE[family], bytes([_DEST_UNREACH[family]]), negated=True)
    rules: list[Rule] = [
        _SKIP_SECOND_PASS,
        (is_icmp(family), is_other_type, RETURN),
        (*has_code(_PORT_UNREACH[family]), goto("port-unreachable")),
    ]
    if on_failure:
        is_unanswered = matches.bits_equal(CT_STATUS, datatypes.CT_STATUSES["seen-reply"], 0)
        rules += ((*has_code(code), is_unanswered, *on_failure) for code in _NO_PATH[family])
    yield Chain("icmp-error", tuple(rules))
    yield Chain("port-unreachable", ((_IS_UDP_FLOW, _note(_REFUSED, family)),))


def read(nftables: Nftables, table: Table) -> tuple[list[Sign], set[tuple[Endpoint, Protocol]]]:
    """The signs, and the endpoints that have been heard. `heard` is read last, so that it has every answer."""
    asked = nftables.changing_elements(table, _ASKED)
    signs = list(_signs(table.family, nftables.changing_elements(table, _REFUSED), "refused"))
    if signs:
        signs += _signs(table.family, nftables.changing_elements(table, _ACCEPTED), "accepted")
    heard_keys = set(map(elements.key_of, nftables.changing_elements(table, HEARD)))
    unanswered = (packed for packed in asked if _heard_key(table.family, elements.key_of(packed)) not in heard_keys)
    signs += (sign for sign in _signs(table.family, unanswered, "unanswered") if sign.age >= MIN_UNANSWERED_SECONDS)
    return signs, set(filter(None, map(_heard_endpoint, heard_keys)))


def _heard_key(family: Family, sign_key: bytes) -> bytes:
    size = elements.key_size(family)
    protocol = sign_key[size - 8 : size - 4]
    return sign_key[size:-4] + protocol + sign_key[-4:]


@lru_cache(4096)
def _heard_endpoint(key: bytes) -> tuple[Endpoint, Protocol] | None:
    protocol = PROTOCOL_NAMES.get(key[-8])
    return (Endpoint(unpack(key[:-8]), int.from_bytes(key[-4:-2])), protocol) if protocol else None


def _signs(
    family: Family, listed: Iterable[bytes], outcome: Literal["unanswered", "refused", "accepted"]
) -> Iterator[Sign]:
    size = elements.key_size(family)
    for packed in listed:
        key = elements.key_of(packed)
        if destination := elements.unpack_key(key[:size]):
            endpoint = elements.unpack_endpoint(key[size:])
            milliseconds_left = int.from_bytes(elements.fields_of(packed).get(elements.NFTA_SET_ELEM_EXPIRATION, b""))
            age = SIGN_SECONDS - milliseconds_left / 1000
            yield Sign(endpoint.address, "", destination.protocol == "udp", destination, endpoint.port, outcome, age)
