"""Decoding lists and watch streams as they arrive. There is no I/O here. Bad input raises `MalformedResponse`."""

import contextlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypeVar

from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder

from vipline.kube.objects import Key, Node, Object, ServiceCIDR
from vipline.sources.api.failures import ApiStatus, MalformedResponse

MAX_EVENT_BYTES = 16 << 20
MAX_UNDECODED_BYTES = 64 << 20

_ITEMS = re.compile(rb'"items"\s*:\s*\[\s*(\{\s*"[^"]*")')
_COMMA_AT_END = re.compile(rb",\s*\Z")
_MAX_HEAD_BYTES = 64 << 10
_MAX_INDENT_BYTES = 64
_MAX_CUTS_TRIED = 3

T = TypeVar("T")


class ListMetadata(Struct, gc=False, rename={"version": "resourceVersion", "next_page": "continue"}):
    version: str | None = None
    next_page: str | None = None
    name: str = ""
    namespace: str | None = None


class _Envelope(Struct, gc=False):
    metadata: ListMetadata


class _Page(Struct):
    items: Raw
    metadata: ListMetadata | None = None


class WatchEvent(Struct, gc=False):
    type: Literal["ADDED", "MODIFIED", "DELETED", "BOOKMARK", "ERROR"]
    object: Raw


class Unreadable(NamedTuple):
    """An object with a field of the wrong type. It must not hold up the others."""

    key: Key
    reason: str


_Json = bytes | bytearray | Raw
_decode_envelope = Decoder(_Envelope).decode
_decode_page = Decoder(_Page).decode
_decode_event = Decoder(WatchEvent).decode
_decode_raws = Decoder(list[Raw] | None).decode
_decode_status = Decoder(ApiStatus).decode


def _checked(decode: Callable[[_Json], T], data: _Json) -> T:
    try:
        return decode(data)
    except RecursionError:
        raise MalformedResponse("the response is nested too deeply") from None
    except (DecodeError, UnicodeError) as error:
        raise MalformedResponse(f"the response cannot be decoded: {error}") from None


def version_of(raw: Raw) -> str | None:
    return _checked(_decode_envelope, raw).metadata.version


def status_of(raw: Raw) -> ApiStatus:
    return _checked(_decode_status, raw)


class ObjectDecoder:
    def __init__(self, kind: type[Object]) -> None:
        self._decode_one = Decoder(kind).decode
        self._decode_many = Decoder(list[kind]).decode  # type: ignore[valid-type]
        self._is_namespaced = kind not in (Node, ServiceCIDR)

    def key(self, raw: Raw) -> Key:
        metadata = _checked(_decode_envelope, raw).metadata
        return (metadata.namespace or "default") if self._is_namespaced else "", metadata.name

    def object(self, raw: Raw) -> Object | Unreadable:
        try:
            obj: Object = self._decode_one(raw)
        except (DecodeError, UnicodeError, RecursionError) as error:
            return Unreadable(self.key(raw), str(error))
        return obj

    def array(self, data: _Json) -> list[Object | Unreadable]:
        try:
            return self._decode_many(data)
        except (DecodeError, UnicodeError, RecursionError):
            return [self.object(raw) for raw in _checked(_decode_raws, data) or ()]


class PageReader:
    """Decodes one response to a list request, and holds only the items that are not yet complete.

    msgspec cannot decode a stream, and scanning JSON in Python is too slow. But the items of a list begin alike, so
    the buffer is cut before the last thing that looks like the beginning of one. That may be a wrong guess, deep
    inside an item, but then what comes before it is not a JSON array, and msgspec says so.
    """

    def __init__(self, decoder: ObjectDecoder) -> None:
        self.metadata = ListMetadata()  # Known after `end`.
        self._decoder = decoder
        self._buffer = bytearray()  # Once the head has been found, this starts at the bracket before the items.
        self._head = self._item_start = b""
        self._retry_at_size = 0

    def feed(self, data: bytes) -> list[Object | Unreadable]:
        self._buffer += data
        if len(self._buffer) > MAX_UNDECODED_BYTES:
            raise MalformedResponse(f"an item of the list is longer than {MAX_UNDECODED_BYTES >> 20} MiB")
        if len(self._buffer) < self._retry_at_size:
            return []
        items = self._complete_items() if self._head or self._find_head() else []
        # Waiting for the buffer to double keeps the work on a large item in proportion to its size.
        self._retry_at_size = 0 if items else 2 * len(self._buffer)
        return items

    def end(self) -> list[Object | Unreadable]:
        page = _checked(_decode_page, self._head + self._buffer)
        if not page.metadata or not page.metadata.version:
            raise MalformedResponse("the list has no resourceVersion")
        self.metadata = page.metadata
        return self._decoder.array(page.items)

    def _find_head(self) -> bool:
        if found := _ITEMS.search(self._buffer, 0, _MAX_HEAD_BYTES):
            head = bytes(self._buffer[: self._buffer.index(b"[", found.start())])
            with contextlib.suppress(MalformedResponse):
                _checked(_decode_page, head + b"[]}")  # The list's own items, and not something deeper.
                self._head = head
                self._item_start = bytes(found[1])
                del self._buffer[: len(head)]
        return bool(self._head)

    def _complete_items(self) -> list[Object | Unreadable]:
        for comma in itertools.islice(self._cuts(), _MAX_CUTS_TRIED):
            array = self._buffer[: comma + 1]
            array[-1:] = b"]"
            with contextlib.suppress(MalformedResponse):
                items = self._decoder.array(array)
                del self._buffer[1 : comma + 1]
                return items
        return []

    def _cuts(self) -> Iterator[int]:
        """The positions of the commas that may separate two items, from the last to the first."""
        start = len(self._buffer)
        while (start := self._buffer.rfind(self._item_start, 0, start)) > 0:
            if comma := _COMMA_AT_END.search(self._buffer, max(0, start - _MAX_INDENT_BYTES), start):
                yield comma.start()


class EventSplitter:
    """Events end at the newline byte, and nowhere else. No byte is searched twice."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, data: bytes) -> Iterator[WatchEvent]:
        *lines, rest = data.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial + lines[0])
            self._partial.clear()
        self._partial += rest
        for line in lines:
            if line and not line.isspace():
                yield _checked(_decode_event, line)
        if len(self._partial) > MAX_EVENT_BYTES:
            raise MalformedResponse(f"a watch event is longer than {MAX_EVENT_BYTES >> 20} MiB")

    def end(self) -> None:
        if self._partial.strip():
            raise ConnectionError("the watch ended in the middle of an event")
