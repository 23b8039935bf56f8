"""The active check of one target over time: when to probe it, and when to believe the result."""

import asyncio
import logging
from collections.abc import Callable
from typing import Literal, NamedTuple

from vipline.daemon.healthcheck.heard import Heard
from vipline.daemon.healthcheck.limiter import FairLimiter
from vipline.daemon.healthcheck.members import Member, Members
from vipline.daemon.healthcheck.network import Network, jittered
from vipline.daemon.healthcheck.nodes import Nodes
from vipline.kernel.probe import Failure
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.resolve.health import Verdict

log = logging.getLogger(__name__)

# A failure is confirmed by further probes that start after these delays, so that no one lost packet decides.
_CONFIRMATION_DELAYS = 0.25, 0.5
_SUCCESSES_TO_RETURN = 2
_MAX_INTERVAL_WHILE_EJECTED = 10.0
# A NetworkPolicy may block only this node's probes. So they are ignored for this long after a client was answered,
# and a target that no probe has ever reached is given clients again after this long.
_POLICY_SECONDS = 30.0
_RETRY_SECONDS = 1.0


class CheckContext(NamedTuple):
    members: Members
    network: Network
    nodes: Nodes
    heard: Heard
    limiter: FairLimiter
    # Whether the Service's clients are failing at the address too.
    fails_clients: Callable[[str, str], bool]
    # Called when a target of the Service is ejected, and with None when it is back.
    report: Callable[[str, Endpoint, Verdict | None], None]


class ActiveCheck:
    def __init__(self, service: str, target: Endpoint, check: Check, context: CheckContext) -> None:
        self.check = check
        self._service = service
        self._target = target
        self._context = context
        self._clock = context.network.clock
        self._has_ever_answered = False
        self._failing_since: float | None = None

    async def run(self, known: Verdict | None) -> None:
        """`known` is the verdict from before a restart, or from the check's earlier settings."""
        verdict = known or await self._judge(is_first=True)
        while True:
            pause = jittered(self.check.interval)
            if verdict and await self._stay_ejected(verdict) == "half-open":
                pause = max(pause, _POLICY_SECONDS / 3)
            await self._clock.sleep(pause)
            verdict = await self._judge()

    async def _probe(self, delay: float = 0.0) -> Failure | None:
        while True:
            if delay:
                await self._clock.sleep(delay)
            try:
                async with self._context.limiter.permit(self._service):
                    failure = await self._context.network.probe(self._target, self.check)
            except OSError as error:
                log.debug("cannot probe %s for now: %s", self._target, error.strerror)
                delay = _RETRY_SECONDS
            else:
                self._has_ever_answered |= failure is None or not (failure.is_silence or failure.is_icmp_reject)
                return failure

    async def _judge(self, *, is_first: bool = False) -> Verdict | None:
        started = self._clock.now()
        failure = await self._probe()
        if failure is None:
            self._failing_since = None
            return None
        if self._failing_since is None:
            self._failing_since = started
        if failure.had_connected and is_first:  # A target that has never passed needs no confirmation.
            return Verdict("failing", failure.reason)
        if self._is_blocked_by_policy(failure) or not await self._is_connected(failure):
            return None
        if not all(await asyncio.gather(*map(self._probe, _CONFIRMATION_DELAYS))):
            return None
        if self._is_blocked_by_policy(failure) or not await self._is_connected(failure):
            return None
        return Verdict("unreachable" if failure.is_silence or failure.is_icmp_reject else "failing", failure.reason)

    def _is_blocked_by_policy(self, failure: Failure) -> bool:
        """Whether clients get through where the probe did not. They do not use a port that is named for the check."""
        context = self._context
        target = self._target
        now = self._clock.now()
        if failure.had_connected or context.fails_clients(self._service, target.address):
            return False
        if not (failure.is_silence or failure.is_icmp_reject) or (self.check.port and not context.nodes.api):
            return not self.check.port and (target, "tcp") in context.heard.now
        # A packet from just before the failure proves nothing, but the next probe will tell.
        earliest = min(max(self._failing_since or now, now - _POLICY_SECONDS), now - 2)
        return context.heard.since(target.address, earliest)

    async def _is_connected(self, failure: Failure) -> bool:
        """Whether this node reaches others, so that silence is the target's fault. True if there are no others."""
        if not failure.is_silence:
            return True
        nodes = self._context.nodes
        address = self._target.address
        member = self._context.members.of_service(self._service).get(address) or Member(address, self._target.port, "")
        try:
            async with self._context.limiter.permit(self._service):
                return not nodes.has_references(self._service, member) or await nodes.is_connected(
                    self._service, member
                )
        except OSError:
            return False

    async def _stay_ejected(self, verdict: Verdict) -> Literal["passed", "half-open"]:
        self._context.report(self._service, self._target, verdict)
        interval = min(self.check.interval, _MAX_INTERVAL_WHILE_EJECTED)
        half_open_at = self._clock.now() + _POLICY_SECONDS
        successes = 0
        while successes < _SUCCESSES_TO_RETURN:
            successes = 0 if await self._probe(jittered(interval)) else successes + 1
            if self._context.nodes.api and not self._has_ever_answered and self._clock.now() >= half_open_at:
                break
        self._context.report(self._service, self._target, None)
        return "passed" if successes else "half-open"
