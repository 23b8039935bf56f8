"""What reports and diagnostics ask of a tracker. Services and Pods are given as namespace/name."""

from zlib import crc32

import msgspec

from vipline.kube.objects import parse_key
from vipline.model import Endpoint, Frontend, FrontendKey, Kind
from vipline.resolve import diagnosis, names
from vipline.resolve.candidates import pod_addresses
from vipline.resolve.derived import slices_of_endpoints
from vipline.resolve.port import Reasons
from vipline.resolve.service import resolve
from vipline.tracker.tracker import Tracker


def endpoint_names(tracker: Tracker, service: str) -> dict[Endpoint, names.Names]:
    """The Pod and node of each of the Service's endpoints."""
    return names.endpoint_names(tracker.store.slices_of(parse_key(service)))


def revision(tracker: Tracker, service: str) -> str:
    """A checksum of the Service and its slices. It is equal on nodes that have seen the same updates."""
    key = parse_key(service)
    slices = sorted(tracker.store.slices_of(key), key=lambda endpoint_slice: endpoint_slice.metadata.name)
    objects = [tracker.store.services[key], slices]
    try:
        encoded = msgspec.msgpack.encode(objects)
    except (OverflowError, UnicodeError):  # YAML can spell numbers and text that MessagePack cannot hold.
        encoded = ascii(objects).encode()
    return f"{crc32(encoded):08x}"


def find_pod(tracker: Tracker, pod: str) -> dict[str, str | None]:
    """The Pod's addresses, each with its node. Most proxies watch no Pods, and know only those that a slice names."""
    store = tracker.store
    namespace, name = parse_key(pod)
    if found := store.pods.get((namespace, name)):
        return dict.fromkeys(pod_addresses(found), found.spec.node_name if found.spec else None)
    slices = [store.slices[key] for key in store.slices.keys_mentioning(name) if key[0] == namespace]
    for key, endpoints in store.endpoints.items():
        if key[0] == namespace:
            slices += slices_of_endpoints(endpoints)
    return {
        address: named.node
        for endpoint_slice in slices
        for address, named, _ in names.named_addresses(endpoint_slice)
        if named.pod == name
    }


def services_at(tracker: Tracker, destination: FrontendKey) -> list[str]:
    """The Services that may decide what happens to a connection to `destination`."""
    services = [*tracker.claimants(destination), *tracker.claimants(destination.as_node_port())]
    if destination not in tracker.ruleset.frontends:
        services += {
            frontend.service
            for frontend in tracker.ruleset.frontends.values()
            if frontend.key.address == destination.address and frontend.kind is Kind.CLUSTER_IP
        }
    return services


def why_no_endpoint(tracker: Tracker, frontend: Frontend) -> str | None:
    key = parse_key(frontend.service)
    return diagnosis.why_no_endpoint(tracker.store.services[key], frontend, tracker.store.slices_of(key))


def reasons(tracker: Tracker, service: str) -> dict[FrontendKey, Reasons]:
    """Why each of the Service's frontends has its endpoints, recorded by the code that chooses them."""
    store = tracker.store
    key = parse_key(service)
    recorded: dict[FrontendKey, Reasons] = {}
    unhealthy = store.unhealthy.get(key, {})
    resolve(store.services[key], store.slices_of(key), tracker.view, store.pods, unhealthy, reasons=recorded)
    return recorded
