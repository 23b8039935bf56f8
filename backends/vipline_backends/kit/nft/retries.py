"""Making a client repeat a SYN that has failed, and marking that SYN so that `retry_picks` sends it elsewhere.

- A refused SYN: the reset has killed the conntrack entry. The reset gets a wrong acknowledgement number, so a Linux
  client ignores it and resends within milliseconds (`tcp_rcv_synsent_state_process`). That works once, and never in
  a user namespace, where a packet may not be rewritten. Otherwise it is dropped, and the client resends in a second.
- ICMP host or net unreachable, as after a failed ARP, is dropped, since it would end the client's `connect`.
- A retransmitted SYN is listed for the daemon, which deletes its conntrack entry.

A connection is known by its sequence number, because a NAT in front of the client gives each SYN a new port.
"""

from collections.abc import Iterator

from vipline.addresses import Family
from vipline.backend import WaitingSyn
from vipline.kernel.nftables.expressions import Expression
from vipline.kernel.nftables.messages import Nftables, Table
from vipline_backends.kit.nft import datatypes, elements, evidence, matches, names, values
from vipline_backends.kit.nft.datatypes import CLASSID, host_u32
from vipline_backends.kit.nft.evidence import IS_TCP_FLOW, SET_SIZE, flow_frontend
from vipline_backends.kit.nft.fixed import CLEAR_PRIORITY
from vipline_backends.kit.nft.objects import Chain, Item, Set
from vipline_backends.kit.nft.statements import DROP, RETURN, Assign, Counter, Dynset, InSet, Rule, goto, jump
from vipline_backends.kit.nft.values import PRIORITY, Bitwise, Constant, Jhash, Key, Mapped, PacketField, concatenate

# The clients that have a connection to retry, so that all others cost one lookup.
CLIENTS = "retry-clients"
# Each client with the ids of the endpoints that have failed it.
FAILED = "retry-failed"
# This chain leaves in the priority how often the SYN has failed, from 0 to MAX_ATTEMPT.
COUNT_ATTEMPTS = "retry-attempt"
MAX_ATTEMPT = 3
ENDPOINT_IDS = 0x7FFF0
ENDPOINT_ID_SEED = 1
_MARKS = "retry-marks"
_BEGUN = "retry-begun"
_OPEN = "retry-open"
_WAITING = "retry-waiting"
# The frontends on which a connection has run out of retries, and those of them that have since accepted a client.
_DOWN = "retry-down"
_UP = "retry-up"
_COUNTER = "retry-count"
_MAX_WAITING = 4096

# A mark outlasts the gap between a client's third and fourth retransmission.
_MARK_SECONDS = 10
# Errors are hidden for this long after a connection's first. The next SYN's refusal then arrives within 3 s.
_REFUSAL_SECONDS = 1.5
# An ARP failure reports its waiting packets every 3 s, and the client may have to wait 3 s for its next SYN.
_UNREACHABLE_SECONDS = 4
_DOWN_SECONDS = 30
_UP_SECONDS = 5
# A reset acknowledges the SYN's number plus one, and any Fast Open data, so only the upper bits of the two agree.
_UPPER_BITS = b"\xff\xff\0\0"
_ANY_HASH = 0xFFFFFFFF
_IS_TCP = matches.is_protocol("tcp")


def items(family: Family, *, monitors_data: bool, rewrites_packets: bool, guard: Rule = ()) -> Iterator[Item]:
    """These include the items of `evidence`, whose chains lead here. A failure that `guard` rejects is not retried."""
    frontend = flow_frontend(family)
    address = datatypes.ADDRESS[family]
    on_accept = IS_TCP_FLOW, InSet(frontend, _DOWN), Dynset("update", _UP, frontend, timeout_seconds=_UP_SECONDS)
    yield from evidence.items(
        family, monitors_data=monitors_data, on_failure=(*guard, goto("failed")), on_accept=on_accept
    )
    yield Set(names.RETRY_SHAPES, (CLASSID,))
    yield Set(CLIENTS, (address,), size=SET_SIZE)
    yield Set(FAILED, (address, CLASSID), size=SET_SIZE)
    yield Set(_WAITING, (*matches.key_type(family), address, datatypes.PORT), size=_MAX_WAITING)
    yield from (Set(name, (CLASSID,), size=SET_SIZE) for name in (_MARKS, _BEGUN, _OPEN))
    yield from (Set(name, matches.key_type(family), size=SET_SIZE) for name in (_DOWN, _UP))
    yield from _marking_chains(family)
    yield from _hiding_chains(family, rewrites_packets)
    yield _attempt_chain(family)


def _connection(family: Family, number: Key) -> Rule:
    """Put a hash of the client, the frontend and a sequence number or port in the priority."""
    flow = values.CT_ORIGINAL_SADDR[family], values.CT_ORIGINAL_DADDR[family], values.CT_ORIGINAL_DPORT
    guard = IS_TCP_FLOW if number == values.CT_ORIGINAL_SPORT else _IS_TCP
    return guard, Assign(PRIORITY, Jhash(concatenate(number, *flow), _ANY_HASH))


def _upper_bits(number: PacketField) -> Bitwise:
    return Bitwise(number, "&", _UPPER_BITS)


def _mark_of(attempt: int) -> Key:
    """The key that says that the connection in the priority has failed this often."""
    return PRIORITY if attempt == 1 else Bitwise(PRIORITY, "^", host_u32(attempt - 1))


def _mark(attempt: int) -> Dynset:
    return Dynset("update", _MARKS, _mark_of(attempt), timeout_seconds=_MARK_SECONDS)


