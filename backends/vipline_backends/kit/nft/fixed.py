"""The chains and sets that every table has, whatever its frontends and however it reaches a pool."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from vipline.addresses import Family, Network, family_of, pack
from vipline.model import Block, FamilyRules, Ruleset
from vipline_backends.kit.nft import counters, datatypes, elements, lease, matches, names, values
from vipline_backends.kit.nft.objects import Chain, Hook, Item, Set, StaticElement
from vipline_backends.kit.nft.statements import (
    ACCEPT,
    DROP,
    RETURN,
    Assign,
    Dynset,
    InSet,
    Masquerade,
    Match,
    Reject,
    Rule,
    VerdictMap,
    VerdictStatement,
    goto,
    jump,
)
from vipline_backends.kit.nft.values import DADDR, PRIORITY, SADDR, Bitwise, Mapped, concatenate

# The kernel runs nat chains in order until one translates. Those of iptables and of kube-proxy are at -100.
EARLY_PRIORITY = -101
LATE_PRIORITY = -99
# All nat chains of a hook run at -100, whatever their own priority. So a filter chain here sees the translated packet.
AFTER_DNAT_PRIORITY = -98
# Every way out of our nat chains but a drop clears the priority, or leaves a slot's number there to be cleared.
CLEAR_PRIORITY = matches.set_number(PRIORITY, 0)
_IS_BLOCKED = matches.bits_equal(PRIORITY, names.BLOCKED_MASK, names.BLOCKED_BASE)
RETURN_IF_BLOCKED: Rule = _IS_BLOCKED, RETURN
_MAX_USED_ENDPOINTS = 262144
# The kernel's default for nf_conntrack_tcp_timeout_established.
_USED_ENDPOINT_SECONDS = 5 * 24 * 3600


class TableConfig(NamedTuple):
    """Everything that one family's chains depend on, except its frontends."""

    rules: FamilyRules
    spared_addresses: frozenset[str] = frozenset()
    routes: frozenset[Network] = frozenset()

    @classmethod
    def of(cls, desired: Ruleset, family: Family) -> "TableConfig | None":
        rules = desired.families.get(family)
        if rules is None or not rules.service_cidrs:
            return cls(rules) if rules else None
        return cls(rules, desired.spared_addresses, desired.host.routes if desired.host else frozenset())


def base_chain(name: str, type: str, hook: str, priority: int, *rules: Rule) -> Chain:
    return Chain(name, rules, Hook(type, hook, priority))


def block(how: Block, is_node_port: bool) -> Rule:
    """Statements that leave a drop or a reject to the late chain."""
    return matches.set_number(PRIORITY, _blocked_number(how, is_node_port)), RETURN


def _blocked_number(how: Block, is_node_port: bool) -> int:
    return names.BLOCKED_BASE + (2 if how is Block.REJECT else 0) + is_node_port


class HookRules(NamedTuple):
    """A mode's additions to the nat base chains."""

    # The node's own packets meet these before any other rule.
    output: tuple[Rule, ...] = ()
    # These end the early chains, and start the late ones.
    early: tuple[Rule, ...] = ()
    late: tuple[Rule, ...] = ()


def hook_items(family: Family, extra: HookRules, *, counts: bool) -> Iterator[Item]:
    """The nat hooks lead to `services` twice: before other programs' chains while the lease lasts, and after them.

    The early chains only translate. What we would block may be another program's to serve: k3s relays through a host
    port on the nodes where a Local Service has no endpoint.
    """
    yield lease.LEASE
    serve = jump("services")
    let_pass = (_IS_BLOCKED, CLEAR_PRIORITY)
    late_block = (_IS_BLOCKED, goto("blocked"))
    yield base_chain(
        "early-prerouting", "nat", "prerouting", EARLY_PRIORITY, (lease.IS_HELD, serve), let_pass, *extra.early
    )
    # Host ports are on local addresses. For any other, a mesh's redirect of the node's own connections must win.
    early_output = lease.IS_HELD, matches.IS_TO_HOST, serve
    yield base_chain(
        "early-output", "nat", "output", EARLY_PRIORITY, *extra.output, early_output, let_pass, *extra.early
    )
    yield base_chain("nat-prerouting", "nat", "prerouting", LATE_PRIORITY, *extra.late, (serve,), late_block)
    yield base_chain("nat-output", "nat", "output", LATE_PRIORITY, *extra.output, *extra.late, (serve,), late_block)
    rules: list[Rule] = []
    for how, is_node_port in itertools.product(Block, (False, True)):
        is_this = Match(PRIORITY, datatypes.host_u32(_blocked_number(how, is_node_port)))
        if counts:
            rules.append((is_this, *counters.count(family, "drop" if how is Block.DROP else "reject", is_node_port)))
        # A reject has to wait for the filter hooks, where the kernel has a route for its answer.
        rules.append((is_this, DROP) if how is Block.DROP else (is_this, CLEAR_PRIORITY, ACCEPT))
    yield Chain("blocked", tuple(rules))


