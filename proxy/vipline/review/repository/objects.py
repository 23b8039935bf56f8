"""Picking the objects that matter out of a file that may be any tool's."""

import enum
import json
import os
import re
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from vipline.config.documents import parse_documents
from vipline.config.stream import Content
from vipline.did_you_mean import probably_meant
from vipline.errors import SourceError
from vipline.kube.objects import key_of
from vipline.review.repository.kinds import BUILT_IN_WORKLOADS, field_at, is_unsupported, manifests_in
from vipline.review.repository.tree import digest_of
from vipline.review.workloads import Manifest, SupportingObject
from vipline.sources.files.manifests import KINDS, describe, objects_in

Identity = tuple[type[Any], tuple[str, str]]

_GROUP_VERSIONS = "v1", "apps/v1", "discovery.k8s.io/v1"
_OUR_KINDS = (*(kind for _, kind in KINDS), *BUILT_IN_WORKLOADS, "ReplicationController", "Rollout", "DeploymentConfig")
_DOCUMENT_START = re.compile(r"(?m)^(?=---(?:\s|$))")
_KIND = r"""["']?kind["']?[ \t\xa0]*:[ \t\xa0]*["']?([^\s"',}]*)"""
# Go and Jinja templates, shell variables, and ytt.
_TEMPLATE = re.compile(r"\{\{|\{%|\$[{(A-Z]|<%|#@")


class Cause(enum.Enum):
    INVALID = enum.auto()
    # The file may be valid once another tool has filled it in.
    TEMPLATE = enum.auto()
    # A file cannot be opened, or a directory cannot be built.
    UNREADABLE = enum.auto()
    # A build needs something that was left out of it.
    INCOMPLETE = enum.auto()
    NO_PROGRAM = enum.auto()


class ReadError(NamedTuple):
    message: str
    cause: Cause
    # Equal in two revisions if the change did not touch the error.
    fingerprint: bytes = b""

    def is_same_as(self, other: "ReadError") -> bool:
        return self.cause is other.cause and (self.fingerprint == other.fingerprint or self.cause is Cause.TEMPLATE)


class UnsupportedObject(NamedTuple):
    """An object that makes Services from something that is not read, such as a HelmRelease."""

    description: str
    digest: bytes


class Parsed(NamedTuple):
    objects: dict[Identity, Manifest]
    errors: list[ReadError]
    unsupported: list[UnsupportedObject]
    # The `path` and `targetNamespace` of each Flux Kustomization.
    flux_targets: list[tuple[PurePath, str | None]]

    @classmethod
    def failed(cls, *errors: ReadError) -> "Parsed":
        return cls({}, list(errors), [], [])


def read_objects(name: str, data: bytes, *, must_be_manifest: bool = False) -> Parsed:
    """An error counts only in a document that may be a Service, a workload or another kind that is read."""
    text = data.decode(json.detect_encoding(data), errors="replace")
    parsed = Parsed({}, [], [], [])
    if not must_be_manifest and not re.search("kind|apiVersion|metadata", text):
        return parsed
    try:
        _add(parsed, name, data, 0, must_be_manifest)
        return parsed
    except SourceError as error:
        parsed = Parsed({}, [], [], [])
        documents = _DOCUMENT_START.split(text)
        if name.endswith(".json") or len(documents) == 1:
            _add_error(parsed, error, text, must_be_manifest)
            return parsed
    lines_before = 0
    for document in documents:
        try:
            _add(parsed, name, document.encode(), lines_before, must_be_manifest)
        except SourceError as error:
            _add_error(parsed, error, document, must_be_manifest)
        lines_before += document.count("\n")
    return parsed


def _add_error(parsed: Parsed, error: SourceError, document: str, must_be_manifest: bool) -> None:
    digest = digest_of(document.removeprefix("---").strip().encode())
    kinds = re.findall(f"(?m)^{_KIND}", document)
    if not _may_matter(document, kinds, must_be_manifest):
        parsed.unsupported.extend(UnsupportedObject(kind, digest) for kind in kinds if is_unsupported(kind, document))
    elif _TEMPLATE.search(document):
        parsed.errors.append(ReadError(f"{error}; it looks like a template", Cause.TEMPLATE, digest))
    else:
        parsed.errors.append(ReadError(str(error), Cause.INVALID, digest))


