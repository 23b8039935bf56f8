"""One frontend's rules.

The nat table cannot drop or reject. It leaves such a packet untranslated, so that other programs' nat rules still
see it, and the filter table stops it if none of them takes it.

The filter table also sees a connection whose endpoint is the frontend's own address and port, since the kernel does
not count that as DNAT. So its rules match just the packets to be blocked, and not all that reach them.
"""

import base64
import hashlib
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from vipline.addresses import Family
from vipline.backend import Action
from vipline.model import (
    Block,
    Endpoint,
    FamilyRules,
    Forward,
    Frontend,
    FrontendKey,
    Kind,
    Origin,
    Outcome,
    PodInterface,
    Scheduler,
)
from vipline_backends.iptables.fixed import OTHER_PORTS, RuleOptions
from vipline_backends.iptables.syntax import (
    PREFIX,
    Rules,
    address_bits,
    cidr,
    comment,
    every,
    probability,
    reject,
    set_mark,
    whole_address_mask,
    words,
)
from vipline_backends.kit.rules import masquerade_flags, masquerade_tests, outside_differs
from vipline_backends.kit.slots import pool_slots, slots

# A frontend with more endpoints gets a chain of its own, or it would slow the lookups of the leaf's other frontends.
_MAX_ENDPOINTS_IN_LEAF = 8
# The start of the names of the chains that belong to one frontend.
OWN_CHAINS = f"{PREFIX}SVC-"
_RETURN = "-j RETURN"
_DROP = "-j DROP"
_COUNTER_SUFFIXES: Mapping[Action, str] = {"forward": "FWD", "reject": "REJ", "drop": "DRP"}


class FrontendRules(NamedTuple):
    # These two go in the frontend's leaf of each table.
    nat: Rules
    filter: Rules
    # If a packet can leave the leaf untranslated, this rule keeps it from a node port that has the same number.
    skip_node_port: str = ""
    # The frontend's own chain in the nat table, if it needs one.
    chain_name: str = ""
    chain: Rules = ()


class _Rule(NamedTuple):
    """iptables-save prints `source`, the destination, `interface`, the port, `matches` and `action`, in that order."""

    action: str
    source: str = ""
    interface: str = ""
    matches: str = ""


def _digest(text: str) -> str:
    return base64.b32encode(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:10]).decode()


def counting_chains(key: FrontendKey) -> dict[Action, str]:
    """The name of the counting chain for each action. A chain's name has 28 characters at most."""
    digest = _digest(str(key))[:12]
    return {action: f"{OWN_CHAINS}{digest}-{suffix}" for action, suffix in _COUNTER_SUFFIXES.items()}


