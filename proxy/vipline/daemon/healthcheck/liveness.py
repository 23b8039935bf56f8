"""From signs to verdicts on whole addresses. One verdict serves every Service that is checked."""

import contextlib
import logging
from collections import Counter
from typing import NamedTuple

from vipline.backend import Sign
from vipline.daemon.healthcheck import decisions
from vipline.daemon.healthcheck.deaths import Deaths, Hooks
from vipline.daemon.healthcheck.examiner import examine, targets_at
from vipline.daemon.healthcheck.nodes import Nodes
from vipline.daemon.healthcheck.rations import Owner, Rations
from vipline.daemon.healthcheck.roster import Roster
from vipline.daemon.healthcheck.senses import Senses, glance, jittered
from vipline.daemon.healthcheck.uplink import Uplink
from vipline.resolve.health import Member, Verdict
from vipline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

INQUIRIES_PER_SECOND = 100
# Signs beyond these are dropped. One that matters comes again.
_MAX_WAITING_FOR_A_PARTY, _MAX_WAITING_FOR_AN_ADDRESS = 128, 4
_PAUSE_SECONDS = 1.0
# One-way UDP is a sign that never ends, so one client's datagrams cause ever fewer probes.
_MAX_DATAGRAM_PAUSE_SECONDS, _CONTINUOUS_SECONDS = 16.0, 3.0
# The node's examination ends just after the address's. With this wait, its endpoints all go in one sync.
_NODE_SECONDS = 0.5
_FIRST_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 1.0, 10.0
# No probe may be able to reach a silent address. Only clients can then show that it lives.
FIRST_TRIAL_SECONDS, MAX_TRIAL_SECONDS = 30.0, 300.0
# An address that has left its slices is remembered while its connections may need a reset, or a new endpoint.
_DEPARTURE_SECONDS, _MAX_DEPARTURE_SECONDS = 30.0, 900.0
_TIDYING_SECONDS = 60.0


class _Pause(NamedTuple):
    until: float
    seconds: float


