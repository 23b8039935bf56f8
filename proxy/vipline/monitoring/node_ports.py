"""The `healthCheckNodePort` of each Service, which tells a load balancer whether this node has endpoints."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from ipaddress import ip_address

from vipline.addresses import Family, family_of
from vipline.config.values import BindAddress
from vipline.kernel import netns
from vipline.kernel.host import host_addresses
from vipline.model import NODE_PORT_ADDRESS, FamilyRules, HealthCheck
from vipline.monitoring.health import Health
from vipline.monitoring.http import NOT_FOUND, Listeners, Reply
from vipline.sync.observer import Observer, SyncReport

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0


class HealthCheckPorts(Observer):
    """`on_bind_failure` is given the Service and a message, once for each time that a port becomes unavailable."""

    def __init__(self, namespace: str, health: Health, on_bind_failure: Callable[[str, str], None]) -> None:
        self._namespace, self._health, self._on_bind_failure = namespace, health, on_bind_failure
        self._listeners = Listeners(namespace)
        self._checks: dict[int, HealthCheck] = {}
        self._families: Mapping[Family, FamilyRules] = {}
        self._addresses: dict[Family, list[str]] = {}
        self._unbound: set[BindAddress] = set()
        self._ports_changed = asyncio.Event()

    def synced(self, report: SyncReport) -> None:
        for port, check in report.health_checks.items():
            before = self._checks.pop(port, None)
            if check:
                self._checks[port] = check
            if not (check and before and check.local_endpoints.keys() == before.local_endpoints.keys()):
                self._ports_changed.set()
        if self._families != report.ruleset.families:
            self._families = report.ruleset.families
            self._ports_changed.set()

    async def run(self) -> None:
        with contextlib.closing(self._listeners):
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS if self._checks else None):
                        await self._ports_changed.wait()
                before, self._addresses = self._addresses, self._node_port_addresses()
                if self._ports_changed.is_set() or self._unbound or before != self._addresses:
                    self._ports_changed.clear()
                    await self._listen()

    def _node_port_addresses(self) -> dict[Family, list[str]]:
        with netns.inside(self._namespace):
            present = [ip_address(found.address) for found in host_addresses()] if self._checks else []
        return {
            family: [NODE_PORT_ADDRESS[family]]
            if rules.node_port_ranges is None
            else [str(it) for it in present if any(it in network for network in rules.node_port_ranges)]
            for family, rules in self._families.items()
        }

    def _wanted(self) -> Iterator[tuple[BindAddress, HealthCheck]]:
        for port, check in self._checks.items():
            for family in check.local_endpoints:
                yield from ((BindAddress(host, port), check) for host in self._addresses.get(family, ()))

    async def _listen(self) -> None:
        wanted, reported = dict(self._wanted()), self._unbound
        self._unbound = set()
        for address in self._listeners.servers.keys() - wanted.keys():
            self._listeners.close_one(address)
        for address in wanted.keys() - self._listeners.servers.keys():
            try:
                await self._listeners.open(address, partial(self._answer, address))
            except OSError as error:
                self._unbound.add(address)
                if address not in reported:
                    message = f"cannot listen on health check port {address}: {os.strerror(error.errno or 0)}"
                    log.error("Service %s: %s; we keep trying", wanted[address].service, message)
                    self._on_bind_failure(wanted[address].service, message)

    def _answer(self, address: BindAddress, _path: str) -> Reply:
        check = self._checks.get(address.port or 0)
        if check is None:
            return NOT_FOUND
        count, healthy = check.local_endpoints.get(family_of(address.host), 0), self._health.is_healthy
        namespace, _, name = check.service.partition("/")
        body = {
            "service": {"namespace": namespace, "name": name},
            "localEndpoints": count,
            "serviceProxyHealthy": healthy,
        }
        weight = {"X-Load-Balancing-Endpoint-Weight": str(count)}
        return Reply(200 if count and healthy else 503, json.dumps(body, indent="\t"), "application/json", weight)