def dispatch_items(family: Family, rules: FamilyRules, if_unknown: VerdictStatement = DROP) -> Iterator[Item]:
    """From `services` to the chain of a frontend's shape.

    The large maps hold only data. If they held verdicts, the kernel would check them whole for loops at each change.
    """
    yield Chain(names.LAYOUT_MARKER)
    for name in names.FRONTEND_SHAPES, names.NODE_PORT_SHAPES:
        yield Set(name, matches.key_type(family), (datatypes.CLASSID,))
    yield Set(names.SHAPES, (datatypes.CLASSID,), (datatypes.VERDICT,))
    by_address = Assign(PRIORITY, Mapped(matches.frontend_key(family), names.FRONTEND_SHAPES))
    by_port = Assign(PRIORITY, Mapped(matches.frontend_key(family, is_node_port=True), names.NODE_PORT_SHAPES))
    node_ports = ((*test, by_port, goto("dispatch")) for test in matches.node_port_tests(family, rules))
    yield Chain("services", ((by_address, goto("dispatch")), *node_ports))
    # A packet can read its shape's number just before a commit moves the frontend and another deletes that shape.
    to_shape = VerdictMap(PRIORITY, names.SHAPES)
    yield Chain("dispatch", ((to_shape,), (by_address, to_shape), (by_port, to_shape), (if_unknown,)))


def masquerade_items(family: Family, mark: int) -> Iterator[Item]:
    """nftables cannot compare two fields, so a hairpin is found by looking up each pair of their nibbles."""
    address = datatypes.ADDRESS[family]
    shifts = range(0, 8 * address.size, 4)  # The last nibbles come first, since they differ most often.
    yield Set(names.SAME_NIBBLE, (address, address))
    for number in {nibble << shift for shift in shifts for nibble in range(16)}:
        yield StaticElement(names.SAME_NIBBLE, elements.element(number.to_bytes(address.size) * 2))
    masks = [(0xF << shift).to_bytes(address.size) for shift in shifts]
    pairs = [concatenate(Bitwise(SADDR[family], "&", mask), Bitwise(DADDR[family], "&", mask)) for mask in masks]
    differences: list[Rule] = [(InSet(pair, names.SAME_NIBBLE, negated=True), RETURN) for pair in pairs]
    yield Chain("hairpin", (*differences, (Masquerade(),)))
    yield base_chain(
        "nat-postrouting",
        "nat",
        "postrouting",
        100,
        (matches.has_any_bit(values.MARK, mark), matches.flip_mark_bits(mark), Masquerade()),
        (matches.is_interface(values.OIFNAME, "lo", negated=True), goto("hairpin")),
    )


