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
    """The port ranges, by port name. One error voids them all, since half of a protocol's ports is of no use."""
    listed = {port.name: port for port in ports if port.name and port.port}
    ranges: dict[str, PortRange] = {}
    try:
        for item in items_of(text):
            name, found = _parse(item, listed)
            for other_name, other in ranges.items():
                is_alike = (listed[name].protocol or "TCP") == (listed[other_name].protocol or "TCP")
                if is_alike and found.first <= other.last and other.first <= found.last:
                    raise ValueError(f"{found} overlaps {other}")
            ranges[name] = found
            if sum(span.last - span.first + 1 for span in ranges.values()) > node.max_range_ports:
                raise ValueError(f"it has more than the {node.max_range_ports} ports that --max-range-ports allows")
    except ValueError as error:
        warnings.append(f"{_IGNORED}: {error}")
        return {}
    return ranges


def _parse(item: str, listed: Mapping[str, ServicePort]) -> tuple[str, PortRange]:
    parts = _RANGE.fullmatch(item)
    if not parts or not 0 < int(parts[2]) < int(parts[3]) < 65536:
        raise ValueError(f"{quoted(item)} is not PORT-NAME=FIRST-LAST, like rtp=10000-10999")
    name = parts[1]
    first = int(parts[2])
    last = int(parts[3])
    if name not in listed:
        meant = probably_meant(name, listed)
        raise ValueError(f"no port is named {quoted(name)}" + (f": did you mean {quoted(meant)}?" if meant else ""))
    if not first <= (number := listed[name].port or 0) <= last:
        raise ValueError(f"the port named {quoted(name)} is {number}, which is not in {first}-{last}")
    return name, PortRange(first, last, number)


def covers(kind: Kind, address: str, node: NodeView) -> bool:
    """Whether a range may apply here. It bypasses admission, and on a node's address could take the kubelet's port."""
    if kind is Kind.CLUSTER_IP:
        return True
    return kind is not Kind.NODE_PORT and any(ip_address(address) in network for network in node.port_range_addresses)


def expand(
    listed: Mapping[FrontendKey, Frontend], ranges: Mapping[str, PortRange], node: NodeView, warnings: list[str]
) -> dict[FrontendKey, Frontend]:
    """A port that the Service lists inside one of its ranges stays what it is."""
    frontends = dict(listed)
    for frontend in listed.values():
        if (span := ranges.get(frontend.port_name)) is None:
            continue
        if not covers(frontend.kind, frontend.key.address, node):
            if frontend.kind is not Kind.NODE_PORT:
                warnings.append(
                    f"{span} is not served on {frontend.key.address}, which is not in --port-range-addresses"
                )
        elif any(
            not 0 < end.port + edge - span.listed < 65536
            for end in frontend.serving
            for edge in (span.first, span.last)
        ):
            warnings.append(f"{span} is not served: from its target port, it would leave the range of ports")
        else:
            frontends[frontend.key] = ranged = _with_range(frontend, span)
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
    def outcome(listed: Outcome, offset: int) -> Outcome:
        if isinstance(listed, Block):
            return listed
        # The outcomes of one group must have the same endpoints.
        affinity = listed.affinity and replace(listed.affinity, group=f"{listed.affinity.group} {offset:+}")
        drained = endpoints(listed.drained, offset)
        return replace(listed, endpoints=endpoints(listed.endpoints, offset), drained=drained, affinity=affinity)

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
    listed = reasons[frontend.key._replace(port=frontend.port_range.listed)]
    offset = frontend.key.port - frontend.port_range.listed
    pools = {
        origin: replace(
            pool,
            endpoints=_moved(pool.endpoints, offset),
            drained=_moved(pool.drained, offset),
            ejected=_moved(pool.ejected, offset),
        )
        for origin, pool in listed.pools.items()
    }
    candidates = [
        replace(candidate, endpoint=_moved([candidate.endpoint], offset)[0]) for candidate in listed.candidates
    ]
    return Reasons(listed.policy, pools, candidates)


def _moved(endpoints: Iterable[Endpoint], offset: int) -> tuple[Endpoint, ...]:
    return tuple([Endpoint(endpoint.address, endpoint.port + offset) for endpoint in endpoints])
