"""What the core decides and every backend translates. Immutable values, with no trace of Kubernetes.

Addresses are canonical text (see `vipline.addresses`), so they are safe inside a rule.
Names are users' text: a backend must escape them.
"""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from ipaddress import ip_address
from typing import Literal, NamedTuple, TypeVar

from msgspec import Struct

from vipline.addresses import FAMILIES, Family, Network, family_of, host_port

Protocol = Literal["tcp", "udp", "sctp"]
PROTOCOL_NUMBERS: Mapping[Protocol, int] = {"tcp": 6, "udp": 17, "sctp": 132}
PROTOCOL_NAMES: Mapping[int, Protocol] = {number: name for name, number in PROTOCOL_NUMBERS.items()}

# The address in a node port's key. It stands for the host addresses in `FamilyRules.node_port_ranges`.
NODE_PORT_ADDRESS: Mapping[Family, str] = {4: "0.0.0.0", 6: "::"}


class Kind(StrEnum):
    """A ClusterIP belongs to its Service whole: its other ports, in any protocol, are rejected.

    The exception is a ClusterIP that is also an address of this host, as a node-local DNS cache makes it.
    An external or load-balancer address may be somebody else's too, so only its listed ports are ours.
    """

    CLUSTER_IP = "ClusterIP"
    NODE_PORT = "NodePort"
    EXTERNAL_IP = "ExternalIP"
    LOAD_BALANCER = "LoadBalancer"


class Origin(StrEnum):
    """Tested in this order: it matches the pod detector; its source is an address of this host; the rest."""

    POD = "pod"
    NODE = "node"
    OUTSIDE = "outside"


class Endpoint(Struct, frozen=True, order=True, gc=False):
    address: str
    port: int

    def __str__(self) -> str:
        return host_port(self.address, self.port)


_COMPARED_AT_ONCE = 64


def lost_and_gained(old: Sequence[Endpoint], new: Sequence[Endpoint]) -> tuple[list[Endpoint], list[Endpoint]]:
    """The difference of two sorted sequences, counting repeats. Equal runs are skipped, so a small change is quick."""
    lost = []
    gained = []
    in_old = in_new = 0
    while in_old < len(old) and in_new < len(new):
        if old[in_old : in_old + _COMPARED_AT_ONCE] == new[in_new : in_new + _COMPARED_AT_ONCE]:
            in_old += _COMPARED_AT_ONCE
            in_new += _COMPARED_AT_ONCE
            continue
        for _ in range(min(_COMPARED_AT_ONCE, len(old) - in_old, len(new) - in_new)):
            if old[in_old] == new[in_new]:
                in_old += 1
                in_new += 1
            elif old[in_old] < new[in_new]:
                lost.append(old[in_old])
                in_old += 1
            else:
                gained.append(new[in_new])
                in_new += 1
    return [*lost, *old[in_old:]], [*gained, *new[in_new:]]


class Affinity(Struct, frozen=True, gc=False):
    """A client address stays with its endpoint until `seconds` pass without a new connection from it.

    Outcomes of one family with the same `group` have the same endpoints, and share what they remember.
    """

    group: str
    seconds: int
    # Set on each port of a port range. The ports' endpoints differ only in their port numbers, so a backend should
    # remember just the endpoint's address, once for the whole range, under this name.
    range_group: str = ""


class Scheduler(StrEnum):
    """How a new connection gets its endpoint. Each follows the weights, and affinity comes before it."""

    RANDOM = "random"
    # Each frontend has its own round-robin position.
    ROUND_ROBIN = "round-robin"
    # These two hash the client's address, or its address and port. The result depends on the pool alone, and an
    # endpoint that leaves moves few clients of the others.
    SOURCE_HASH = "source-hash"
    FLOW_HASH = "flow-hash"
    LEAST_CONNECTIONS = "least-connections"


MOST_WEIGHT = 65535


class Hashing(Struct, frozen=True, gc=False):
    """All that a hash may depend on. Ports that have the same Pods have the same value, and so agree on each client."""

    # For each endpoint: the same Pod's endpoint for the Service's first port.
    names: tuple[Endpoint, ...]
    # For each endpoint: its weight within its group. There are none if all are equal.
    weights: tuple[int, ...] = ()
    # A split's percentages, also of groups that have no endpoint now...
    percentages: tuple[float, ...] = ()
    # ...and for each endpoint the place of its group among them. One past the last is the group of all the rest.
    groups: tuple[int, ...] = ()


