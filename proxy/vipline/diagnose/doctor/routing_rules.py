"""Routing rules (`ip rule`) that drop Pods' packets to endpoints, and spare the node's own."""

import shlex
import socket
from collections import defaultdict
from ipaddress import ip_address, ip_network
from typing import Any, NamedTuple

from vipline.addresses import Family, Network, family_of
from vipline.diagnose.doctor.context import Context
from vipline.diagnose.doctor.network import interface_setting
from vipline.diagnose.doctor.probes import Target
from vipline.kernel.routing import DOMAINS
from vipline.report.diagnosis import Finding, Results
from vipline.wording import some

# FR_ACT_*, as `ip rule` spells them.
_BLOCKING_ACTIONS = {6: "blackhole", 7: "unreachable", 8: "prohibit"}
_FR_ACT_TO_TBL = 1
_FIB_RULE_INVERT = 0x2
# Each lookup through pyroute2 takes about half a millisecond.
_MAX_LOOKUPS = 2000


class _RoutingRule(NamedTuple):
    priority: int
    source: Network | None
    destination: Network | None
    interface: str | None
    action: str

    def matches_client(self, address: str, interface: str) -> bool:
        return (not self.source or ip_address(address) in self.source) and self.interface in (None, interface)

    def matches_endpoint(self, address: str) -> bool:
        return not self.destination or ip_address(address) in self.destination

    def __str__(self) -> str:
        selectors = {"from": self.source or "all", "to": self.destination, "iif": self.interface}
        words = (f"{name} {value}" for name, value in selectors.items() if value)
        return " ".join([f"priority {self.priority}", *words, self.action])


def check_routing_rules(context: Context) -> Results:
    """The rules only suggest what to try. The kernel's own route lookup decides."""
    if context.path.kind != "forwarded" or not context.serves_others:
        return
    from pyroute2 import IPRoute

    with IPRoute(groups=0) as iproute:
        for family in context.families:
            rules = list(filter(None, map(_parse, iproute.get_rules(family=DOMAINS[family]))))
            for rule, (clients, targets) in _dropping_rules(context, iproute, family, rules).items():
                yield _finding(context, family, rule, clients, targets)


def _parse(message: Any) -> _RoutingRule | None:
    """None for a rule that treats Pods like the node, or that has a selector which we do not evaluate."""

    def network(name: str, length: str) -> Network | None:
        return ip_network((message.get(name), message[length]), strict=False) if message[length] else None

    source = network("src", "src_len")
    interface = message.get("iifname")
    if not (source or interface) or message.get("fwmark") or message["flags"] & _FIB_RULE_INVERT:
        return None
    is_lookup = message["action"] == _FR_ACT_TO_TBL
    action = f"lookup {message.get_attr('FRA_TABLE')}" if is_lookup else _BLOCKING_ACTIONS.get(message["action"])
    if action is None:
        return None
    return _RoutingRule(message.get("priority") or 0, source, network("dst", "dst_len"), interface, action)


def _local_clients(context: Context, family: Family, rules: list[_RoutingRule]) -> dict[str, str]:
    """Addresses of this node's Pods, each with its interface. A rule may name a Pod that is no route's example."""
    addresses = [pod.address for pod in context.pods]
    addresses += (str(rule.source[0]) for rule in rules if rule.source and rule.source.num_addresses == 1)
    clients = {}
    for address in filter(None, addresses):
        route = context.router.towards(address)
        # `check_forwarding` reports an interface that forwards nothing.
        is_forwarded = route and interface_setting(route.interface, "forwarding") != 0
        if route and route.is_on_link and is_forwarded and family_of(address) == family:
            clients[address] = route.interface
    return clients


def _dropping_rules(
    context: Context, iproute: Any, family: Family, rules: list[_RoutingRule]
) -> dict[_RoutingRule, tuple[set[str], set[Target]]]:
    found: dict[_RoutingRule, tuple[set[str], set[Target]]] = defaultdict(lambda: (set(), set()))
    targets = [
        target
        for target in (context.endpoints if rules else ())
        if family_of(target[0].address) == family and context.router.towards(target[0].address)
    ]
    lookups = 0
    for client, interface in _local_clients(context, family, rules).items() if rules else ():
        candidates = [rule for rule in rules if rule.matches_client(client, interface)]
        # A lookup that finds no route goes on to the next rule, so blame a blocking action first.
        candidates.sort(key=lambda rule: (rule.action.startswith("lookup"), rule.priority))
        for target in targets if candidates else ():
            address = target[0].address
            rule = next((candidate for candidate in candidates if candidate.matches_endpoint(address)), None)
            if rule and lookups < _MAX_LOOKUPS and address != client:
                lookups += 1
                if not _is_routed(iproute, client, interface, address):
                    found[rule][0].add(client)
                    found[rule][1].add(target)
    return found


def _is_routed(iproute: Any, client: str, interface: str, address: str) -> bool:
    from pyroute2 import NetlinkError

    length = ip_address(client).max_prefixlen
    try:
        iproute.route("get", dst=address, src=client, src_len=length, iif=socket.if_nametoindex(interface))
    except NetlinkError:
        return False
    return True


def _finding(context: Context, family: Family, rule: _RoutingRule, clients: set[str], targets: set[Target]) -> Finding:
    places = {
        context.names_of(min(context.endpoints[target]), target[0]).node or target[0].address for target in targets
    }
    client = min(clients)
    address = min(targets)[0].address
    route = context.router.towards(client)
    ip = "ip" if family == 4 else "ip -6"
    return Finding(
        "routing-rule",
        f"A routing rule drops Pods' packets to the endpoints on {some(sorted(places))}",
        [
            f"Rule: {rule}",
            f"`{ip} route get {address} from {client} iif {route and route.interface}` fails. The node's own works.",
        ],
        f"{ip} rule delete {shlex.join(str(rule).split())}",
        sorted({service for target in targets for service in context.endpoints[target]}),
        clients=[str(rule.source)] if rule.source else sorted(clients),
    )
