"""Picking another endpoint for a SYN that `retries` has marked.

A pool of equal endpoints needs no data for it. Its first pick is a hash of the sequence number, and each retry takes
the next slot. Any other pool, and one that is known to have failing endpoints, has a *retry list*: some of its
endpoints, each with an id. A retry takes the first of them that has not failed this client.
"""

from collections.abc import Iterator, Sequence
from heapq import nsmallest
from zlib import crc32

from vipline.addresses import Family
from vipline.model import Endpoint, Forward, Scheduler
from vipline_backends.kit.nft import affinity, datatypes, elements, matches, retries, values
from vipline_backends.kit.nft.datatypes import CLASSID, host_u32
from vipline_backends.kit.nft.jhash import jhash
from vipline_backends.kit.nft.layout import Entries
from vipline_backends.kit.nft.names import SLOT_BASES
from vipline_backends.kit.nft.objects import Chain, Item, Set
from vipline_backends.kit.nft.shapes import PoolShape
from vipline_backends.kit.nft.statements import RETURN, Assign, Dnat, InSet, Match, Rule, Statement, goto, jump
from vipline_backends.kit.nft.values import PRIORITY, SADDR, Bitwise, Jhash, Mapped, Numgen, concatenate

_LISTS = "retry-lists"
_ENDPOINTS = "retry-endpoints"
_MAX_LIST_SIZE = 32
# Hashed tries spread the retries over the list. Trying each entry in order then finds any that is left.
_HASHED_TRIES = 6
# An id rides in the priority like a slot's number, in the upper half of its range.
_ID_BASE = 0x80000
_ID_MASK = 0x7FFFF
_IS_TCP = matches.is_protocol("tcp")


def needs_list(pool: Forward) -> bool:
    is_plain = pool.scheduler in (None, Scheduler.RANDOM) and not pool.weights and not pool.affinity
    return pool.retries and (bool(pool.failing) or not is_plain)


def list_size(pool: Forward) -> int:
    return min(len(pool.endpoints) - len(pool.failing) or len(pool.endpoints), _MAX_LIST_SIZE)


def _retry_list(pool: Forward) -> Sequence[Endpoint]:
    """The list depends on the pool alone, so a hashed client gets the same second choice on every node."""
    failing = set(pool.failing)
    healthy = [endpoint for endpoint in pool.endpoints if endpoint not in failing] or pool.endpoints
    return nsmallest(_MAX_LIST_SIZE, healthy, key=lambda endpoint: crc32(endpoint.address.encode()))


def add_list(entries: Entries, key: bytes, traffic: str, pool: Forward) -> None:
    base = SLOT_BASES[traffic]
    by_id = dict[bytes, bytes]()
    for index, packed in enumerate(map(elements.pack_endpoint, _retry_list(pool))):
        endpoint_id = host_u32(base + _ID_BASE + jhash(packed, retries.ENDPOINT_IDS, retries.ENDPOINT_ID_SEED))
        by_id[endpoint_id] = packed
        listed = elements.element(key + host_u32(base + index), elements.value(endpoint_id))
        entries.own.setdefault(_LISTS, []).append(listed)
    entries.own.setdefault(_ENDPOINTS, []).extend(
        elements.element(key + endpoint_id, elements.value(packed)) for endpoint_id, packed in by_id.items()
    )


def fixed_items(family: Family) -> Iterator[Item]:
    key_type = (*matches.key_type(family), CLASSID)
    yield Set(_LISTS, key_type, (CLASSID,))
    yield Set(_ENDPOINTS, key_type, (datatypes.ADDRESS[family], datatypes.PORT))
    for is_node_port in False, True:
        key = concatenate(matches.frontend_key(family, is_node_port), PRIORITY)
        attempt = concatenate(SADDR[family], Bitwise(PRIORITY, "&", host_u32(_ID_MASK)))
        is_untried = InSet(attempt, retries.FAILED, negated=True)
        rule = Assign(PRIORITY, Mapped(key, _LISTS)), is_untried, Dnat(family, Mapped(key, _ENDPOINTS))
        yield Chain(_try_chain(is_node_port), (rule,))


def _try_chain(is_node_port: bool) -> str:
    """Given an index into the retry list, this chain translates unless that endpoint has failed the client."""
    return "retry-try" + "-node-port" * is_node_port


def slot_by_sequence(slots: int, first_slot: int) -> Rule:
    return _IS_TCP, Assign(PRIORITY, Jhash(values.TCP_SEQUENCE, slots, first_slot))


def entry_rule(family: Family, chain: Chain) -> Rule:
    return InSet(SADDR[family], retries.CLIENTS), jump(chain.name)


def next_slot_rules(family: Family, traffic: str, pool: PoolShape, translate: str) -> tuple[list[Rule], list[Chain]]:
    """The rules that precede the first pick of a pool without a retry list, and the chains that they need."""
    base = SLOT_BASES[traffic]
    count_attempts = jump(retries.COUNT_ATTEMPTS)
    is_retrying = InSet(SADDR[family], retries.CLIENTS)
    if pool.slots > _MAX_LIST_SIZE:
        # A large pool gets a new shape with every change of its size, so it has few rules: later retries are random.
        at_random = Assign(PRIORITY, Numgen("random", pool.slots, base))
        is_later_retry = matches.bits_equal(PRIORITY, 0xFFFFFFFE, 2)
        first_retry = _if_number(1, *slot_by_sequence(pool.slots, base + 1), goto(translate))
        return [(is_retrying, count_attempts), first_retry, (is_later_retry, at_random, goto(translate))], []
    rules: list[Rule] = [(count_attempts,), _if_number(0, RETURN)]
    for attempt in range(1, retries.MAX_ATTEMPT + 1):
        rules.append(_if_number(attempt, *slot_by_sequence(pool.slots, base + attempt)))
    for beyond in range(pool.slots, pool.slots + retries.MAX_ATTEMPT):
        rules.append(_if_number(base + beyond, matches.set_number(PRIORITY, base + beyond % pool.slots)))
    chain = Chain(f"{traffic}retry-next-of-{pool.slots}-{translate}", (*rules, (goto(translate),)))
    return [entry_rule(family, chain)], [chain]


def list_chain(family: Family, traffic: str, pool: PoolShape, is_node_port: bool) -> Chain:
    """The chain returns if the SYN is not a retry, or if every listed endpoint has failed the client."""
    forget = affinity.forget_rules(family, traffic, is_node_port) if pool.affinity_seconds else []
    base = SLOT_BASES[traffic]
    try_entry = jump(_try_chain(is_node_port))
    by_client = bool(pool.affinity_seconds) or pool.method == "srchash"
    rules: list[Rule] = [(jump(retries.COUNT_ATTEMPTS),), _if_number(0, RETURN), *forget]
    for seed in range(1, _HASHED_TRIES + 1) if pool.retry_list > 1 else ():
        spread = Assign(
            PRIORITY, Jhash(SADDR[family] if by_client else values.TCP_SEQUENCE, pool.retry_list, base, seed)
        )
        rules.append((spread, try_entry) if by_client else (_IS_TCP, spread, try_entry))
    rules += ((matches.set_number(PRIORITY, base + index), try_entry) for index in range(pool.retry_list))
    variant = "-node-port" * is_node_port + ("-sticky" if forget else "-hashed" * by_client)
    return Chain(f"{traffic}retry-list-of-{pool.retry_list}{variant}", tuple(rules))


def _if_number(number: int, *statements: Statement) -> Rule:
    return Match(PRIORITY, host_u32(number)), *statements
