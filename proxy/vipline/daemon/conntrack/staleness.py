"""Deciding which conntrack entries are stale. No I/O."""

from collections.abc import Collection, Iterator, Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from vipline.addresses import Family, family_of, unpack
from vipline.kernel.conntrack.entries import Route
from vipline.model import NODE_PORT_ADDRESS, Endpoint, FrontendKey, Protocol, Ruleset, lost_and_gained, match_frontend

# For each frontend, these are the endpoints that a flow to it may be going to.
FlowTargets = Mapping[FrontendKey, Collection[Endpoint]]


class ServingEndpoints(FlowTargets):
    """A ruleset seen as flow targets. Being a view, it costs a cluster's many TCP frontends no memory."""

    def __init__(self, ruleset: Ruleset, *, with_lingering: bool = False) -> None:
        self._frontends = ruleset.frontends
        self._with_lingering = with_lingering

    def __getitem__(self, key: FrontendKey) -> Collection[Endpoint]:
        frontend = self._frontends[key]
        return frontend.serving + frontend.lingering if self._with_lingering else frontend.serving

    def __iter__(self) -> Iterator[FrontendKey]:
        return iter(self._frontends)

    def __len__(self) -> int:
        return len(self._frontends)


@dataclass
class SweepScope:
    """The frontends, of one protocol and family, whose flows are to be checked. They may be live or deleted."""

    keys: set[FrontendKey] = field(default_factory=set)
    # Any rule may have been missing or overruled, so this adds every live frontend, and the whole of the ServiceCIDRs.
    everything: bool = False

    def __bool__(self) -> bool:
        return self.everything or bool(self.keys)

    def include(self, other: "SweepScope") -> None:
        self.keys |= other.keys
        self.everything |= other.everything


class HostAddresses(NamedTuple):
    """The host's addresses of one family, and which of them serve node ports."""

    present: Set[str] = frozenset()
    answering: Set[str] = frozenset()
    # Node ports answered on these at the last sweep, and no longer do.
    retired: Set[str] = frozenset()

    def updated(self, ruleset: Ruleset, family: Family) -> "HostAddresses":
        answering = frozenset(ruleset.node_port_addresses(family))
        return HostAddresses(
            ruleset.host.addresses if ruleset.host else frozenset(), answering, self.answering - answering
        )


def may_strand_flows(before: Collection[Endpoint] | None, after: Collection[Endpoint] | None) -> bool:
    """Whether a change of targets may leave stale flows. It cannot if the frontend had targets and keeps them all."""
    if not before or after is None:
        return True
    if isinstance(before, tuple) and isinstance(after, tuple):  # These are `Frontend.serving`, which is sorted.
        return bool(lost_and_gained(before, after)[0])
    return not set(after).issuperset(before)


class StalenessTest(NamedTuple):
    """Decides whether a flow is stale."""

    protocol: Protocol
    scope: SweepScope
    targets: FlowTargets
    host: HostAddresses
    ruleset: Ruleset
    # An untranslated flow to another port of one of these is stale too: a new one would be rejected.
    cluster_ips: Set[str] = frozenset()

    def is_stale(self, route: Route) -> bool:
        scope = self.scope
        host = self.host
        key = FrontendKey(unpack(route[0]), self.protocol, route[1])
        node_port = key.as_node_port()
        is_cluster_ip = key.address in self.cluster_ips
        if not (scope.everything or key in scope.keys or node_port in scope.keys or is_cluster_ip):
            return False

        target = Endpoint(unpack(route[2]), route[3])
        allowed = match_frontend(self.targets, key, has_node_ports=key.address in host.answering)
        if allowed is not None:
            return not self._is_among(target, allowed)

        # No frontend is there now, so only a translation that one of ours made is stale. The tuples tell
        # whether there is one: IPVS sets none of the entry's NAT flags.
        if target == Endpoint(key.address, key.port):
            return is_cluster_ip and key.address not in host.present
        if key in scope.keys or (scope.everything and self.ruleset.is_for_services(key.address)):
            return True
        if node_port not in scope.keys and node_port not in self.targets:
            return False
        if key.address in host.answering or key.address in host.retired:
            return True
        # An earlier run may have served node ports here. So may another program: the target tells which.
        return key.address in host.present and self._is_among(target, self.targets.get(node_port, ()))

    def _is_among(self, target: Endpoint, allowed: Collection[Endpoint]) -> bool:
        # As in a node port's key, the unspecified address stands for those of the host.
        on_any_address = Endpoint(NODE_PORT_ADDRESS[family_of(target.address)], target.port)
        return target in allowed or (on_any_address in allowed and target.address in self.host.present)
