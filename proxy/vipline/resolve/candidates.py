"""The endpoints that a Service's slices offer, for each family and port."""

import sys
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from ipaddress import ip_address
from operator import attrgetter

from msgspec import Struct

from vipline.addresses import Family, parse_address
from vipline.kube.objects import Annotations, Conditions, EndpointSlice, Hints, Key, Pod, TargetRef
from vipline.model import Endpoint
from vipline.resolve.annotations import DEFAULT_WEIGHT

ADDRESS_TYPES: Mapping[str | None, Family] = {"IPv4": 4, "IPv6": 6}
# The family, the port's name, and its protocol as the API spells it.
PortKey = tuple[Family, str, str]

_NO_CONDITIONS = Conditions()
_ENDPOINT_OF = attrgetter("endpoint")
# A quick test that lets nearly every address pass without being parsed a second time.
_SUSPECT_PREFIXES = ("0.", "127.", "169.254.", "::", "fe")

# The slices of a Service that has more than FEW_SLICES are cached between changes.
FEW_SLICES = 4
MAX_CACHED_SLICES = 128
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


_CandidatesByPort = dict[PortKey, dict[tuple[str, int], Candidate]]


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
    """The API refuses such endpoint addresses, so they can only come from a file."""
    if not address.startswith(_SUSPECT_PREFIXES):
        return False
    parsed = ip_address(address)
    return parsed.is_unspecified or parsed.is_loopback or parsed.is_link_local


def gather(
    slices: Sequence[EndpointSlice],
    node_name: str,
    pods: Mapping[Key, Pod],
    errors: list[str],
    weight_in: WeightIn,
) -> dict[PortKey, list[Candidate]]:
    """Each list is sorted, with one candidate for an address and port."""
    weights = []
    for endpoint_slice in slices:
        annotations = endpoint_slice.metadata.annotations
        weight = weight_in(annotations) if annotations else None
        weights.append(DEFAULT_WEIGHT if weight is None else weight)
    if len(slices) > FEW_SLICES and not pods:
        return _gather_many(slices, weights, node_name, errors)
    found: _CandidatesByPort = {}
    for endpoint_slice, weight in zip(slices, weights, strict=True):
        _add_slice(found, endpoint_slice, weight, node_name, errors, pods, weight_in)
    return {port: [candidates[key] for key in sorted(candidates)] for port, candidates in found.items()}


class _ReadSlice(Struct):
    endpoint_slice: EndpointSlice
    weight: int
    offers: _CandidatesByPort
    errors: list[str]


class _MergedSlices:
    """The candidates of many slices, kept in order, so that a change costs only the slice that has changed."""

    def __init__(self) -> None:
        self.slices: dict[Hashable, _ReadSlice] = {}
        # An endpoint that several slices list has a copy for each. `_spare_copies` counts those beyond the first.
        self._copies: dict[PortKey, list[Candidate]] = {}
        self._spare_copies = 0

    def update(self, slices: Sequence[EndpointSlice], weights: list[int], node_name: str) -> None:
        before = self.slices
        self.slices = {}
        for position, (endpoint_slice, weight) in enumerate(zip(slices, weights, strict=True)):
            # Slices that are derived from Endpoints may share a name.
            name = position if endpoint_slice.metadata.name in self.slices else endpoint_slice.metadata.name
            read = old = before.pop(name, None)
            if not read or (read.endpoint_slice, read.weight) != (endpoint_slice, weight):
                read = _ReadSlice(endpoint_slice, weight, {}, [])
                _add_slice(read.offers, endpoint_slice, weight, node_name, read.errors, {}, lambda _: None)
                self._replace(old.offers if old else {}, read.offers)
            read.endpoint_slice = endpoint_slice
            self.slices[name] = read
        for old in before.values():
            self._replace(old.offers, {})

    def _replace(self, old: _CandidatesByPort, new: _CandidatesByPort) -> None:
        for port in old.keys() | new.keys():
            copies = self._copies.setdefault(port, [])
            was = old.get(port, {})
            now = new.get(port, {})
            for key, candidate in was.items():
                if now.get(key) == candidate:
                    now[key] = candidate
                    continue
                del copies[copies.index(candidate, bisect_left(copies, candidate.endpoint, key=_ENDPOINT_OF))]
                self._spare_copies -= _place_of(candidate, copies)[1]
            for key, candidate in now.items():
                if was.get(key) is not candidate:
                    place, is_listed = _place_of(candidate, copies)
                    copies.insert(place, candidate)
                    self._spare_copies += is_listed

    def candidates(self) -> dict[PortKey, list[Candidate]]:
        ports = {port for read in self.slices.values() for port in read.offers}
        self._copies = {port: copies for port, copies in self._copies.items() if port in ports}
        return {
            port: _best_copies(copies) if self._spare_copies else copies.copy() for port, copies in self._copies.items()
        }


