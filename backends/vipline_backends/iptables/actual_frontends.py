"""Reading frontends back from our chains, so that `diff` can say what a plan changes for clients."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from vipline.addresses import Family, parse_address, parse_network
from vipline.model import MOST_WEIGHT, Block, Endpoint, Frontend, FrontendKey, Kind, Outcome
from vipline_backends.iptables.fixed import OTHER_PORTS
from vipline_backends.iptables.frontends import own_chain
from vipline_backends.iptables.syntax import NAT, ChainId, Chains, frontend_of, owners, target_of
from vipline_backends.iptables.tree import ADDRESSES, NODE_PORTS
from vipline_backends.kit.rules import actual_pool

_FROM_OUTSIDE = "! --src-type LOCAL"
_DESTINATION = re.compile(r"--to-destination \[?([0-9a-f:.]+?)\]?:([0-9]+)$")
_CHANCE = re.compile(r"--probability ([0-9.]+)|--every ([1-9][0-9]*)")
_SOURCE = re.compile(r"^-s (\S+)")
_ADDRESS = re.compile(r"-d ([^/ ]+)")


def actual_frontends(family: Family, chains: Chains) -> Iterator[Frontend]:
    rules_of: dict[tuple[FrontendKey, str], list[str]] = defaultdict(list)
    cluster_ips = set()
    for chain, rules in sorted(chains.items()):
        for rule, service in (
            zip(rules, owners(rules), strict=True) if chain.name.startswith((ADDRESSES, NODE_PORTS)) else ()
        ):
            if service and (key := frontend_of(rule, family)):
                rules_of[key, service].append(rule)
            elif target_of(rule) == OTHER_PORTS and (address := _ADDRESS.search(rule)):
                cluster_ips.add(address[1])
    for (key, service), listed in rules_of.items():
        own_chains = dict.fromkeys(name for rule in listed if "-SVC-" in (name := target_of(rule)))
        steps = [*listed, *(rule for name in own_chains for rule in chains.get(ChainId(NAT, name), ()))]
        block = Block.REJECT if any("-j REJECT" in rule for rule in listed) else Block.DROP
        internal: Outcome = actual_pool(_shares(rule for rule in steps if _FROM_OUTSIDE not in rule)) or block
        drops = [_FROM_OUTSIDE in rule for rule in listed if target_of(rule) == "DROP"]
        outside = (
            Block.DROP
            if any(drops)
            else actual_pool(_shares(rule for rule in steps if _FROM_OUTSIDE in rule)) or internal
        )
        # Where not every packet is dropped, a last rule that drops the rest belongs to source ranges.
        ranges = (parse_network(found[1]) for rule in listed if (found := _SOURCE.match(rule)))
        allowed = tuple(dict.fromkeys(filter(None, ranges))) if False in drops and internal is not Block.DROP else None
        kind = (
            Kind.NODE_PORT if key.is_node_port else Kind.CLUSTER_IP if key.address in cluster_ips else Kind.EXTERNAL_IP
        )
        yield Frontend(key, kind, service, "", internal, internal, outside, allowed)


def first_turn(chains: Chains, frontend: Frontend, is_outside: bool) -> Endpoint | None:
    rules = chains.get(ChainId(NAT, own_chain(frontend.key)), ())
    return next(iter(_shares(rule for rule in rules if (_FROM_OUTSIDE in rule) == is_outside)), None)


def _shares(rules: Iterable[str]) -> Counter[Endpoint]:
    """Each rule takes its share of the packets that those before it have left."""
    shares = Counter[Endpoint]()
    left = float(MOST_WEIGHT)
    for rule in rules:
        destination = _DESTINATION.search(rule)
        chance = _CHANCE.search(rule)
        if destination and "--update" not in rule and (address := parse_address(destination[1])):
            taken = left if not chance else left * float(chance[1]) if chance[1] else left / int(chance[2])
            shares[Endpoint(address, int(destination[2]))] += max(1, round(taken))
            left -= taken
    return shares
