"""Catching the mistakes in a manifest that the API server would have refused, and that we would misread in silence.

We know only the fields that a proxy reads, so an unknown field is no mistake. One that is *nearly* a field of ours is.
"""

import re
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any, NamedTuple, get_args

from msgspec import Struct
from msgspec.structs import fields

from vipline.config.stream import NO_BREAK_SPACE_HINT
from vipline.did_you_mean import letters_of, probably_meant
from vipline.kube import objects

_PROTOCOLS = ("TCP", "UDP", "SCTP")
_POLICIES = ("Cluster", "Local")
_ENUMERATIONS: dict[type[Struct], dict[str, tuple[str, ...]]] = {
    objects.ServiceSpec: {
        "type": ("ClusterIP", "NodePort", "LoadBalancer", "ExternalName"),
        "internalTrafficPolicy": _POLICIES,
        "externalTrafficPolicy": _POLICIES,
        "sessionAffinity": ("None", "ClientIP"),
        "trafficDistribution": ("PreferClose", "PreferSameZone", "PreferSameNode"),
        "ipFamilies": ("IPv4", "IPv6"),
    },
    objects.ServicePort: {"protocol": _PROTOCOLS},
    objects.Ingress: {"ipMode": ("VIP", "Proxy")},
    objects.EndpointSlice: {"addressType": ("IPv4", "IPv6", "FQDN")},
    objects.EndpointPort: {"protocol": _PROTOCOLS},
    objects.ContainerPort: {"protocol": _PROTOCOLS},
    objects.PodStatus: {"phase": ("Pending", "Running", "Succeeded", "Failed", "Unknown")},
}
# Present or former fields of Kubernetes that resemble one of ours beside them.
_REAL_FIELDS = {"appProtocol", "ipFamily", "restartPolicyRules"}
# Anybody may invent a label, so only letter case and punctuation count as a mistake in one.
_FREE_FORM = (objects.ProxyLabels,)
_VALID_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?")


class SpellingError(ValueError):
    """Its `path` leads from the object to the mapping that has the mistake."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.path = ""


class _Schema(NamedTuple):
    names: frozenset[str]
    # The fields that hold a struct, or a list of them.
    children: tuple[tuple[str, type[Struct]], ...]
    enumerations: tuple[tuple[str, tuple[str, ...]], ...]


def _structs_in(annotation: Any) -> Iterable[type[Struct]]:
    if isinstance(annotation, type) and issubclass(annotation, Struct):
        return [annotation]
    return [found for argument in get_args(annotation) for found in _structs_in(argument)]


@cache
def schema_of(struct: type[Struct]) -> _Schema:
    return _Schema(
        frozenset(field.encode_name for field in fields(struct)),
        tuple((field.encode_name, child) for field in fields(struct) for child in _structs_in(field.type)),
        tuple(_ENUMERATIONS.get(struct, {}).items()),
    )


@lru_cache(4096)
def field_mistake(struct: type[Struct], key: str) -> str | None:
    """What is wrong with a key that is not a field of the struct, if anything."""
    if "\xa0" in key:
        return f"unknown field {key!r} ({NO_BREAK_SPACE_HINT})"
    schema = schema_of(struct)
    meant = None if key in _REAL_FIELDS else probably_meant(key, schema.names)
    if meant and (struct not in _FREE_FORM or letters_of(key) == letters_of(meant)):
        return f"unknown field {key!r}: did you mean {meant!r}?"
    if "metadata" in schema.names and key != "kind":
        for name, child in schema.children:
            if name in ("metadata", "spec") and key in schema_of(child).names:
                return f"unknown field {key!r}: should it be indented under {name!r}?"
    return None


def _corrected(value: Any, field: str, allowed: tuple[str, ...]) -> Any:
    """A value that resembles none that we know is left to `resolve`: a newer Kubernetes may have added it."""
    if isinstance(value, list):
        return [_corrected(item, field, allowed) if isinstance(item, str) else item for item in value]
    if not isinstance(value, str) or not (meant := probably_meant(value, allowed)):
        return value
    if value.lower() != meant.lower():
        raise SpellingError(f"unknown {field} {value!r}: did you mean {meant!r}?")
    return meant


def check_spelling(value: dict[str, Any], struct: type[Struct]) -> None:
    """Correct the letter case of enumerated values in place, and raise `SpellingError` for any other slip.

    A value of the wrong type is passed over, for the conversion to report.
    """
    names, children, enumerations = schema_of(struct)
    for key in () if names.issuperset(value) else value:
        if key not in names and (mistake := field_mistake(struct, key)):
            raise SpellingError(mistake)
    for field, allowed in enumerations:
        if (written := value.get(field)) and written not in allowed:
            value[field] = _corrected(written, field, allowed)
    for field, child in children:
        if not (inner := value.get(field)):
            continue
        try:
            if type(item := inner) is dict:
                check_spelling(inner, child)
            elif type(inner) is list:
                for item in inner:
                    if type(item) is dict:
                        check_spelling(item, child)
        except SpellingError as error:
            error.path = f".{field}{'' if item is inner else f'[{inner.index(item)}]'}{error.path}"
            raise


def invalid_name(obj: objects.Object) -> str | None:
    """The first of the names that tie this object to others, if Kubernetes would refuse it."""
    metadata = obj.metadata
    labels = metadata.labels if isinstance(metadata, objects.ProxyMetadata) else None
    names = metadata.namespace, metadata.name, labels.service_name if labels else None
    return next((name for name in names if name and not _VALID_NAME.fullmatch(name)), None)
