"""An active check of one target over time: when to probe it, and when to believe the result."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

from vipline.daemon.healthcheck import decisions
from vipline.daemon.healthcheck.liveness import FIRST_TRIAL_SECONDS, MAX_TRIAL_SECONDS
from vipline.daemon.healthcheck.senses import Answered, Senses, jittered
from vipline.kernel.probe import Failure
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.resolve.health import Verdict

log = logging.getLogger(__name__)

# A failure is confirmed by further probes that start this far apart, so that no one lost packet decides.
_CONFIRMATIONS, _CONFIRMATION_GAP_SECONDS = 2, 0.25
_SUCCESSES_TO_RETURN = 2
# A client that forges SYNs can make an endpoint suspect all the time, and then causes one probe in this time.
_MIN_INTERVAL_SECONDS = 1.0
_MAX_INTERVAL_WHILE_OUT_SECONDS = 10.0
# For so long after a client's connection completed, failed probes alone are put down to a NetworkPolicy.
_EVIDENCE_SECONDS = 30.0
_RETRY_SECONDS = 1.0


class Tools(NamedTuple):
    senses: Senses
    # A probe runs inside it.
    turn: Callable[[], AbstractAsyncContextManager[None]]
    is_uplink_steady: Callable[[], Awaitable[bool]]
    # Called with the verdict when the target goes out, and None when it is back.
    report: Callable[[Verdict | None], None]
    # Whether a NetworkPolicy can exist.
    has_policies: bool


class Watch:
    def __init__(self, target: Endpoint, check: Check, tools: Tools) -> None:
        self.check = check
        self._target, self._tools, self._clock = target, tools, tools.senses.clock
        self._suspected = asyncio.Event()
        self._has_ever_answered = False
        self._trusted_until = -float("inf")
        self._trial_seconds = FIRST_TRIAL_SECONDS

    def suspect(self) -> None:
        """A client's SYN to the target's address has gone unanswered."""
        self._suspected.set()

    async def run(self, recalled: Verdict | None = None) -> None:
        """`recalled` is the verdict from before a restart."""
        if verdict := recalled or await self._judge(is_first=True):
            await self._keep_out(verdict)
        while True:
            interval = jittered(self.check.interval)
            await self._clock.sleep(min(interval, _MIN_INTERVAL_SECONDS))
            await self._clock.wait(self._suspected, interval - _MIN_INTERVAL_SECONDS)
            if verdict := await self._judge():
                await self._keep_out(verdict)

    async def _probe(self, delay: float = 0.0) -> Failure | None:
        while True:
            if delay:
                await self._clock.sleep(delay)
            try:
                async with self._tools.turn():
                    failure = await self._tools.senses.probe(self._target, self.check)
            except OSError as error:
                log.debug("cannot probe %s for now: %s", self._target, error.strerror)
                delay = _RETRY_SECONDS
            else:
                self._has_ever_answered |= failure is None or not failure.is_silence
                return failure

    async def _judge(self, *, is_first: bool = False) -> Verdict | None:
        was_suspected = self._suspected.is_set()
        self._suspected.clear()
        failure = await self._probe()
        if failure is None or (not failure.had_connected and not was_suspected and self._is_trusted()):
            return None
        if failure.had_connected and is_first:  # It has earned no patience.
            return decisions.judge_check(failure, answers_clients=False, is_cut_off=False)
        before = await self._answered(failure)
        is_steady = not failure.is_silence or await self._tools.is_uplink_steady()
        delays = (_CONFIRMATION_GAP_SECONDS * (1 + place) for place in range(_CONFIRMATIONS))
        if not all(await asyncio.gather(*map(self._probe, delays))):
            return None
        is_steady = is_steady and (not failure.is_silence or await self._tools.is_uplink_steady())
        if answers_clients := not await self._answered(failure) <= before:
            self._trusted_until = self._clock.now() + _EVIDENCE_SECONDS
        return decisions.judge_check(failure, answers_clients=answers_clients, is_cut_off=not is_steady)

    def _is_trusted(self) -> bool:
        return self._clock.now() < self._trusted_until

    async def _answered(self, failure: Failure) -> frozenset[Answered]:
        """The flows that speak against the failure. Clients do not use a port that is named for the check."""
        if failure.had_connected:
            return frozenset()
        flows = await self._tools.senses.answered([self._target.address])
        if self.check.port and failure.is_silence and self._tools.has_policies:
            return flows
        return frozenset(it for it in flows if it.port == self._target.port and not it.is_datagram)

    async def _keep_out(self, verdict: Verdict) -> None:
        """Returns when the target is to get clients again."""
        self._tools.report(verdict)
        interval = min(self.check.interval, _MAX_INTERVAL_WHILE_OUT_SECONDS)
        successes, trial = 0, self._clock.now() + self._trial_seconds
        while successes < _SUCCESSES_TO_RETURN:
            successes = 0 if await self._probe(jittered(interval)) else successes + 1
            if self._tools.has_policies and not self._has_ever_answered and self._clock.now() >= trial:
                self._trial_seconds = min(2 * self._trial_seconds, MAX_TRIAL_SECONDS)
                self._trusted_until = self._clock.now() + FIRST_TRIAL_SECONDS / 3
                break
        self._suspected.clear()
        self._tools.report(None)
