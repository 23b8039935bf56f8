"""Whether this host can serve one Service now, for a failover such as keepalived's."""

import asyncio
import random
from contextlib import closing, suppress

from vipline.config.settings import Settings
from vipline.control import client
from vipline.control.state import Question
from vipline.daemon.healthcheck.probe import probe
from vipline.diagnose.doctor import probes
from vipline.diagnose.doctor.clients import bypassed_flows
from vipline.diagnose.doctor.context import Context
from vipline.diagnose.traffic.flows import FlowCounter
from vipline.diagnose.traffic.frontends import endpoints_of
from vipline.diagnose.traffic.watch import Traffic
from vipline.kernel import netns
from vipline.kernel.conntrack.entries import route_of
from vipline.kernel.conntrack.table import FlowTable
from vipline.kernel.netlink import NETLINK_ROUTE, Netlink
from vipline.kernel.routing import Router
from vipline.model import Forward, one_for_each_range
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
    subject = subject_of(answer, settings)
    backend, tracker = load_offline(subject, warn=False)
    if not tracker.find_service(service):
        return f"there is no Service {service}"
    frontends = one_for_each_range(
        frontend for frontend in tracker.ruleset.frontends.values() if frontend.service == service
    )
    targets = list({(endpoint, frontend.key.protocol) for frontend in frontends for endpoint in endpoints_of(frontend)})
    # A silent UDP port says little, so it counts only for a Service that has no TCP port.
    targets = [target for target in targets if target[1] == "tcp"] or targets
    health_check = tracker.probes(service)
    check = health_check.check if health_check else None
    if (
        health_check and check and health_check.targets
    ):  # The pool keeps its last endpoint even if that fails the check.
        addresses = {endpoint.address for endpoint, _ in targets}
        targets = [(target, "tcp") for target in health_check.targets if target.address in addresses]
    with netns.inside(settings.netns):
        if asyncio.run(_any_answers(random.sample(targets, min(len(targets), _MAX_TRIED)), check)):
            with Netlink(NETLINK_ROUTE) as netlink:
                context = Context(
                    subject.settings, backend.traffic_path(), tracker, None, Router(netlink), True, service
                )
                return _why_clients_fail(context)
    return f"no endpoint of {service} answers this host" if targets else f"{service} has no endpoint"


def _why_clients_fail(context: Context) -> str | None:
    """This host's own probes succeed even where the replies to its clients bypass it."""
    pools = (frontend.outside for frontend in context.frontends)
    if context.path.kind == "relayed" or all(not isinstance(pool, Forward) or pool.masquerade for pool in pools):
        return None
    with closing(FlowTable()) as table:
        waiting = (route_of(entry) for family in context.families for entry in table.waiting(family))
        if not any(context.matcher.match_packed(address, "tcp", port) for address, port, _, _ in waiting):
            return None
    counter = FlowCounter(context.matcher, is_relayed=False)
    counter.add_table(0, only_tcp=True)
    context.traffic = Traffic(counter.totals())
    # One dead endpoint leaves clients waiting too, but then the others answer theirs.
    are_clients_served = any(
        counts.answered_unmasqueraded and key.client not in context.addresses
        for key, counts in context.traffic.flows.items()
    )
    if are_clients_served or not bypassed_flows(context):
        return None
    return f"replies to the clients of {context.service} bypass this host: run the proxy with --masquerade-all"


async def _any_answers(targets: list[probes.Target], check: Check | None) -> bool:
    async def answers(place: int, target: probes.Target) -> bool:
        await asyncio.sleep(place * _GAP_SECONDS)
        if check and target[1] == "tcp":
            return not await probe("", target[0], check)
        return not (await probes.probe_once(target)).failure

    for attempt in asyncio.as_completed([answers(*numbered) for numbered in enumerate(targets)], timeout=_SECONDS):
        with suppress(OSError):
            if await attempt:
                return True
    return False
