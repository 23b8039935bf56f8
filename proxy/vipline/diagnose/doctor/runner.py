"""Running every check. One that cannot run becomes a note, and stops no other."""

import dataclasses
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

from vipline.backend import Line, load_backend
from vipline.config.settings import Settings
from vipline.control import client
from vipline.control.state import Question
from vipline.diagnose.comparison import compare
from vipline.diagnose.doctor import (
    balance,
    capacity,
    clients,
    endpoints,
    firewall,
    hidden_blocks,
    listeners,
    network,
    proxy,
    reverse_path,
    routing_rules,
    services,
)
from vipline.diagnose.doctor.context import Context, ready_endpoints
from vipline.diagnose.doctor.probes import Target
from vipline.diagnose.traffic.watch import TrafficWatch
from vipline.errors import SourceError, Unavailable, ViplineError
from vipline.kernel import netns
from vipline.kernel.host import require_net_admin
from vipline.kernel.netlink import NETLINK_ROUTE, Netlink
from vipline.kernel.routing import Router
from vipline.kube.objects import Node
from vipline.model import Block
from vipline.report.diagnosis import Diagnosis, EndpointProbe, Finding, Note, Results
from vipline.startup import tracker_for
from vipline.subject import Subject, ask_again, load_offline, read_api, require_service, subject_of
from vipline.tracker import Tracker

log = logging.getLogger(__name__)

# Traffic and the kernel's counts of drops are watched for at least this long...
WATCH_SECONDS = 1.0
# ...or this long on a node that drops some clients, whose only trace is a SYN and its retransmissions.
WATCH_SECONDS_FOR_DROPS = 3.0
# A Pod that stops may close its port this long before its slice says so.
_ROLLOUT_SECONDS = 2.0
_NO_SERVICES = Note("proxy", "the Services are not known, so most checks were left out")


