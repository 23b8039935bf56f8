"""Why a Service's port has no endpoint, as far as the objects tell."""

from collections.abc import Sequence

from vipline.kube.objects import EndpointSlice, Service, ServiceSpec
from vipline.model import Frontend


def why_no_endpoint(service: Service, frontend: Frontend, slices: Sequence[EndpointSlice]) -> str | None:
    """`slices` are the Service's own, or those derived from its Pods. None means that they show no fault.

    That is so where endpoints exist but are not ready, and for a Service whose endpoints are written by hand.
    """
    spec = service.spec or ServiceSpec()
    populated = [
        endpoint_slice
        for endpoint_slice in slices
        if endpoint_slice.endpoints and endpoint_slice.address_type == f"IPv{frontend.key.family}"
    ]
    if not populated:
        selector = ",".join(f"{name}={value}" for name, value in sorted((spec.selector or {}).items()))
        return f"no running Pod matches its selector {selector}" if selector else None
    desired = frontend.port_name, frontend.key.protocol.upper()
    if any(
        port.port and (port.name or "", port.protocol or "TCP") == desired
        for endpoint_slice in populated
        for port in endpoint_slice.ports or ()
    ):
        return None
    target = next(
        (port.target_port for port in spec.ports or () if (port.name or "", port.protocol or "TCP") == desired), None
    )
    if spec.selector and isinstance(target, str):
        return f"none of its Pods has a {desired[1]} port named {target}, which is its targetPort"
    return f"none of its slices has a {desired[1]} port " + (f"named {desired[0]}" if desired[0] else "without a name")
