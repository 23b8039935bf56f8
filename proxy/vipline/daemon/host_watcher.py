"""Keeping the tracker's host facts current, by the kernel's notifications."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator

import msgspec

from vipline.addresses import Network
from vipline.kernel import host, netns, routing
from vipline.kernel.netlink import NETLINK_ROUTE, Netlink
from vipline.runtime.worker import Worker
from vipline.tracker import Tracker

log = logging.getLogger(__name__)

_RTNLGRP_LINK = 1
_RTNLGRP_IPV4_IFADDR = 5
_RTNLGRP_IPV4_ROUTE = 7
_RTNLGRP_IPV6_IFADDR = 9
_RTNLGRP_IPV6_ROUTE = 11
# Pods come and go in bursts, and each brings an interface. Rereading takes at most a tenth of the time.
_MIN_PAUSE_SECONDS = 0.05
_PAUSE_PER_SECOND_READ = 9
_RETRY_SECONDS = 1.0


@contextlib.asynccontextmanager
async def watching_host(namespace: str, tracker: Tracker) -> AsyncIterator["HostWatcher"]:
    """The tracker has the host's facts by the time that this yields."""
    with netns.inside(namespace):
        notifications = Netlink(NETLINK_ROUTE, (_RTNLGRP_LINK, _RTNLGRP_IPV4_IFADDR, _RTNLGRP_IPV6_IFADDR))
    with notifications:
        async with Worker("host") as worker:
            await worker.call(netns.enter, namespace)
            watcher = HostWatcher(tracker, worker, notifications)
            await watcher.refresh()
            yield watcher


class HostWatcher:
    def __init__(self, tracker: Tracker, worker: Worker, notifications: Netlink) -> None:
        self._tracker = tracker
        self._worker = worker
        self._notifications = notifications
        self._ranges: tuple[Network, ...] = ()
        self._routes: frozenset[Network] = frozenset()
        self._routes_are_stale = False
        self._changed = asyncio.Event()
        self._reading = asyncio.Lock()

    async def catch_up(self) -> None:
        """The sync loop awaits this, so that no rule is written for a range whose routes are not known yet."""
        while self._ranges != self._tracker.route_ranges:
            await self.refresh()

    async def refresh(self) -> None:
        async with self._reading:
            ranges = self._tracker.route_ranges
            if ranges and not self._ranges:
                self._notifications.subscribe((_RTNLGRP_IPV4_ROUTE, _RTNLGRP_IPV6_ROUTE))
            if self._routes_are_stale or ranges != self._ranges:
                self._routes_are_stale = False
                self._routes = await self._worker.call(routing.read_routes, ranges)
            facts = await self._worker.call(host.read_host)
            self._ranges = ranges
            self._tracker.set_host(msgspec.structs.replace(facts, routes=self._routes))

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        descriptor = self._notifications.socket.fileno()
        loop.add_reader(descriptor, self._receive)
        try:
            while True:
                await self._changed.wait()
                self._changed.clear()
                started = time.monotonic()
                try:
                    await self.refresh()
                except OSError as error:
                    log.warning("cannot read the host's addresses and routes (%s); trying again", error.strerror)
                    self._mark_stale(routes_too=True)
                    await asyncio.sleep(_RETRY_SECONDS)
                await asyncio.sleep(max(_MIN_PAUSE_SECONDS, _PAUSE_PER_SECOND_READ * (time.monotonic() - started)))
        finally:
            loop.remove_reader(descriptor)

    def _receive(self) -> None:
        try:
            for kind, _, payload in self._notifications.pending():
                if kind not in (routing.RTM_NEWROUTE, routing.RTM_DELROUTE):
                    # IPv4 routes go without a notification of their own when their link or address goes.
                    self._mark_stale(routes_too=bool(self._routes))
                elif routing.route_inside(self._tracker.route_ranges, payload):
                    self._mark_stale(routes_too=True)
        except OSError:
            self._mark_stale(routes_too=True)  # Some notifications were lost.

    def _mark_stale(self, routes_too: bool) -> None:
        self._routes_are_stale |= routes_too
        self._changed.set()
