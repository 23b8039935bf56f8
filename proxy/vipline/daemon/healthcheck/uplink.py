"""Telling a death elsewhere from this node being cut off, when everything elsewhere looks dead."""

import asyncio
import logging
import random
from collections.abc import Callable, Iterator
from functools import partial

from vipline.daemon.healthcheck.nodes import Nodes
from vipline.daemon.healthcheck.roster import Roster
from vipline.daemon.healthcheck.senses import CLOSED_PORT, Attempt, Senses, any_answers
from vipline.model import Endpoint

log = logging.getLogger(__name__)

# When a link returns, routes and neighbours return one by one.
SETTLING_SECONDS = 5.0
_FRESH_SECONDS = 0.05
_MAX_WITNESSES = 6


class Uplink:
    """A *witness* is an address off this node that answers. `on_cut_off` is called whenever none can be found."""

    def __init__(self, roster: Roster, senses: Senses, nodes: Nodes | None) -> None:
        self.on_cut_off: Callable[[], None] = lambda: None
        self._roster, self._senses, self._nodes, self._clock = roster, senses, nodes, senses.clock
        self._witness: Endpoint | None = None
        self._asking = asyncio.Lock()
        self._answered_at = self._cut_off_at = -float("inf")

    async def is_steady(self) -> bool:
        """Whether a witness answers now, and none was lacking just before. Callers that come together share a look."""
        asked_at = self._clock.now()
        async with self._asking:
            if self._answered_at < asked_at - _FRESH_SECONDS and self._cut_off_at < asked_at:
                await self._ask()
        return self._clock.now() > self._cut_off_at + SETTLING_SECONDS

    async def _ask(self) -> None:
        was_cut_off = self._cut_off_at > self._answered_at
        if await any_answers(self._attempts(), self._clock, gap=0.04, patience=0.8):
            self._answered_at = self._clock.now()
            if was_cut_off:
                log.info("addresses off this node answer again")
            return
        self._cut_off_at = self._clock.now()
        if not was_cut_off:
            log.warning("nothing off this node answers, so it may be cut off: silent endpoints stay in their pools")
        self.on_cut_off()

    def _attempts(self) -> Iterator[Attempt]:
        if self._witness:
            yield partial(self._knock, self._witness)
        # One for each node, so that those of a dead one do not fill the sample.
        places = list({it.node or it.address: it for it in self._roster.elsewhere()}.values())
        targets = [Endpoint(it.address, it.port) for it in random.sample(places, min(len(places), _MAX_WITNESSES))]
        targets += self._nodes.api.server_endpoints() if self._nodes else ()
        # A router that answers says little of what lies behind it, so it is asked only where nobody else could be.
        if len(places) == 1 and (gateway := self._senses.gateway_to(places[0].address)):
            targets.append(Endpoint(gateway, CLOSED_PORT))
        own = self._roster.host_addresses
        knocks = [partial(self._knock, it) for it in targets if it.address not in own]
        yield from knocks
        if self._nodes:
            yield self._nodes.another_answers
        yield from knocks

    async def _knock(self, target: Endpoint) -> bool:
        answers = await self._senses.knock(target)
        if answers:
            self._witness = target
        return answers

    def has_witnesses_besides(self, address: str) -> bool:
        return any(it.address != address for it in self._roster.elsewhere())
