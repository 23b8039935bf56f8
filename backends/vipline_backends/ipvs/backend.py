"""IPVS mode: virtual servers, the nftables table around them, and the routes that bring packets to them."""

import errno
import logging
import math
import os
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

from vipline.backend import (
    Backend,
    ConnectionCounters,
    Document,
    Footprint,
    Observations,
    Removal,
    TrafficPath,
    WriteFailed,
)
from vipline.config.settings import Settings
from vipline.errors import ConfigError, Unavailable
from vipline.kernel.sysctl import set_sysctl
from vipline.model import NODE_PORT_ADDRESS, Change, FrontendKey, Ruleset, match_frontend
from vipline_backends.ipvs import device
from vipline_backends.ipvs.drift import DriftScanner
from vipline_backends.ipvs.kube_proxy import kube_proxy_leftovers, remove_kube_proxy
from vipline_backends.ipvs.layout import IpvsLayout
from vipline_backends.ipvs.planner import ServerPlanner
from vipline_backends.ipvs.schedulers import BY_ANNOTATION, recorded_missing_schedulers
from vipline_backends.ipvs.servers import OURS, Mark, ServerId, ServerOptions, Step, counted
from vipline_backends.ipvs.state import IpvsPlan, IpvsSnapshot
from vipline_backends.ipvs.wire import Ipvs, listed_servers
from vipline_backends.kit.nft.tables import Tables
from vipline_backends.kit.routes import (
    PROTOCOL,
    LocalRoute,
    MarkRule,
    Steering,
    SteeringPlan,
    foreign_use,
    read_steering,
    read_steering_by_mark,
)

log = logging.getLogger(__name__)

# A virtual server that no packet reaches. Adding it makes the kernel load a scheduler, or say that it has none.
_PROBE = Mark(4, 0x75000000)