def filter_items(family: Family, config: TableConfig, *, drops_invalid: bool) -> Iterator[Item]:
    """The filter chains, which stop the new connections that nobody has translated."""
    rules = config.rules
    destination = DADDR[family]
    yield Set(names.REJECTED, matches.key_type(family))
    yield Set(names.CLUSTER_IPS, (datatypes.ADDRESS[family],))
    # The kernel limits the rate of ICMP errors, and a TCP client that gets none waits until it times out.
    yield Chain("refuse", ((matches.is_protocol("tcp"), Reject(family, with_tcp_reset=True)), (Reject(family),)))
    first: tuple[Rule, ...] = (
        (Match(values.CT_STATE, datatypes.host_u32(datatypes.CT_STATES["new"]), negated=True), ACCEPT),
        (matches.has_any_bit(values.CT_STATUS, datatypes.CT_STATUSES["dnat"]), ACCEPT),
        (InSet(matches.frontend_key(family), names.REJECTED), goto("refuse")),
    )
    if drops_invalid:
        yield from _invalid_tcp_items(family, rules)
        first = (matches.in_state("invalid"), matches.is_protocol("tcp"), jump("invalid-tcp")), *first
    is_rejected_port = InSet(matches.frontend_key(family, is_node_port=True), names.REJECTED)
    node_ports = ((*test, is_rejected_port, goto("refuse")) for test in matches.node_port_tests(family, rules))
    yield base_chain("filter-input", "filter", "input", 0, *first, *node_ports)
    is_to_cluster_ip = InSet(destination, names.CLUSTER_IPS)
    # A repeated SYN that is older than its Service is not refused. The core is about to delete its conntrack entry.
    is_repeated = matches.has_any_bit(values.CT_STATUS, datatypes.CT_STATUSES["confirmed"])
    leaving: list[Rule] = [
        (is_repeated, matches.is_protocol("tcp"), is_to_cluster_ip, ACCEPT),
        (is_to_cluster_ip, goto("refuse")),
    ]
    leaving += ((matches.is_in(destination, cidr), goto("unused-address")) for cidr in rules.service_cidrs)
    yield base_chain("filter-forward", "filter", "forward", 0, *first, *leaving)
    # An address that is bound here, as a DNS cache binds a ClusterIP, keeps its other ports.
    yield base_chain("filter-output", "filter", "output", 0, *first, (matches.IS_TO_HOST, ACCEPT), *leaving)
    if rules.service_cidrs:
        yield from _unused_address_items(family, config)


def _invalid_tcp_items(family: Family, rules: FamilyRules) -> Iterator[Item]:
    """Keep one TCP segment beyond the window from resetting its connection.

    Conntrack finds such a segment invalid, so it is not translated, and its receiver answers with a reset that the
    sender accepts. Other invalid packets pass, because another program's asymmetric traffic is invalid too.
    """
    is_reset = Match(Bitwise(values.TCP_FLAGS, "&", bytes([datatypes.TCP_FLAGS["rst"]])), b"\0", negated=True)
    is_to_endpoint = InSet(concatenate(DADDR[family], values.DPORT), names.USED_ENDPOINTS)
    is_to_frontend = Assign(PRIORITY, Mapped(matches.frontend_key(family), names.FRONTEND_SHAPES))
    is_to_node_port = Assign(PRIORITY, Mapped(matches.frontend_key(family, is_node_port=True), names.NODE_PORT_SHAPES))
    drops: list[Rule] = [(matches.is_protocol("tcp"), is_reset, is_to_endpoint, DROP), (is_to_frontend, DROP)]
    drops += [(*test, is_to_node_port, DROP) for test in matches.node_port_tests(family, rules)]
    yield Set(names.USED_ENDPOINTS, (datatypes.ADDRESS[family], datatypes.PORT), size=_MAX_USED_ENDPOINTS)
    yield Chain("invalid-tcp", tuple(drops))


def note_used_endpoint(family: Family) -> Rule:
    """A rule for a connection's first packet, after DNAT."""
    endpoint = concatenate(DADDR[family], values.DPORT)
    note = Dynset("update", names.USED_ENDPOINTS, endpoint, timeout_seconds=_USED_ENDPOINT_SECONDS)
    return matches.is_protocol("tcp"), note


def _unused_address_items(family: Family, config: TableConfig) -> Iterator[Item]:
    whole = 8 * datatypes.ADDRESS[family].size
    spared = {(whole, pack(address)) for address in config.spared_addresses if family_of(address) == family}
    spared |= {(route.prefixlen, route.network_address.packed) for route in config.routes if route.version == family}
    lengths = sorted({whole, *(length for length, _ in spared)})
    yield from (Set(f"{names.SPARED}{length}", (datatypes.ADDRESS[family],)) for length in lengths)
    yield from (StaticElement(f"{names.SPARED}{length}", elements.element(address)) for length, address in spared)
    tests = (InSet(matches.prefix_of(DADDR[family], length), f"{names.SPARED}{length}") for length in lengths)
    yield Chain("unused-address", (*((test, ACCEPT) for test in tests), (DROP,)))