def _marking_chains(family: Family) -> Iterator[Chain]:
    """A statement that finds its set full ends its rule, and the error then reaches the client."""
    lookups: list[Rule] = []
    for name, is_node_port in (names.FRONTEND_SHAPES, False), (names.NODE_PORT_SHAPES, True):
        key = flow_frontend(family, is_node_port)
        lookups.append((IS_TCP_FLOW, Assign(PRIORITY, Mapped(key, name)), goto("failed-frontend")))
    yield Chain("failed", tuple(lookups))

    client = values.CT_ORIGINAL_SADDR[family]
    note_endpoint: Rule = (
        IS_TCP_FLOW,
        InSet(PRIORITY, names.RETRY_SHAPES),
        Assign(PRIORITY, Jhash(evidence.flow_endpoint(family), ENDPOINT_IDS, seed=ENDPOINT_ID_SEED)),
        Dynset("update", FAILED, concatenate(client, PRIORITY), timeout_seconds=_MARK_SECONDS),
        Dynset("update", CLIENTS, client, timeout_seconds=_MARK_SECONDS),
        jump("retry"),
    )
    yield Chain("failed-frontend", (note_endpoint, (CLEAR_PRIORITY,)))

    waiting = concatenate(flow_frontend(family), client, values.CT_ORIGINAL_SPORT)
    yield Chain(
        "retry",
        (
            (evidence.is_icmp(family), goto("retry-unreachable")),
            (evidence.IS_REPLY, goto("retry-refused")),
            (*_connection(family, _upper_bits(values.TCP_SEQUENCE)), jump("retry-mark")),
            (IS_TCP_FLOW, Dynset("add", _WAITING, waiting, timeout_seconds=evidence.SIGN_SECONDS)),
        ),
    )
    later: Iterator[Rule] = (
        (InSet(_mark_of(attempt - 1), _MARKS), _mark(attempt)) for attempt in range(MAX_ATTEMPT, 1, -1)
    )
    yield Chain("retry-mark", (*later, (_mark(1),)))


def _hiding_chains(family: Family, rewrites_packets: bool) -> Iterator[Chain]:
    def if_first_error(seconds: float) -> Rule:
        return (
            InSet(PRIORITY, _BEGUN, negated=True),
            Dynset("add", _BEGUN, PRIORITY, timeout_seconds=4 * seconds),
            Dynset("add", _OPEN, PRIORITY, timeout_seconds=seconds),
        )

    wrong_number = Assign(values.TCP_ACKSEQ, Constant(datatypes.SEQUENCE_NUMBER, bytes(4)))
    at_once: Rule = (_IS_TCP, wrong_number, goto(_COUNTER)) if rewrites_packets else ()
    yield Chain(
        "retry-refused",
        (
            (*_connection(family, _upper_bits(values.TCP_ACKSEQ)), jump("retry-mark")),
            (InSet(PRIORITY, _MARKS, negated=True), RETURN),
            _connection(family, values.TCP_ACKSEQ),
            (*if_first_error(_REFUSAL_SECONDS), *at_once),
            (goto("retry-later"),),
        ),
    )
    # The SYN's sequence number is deep inside an ICMP error, so such a connection is known by its port.
    yield Chain(
        "retry-unreachable",
        (
            (*_connection(family, values.CT_ORIGINAL_SPORT), _mark(1), *if_first_error(_UNREACHABLE_SECONDS)),
            (goto("retry-later"),),
        ),
    )
    # A Service that is wholly down must refuse at once, and not keep each client waiting for its retransmissions.
    frontend = flow_frontend(family)
    is_open = InSet(PRIORITY, _OPEN)
    yield Chain(
        "retry-later",
        (
            (IS_TCP_FLOW, is_open, InSet(frontend, _DOWN, negated=True), goto("retry-drop")),
            (IS_TCP_FLOW, is_open, InSet(frontend, _UP), goto("retry-drop")),
            (IS_TCP_FLOW, Dynset("update", _DOWN, frontend, timeout_seconds=_DOWN_SECONDS)),
        ),
    )
    yield Chain("retry-drop", ((jump(_COUNTER),), (DROP,)))
    yield Chain(_COUNTER, ((Counter(),),))


def _attempt_chain(family: Family) -> Chain:
    def if_marked(attempt: int) -> Rule:
        return InSet(_mark_of(attempt), _MARKS), matches.set_number(PRIORITY, attempt), RETURN

    rules = (
        _connection(family, _upper_bits(values.TCP_SEQUENCE)),
        *map(if_marked, range(MAX_ATTEMPT, 0, -1)),
        (*_connection(family, values.CT_ORIGINAL_SPORT), *if_marked(1)),
        (CLEAR_PRIORITY,),
    )
    return Chain(COUNT_ATTEMPTS, rules)


def waiting_syns(nftables: Nftables, table: Table) -> Iterator[WaitingSyn]:
    size = elements.key_size(table.family)
    for key in map(elements.key_of, nftables.changing_elements(table, _WAITING)):
        if destination := elements.unpack_key(key[:size]):
            yield WaitingSyn(elements.unpack_endpoint(key[size:]), destination)


def count(nftables: Nftables, table: Table) -> int:
    """The errors that have been hidden since the chain was written."""
    expressions = (
        Expression.parse(*expression) for rule in nftables.rules(table, _COUNTER) for expression in rule.expressions
    )
    return sum(expression.number("packets") for expression in expressions if expression.name == "counter")
