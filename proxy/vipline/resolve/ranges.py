"""Port ranges: one listed port stands for many, each of which becomes an ordinary frontend."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from ipaddress import ip_address

from msgspec.structs import replace

from vipline.did_you_mean import probably_meant
from vipline.kube.objects import ServicePort
from vipline.model import Block, Endpoint, Frontend, FrontendKey, Kind, Outcome, PortRange
from vipline.resolve.annotations import items_of, quoted
from vipline.resolve.node import NodeView
from vipline.resolve.port import Reasons

_RANGE = re.compile(r"([^=\s]+)\s*=\s*([0-9]{1,5})\s*-\s*([0-9]{1,5})")
_IGNORED = "the annotation vipline/port-range is ignored"


def read_ranges(text: str, ports: Sequence[ServicePort], node: NodeView, warnings: list[str]) -> dict[str, PortRange]:
    """By the name of the port. One mistake voids them all, since half of a protocol's ports is of no use."""
    listed, ranges = {it.name: it for it in ports if it.name and it.port}, dict[str, PortRange]()
    try:
        for item in items_of(text):
            name, found = _parse(item, listed)
            for other_name, other in ranges.items():
                is_alike = (listed[name].protocol or "TCP") == (listed[other_name].protocol or "TCP")
                if is_alike and found.first <= other.last and other.first <= found.last:
                    raise ValueError(f"{found} overlaps {other}")
            ranges[name] = found
            if sum(it.last - it.first + 1 for it in ranges.values()) > node.max_range_ports:
                raise ValueError(f"it has more than the {node.max_range_ports} ports that --max-range-ports allows")
    except ValueError as error:
        warnings.append(f"{_IGNORED}: {error}")
        return {}
    return ranges


def _parse(item: str, listed: Mapping[str, ServicePort]) -> tuple[str, PortRange]:
    parts = _RANGE.fullmatch(item)
    if not parts or not 0 < int(parts[2]) < int(parts[3]) < 65536:
        raise ValueError(f"{quoted(item)} is not PORT-NAME=FIRST-LAST, like rtp=10000-10999")
    name, first, last = parts[1], int(parts[2]), int(parts[3])
    if name not in listed:
        meant = probably_meant(name, listed)
        raise ValueError(f"no port is named {quoted(name)}" + (f": did you mean {quoted(meant)}?" if meant else ""))
    if not first <= (number := listed[name].port or 0) <= last:
        raise ValueError(f"the port named {quoted(name)} is {number}, which is not in {first}-{last}")
    return name, PortRange(first, last, number)


def covers(kind: Kind, address: str, node: NodeView) -> bool:
    """A range escapes admission policies, and on a node's address it could take the kubelet's port."""
    if kind is Kind.CLUSTER_IP:
        return True
    return kind is not Kind.NODE_PORT and any(ip_address(address) in it for it in node.port_range_addresses)


def expand(
    listed: Mapping[FrontendKey, Frontend], ranges: Mapping[str, PortRange], node: NodeView, warnings: list[str]
) -> dict[FrontendKey, Frontend]:
    """A port that the Service lists inside one of its ranges stays what it is."""
    frontends = dict(listed)
    for it in listed.values():
        if (span := ranges.get(it.port_name)) is None:
            continue
        if not covers(it.kind, it.key.address, node):
            if it.kind is not Kind.NODE_PORT:
                warnings.append(f"{span} is not served on {it.key.address}, which is not in --port-range-addresses")
        elif any(
            not 0 < end.port + edge - span.listed < 65536 for end in it.serving for edge in (span.first, span.last)
        ):
            warnings.append(f"{span} is not served: from its target port, it would leave the range of ports")
        else:
            frontends[it.key] = ranged = _with_range(it, span)
            for shifted in _shifted(ranged, span):
                frontends.setdefault(shifted.key, shifted)
    return frontends


def _with_range(frontend: Frontend, span: PortRange) -> Frontend:
    def share_affinity(outcome: Outcome) -> Outcome:
        if isinstance(outcome, Block) or outcome.affinity is None:
            return outcome
        if len({endpoint.address for endpoint in outcome.endpoints}) < len(outcome.endpoints):
            return outcome  # An address alone cannot identify these endpoints.
        return replace(outcome, affinity=replace(outcome.affinity, range_group=f"{outcome.affinity.group} range"))

    return replace(
        frontend,
        pod=share_affinity(frontend.pod),
        node=share_affinity(frontend.node),
        outside=share_affinity(frontend.outside),
        port_range=span,
    )


def _shifted(frontend: Frontend, span: PortRange) -> Iterator[Frontend]:
    address, protocol, _ = frontend.key
    endpoints = cache(_moved)

    @cache
    def outcome(it: Outcome, offset: int) -> Outcome:
        if isinstance(it, Block):
            return it
        # The outcomes of one group must have the same endpoints.
        affinity = it.affinity and replace(it.affinity, group=f"{it.affinity.group} {offset:+}")
        drained = endpoints(it.drained, offset)
        return replace(it, endpoints=endpoints(it.endpoints, offset), drained=drained, affinity=affinity)

    for port in range(span.first, span.last + 1):
        offset = port - span.listed
        yield replace(
            frontend,
            key=FrontendKey(address, protocol, port),
            pod=outcome(frontend.pod, offset),
            node=outcome(frontend.node, offset),
            outside=outcome(frontend.outside, offset),
            serving=endpoints(frontend.serving, offset),
            lingering=endpoints(frontend.lingering, offset),
            port_range=span,
        )


def reasons_at(frontend: Frontend, reasons: Mapping[FrontendKey, Reasons]) -> Reasons:
    """`reasons` has only the listed ports."""
    if frontend.port_range is None or frontend.is_listed:
        return reasons[frontend.key]
    listed, offset = (
        reasons[frontend.key._replace(port=frontend.port_range.listed)],
        frontend.key.port - frontend.port_range.listed,
    )
    pools = {
        origin: replace(
            it,
            endpoints=_moved(it.endpoints, offset),
            drained=_moved(it.drained, offset),
            ejected=_moved(it.ejected, offset),
        )
        for origin, it in listed.pools.items()
    }
    candidates = [replace(it, endpoint=_moved([it.endpoint], offset)[0]) for it in listed.candidates]
    return Reasons(listed.policy, pools, candidates)


def _moved(endpoints: Iterable[Endpoint], offset: int) -> tuple[Endpoint, ...]:
    return tuple([Endpoint(it.address, it.port + offset) for it in endpoints])
