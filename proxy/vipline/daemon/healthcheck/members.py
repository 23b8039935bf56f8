"""Looking up the addresses of Services and nodes. There is no index: only a failure ever needs the answers."""

import random
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, Protocol

from vipline.addresses import parse_address
from vipline.kube.objects import SLICE_CONTROLLER, Conditions, Key, parse_key
from vipline.model import Change, Forward, FrontendKey, Ruleset, lost_and_gained, match_frontend
from vipline.resolve.annotations import Check
from vipline.tracker import Tracker
from vipline.tracker.store import owner_of

_MAX_KEPT_SERVICES = 512
_WITHDRAWAL_SECONDS = 30.0


class Member(NamedTuple):
    """One address in a Service's slices."""

    address: str
    port: int
    # Empty where the slice names no node.
    node: str
    is_serving: bool = True
    is_terminating: bool = False
    # The EndpointSlice controller listed it. A hand-written slice can put any address on any node.
    is_trusted: bool = True


class Members(Protocol):
    host_addresses: Collection[str]

    def check_of(self, service: str) -> Check | None: ...

    def service_at(self, destination: FrontendKey, *, is_refusal: bool) -> str | None:
        """The Service for which a failure at this destination is evidence."""

    def of_service(self, service: str) -> Mapping[str, Member]:
        """The Service's members, by address."""

    def services_mentioning(self, text: str) -> Iterable[str]:
        """The Services whose slices may name this node or address, and perhaps others."""

    def some_services(self, count: int) -> Iterable[str]: ...

    def withdrawn_at(self, service: str, address: str) -> float:
        """When the address last stopped serving, if that was recent."""


class TrackedMembers:
    def __init__(self, tracker: Tracker, *, from_files: bool) -> None:
        self.host_addresses: Collection[str] = ()
        self._tracker = tracker
        self._store = tracker.store
        self._from_files = from_files
        self._ruleset = Ruleset({}, {})
        self._kept: dict[str, Mapping[str, Member]] = {}
        # By Service and address, the oldest first. Only Services whose connections may be reset are followed.
        self._withdrawals: OrderedDict[tuple[str, str], float] = OrderedDict()

    def synced(self, ruleset: Ruleset, changes: Iterable[Change], now: float) -> None:
        withdrawals = self._withdrawals
        while withdrawals and withdrawals[oldest := next(iter(withdrawals))] < now - _WITHDRAWAL_SECONDS:
            del withdrawals[oldest]
        for old, new in changes:
            if old and new and isinstance(old.pod, Forward) and old.pod.monitors_data:
                for endpoint in lost_and_gained(old.serving, new.serving)[0]:
                    withdrawals[new.service, endpoint.address] = now
                    withdrawals.move_to_end((new.service, endpoint.address))
        self._ruleset = ruleset
        self.host_addresses = ruleset.host.addresses if ruleset.host else ()
        self._kept.clear()

    def withdrawn_at(self, service: str, address: str) -> float:
        return self._withdrawals.get((service, address), -float("inf"))

    def check_of(self, service: str) -> Check | None:
        return self._tracker.check(service)

    def service_at(self, destination: FrontendKey, *, is_refusal: bool) -> str | None:
        has_node_ports = destination.address in self.host_addresses
        frontend = match_frontend(self._ruleset.frontends, destination, has_node_ports=has_node_ports)
        # Most ports of a range are closed most of the time, and a lone endpoint that refuses cannot be avoided.
        if frontend is None or (is_refusal and (not frontend.is_listed or len(frontend.serving) < 2)):
            return None
        return frontend.service

    def of_service(self, service: str) -> Mapping[str, Member]:
        if service not in self._kept:
            if len(self._kept) == _MAX_KEPT_SERVICES:
                self._kept.clear()
            self._kept[service] = self._read(parse_key(service))
        return self._kept[service]

    def _read(self, key: Key) -> dict[str, Member]:
        members: dict[str, Member] = {}
        for endpoint_slice in self._store.slices_of(key):
            labels = endpoint_slice.metadata.labels
            is_trusted = self._from_files or bool(labels and labels.managed_by == SLICE_CONTROLLER)
            ports = sorted(endpoint_slice.ports or (), key=lambda port: port.protocol not in (None, "TCP"))
            port = next((port.port for port in ports if port.port and 0 < port.port < 65536), None)
            for listed in endpoint_slice.endpoints or ():
                address = parse_address(listed.addresses[0]) if listed.addresses else None
                if address and port and not (address in members and members[address].is_serving):
                    conditions = listed.conditions or Conditions()
                    is_terminating = bool(conditions.terminating)
                    is_serving = conditions.ready is not False or (is_terminating and conditions.serving is not False)
                    node = listed.node_name or ""
                    members[address] = Member(address, port, node, is_serving, is_terminating, is_trusted)
        return members

    def services_mentioning(self, text: str) -> Iterable[str]:
        if self._from_files:  # Files may spell an address in any way, and may have Endpoints or Pods for slices.
            return self._tracker.services()
        slices = self._store.slices
        owners = {owner_of(key, slices[key]) for key in slices.keys_mentioning(text)}
        return ["/".join(owner) for owner in owners if owner]

    def some_services(self, count: int) -> Iterable[str]:
        keys = list(self._store.services)
        return ["/".join(key) for key in random.sample(keys, min(count, len(keys)))]