def _may_matter(text: str, kinds: list[str], if_unknown: bool) -> bool:
    """For a document that cannot be parsed. `kinds` are top-level: an HPA has `kind: Deployment` inside."""
    if not kinds or any(kind.endswith("List") for kind in kinds):
        kinds = re.findall(rf"(?<![\w-]){_KIND}", text) if "apiVersion" in text else []
    if not kinds:
        return if_unknown or bool(
            re.search(r"(?m)^apiVersion:\s*[\"']?(apps/|discovery\S+/)?v1\b(?s:.*)^metadata", text)
        )
    has_pods = re.search(r"(?m)^ {1,4}template:", text) and re.search(r"(?m)^\s+containers:", text)
    return bool(has_pods) or any(not kind.isalnum() or _is_nearly_ours(kind) for kind in kinds)


def _is_nearly_ours(kind: str) -> bool:
    meant = probably_meant(kind, _OUR_KINDS)
    return meant is not None and abs(len(meant) - len(kind)) <= 1


def _add(parsed: Parsed, name: str, data: bytes, lines_before: int, must_be_manifest: bool) -> None:
    where = name
    try:
        for document in parse_documents(Content(name, data, lines_before), is_json=name.endswith(".json")):
            where = f"{name}:{document.line}"
            for value in _mappings(document.value, where, must_be_manifest):
                _add_unsupported(parsed, value)
                for obj in manifests_in(value, where):
                    identity = type(obj), key_of(obj)
                    if identity in parsed.objects and not isinstance(obj, SupportingObject):
                        raise SourceError(f"{where}: {describe(identity)} is already defined in this file")
                    parsed.objects[identity] = obj
    except SourceError:
        raise
    except Exception as error:
        raise SourceError(f"{where}: cannot be read: {error!r}") from None


def _add_unsupported(parsed: Parsed, value: dict[str, Any]) -> None:
    kind = str(value.get("kind"))
    if not is_unsupported(kind, str(value.get("apiVersion"))):
        return
    content = json.dumps([field_at(value, "metadata", "namespace"), value.get("spec")], sort_keys=True)
    description = f"{kind} {field_at(value, 'metadata', 'name')}"
    parsed.unsupported.append(UnsupportedObject(description, digest_of(content.encode())))
    if kind == "Kustomization" and isinstance(path := field_at(value, "spec", "path"), str):
        namespace = field_at(value, "spec", "targetNamespace")
        directory = PurePath(os.path.normpath(path.lstrip("/")))
        # The root is usually that of another repository, which the Kustomization's `sourceRef` names.
        if directory.parts:
            parsed.flux_targets.append((directory, namespace if isinstance(namespace, str) else None))


def _mappings(value: Any, where: str, must_be_manifest: bool) -> Iterator[dict[str, Any]]:
    """The Kubernetes objects in a document, with lists taken apart."""
    if isinstance(value, list):
        for item in value:
            yield from _mappings(item, where, must_be_manifest)
    elif not isinstance(value, dict):
        if must_be_manifest:
            list(objects_in(value, where))  # This raises the error that `run -f` gives for a scalar.
    elif isinstance(kind := value.get("kind"), str) and kind.endswith("List") and isinstance(value.get("items"), list):
        implied = {"kind": kind.removesuffix("List"), "apiVersion": value.get("apiVersion")} if kind != "List" else {}
        items = [implied | item if isinstance(item, dict) else item for item in value["items"]]
        yield from _mappings(items, where, must_be_manifest)
    elif "$patch" not in value and (must_be_manifest or _is_object(value)):
        yield value


def _is_object(value: dict[str, Any]) -> bool:
    """A chart's values may have a `kind`, and other tools have an `apiVersion`. A manifest may have lost either."""
    if isinstance(value.get("kind"), str):
        return "apiVersion" in value or "metadata" in value
    has_our_version = value.get("apiVersion") in _GROUP_VERSIONS
    return "metadata" in value and (has_our_version or isinstance(field_at(value, "spec", "selector"), dict))
