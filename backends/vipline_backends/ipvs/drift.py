"""Comparing IPVS with what we believe it holds, since it sends no notification of a change."""

import time

from vipline_backends.ipvs.planner import Planner
from vipline_backends.ipvs.servers import OURS, ServerId
from vipline_backends.ipvs.wire import Ipvs

# These hold for each check, of which there are two a second.
_CPU_SECONDS = 0.0015
_MIN_SERVERS = 8


class DriftScanner:
    """Reads the virtual servers in turn, a few at each check, so that its cost does not grow with the cluster."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._unread: list[ServerId] = []
        self._unread_draining: list[ServerId] = []
        self._foreign_servers = 0

    def reset(self, foreign_servers: int) -> None:
        self._foreign_servers = foreign_servers

    def finds_drift(self, ipvs: Ipvs) -> bool:
        """As it goes, it also notes which draining servers have become idle."""
        believed = self._planner.believed
        if (count := ipvs.count()) != len(believed) + self._foreign_servers:
            ours = {server for server, options in ipvs.virtual_servers().items() if options.flags & OURS}
            self._foreign_servers = count - len(ours)
            if ours != believed.keys():
                return True
        self._unread_draining = self._unread_draining or list(self._planner.draining)
        self._unread = self._unread or list(believed)
        return self._scan(ipvs, self._unread_draining) or self._scan(ipvs, self._unread)

    def _scan(self, ipvs: Ipvs, waiting: list[ServerId]) -> bool:
        deadline, seen = time.thread_time() + _CPU_SECONDS, 0
        while waiting and (seen < _MIN_SERVERS or time.thread_time() < deadline):
            server, seen = waiting.pop(), seen + 1
            if believed := self._planner.believed.get(server):
                if ipvs.options(server) != believed.options:
                    return True
                held = ipvs.with_real_servers(server, believed.options)
                if held.weights != believed.weights:
                    return True
                believed.idle = frozenset(it for it in held.idle if not held.weights[it]) or believed.idle
        return False