class Doctor:
    def __init__(self, settings: Settings, *, probes_all: bool, service: str = "") -> None:
        self.subject = Subject(settings)
        self._probes_all = probes_all
        self._service = service
        self._probed: list[EndpointProbe] = []
        self._checked = ["the proxy", "sysctls", "conntrack's size"]
        self._results: list[Finding | Note] = []

    def run(self, *, asks_proxy: bool) -> Diagnosis:
        with netns.inside(self.subject.settings.netns):
            require_net_admin()
        tracker, lines = self._load() if not asks_proxy or self._ask() else (None, ())
        if tracker and self._service:
            require_service(tracker, self._service)
        settings = self.subject.settings
        backend = load_backend(settings.mode, settings)
        with netns.inside(settings.netns), Netlink(NETLINK_ROUTE) as netlink:
            known = tracker or tracker_for(settings, backend)
            here = dataclasses.replace(settings, netns="")
            path = backend.traffic_path()
            has_footprint = backend.footprint is not None
            context = Context(here, path, known, self.subject.state, Router(netlink), has_footprint, self._service)
            self._check_all(context, lines, knows_services=tracker is not None)
        notes = dict.fromkeys(result for result in self._results if isinstance(result, Note))
        return Diagnosis(self._findings(), list(notes), self._probed if self._service else [], self._checked)

    def _ask(self) -> bool:
        try:
            answer = client.ask(self.subject.settings.netns, Question(self._service) if self._service else None)
        except client.CannotAsk as error:
            self._results.append(Note("proxy", f"{error}: give the flags that it was started with"))
            return False
        except Unavailable as error:
            self._results.append(Finding("proxy", "The proxy does not answer", [str(error)], proxy.RESTART))
            return False
        if answer is None:
            fix = "kubectl -n kube-system get pods -o wide  # or: systemctl start vipline"
            evidence = ["Any rules that it left are going stale."]
            self._results.append(Finding("proxy", "No vipline runs in this network namespace", evidence, fix))
            return False
        self.subject = subject_of(answer, self.subject.settings)
        return True

    def _load(self) -> tuple[Tracker | None, Sequence[Line]]:
        subject = self.subject
        if subject.state and not subject.state.sync.has_begun:
            self._results.append(Note("proxy", f"the proxy has not yet read all of {subject.state.source.description}"))
            return None, ()
        try:
            try:
                tracker, lines, _ = compare(subject)
            except Unavailable as error:
                self._results.append(Note("drift", f"our rules were not compared with the Services: {error}"))
                return load_offline(subject, warn=False)[1], ()
        except SourceError as error:
            if subject.settings.files:
                raise
            self._results.append(proxy.unreachable_api([str(error)]))
            return None, ()
        return tracker, [line for line in lines if not self._service or line.service in (None, self._service)]

    def _check_all(self, context: Context, lines: Sequence[Line], *, knows_services: bool) -> None:
        started = time.monotonic()
        conntrack_drops = 0
        path_drops = 0
        with suppress(OSError):
            path_drops = reverse_path.reverse_path_drops()
            conntrack_drops = capacity.conntrack_drops()
        self._check("source", partial(proxy.check_source, context))
        self._check("two-proxies", partial(proxy.check_other_proxy, context))
        self._check("sync", partial(proxy.check_syncs, context))
        if not any(finding.check in ("sync", "fight") for finding in self._findings()):
            self._check("drift", partial(proxy.check_drift, lines))
        self._check("lease", partial(proxy.check_lease, context))
        self._check("forwarding", partial(network.check_forwarding, context))
        if knows_services:
            self._check_services(context)
        else:
            self._results.append(_NO_SERVICES)
        time.sleep(max(0, started + WATCH_SECONDS - time.monotonic()))
        has_silent_endpoints = any(finding.check in ("endpoint", "ejected") for finding in self._findings())
        self._check("rp-filter", partial(reverse_path.check_reverse_path, context, path_drops, has_silent_endpoints))
        self._check("conntrack", partial(capacity.check_capacity, conntrack_drops))

    def _check_services(self, context: Context) -> None:
        is_relayed = context.path.kind == "relayed"
        with TrafficWatch(context.matcher, context.router, is_relayed=is_relayed, only_failures=True) as watch:
            for name, check in _CONFIGURATION_CHECKS:
                self._check(name, partial(check, context))
            self._checked += "Services", "routes", "firewalls"
            self._check("traffic", partial(self._finish_watching, context, watch))
        explained = {
            service for finding in self._findings() if finding.check == "no-endpoints" for service in finding.services
        }
        self._check("blocked", partial(clients.check_blocked, context, explained))
        self._check("endpoint", partial(self._check_endpoints, context))
        for name, check in _TRAFFIC_CHECKS:
            self._check(name, partial(check, context))

    def _finish_watching(self, context: Context, watch: TrafficWatch) -> Results:
        drops = any(frontend.outside is Block.DROP for frontend in context.frontends)
        context.traffic = watch.finish(WATCH_SECONDS_FOR_DROPS if drops else WATCH_SECONDS)
        self._checked.append("clients' TCP flows")
        yield from (Note("traffic", warning) for warning in context.traffic.warnings)

    def _check_endpoints(self, context: Context) -> Results:
        def find_nodes(names: list[str]) -> Mapping[str, Node | None]:
            if context.settings.files:
                return {name: context.tracker.find_node(name) for name in names}
            with suppress(ViplineError):
                if self.subject.answer:
                    return client.ask_nodes("", names)
                return read_api(context.settings, lambda api: api.read_nodes(names))
            return {}

        def still_ready(names: list[str]) -> set[Target]:
            has_updates = self.subject.answer and not context.settings.files
            if has_updates:
                time.sleep(_ROLLOUT_SECONDS)
            ready = set()
            for name in names:
                tracker = context.tracker
                if has_updates:
                    tracker = load_offline(ask_again(Subject(context.settings), Question(name)), warn=False)[1]
                ready |= ready_endpoints(tracker, name)
            return ready

        check = endpoints.EndpointCheck(context, find_nodes, still_ready, probes_all=self._probes_all)
        yield from check.run()
        self._probed = check.probed
        if check.probed:
            self._checked.append("probes of endpoints")

    def _findings(self) -> list[Finding]:
        """Two checks may blame the same endpoint. The first one's finding is kept."""
        findings: dict[object, Finding] = {}
        for index, result in enumerate(self._results):
            if isinstance(result, Finding):
                findings.setdefault(result.endpoint or index, result)
        return list(findings.values())

    def _check(self, name: str, check: Callable[[], Results]) -> None:
        try:
            self._results.extend(check())
        except (ViplineError, OSError) as error:
            self._results.append(Note(name, f"the check {name} could not be made: {error}"))
        except Exception as error:
            log.exception("this is a bug in vipline: please report it")
            self._results.append(Note(name, f"the check {name} could not be made: {error!r}"))


_Checks = Sequence[tuple[str, Callable[[Context], Results]]]
# Checks that need the Services. A check of the host alone goes in `Doctor._check_all`. The name here only labels the
# note about a check that could not run: each `Finding` carries its own.
# These run while traffic is being watched.
_CONFIGURATION_CHECKS: _Checks = (
    ("node-name", proxy.check_node),
    ("stale-rules", proxy.check_leftovers),
    ("firewall", firewall.check_rules),
    ("bridge-netfilter", network.check_bridges),
    ("route", network.check_routes),
    ("node-port", listeners.check_listeners),
    ("no-endpoints", services.check_selectors),
    ("routing-rule", routing_rules.check_routing_rules),
    ("load-balancer", services.check_load_balancers),
    ("services", services.check_problems),
)
# These can read `Context.traffic`.
_TRAFFIC_CHECKS: _Checks = (
    ("hidden-reject", hidden_blocks.check_hidden_blocks),
    ("balance", balance.check_balance),
    ("endpoint", endpoints.check_udp_endpoints),
)
