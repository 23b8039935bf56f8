"""The addresses of the Services that are checked, and the nodes that they are on."""

from bisect import bisect_left
from collections.abc import Collection, Iterator, Set
from operator import attrgetter

from msgspec.structs import replace

from vipline.resolve.health import Member, Probes
from vipline.tracker.index import Index


class Roster:
    """A member that has left its Service's slices stays here, as one that does not serve, until `forget`."""

    def __init__(self, own_node: str) -> None:
        self.own_node = own_node
        self.host_addresses: Set[str] = frozenset()
        self.probes: dict[str, Probes] = {}
        self._departed: dict[str, dict[str, Member]] = {}
        self._by_address: Index[str, str] = Index()
        self._by_node: Index[str, str] = Index()

    def update(self, service: str, probes: Probes | None) -> list[Member]:
        """Returns the members that have stopped serving or have left, as they were before."""
        old, before = self.probes.pop(service, None), self.members(service)
        before += old.members if old else ()
        departed, stopped = self._departed.pop(service, {}), []
        if probes:
            self.probes[service] = probes
            listed = {it.address: it for it in probes.members}
            departed = {address: it for address, it in departed.items() if address not in listed}
            for member in old.members if old else ():
                now = listed.get(member.address)
                if now is None:
                    departed[member.address] = replace(member, is_serving=False)
                if now is None or (member.is_serving and not now.is_serving):
                    stopped.append(member)
            if departed:
                self._departed[service] = departed
        self._reindex(service, before, self.members(service))
        return stopped

    def forget(self, service: str, address: str) -> None:
        departed = self._departed.get(service, {})
        if member := departed.pop(address, None):
            self._by_address.discard(address, service)
            if not departed:
                del self._departed[service]
            if not any(it.node == member.node for it in self._each(service)):
                self._by_node.discard(member.node, service)

    def _reindex(self, service: str, before: list[Member], after: list[Member]) -> None:
        for index, key in (self._by_address, attrgetter("address")), (self._by_node, attrgetter("node")):
            old, new = set(map(key, before)), set(map(key, after))
            for name in old - new:
                index.discard(name, service)
            for name in new - old:
                index.add(name, service)

    def _each(self, service: str) -> Iterator[Member]:
        yield from self.probes[service].members if service in self.probes else ()
        yield from self._departed.get(service, {}).values()

    def members(self, service: str) -> list[Member]:
        return list(self._each(service))

    def services_at(self, address: str) -> Collection[str]:
        return self._by_address[address]

    def services_on(self, node: str) -> Collection[str]:
        return self._by_node[node]

    def at(self, address: str) -> list[Member]:
        """The address as each of its Services lists it."""
        return [self._find(service, address) for service in self._by_address[address]]

    def _find(self, service: str, address: str) -> Member:
        members = self.probes[service].members
        departed = self._departed.get(service, {}).get(address)
        return departed or members[bisect_left(members, address, key=attrgetter("address"))]

    def on(self, node: str) -> list[Member]:
        return [it for service in self._by_node[node] for it in self._each(service) if it.node == node]

    def nodes(self) -> list[str]:
        return [it for it in self._by_node.keys() if it]  # noqa: SIM118 (it is no dict)

    def is_here(self, member: Member) -> bool:
        return member.node == self.own_node or member.address in self.host_addresses

    def elsewhere(self) -> Iterator[Member]:
        """The members that serve off this node."""
        members = (it for probes in self.probes.values() for it in probes.members)
        return (it for it in members if it.is_serving and not self.is_here(it))
