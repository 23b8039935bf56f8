"""The contract between the core and a backend, and how backends are found."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

import msgspec

from vipline.addresses import Family
from vipline.config.settings import Settings
from vipline.errors import ConfigError, ViplineError
from vipline.model import Change, Endpoint, Frontend, FrontendKey, Protocol, Ruleset, Scheduler

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

ENTRY_POINT_GROUP = "vipline.backends"

# The three kinds of removal: `Backend.cleanup`, `Backend.remove_leftovers` and `Backend.remove_kube_proxy`.
Removal = Literal["cleanup", "leftovers", "kube-proxy"]


class Line(NamedTuple):
    """One rule that a plan adds or removes, in the syntax of the backend's native tool."""

    service: str | None  # None for a rule that Services share, or that belongs to none
    sign: Literal["+", "-"]
    text: str


class RuleCount(NamedTuple):
    """For kube-proxy's metrics of iptables rules."""

    family: Family
    table: str
    owned: int
    written: int


class Document(NamedTuple):
    """Text that `command` loads from its standard input."""

    name: str
    command: str
    text: str


class Sign(NamedTuple):
    """Evidence for failover: how one endpoint responded to a client's SYN, datagram or data."""

    address: str
    # The client's address, if the backend knows it.
    client: str = ""
    is_datagram: bool = False
    # Where the client sent it, and the endpoint's port. Without these, it counts for every Service of the address.
    destination: FrontendKey | None = None
    port: int = 0
    # "unanswered": the endpoint has answered nobody since. "refused": by a reset, or by ICMP port unreachable.
    # "accepted": a handshake has completed. That need only be reported for an endpoint that has just refused.
    outcome: Literal["unanswered", "refused", "accepted"] = "unanswered"
    # How many seconds ago it happened.
    age: float = 0.3


class WaitingSyn(NamedTuple):
    """A client has retransmitted its SYN. If its conntrack entry is deleted, the next one goes to another endpoint."""

    client: Endpoint
    destination: FrontendKey


class Reconnect(NamedTuple):
    """A client has sent a new SYN on a conntrack entry that was already answered, and still leads to `endpoint`."""

    # The client's address and port, before any masquerade.
    client: Endpoint
    endpoint: Endpoint


class Observations(NamedTuple):
    """What packets have shown since the last call of `Backend.observe_traffic`. Later releases may add fields."""

    # New connections whose client could not be remembered, because the affinity table was full.
    affinity_overflows: int = 0
    # The core confirms each sign with probes, so false ones and repeats from the last call do no harm.
    signs: Collection[Sign] = ()
    # The endpoints that have sent a client any packet in the last second.
    heard: Collection[tuple[Endpoint, Protocol]] = ()
    waiting_syns: Collection[WaitingSyn] = ()
    # How many times the backend itself has retried a connection.
    retries: int = 0
    # The core deletes each such entry if its endpoint has left the Service. They may repeat those of the last call.
    reconnects: Collection[Reconnect] = ()


Action = Literal["forward", "reject", "drop"]


class ConnectionCounters(ABC):
    """The counts behind `--service-metrics`. They are read on a thread of their own, so that no sync waits."""

    @abstractmethod
    def read(self) -> Mapping[tuple[FrontendKey, Action], int]:
        """New connections so far. A count may vanish or start again from zero, and the core keeps the totals."""

    def close(self) -> None:  # noqa: B027
        pass


class TrafficPath(NamedTuple):
    """How a connection crosses the host, so that `vipline doctor` can follow it through other programs' rules."""

    # "forwarded": DNAT to the endpoint. "delivered": to the input hook as it is, and on from the output hook, as with
    # IPVS. "relayed": DNAT to one of `relays`, where the process makes a connection of its own.
    kind: Literal["forwarded", "delivered", "relayed"] = "forwarded"
    # Bits of the packet mark: the one that asks for masquerade, and the one that has a packet delivered.
    masquerade_mark: int = 0
    steering_mark: int = 0
    # For each family, the first takes Pods and the node, and the second outside clients.
    relays: Mapping[Family, tuple[Endpoint, Endpoint]] = {}


class Footprint(NamedTuple):
    """A backend's own kernel objects, so that `vipline doctor` never blames them on another program."""

    # Whole tables, in any family.
    nftables_tables: Collection[str] = ()
    # How the names of its chains start, in the tables that iptables shares among programs.
    chain_prefixes: Collection[str] = ()
    # Those of its chains that accept traffic on behalf of Services, past a policy of drop.
    accepting_chains: Collection[str] = ()
    # The protocol numbers of its routing rules.
    routing_protocols: Collection[int] = ()


class FlowGroup(NamedTuple):
    """Flows that `vipline connections` counts together. The destination is the client's, so never 0.0.0.0."""

    destination: FrontendKey
    endpoint: Endpoint
    state: str


class WriteFailed(ViplineError):
    """The kernel refused a plan, or a part of it. `culprits` are the frontends to blame, if known."""

    def __init__(self, message: str, culprits: Collection[FrontendKey] = ()) -> None:
        super().__init__(message)
        self.culprits = culprits


