"""Other nodes' own addresses, which no NetworkPolicy covers, and whether this node can reach anything at all."""

import asyncio
import contextlib
import logging
import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from vipline.addresses import family_of, parse_address
from vipline.daemon.healthcheck.members import Member, Members
from vipline.daemon.healthcheck.network import CLOSED_PORT, Attempt, Network, any_answers, ping_any
from vipline.errors import SourceError
from vipline.kube.objects import Node
from vipline.model import Endpoint

log = logging.getLogger(__name__)

# The proxy's health port and the kubelet's, which firewalls between nodes are the most likely to let through.
NODE_PORTS = 10256, 10250
_READ_TIMEOUT_SECONDS, _MAX_READS_PER_SECOND = 1.0, 10
_CACHE_SECONDS, _RETRY_SECONDS = 600.0, 5.0
# When a link returns, routes and neighbours return one by one.
_SETTLING_SECONDS = 5.0
_SAMPLED_SERVICES, _MAX_REFERENCES = 50, 4


class Api(Protocol):
    """Its requests raise `SourceError`."""

    def server_endpoints(self) -> Sequence[Endpoint]: ...

    async def read_node(self, name: str) -> Node | None: ...

    async def some_nodes(self, most: int) -> Sequence[Node]: ...


class _Cached(NamedTuple):
    targets: tuple[Endpoint, ...]
    until: float


def _targets_of(node: Node) -> tuple[Endpoint, ...]:
    listed = node.status.addresses or () if node.status else ()
    texts = [entry.address or "" for kind in ("InternalIP", "ExternalIP") for entry in listed if entry.type == kind]
    first_of_family = {family_of(address): address for address in filter(None, map(parse_address, reversed(texts)))}
    return tuple(Endpoint(address, port) for port in NODE_PORTS for address in first_of_family.values())


class Nodes:
    """A Node is read when it is suspect, and never watched. Without `api`, Services come from manifest files."""

    def __init__(self, own_node: str, api: Api | None, members: Members, network: Network) -> None:
        self.api = api
        self._own_node = own_node
        self._members = members
        self._network = network
        self._clock = network.clock
        self._cache: dict[str, _Cached] = {}
        self._next_read = self._next_listing = self._cut_off_at = -float("inf")
        self._last_reference = ""

    def is_local(self, member: Member) -> bool:
        return member.node == self._own_node or member.address in self._members.host_addresses

    async def targets(self, name: str) -> tuple[Endpoint, ...]:
        """Where to ping a node: nowhere if its Node has never been seen. A Node that is deleted keeps its addresses."""
        now = self._clock.now()
        cached = self._cache.get(name, _Cached((), -float("inf")))
        if self.api and now >= cached.until and now >= self._next_read - 1:
            self._next_read = max(self._next_read, now) + 1 / _MAX_READS_PER_SECOND
            try:
                async with asyncio.timeout(_READ_TIMEOUT_SECONDS):
                    node = await self.api.read_node(name)
                cached = _Cached(
                    _targets_of(node) if node else cached.targets, now + _CACHE_SECONDS / (1 if node else 10)
                )
            except (SourceError, TimeoutError) as error:
                log.info("cannot read Node %s, to tell whether it is dead: %s", name, str(error) or "no answer in time")
                cached = cached._replace(until=now + _RETRY_SECONDS)
            self._cache[name] = cached
        return cached.targets

    def forget_old(self) -> None:
        oldest = self._clock.now() - _CACHE_SECONDS
        self._cache = {name: cached for name, cached in self._cache.items() if cached.until > oldest}

    async def another_answers(self, service: str, suspect: Member) -> bool:
        """Whether a third node answers on its own address. From files, any other address off this host will do."""
        if not self.api:
            return await self.is_connected(service, suspect)
        if await any_answers(self._node_attempts(service, suspect), self._clock, gap=0.1, patience=0.6):
            return self._has_settled()
        await self.is_connected(service, suspect)  # Called for its side effect: it records that this node is cut off.
        return False

    async def is_connected(self, service: str, suspect: Member) -> bool:
        """Whether anything else off this node answers, and has done so for the last few seconds."""
        if self.is_local(suspect):
            return True
        if await any_answers(self._attempts(service, suspect), self._clock, gap=0.05, patience=0.6):
            return self._has_settled()
        if self._has_settled():
            log.warning("nothing off this node answers, so it may be cut off: silent endpoints stay in their pools")
        self._cut_off_at = self._clock.now()
        return False

    def has_references(self, service: str, suspect: Member) -> bool:
        return bool(self.api) or any(self._other_members(service, suspect))

    def _has_settled(self) -> bool:
        return self._clock.now() > self._cut_off_at + _SETTLING_SECONDS

    def _other_members(self, service: str, suspect: Member) -> list[Member]:
        """One for each node, so that the endpoints of a dead node do not fill a sample."""
        found: dict[str, Member] = {}
        for name in service, *self._members.some_services(_SAMPLED_SERVICES):
            for member in self._members.of_service(name).values():
                is_other = member.address != suspect.address and member.is_serving and not self.is_local(member)
                if is_other and (member.is_trusted or name == service):
                    found.setdefault((self.api and member.node) or member.address, member)
            if len(found) > 2 * _MAX_REFERENCES:
                break
        return random.sample(list(found.values()), min(len(found), 2 * _MAX_REFERENCES))

    def _attempts(self, service: str, suspect: Member) -> Iterator[Attempt]:
        targets = [Endpoint(member.address, member.port) for member in self._other_members(service, suspect)]
        targets += self.api.server_endpoints() if self.api else ()
        # Ping the gateway only if there is no other target: its answer says little about the hosts behind it.
        if not targets and (gateway := self._network.gateway_to(suspect.address)):
            targets.append(Endpoint(gateway, CLOSED_PORT))
        pings = [
            partial(self._network.ping, target)
            for target in targets
            if target.address not in self._members.host_addresses
        ]
        yield from pings
        if self.api:
            yield partial(self._node_answers, suspect.node)
            yield from self._node_attempts(service, suspect)
        yield from pings

    def _node_attempts(self, service: str, suspect: Member) -> Iterator[Attempt]:
        excluded = {"", suspect.node, self._own_node}
        if self._last_reference not in excluded:
            yield partial(self._node_answers, self._last_reference)
        names = {member.node for member in self._other_members(service, suspect)}
        names |= {name for name, cached in self._cache.items() if cached.targets}
        others = list(names - excluded)
        for name in random.sample(others, min(len(others), _MAX_REFERENCES)):
            yield partial(self._node_answers, name)
        if not others:
            yield partial(self._listed_node_answers, excluded)

    async def _node_answers(self, name: str) -> bool:
        answers = bool(name) and await ping_any(self._network, await self.targets(name))
        if answers:
            self._last_reference = name
        return answers

    async def _listed_node_answers(self, excluded: set[str]) -> bool:
        """For a small cluster, whose slices may name no third node."""
        now = self._clock.now()
        if not self.api or now < self._next_listing:
            return False
        self._next_listing = now + _CACHE_SECONDS / 10
        targets: list[Endpoint] = []
        with contextlib.suppress(SourceError):
            for node in await self.api.some_nodes(_MAX_REFERENCES):
                self._cache[node.metadata.name] = _Cached(_targets_of(node), now + _CACHE_SECONDS)
                targets += () if node.metadata.name in excluded else _targets_of(node)
        return await ping_any(self._network, targets)
