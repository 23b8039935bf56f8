"""The endpoints that a Service's slices offer, for each family and port."""

import sys
from collections.abc import Callable, Iterable, Mapping
from ipaddress import ip_address

from msgspec import Struct

from vipline.addresses import Family, parse_address
from vipline.kube.objects import Annotations, Conditions, EndpointSlice, Hints, Key, Pod, TargetRef
from vipline.model import Endpoint
from vipline.resolve.annotations import DEFAULT_WEIGHT

ADDRESS_TYPES: Mapping[str | None, Family] = {"IPv4": 4, "IPv6": 6}
# The family, the port's name, and its protocol as the API spells it.
PortKey = tuple[Family, str, str]

_NO_CONDITIONS = Conditions()
# A quick test that lets nearly every address pass without being parsed a second time.
_SUSPECT_PREFIXES = ("0.", "127.", "169.254.", "::", "fe")


class Candidate(Struct, frozen=True, gc=False):
    endpoint: Endpoint
    ready: bool
    serving: bool
    terminating: bool
    local: bool
    hints: Hints | None
    terminal: bool
    weight: int = DEFAULT_WEIGHT
    # It is empty where the slice names no Pod.
    pod_name: str = ""
    node: str = ""
    hashed_as: Endpoint | None = None

    @property
    def is_draining(self) -> bool:
        return self.serving and self.terminating


def is_terminal(pod: Pod) -> bool:
    return pod.status is not None and pod.status.phase in ("Failed", "Succeeded")


def pod_addresses(pod: Pod) -> list[str]:
    if pod.status is None:
        return []
    texts = [entry.ip for entry in pod.status.pod_ips or ()] or [pod.status.pod_ip]
    return [address for text in texts if text and (address := parse_address(text))]


def referenced_pod(reference: TargetRef | None, namespace: str) -> Key | None:
    if reference and reference.name and reference.kind in ("Pod", None):
        return reference.namespace or namespace, reference.name
    return None


def is_unroutable(address: str) -> bool:
    """The API refuses these for endpoints, so they can only come from a file."""
    if not address.startswith(_SUSPECT_PREFIXES):
        return False
    parsed = ip_address(address)
    return parsed.is_unspecified or parsed.is_loopback or parsed.is_link_local


def gather(
    slices: Iterable[EndpointSlice],
    node_name: str,
    pods: Mapping[Key, Pod],
    complaints: list[str],
    weight_in: Callable[[Annotations], int | None],
) -> dict[PortKey, list[Candidate]]:
    """Each list is sorted, with one candidate for an address and port."""
    found: dict[PortKey, dict[tuple[str, int], Candidate]] = {}
    for piece in slices:
        family = ADDRESS_TYPES.get(piece.address_type)
        if family is None:
            if piece.address_type != "FQDN":
                complaints.append(f"EndpointSlice {piece.metadata.name}: addressType is not IPv4 or IPv6")
            continue
        ports = [
            (port.port, found.setdefault((family, port.name or "", port.protocol or "TCP"), {}))
            for port in piece.ports or ()
            if port.port and 0 < port.port < 65536
        ]
        annotations = piece.metadata.annotations
        slice_weight = weight_in(annotations) if annotations else None
        slice_weight = DEFAULT_WEIGHT if slice_weight is None else slice_weight
        for listed in piece.endpoints or ():
            if not listed.addresses:
                continue
            address = parse_address(listed.addresses[0])
            if address is None or (":" in address) != (family == 6) or is_unroutable(address):
                complaints.append(f"endpoint {listed.addresses[0]!r} is not a usable IPv{family} address")
                continue
            reference, weight, terminal = listed.target_ref, slice_weight, False
            if pods and (pod := _named_pod(reference, piece, address, pods)):
                own_weight = weight_in(pod.metadata.annotations) if pod.metadata.annotations else None
                weight, terminal = weight if own_weight is None else own_weight, is_terminal(pod)
            name, node = (reference and reference.name) or "", sys.intern(listed.node_name or "")
            conditions = listed.conditions or _NO_CONDITIONS
            ready = conditions.ready is not False and not terminal
            serving = conditions.serving is not False and not terminal
            terminating, local = bool(conditions.terminating), listed.node_name == node_name
            for number, candidates in ports:
                endpoint = Endpoint(address, number)
                new = Candidate(
                    endpoint, ready, serving, terminating, local, listed.hints, terminal, weight, name, node
                )
                old = candidates.setdefault((address, number), new)
                if old is not new and _liveness(new) > _liveness(old):
                    candidates[address, number] = new
    return {port: [candidates[key] for key in sorted(candidates)] for port, candidates in found.items()}


def _liveness(candidate: Candidate) -> tuple[int | str, ...]:
    """Every field counts in the end, so that the order of two copies never does."""
    return (
        candidate.ready,
        candidate.is_draining,
        candidate.serving,
        not candidate.terminating,
        candidate.local,
        not candidate.terminal,
        repr(candidate.hints),
        -candidate.weight,  # A copy that is being drained wins.
        candidate.pod_name,
        candidate.node,
    )


def _named_pod(reference: TargetRef | None, piece: EndpointSlice, address: str, pods: Mapping[Key, Pod]) -> Pod | None:
    key = referenced_pod(reference, piece.metadata.namespace or "default")
    pod = pods.get(key) if key else None
    if reference is None or pod is None:
        return None
    # The slice may be ahead of us, and mean a new Pod of the same name.
    if reference.uid and pod.metadata.uid:
        return pod if reference.uid == pod.metadata.uid else None
    addresses = pod_addresses(pod)
    return pod if not addresses or address in addresses else None
