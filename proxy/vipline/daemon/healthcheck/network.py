"""The senses of a real node."""

import logging
import socket
from collections.abc import Collection

from vipline.daemon.healthcheck import overhearing
from vipline.daemon.healthcheck.evidence import Evidence
from vipline.daemon.healthcheck.probe import probe
from vipline.daemon.healthcheck.senses import Answered
from vipline.kernel import netns
from vipline.kernel.conntrack.entries import flow_of, identity_of, protocol_of, route_of
from vipline.kernel.netlink import NETLINK_ROUTE, Netlink
from vipline.kernel.probe import Failure, knock
from vipline.kernel.routing import Router
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.runtime.budget import CpuBudget
from vipline.runtime.clock import Clock
from vipline.runtime.tasks import Tasks
from vipline.runtime.worker import Worker

log = logging.getLogger(__name__)

_OPEN_STATES = "ESTABLISHED", "FIN_WAIT", "CLOSE_WAIT"


def _answered(entry: bytes) -> Answered | None:
    if not flow_of(entry).is_answered:
        return None
    # The kernel may give a later connection with the same ports the same id, but seldom does.
    return Answered(protocol_of(entry) == socket.IPPROTO_UDP, route_of(entry)[3], hash(identity_of(entry)))


def _if_open(entry: bytes) -> bytes | None:
    return entry if protocol_of(entry) == socket.IPPROTO_TCP and flow_of(entry).state in _OPEN_STATES else None


class Network:
    """The worker's thread is in the namespace."""

    def __init__(self, namespace: str, worker: Worker, tasks: Tasks) -> None:
        self.clock, self._namespace = Clock(), namespace
        self._answers = Evidence(worker, _answered, CpuBudget(share=0.1, burst=2.0, longest_wait=1))
        # Every rollout asks for these, and must not use up the budget of ejections.
        self.connections = Evidence(worker, _if_open, CpuBudget(share=0.02, burst=1.0, longest_wait=10))
        tasks.create_task(self._answers.run())
        tasks.create_task(self.connections.run())

    async def probe(self, target: Endpoint, check: Check) -> Failure | None:
        return await probe(self._namespace, target, check)

    async def knock(self, target: Endpoint) -> bool:
        return await knock(self._namespace, target)

    async def answered(self, addresses: Collection[str]) -> frozenset[Answered]:
        return frozenset(await self._answers.about(addresses))

    async def has_connections(self, address: str) -> bool:
        return bool(await self.connections.about([address]))

    async def overhear(self, addresses: Collection[str], seconds: float) -> bool:
        try:
            return await overhearing.overhear(self._namespace, addresses, seconds)
        except OSError as error:
            log.warning("cannot see whether open connections work, which takes CAP_NET_RAW: %s", error.strerror)
            await self.clock.sleep(seconds)
            return False

    def gateway_to(self, address: str) -> str | None:
        with netns.inside(self._namespace), Netlink(NETLINK_ROUTE) as netlink:
            route = Router(netlink).towards(address)
        return route.gateway if route else None
