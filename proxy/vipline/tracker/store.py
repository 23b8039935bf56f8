"""The objects, joined by Service. Each write notes the Services that it may affect."""

import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

from vipline.kube.objects import Endpoints, EndpointSlice, Key, Node, Object, Pod, Service, ServiceCIDR, ServiceSpec
from vipline.model import FrontendKey, HostFacts
from vipline.resolve.candidates import FEW_SLICES, referenced_pod
from vipline.resolve.derived import slices_of_endpoints, slices_of_pods
from vipline.resolve.health import Unhealthy
from vipline.resolve.node import zone_of
from vipline.resolve.support import Refusal
from vipline.tracker.index import Index
from vipline.tracker.packed import Packed
from vipline.tracker.pods import PodJoin

_MAX_WRITTEN_SLICES = 32


def owner_of(key: Key, endpoint_slice: EndpointSlice | None) -> Key | None:
    """The Service that the label names, whether or not it exists."""
    if (
        endpoint_slice
        and endpoint_slice.metadata.labels
        and endpoint_slice.metadata.labels.service_name
        and not endpoint_slice.metadata.is_headless
    ):
        return key[0], sys.intern(endpoint_slice.metadata.labels.service_name)
    return None


class Store:
    def __init__(self, node_name: str) -> None:
        self.node_key: Key = ("", node_name)
        # The inputs that are not Kubernetes objects.
        self.host: HostFacts | None = None
        self.api_addresses: frozenset[str] = frozenset()
        self.unhealthy: dict[Key, Unhealthy] = {}
        self.refused: dict[FrontendKey, Refusal] = {}
        self._pod_join = PodJoin()
        self.services = Packed(Service)
        self.slices = Packed(EndpointSlice)
        self.endpoints: dict[Key, Endpoints] = {}
        self.pods = self._pod_join.pods
        self.nodes: dict[Key, Node] = {}
        self.service_cidrs: dict[Key, ServiceCIDR] = {}
        self.by_kind: dict[type[Object], dict[Key, Any] | Packed[Any]] = {
            Service: self.services,
            EndpointSlice: self.slices,
            Endpoints: self.endpoints,
            Pod: self.pods,
            Node: self.nodes,
            ServiceCIDR: self.service_cidrs,
        }
        self.dirty: set[Key] = set()
        # The slices of the last few writes, before and after. They still name the Pods that have left.
        self.written_slices: deque[EndpointSlice] = deque(maxlen=_MAX_WRITTEN_SLICES)
        self.slices_by_owner: Index[Key, Key] = Index()
        self._zones: dict[str, str] = {}
        self._zone_users: set[Key] = set()
        # Most proxies never see a Pod, and so never pay for the indexes.
        self._joins_pods = False

    def write(self, kind: type[Object], key: Key, new: Any) -> bool:
        """Store an object, or remove it if `new` is None. Returns whether that changed anything."""
        objects = self.by_kind[kind]
        old = objects.get(key)
        if old == new:
            return False
        if new is None:
            del objects[key]
        else:
            objects[key] = new
        if kind is EndpointSlice:
            self.written_slices.extend(filter(None, (old, new)))
            self._move_slice(key, owner_of(key, old), owner_of(key, new))
        elif kind is Service or kind is Endpoints:
            self.dirty.add(key)
        elif kind is Pod:
            if not self._joins_pods:
                self._joins_pods = True
                self.dirty.update(self.services)
            self.dirty.update(self._pod_join.update(key, old, new))
        elif kind is Node and zone_of(old) != zone_of(new):
            self._zones.pop(key[1], None)
            if zone := zone_of(new):
                self._zones[key[1]] = zone
            self.dirty |= self._zone_users
        return True

    def _move_slice(self, key: Key, old_owner: Key | None, new_owner: Key | None) -> None:
        if old_owner:
            self.slices_by_owner.discard(old_owner, key)
            self.dirty.add(old_owner)
        if new_owner:
            self.slices_by_owner.add(new_owner, key)
            self.dirty.add(new_owner)

    def slices_of(self, key: Key) -> Sequence[EndpointSlice]:
        return self.join(key, self.services.get(key))

    def join(self, key: Key, service: Service | None) -> Sequence[EndpointSlice]:
        """A Service's slices, or failing that its Endpoints, or failing that its Pods."""
        names = self.slices_by_owner[key] if service else ()
        slices = list(map(self.slices.cached if len(names) > FEW_SLICES else self.slices.__getitem__, names))
        takes_pods = not slices and key not in self.endpoints
        if service and not slices and not takes_pods:
            slices = list(slices_of_endpoints(self.endpoints[key]))
        if not self._joins_pods:
            return slices

        spec = service.spec if service and service.spec and takes_pods else ServiceSpec()
        selected = self._pod_join.select(key, spec.selector)
        named = (
            referenced_pod(listed.target_ref, key[0])
            for endpoint_slice in slices
            for listed in endpoint_slice.endpoints or ()
        )
        self._pod_join.refer(key, filter(None, named))
        (self._zone_users.add if spec.traffic_distribution else self._zone_users.discard)(key)
        return list(slices_of_pods(service, selected, self._zones)) if service and selected else slices
