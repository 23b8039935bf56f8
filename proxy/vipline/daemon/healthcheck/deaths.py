"""Nodes that are dead: finding that out, waiting for their return, and giving up their open connections.

Manifest files have no nodes that could be asked. There, each dead address stands for itself.
"""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from vipline.daemon.healthcheck import decisions
from vipline.daemon.healthcheck.examiner import examine, sample, targets_at
from vipline.daemon.healthcheck.nodes import Nodes
from vipline.daemon.healthcheck.rations import Owner
from vipline.daemon.healthcheck.roster import Roster
from vipline.daemon.healthcheck.senses import Senses, glance, insist, jittered
from vipline.daemon.healthcheck.uplink import Uplink
from vipline.model import Endpoint
from vipline.resolve.health import Member, Verdict
from vipline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

_PAUSE_SECONDS = 1.0
_LISTENING_SECONDS = 2.0
_FIRST_INTERVAL_SECONDS, _LATER_INTERVAL_SECONDS = 1.0, 5.0
# A node that was wrongly taken for dead would be again at once, for the same reasons.
_DOUBT_SECONDS = 600.0


class Hooks(NamedTuple):
    # Called with the Services whose verdicts may have changed.
    changed: Callable[[Collection[str]], None]
    # Awaited before a verdict ends the connections to these addresses.
    before_ending: Callable[[Collection[str]], Awaitable[None]]
    node_died: Callable[[str], None]


@dataclass
class _Death:
    name: str
    since: float
    # The node's own addresses.
    targets: tuple[Endpoint, ...] = ()
    # The addresses whose connections have been given up.
    ended: set[str] = field(default_factory=set)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Deaths:
    def __init__(
        self, roster: Roster, senses: Senses, nodes: Nodes | None, uplink: Uplink, hooks: Hooks, tasks: Tasks
    ) -> None:
        self._roster, self._senses, self._nodes, self._uplink = roster, senses, nodes, uplink
        self._hooks, self._tasks, self._clock = hooks, tasks, senses.clock
        self._deaths: dict[str, _Death] = {}
        # The nodes that have been asked lately, each with an event for the end of its examination.
        self._asked: dict[str, asyncio.Event] = {}

    def __bool__(self) -> bool:
        return bool(self._deaths)

    def _death_of(self, member: Member) -> _Death | None:
        """A Service's own slices say which node an address is on, so no tenant can move another's to a dead one."""
        return self._deaths.get(member.node if self._nodes else member.address)

    def verdict(self, member: Member) -> Verdict | None:
        if not (death := self._death_of(member)):
            return None
        return decisions.death_verdict(
            member.node if self._nodes else "", ends_connections=member.address in death.ended
        )

    def stopped_serving(self, member: Member) -> None:
        if death := self._death_of(member):
            death.changed.set()

    def forget_all(self) -> None:
        for death in list(self._deaths.values()):
            self._end(death)

    def _end(self, death: _Death) -> None:
        if self._deaths.get(death.name) is death:
            del self._deaths[death.name]
            self._publish(death)

    def _members(self, name: str) -> list[Member]:
        return self._roster.on(name) if self._nodes else self._roster.at(name)

    def _publish(self, death: _Death) -> None:
        self._hooks.changed((self._roster.services_on if self._nodes else self._roster.services_at)(death.name))

    def declare_address_dead(self, address: str, since: float) -> None:
        if address not in self._asked:
            self._asked[address] = asyncio.Event()
            self._tasks.create_task(self._keep(address, self._mourn(_Death(address, since))))

    def suspect_node(self, name: str, owner: Owner) -> asyncio.Event:
        """The event is set when the node has been judged, as far as it can be."""
        if name not in self._asked:
            self._asked[name] = asyncio.Event()
            self._tasks.create_task(self._keep(name, self._ask_node(name, owner)))
        return self._asked[name]

    async def _keep(self, name: str, work: Awaitable[float]) -> None:
        """`work` says for how long the question is not to be put again."""
        pause = _PAUSE_SECONDS
        with contextlib.suppress(OSError):  # This node could not knock, which says nothing of that one.
            pause = await work
        self._asked[name].set()
        await self._clock.sleep(pause)
        del self._asked[name]

    async def _ask_node(self, name: str, owner: Owner) -> float:
        assert self._nodes
        since, own = self._clock.now(), await self._nodes.targets(name, owner)
        members = self._roster.on(name)
        if own is None or await glance(self._senses, [*own, *sample(members)]):
            return _PAUSE_SECONDS
        addresses = {it.address for it in members} | {it.address for it in own}
        found = await examine(self._senses, self._uplink, [*own, *sample(members)], addresses)
        another_answers = found.is_silent and await self._nodes.another_answers(name)
        if not decisions.is_node_dead(found, another_node_answers=another_answers):
            return _PAUSE_SECONDS
        log.warning("node %s is dead: neither it nor its endpoints answer, while another node does", name)
        if self._nodes.exists(name):
            self._hooks.node_died(name)
        return await self._mourn(_Death(name, since, own))

    async def _mourn(self, death: _Death) -> float:
        self._deaths[death.name] = death
        self._publish(death)
        self._asked[death.name].set()
        try:
            while self._deaths.get(death.name) is death and self._members(death.name):
                with contextlib.suppress(OSError):
                    if (pause := await self._look_again(death)) is not None:
                        return pause
                await self._clock.wait(death.changed, self._interval(death))
                death.changed.clear()
            return _PAUSE_SECONDS
        finally:
            self._end(death)

    def _interval(self, death: _Death) -> float:
        left = death.since + decisions.RECOVERY_SECONDS - _LISTENING_SECONDS - self._clock.now()
        is_over = left < -_LISTENING_SECONDS
        return jittered(_LATER_INTERVAL_SECONDS) if is_over else min(jittered(_FIRST_INTERVAL_SECONDS), max(left, 0))

    async def _look_again(self, death: _Death) -> float | None:
        """Returns the pause that is to follow, if the death is over."""
        members, seconds = self._members(death.name), self._clock.now() - death.since
        if self._nodes and decisions.api_overrules(members, seconds, is_api_reachable=self._nodes.api.is_reachable):
            log.warning("node %s is silent, but Kubernetes still calls its endpoints ready: restoring them", death.name)
            return _DOUBT_SECONDS
        targets = [*death.targets, *sample(members, 1)] if self._nodes else targets_at(members)
        lost = {it.address for it in members if decisions.connections_are_lost(it, seconds + _LISTENING_SECONDS)}
        lost -= death.ended
        if lost and await self._senses.overhear({it.address for it in members}, _LISTENING_SECONDS):
            log.warning("%s answers no probe, but its open connections work: it is not dead", death.name)
            return _DOUBT_SECONDS
        if await (insist if lost else glance)(self._senses, targets):
            log.info("%s answers again", death.name)
            return _PAUSE_SECONDS
        if lost and (self._roster.is_here(members[0]) or await self._uplink.is_steady()):
            await self._hooks.before_ending(lost)
            death.ended |= lost
            self._publish(death)
        return None
