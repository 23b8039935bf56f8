"""Polling IPVS for drift, since it sends no notifications."""

import time

from vipline_backends.ipvs.planner import ServerPlanner
from vipline_backends.ipvs.servers import OURS, ServerId
from vipline_backends.ipvs.wire import Ipvs

# The CPU budget of one drift check, and the fewest virtual servers that it reads. Checks run twice a second.
_CPU_SECONDS = 0.0015
_MIN_SERVERS = 8


class DriftScanner:
    """Reads the virtual servers in turn, a few at each check, so that its cost does not grow with the cluster."""

    def __init__(self, planner: ServerPlanner) -> None:
        self._planner = planner
        self._unread: list[ServerId] = []
        self._unread_draining: list[ServerId] = []
        self._foreign_servers = 0

    def reset(self, foreign_servers: int) -> None:
        self._foreign_servers = foreign_servers

    def finds_drift(self, ipvs: Ipvs) -> bool:
        """Compare some virtual servers with the last plan, and note which draining real servers have become idle."""
        expected = self._planner.expected
        if (count := ipvs.count()) != len(expected) + self._foreign_servers:
            ours = {server for server, options in ipvs.virtual_servers().items() if options.flags & OURS}
            self._foreign_servers = count - len(ours)
            if ours != expected.keys():
                return True
        self._unread_draining = self._unread_draining or list(self._planner.draining)
        self._unread = self._unread or list(expected)
        return self._scan(ipvs, self._unread_draining) or self._scan(ipvs, self._unread)

    def _scan(self, ipvs: Ipvs, waiting: list[ServerId]) -> bool:
        deadline = time.thread_time() + _CPU_SECONDS
        seen = 0
        while waiting and (seen < _MIN_SERVERS or time.thread_time() < deadline):
            server = waiting.pop()
            seen = seen + 1
            if expected := self._planner.expected.get(server):
                if ipvs.options(server) != expected.options:
                    return True
                actual = ipvs.with_real_servers(server, expected.options)
                if actual.weights != expected.weights:
                    return True
                expected.idle = (
                    frozenset(endpoint for endpoint in actual.idle if not actual.weights[endpoint]) or expected.idle
                )
        return False
