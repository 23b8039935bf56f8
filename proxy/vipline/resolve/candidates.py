"""The endpoints that a Service's slices offer, for each family and port."""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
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

# Of a Service with more than a few slices, this many are kept ready between changes.
FEW_SLICES, MAX_KEPT_SLICES = 4, 128
WeightIn = Callable[[Annotations], int | None]


class Candidate(Struct, frozen=True, gc=False):
    endpoint: Endpoint
    ready: bool
    serving: bool
    terminating: bool
    local: bool
    hints: Hints | None
    terminal: bool
    weight: int = DEFAULT_WEIGHT
    # Empty where the slice names no Pod.
    pod_name: str = ""
    node: str = ""
    hashed_as: Endpoint | None = None

    @property
    def is_draining(self) -> bool:
        return self.serving and self.terminating


_Offers = dict[PortKey, dict[tuple[str, int], Candidate]]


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
    slices: Sequence[EndpointSlice],
    node_name: str,
    pods: Mapping[Key, Pod],
    complaints: list[str],
    weight_in: WeightIn,
) -> dict[PortKey, list[Candidate]]:
    """Each list is sorted, with one candidate for an address and port."""
    found: _Offers = {}
    for piece in slices:
        annotations = piece.metadata.annotations
        weight = weight_in(annotations) if annotations else None
        weight = DEFAULT_WEIGHT if weight is None else weight
        if pods or len(slices) <= FEW_SLICES:
            _add_slice(found, piece, weight, node_name, complaints, pods, weight_in)
            continue
        offers, its_complaints = _kept_offers(_Same(piece), weight, node_name)
        complaints += its_complaints
        for port, offered in offers.items():
            known = found.setdefault(port, {})
            better = {
                it: known[it] for it in offered.keys() & known.keys() if _liveness(known[it]) > _liveness(offered[it])
            }
            known |= offered
            known |= better
    return {port: [candidates[key] for key in sorted(candidates)] for port, candidates in found.items()}


class _Same:
    """A slice as a key of a cache, which is equal only for the very same object."""

    def __init__(self, piece: EndpointSlice) -> None:
        self.piece = piece

    def __hash__(self) -> int:
        return id(self.piece)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.piece is self.piece


@lru_cache(MAX_KEPT_SLICES)
def _kept_offers(same: _Same, weight: int, node_name: str) -> tuple[_Offers, list[str]]:
    """Of a large Service, only the slice that has changed is read again. Sorted runs are quick to merge."""
    offers: _Offers = {}
    _add_slice(offers, same.piece, weight, node_name, complaints := list[str](), {}, lambda _: None)
    return {port: dict(sorted(offered.items())) for port, offered in offers.items()}, complaints


def _add_slice(
    found: _Offers,
    piece: EndpointSlice,
    slice_weight: int,
    node_name: str,
    complaints: list[str],
    pods: Mapping[Key, Pod],
    weight_in: WeightIn,
) -> None:
    family = ADDRESS_TYPES.get(piece.address_type)
    if family is None:
        if piece.address_type != "FQDN":
            complaints.append(f"EndpointSlice {piece.metadata.name}: addressType is not IPv4 or IPv6")
        return
    ports = [
        (port.port, found.setdefault((family, port.name or "", port.protocol or "TCP"), {}))
        for port in piece.ports or ()
        if port.port and 0 < port.port < 65536
    ]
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
            new = Candidate(endpoint, ready, serving, terminating, local, listed.hints, terminal, weight, name, node)
            old = candidates.setdefault((address, number), new)
            if old is not new and _liveness(new) > _liveness(old):
                candidates[address, number] = new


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
