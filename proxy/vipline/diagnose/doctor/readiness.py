"""Whether this host can serve one Service now, for a failover such as keepalived's."""

import asyncio
import random
from contextlib import suppress

from vipline.config.settings import Settings
from vipline.control import client
from vipline.control.state import Question
from vipline.daemon.healthcheck.probe import probe
from vipline.diagnose.doctor import probes
from vipline.diagnose.doctor.context import endpoints_of
from vipline.kernel import netns
from vipline.model import one_for_each_range
from vipline.resolve.annotations import Check
from vipline.subject import load_offline, subject_of

# Most calls cost one connection: the next endpoint is tried only when those before it are slow to answer.
_GAP_SECONDS = 0.05
_SECONDS = 2.5
_MAX_TRIED = 20


def why_not_ready(settings: Settings, service: str) -> str | None:
    answer = client.ask(settings.netns, Question(service))
    if answer is None:
        return "no proxy runs"
    _, tracker = load_offline(subject_of(answer, settings), warn=False)
    if not tracker.find_service(service):
        return f"there is no Service {service}"
    frontends = one_for_each_range(it for it in tracker.ruleset.frontends.values() if it.service == service)
    targets = list({(endpoint, frontend.key.protocol) for frontend in frontends for endpoint in endpoints_of(frontend)})
    # A silent UDP port says little, so it counts only for a Service that has no TCP port.
    targets = [it for it in targets if it[1] == "tcp"] or targets
    health_check = tracker.probes(service)
    check = health_check.check if health_check and health_check.check.kind != "passive" else None
    if (
        health_check and check and health_check.targets
    ):  # The pool keeps its last endpoint even if that fails the check.
        addresses = {endpoint.address for endpoint, _ in targets}
        targets = [(it, "tcp") for it in health_check.targets if it.address in addresses]
    with netns.inside(settings.netns):
        if asyncio.run(_any_answers(random.sample(targets, min(len(targets), _MAX_TRIED)), check)):
            return None
    return f"no endpoint of {service} answers this host" if targets else f"{service} has no endpoint"


async def _any_answers(targets: list[probes.Target], check: Check | None) -> bool:
    async def answers(place: int, target: probes.Target) -> bool:
        await asyncio.sleep(place * _GAP_SECONDS)
        if check and target[1] == "tcp":
            return not await probe("", target[0], check)
        return not (await probes.probe_once(target)).failure

    for attempt in asyncio.as_completed([answers(*it) for it in enumerate(targets)], timeout=_SECONDS):
        with suppress(OSError):
            if await attempt:
                return True
    return False