class Liveness:
    def __init__(
        self,
        roster: Roster,
        senses: Senses,
        nodes: Nodes | None,
        uplink: Uplink,
        hooks: Hooks,
        tasks: Tasks,
        most_open: int,
    ) -> None:
        self._roster, self._senses, self._nodes, self._uplink = roster, senses, nodes, uplink
        self._hooks, self._tasks, self._clock = hooks, tasks, senses.clock
        self._rations = Rations(self._clock, per_second=INQUIRIES_PER_SECOND, most_open=most_open)
        self.deaths = Deaths(roster, senses, nodes, uplink, hooks, tasks)
        self._silent: set[str] = set()
        # The addresses that are being examined, have just been, or are watched for their return.
        self._in_hand: set[str] = set()
        # By address, the parties whose signs wait for their turn.
        self._waiting: dict[str, set[str]] = {}
        self._waiting_counts: Counter[str] = Counter()
        # Those of either that have left a SYN unanswered meanwhile. A datagram's weaker sign must not hide that.
        self._ignore_syns: set[str] = set()
        self._datagram_pauses: dict[Sign, _Pause] = {}
        self._trial_seconds: dict[str, float] = {}
        uplink.on_cut_off = self._forget_all

    async def run(self) -> None:
        self._tasks.create_task(self._rations.run())
        if self._nodes:
            self._tasks.create_task(self._nodes.rations.run())
        while True:
            await self._clock.sleep(_TIDYING_SECONDS)
            oldest = self._clock.now() - _CONTINUOUS_SECONDS
            self._datagram_pauses = {sign: it for sign, it in self._datagram_pauses.items() if it.until > oldest}
            self._trial_seconds = {it: n for it, n in self._trial_seconds.items() if self._roster.services_at(it)}
            if self._nodes:
                self._nodes.forget_old()

    def verdicts(self, service: str) -> dict[str, Verdict]:
        """By address."""
        members = self._roster.members(service) if self._silent or self.deaths else ()
        return {it.address: verdict for it in members if (verdict := self._verdict(it))}

    def _verdict(self, member: Member) -> Verdict | None:
        return self.deaths.verdict(member) or (decisions.SILENT if member.address in self._silent else None)

    def _forget_all(self) -> None:
        for address in list(self._silent):
            self._set_silent(address, False)
        self.deaths.forget_all()

    def _set_silent(self, address: str, is_silent: bool) -> None:
        (self._silent.add if is_silent else self._silent.discard)(address)
        self._hooks.changed(self._roster.services_at(address))

    def notice(self, sign: Sign) -> None:
        address = sign.address
        service = next(iter(self._roster.services_at(address)), None)
        if not sign.is_datagram and (address in self._in_hand or address in self._waiting):
            self._ignore_syns.add(address)
        if service is None or address in self._in_hand or address in self._roster.host_addresses:
            return
        owner = Owner(sign.client or service.partition("/")[0], service)
        parties = self._waiting.get(address, set())
        is_full = self._waiting_counts[owner.party] >= _MAX_WAITING_FOR_A_PARTY
        if is_full or owner.party in parties or len(parties) >= _MAX_WAITING_FOR_AN_ADDRESS:
            return
        if sign.is_datagram and not self._is_due(sign):
            return
        self._waiting[address] = parties | {owner.party}
        self._waiting_counts[owner.party] += 1
        self._tasks.create_task(self._follow(sign, owner))

    def _is_due(self, sign: Sign) -> bool:
        now, pause = self._clock.now(), self._datagram_pauses.get(sign)
        if pause and now < pause.until:
            return False
        goes_on = pause and now < pause.until + _CONTINUOUS_SECONDS
        seconds = min(2 * pause.seconds, _MAX_DATAGRAM_PAUSE_SECONDS) if pause and goes_on else _PAUSE_SECONDS
        self._datagram_pauses[sign] = _Pause(now + seconds, seconds)
        return True

    def _stop_waiting(self, address: str, party: str) -> None:
        if others := self._waiting.pop(address) - {party}:
            self._waiting[address] = others
        if left := self._waiting_counts.pop(party) - 1:
            self._waiting_counts[party] = left

    async def _follow(self, sign: Sign, owner: Owner) -> None:
        address, is_silent = sign.address, False
        async with self._rations.turn(owner):
            self._stop_waiting(address, owner.party)
            if address in self._in_hand:
                return
            self._in_hand.add(address)
            try:
                is_silent = await self._inquire(sign, owner)
            except OSError as error:
                log.debug("cannot probe %s for now: %s", address, error.strerror)
        if is_silent:
            await self._watch_silent(address, owner)
        await self._clock.sleep(_PAUSE_SECONDS)
        self._in_hand.remove(address)
        self._ignore_syns.discard(address)

    def _not_dead(self, address: str) -> list[Member]:
        return [it for it in self._roster.at(address) if not self.deaths.verdict(it)]

    async def _inquire(self, sign: Sign, owner: Owner) -> bool:
        """Returns whether the address is silent, with no death to explain it."""
        address, since, members = sign.address, self._clock.now(), self._not_dead(sign.address)
        if not members or await glance(self._senses, targets_at(members)):
            self._trial_seconds.pop(address, None)
            return False
        names = {it.node for it in members} - {"", self._roster.own_node} if self._nodes else set()
        judged = {name: self.deaths.suspect_node(name, owner) for name in names}
        uplink = None if all(map(self._roster.is_here, members)) else self._uplink
        found = await examine(self._senses, uplink, targets_at(members), [address])
        by_datagrams = sign.is_datagram and address not in self._ignore_syns
        state = decisions.judge_address(found, by_datagrams=by_datagrams, from_files=not self._nodes)
        if state == "dead":
            self.deaths.declare_address_dead(address, since)
        if state == "silent" and self._nodes and (name := next(filter(self._nodes.knows, judged), None)):
            await self._clock.wait(judged[name], _NODE_SECONDS)
        return state == "silent" and any(it.is_serving for it in self._not_dead(address))

    async def _watch_silent(self, address: str, owner: Owner) -> None:
        """Returns when clients are to try the address again."""
        seconds = self._trial_seconds.get(address, FIRST_TRIAL_SECONDS)
        self._trial_seconds[address] = min(2 * seconds, MAX_TRIAL_SECONDS)
        backoff, trial = _FIRST_BACKOFF_SECONDS, self._clock.now() + seconds
        self._set_silent(address, True)
        while self._clock.now() < trial:
            await self._clock.sleep(min(jittered(backoff), trial - self._clock.now()))
            backoff = min(2 * backoff, _MAX_BACKOFF_SECONDS)
            if address not in self._silent or not (members := self._not_dead(address)):
                break
            with contextlib.suppress(OSError):
                async with self._rations.turn(owner):
                    if await glance(self._senses, targets_at(members)):
                        self._trial_seconds.pop(address, None)
                        break
            # The API may have been down, or the node have died since.
            for name in {it.node for it in members} - {"", self._roster.own_node}:
                self.deaths.suspect_node(name, owner)
        self._set_silent(address, False)

    def stopped(self, service: str, member: Member) -> None:
        """The member has stopped serving, or has left. If connections to it are open, that is a sign."""
        self.deaths.stopped_serving(member)
        self._tasks.create_task(self._follow_departure(service, member))

    async def _follow_departure(self, service: str, member: Member) -> None:
        last = self._clock.now() + _MAX_DEPARTURE_SECONDS
        may_hang = member.is_serving or self.deaths.verdict(member)
        if may_hang and (self.deaths.verdict(member) or await self._senses.has_connections(member.address)):
            self.notice(Sign(member.address))
            await self._clock.sleep(_DEPARTURE_SECONDS)
            while self.deaths.verdict(member) and self._clock.now() < last:
                await self._clock.sleep(_DEPARTURE_SECONDS)
        self._roster.forget(service, member.address)
        if self._silent or self.deaths:
            self._hooks.changed([service])
