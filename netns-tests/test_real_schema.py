"""The check for misspelt manifests, against every field and kind that a real API server describes."""

import json

from lab.kubernetes import Kubernetes
from vipline.kube import objects
from vipline.sources.files.manifests import kind_mistake
from vipline.sources.files.spelling import field_mistake, schema_of

ROOTS = {
    **{f"io.k8s.api.core.v1.{name}": getattr(objects, name) for name in ("Service", "Endpoints", "Pod", "Node")},
    "io.k8s.api.discovery.v1.EndpointSlice": objects.EndpointSlice,
    "io.k8s.api.networking.v1.ServiceCIDR": objects.ServiceCIDR,
}


def false_alarms(definitions, name, struct):
    properties, schema = definitions[name]["properties"], schema_of(struct)
    yield from filter(None, (field_mistake(struct, key) for key in properties.keys() - schema.names))
    for field, child in schema.children:
        if reference := properties[field].get("items", properties[field]).get("$ref"):
            yield from false_alarms(definitions, reference.rpartition("/")[2], child)


def test_no_real_field_or_kind_is_taken_for_a_mistake(lab):
    definitions = json.loads(Kubernetes(lab).call("GET", "/openapi/v2"))["definitions"]
    assert {alarm for name, struct in ROOTS.items() for alarm in false_alarms(definitions, name, struct)} == set()
    kinds = [
        (f"{gvk['group']}/{gvk['version']}".lstrip("/"), gvk["kind"])
        for name, definition in definitions.items()
        if name.removesuffix("List") not in ROOTS
        for gvk in definition.get("x-kubernetes-group-version-kind", ())
    ]
    assert len(kinds) > 100
    assert {kind_mistake(*kind) for kind in kinds} == {None}
