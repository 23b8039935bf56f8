"""Which UDP flows are stale. No I/O."""

from collections.abc import Callable, Collection, Iterable, Mapping, Set
from typing import NamedTuple

from vipline.addresses import family_of, unpack
from vipline.conntrack.table import Route
from vipline.model import NODE_PORT_ADDRESS, Change, Endpoint, FamilyRules, Frontend, FrontendKey

FlowTargets = Callable[[Frontend], Collection[Endpoint]]


class HostAddresses(NamedTuple):
    """The addresses of one family, as node ports see them."""

    present: Set[str] = frozenset()
    answering: Set[str] = frozenset()
    # Node ports answered on these at the last look, and no longer do.
    retired: Set[str] = frozenset()

    def updated(self, present: Iterable[str], rules: FamilyRules | None) -> "HostAddresses":
        present = frozenset(present)
        answering = {address for address in present if rules is not None and rules.has_node_ports_on(address)}
        return HostAddresses(present, answering, self.answering - answering)


def may_strand_flows(change: Change, flow_targets: FlowTargets) -> bool:
    """Only a frontend that had targets, and keeps them all, is sure to have no stale flow."""
    if change.old is None or change.new is None:
        return True
    before = set(flow_targets(change.old))
    return not before or not before.issubset(flow_targets(change.new))


class Judge:
    """Decides about the flows to `suspects`, which are live if they are in `frontends`, and else deleted."""

    def __init__(
        self,
        suspects: Set[FrontendKey],
        frontends: Mapping[FrontendKey, Frontend],
        host: HostAddresses,
        flow_targets: FlowTargets,
    ) -> None:
        self._suspects = suspects
        self._frontends = frontends
        self._host = host
        self._flow_targets = flow_targets
        self._targets: dict[FrontendKey, tuple[Frontend, frozenset[Endpoint]]] = {}

    def is_stale(self, route: Route) -> bool:
        address, port = unpack(route[0]), route[1]
        key = FrontendKey(address, "udp", port)
        node_port_key = FrontendKey(NODE_PORT_ADDRESS[key.family], "udp", port)
        if key not in self._suspects and node_port_key not in self._suspects:
            return False

        target = Endpoint(unpack(route[2]), route[3])
        node_port = self._frontends.get(node_port_key)
        frontend = self._frontends.get(key) or (node_port if address in self._host.answering else None)
        if frontend:
            return not self._allows(frontend, target)

        # No frontend is there now, so only a translation that one of ours made is stale. The tuples tell
        # whether there is one: IPVS sets none of the entry's NAT flags.
        if target == Endpoint(address, port):
            return False
        if key in self._suspects or address in self._host.answering or address in self._host.retired:
            return True
        # An earlier run may have served node ports here. So may another program: the target tells which.
        return node_port is not None and address in self._host.present and self._allows(node_port, target)

    def _allows(self, frontend: Frontend, target: Endpoint) -> bool:
        known = self._targets.get(frontend.key)
        if known is None or known[0] is not frontend:
            known = self._targets[frontend.key] = frontend, frozenset(self._flow_targets(frontend))
        if target in known[1]:
            return True
        # As in a node port's key, the unspecified address stands for those of the host.
        on_any_address = Endpoint(NODE_PORT_ADDRESS[family_of(target.address)], target.port)
        return on_any_address in known[1] and target.address in self._host.present
