"""Other users of our bits of the packet mark."""

from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

from vipline.diagnose.doctor.context import Context
from vipline.diagnose.doctor.rules.model import ForeignTable
from vipline.kernel.routing import list_rules
from vipline.report.diagnosis import Finding, Results

# The portmap plug-in can be given our bit, and then means by it what we do.
_COOPERATING_CHAIN = "CNI-HOSTPORT-SETMARK"
# Calico takes the bits above these, Cilium some below, and the portmap plug-in bit 13.
_SPARE_BITS = 14, 12, 15, 7, 6, 5


class _Use(NamedTuple):
    bits: int
    text: str


def _uses(tables: Sequence[ForeignTable], our_protocols: Collection[int]) -> Iterator[_Use]:
    """A rule that only tests the mark is left out: network plug-ins do that to work with a proxy."""
    for table in tables:
        for chain, rules in table.reachable().items():
            for rule in rules if chain != _COOPERATING_CHAIN else ():
                for name, value in rule.assignments:
                    if name == "mark" and (bits := value({"mark": 0})):
                        yield _Use(bits, f"Chain {chain} of {table} sets it: {rule.text}")
    for routing_rule in list_rules():
        if routing_rule.mark and routing_rule.protocol not in our_protocols:
            selector = f"priority {routing_rule.priority} fwmark {routing_rule.mark:#x}/{routing_rule.mask:#x}"
            yield _Use(routing_rule.mark & routing_rule.mask, f"A routing rule tests it: {selector}")


def check_marks(context: Context, tables: Sequence[ForeignTable]) -> Results:
    masquerade = context.path.masquerade_mark
    steering = context.path.steering_mark
    uses = list(_uses(tables, context.ownership.routing_protocols)) if masquerade or steering else []
    taken = reduce(or_, (use.bits for use in uses), masquerade | steering)
    spare = next((bit for bit in _SPARE_BITS if not taken >> bit & 1), "BIT")
    for mark, effect, flag in (
        (masquerade, "masqueraded", "--iptables-masquerade-bit"),
        (steering, "delivered to this host", "--ipvs-steering-bit"),
    ):
        if clashes := [use.text for use in uses if use.bits & mark]:
            summary = f"Another program uses our mark {mark:#x}, which causes a packet to be {effect}"
            fix = f"kubectl -n kube-system edit daemonset NAME  # give the proxy {flag}={spare}"
            yield Finding("mark", summary, clashes[:3], fix)
