"""The Pod and the node behind an endpoint, which is how people think of it."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from vipline.addresses import parse_address
from vipline.kube.objects import EndpointSlice, SliceEndpoint
from vipline.model import Endpoint
from vipline.resolve.candidates import referenced_pod


class Names(Struct, frozen=True, gc=False):
    """Each is None where the slice does not give it."""

    pod: str | None = None
    node: str | None = None

    def __bool__(self) -> bool:
        return bool(self.pod or self.node)

    def __str__(self) -> str:
        return " ".join(filter(None, (self.pod, self.node and f"on {self.node}")))

    def after(self, subject: object) -> str:
        return f"{subject} ({self})" if self else str(subject)


def names_of(listed: SliceEndpoint) -> Names:
    pod = referenced_pod(listed.target_ref, "")
    return Names(pod[1] if pod else None, listed.node_name or None)


def named_addresses(endpoint_slice: EndpointSlice) -> Iterator[tuple[str, Names, SliceEndpoint]]:
    for listed in endpoint_slice.endpoints or ():
        if listed.addresses and (address := parse_address(listed.addresses[0])):
            yield address, names_of(listed), listed


def endpoint_names(slices: Iterable[EndpointSlice]) -> dict[Endpoint, Names]:
    """Where a new Pod has taken the address of one that is still listed, the one that is ready has the name."""
    found: dict[Endpoint, Names] = {}
    for endpoint_slice in slices:
        for address, names, listed in named_addresses(endpoint_slice):
            is_ready = not listed.conditions or listed.conditions.ready is not False
            for endpoint in (
                Endpoint(address, port.port) for port in endpoint_slice.ports or () if port.port and names
            ):
                if is_ready or endpoint not in found:
                    found[endpoint] = names
    return found