class Plan(ABC):
    """The writes that lead from one state of the kernel to another. Making one writes nothing.

    It holds every write but two kinds: the start-up settings of `Backend.tune`, and changes to state that packets
    create, such as flows and affinity.
    """

    @abstractmethod
    def lines(self) -> Iterator[Line]:
        """Every write, in an order that depends on the two states alone."""

    def rule_counts(self) -> Iterable[RuleCount]:
        return ()

    def __bool__(self) -> bool:
        return next(self.lines(), None) is not None


class Snapshot(ABC):
    """What a backend found of its own in the kernel."""

    @abstractmethod
    def frontend_keys(self) -> Iterable[FrontendKey]:
        """The frontends that have rules, so that flows of one deleted while we were down can be ended."""

    def frontends(self) -> Collection[Frontend] | None:
        """The frontends that the kernel serves now, so that `diff` can describe a plan's effect. None if unknown.

        Only the keys, kinds, Services, endpoints, weights, blocks and source ranges need to be right.
        """
        return None


SnapshotT = TypeVar("SnapshotT", bound=Snapshot)
PlanT = TypeVar("PlanT", bound=Plan)


class Backend(ABC, Generic[SnapshotT, PlanT]):
    """Translates frontends into kernel state. Five methods are required, and each group after them is optional.

    Methods may block. One thread makes every call to an instance, and that thread is in the network namespace to be
    programmed. The exceptions are `unsupported`, `traffic_path` and `count_flows`. A removal or a `diff` beside a
    running backend gets an instance of its own.

    Start-up, drift repair and recovery are the same three steps: `read`, `plan`, `apply`. A backend remembers the
    result of its last plan, applied or not, and `plan_changes` goes on from there: a dry run relies on that. When
    plans are applied, the core calls `plan_changes` and `drifted` only after an `apply` that succeeded. After any
    failure it starts again from `read`.

    The constructor, `unsupported`, `plan`, `plan_changes` and `render` need no privilege and never touch the
    kernel. `check`, `read`, `drifted` and `removable` only look. docs/writing-a-backend.md has the life cycle.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    # ---- Required

    @abstractmethod
    def read(self) -> SnapshotT:
        """Read this backend's state from the kernel."""

    @abstractmethod
    def plan(self, desired: Ruleset, actual: SnapshotT | None) -> PlanT:
        """The smallest plan that turns `actual`, which it may consume, into `desired`. None is an empty kernel."""

    @abstractmethod
    def plan_changes(self, desired: Ruleset, changes: Sequence[Change]) -> PlanT:
        """The smallest plan that turns the last plan's result into `desired`, at a cost that follows the change.

        `changes` covers the frontends alone, so it must notice a change to the rest of `desired` by itself. It is
        also called with no changes about twice a second, for timed work such as draining.
        """

    @abstractmethod
    def apply(self, plan: PlanT) -> None:
        """Execute the plan, or raise `WriteFailed`. Being killed midway must break no working frontend."""

    @abstractmethod
    def cleanup(self) -> None:
        """Remove all that this backend ever writes. Quick and silent if the host has none, or lacks it."""

    # ---- What it can do. The core gives it no more than this, and tells the Service's owner what it left out.

    # What it cannot do, one sentence each. Logged at start.
    limits: ClassVar[Sequence[str]] = ()
    supports_weights: ClassVar[bool] = False
    schedulers: ClassVar[Collection[Scheduler]] = ()
    # Whether a hash follows `Forward.hashing`. If not, the owner of a Service with several target ports is told.
    hashes_alike_on_all_ports: ClassVar[bool] = False
    # Whether `observe_traffic` reports the endpoints of monitored pools that do not answer.
    notices_unanswered: ClassVar[bool] = False
    # Whether it obeys `Forward.retries`.
    retries_connections: ClassVar[bool] = False
    offers_loopback_node_ports: ClassVar[bool] = False
    # kube-proxy's default for node port addresses differs by mode: the node's own IPs, or every address.
    node_ports_default_to_primary: ClassVar[bool] = False
    # As in kube-proxy, iptables and IPVS modes let connections to the unused addresses of a ServiceCIDR pass.
    drops_unused_service_addresses: ClassVar[bool] = True

    def unsupported(self, frontend: Frontend) -> str | None:
        """Why this frontend cannot be served. The core reports it, and has it rejected instead.

        The event loop calls this, perhaps while another method runs, because a trip to the backend's thread would
        slow every change. So its answer must depend on the frontend and the settings alone.
        """
        return None

    # ---- Settings of its own

    # Each is named MODE.NAME, and has a default of the type that a given value must have.
    option_defaults: ClassVar[Mapping[str, str | int | float | bool]] = {}

    def backend_option(self, name: str) -> Any:
        """The value that `--backend-option` gave to one of `option_defaults`, or else its default."""
        return _option_value(self.option_defaults, name, dict(self.settings.backend_options).get(name))

    # ---- Starting and stopping

    # False if traffic flows only while the process runs.
    outlives_process: ClassVar[bool] = True
    # For such a backend: the mode whose rules the core writes just before `stop`, to serve until the next start.
    hands_over_to: ClassVar[str | None] = None

    # Set before `stop` if the process was asked to stop. Otherwise it has failed, and a restart is to be expected.
    is_clean_stop: bool = False

    def check(self) -> None:
        """Raise `Unavailable` if this host cannot run the backend."""

    def tune(self) -> None:
        """Set sysctls. Called once, after `check`, and never by a command that only looks."""

    def start(self) -> None:
        """Start what runs beside the rules. Called once, after `tune`, and only if writes will follow."""

    def stop(self) -> None:
        """Close all that was opened, with or without `start`. Rules that work without us stay in place."""

    # ---- Watching the kernel and the traffic

    def drifted(self) -> bool:
        """Whether somebody else may have changed our state since `read`. Called about twice a second."""
        return False

    def observe_traffic(self) -> Observations:
        """Called about twice a second, after `drifted`. It must be quick."""
        return Observations()

    def open_counters(self) -> ConnectionCounters | None:
        """Called once, after `start`, if `settings.service_metrics` is set. None says that it cannot count."""
        return None

    def flow_targets(self, frontend: Frontend) -> Collection[Endpoint]:
        """The endpoints that a UDP flow to this frontend may go to. The core deletes its other conntrack entries."""
        return frontend.serving

    # ---- For `render`, `doctor` and `connections`

    # None leaves `doctor` unable to tell this backend's rules from those of other programs.
    footprint: ClassVar[Footprint | None] = None

    def render(self, desired: Ruleset) -> Sequence[Document]:
        """The whole ruleset, the same for the same frontends in any order."""
        text = "".join(f"{line.text}\n" for line in self.plan(desired, None).lines())
        return [Document("rules", "", text)]

    def traffic_path(self) -> TrafficPath:
        """Any thread may call this, so the answer must depend on the settings alone."""
        return TrafficPath(masquerade_mark=1 << self.settings.masquerade_bit)

    def lacking(self, desired: Ruleset) -> Sequence[Line] | None:
        """The rules for these few frontends that are missing from the kernel, at a cost independent of the others.

        It must not write. If it returns None, a command about one Service compares the whole ruleset instead.
        """
        return None

    def lapsed_leases(self) -> Sequence[str]:
        """For `vipline doctor`: the tables that go before other programs' only under a lease, and now have none."""
        return ()

    def count_flows(self) -> Mapping[FlowGroup, int]:
        """The flows that the process carries, if the path is "relayed". Conntrack has those of the other paths.

        It is called on a thread of its own, perhaps while another method runs, so that no sync waits.
        """
        return {}

    # ---- Removing what others left

    # Set before a removal: the mode that goes on serving the node, "kube-proxy", or empty if no proxy stays.
    # With a successor, whatever other programs expect of a proxy must stay.
    successor: str = ""
    # The order in which the bundled backends run their removals, lowest first. Plug-ins follow, all at once.
    removal_turn: ClassVar[int] = 0

    def remove_leftovers(self) -> None:
        """Remove what this backend wrote under other settings, where `read` does not look."""

    def remove_kube_proxy(self) -> None:
        """Remove what kube-proxy's mode of the same name left. Safe beside any running backend's rules."""

    def removable(self, removal: Removal) -> Sequence[str]:
        """What that removal would find now, each as a phrase such as "kube-proxy's nftables table ip kube-proxy"."""
        return ()


