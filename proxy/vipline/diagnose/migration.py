"""Which Services vipline would serve otherwise than kube-proxy does. docs/differences.md has the whole list."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from vipline.addresses import Family
from vipline.capabilities import Capabilities
from vipline.config.settings import Settings
from vipline.model import Block, Forward, Frontend, Kind, Origin, Ruleset
from vipline.tracker import Tracker
from vipline.tracker.inputs import all_inputs, load_inputs

# IPVS comes first, since that mode leaves iptables rules too.
KUBE_PROXY_MODES = "ipvs", "nftables", "iptables"


class Difference(Struct, frozen=True):
    text: str
    # Empty if the difference is not one of particular Services.
    services: list[str]


class _Rulesets(NamedTuple):
    kube_proxy_mode: str
    theirs: Ruleset
    ours: Ruleset


def differences(ours: Tracker, checked: Iterable[str], kube_proxy: Settings) -> list[Difference]:
    """`checked` names the Services whose endpoints we would probe."""
    theirs = Tracker(kube_proxy, _capabilities_of(kube_proxy.mode))
    load_inputs(theirs, all_inputs(ours))
    rulesets = _Rulesets(kube_proxy.mode, theirs.ruleset, ours.ruleset)
    services = defaultdict[str, set[str]](set)
    node_port_changes = {family: list(_node_port_changes(rulesets, family)) for family in rulesets.ours.families}
    for key, frontend in rulesets.ours.frontends.items():
        for text in [
            *_frontend_changes(rulesets, frontend),
            *(node_port_changes[key.family] if key.is_node_port else ()),
        ]:
            services[text].add(frontend.service)
    for service in checked:
        services["Endpoints that fail a health check of vipline's would be ejected"].add(service)
    for problem in ours.problems():
        services[f"{problem.kind.capitalize()}: {problem.message}"].add(problem.service)
    found = [Difference(text, sorted(names)) for text, names in sorted(services.items())]
    return found + [Difference(text, []) for text in _general_changes(rulesets)]


def _capabilities_of(mode: str) -> Capabilities:
    """Capabilities that make our policy decide as kube-proxy's mode does. The functions below cover the rest."""
    return Capabilities(
        node_ports_default_to_primary=mode == "nftables",
        offers_loopback_node_ports=mode == "iptables",
        drops_unused_service_addresses=mode == "nftables",
        supports_weights=False,
        schedulers=frozenset(),
        notices_unanswered=False,
    )


def _node_port_changes(rulesets: _Rulesets, family: Family) -> Iterator[str]:
    before = set(rulesets.theirs.node_port_addresses(family))
    after = set(rulesets.ours.node_port_addresses(family))
    if before - after:
        yield f"Node ports would no longer answer on {', '.join(sorted(before - after))}"
    if after - before:
        yield f"Node ports would also answer on {', '.join(sorted(after - before))}"


def _frontend_changes(rulesets: _Rulesets, frontend: Frontend) -> Iterator[str]:
    outcomes = frontend.pod, frontend.node, frontend.outside
    pools = [outcome for outcome in outcomes if isinstance(outcome, Forward)]
    if any(pool.weights or pool.drained or pool.scheduler for pool in pools):
        yield "Annotations that kube-proxy ignores would decide how connections are shared"
    if len({pool.affinity.group for pool in pools if pool.affinity}) > 1:
        yield "Affinity would be kept apart for the Local and the Cluster endpoints"
    if rulesets.kube_proxy_mode == "ipvs" and Block.DROP in outcomes:
        yield "A Local policy finds no endpoint here, and would drop where IPVS mode falls back to other nodes"
    before = rulesets.theirs.frontends.get(frontend.key)
    if before and _masqueraded(before) != _masqueraded(frontend):
        yield "A different set of connections would be masqueraded"


def _masqueraded(frontend: Frontend) -> set[Origin]:
    return {
        origin for origin in Origin if isinstance(outcome := frontend.outcome(origin), Forward) and outcome.masquerade
    }


def _general_changes(rulesets: _Rulesets) -> Iterator[str]:
    if rulesets.kube_proxy_mode != "nftables" and any(
        frontend.kind is Kind.CLUSTER_IP for frontend in rulesets.ours.frontends.values()
    ):
        yield "A connection to a port that a ClusterIP does not have would be rejected"
    before, after = (
        any(rules.service_cidrs for rules in ruleset.families.values()) for ruleset in (rulesets.theirs, rulesets.ours)
    )
    if before != after:
        yield f"A connection to an unused address of a ServiceCIDR would be {'dropped' if after else 'routed on'}"
