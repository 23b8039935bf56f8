"""Choosing an endpoint for a new connection or UDP session: session affinity first, then the scheduler."""

import time
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence

from msgspec import Struct

from vipline.model import Endpoint, Forward, Frontend, FrontendKey, Protocol, match_frontend
from vipline_backends.kit.nft.layout import pools
from vipline_backends.kit.nft.names import EXTERNAL, INTERNAL
from vipline_backends.userspace.evidence import Evidence
from vipline_backends.userspace.layout import RELAY_ADDRESSES
from vipline_backends.userspace.schedulers import Schedule

MAX_REMEMBERED_CLIENTS = 262144


class ClientFlow(Struct, frozen=True, gc=False):
    """What is known of a client when it arrives."""

    # The address and port that it sent to, before DNAT.
    destination: FrontendKey
    # Which of the frontend's pools the rules chose for it: INTERNAL for Pods and the node, or EXTERNAL.
    traffic: str
    client_address: str
    client_port: int


class Balancer:
    """Another thread may `put` while the relay's thread chooses."""

    def __init__(self) -> None:
        self.frontends: dict[FrontendKey, Frontend] = {}
        # The open connections and sessions of each endpoint, those that wait for an answer included.
        self._load: dict[Protocol, Counter[Endpoint]] = {"tcp": Counter(), "udp": Counter()}
        self._schedules: dict[FrontendKey, dict[str, Schedule]] = {}
        self.evidence = Evidence()
        self._remembered: OrderedDict[tuple[str, str], tuple[Endpoint, float]] = OrderedDict()

    def put(self, key: FrontendKey, frontend: Frontend | None) -> None:
        if frontend:
            earlier = self._schedules.get(key, {})
            self._schedules[key] = {traffic: Schedule(pool, earlier.get(traffic)) for traffic, pool in pools(frontend)}
            self.frontends[key] = frontend
        else:
            self.frontends.pop(key, None)
            self._schedules.pop(key, None)

    def note_opened(self, protocol: Protocol, endpoint: Endpoint) -> None:
        self._load[protocol][endpoint] += 1

    def note_closed(self, protocol: Protocol, endpoint: Endpoint) -> None:
        load = self._load[protocol]
        if left := load.pop(endpoint) - 1:
            load[endpoint] = left

    def find(self, destination: FrontendKey) -> Frontend | None:
        """A client that came straight to the relay's address has passed no rule, and gets nothing."""
        return self.frontends.get(destination) or match_frontend(
            self.frontends, destination, has_node_ports=destination.address != RELAY_ADDRESSES[destination.family]
        )

    def is_serving(self, request: ClientFlow, endpoint: Endpoint) -> bool:
        """Whether a flow that has been given this endpoint may stay with it."""
        frontend = self.find(request.destination)
        return frontend is not None and endpoint in frontend.serving

    def pool_of(self, request: ClientFlow) -> Forward | None:
        frontend = self.find(request.destination)
        schedule = frontend and self._schedule_of(frontend, request.traffic)
        return schedule.pool if schedule else None

    def is_monitored(self, request: ClientFlow) -> bool:
        pool = self.pool_of(request)
        return pool is not None and pool.is_monitored

    def is_dead(self, request: ClientFlow, endpoint: Endpoint) -> bool:
        frontend = self.find(request.destination)
        return frontend is not None and endpoint.address in frontend.dead_addresses

    def choose(self, request: ClientFlow, failed: Collection[Endpoint] = ()) -> Endpoint | None:
        """An endpoint of the pool as it is now, other than those that have `failed` this client."""
        frontend = self.find(request.destination)
        schedule = frontend and self._schedule_of(frontend, request.traffic)
        if not schedule:
            return None
        pool = schedule.pool
        endpoints = self._without_loops(request.destination, pool.endpoints)
        if failed:
            endpoints = [endpoint for endpoint in endpoints if endpoint not in failed]
            endpoints = [endpoint for endpoint in endpoints if endpoint not in pool.failing] or endpoints
        if not endpoints:
            return None
        # A sticky client whose own endpoint has failed it is remembered at the next.
        affinity = pool.affinity
        endpoint = None
        key = (affinity.range_group or affinity.group) if affinity else "", request.client_address
        if affinity and (known := self._recall(*key)):
            if affinity.range_group:
                endpoint = next((other for other in endpoints if other.address == known.address), None)
            elif known in endpoints:
                endpoint = known
        if affinity and not self._has_room_for(key):
            return endpoint or schedule.pick_by_address(endpoints, request.client_address)
        if endpoint is None:
            client = (request.client_address, request.client_port)
            load = self._load[request.destination.protocol]
            endpoint = schedule.pick(endpoints, client, load, is_retry=bool(failed))
        if affinity:
            self._remember(key, endpoint, affinity.seconds)
        return endpoint

    def _schedule_of(self, frontend: Frontend, traffic: str) -> Schedule | None:
        """Outside clients have a schedule of their own only if their pool differs."""
        schedules = self._schedules.get(frontend.key, {})
        if traffic == INTERNAL:
            return schedules.get(INTERNAL)
        return schedules.get(EXTERNAL) or schedules.get(INTERNAL) if isinstance(frontend.outside, Forward) else None

    def _without_loops(self, destination: FrontendKey, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        """A host-network endpoint can be a frontend too, and then the relay on its node gets what we send to it.

        So a client that asks for such an endpoint may be another relay, which has already chosen. Sending it on to
        a third could bring it back here. It gets the endpoint that it asked for, or one that is no frontend.
        """
        itself = Endpoint(destination.address, destination.port)
        index = bisect_left(endpoints, itself)
        if index == len(endpoints) or endpoints[index] != itself:
            return endpoints
        protocol = destination.protocol
        return [
            endpoint
            for endpoint in endpoints
            if endpoint == itself or not self.find(FrontendKey(endpoint.address, protocol, endpoint.port))
        ]

    def _recall(self, group: str, client: str) -> Endpoint | None:
        known = self._remembered.get((group, client))
        return known[0] if known and known[1] > time.monotonic() else None

    def _remember(self, key: tuple[str, str], endpoint: Endpoint, seconds: int) -> None:
        self._remembered[key] = endpoint, time.monotonic() + seconds
        self._remembered.move_to_end(key)

    def _has_room_for(self, key: tuple[str, str]) -> bool:
        """Only an expired entry makes room, or one Service's clients could end another Service's affinity."""
        if len(self._remembered) < MAX_REMEMBERED_CLIENTS or key in self._remembered:
            return True
        # Timeouts differ, so any entry may be the expired one. Each call examines the next.
        candidate, (_, expires_at) = next(iter(self._remembered.items()))
        if expires_at > time.monotonic():
            self._remembered.move_to_end(candidate)
            return False
        del self._remembered[candidate]
        return True
