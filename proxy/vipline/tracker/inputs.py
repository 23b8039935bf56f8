"""Copying a tracker's inputs to another tracker, which is how a command sees what the running proxy sees."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from vipline.kube.objects import Endpoints, EndpointSlice, Key, Node, Object, Pod, Service, ServiceCIDR, parse_key
from vipline.model import FrontendKey, HostFacts
from vipline.resolve.candidates import referenced_pod
from vipline.resolve.health import Unhealthy
from vipline.tracker.store import Store
from vipline.tracker.tracker import Delta, Tracker


class Inputs(Struct, frozen=True):
    objects: Sequence[tuple[type[Object], Iterable[Object]]]
    host: HostFacts
    api_addresses: frozenset[str]
    unhealthy: Mapping[str, Unhealthy]
    refused: Mapping[FrontendKey, str]


def all_inputs(tracker: Tracker) -> Inputs:
    """All that another tracker needs to reach the same result. No object is copied or decoded, so this is quick."""
    store = tracker.store
    return Inputs(
        [(kind, objects.copy().values()) for kind, objects in store.by_kind.items()],
        store.host or HostFacts(),
        store.api_addresses,
        {"/".join(key): unhealthy for key, unhealthy in store.unhealthy.items()},
        {key: refusal.reason for key, refusal in store.refused.items()},
    )


def inputs_for(tracker: Tracker, services: Iterable[str]) -> Inputs:
    """What another tracker needs to reach the same frontends for these Services and those that conflict with them."""
    store = tracker.store
    keys = set(map(parse_key, services))
    keys.update([parse_key(rival) for key in keys for rival in tracker.rivals(key)])
    if not keys.isdisjoint(tracker.quotas.allotted):  # A quota depends on every other request.
        keys.update(tracker.quotas.allotted)
    return Inputs(
        _objects_for(store, keys),
        store.host or HostFacts(),
        # The Services that these addresses come from are left out, so the addresses are passed as the API server's.
        tracker.ruleset.spared_addresses,
        {"/".join(key): store.unhealthy[key] for key in keys if key in store.unhealthy},
        {key: refusal.reason for key, refusal in store.refused.items() if parse_key(refusal.frontend.service) in keys},
    )


def _objects_for(store: Store, services: Iterable[Key]) -> list[tuple[type[Object], Iterable[Object]]]:
    """Every object that resolving these Services reads."""
    keys: dict[type[Object], set[Key]] = {kind: set() for kind in store.by_kind}
    keys[Node].add(store.node_key)
    keys[ServiceCIDR].update(store.service_cidrs)
    for key in services:
        keys[Service].add(key)
        keys[Endpoints].add(key)
        keys[EndpointSlice].update(store.slices_by_owner[key])
        if not store.pods and len(store.nodes) <= 1:
            continue
        for endpoint_slice in store.slices_of(key):
            for endpoint in endpoint_slice.endpoints or ():
                keys[Node].add(("", endpoint.node_name or ""))
                if pod := referenced_pod(endpoint.target_ref, key[0]):
                    keys[Pod].add(pod)
    return [(kind, [objects[key] for key in keys[kind] if key in objects]) for kind, objects in store.by_kind.items()]


def load_inputs(tracker: Tracker, inputs: Inputs) -> Delta:
    """Give another tracker's inputs to a new tracker, and return its first `collect`."""
    for _, objects in inputs.objects:
        for obj in objects:
            tracker.put(obj)
    tracker.set_host(inputs.host)
    tracker.set_api_addresses(inputs.api_addresses)
    for service, unhealthy in inputs.unhealthy.items():
        tracker.set_unhealthy(service, unhealthy)
    delta = tracker.collect()
    for key, reason in inputs.refused.items():
        tracker.refuse([key], reason)
    tracker.collect()
    return delta
