"""Userspace mode: the `Backend` that runs the relay, and writes the rules that lead to it."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vipline.addresses import Family
from vipline.backend import (
    Backend,
    ConnectionCounters,
    Document,
    FlowGroup,
    Footprint,
    Line,
    Observations,
    Plan,
    Removal,
    Snapshot,
    TrafficPath,
)
from vipline.config.settings import Settings
from vipline.model import Change, Endpoint, Frontend, FrontendKey, Ruleset, Scheduler
from vipline_backends.kit.nft import placeholder
from vipline_backends.kit.nft.names import DNAT_TABLE
from vipline_backends.kit.nft.tables import Tables, TablesPlan, TablesSnapshot
from vipline_backends.kit.routes import LOCAL_TABLE, LocalRoute, Steering, SteeringPlan, read_steering, remove_steering
from vipline_backends.userspace.layout import RELAY_ADDRESSES, RELAY_PORTS, RelayLayout

if TYPE_CHECKING:
    from vipline_backends.userspace.relay import Relay


@dataclass
class RelaySnapshot(Snapshot):
    tables: TablesSnapshot
    routes: set[Steering]

    def frontend_keys(self) -> Iterable[FrontendKey]:
        return self.tables.frontend_keys()

    def frontends(self) -> list[Frontend] | None:
        return self.tables.frontends()


@dataclass
class RelayPlan(Plan):
    tables: TablesPlan
    routes: SteeringPlan
    families: Collection[Family]
    # For the relay. None removes a frontend.
    frontends: Mapping[FrontendKey, Frontend | None]

    def lines(self) -> Iterator[Line]:
        yield from self.routes.lines()
        yield from self.tables.lines()

    def __bool__(self) -> bool:
        return bool(self.routes.added or self.routes.removed or self.tables)


class UserspaceBackend(Backend[RelaySnapshot, RelayPlan]):
    limits = (
        "endpoints see this node's address, never the client's",
        "SCTP is not relayed",
        "connections do not survive a restart",
    )
    supports_weights = True
    schedulers = tuple(Scheduler)
    hashes_alike_on_all_ports = True
    notices_unanswered = True
    retries_connections = True
    footprint = Footprint(nftables_tables=[RelayLayout.table_name])
    outlives_process = False
    hands_over_to = "nftables"

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._tables = Tables(lambda family: RelayLayout(settings, family), takes_lease=True)
        self._routes: set[Steering] = set()
        self._relay: Relay | None = None

    def unsupported(self, frontend: Frontend) -> str | None:
        return "userspace mode cannot relay SCTP" if frontend.key.protocol == "sctp" else None

    def check(self) -> None:
        self._tables.check("nat")

    def start(self) -> None:
        from vipline_backends.userspace.relay import Relay

        self._tables.keep_lease(DNAT_TABLE)
        self._relay = Relay(self.settings)

    def stop(self) -> None:
        """Remove the routes to the relay last, since connections need them to drain."""
        relay = self._relay
        self._relay = None
        if relay:
            relay.stop()
            self.cleanup()
        self._tables.close(shorten_lease=self.is_clean_stop)

    def read(self) -> RelaySnapshot:
        return RelaySnapshot(self._tables.read(), read_steering(LOCAL_TABLE))

    def _plan_routes(self, desired: Ruleset, actual: set[Steering]) -> SteeringPlan:
        self._routes = {
            LocalRoute(family, LOCAL_TABLE, RELAY_ADDRESSES[family], 32 if family == 4 else 128)
            for family in desired.families
        }
        return SteeringPlan.between(actual, self._routes)

    def plan(self, desired: Ruleset, actual: RelaySnapshot | None) -> RelayPlan:
        frontends = {**dict.fromkeys(self._relay.balancer.frontends if self._relay else ()), **desired.frontends}
        tables = self._tables.plan(desired, actual.tables if actual else None)
        return RelayPlan(
            tables, self._plan_routes(desired, actual.routes if actual else set()), desired.families, frontends
        )

    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> RelayPlan:
        tables = self._tables.plan_changes(desired, changes)
        frontends = {change.key: change.new for change in changes}
        return RelayPlan(tables, self._plan_routes(desired, self._routes), desired.families, frontends)

    def apply(self, plan: RelayPlan) -> None:
        assert self._relay
        self._relay.update(plan.frontends)
        self._relay.listen(plan.families)
        plan.routes.apply()
        self._tables.apply(plan.tables)

    def drifted(self) -> bool:
        return self._tables.drifted() or read_steering(LOCAL_TABLE) != self._routes

    def observe_traffic(self) -> Observations:
        return self._relay.observe() if self._relay else Observations()

    def traffic_path(self) -> TrafficPath:
        internal, outside = RELAY_PORTS.values()
        relays = {
            family: (Endpoint(address, internal), Endpoint(address, outside))
            for family, address in RELAY_ADDRESSES.items()
        }
        return TrafficPath("relayed", relays=relays)

    def count_flows(self) -> Mapping[FlowGroup, int]:
        return relay.count_flows() if (relay := self._relay) else {}

    def flow_targets(self, frontend: Frontend) -> Collection[Endpoint]:
        """The relay moves its sessions by itself. Its own flows to an endpoint on the frontend's port must stay too."""
        key = frontend.key
        relay = [Endpoint(RELAY_ADDRESSES[key.family], port) for port in RELAY_PORTS.values()]
        itself = [
            endpoint
            for endpoint in frontend.serving
            if endpoint.port == key.port and (key.is_node_port or endpoint.address == key.address)
        ]
        return relay + itself if frontend.serving else ()

    def lapsed_leases(self) -> Sequence[str]:
        return self._tables.lapsed_leases()

    def open_counters(self) -> ConnectionCounters:
        return self._tables.open_counters()

    def render(self, desired: Ruleset) -> Sequence[Document]:
        plan = self.plan(desired, None)
        return [plan.tables.script(), plan.routes.script()]

    def cleanup(self) -> None:
        self._tables.cleanup()
        remove_steering(LOCAL_TABLE)
        if self.settings.cleanup_on_exit and self.is_clean_stop:
            placeholder.remove()

    def removable(self, removal: Removal) -> Sequence[str]:
        return self._tables.removable() if removal == "cleanup" else ()
