"""Driving `NodeState`: probing a suspect node, and keeping its verdict until it answers again."""

import logging
import random
from collections.abc import Awaitable, Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from vipline.daemon.healthcheck.endpoint_state import RECOVERY_SECONDS
from vipline.daemon.healthcheck.heard import Heard
from vipline.daemon.healthcheck.members import Member, Members
from vipline.daemon.healthcheck.network import CLOSED_PORT, Network, jittered, ping_any, ping_briefly
from vipline.daemon.healthcheck.node_state import NodePhase, NodeState
from vipline.daemon.healthcheck.nodes import Nodes
from vipline.model import Endpoint
from vipline.resolve.health import Verdict
from vipline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

NO_ANSWER = "it answers neither clients nor probes"
_SAMPLED_ENDPOINTS = 3
# After a false alarm, a node is left alone for this long.
_PAUSE_SECONDS = 1.0
# A suspect whose clients' silence is still unconfirmed after this many rounds of probes is dropped.
_UNCONFIRMED_ROUNDS = 2


class Callbacks(NamedTuple):
    # The Services whose verdicts may have changed.
    changed: Callable[[Collection[str]], None]
    # Awaited before a verdict ends the connections to these addresses.
    before_reset: Callable[[Collection[str]], Awaitable[None]]
    # A node's name, and the nodes of the Services that had endpoints on it.
    node_died: Callable[[str, list[str]], None]


@dataclass
class _Failure:
    name: str
    # The one Service that the verdict is for, if the evidence came from a hand-written slice. Otherwise empty.
    only_for: str
    state: NodeState
    # Each tells whether one endpoint's clients have gone unanswered for long enough.
    confirmations: list[Callable[[], bool]]
    # By Service and address. One that leaves its slices stays here, since its connections may need a reset.
    members: dict[str, dict[str, Member]] = field(default_factory=dict)

    def trusted_members(self) -> Iterator[Member]:
        """The members whose answers show that the node lives. A tenant must not be able to list a live address."""
        for service, members in self.members.items():
            yield from (member for member in members.values() if member.is_trusted or service == self.only_for)


