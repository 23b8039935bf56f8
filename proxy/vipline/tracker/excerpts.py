"""The few objects that a question about one Service or one Pod needs, out of the whole store."""

from collections.abc import Iterable, Iterator
from heapq import nsmallest
from zlib import crc32

import msgspec

from vipline.kube.objects import Endpoints, EndpointSlice, Key, Node, Object, Pod, Service, ServiceCIDR
from vipline.resolve.candidates import pod_addresses, referenced_pod
from vipline.resolve.derived import slices_of_endpoints
from vipline.resolve.names import named_addresses
from vipline.tracker.store import Store

_MAX_STAND_INS = 20


def objects_of(store: Store, services: Iterable[Key], node: Key) -> list[tuple[type[Object], Iterable[Object]]]:
    """All that resolving these Services reads."""
    keys: dict[type[Object], set[Key]] = {kind: set() for kind in store.by_kind}
    keys[Node].add(node)
    keys[ServiceCIDR].update(store.service_cidrs)
    for key in services:
        for kind in Service, Endpoints:
            keys[kind].add(key)
        keys[EndpointSlice].update(store.slices_by_owner[key])
        joined = store.join(key, store.services.get(key)) if store.pods or len(store.nodes) > 1 else ()
        for listed in (it for piece in joined for it in piece.endpoints or ()):
            keys[Pod].update(filter(None, [referenced_pod(listed.target_ref, key[0])]))
            keys[Node].add(("", listed.node_name or ""))
    return [(kind, [held[it] for it in keys[kind] if it in held]) for kind, held in store.by_kind.items()]


def find_pod(store: Store, pod: Key) -> Iterator[tuple[str, str | None]]:
    """Its addresses, each with its node. Most proxies hold no Pods, and know only those that a slice names."""
    if found := store.pods.get(pod):
        yield from ((address, found.spec.node_name if found.spec else None) for address in pod_addresses(found))
        return
    derived = (piece for key, it in store.endpoints.items() if key[0] == pod[0] for piece in slices_of_endpoints(it))
    listed = (store.slices[key] for key in store.slices.that_may_hold(pod[1]) if key[0] == pod[0])
    for piece in *listed, *derived:
        yield from ((address, names.node) for address, names, _ in named_addresses(piece) if names.pod == pod[1])


def speaker_for(store: Store, service: Key) -> str | None:
    """The node of its first ready endpoint or, without one, of the cluster's DNS or of another Service."""

    def in_turn() -> Iterator[Key]:
        yield from (service, ("kube-system", "kube-dns"))
        yield from nsmallest(_MAX_STAND_INS, store.services)

    for key in in_turn():
        pieces = store.join(key, store.services.get(key))
        listed = (it for piece in pieces for it in piece.endpoints or () if it.node_name and it.addresses)
        ready = [(it.addresses, it.node_name) for it in listed if not it.conditions or it.conditions.ready is not False]
        if ready:
            return min(ready)[1]
    return None


def revision_of(store: Store, service: Key) -> str:
    slices = sorted(store.join(service, store.services[service]), key=lambda it: it.metadata.name)
    return f"{crc32(msgspec.msgpack.encode([store.services[service], slices])):08x}"
