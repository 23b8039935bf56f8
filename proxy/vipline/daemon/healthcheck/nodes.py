"""Other nodes' own addresses, which no NetworkPolicy covers. A Node is read when it is in question, not watched."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from vipline.addresses import family_of, parse_address
from vipline.daemon.healthcheck.rations import Owner, Rations
from vipline.daemon.healthcheck.roster import Roster
from vipline.daemon.healthcheck.senses import Attempt, Senses, any_answers, insist
from vipline.errors import SourceError
from vipline.kube.objects import Node
from vipline.model import Endpoint

log = logging.getLogger(__name__)

# The proxy's health port and the kubelet's, which firewalls between nodes are the most likely to let through.
NODE_PORTS = 10256, 10250
_READS_PER_SECOND, _READ_SECONDS = 10, 3.0
_REMEMBERED_SECONDS, _RETRY_SECONDS = 600.0, 5.0
_MAX_OTHERS = 4


class Api(Protocol):
    """Its requests raise `SourceError`."""

    @property
    def is_reachable(self) -> bool: ...

    def server_endpoints(self) -> Sequence[Endpoint]: ...

    async def read_node(self, name: str) -> Node | None: ...

    async def some_nodes(self, most: int) -> Sequence[Node]: ...


class _Known(NamedTuple):
    # None if they cannot be told. A Node that has been deleted has none, and so is silent.
    targets: tuple[Endpoint, ...] | None
    until: float


def _targets(node: Node | None) -> tuple[Endpoint, ...] | None:
    if node is None:
        return ()
    listed = node.status.addresses or () if node.status else ()
    texts = [it.address or "" for kind in ("InternalIP", "ExternalIP") for it in listed if it.type == kind]
    first = {family_of(it): it for it in filter(None, map(parse_address, reversed(texts)))}
    return tuple(Endpoint(address, port) for port in NODE_PORTS for address in first.values()) or None


class Nodes:
    def __init__(self, api: Api, roster: Roster, senses: Senses) -> None:
        self.api, self._roster, self._senses, self._clock = api, roster, senses, senses.clock
        self.rations = Rations(self._clock, per_second=_READS_PER_SECOND, most_open=64)
        self._known: dict[str, _Known] = {}
        self._last_to_answer = ""
        self._next_listing = -float("inf")

    def knows(self, name: str) -> bool:
        return name in self._known and self._known[name].targets is not None

    def exists(self, name: str) -> bool:
        return name in self._known and bool(self._known[name].targets)

    async def targets(self, name: str, owner: Owner) -> tuple[Endpoint, ...] | None:
        """Where to knock. What is remembered serves while the API does not answer."""
        known = self._known.get(name, _Known(None, -float("inf")))
        if self._clock.now() < known.until or (known.targets and not self.api.is_reachable):
            return known.targets
        try:
            async with self.rations.turn(owner), asyncio.timeout(_READ_SECONDS / (10 if known.targets else 1)):
                known = self._remember(name, await self.api.read_node(name))
        except (SourceError, TimeoutError) as error:
            log.info("cannot read Node %s, to tell whether it is dead: %s", name, str(error) or "no answer in time")
            known = self._known[name] = known._replace(until=self._clock.now() + _RETRY_SECONDS)
        return known.targets

    def _remember(self, name: str, node: Node | None) -> _Known:
        seconds = _REMEMBERED_SECONDS if node else _REMEMBERED_SECONDS / 10
        known = self._known[name] = _Known(_targets(node), self._clock.now() + seconds)
        return known

    def forget_old(self) -> None:
        oldest = self._clock.now() - _REMEMBERED_SECONDS
        self._known = {
            name: it for name, it in self._known.items() if it.until > oldest or self._roster.services_on(name)
        }

    async def another_answers(self, besides: str = "") -> bool:
        """Whether the own address of some node answers, other than this one's and the one that is named."""
        return await any_answers(self._attempts({besides, self._roster.own_node}), self._clock, gap=0.1, patience=0.6)

    def _attempts(self, excluded: set[str]) -> Iterator[Attempt]:
        if self._last_to_answer and self._last_to_answer not in excluded:
            yield partial(self._answers, self._last_to_answer)
        others = list({*self._roster.nodes(), *filter(self.exists, self._known)} - excluded)
        for name in random.sample(others, min(len(others), _MAX_OTHERS)):
            yield partial(self._answers, name)
        # Only a node that has endpoints of its own to fall back on gains by a search, so few ever make it.
        if not others and self._roster.services_on(self._roster.own_node):
            yield partial(self._search, excluded)

    async def _answers(self, name: str) -> bool:
        answers = await insist(self._senses, await self.targets(name, Owner("", "")) or ())
        if answers:
            self._last_to_answer = name
        return answers

    async def _search(self, excluded: set[str]) -> bool:
        if self._clock.now() < self._next_listing:
            return False
        self._next_listing, found = self._clock.now() + _REMEMBERED_SECONDS / 10, list[Endpoint]()
        with contextlib.suppress(SourceError):
            for node in await self.api.some_nodes(_MAX_OTHERS):
                targets = self._remember(node.metadata.name, node).targets or ()
                found += () if node.metadata.name in excluded else targets
        return await insist(self._senses, found)
