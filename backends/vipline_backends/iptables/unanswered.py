"""Noticing endpoints that leave a SYN or a datagram unanswered, with xt_recent.

A client's packet puts the endpoint's address on a list, and any reply takes it off. The lists know no clients.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from vipline.addresses import Family, parse_address
from vipline.backend import Sign
from vipline.model import Protocol
from vipline_backends.iptables.syntax import PREFIX, whole_address_mask

CHAIN = f"{PREFIX}UNANSWERED"
# In the filter table, a translated packet has the endpoint's address in both directions.
JUMP = f"-m conntrack --ctstate DNAT -j {CHAIN}"
_ENTRY = re.compile(r"^src=(\S+) .*?last_seen: ([0-9]+)", re.MULTILINE)
# For each protocol, the packets that ask and those that answer. A completed handshake makes an entry assured.
_PACKETS: dict[Protocol, tuple[str, str]] = {
    "tcp": ("--ctstate NEW", "! --ctstatus ASSURED -m conntrack --ctdir REPLY"),
    "udp": ("--ctdir ORIGINAL", "--ctdir REPLY"),
}
# A list holds 100 addresses. With this many new ones, few would last until the next look.
_CROWD = 50


def _list_name(family: Family, protocol: Protocol) -> str:
    """A list keeps the mask of the first rule that names it, so the families cannot share one."""
    return f"{CHAIN}-{protocol}{family}"


def rules(family: Family) -> Iterator[str]:
    for protocol, (asks, answers) in _PACKETS.items():
        which = f"--name {_list_name(family, protocol)} --mask {whole_address_mask(family)}"
        yield f"-p {protocol} -m conntrack {asks} -m recent --set {which} --rdest"
        yield f"-p {protocol} -m conntrack {answers} -m recent --remove {which} --rsource"


class _Look(NamedTuple):
    # When each address was last asked, in the kernel's ticks.
    times: dict[str, str]
    # Those that have been asked since they were last reported.
    unreported: set[str]


class Unanswered:
    """An address counts when two looks in a row find it. A user namespace may not clear a list."""

    def __init__(self) -> None:
        self._last: dict[str, _Look] = {}

    def read(self, family: Family) -> Iterator[Sign]:
        for protocol in _PACKETS:
            name = _list_name(family, protocol)
            times = dict(_ENTRY.findall(Path("/proc/thread-self/net/xt_recent", name).read_text()))
            last = self._last.get(name, _Look({}, set()))
            asked = {it for it, time in times.items() if time != last.times.get(it) or it in last.unreported}
            due = asked if len(asked) >= _CROWD else asked & last.times.keys()
            self._last[name] = _Look(times, asked - due)
            yield from (Sign(it, is_datagram=protocol == "udp") for it in map(parse_address, due) if it)
