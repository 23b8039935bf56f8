"""Watching a node's Service traffic for a few seconds."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import NamedTuple

from vipline.diagnose.traffic.blocked import Blocked, BlockedCapture
from vipline.diagnose.traffic.flows import Counts, FlowCounter, FlowKey
from vipline.diagnose.traffic.frontends import FrontendMatcher
from vipline.kernel.conntrack.outcomes import FailedConnections, NewConnections
from vipline.kernel.routing import Router
from vipline.kernel.sysctl import read_sysctl

_POLL_SECONDS = 0.05


class Traffic(NamedTuple):
    flows: Mapping[FlowKey, Counts] = {}
    blocked: Mapping[Blocked, int] = {}
    seconds: float = 0.0
    # What could not be counted.
    warnings: tuple[str, ...] = ()


class TrafficWatch(ExitStack):
    """Listens from the moment it is entered, inside the node's network namespace."""

    def __init__(self, matcher: FrontendMatcher, router: Router, *, is_relayed: bool, only_failures: bool) -> None:
        super().__init__()
        self._matcher = matcher
        self._router = router
        self._only_failures = only_failures
        self._counter = FlowCounter(matcher, is_relayed=is_relayed)
        self._failures: FailedConnections | None = None
        self._new: NewConnections | None = None
        self._capture: BlockedCapture | None = None
        self._warnings: list[str] = []

    def __enter__(self) -> "TrafficWatch":
        if read_sysctl("net.netfilter.nf_conntrack_events") == 0:
            self._warnings.append("net.netfilter.nf_conntrack_events is 0, so new and refused connections are missing")
        try:
            self._capture = self.enter_context(closing(BlockedCapture(self._matcher, self._router)))
        except OSError as error:
            self._warnings.append(f"dropped and rejected connections are missing: packet capture: {error.strerror}")
        try:
            self._failures = self.enter_context(closing(FailedConnections()))
            if not self._only_failures:
                self._new = self.enter_context(closing(NewConnections()))
            self._counter.remember_waiting()
        except OSError as error:
            self._warnings.append(f"new and refused connections are missing: conntrack events: {error.strerror}")
        self._started = time.monotonic()
        return self

    def finish(self, seconds: float) -> Traffic:
        """Go on until `seconds` have passed since the start, and then read the conntrack table."""
        while True:
            elapsed = time.monotonic() - self._started
            if self._failures:
                self._counter.add_failures(self._failures.read())
            if self._new:
                self._counter.add_new(self._new.read())
            if self._capture:
                self._capture.read()
            if elapsed >= seconds:
                break
            time.sleep(_POLL_SECONDS)
        self.close()
        self._counter.add_table(elapsed, only_tcp=self._only_failures)
        if any(source and source.has_overflowed for source in (self._failures, self._new, self._capture)):
            self._warnings.append("connections came faster than they could be counted, so some counts are too low")
        blocked = self._capture.counts if self._capture else {}
        return Traffic(self._counter.totals(), blocked, elapsed, tuple(self._warnings))
