"""Comparing IPVS with what we believe it holds. It tells nobody of a change."""

import time

from vipline_backends.ipvs.planner import Planner
from vipline_backends.ipvs.servers import OURS, ServerId
from vipline_backends.ipvs.wire import Ipvs

# For each look, of which there are two a second.
_CPU_SECONDS = 0.0015
_LEAST_PER_LOOK = 8


class Patrol:
    """Goes round the servers, a few at each look, so that its cost does not grow with the cluster."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._round: list[ServerId] = []
        self._draining_round: list[ServerId] = []
        self._foreign_servers = 0

    def start_again(self, foreign_servers: int) -> None:
        self._foreign_servers = foreign_servers

    def finds_drift(self, ipvs: Ipvs) -> bool:
        """It also notes which draining servers have become idle."""
        believed = self._planner.believed
        if (count := ipvs.count()) != len(believed) + self._foreign_servers:
            ours = {server for server, options in ipvs.virtual_servers().items() if options.flags & OURS}
            self._foreign_servers = count - len(ours)
            if ours != believed.keys():
                return True
        self._draining_round = self._draining_round or list(self._planner.draining)
        self._round = self._round or list(believed)
        return self._walk(ipvs, self._draining_round) or self._walk(ipvs, self._round)

    def _walk(self, ipvs: Ipvs, waiting: list[ServerId]) -> bool:
        deadline, seen = time.thread_time() + _CPU_SECONDS, 0
        while waiting and (seen < _LEAST_PER_LOOK or time.thread_time() < deadline):
            server, seen = waiting.pop(), seen + 1
            if believed := self._planner.believed.get(server):
                if ipvs.options(server) != believed.options:
                    return True
                held = ipvs.with_real_servers(server, believed.options)
                if held.weights != believed.weights:
                    return True
                believed.idle = frozenset(it for it in held.idle if not held.weights[it]) or believed.idle
        return False
