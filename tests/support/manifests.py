"""Kubernetes objects for tests, as plain dicts."""

LOCAL_NODE = "node-1"
MANAGED_BY = "endpointslice.kubernetes.io/managed-by"
STATES = {
    "ready": {"ready": True, "serving": True, "terminating": False},
    "unready": {"ready": False, "serving": False, "terminating": False},
    "draining": {"ready": False, "serving": True, "terminating": True},
    "gone": {"ready": False, "serving": False, "terminating": True},
}


def _object(api_version, kind, name, namespace="default", **metadata):
    metadata = {"name": name, "namespace": namespace, **metadata}
    return {"apiVersion": api_version, "kind": kind, "metadata": {k: v for k, v in metadata.items() if v}}


def service(
    name,
    *cluster_ips,
    protocols=("TCP", "UDP"),
    port=80,
    node_port=None,
    ingress=(),
    created=None,
    namespace="default",
    labels=None,
    **spec,
):
    ports = [
        {"name": protocol.lower(), "protocol": protocol, "port": port, "targetPort": 8080, "nodePort": node_port}
        for protocol in protocols
    ]
    spec = {
        "type": "LoadBalancer" if ingress else "NodePort" if node_port else "ClusterIP",
        "clusterIP": cluster_ips[0] if cluster_ips else None,
        "clusterIPs": list(cluster_ips),
        "ports": ports,
        **spec,
    }
    status = {"loadBalancer": {"ingress": [{"ip": entry} if isinstance(entry, str) else entry for entry in ingress]}}
    return _object("v1", "Service", name, namespace, creationTimestamp=created, labels=labels) | {
        "spec": spec,
        "status": status,
    }


def endpoint(address, state="ready", **fields):
    """Those of 10.244.1.0/24 and its IPv6 twin are on this node."""
    is_local = address.startswith(("10.244.1.", "fd00:244:1:"))
    return {
        "addresses": [address],
        "conditions": STATES[state],
        "nodeName": LOCAL_NODE if is_local else "node-2",
        **fields,
    }


def endpoint_slice(
    owner, endpoints, *, name=None, protocols=("TCP", "UDP"), port=8080, family=None, namespace="default"
):
    endpoints = [endpoint(entry) if isinstance(entry, str) else entry for entry in endpoints]
    family = family or (6 if endpoints and ":" in endpoints[0]["addresses"][0] else 4)
    labels = {"kubernetes.io/service-name": owner, MANAGED_BY: "endpointslice-controller.k8s.io"}
    return _object("discovery.k8s.io/v1", "EndpointSlice", name or f"{owner}-v{family}", namespace, labels=labels) | {
        "addressType": f"IPv{family}",
        "ports": [{"name": protocol.lower(), "protocol": protocol, "port": port} for protocol in protocols],
        "endpoints": endpoints,
    }


def annotated(obj, **annotations):
    """`health_check="tcp"` gives the annotation `vipline/health-check: tcp`."""
    named = {f"vipline/{name.replace('_', '-')}": value for name, value in annotations.items()}
    return obj | {"metadata": obj["metadata"] | {"annotations": named}}


def pod_endpoint(name, address, state="ready", **fields):
    return endpoint(address, state, targetRef={"kind": "Pod", "namespace": "default", "name": name}, **fields)


def serving(name, cluster_ip, endpoints, **fields):
    """A Service and its slice."""
    shared = {key: fields[key] for key in ("protocols", "namespace") if key in fields}
    return [
        service(name, cluster_ip, **fields),
        endpoint_slice(name, endpoints, family=6 if ":" in cluster_ip else 4, **shared),
    ]


def pod(name, *addresses, phase="Running", ready=True, labels=None, uid=None, deleted=None, **spec):
    status = {
        "phase": phase,
        "podIPs": [{"ip": address} for address in addresses],
        "conditions": [{"type": "Ready", "status": str(ready)}],
    }
    head = _object("v1", "Pod", name, labels=labels, uid=uid, deletionTimestamp=deleted)
    return head | {"spec": {"nodeName": LOCAL_NODE, **spec}, "status": status}


def node(name=LOCAL_NODE, zone="zone-a", addresses=("192.168.50.2", "fd00:50::2"), **spec):
    status = {"addresses": [{"type": "InternalIP", "address": address} for address in addresses]}
    labels = {"topology.kubernetes.io/zone": zone}
    return _object("v1", "Node", name, None, labels=labels) | {"spec": spec, "status": status}


def service_cidr(*cidrs):
    return _object("networking.k8s.io/v1", "ServiceCIDR", "kubernetes", None) | {"spec": {"cidrs": list(cidrs)}}
