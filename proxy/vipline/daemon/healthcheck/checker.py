"""All health checks of a node, and the verdicts that each Service gets from them together."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from vipline.backend import Observations
from vipline.daemon.healthcheck.active import ActiveCheck, CheckContext
from vipline.daemon.healthcheck.dead_nodes import Callbacks
from vipline.daemon.healthcheck.heard import Heard
from vipline.daemon.healthcheck.limiter import FairLimiter
from vipline.daemon.healthcheck.members import Members
from vipline.daemon.healthcheck.network import Network
from vipline.daemon.healthcheck.nodes import Api, Nodes
from vipline.daemon.healthcheck.passive import PassiveChecks
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.resolve.health import Probes, Unhealthy, Verdict
from vipline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

ACTIVE_PROBES_PER_SECOND, PASSIVE_PROBES_PER_SECOND = 1000, 200
# A passive probe pings several targets at once.
_SOCKETS_PER_PASSIVE_PROBE = 8
# A verdict on an address from before a restart stands for as long as a new one may take.
_RECALLED_SECONDS = 5.0
_TIDYING_SECONDS = 60.0


class Outputs(NamedTuple):
    set_unhealthy: Callable[[str, Unhealthy], None]
    # These two are as in `Callbacks`.
    before_reset: Callable[[Collection[str]], Awaitable[None]]
    node_died: Callable[[str, list[str]], None]


class _Running(NamedTuple):
    check: Check
    task: "asyncio.Task[None]"


def _checks_by_target(probes: Probes | None) -> dict[Endpoint, Check]:
    if probes is None:
        return {}
    plain = replace(probes.check, kind="tcp", port=0)
    return dict.fromkeys(probes.other_ports, plain) | dict.fromkeys(probes.targets, probes.check)


class Checker:
    """Without `api`, the Services come from manifest files."""

    def __init__(
        self,
        own_node: str,
        members: Members,
        network: Network,
        api: Api | None,
        outputs: Outputs,
        tasks: Tasks,
        max_sockets: int,
    ) -> None:
        self._outputs = outputs
        self._tasks = tasks
        self._clock = network.clock
        self._heard = Heard()
        self._nodes = Nodes(own_node, api, members, network)
        passive_limiter = FairLimiter(
            self._clock, PASSIVE_PROBES_PER_SECOND, max_sockets // 2 // _SOCKETS_PER_PASSIVE_PROBE
        )
        active_limiter = FairLimiter(self._clock, ACTIVE_PROBES_PER_SECOND, max_sockets // 2)
        callbacks = Callbacks(self._publish, outputs.before_reset, outputs.node_died)
        self.passive = PassiveChecks(members, network, self._nodes, self._heard, callbacks, passive_limiter, tasks)
        self._context = CheckContext(
            members, network, self._nodes, self._heard, active_limiter, self.passive.fails_clients, self._report
        )
        self._running: dict[str, dict[Endpoint, _Running]] = {}
        self._failing: dict[str, dict[Endpoint, Verdict]] = {}
        self._recalled: Mapping[str, Unhealthy] = {}
        for work in passive_limiter.run(), active_limiter.run(), self._tidy():
            tasks.create_task(work)

    async def _tidy(self) -> None:
        while True:
            await self._clock.sleep(_TIDYING_SECONDS)
            self._heard.forget_old(self._clock.now())
            self._nodes.forget_old()

    def recall(self, verdicts: Mapping[str, Unhealthy]) -> None:
        """Call it before the first `set_probes`, with the verdicts from before a restart."""
        self._recalled = verdicts
        for service, unhealthy in verdicts.items():
            self._outputs.set_unhealthy(service, unhealthy)
        self._tasks.create_task(self._expire_recalled())

    async def _expire_recalled(self) -> None:
        """Clients have stopped using these addresses, so the old verdict stands in for their unanswered packets."""
        for service, unhealthy in self._recalled.items():
            members = self._context.members.of_service(service)
            for target, verdict in unhealthy.items():
                if verdict.state == "dead" and target.address in members:
                    self.passive.dead_nodes.suspect(service, members[target.address], self._clock.now(), lambda: True)
        await self._clock.sleep(_RECALLED_SECONDS)
        services = list(self._recalled)
        self._recalled = {}
        self._publish(services)

    def observe(self, observations: Observations) -> None:
        self._heard.report(observations.heard, self._clock.now())
        self.passive.observe(observations.signs)

    def set_probes(self, service: str, probes: Probes | None) -> None:
        running = self._running.pop(service, {})
        desired = _checks_by_target(probes)
        for target in [target for target, (check, _) in running.items() if desired.get(target) != check]:
            running.pop(target).task.cancel()
            if target not in desired:
                self._failing.get(service, {}).pop(target, None)
        for target in desired.keys() - running.keys():
            # A target that was ejected, before a restart or under the check's earlier settings, has to pass first.
            known = self._failing.get(service, {}).get(target) or self._recalled.get(service, {}).get(target)
            if known:
                self._failing.setdefault(service, {})[target] = known
            work = ActiveCheck(service, target, desired[target], self._context).run(known)
            running[target] = _Running(desired[target], self._tasks.create_task(work))
        if running:
            self._running[service] = running
        self._publish([service])

    def _report(self, service: str, target: Endpoint, verdict: Verdict | None) -> None:
        if verdict:
            self._failing.setdefault(service, {})[target] = verdict
        else:
            log.info("Service %s: endpoint %s is tried again", service, target)
            del self._failing[service][target]
        self._publish([service])

    def _publish(self, services: Collection[str]) -> None:
        for service in services:
            if not self._failing.get(service):
                self._failing.pop(service, None)
            recalled = {
                target: verdict for target, verdict in self._recalled.get(service, {}).items() if not target.port
            }
            verdicts = recalled | self.passive.verdicts(service) | self._failing.get(service, {})
            self._outputs.set_unhealthy(service, verdicts)