class IpvsBackend(Backend[IpvsSnapshot, IpvsPlan]):
    limits = (
        "session affinity is kept for each address and port of a Service, not shared among them",
        "open connections end when their Service or its port is deleted",
        "a failed connection is not retried: failover only steers new ones, and misses a withdrawn route",
    )
    drops_unused_service_addresses = False
    supports_weights = True
    schedulers = tuple(BY_ANNOTATION)
    notices_unanswered = True
    footprint = Footprint(nftables_tables=[IpvsLayout.table_name], routing_protocols=[PROTOCOL])
    removal_turn = 2  # kube-proxy's ipsets can be destroyed only once its iptables rules are gone.

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._tables = Tables(lambda family: IpvsLayout(settings, family), takes_lease=not settings.once)
        self._planner = ServerPlanner(settings, lambda key: self._tables.layouts[key.family].pool_mark(key))
        self._scanner = DriftScanner(self._planner)
        self._steering: set[Steering] = set()
        self._addresses: dict[int, list[str]] = {}
        self._addresses_for: object = None
        # The schedulers that this kernel lacks. Only `tune` can tell, since the test is a write.
        self._missing_schedulers: set[str] | None = None

    @cached_property
    def _ipvs(self) -> Ipvs:
        return Ipvs()

    def check(self) -> None:
        self._ipvs.count()
        self._tables.check("nat")
        self._require_own_routing_table()

    def _require_own_routing_table(self) -> None:
        table = self.settings.ipvs_routing_table
        if use := foreign_use(table):
            raise Unavailable(
                f"another program uses routing table {table} ({use}): choose a free one with --ipvs-routing-table"
            )

    def tune(self) -> None:
        settings = self.settings
        self._load_schedulers()
        if not set_sysctl("net.ipv4.vs.conntrack", 1):
            raise Unavailable("ipvs mode cannot masquerade without net.ipv4.vs.conntrack=1: set it from outside")
        # The first three sysctls expire a removed real server's flows, and the affinity of one with weight 0.
        for name in "vs.expire_nodest_conn", "vs.expire_quiescent_template", "vs.conn_reuse_mode", "ip_forward":
            set_sysctl(f"net.ipv4.{name}", 1)
        if settings.ipvs_strict_arp:
            set_sysctl("net.ipv4.conf.all.arp_ignore", 1)
            set_sysctl("net.ipv4.conf.all.arp_announce", 2)
        timeouts = settings.ipvs_tcp_timeout, settings.ipvs_tcp_fin_timeout, settings.ipvs_udp_timeout
        if any(timeouts):
            self._ipvs.set_timeouts(*map(math.ceil, timeouts))

    def _load_schedulers(self) -> None:
        default = self.settings.ipvs_scheduler
        additions = {
            name: Step("A", _PROBE, None, ServerOptions(name, OURS)) for name in (default, *BY_ANNOTATION.values())
        }
        failures = self._ipvs.write(
            [step for addition in additions.values() for step in (Step("D", _PROBE, None), addition)]
        )
        self._ipvs.write([Step("D", _PROBE, None)])
        missing = {name for name, step in additions.items() if failures.get(step) == errno.ENOENT}
        if default in missing:
            raise Unavailable(f"this kernel has no IPVS scheduler {default!r}: try rr, wrr, lc, sh or mh")
        for name in sorted(missing):
            log.warning("this kernel has no ip_vs_%s, so %s serves the annotations that need it", name, default)
        self._missing_schedulers = missing

    def start(self) -> None:
        self._tables.keep_lease()

    def stop(self) -> None:
        self._tables.close(shorten_lease=self.is_clean_stop)
        if "_ipvs" in vars(self):
            self._ipvs.close()
            del self._ipvs

    def read(self) -> IpvsSnapshot:
        tables = self._tables.read()
        listed = self._ipvs.virtual_servers()
        servers = {server: self._ipvs.with_real_servers(server, options) for server, options in listed.items()}
        ours = {server: state for server, state in servers.items() if state.options.flags & OURS}
        foreign = {server: state for server, state in servers.items() if server not in ours}
        self._scanner.reset(len(foreign))
        return IpvsSnapshot(tables, _with_device(read_steering_by_mark()), ours, foreign)

    def _node_port_addresses(self, desired: Ruleset) -> dict[int, list[str]]:
        """The addresses that serve node ports. In a plan without a host, that is the unspecified address."""
        if self._addresses_for != (desired.host, desired.families):
            self._addresses_for = desired.host, desired.families
            self._addresses = {
                family: desired.node_port_addresses(family) if desired.host else [NODE_PORT_ADDRESS[family]]
                for family in desired.families
            }
        return self._addresses

    def _plan_steering(self, desired: Ruleset, actual: set[Steering]) -> SteeringPlan:
        table = self.settings.ipvs_routing_table
        mark = self.settings.ipvs_steering_mark
        self._steering = {device.DEVICE}
        for family in desired.families:
            self._steering |= {
                LocalRoute(family, table, NODE_PORT_ADDRESS[family], 0),
                MarkRule(family, table, mark, mark),
            }
        return SteeringPlan.between(actual, self._steering)

    def plan(self, desired: Ruleset, actual: IpvsSnapshot | None) -> IpvsPlan:
        if not re.fullmatch("[a-z0-9_]{1,15}", self.settings.ipvs_scheduler):
            raise ConfigError(f"{self.settings.ipvs_scheduler!r} is not the name of an IPVS scheduler")
        owners = actual.tables.owners() if actual else {}
        tables = self._tables.plan(desired, actual.tables if actual else None)
        addresses = self._node_port_addresses(desired)
        servers = actual.servers if actual else {}
        for server, foreign in actual.foreign.items() if actual else ():
            # Somebody else's server on one of our frontends, such as kube-proxy's, is taken over with its connections.
            if isinstance(server, FrontendKey):
                has_node_ports = server.address in addresses.get(server.family, ())
                if match_frontend(desired.frontends, server, has_node_ports=has_node_ports):
                    servers[server] = foreign
        self._planner.missing_schedulers = (
            recorded_missing_schedulers(state.options for state in servers.values())
            if self._missing_schedulers is None
            else self._missing_schedulers
        )
        steps = self._planner.plan(desired, addresses, servers, owners)
        return IpvsPlan(tables, self._plan_steering(desired, actual.steering if actual else set()), steps)

    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> IpvsPlan:
        tables = self._tables.plan_changes(desired, changes)
        steps = self._planner.plan_changes(desired, self._node_port_addresses(desired), changes)
        return IpvsPlan(tables, self._plan_steering(desired, self._steering), steps)

    def apply(self, plan: IpvsPlan) -> None:
        """Order matters: fwmark servers come before the rules that mark for them, and source ranges before a server."""
        if any(isinstance(step, LocalRoute) for step in plan.steering.added):
            self._require_own_routing_table()
        plan.steering.add()
        self._write([step for step in plan.steps if isinstance(step.server, Mark) and step.verb != "D"])
        self._tables.apply(plan.tables)
        self._write([step for step in plan.steps if not isinstance(step.server, Mark) or step.verb == "D"])
        plan.steering.remove()

    def _write(self, steps: list[Step]) -> None:
        failures = self._ipvs.write(steps)
        for step, number in failures.items():
            owners = (self._planner.owner(failed.server) for failed, error in failures.items() if error != errno.ENOMEM)
            raise WriteFailed(f"ipvsadm {step}: {os.strerror(number)}", {owner.key for owner in owners if owner})

    def drifted(self) -> bool:
        return (
            self._tables.drifted()
            or _with_device(read_steering(self.settings.ipvs_routing_table)) != self._steering
            or self._scanner.finds_drift(self._ipvs)
        )

    def observe_traffic(self) -> Observations:
        return self._tables.observe()

    def lapsed_leases(self) -> Sequence[str]:
        return self._tables.lapsed_leases()

    def open_counters(self) -> ConnectionCounters:
        return self._tables.open_counters()

    def traffic_path(self) -> TrafficPath:
        return TrafficPath("delivered", 1 << self.settings.masquerade_bit, self.settings.ipvs_steering_mark)

    def render(self, desired: Ruleset) -> Sequence[Document]:
        plan = self.plan(desired, None)
        servers = Document("ipvs", "ipvsadm -R", "".join(f"{line.text}\n" for line in plan.server_lines()))
        return [servers, plan.tables.script(), plan.steering.script()]

    def cleanup(self) -> None:
        if servers := _our_servers():
            self._ipvs.write([Step("D", server, None) for server in servers])
        self._tables.cleanup()
        SteeringPlan.between(read_steering_by_mark(), ()).apply()
        if _has_our_device():
            device.delete()

    def remove_kube_proxy(self) -> None:
        remove_kube_proxy(self.settings.ipvs_exclude_cidrs, keeps_device=self.successor == "ipvs")

    def removable(self, removal: Removal) -> Sequence[str]:
        if removal != "cleanup":
            return kube_proxy_leftovers(self.settings.ipvs_exclude_cidrs) if removal == "kube-proxy" else ()
        servers = _our_servers()
        tables = sorted({steering.table for steering in read_steering_by_mark()})
        return [
            *([f"vipline's {counted(len(servers), 'IPVS virtual server')}"] if servers else ()),
            *self._tables.removable(),
            *(f"vipline's routes and rules for routing table {table}" for table in tables),
            *([f"vipline's empty device {device.DEVICE.name}"] if _has_our_device() else ()),
        ]


def _our_servers() -> list[ServerId]:
    return [server for server, options in listed_servers().items() if options.flags & OURS]


def _has_our_device() -> bool:
    return device.exists() and not device.bound_addresses()


def _with_device(steering: Iterable[Steering]) -> set[Steering]:
    return {*steering, device.DEVICE} if device.exists() else {*steering}
