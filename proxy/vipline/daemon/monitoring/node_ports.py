"""The `healthCheckNodePort` of each Service, which tells a load balancer whether this node has endpoints."""

import asyncio
import contextlib
import json
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from ipaddress import ip_address

from vipline.addresses import FAMILIES, Family, family_of
from vipline.config.values import BindAddress
from vipline.daemon.monitoring.health import Health
from vipline.daemon.monitoring.http import NOT_FOUND, Listeners, Reply
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.errors import Unavailable
from vipline.model import NODE_PORT_ADDRESS, HealthCheck, Ruleset
from vipline.runtime import descriptors
from vipline.runtime.clock import Clock

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0


class HealthCheckPorts(Observer):
    """`on_bind_failure` is given the Service and a message, once for each time that a port becomes unavailable."""

    def __init__(
        self, namespace: str, health: Health, on_bind_failure: Callable[[str, str], None], *, beside_relay: bool
    ) -> None:
        self._health = health
        self._on_bind_failure = on_bind_failure
        self._listeners = Listeners(namespace)
        self._beside_relay = beside_relay
        self._checks: dict[int, HealthCheck] = {}
        self._ruleset = Ruleset({}, {})
        self._unbound: set[BindAddress] = set()
        self._vrfs: Mapping[str, str] = {}
        self._ports_changed = asyncio.Event()

    def synced(self, report: SyncReport) -> None:
        for port, check in report.health_checks.items():
            before = self._checks.pop(port, None)
            if check:
                self._checks[port] = check
            if not (check and before and check.local_endpoints.keys() == before.local_endpoints.keys()):
                self._ports_changed.set()
        if self._ruleset.families != report.ruleset.families or self._ruleset.host != report.ruleset.host:
            self._ports_changed.set()
        self._ruleset = report.ruleset

    async def run(self) -> None:
        with contextlib.closing(self._listeners):
            while True:
                await Clock().wait(self._ports_changed, _RETRY_SECONDS if self._unbound else None)
                self._ports_changed.clear()
                await self._listen()

    def _addresses(self, family: Family) -> list[str]:
        """Unlike node ports, a health check answers on a loopback address that the ranges cover."""
        rules = self._ruleset.families.get(family)
        host = self._ruleset.host
        if rules is None or host is None:
            return []
        if rules.node_port_ranges is None:
            return [NODE_PORT_ADDRESS[family]]
        return [
            address
            for address in host.addresses
            if any(ip_address(address) in network for network in rules.node_port_ranges)
        ]

    def _desired(self) -> Iterator[tuple[BindAddress, HealthCheck]]:
        addresses = {family: self._addresses(family) for family in FAMILIES}
        for port, check in self._checks.items():
            for family in check.local_endpoints:
                yield from ((BindAddress(host, port), check) for host in addresses[family])

    async def _listen(self) -> None:
        desired = dict(self._desired())
        reported = self._unbound
        self._unbound = set()
        vrfs_before = self._vrfs
        self._vrfs = self._ruleset.host.vrfs if self._ruleset.host else {}
        for address in list(self._listeners.servers):
            if address not in desired or vrfs_before.get(address.host) != self._vrfs.get(address.host):
                self._listeners.close_one(address)
        # In order of port, so that a Service's families are served or left out together.
        for address in sorted(
            desired.keys() - self._listeners.servers.keys(), key=lambda listener: (listener.port, listener.host)
        ):
            if reason := await self._open(address):
                self._unbound.add(address)
                if address not in reported:
                    message = f"cannot listen on health check port {address}: {reason}"
                    log.error("Service %s: %s; we keep trying", desired[address].service, message)
                    self._on_bind_failure(desired[address].service, message)
            elif address in reported:
                log.info("Service %s: now listening on health check port %s", desired[address].service, address)

    async def _open(self, address: BindAddress) -> str | None:
        """Returns the reason, if it cannot be opened."""
        if len(self._listeners.servers) >= descriptors.for_health_checks(beside_relay=self._beside_relay):
            return f"too many open files: raise the hard limit on file descriptors, which is {descriptors.limit()}"
        try:
            await self._listeners.open(address, partial(self._answer, address), vrf=self._vrfs.get(address.host, ""))
        except OSError as error:
            return os.strerror(error.errno or 0)
        except Unavailable as error:
            return str(error)
        return None

    def _answer(self, address: BindAddress, _path: str) -> Reply:
        check = self._checks.get(address.port or 0)
        if check is None:
            return NOT_FOUND
        count = check.local_endpoints.get(family_of(address.host), 0)
        healthy = self._health.is_healthy
        namespace, _, name = check.service.partition("/")
        body = {
            "service": {"namespace": namespace, "name": name},
            "localEndpoints": count,
            "serviceProxyHealthy": healthy,
        }
        weight = {"X-Load-Balancing-Endpoint-Weight": str(count)}
        return Reply(200 if count and healthy else 503, json.dumps(body, indent="\t"), "application/json", weight)
