"""Which endpoints a Service's owner may aim the nodes' HTTP requests, or probes of another port, at.

Probes come from the node, which firewalls and NetworkPolicies trust. Whoever may write an Endpoints object can
list any address, and could otherwise make every node send a GET to a kubelet or to another tenant's Pod.
"""

from collections.abc import Sequence
from ipaddress import ip_address

from vipline.addresses import parse_address
from vipline.kube.objects import SLICE_CONTROLLER, EndpointSlice
from vipline.resolve.annotations import Check
from vipline.resolve.node import NodeView


def restricted_addresses(
    check: Check, slices: Sequence[EndpointSlice], node: NodeView, warnings: list[str]
) -> set[str]:
    """The addresses that the check's path and port must not apply to."""
    allowed = node.health_check_addresses
    if allowed is None or not check.judges_whole_address:
        return set()
    restricted = set()
    for endpoint_slice in slices:
        labels = endpoint_slice.metadata.labels
        if labels and labels.managed_by == SLICE_CONTROLLER:
            continue
        for endpoint in endpoint_slice.endpoints or ():
            address = parse_address(endpoint.addresses[0]) if endpoint.addresses else None
            if address and not any(ip_address(address) in network for network in allowed):
                restricted.add(address)
    if restricted:
        ignored = "vipline/health-check: http" if check.kind == "http" else "vipline/health-check-port"
        warnings.append(
            f"the annotation {ignored} is ignored for endpoints that no selector chose, which get only TCP probes of "
            "their own ports: ask the cluster's operator to list their addresses in --health-check-addresses"
        )
    return restricted