def _place_of(candidate: Candidate, copies: list[Candidate]) -> tuple[int, bool]:
    """Where the candidate belongs, and whether its endpoint is there already."""
    place = bisect_left(copies, candidate.endpoint, key=_ENDPOINT_OF)
    return place, place < len(copies) and copies[place].endpoint == candidate.endpoint


def _best_copies(copies: list[Candidate]) -> list[Candidate]:
    best: list[Candidate] = []
    for candidate in copies:
        if best and best[-1].endpoint == candidate.endpoint:
            best[-1] = max(best[-1], candidate, key=_precedence)
        else:
            best.append(candidate)
    return best


# The large Services that changed last, the latest last. It is a cache: any entry gives the same result.
_recently_merged: dict[Hashable, _MergedSlices] = {}


def _gather_many(
    slices: Sequence[EndpointSlice], weights: list[int], node_name: str, errors: list[str]
) -> dict[PortKey, list[Candidate]]:
    metadata = slices[0].metadata
    owner = node_name, metadata.namespace, metadata.labels.service_name if metadata.labels else metadata.name
    merged = _recently_merged.pop(owner, None) or _MergedSlices()
    merged.update(slices, weights, node_name)
    errors += (error for read in merged.slices.values() for error in read.errors)
    candidates = merged.candidates()
    room = MAX_CACHED_SLICES - len(slices)
    for other, kept in reversed(list(_recently_merged.items())):
        room -= len(kept.slices)
        if room < 0:
            _recently_merged.pop(other, None)
    _recently_merged[owner] = merged
    return candidates


def _add_slice(
    found: _CandidatesByPort,
    endpoint_slice: EndpointSlice,
    slice_weight: int,
    node_name: str,
    errors: list[str],
    pods: Mapping[Key, Pod],
    weight_in: WeightIn,
) -> None:
    family = ADDRESS_TYPES.get(endpoint_slice.address_type)
    if family is None:
        if endpoint_slice.address_type != "FQDN":
            errors.append(f"EndpointSlice {endpoint_slice.metadata.name}: addressType is not IPv4 or IPv6")
        return
    ports = [
        (port.port, found.setdefault((family, port.name or "", port.protocol or "TCP"), {}))
        for port in endpoint_slice.ports or ()
        if port.port and 0 < port.port < 65536
    ]
    for listed in endpoint_slice.endpoints or ():
        if not listed.addresses:
            continue
        address = parse_address(listed.addresses[0])
        if address is None or (":" in address) != (family == 6) or is_unroutable(address):
            errors.append(f"endpoint {listed.addresses[0]!r} is not a usable IPv{family} address")
            continue
        reference = listed.target_ref
        weight = slice_weight
        terminal = False
        if pods and (pod := _named_pod(reference, endpoint_slice, address, pods)):
            own_weight = weight_in(pod.metadata.annotations) if pod.metadata.annotations else None
            weight = weight if own_weight is None else own_weight
            terminal = is_terminal(pod)
        name = (reference and reference.name) or ""
        node = sys.intern(listed.node_name or "")
        conditions = listed.conditions or _NO_CONDITIONS
        ready = conditions.ready is not False and not terminal
        serving = conditions.serving is not False and not terminal
        terminating = bool(conditions.terminating)
        local = listed.node_name == node_name
        for number, candidates in ports:
            endpoint = Endpoint(address, number)
            new = Candidate(endpoint, ready, serving, terminating, local, listed.hints, terminal, weight, name, node)
            old = candidates.setdefault((address, number), new)
            if old is not new and _precedence(new) > _precedence(old):
                candidates[address, number] = new


def _precedence(candidate: Candidate) -> tuple[int | str, ...]:
    """Of two copies of an endpoint, the greater wins. Every field counts, so that their order does not."""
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


def _named_pod(
    reference: TargetRef | None, endpoint_slice: EndpointSlice, address: str, pods: Mapping[Key, Pod]
) -> Pod | None:
    key = referenced_pod(reference, endpoint_slice.metadata.namespace or "default")
    pod = pods.get(key) if key else None
    if reference is None or pod is None:
        return None
    # The slice may be ahead of us, and mean a new Pod of the same name.
    if reference.uid and pod.metadata.uid:
        return pod if reference.uid == pod.metadata.uid else None
    addresses = pod_addresses(pod)
    return pod if not addresses or address in addresses else None
