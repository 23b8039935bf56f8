"""Health checks against a made-up network and API, in virtual time."""

import asyncio
import contextlib
import functools
import itertools
import random
import selectors
from collections import Counter

from support.manifests import node
from support.tracking import slim
from vipline.backend import Sign
from vipline.daemon.healthcheck.checker import Checker, Outputs
from vipline.daemon.healthcheck.roster import Roster
from vipline.daemon.healthcheck.senses import Answered
from vipline.errors import SourceError
from vipline.kernel.probe import Failure
from vipline.model import Endpoint
from vipline.resolve.annotations import Check
from vipline.resolve.health import Member, Probes
from vipline.runtime.clock import Clock
from vipline.runtime.tasks import task_group


class _SkippingSelector(selectors.SelectSelector):
    time = 0.0

    def select(self, timeout=None):
        self.time += max(timeout, 1e-6)
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        super().__init__(_SkippingSelector())

    def time(self):
        return self._selector.time


class _LoopClock(Clock):
    def now(self):
        return asyncio.get_running_loop().time()


def in_virtual_time(test):
    @functools.wraps(test)
    def run(*arguments, **named):
        random.seed(1)
        with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
            runner.run(test(*arguments, **named))

    return run


def pod(node_number, number=1):
    return f"10.{node_number}.{number // 256}.{number % 256}"


def host(node_number):
    return f"192.168.0.{node_number}"


class Cluster:
    """We are node-1. The Pods of node-N are in 10.N.0.0/16."""

    def __init__(self):
        self.clock = _LoopClock()
        # Addresses, or prefixes that end in a dot, that answer no probe.
        self.silent = set()
        # Addresses that answer clients' new flows, have answered datagrams, have open connections, and working ones.
        self.serves_clients, self.has_replied, self.connected, self.working = set(), set(), set(), set()
        # By address, a function that gives the result of an active check's probe.
        self.results = {}
        self.deleted_nodes, self.is_reachable, self.local_error = set(), True, None
        self.knocks, self.probes, self.reads = Counter(), Counter(), Counter()
        self.unhealthy, self.ever, self.listed_before_ending, self.dead_nodes = {}, set(), set(), []
        self._numbers = itertools.count(1)

    def kill(self, *numbers):
        self.silent.update(it for number in numbers for it in (f"10.{number}.", host(number)))

    def _is_silent(self, address):
        return not self.silent.isdisjoint([address, *(address[: at + 1] for at, it in enumerate(address) if it == ".")])

    async def knock(self, target):
        if self.local_error:
            raise self.local_error
        self.knocks[target.address] += 1
        await asyncio.sleep(3600 if self._is_silent(target.address) else 0.002)
        return True

    async def probe(self, target, check):
        if self.local_error:
            raise self.local_error
        self.probes[target.address] += 1
        is_silent = self._is_silent(target.address)
        await asyncio.sleep(check.timeout if is_silent else 0.002)
        return Failure("silence", is_silence=True) if is_silent else self.results.get(target.address, lambda: None)()

    async def answered(self, addresses):
        new = (Answered(False, 8080, next(self._numbers)) for it in addresses if it in self.serves_clients)
        return frozenset([*new, *(Answered(True, 8080, 0) for it in addresses if it in self.has_replied)])

    async def has_connections(self, address):
        return address in self.connected

    async def overhear(self, addresses, seconds):
        await asyncio.sleep(seconds)
        return not self.working.isdisjoint(addresses)

    def gateway_to(self, address):
        return "192.168.0.254"

    def server_endpoints(self):
        return []

    async def read_node(self, name):
        self.reads[name] += 1
        await asyncio.sleep(0.01 if self.is_reachable else 3600)
        status = {"addresses": [{"type": "InternalIP", "address": host(name.removeprefix("node-"))}]}
        return None if name in self.deleted_nodes else slim(node() | {"metadata": {"name": name}, "status": status})

    async def some_nodes(self, most):
        if not self.is_reachable:
            raise SourceError("no answer")
        return [await self.read_node(f"node-{number}") for number in range(1, most + 1)]

    def serve(self, service, addresses, check=None, unready=()):
        check = check or Check("passive")
        members = (Member(it, 8080, f"node-{it.split('.')[1]}", it not in unready) for it in sorted(addresses))
        targets = () if check.kind == "passive" else tuple(Endpoint(it, check.port or 8080) for it in addresses)
        self.checker.update(service, Probes(check, tuple(members), targets))

    def _set_unhealthy(self, service, unhealthy):
        self.unhealthy[service] = unhealthy
        self.ever.update((it.address, verdict.state) for it, verdict in unhealthy.items())
        assert {
            it.address for it, verdict in unhealthy.items() if verdict.ends_connections
        } <= self.listed_before_ending

    async def _before_ending(self, addresses):
        self.listed_before_ending.update(addresses)

    def states(self, service="shop/web"):
        """By address. "ended" is dead, with its connections given up."""
        verdicts = sorted(self.unhealthy[service].items(), reverse=True)
        return {it.address: "ended" if verdict.ends_connections else verdict.state for it, verdict in verdicts}

    async def clients_try(self, addresses, seconds, client="10.1.0.20", is_datagram=False):
        """As a backend would, report the addresses twice a second."""
        for _ in range(round(2 * seconds)):
            self.checker.notice(Sign(it, client, is_datagram) for it in addresses)
            await asyncio.sleep(0.5)


class _Done(Exception):
    pass


@contextlib.asynccontextmanager
async def checked_cluster(*, from_files=False):
    it = Cluster()
    outputs = Outputs(it._set_unhealthy, it._before_ending, it.dead_nodes.append)
    with contextlib.suppress(_Done):
        async with task_group() as tasks:
            it.checker = Checker(Roster("node-1"), it, None if from_files else it, outputs, tasks, 4096)
            yield it
            raise _Done
