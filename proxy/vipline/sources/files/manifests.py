"""From the documents of one file to objects."""

import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar, cast

import msgspec
from msgspec.structs import replace

from vipline.addresses import family_of
from vipline.config.documents import read_documents
from vipline.config.stream import NO_BREAK_SPACE_HINT, display_name
from vipline.did_you_mean import probably_meant
from vipline.errors import SourceError
from vipline.kube.objects import Endpoints, EndpointSlice, Key, Node, Object, Pod, Service, ServiceCIDR, Slim, key_of
from vipline.sources.files.spelling import SpellingError, check_spelling

# By API group, since Knative and others have a Service of their own.
KINDS: dict[tuple[str, str], type[Object]] = {
    ("", "Service"): Service,
    ("", "Endpoints"): Endpoints,
    ("", "Pod"): Pod,
    ("", "Node"): Node,
    ("discovery.k8s.io", "EndpointSlice"): EndpointSlice,
    ("networking.k8s.io", "ServiceCIDR"): ServiceCIDR,
}
_GROUPS = {kind: group for group, kind in KINDS}
_MAX_LISTS = 100
MAX_COMBINATIONS = 250_000


class _HasKind(Protocol):
    kind: ClassVar[str]


T = TypeVar("T", bound=_HasKind)
Identity = tuple[type[Object], Key]


class LocatedObject(NamedTuple):
    object: Object
    where: str


def describe(identity: tuple[type[Any], Key]) -> str:
    return f"{identity[0].kind} {'/'.join(filter(None, identity[1]))}"


def read_manifests(path: str, stop: threading.Event | None = None) -> dict[Identity, LocatedObject]:
    """Whatever the file holds, the only exceptions are `SourceError` and, once `stop` is set, `CancelledError`."""
    found: dict[Identity, LocatedObject] = {}
    where = display_name(path)
    try:
        for document in read_documents(path, stop):
            where = f"{display_name(path)}:{document.line}"
            for obj in objects_in(document.value, where):
                if stop and stop.is_set():
                    raise CancelledError
                identity = type(obj), key_of(obj)
                if identity in found:
                    raise SourceError(f"{where}: {describe(identity)} is already defined at {found[identity].where}")
                found[identity] = LocatedObject(obj, where)
    except (SourceError, CancelledError):
        raise
    except Exception as error:
        raise SourceError(f"{where}: cannot be read: {error!r}") from None
    return found


def objects_in(
    value: Any, where: str, implied: Mapping[str, Any] = {}, place: str = "", depth: int = 0
) -> Iterator[Object]:
    """The items of a typed list, as the API serves it, have their kind `implied`."""
    if value is None:
        return
    if depth > _MAX_LISTS:
        raise SourceError(f"{where}: lists are nested deeper than the limit of {_MAX_LISTS}")
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from objects_in(item, where, implied, f" items[{index}]:", depth + 1)
        return
    if not isinstance(value, dict):
        hint = f" ({NO_BREAK_SPACE_HINT})" if isinstance(value, str) and "\xa0" in value else ""
        raise SourceError(f"{where}:{place} expected a Kubernetes object, got {type(value).__name__}{hint}")
    kind, version = (value.get(field) or implied.get(field) for field in ("kind", "apiVersion"))
    if not isinstance(kind, str):
        if version or "metadata" in value or "items" in value:
            raise SourceError(f"{where}:{place} this object has no kind (is the file cut short?)")
    elif kind == "List" or kind.removesuffix("List") in _GROUPS.keys() - {kind}:
        if "items" not in value and (key := next((item for item in value if probably_meant(item, ["items"])), None)):
            raise SourceError(f"{where}:{place} unknown field {key!r}: did you mean 'items'?")
        implied = {"kind": kind.removesuffix("List"), "apiVersion": version}
        yield from objects_in(value.get("items"), where, implied, depth=depth + 1)
    elif not isinstance(version, str):
        if kind in _GROUPS:
            raise SourceError(f"{where}:{place} this {kind} has no apiVersion")
    elif target := KINDS.get((version.rpartition("/")[0], kind)):
        yield from filter(None, [convert(value, target, f"{where}:{place}")])
    elif mistake := kind_mistake(version, kind):
        raise SourceError(f"{where}:{place} {mistake}")


@lru_cache(256)
def kind_mistake(version: str, kind: str) -> str | None:
    """What is wrong with a kind that we do not read, if anything. A custom resource may have any name."""
    group = version.rpartition("/")[0]
    if kind in _GROUPS and ("." not in group or group in _GROUPS.values() or probably_meant(group, [_GROUPS[kind]])):
        return f"a {kind} has apiVersion {_GROUPS[kind]}{'/' * bool(_GROUPS[kind])}v1, not {version}"
    ours = [name for name, its_group in _GROUPS.items() if its_group == group] + ([] if group else ["List"])
    if meant := probably_meant(kind, ours):
        return f"unknown kind {kind!r}: did you mean {meant!r}?"
    return None


def convert(value: dict[str, Any], target: type[T], where: str) -> T | None:
    metadata = value["metadata"] if isinstance(value.get("metadata"), dict) else {}
    if "name" not in metadata and "generateName" in metadata:
        return None  # A hook that has not been created yet.
    if isinstance(namespace := metadata.get("namespace"), str):
        metadata["namespace"] = namespace.replace("/", "%2F")  # This way namespace/name has one meaning.
    try:
        check_spelling(value, cast(type[Slim], target))
        obj: Any = msgspec.convert(value, target)
        msgspec.json.encode(obj)  # It fails on text that could not be written to a rule or a log either.
    except SpellingError as error:
        problem = f"{error}" + f" - at `{error.path[1:]}`" * bool(error.path)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`")
    except UnicodeEncodeError:
        problem = "it has half of a surrogate pair, such as \\ud800, which is not text"
    else:
        if _combinations(obj) <= MAX_COMBINATIONS:
            return cast(T, _with_address_type(obj) if isinstance(obj, EndpointSlice) else obj)
        problem = f"its ports times its addresses are more than the limit of {MAX_COMBINATIONS:,}"
    parts = metadata.get("namespace"), metadata.get("name")
    name = "/".join(part for part in parts if part and isinstance(part, str))
    raise SourceError(f"{where} {target.kind} {name or 'without a name'}: {problem}")


def _with_address_type(endpoint_slice: EndpointSlice) -> EndpointSlice:
    """Where `addressType` is left out, the first address tells it. `resolve` reports any that does not fit."""
    if endpoint_slice.address_type:
        return endpoint_slice
    first = next((endpoint.addresses[0] for endpoint in endpoint_slice.endpoints or () if endpoint.addresses), "")
    return replace(endpoint_slice, address_type=f"IPv{family_of(first)}")


def _combinations(obj: Object) -> int:
    """Ports times addresses. Each costs the event loop some work, and a file of a few kB can ask for millions."""
    if isinstance(obj, EndpointSlice):
        return len(obj.ports or ()) * len(obj.endpoints or ())
    if isinstance(obj, Endpoints):
        return sum(
            len(subset.ports or ()) * len((subset.addresses or ()) + (subset.not_ready_addresses or ()))
            for subset in obj.subsets or ()
        )
    if isinstance(obj, Service) and obj.spec:
        ingress = obj.status.load_balancer.ingress if obj.status and obj.status.load_balancer else None
        return len(obj.spec.ports or ()) * (1 + len(obj.spec.external_ips or ()) + len(ingress or ()))
    return 0
