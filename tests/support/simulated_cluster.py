"""Health checks against a simulated network, backend and API, in virtual time."""

import asyncio
import contextlib
import functools
import random
import selectors
from collections import Counter

from support.manifests import node
from support.tracking import slim
from vipline.backend import Observations, Sign
from vipline.daemon.healthcheck.checker import Checker, Outputs
from vipline.daemon.healthcheck.members import Member
from vipline.errors import SourceError
from vipline.kernel.probe import Failure
from vipline.model import Endpoint, FrontendKey
from vipline.resolve.annotations import Check
from vipline.resolve.health import Probes
from vipline.runtime.clock import Clock
from vipline.runtime.tasks import task_group

FAILOVER, PASSIVE = Check("failover"), Check("passive")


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
    """We are node-1. The Pods of node-N are in 10.N.0.0/16. A Service's name stands in for its frontend's address."""

    host_addresses = (host(1),)

    def __init__(self):
        self.clock = _LoopClock()
        # Addresses, or prefixes that end in a dot, that answer no probe.
        self.silent = set()
        # Addresses that are answering some client, and those whose UDP port is closed.
        self.answers_clients = set()
        self.closed_udp = set()
        # By address, a function that gives the result of a probe of its port.
        self.results = {}
        self.round_trip = 0.002
        self.unknown_nodes = set()
        self.is_reachable = True
        self.local_error = None
        self.pings = Counter()
        self.probes = Counter()
        self.reads = Counter()
        self.unhealthy = {}
        self.ever = set()
        self.listed_before_reset = set()
        self.dead_nodes = []
        self._members = {}
        self._checks = {}
        self._signs = []
        self._withdrawals = {}

    def kill(self, *numbers):
        self.silent.update(name for number in numbers for name in (f"10.{number}.", host(number)))

    def _is_silent(self, address):
        return not self.silent.isdisjoint(
            [address, *(address[: at + 1] for at, character in enumerate(address) if character == ".")]
        )

    # ---- The network

    async def ping(self, target):
        if self.local_error:
            raise self.local_error
        self.pings[target.address] += 1
        await asyncio.sleep(3600 if self._is_silent(target.address) else self.round_trip)
        return True

    async def probe(self, target, check):
        if self.local_error:
            raise self.local_error
        self.probes[target.address] += 1
        is_silent = self._is_silent(target.address)
        await asyncio.sleep(check.timeout if is_silent else self.round_trip)
        return Failure("silence", is_silence=True) if is_silent else self.results.get(target.address, lambda: None)()

    async def refuses_datagram(self, target):
        await asyncio.sleep(0.5)
        return target.address in self.closed_udp

    def gateway_to(self, address):
        return "192.168.0.254"

    # ---- The API

    def server_endpoints(self):
        return []

    async def read_node(self, name):
        self.reads[name] += 1
        await asyncio.sleep(0.01 if self.is_reachable else 3600)
        status = {"addresses": [{"type": "InternalIP", "address": host(name.removeprefix("node-"))}]}
        return None if name in self.unknown_nodes else slim(node() | {"metadata": {"name": name}, "status": status})

    async def some_nodes(self, most):
        if not self.is_reachable:
            raise SourceError("no answer")
        return [await self.read_node(f"node-{number}") for number in range(1, most + 1)]

    # ---- The Services

    def check_of(self, service):
        return self._checks.get(service)

    def service_at(self, destination, is_refusal):
        return destination.address

    def of_service(self, service):
        return self._members.get(service, {})

    def services_mentioning(self, text):
        return list(self._members)

    def some_services(self, count):
        return list(self._members)[:count]

    def withdrawn_at(self, service, address):
        return self._withdrawals.get(address, -float("inf"))

    def serve(self, service, addresses, check=PASSIVE, **changed):
        """`changed` gives other values for fields of `Member`, each by address."""
        self._checks[service] = check
        had_served = {address for address, member in self.of_service(service).items() if member.is_serving}
        self._members[service] = {
            address: Member(address, 8080, f"node-{address.split('.')[1]}")._replace(
                **{field: values[address] for field, values in changed.items() if address in values}
            )
            for address in addresses
        }
        serves = {address for address, member in self.of_service(service).items() if member.is_serving}
        self._withdrawals |= dict.fromkeys(had_served - serves, self.clock.now())
        targets = tuple(Endpoint(address, check.port or 8080) for address in addresses)
        self.checker.set_probes(service, Probes(check, targets) if check.is_active else None)
        self.checker.passive.dead_nodes.services_changed([service])

    # ---- The backend

    async def report_twice_a_second(self):
        while True:
            await asyncio.sleep(0.5)
            heard = {(Endpoint(address, 8080), "tcp") for address in self.answers_clients}
            signs = self._signs
            self._signs = []
            self.checker.observe(Observations(signs=signs, heard=heard))

    async def clients_try(self, addresses, seconds, service="shop/web", protocol="tcp", outcome="unanswered"):
        destination = FrontendKey(service, protocol, 80)
        for _ in range(round(2 * seconds)):
            self._signs += (Sign(address, "", protocol == "udp", destination, 8080, outcome) for address in addresses)
            await asyncio.sleep(0.5)

    # ---- The results

    def _set_unhealthy(self, service, unhealthy):
        self.unhealthy[service] = unhealthy
        self.ever.update(
            (target.address, verdict.state) for target, verdict in unhealthy.items() if verdict.state != "suspect"
        )
        assert {
            target.address for target, verdict in unhealthy.items() if verdict.ends_connections
        } <= self.listed_before_reset

    async def _before_reset(self, addresses):
        self.listed_before_reset.update(addresses)

    def states(self, service="shop/web"):
        """By address, without mere suspects. "reset" means that its connections are given up."""
        verdicts = sorted(self.unhealthy[service].items(), reverse=True)
        return {
            target.address: "reset" if verdict.ends_connections else verdict.state
            for target, verdict in verdicts
            if verdict.state != "suspect"
        }


class _Done(Exception):
    pass


@contextlib.asynccontextmanager
async def checked_cluster(*, from_files=False):
    cluster = Cluster()
    outputs = Outputs(cluster._set_unhealthy, cluster._before_reset, lambda name, _: cluster.dead_nodes.append(name))
    with contextlib.suppress(_Done):
        async with task_group() as tasks:
            api = None if from_files else cluster
            cluster.checker = Checker("node-1", cluster, cluster, api, outputs, tasks, 4096)
            tasks.create_task(cluster.report_twice_a_second())
            await asyncio.sleep(0.49)
            yield cluster
            raise _Done
