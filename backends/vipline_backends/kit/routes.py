"""Routes and routing rules that bring packets to this host. Ours carry their own protocol number."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from vipline.addresses import Family
from vipline.backend import Document, Line, WriteFailed
from vipline.kernel.routing import DOMAINS, RT_TABLE_LOCAL, RT_TABLE_UNSPEC, RTN_LOCAL, list_routes, list_rules

if TYPE_CHECKING:
    from pyroute2 import IPRoute

PROTOCOL = 118
LOCAL_TABLE = RT_TABLE_LOCAL
_RT_SCOPE_HOST = 254
_RT_SCOPE_NOWHERE = 255
_LOOPBACK_IFINDEX = 1
# Ahead of the rules of the common network plug-ins.
_RULE_PRIORITY = 8


class LocalRoute(NamedTuple):
    family: Family
    table: int
    address: str
    length: int
    kind: int = RTN_LOCAL

    def command(self, verb: str) -> str:
        kind = "local " if self.kind == RTN_LOCAL else ""
        prefix = f"{self.address}/{self.length}"
        return f"ip -{self.family} route {verb} {kind}{prefix} dev lo table {self.table} proto {PROTOCOL}"

    def write(self, iproute: "IPRoute", verb: str) -> None:
        where = {"family": DOMAINS[self.family], "dst": self.address, "dst_len": self.length, "table": self.table}
        how = {"oif": _LOOPBACK_IFINDEX, "scope": _RT_SCOPE_HOST} if verb == "add" else {"scope": _RT_SCOPE_NOWHERE}
        iproute.route(verb, proto=PROTOCOL, type=self.kind, **where, **how)


class MarkRule(NamedTuple):
    family: Family
    table: int
    mark: int
    mask: int
    priority: int = _RULE_PRIORITY

    def command(self, verb: str) -> str:
        return (
            f"ip -{self.family} rule {verb} fwmark {self.mark:#x}/{self.mask:#x} "
            f"table {self.table} priority {self.priority} protocol {PROTOCOL}"
        )

    def write(self, iproute: "IPRoute", verb: str) -> None:
        match = {"family": DOMAINS[self.family], "fwmark": self.mark, "fwmask": self.mask}
        iproute.rule(verb, table=self.table, priority=self.priority, protocol=PROTOCOL, **match)


class DummyDevice(NamedTuple):
    name: str

    def command(self, verb: str) -> str:
        return f"ip link {verb} {self.name} type dummy"

    def write(self, iproute: "IPRoute", verb: str) -> None:
        iproute.link(verb, ifname=self.name, kind="dummy")


Steering = LocalRoute | MarkRule | DummyDevice


def _our_routes(table: int) -> list[LocalRoute]:
    return [
        LocalRoute(route.family, route.table, route.address, route.length, route.type)
        for route in list_routes(table, PROTOCOL)
    ]


def _our_rules() -> list[MarkRule]:
    return [
        MarkRule(rule.family, rule.table, rule.mark, rule.mask, rule.priority)
        for rule in list_rules()
        if rule.protocol == PROTOCOL
    ]


def read_steering(table: int) -> set[Steering]:
    """Our routes in this table, and our rules that lead to it."""
    return {
        *(route for route in _our_routes(table) if route.table == table),
        *(rule for rule in _our_rules() if rule.table == table),
    }


def read_steering_by_mark() -> set[LocalRoute | MarkRule]:
    """Our rules, and the routes that deliver what they select, whichever table an earlier run was told to use."""
    return {
        *_our_rules(),
        *(route for route in _our_routes(RT_TABLE_UNSPEC) if route.kind == RTN_LOCAL and not route.length),
    }


def foreign_use(table: int) -> str | None:
    """How another program uses this table, if one does. Our route would take all that its rule sends there."""
    uses = [f"a route to {route.address}/{route.length}" for route in list_routes(table) if route.protocol != PROTOCOL]
    rules = (rule for rule in list_rules() if rule.protocol != PROTOCOL and rule.table == table)
    uses += (f"an IPv{rule.family} rule at priority {rule.priority}" for rule in rules)
    return uses[0] if uses else None


@dataclass
class SteeringPlan:
    removed: list[Steering]
    added: list[Steering]

    @classmethod
    def between(cls, actual: Collection[Steering], desired: Collection[Steering]) -> "SteeringPlan":
        return cls(sorted({*actual} - {*desired}, key=repr), sorted({*desired} - {*actual}, key=repr))

    def lines(self) -> Iterator[Line]:
        yield from (Line(None, "+", step.command("add")) for step in self.added)
        yield from (Line(None, "-", step.command("del")) for step in self.removed)

    def script(self) -> Document:
        return Document("routes", "sh -e", "".join(f"{line.text}\n" for line in self.lines()))

    def add(self) -> None:
        _write("add", self.added)

    def remove(self) -> None:
        _write("del", self.removed)

    def apply(self) -> None:
        """Additions come first, so that no packet finds neither the old route nor the new."""
        self.add()
        self.remove()


def _write(verb: str, steps: Collection[Steering]) -> None:
    if not steps:
        return
    from pyroute2 import IPRoute, NetlinkError

    with IPRoute(groups=0) as iproute:
        for step in steps:
            try:
                step.write(iproute, verb)
            except NetlinkError as error:
                hint = " (is the dummy module loaded?)" if isinstance(step, DummyDevice) else " (is lo up?)"
                raise WriteFailed(f"{step.command(verb)}: {os.strerror(error.code)}{hint * (verb == 'add')}") from None


def remove_steering(table: int) -> None:
    SteeringPlan.between(read_steering(table), ()).apply()