class Forward(Struct, frozen=True, gc=False):
    """Send the connection to one of `endpoints`: sorted, never empty, and of the frontend's family.

    A connection whose source is the chosen endpoint (a hairpin) is masqueraded whatever `masquerade` says.
    """

    endpoints: tuple[Endpoint, ...]
    masquerade: bool = False
    affinity: Affinity | None = None
    # There is one for each endpoint, from 1 to MOST_WEIGHT, or none if all are equal or the backend supports none.
    weights: tuple[int, ...] = ()
    # One of the backend's `schedulers`. With None, the backend uses its default.
    scheduler: Scheduler | None = None
    # These have weight 0. They get no new connection, and their open ones must be left alone however long they last.
    drained: tuple[Endpoint, ...] = ()
    # The backend is to report how the endpoints answer SYNs and datagrams. Set only if the backend can.
    is_monitored: bool = False
    # Set for a scheduler that hashes.
    hashing: Hashing | None = None
    # The Service has so many frontends that they should share a table of weights or of a hash.
    shares_table: bool = False
    # Where round robin starts. The core leaves it None: it is for backends whose rules count afresh after a change.
    first_turn: Endpoint | None = None
    # A TCP connection that its endpoint refuses, or leaves unanswered, is to be retried on another of `endpoints`.
    retries: bool = False
    # Those of `endpoints` that have lately failed clients. Retries should avoid them.
    failing: tuple[Endpoint, ...] = ()
    # The backend is also to report TCP data that is not acknowledged, so that hung connections can be reset.
    monitors_data: bool = False

    def shares(self) -> dict[Endpoint, float]:
        """Each endpoint's share of new connections, from 0 to 1."""
        weights = self.weights or (1,) * len(self.endpoints)
        total = sum(weights)
        return {endpoint: weight / total for endpoint, weight in zip(self.endpoints, weights, strict=True)}


class Block(StrEnum):
    """For new connections only. REJECT answers TCP with a reset, and all else with ICMP port unreachable."""

    REJECT = "reject"
    DROP = "drop"


Outcome = Forward | Block


class FrontendKey(NamedTuple):
    address: str
    protocol: Protocol
    port: int

    @property
    def family(self) -> Family:
        return 6 if ":" in self.address else 4

    @property
    def is_node_port(self) -> bool:
        return self.address in ("0.0.0.0", "::")

    def as_node_port(self) -> "FrontendKey":
        """The key of the node port that has this family, protocol and port."""
        return FrontendKey(NODE_PORT_ADDRESS[self.family], self.protocol, self.port)

    def __str__(self) -> str:
        return f"{host_port(self.address, self.port)}/{self.protocol}"


_T = TypeVar("_T")


def match_frontend(by_key: Mapping[FrontendKey, _T], destination: FrontendKey, *, has_node_ports: bool) -> _T | None:
    """The entry of the frontend that a packet to `destination` belongs to.

    That is the frontend with its address or, if node ports answer on that address, the node port.
    """
    found = by_key.get(destination)
    return by_key.get(destination.as_node_port()) if found is None and has_node_ports else found


class PortRange(Struct, frozen=True, gc=False):
    """Each of its ports is a frontend, so a backend need not know of it."""

    first: int
    last: int
    # This one is in the Service's `spec.ports`.
    listed: int

    def __str__(self) -> str:
        return f"{self.first}-{self.last}"


class Frontend(Struct, frozen=True, gc=False):
    """One address, protocol and port, and what becomes of a new connection to it.

    A frontend with an address is matched before a node port. Pods and the node always get the same
    endpoints, or the same block: they can differ in masquerade alone. A reject is for all three origins.
    """

    key: FrontendKey
    kind: Kind
    service: str  # namespace/name
    port_name: str
    pod: Outcome
    node: Outcome
    outside: Outcome
    # Other sources are dropped, whatever their origin and outcome. None allows all; empty allows none.
    allowed_sources: tuple[Network, ...] | None = None
    # A UDP flow, or a TCP or SCTP handshake, may stay with any of these, even with one that gets no new flows.
    # They are sorted.
    serving: tuple[Endpoint, ...] = ()
    # For SCTP only: endpoints that no longer serve, but have not gone. An established association may stay with them.
    lingering: tuple[Endpoint, ...] = ()
    # For TCP only: connections to these addresses hang, and are to be reset. The core resets those that the kernel
    # translates. A backend must drop any state of its own that keeps them on their way.
    dead_addresses: tuple[str, ...] = ()
    port_range: PortRange | None = None

    @property
    def is_listed(self) -> bool:
        """Whether the Service lists this very port. That one stands for its range in reports."""
        return self.port_range is None or self.port_range.listed == self.key.port

    @property
    def label(self) -> str:
        """Its key as text, with the whole range in place of the port."""
        address, protocol, port = self.key
        return f"{host_port(address, port).rpartition(':')[0]}:{self.port_range or port}/{protocol}"

    def outcome(self, origin: Origin) -> Outcome:
        return self.pod if origin is Origin.POD else self.node if origin is Origin.NODE else self.outside