class DeadNodes:
    def __init__(
        self, members: Members, network: Network, nodes: Nodes, heard: Heard, callbacks: Callbacks, tasks: Tasks
    ) -> None:
        self._members = members
        self._network = network
        self._nodes = nodes
        self._heard = heard
        self._callbacks = callbacks
        self._tasks = tasks
        self._clock = network.clock
        self._failures: dict[tuple[str, str], _Failure] = {}

    def _node_of(self, member: Member) -> str:
        return member.node if self._nodes.api else member.address

    def _dead(self) -> list[_Failure]:
        return [failure for failure in self._failures.values() if failure.state.state is NodePhase.DEAD]

    def verdicts(self, service: str) -> dict[str, Verdict]:
        """By address. A Service's own slices say where an address is, so no tenant can move another's endpoint."""
        found = {}
        for failure in self._dead():
            reason = f"its node {failure.name} is dead: neither it nor its endpoints answer"
            for address in failure.members.get(service, ()):
                ends_connections = address in failure.state.reset
                found[address] = Verdict("dead", reason if self._nodes.api else NO_ANSWER, ends_connections)
        return found

    def suspect(self, service: str, member: Member, since: float, is_confirmed: Callable[[], bool]) -> None:
        """Clients of the Service have gone unanswered at the member, and so has a first probe."""
        name = self._node_of(member)
        if not name or (self._nodes.api and self._nodes.is_local(member)):
            return
        key = name, "" if member.is_trusted else service
        if failure := self._failures.get(key):
            if failure.state.state is NodePhase.SUSPECT:
                failure.confirmations.append(is_confirmed)
            return
        # A client that a policy denies may have been failing for long before the node did.
        state = NodeState(max(since, self._clock.now() - RECOVERY_SECONDS / 3))
        self._failures[key] = failure = _Failure(*key, state, [is_confirmed])
        self._tasks.create_task(self._follow(failure, service, member))

    def services_changed(self, services: Collection[str]) -> None:
        for failure in self._dead():
            self._callbacks.changed([service for service in services if self._read_members(failure, service)])

    def observed(self) -> None:
        for failure in self._dead():
            if self._is_heard(failure):
                self._update(failure, failure.state.heard)

    def _is_heard(self, failure: _Failure) -> bool:
        return any(self._heard.since(member.address, failure.state.since) for member in failure.trusted_members())

    def _read_members(self, failure: _Failure, service: str) -> bool:
        """Returns whether the Service has, or had, endpoints on the node."""
        if failure.only_for not in ("", service):
            return False
        listed = self._members.of_service(service)
        known = failure.members.pop(service, {})
        members = {
            address: member._replace(is_serving=False) for address, member in known.items() if address not in listed
        }
        members |= {address: member for address, member in listed.items() if self._node_of(member) == failure.name}
        if members:
            failure.members[service] = members
        return bool(members or known)

    def _update(self, failure: _Failure, change: Callable[[], None]) -> None:
        was_dead = failure.state.state is NodePhase.DEAD
        change()
        if was_dead == (failure.state.state is NodePhase.DEAD):
            return
        if was_dead:
            log.info("%s is no longer considered dead, and gets new connections again", failure.name)
        else:
            log.warning("%s is dead: neither it nor its endpoints answer, while others do", failure.name)
            if self._nodes.api and not failure.only_for:
                peers = {
                    member.node for service in failure.members for member in self._members.of_service(service).values()
                }
                self._callbacks.node_died(failure.name, sorted(peers - {""}))
        self._callbacks.changed(list(failure.members))

    async def _follow(self, failure: _Failure, service: str, suspect: Member) -> None:
        try:
            node_targets = await self._nodes.targets(failure.name)
            if node_targets or not self._nodes.api:  # A node is not declared dead unless its Node object has been seen.
                await self._watch(failure, service, suspect, node_targets)
        except OSError as error:
            log.debug("cannot probe %s for now: %s", failure.name, error.strerror)
        self._update(failure, failure.state.heard)
        await self._clock.sleep(_PAUSE_SECONDS)
        del self._failures[failure.name, failure.only_for]

    async def _watch(
        self, failure: _Failure, service: str, suspect: Member, node_targets: tuple[Endpoint, ...]
    ) -> None:
        state = failure.state
        if node_targets and await ping_briefly(self._network, node_targets):
            return
        # The reference must answer before and after the probes, or this node's own link may have been down meanwhile.
        if not await self._nodes.another_answers(service, suspect):
            return
        rounds = 0
        while state.state is NodePhase.DEAD or (state.state is NodePhase.SUSPECT and rounds < _UNCONFIRMED_ROUNDS):
            if state.state is NodePhase.SUSPECT:
                for name in {service, *self._members.services_mentioning(failure.name)}:
                    self._read_members(failure, name)
            await self._probe_round(failure, service, suspect, node_targets)
            rounds += 1
            if state.state is NodePhase.DEAD:
                await self._clock.sleep(jittered(state.probe_interval(self._clock.now())))

    async def _probe_round(
        self, failure: _Failure, service: str, suspect: Member, node_targets: tuple[Endpoint, ...]
    ) -> None:
        state = failure.state
        now = self._clock.now()
        lost = set()
        for name, members in failure.members.items():
            check = self._members.check_of(name)
            for address, member in members.items() if check and check.evicts else ():
                withdrawn_at = self._members.withdrawn_at(name, address)
                if address not in state.reset and state.connections_are_lost(member, withdrawn_at, now):
                    lost.add(address)
        # An address that has left its slices may since have been given to another Pod.
        endpoints = list(
            {Endpoint(trusted.address, trusted.port) for trusted in failure.trusted_members() if trusted.is_serving}
        )
        sample = random.sample(
            endpoints, min(len(endpoints), 1 if state.state is NodePhase.DEAD else _SAMPLED_ENDPOINTS)
        )
        targets = [*node_targets, *sample] if node_targets else [*sample, Endpoint(suspect.address, CLOSED_PORT)]
        answers = await ping_any(self._network, targets) or self._is_heard(failure)
        reference_answers = answers or await self._nodes.another_answers(service, suspect)
        is_confirmed = any(confirms() for confirms in failure.confirmations)
        findings = {"answers": answers, "reference_answers": reference_answers, "is_confirmed": is_confirmed}
        self._update(failure, lambda: state.probed(**findings, now=self._clock.now()))
        if lost and state.state is NodePhase.DEAD:
            await self._callbacks.before_reset(lost)
            state.reset |= lost
            self._callbacks.changed(list(failure.members))
