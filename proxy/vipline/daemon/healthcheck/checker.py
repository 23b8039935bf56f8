"""All health checks of a node: the active ones, the verdicts on addresses, and what Services get of both."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from vipline.backend import Sign
from vipline.daemon.healthcheck.deaths import Hooks
from vipline.daemon.healthcheck.liveness import Liveness
from vipline.daemon.healthcheck.nodes import Api, Nodes
from vipline.daemon.healthcheck.rations import Owner, Rations
from vipline.daemon.healthcheck.roster import Roster
from vipline.daemon.healthcheck.senses import Senses
from vipline.daemon.healthcheck.uplink import Uplink
from vipline.daemon.healthcheck.watch import Tools, Watch
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.resolve.health import Probes, Unhealthy, Verdict
from vipline.runtime.tasks import Tasks

log = logging.getLogger(__name__)

CHECKS_PER_SECOND = 1000
# An inquiry knocks several times at once.
_SOCKETS_PER_INQUIRY = 4
# A verdict on an address from before a restart stands for as long as a new one may take.
_RECALLED_SECONDS = 5.0


class Outputs(NamedTuple):
    set_unhealthy: Callable[[str, Unhealthy], None]
    # These two are as in `Hooks`.
    before_ending: Callable[[Collection[str]], Awaitable[None]]
    node_died: Callable[[str], None]


class _Running(NamedTuple):
    watch: Watch
    task: "asyncio.Task[None]"


def _checks(probes: Probes | None) -> dict[Endpoint, Check]:
    if probes is None or probes.check.kind == "passive":
        return {}
    plain = replace(probes.check, kind="tcp")
    return dict.fromkeys(probes.other_ports, plain) | dict.fromkeys(probes.targets, probes.check)


class Checker:
    """Without `api`, the Services come from manifest files."""

    def __init__(
        self, roster: Roster, senses: Senses, api: Api | None, outputs: Outputs, tasks: Tasks, most_sockets: int
    ) -> None:
        self._roster, self._senses, self._outputs, self._tasks = roster, senses, outputs, tasks
        self._nodes = Nodes(api, roster, senses) if api else None
        self._uplink = Uplink(roster, senses, self._nodes)
        hooks = Hooks(self._publish, outputs.before_ending, outputs.node_died)
        most_inquiries = most_sockets // 2 // _SOCKETS_PER_INQUIRY
        self._liveness = Liveness(roster, senses, self._nodes, self._uplink, hooks, tasks, most_inquiries)
        self._rations = Rations(senses.clock, per_second=CHECKS_PER_SECOND, most_open=most_sockets // 2)
        self._running: dict[str, dict[Endpoint, _Running]] = {}
        self._failing: dict[str, dict[Endpoint, Verdict]] = {}
        self._recalled: Mapping[str, Unhealthy] = {}
        tasks.create_task(self._liveness.run())
        tasks.create_task(self._rations.run())

    def recall(self, verdicts: Mapping[str, Unhealthy]) -> None:
        """Call it before the first `update`, with the verdicts from before a restart."""
        self._recalled = verdicts
        self._tasks.create_task(self._verify_recalled())

    async def _verify_recalled(self) -> None:
        for _ in range(round(_RECALLED_SECONDS)):
            for address in {it.address for unhealthy in self._recalled.values() for it in unhealthy if not it.port}:
                self._liveness.notice(Sign(address))
            await self._senses.clock.sleep(1)
        services, self._recalled = list(self._recalled), {}
        self._publish(services)

    def update(self, service: str, probes: Probes | None) -> None:
        for member in self._roster.update(service, probes):
            self._liveness.stopped(service, member)
        running, desired = self._running.pop(service, {}), _checks(probes)
        for target in [it for it, (watch, _) in running.items() if desired.get(it) != watch.check]:
            running.pop(target).task.cancel()
            if target not in desired:
                self._failing.get(service, {}).pop(target, None)
        for target in desired.keys() - running.keys():
            running[target] = self._start(service, target, desired[target])
        if running:
            self._running[service] = running
        self._publish([service])

    def _start(self, service: str, target: Endpoint, check: Check) -> _Running:
        """A target that was out, before a restart or under the check's earlier settings, has to pass first."""
        known = self._failing.get(service, {}).get(target) or self._recalled.get(service, {}).get(target)
        if known:
            self._failing.setdefault(service, {})[target] = known
        tools = Tools(
            self._senses,
            partial(self._rations.turn, Owner(service.partition("/")[0], service)),
            partial(self._is_uplink_steady, target.address),
            partial(self._report, service, target),
            has_policies=self._nodes is not None,
        )
        watch = Watch(target, check, tools)
        return _Running(watch, self._tasks.create_task(watch.run(known)))

    async def _is_uplink_steady(self, address: str) -> bool:
        """The watch of a silent target asks, which is a sign too."""
        self._liveness.notice(Sign(address))
        # With one address off this node, a check has nothing to compare it with, and its owner asked for a verdict.
        if all(map(self._roster.is_here, self._roster.at(address))) or not self._uplink.has_witnesses_besides(address):
            return True
        try:
            return await self._uplink.is_steady()
        except OSError:
            return False

    def notice(self, signs: Iterable[Sign]) -> None:
        suspects = set[str]()
        for sign in signs:
            self._liveness.notice(sign)
            if not sign.is_datagram:
                suspects.add(sign.address)
        for service in {it for address in suspects for it in self._roster.services_at(address)} & self._running.keys():
            for target, (watch, _) in self._running[service].items():
                if target.address in suspects:
                    watch.suspect()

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
            recalled = {it: verdict for it, verdict in self._recalled.get(service, {}).items() if not it.port}
            found = {Endpoint(address, 0): it for address, it in self._liveness.verdicts(service).items()}
            self._outputs.set_unhealthy(service, recalled | found | self._failing.get(service, {}))