AnyBackend = Backend[Any, Any]


@functools.lru_cache(maxsize=1)
def _installed(*search_path: str) -> "EntryPoints":
    """The search reads every installed package's metadata, so it is repeated only when Python's path changes."""
    from importlib.metadata import entry_points

    return entry_points(group=ENTRY_POINT_GROUP)


def backend_names() -> list[str]:
    return sorted(_installed(*sys.path).names)


def bundled_backend_names() -> list[str]:
    """The names of the backends that come with vipline."""
    return sorted(entry.name for entry in _installed(*sys.path) if entry.dist and entry.dist.name == "vipline")


def load_backend(name: str, settings: Settings) -> AnyBackend:
    for entry in _installed(*sys.path).select(name=name):
        kind: type[AnyBackend] = entry.load()
        for option, text in settings.backend_options:
            mode = option.partition(".")[0]
            if mode == name:
                _option_value(kind.option_defaults, option, text)
            elif name == settings.mode and mode not in backend_names():
                raise ConfigError(f"--backend-option {option}: no backend of mode {mode!r} is installed")
        return kind(settings)
    raise ConfigError(f"unknown proxy mode {name!r}: choose from {', '.join(backend_names())}")


def _option_value(defaults: Mapping[str, Any], name: str, text: str | None) -> Any:
    if name not in defaults:
        raise ConfigError(f"--backend-option {name} is unknown: that backend takes {', '.join(defaults) or 'none'}")
    try:
        return defaults[name] if text is None else msgspec.convert(text, type(defaults[name]), strict=False)
    except msgspec.ValidationError:
        raise ConfigError(f"--backend-option {name}: {text!r} is not of type {type(defaults[name]).__name__}") from None
