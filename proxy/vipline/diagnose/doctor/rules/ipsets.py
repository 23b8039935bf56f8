"""The ipsets that iptables rules test."""

from functools import cache
from typing import Any

from vipline.diagnose.doctor.rules.model import Condition, OneOf, Packet, addresses_in, joined, protocol_number, read
from vipline.diagnose.doctor.rules.programs import run
from vipline.errors import Unavailable


class Ipsets:
    """A set is listed when a packet first gets as far as a rule that tests it."""

    def __init__(self) -> None:
        self._membership = cache(_membership)

    def condition(self, name: str, directions: list[str]) -> Condition:
        def holds(packet: Packet) -> bool | None:
            return (known := self._membership(name, tuple(directions))) and known(packet)

        return holds


def _membership(name: str, directions: tuple[str, ...]) -> Condition | None:
    """Returns None for a set that cannot be listed, or that holds more than addresses, networks and ports."""
    try:
        head, *lines = (line.split() for line in run("ipset", "save", name).splitlines())
        method, _, listed = head[2].partition(":")
        kinds = listed.split(",")
        if "netmask" in head or any("nomatch" in line for line in lines):
            return None
        values = []
        for kind, side in zip(kinds, directions[: len(kinds)], strict=True):
            values += [read("l4proto")] if kind == "port" and method == "hash" else []
            values.append(read(side[0] + {"ip": "addr", "net": "addr", "port": "port"}[kind]))
        return OneOf(joined(values), [_member(kinds, line[2]) for line in lines])
    except (Unavailable, OSError, KeyError, ValueError, IndexError):
        return None


def _member(kinds: list[str], text: str) -> tuple[Any, ...]:
    parts: list[Any] = []
    for kind, part in zip(kinds, text.split(","), strict=True):
        if kind == "port":
            protocol, _, port = part.rpartition(":")
            parts += [protocol_number(protocol), int(port)] if protocol else [int(port)]
        else:
            parts.append(addresses_in(part) if "/" in part else addresses_in(part).start)
    return tuple(parts)
