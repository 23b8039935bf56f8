"""Driving `EndpointState`: feeding it the backend's signs, and making the probes that it asks for."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from vipline.backend import Sign
from vipline.daemon.healthcheck.dead_nodes import NO_ANSWER, Callbacks, DeadNodes
from vipline.daemon.healthcheck.endpoint_state import (
    RECOVERY_SECONDS,
    STICKY_SECONDS,
    EndpointPhase,
    EndpointState,
    ProbeResult,
)
from vipline.daemon.healthcheck.heard import Heard
from vipline.daemon.healthcheck.limiter import FairLimiter
from vipline.daemon.healthcheck.members import Member, Members
from vipline.daemon.healthcheck.network import CLOSED_PORT, Network, ping_any, ping_briefly
from vipline.daemon.healthcheck.nodes import Nodes
from vipline.model import Endpoint, Protocol
from vipline.resolve.annotations import Check
from vipline.resolve.health import Verdict
from vipline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

# Limits on tracked endpoints. Signs about any more are dropped, and a lasting failure is reported again.
_MAX_PER_SERVICE, _MAX_PER_NAMESPACE, _MAX_PER_NODE = 256, 1024, 8192
# Each suspect changes its Service's rules, so a client that a policy denies everywhere gets only so many of them.
_MAX_SUSPECTS = 512
_PORT_CHECK = Check("tcp")


@dataclass(eq=False)
class _Record:
    service: str
    endpoint: Endpoint
    protocol: Protocol
    is_reported: bool
    state: EndpointState = field(default_factory=EndpointState)
    is_probing: bool = False
    ends_connections: bool = False


class PassiveChecks:
    def __init__(
        self,
        members: Members,
        network: Network,
        nodes: Nodes,
        heard: Heard,
        callbacks: Callbacks,
        limiter: FairLimiter,
        tasks: Tasks,
    ) -> None:
        self.dead_nodes = DeadNodes(members, network, nodes, heard, callbacks, tasks)
        self._members = members
        self._network = network
        self._nodes = nodes
        self._heard = heard
        self._callbacks = callbacks
        self._limiter = limiter
        self._tasks = tasks
        self._clock = network.clock
        self._records: dict[str, dict[tuple[Endpoint, Protocol], _Record]] = {}
        self._counts: Counter[str] = Counter()  # by namespace

    def observe(self, signs: Iterable[Sign]) -> None:
        """Call it after `Heard.report`."""
        now = self._clock.now()
        changed = set(self._records)
        # "accepted" outweighs "refused", so it comes last.
        for sign in sorted(signs, key=lambda sign: sign.outcome == "accepted"):
            for record in self._records_for(sign):
                changed.add(record.service)
                if sign.outcome == "refused":
                    record.state.client_refused(now - sign.age)
                elif sign.outcome == "accepted":
                    record.state.client_accepted()
                else:
                    record.state.client_unanswered(now - sign.age)
        for record in [record for records in self._records.values() for record in records.values()]:
            self._advance(record, now)
        self.dead_nodes.observed()
        self._callbacks.changed(changed)

    def _records_for(self, sign: Sign) -> Iterator[_Record]:
        targets: list[tuple[str, int]] = []
        if sign.destination:
            if service := self._members.service_at(sign.destination, is_refusal=sign.outcome == "refused"):
                targets.append((service, sign.port))
        elif not sign.is_datagram:  # Such a backend cannot tell one-way UDP apart, which is no evidence.
            for service in self._members.services_mentioning(sign.address):
                if member := self._members.of_service(service).get(sign.address):
                    targets.append((service, member.port))
        protocol: Protocol = "udp" if sign.is_datagram else "tcp"
        for service, port in targets:
            key = Endpoint(sign.address, port), protocol
            if record := self._records.get(service, {}).get(key):
                yield record
            elif sign.outcome != "accepted" and self._admits(service, sign):
                record = _Record(service, *key, is_reported=self._counts.total() < _MAX_SUSPECTS)
                self._records.setdefault(service, {})[key] = record
                self._counts[_namespace(service)] += 1
                yield record

    def _admits(self, service: str, sign: Sign) -> bool:
        check = self._members.check_of(service)
        has_room = (
            len(self._records.get(service, ())) < _MAX_PER_SERVICE
            and self._counts[_namespace(service)] < _MAX_PER_NAMESPACE
            and self._counts.total() < _MAX_PER_NODE
        )
        if not check or not has_room:
            return False
        # An address that is in no slice matters only for the connections that may hang there.
        is_hanging = check.evicts and sign.outcome == "unanswered" and not sign.is_datagram
        return is_hanging or sign.address in self._members.of_service(service)

    def _advance(self, record: _Record, now: float) -> None:
        state = record.state
        if (record.endpoint, record.protocol) in self._heard.now:
            (state.client_accepted if record.protocol == "udp" else state.heard)()
        state.tick(now)
        check = self._members.check_of(record.service)
        member = self._members.of_service(record.service).get(record.endpoint.address)
        is_gone = member is None and not (check and check.evicts and state.is_unanswered)
        if state.state is EndpointPhase.HEALTHY or check is None or is_gone:
            state.client_accepted()
            self._remove(record)
        elif state.wants_probe(now) and not record.is_probing:
            record.is_probing = True
            self._tasks.create_task(self._probe(record, member, check))

    def _remove(self, record: _Record) -> None:
        records = self._records[record.service]
        namespace = _namespace(record.service)
        del records[record.endpoint, record.protocol]
        if not records:
            del self._records[record.service]
        self._counts[namespace] -= 1
        if not self._counts[namespace]:
            del self._counts[namespace]

    async def _probe(self, record: _Record, member: Member | None, check: Check) -> None:
        state = record.state
        is_refusing = state.state is EndpointPhase.REFUSING
        result: ProbeResult = "unknown"
        try:
            async with self._limiter.permit(record.service):
                if is_refusing:
                    result = await self._probe_port(record)
                elif state.is_unanswered:
                    result = await self._probe_address(record, member, check)
        except OSError as error:
            log.debug("cannot probe %s for now: %s", record.endpoint, error.strerror)
        if is_refusing == (state.state is EndpointPhase.REFUSING):
            state.probed(result, self._clock.now())
        if member is None and state.state is EndpointPhase.SILENT and not record.ends_connections:
            # An address in no slice has no Node to probe, so its unanswered data is the only evidence.
            if (seconds_left := state.since + RECOVERY_SECONDS - self._clock.now()) > 0:
                state.next_probe = min(state.next_probe, self._clock.now() + seconds_left)
            else:
                await self._callbacks.before_reset([record.endpoint.address])
                record.ends_connections = True
        record.is_probing = False
        self._callbacks.changed([record.service])

    async def _probe_port(self, record: _Record) -> ProbeResult:
        if record.protocol == "udp":
            return "refused" if await self._network.refuses_datagram(record.endpoint) else "silent"
        failure = await self._network.probe(record.endpoint, _PORT_CHECK)
        if failure is None:
            return "answered"
        return "silent" if failure.is_silence or failure.is_icmp_reject else "refused"

    async def _probe_address(self, record: _Record, member: Member | None, check: Check) -> ProbeResult:
        state = record.state
        address = record.endpoint.address
        is_dead = address in self.dead_nodes.verdicts(record.service)
        if is_dead or address in self._members.host_addresses:
            return "unknown"
        if self._heard.since(address, max(state.since, self._clock.now() - RECOVERY_SECONDS)):
            return "answered"
        suspect = member or Member(address, record.endpoint.port, "")
        targets = [record.endpoint, Endpoint(address, CLOSED_PORT)]
        if await ping_briefly(self._network, targets):
            return "answered"
        if member:
            self.dead_nodes.suspect(record.service, member, state.since, lambda: state.is_confirmed)
        # As for a node, others must answer both before and after the probes.
        if not check.evicts or not await self._nodes.is_connected(record.service, suspect):
            return "unknown"
        if await ping_any(self._network, targets):
            return "answered"
        return "silent" if await self._nodes.is_connected(record.service, suspect) else "unknown"

    def verdicts(self, service: str) -> dict[Endpoint, Verdict]:
        """Port 0 stands for the whole address."""
        found: dict[Endpoint, Verdict] = {}
        for (endpoint, protocol), record in self._records.get(service, {}).items():
            state = record.state.state
            if state is EndpointPhase.REFUSING:
                both = endpoint in found and found[endpoint].state == "refusing"
                reason = "it refuses new connections" if both or protocol == "tcp" else "its UDP port is closed"
                found[endpoint] = Verdict("refusing", reason, protocol=None if both else protocol)
            elif record.state.is_unanswered and protocol == "tcp" and record.is_reported:
                found.setdefault(endpoint, Verdict("suspect", "it leaves clients unanswered", protocol=protocol))
            if state is EndpointPhase.SILENT:
                whole = Endpoint(endpoint.address, 0)
                if record.ends_connections or whole not in found:
                    found[whole] = Verdict("silent", NO_ANSWER, record.ends_connections)
        return found | {Endpoint(address, 0): verdict for address, verdict in self.dead_nodes.verdicts(service).items()}

    def fails_clients(self, service: str, address: str) -> bool:
        failing = self._records.get(service, ())
        return any(endpoint.address == address and protocol == "tcp" for endpoint, protocol in failing)

    def unanswered(self, service: str, *, for_sticky_clients: bool) -> set[Endpoint]:
        """The endpoints whose unanswered SYNs should be retried on another."""
        latest = self._clock.now() - (STICKY_SECONDS if for_sticky_clients else 0)
        return {
            endpoint
            for (endpoint, protocol), record in self._records.get(service, {}).items()
            if protocol == "tcp" and record.state.is_unanswered and record.state.since <= latest
        }


def _namespace(service: str) -> str:
    return service.partition("/")[0]
