"""Picking the objects that matter out of a file that may be any tool's."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vipline.addresses import parse_address
from vipline.config.documents import parse_documents
from vipline.config.stream import Content
from vipline.did_you_mean import probably_meant
from vipline.errors import SourceError
from vipline.kube.objects import Metadata, Service, key_of
from vipline.review.workloads import WORKLOADS, AddressRequest, Manifest, Workload, workload_kind
from vipline.sources.files.manifests import KINDS, convert, describe, objects_in

Identity = tuple[type[Any], tuple[str, str]]

_BUILT_IN = {it.kind: it for it in WORKLOADS}
_GROUP_VERSIONS = "v1", "apps/v1", "discovery.k8s.io/v1"
_OUR_KINDS = (*(kind for _, kind in KINDS), *_BUILT_IN, "ReplicationController", "Rollout", "DeploymentConfig")
# The annotations that load balancers take in place of `loadBalancerIP`.
_ADDRESS_ANNOTATIONS = (
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
    "lbipam.cilium.io/ips",
    "io.cilium/lb-ipam-ips",
    "kube-vip.io/loadbalancerIPs",
)
_DOCUMENT_START = re.compile(r"(?m)^(?=---(?:\s|$))")
_KIND = r"""["']?kind["']?[ \t\xa0]*:[ \t\xa0]*["']?([^\s"',}]*)"""
# Go and Jinja templates, shell variables, and ytt.
_TEMPLATE = re.compile(r"\{\{|\{%|\$[{(A-Z]|<%|#@")


class Flaw(NamedTuple):
    message: str
    # Whether it is in a template, which may be sound once some other tool has filled it in.
    is_template: bool


class Reading(NamedTuple):
    items: dict[Identity, Manifest]
    flaws: list[Flaw]


def read_objects(name: str, data: bytes, *, must_be_manifest: bool = False) -> Reading:
    """A flaw counts only in a document that may be a Service, a workload or another kind that we read."""
    # Only searched, so any encoding that agrees with ASCII will do, and so will UTF-16 without its zeros.
    text = data.replace(b"\0", b"").decode(errors="replace").lstrip("\ufeff\ufffd")
    reading = Reading({}, [])
    if not must_be_manifest and not re.search("kind|apiVersion|metadata", text):
        return reading
    try:
        _add(reading, name, data, 0, must_be_manifest)
        return reading
    except SourceError as error:
        first = Flaw(str(error), bool(_TEMPLATE.search(text)))
    reading, lines = Reading({}, []), 0
    if name.endswith(".json") or len(pieces := _DOCUMENT_START.split(text)) == 1:
        return Reading({}, [first] if _may_matter(text, must_be_manifest) else [])
    for piece in pieces:
        try:
            _add(reading, name, piece.encode(), lines, must_be_manifest)
        except SourceError as error:
            if _may_matter(piece, must_be_manifest):
                reading.flaws.append(Flaw(str(error), bool(_TEMPLATE.search(piece))))
        lines += piece.count("\n")
    return reading


def _may_matter(text: str, if_unknown: bool) -> bool:
    """For a document that cannot be read. An HPA or a ConfigMap may have `kind: Deployment` further in."""
    kinds = re.findall(f"(?m)^{_KIND}", text)
    if not kinds or any(it.endswith("List") for it in kinds):
        kinds = re.findall(rf"(?<![\w-]){_KIND}", text) if "apiVersion" in text else []
    if not kinds:
        return if_unknown or bool(
            re.search(r"(?m)^apiVersion:\s*[\"']?(apps/|discovery\S+/)?v1\b(?s:.*)^metadata", text)
        )
    has_pods = re.search(r"(?m)^ {1,4}template:", text) and re.search(r"(?m)^\s+containers:", text)
    return bool(has_pods) or any(not it.isalnum() or _is_nearly_ours(it) for it in kinds)


def _is_nearly_ours(kind: str) -> bool:
    meant = probably_meant(kind, _OUR_KINDS)
    return meant is not None and abs(len(meant) - len(kind)) <= 1


def _add(reading: Reading, name: str, data: bytes, lines_before: int, must_be_manifest: bool) -> None:
    where = name
    try:
        for document in parse_documents(Content(name, data, lines_before), is_json=name.endswith(".json")):
            where = f"{name}:{document.line}"
            for item in _items(document.value, where, must_be_manifest):
                if (identity := (type(item), key_of(item))) in reading.items:
                    raise SourceError(f"{where}: {describe(identity)} is already defined in this file")
                reading.items[identity] = item
    except SourceError:
        raise
    except Exception as error:
        raise SourceError(f"{where}: cannot be read: {error!r}") from None


def _items(value: Any, where: str, must_be_manifest: bool) -> Iterator[Manifest]:
    if isinstance(value, list):
        for inner in value:
            yield from _items(inner, where, must_be_manifest)
        return
    if not isinstance(value, dict):
        yield from objects_in(value, where) if must_be_manifest else ()
        return
    kind, version = value.get("kind"), value.get("apiVersion")
    if isinstance(kind, str) and kind.endswith("List") and isinstance(value.get("items"), list):
        implied = {"kind": kind.removesuffix("List"), "apiVersion": version} if kind != "List" else {}
        items = [implied | it if isinstance(it, dict) else it for it in value["items"]]
        yield from _items(items, where, must_be_manifest)
    elif "$patch" in value or not (must_be_manifest or _is_object(value)):
        return
    elif workload := _workload(value, where):
        yield workload
    else:
        for obj in objects_in(value, where):
            yield obj
            if isinstance(obj, Service) and (addresses := _requested_addresses(value)):
                metadata = Metadata(name=obj.metadata.name, namespace=obj.metadata.namespace)
                yield AddressRequest(metadata=metadata, addresses=addresses)


def _at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _is_object(value: dict[str, Any]) -> bool:
    """A chart's values may have a `kind`, and other tools have an `apiVersion`. One of ours may have lost either."""
    if isinstance(value.get("kind"), str):
        return "apiVersion" in value or "metadata" in value
    has_our_version = value.get("apiVersion") in _GROUP_VERSIONS
    return "metadata" in value and (has_our_version or isinstance(_at(value, "spec", "selector"), dict))


def _workload(value: dict[str, Any], where: str) -> Workload | None:
    kind, version = value.get("kind"), value.get("apiVersion")
    if not isinstance(kind, str):
        return None
    if not isinstance(version, str):
        if kind in _BUILT_IN:
            raise SourceError(f"{where}: this {kind} has no apiVersion")
        return None
    if version.startswith("apps/"):
        if kind in _BUILT_IN:
            return convert(value, _BUILT_IN[kind], f"{where}:")
        if meant := probably_meant(kind, _BUILT_IN):
            raise SourceError(f"{where}: unknown kind {kind!r}: did you mean {meant!r}?")
    spec, borrowed = value.get("spec"), _at(value, "spec", "workloadRef", "name")
    if not isinstance(spec, dict) or not (_at(spec, "template", "spec", "containers") or borrowed):
        return None
    # Another kind has fields of its own, which must not be taken for misspellings of a Deployment's.
    known = {"template": spec.get("template"), "workloadRef": {"name": borrowed} if borrowed else None}
    if isinstance(spec.get("replicas"), int):
        known["replicas"] = spec["replicas"]
    return convert({"metadata": value.get("metadata"), "spec": known}, workload_kind(kind), f"{where}:")


def _requested_addresses(service: dict[str, Any]) -> tuple[str, ...]:
    if str(_at(service, "spec", "type")).lower() != "loadbalancer":
        return ()
    annotated = (_at(service, "metadata", "annotations", it) for it in _ADDRESS_ANNOTATIONS)
    texts = [it for it in (*annotated, _at(service, "spec", "loadBalancerIP")) if isinstance(it, str)]
    words = (word.strip() for text in texts for word in text.split(","))
    # kube-vip takes 0.0.0.0 to mean DHCP.
    return tuple(sorted({parse_address(it) or it for it in words} - {"", "0.0.0.0", "::"}))
