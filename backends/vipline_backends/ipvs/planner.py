"""Working out the steps from the actual virtual and real servers to the desired ones."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from vipline.config.settings import Settings
from vipline.model import Change, Endpoint, Forward, Frontend, FrontendKey, Outcome, Ruleset, match_frontend
from vipline_backends.ipvs.schedulers import real_server_weights, server_options
from vipline_backends.ipvs.servers import Mark, Server, ServerId, Step
from vipline_backends.kit.rules import outside_differs

_DRAIN_CHECK_SECONDS = 0.4


class _DesiredServer(NamedTuple):
    frontend: Frontend
    # None for a server that stays only until its connections are over.
    outcome: Outcome | None


class ServerPlanner:
    """`expected` is what the kernel holds once the last plan has been applied."""

    def __init__(self, settings: Settings, pool_mark: Callable[[FrontendKey], int | None]) -> None:
        self.expected: dict[ServerId, Server] = {}
        # The times at which real servers that left their pool must go.
        # A full plan keeps them, so that a drift repair does not extend them.
        self.draining: dict[ServerId, dict[Endpoint, float]] = {}
        self.missing_schedulers: set[str] = set()
        self._settings = settings
        self._pool_mark = pool_mark
        self._node_port_addresses: Mapping[int, list[str]] = {}
        self._owners: dict[ServerId, Frontend] = {}
        self._marks: dict[FrontendKey, Mark] = {}
        self._next_drain_check = 0.0

    def plan(
        self,
        desired: Ruleset,
        node_port_addresses: Mapping[int, list[str]],
        actual: dict[ServerId, Server],
        last_owners: Mapping[FrontendKey, str],
    ) -> list[Step]:
        self.expected = actual
        self._node_port_addresses = node_port_addresses
        self._owners = {}
        self._marks = {}
        servers = {server for frontend in desired.frontends.values() for server in self._servers_of(frontend)}
        self.draining = {server: deadlines for server, deadlines in self.draining.items() if server in actual}
        names: dict[ServerId, str | None] = {
            server: last_owners.get(server) for server in actual if isinstance(server, FrontendKey)
        }
        return [
            step for server in servers | actual.keys() for step in self._reconcile(server, desired, names.get(server))
        ]

    def plan_changes(
        self, desired: Ruleset, node_port_addresses: Mapping[int, list[str]], changes: Iterable[Change]
    ) -> list[Step]:
        touched: set[ServerId] = set()
        # Check draining servers on a timer and not at each change, since many drain during a rollout.
        if time.monotonic() > self._next_drain_check:
            self._next_drain_check = time.monotonic() + _DRAIN_CHECK_SECONDS
            touched.update(self.draining)
        if node_port_addresses != self._node_port_addresses:
            changes = [
                *changes,
                *(Change(frontend, frontend) for key, frontend in desired.frontends.items() if key.is_node_port),
            ]
        changes = list(changes)
        for old in filter(None, (change.old for change in changes)):
            touched.update(self._addressed_servers(old.key))
            if mark := self._marks.pop(old.key, None):
                touched.add(mark)
        self._node_port_addresses = node_port_addresses
        for new in filter(None, (change.new for change in changes)):
            touched.update(self._servers_of(new))
        return [step for server in touched for step in self._reconcile(server, desired)]

    def _addressed_servers(self, key: FrontendKey) -> list[FrontendKey]:
        """A node port has a virtual server for each address of the host that it answers on."""
        if key.is_node_port:
            return [key._replace(address=address) for address in self._node_port_addresses.get(key.family, ())]
        return [key]

    def _servers_of(self, frontend: Frontend) -> Iterator[ServerId]:
        yield from self._addressed_servers(frontend.key)
        if number := self._pool_mark(frontend.key):
            mark = self._marks[frontend.key] = Mark(frontend.key.family, number)
            self._owners[mark] = frontend
            yield mark

    def _desired_server(self, server: ServerId, desired: Ruleset) -> _DesiredServer | None:
        if isinstance(server, Mark):
            owner = self._owners.get(server)
            if owner is None or self._marks.get(owner.key) != server:
                return None
            return _DesiredServer(
                owner, owner.outside if outside_differs(owner) and isinstance(owner.outside, Forward) else None
            )
        has_node_ports = server.address in self._node_port_addresses.get(server.family, ())
        frontend = match_frontend(desired.frontends, server, has_node_ports=has_node_ports)
        return _DesiredServer(frontend, frontend.pod) if frontend else None

    def owner(self, server: ServerId) -> Frontend | None:
        return self._owners.get(server)

    def _reconcile(self, server: ServerId, desired: Ruleset, last_owner: str | None = None) -> list[Step]:
        target = self._desired_server(server, desired)
        actual = self.expected.pop(server, None)
        if target is None:
            owner = self._owners.pop(server, None)
            self.draining.pop(server, None)
            return [Step("D", server, owner.service if owner else last_owner)] if actual else []
        self._owners[server] = target.frontend
        service = target.frontend.service
        pool = target.outcome if isinstance(target.outcome, Forward) else None
        options = server_options(pool, self._settings.ipvs_scheduler, self.missing_schedulers)
        weights = real_server_weights(pool, options) if pool else {}
        if actual:
            weights |= dict.fromkeys(self._still_draining(server, actual, weights, target.frontend), 0)
        if target.outcome is None and not weights:
            return [Step("D", server, service)] if actual else []

        self.expected[server] = Server(options, weights)
        before = actual.weights if actual else {}
        steps = [] if actual and actual.options == options else [Step("E" if actual else "A", server, service, options)]
        # The weights of 0 come last, so that new connections always have somewhere to go.
        for endpoint, weight in weights.items():
            if before.get(endpoint) != weight:
                steps.append(Step("e" if endpoint in before else "a", server, service, None, endpoint, weight))
        return steps + [
            Step("d", server, service, None, endpoint) for endpoint in sorted(before.keys() - weights.keys())
        ]

    def _still_draining(
        self, server: ServerId, actual: Server, pool: Mapping[Endpoint, int], frontend: Frontend
    ) -> list[Endpoint]:
        """The real servers that have left the pool, and stay at weight 0 for the sake of their connections.

        A UDP flow has no end to wait for, so it may stay only while its endpoint still serves. An SCTP peer
        reconnects from the same port, and would get its old real server, so that goes with its endpoint.
        """
        now = time.monotonic()
        known = self.draining.pop(server, {})
        # The drain timeout spares endpoints that are annotated with weight 0. A virtual server that outside clients
        # no longer use has no pool to name those, so their deadlines are put off here.
        drained = frontend.outside.drained if isinstance(server, Mark) and isinstance(frontend.outside, Forward) else ()
        known |= dict.fromkeys(drained, now + self._settings.ipvs_drain_timeout + _DRAIN_CHECK_SECONDS)
        deadlines = {
            endpoint: deadline
            for endpoint in sorted(actual.weights.keys() - pool.keys() - actual.idle)
            if (frontend.key.protocol == "tcp" or endpoint in frontend.serving or endpoint in frontend.lingering)
            and endpoint.address not in frontend.dead_addresses
            and (deadline := known.get(endpoint, now + self._settings.ipvs_drain_timeout)) > now
        }
        if deadlines:
            self.draining[server] = deadlines
        return list(deadlines)