class Translator:
    def __init__(self, family: Family, family_rules: FamilyRules, options: RuleOptions) -> None:
        self._family = family
        self._detector = family_rules.pod_detector
        self._mark = set_mark(options.masquerade_mark)
        self._counts = options.counts_connections
        self._host_length = address_bits(family)
        self._whole_address = whole_address_mask(family)

    def close_other_ports(self, cluster_ip: str, service: str) -> str:
        return f"-d {cluster_ip}/{self._host_length} {comment(service)} -g {OTHER_PORTS}"

    def translate(self, frontend: Frontend) -> FrontendRules:
        key = frontend.key
        internal = frontend.pod
        differs = outside_differs(frontend)
        destination = "" if key.is_node_port else f"-d {key.address}/{self._host_length}"
        port = f"-p {key.protocol} -m {key.protocol} --dport {key.port}"
        service_comment = comment(frontend.service)
        # A packet that matches one of these tests is from an allowed source.
        allowed = (
            [""]
            if frontend.allowed_sources is None
            else [f"-s {cidr(network)}" for network in frontend.allowed_sources]
        )

        def format_rules(rules: list[_Rule], destination: str = destination, port: str = port) -> Rules:
            return tuple(
                words(
                    rule.source,
                    destination,
                    rule.interface,
                    port,
                    "" if index else service_comment,
                    rule.matches,
                    rule.action,
                )
                for index, rule in enumerate(rules)
            )

        blocks = format_rules(list(self._filter_steps(frontend, allowed)))
        skip_node_port = format_rules([_Rule(_RETURN)])[0] if blocks and destination else ""
        steps = list(self._nat_steps(frontend, differs))
        if not steps:
            return FrontendRules((), blocks, skip_node_port)
        # `nft.encode` relies on a DNAT rule that names its destination being a ClusterIP's.
        is_external = frontend.kind in (Kind.EXTERNAL_IP, Kind.LOAD_BALANCER)
        if _fits_in_leaf(internal) and not differs and not is_external and frontend.allowed_sources is None:
            return FrontendRules(format_rules(steps), blocks, skip_node_port)
        name = own_chain(key)
        entries = [_Rule(f"-g {name}", source) for source in allowed]
        if self._counts and frontend.allowed_sources is not None:
            entries.append(_count(key, Block.DROP))
        return FrontendRules(
            format_rules(entries), blocks, skip_node_port, name, format_rules(steps, "", f"-p {key.protocol}")
        )

    def _filter_steps(self, frontend: Frontend, allowed: list[str]) -> Iterator[_Rule]:
        if frontend.pod is Block.DROP:
            yield _Rule(_DROP)
            return
        if frontend.outside is Block.DROP:
            yield _Rule(_DROP, *self._origin_test((Origin.OUTSIDE,)))
        if frontend.pod is Block.REJECT:
            yield from (_Rule(reject(self._family, frontend.key.protocol), source) for source in allowed)
        elif frontend.allowed_sources is not None or _is_its_own_endpoint(frontend):
            yield from (_Rule(_RETURN, source) for source in allowed)
        if frontend.allowed_sources is not None:
            yield _Rule(_DROP)

    def _nat_steps(self, frontend: Frontend, differs: bool) -> Iterator[_Rule]:
        for origins in masquerade_tests(*masquerade_flags(frontend), detects_pods=self._detector is not None):
            yield _Rule(self._mark, *self._origin_test(origins))
        if differs and self._counts:
            yield _count(frontend.key, frontend.outside, *self._origin_test((Origin.OUTSIDE,)))
        if differs and isinstance(frontend.outside, Forward):
            yield from self._pick(frontend.outside, *self._origin_test((Origin.OUTSIDE,)))
        elif differs:
            yield _Rule(_RETURN, *self._origin_test((Origin.OUTSIDE,)))
        if self._counts:
            yield _count(frontend.key, frontend.pod)
        if isinstance(frontend.pod, Forward):
            yield from self._pick(frontend.pod, "", "", "")

    def _origin_test(self, origins: tuple[Origin, ...]) -> tuple[str, str, str]:
        """The source, interface and matches of a rule for one of the groups of `masquerade_tests`."""
        if len(origins) == len(Origin):
            return "", "", ""
        negation = "" if Origin.POD in origins else "! "
        detector = self._detector
        local = {(Origin.NODE,): "-m addrtype --src-type LOCAL", (Origin.OUTSIDE,): "-m addrtype ! --src-type LOCAL"}
        matches = local.get(origins[:1], "") if len(origins) == 1 else ""
        if isinstance(detector, PodInterface):
            return "", f"{negation}-i {detector.name}{'+' if detector.is_prefix else ''}", matches
        return f"{negation}-s {cidr(detector)}" if detector else "", "", matches

    def _pick(self, pool: Forward, source: str, interface: str, test: str) -> Iterator[_Rule]:
        """The rules that choose an endpoint: the one that remembers the client, or else the scheduler's."""
        if pool.affinity:
            for endpoint in pool.endpoints:
                recall = self._recent(pool, endpoint, f"--update --seconds {pool.affinity.seconds} --reap")
                yield _Rule(f"-j DNAT --to-destination {endpoint}", source, interface, words(test, recall))
        for endpoint, share in _shares(pool):
            matches = words(test, share, self._recent(pool, endpoint, "--set"))
            yield _Rule(f"-j DNAT --to-destination {endpoint}", source, interface, matches)

    def _recent(self, pool: Forward, endpoint: Endpoint, verb: str) -> str:
        """The xt_recent match for affinity. A list lives only while a rule names it, so its name must be stable."""
        if not pool.affinity:
            return ""
        group = pool.affinity.group
        range_group = pool.affinity.range_group
        name = PREFIX + _digest(f"{range_group} {endpoint.address}" if range_group else f"{group} {endpoint}")
        return f"-m recent {verb} --name {name} --mask {self._whole_address} --rsource"


def own_chain(key: FrontendKey) -> str:
    return f"{OWN_CHAINS}{_digest(str(key))}"


def _fits_in_leaf(outcome: Outcome) -> bool:
    """Whether the rules can share a leaf chain. Round robin cannot: any change to the leaf would reset its counters."""
    return (
        isinstance(outcome, Forward)
        and len(outcome.endpoints) <= _MAX_ENDPOINTS_IN_LEAF
        and not outcome.affinity
        and outcome.scheduler is not Scheduler.ROUND_ROBIN
    )


def _count(key: FrontendKey, outcome: Outcome, *origin_test: str) -> _Rule:
    action: Action = "forward" if isinstance(outcome, Forward) else "reject" if outcome is Block.REJECT else "drop"
    return _Rule(f"-j {counting_chains(key)[action]}", *origin_test)


def _shares(pool: Forward) -> list[tuple[Endpoint, str]]:
    """The endpoint of each rule, and the match that gives it its share of the packets that earlier rules have left."""
    if pool.scheduler is Scheduler.ROUND_ROBIN:
        order = pool_slots(pool)
        return [(endpoint, _first_of(len(order) - place)) for place, endpoint in enumerate(order)]
    weights = dict(zip(pool.endpoints, pool.weights, strict=False))
    shares = []
    total = 0
    for endpoint in slots(pool.endpoints):
        weight = weights.get(endpoint, 1)
        total += weight
        shares.append((endpoint, _chance(weight, total)))
    # The rules go from the last slot down, so that a rule's chance does not depend on how many there are.
    return shares[::-1]


def _is_its_own_endpoint(frontend: Frontend) -> bool:
    def includes(outcome: Outcome, endpoint: Endpoint) -> bool:
        return isinstance(outcome, Forward) and endpoint in outcome.endpoints

    itself = Endpoint(frontend.key.address, frontend.key.port)
    return includes(frontend.pod, itself) or includes(frontend.outside, itself)


@lru_cache(256)
def _chance(weight: int, total: int) -> str:
    return f"-m statistic {probability(weight / total)}" if weight < total else ""


def _first_of(count: int) -> str:
    return f"-m statistic {every(count)}" if count > 1 else ""