def one_for_each_range(frontends: Iterable[Frontend]) -> list[Frontend]:
    """Keep one frontend of each port range: its listed port or, if another Service has won that, the lowest."""
    plain = []
    of_range = dict[tuple[str, str], Frontend]()
    for frontend in frontends:
        if frontend.port_range is None:
            plain.append(frontend)
            continue
        known = of_range.setdefault((frontend.service, frontend.label), frontend)
        if (not frontend.is_listed, frontend.key) < (not known.is_listed, known.key):
            of_range[frontend.service, frontend.label] = frontend
    return [*plain, *of_range.values()]


class PodInterface(Struct, frozen=True):
    """Traffic that arrives on this interface, or on any whose name starts with `name`, is from a pod."""

    name: str  # letters, digits and "_.-" only
    is_prefix: bool


PodDetector = Network | PodInterface


class FamilyRules(Struct, frozen=True):
    """What holds for every frontend of one family."""

    # Without one, nothing has the pod origin.
    pod_detector: PodDetector | None = None
    # Node ports answer on host addresses inside these (None: on all), but never on loopback ones...
    node_port_ranges: tuple[Network, ...] | None = None
    # ...unless this is set, which it is only for a backend that offers it.
    loopback_node_ports: bool = False
    # New connections to an address in these that is no frontend's and no ClusterIP are dropped, unless it is
    # among `Ruleset.spared_addresses` or inside one of `HostFacts.routes`.
    service_cidrs: tuple[Network, ...] = ()
    # These host addresses are inside `node_port_ranges`, but in a VRF, where `fib` and `addrtype` do not see them.
    vrf_node_port_addresses: tuple[str, ...] = ()

    def has_node_ports_on(self, host_address: str) -> bool:
        address = ip_address(host_address)
        if address.is_loopback and not self.loopback_node_ports:
            return False
        return self.node_port_ranges is None or any(address in network for network in self.node_port_ranges)


class HostFacts(Struct, frozen=True):
    """What the core knows of the network namespace that it programs. It follows the kernel's notifications."""

    families: tuple[Family, ...] = FAMILIES
    # The IPv6 link-local ones are left out, and so are the Service addresses on kube-proxy's dummy device.
    addresses: frozenset[str] = frozenset()
    # The destinations of the routes, in any table, that are inside a ServiceCIDR and more specific.
    routes: frozenset[Network] = frozenset()
    # Those of the addresses that are in a VRF, each with the name of its VRF device.
    vrfs: Mapping[str, str] = {}


class Ruleset(Struct, frozen=True):
    """All that the kernel should hold. It has nothing of a family that is not in `families`.

    It never changes, so it can be kept, and read from any thread. Its frontends come in no particular order.
    """

    families: Mapping[Family, FamilyRules]
    frontends: Mapping[FrontendKey, Frontend]
    # TCP ports that the core listens on, for backends that open the host's firewall.
    health_check_ports: frozenset[int] = frozenset()
    # None in a plan that is made without a host, as by `render`.
    host: HostFacts | None = None
    # The ServiceCIDRs, also where the backend does not drop their unused addresses.
    service_ranges: tuple[Network, ...] = ()
    # These addresses in them belong to this host, to an API server, or to a Service of another proxy.
    spared_addresses: frozenset[str] = frozenset()

    def is_for_services(self, address: str) -> bool:
        """Whether the address is in a ServiceCIDR, and nobody else is known to use it."""
        parsed = ip_address(address)
        return (
            any(parsed in network for network in self.service_ranges)
            and address not in self.spared_addresses
            and not any(parsed in route for route in (self.host.routes if self.host else ()))
        )

    def node_port_addresses(self, family: Family) -> list[str]:
        """The host's addresses of this family on which node ports answer, in order."""
        rules = self.families.get(family)
        addresses = self.host.addresses if self.host else ()
        return sorted(
            address
            for address in addresses
            if rules and family_of(address) == family and rules.has_node_ports_on(address)
        )


class Change(NamedTuple):
    """One frontend, before and after. At most one side is None."""

    old: Frontend | None
    new: Frontend | None

    @property
    def key(self) -> FrontendKey:
        frontend = self.new or self.old
        assert frontend
        return frontend.key


class HealthCheck(Struct, frozen=True):
    """What a Service's `healthCheckNodePort` answers."""

    port: int
    service: str  # namespace/name
    # Distinct addresses of ready endpoints on this node, for each family that the Service has.
    local_endpoints: Mapping[Family, int]


class Problem(Struct, frozen=True, order=True, omit_defaults=True, rename="camel"):
    """A part of a Service that is not served, or not as it asks, and why."""

    service: str  # namespace/name
    kind: Literal["skipped", "conflict", "degraded", "ejected", "steered"]
    message: str
    # Whether this node's health checks caused it, rather than a mistake by the Service's owner.
    is_of_health: bool = False
    # Whether the owner may have intended it, as with a split for a canary that is scaled to zero.
    may_be_meant: bool = False
