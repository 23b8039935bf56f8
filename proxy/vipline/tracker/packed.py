"""Objects kept as MessagePack, which takes a quarter of the memory. They are read only when their Service changes."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import lru_cache
from typing import TypeVar

import msgspec

from vipline.kube.objects import SLICE_CONTROLLER, Conditions, Key, ProxyLabels, SliceEndpoint
from vipline.resolve.candidates import MAX_CACHED_SLICES

T = TypeVar("T")
_ENCODER = msgspec.msgpack.Encoder()
# Two fields that hardly vary make up nearly half of a slice, so each is stored as an escape byte and a number.
# The first pair escapes that byte itself.
_READY = SliceEndpoint(conditions=Conditions(ready=True, serving=True, terminating=False))
_ABBREVIATIONS = (
    (b"\xc1", b"\xc1\x00"),
    (_ENCODER.encode(_READY)[1:], b"\xc1\x01"),
    (_ENCODER.encode(ProxyLabels(managed_by=SLICE_CONTROLLER))[1:], b"\xc1\x02"),
)


class Packed(MutableMapping[Key, T]):
    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._decode_cached: Callable[[bytes], T] = lru_cache(MAX_CACHED_SLICES)(self._decode)
        self._content: dict[Key, bytes | T] = {}
        self._buffer = bytearray()

    def _encode(self, obj: T) -> bytes:
        _ENCODER.encode_into(obj, self._buffer)  # What `encode` returns keeps up to half its size in spare room.
        packed = bytes(self._buffer)
        for whole, short in _ABBREVIATIONS:
            packed = packed.replace(whole, short)
        return packed

    def _decode(self, packed: bytes) -> T:
        for whole, short in reversed(_ABBREVIATIONS):
            packed = packed.replace(short, whole)
        return self._decoder.decode(packed)

    def __setitem__(self, key: Key, obj: T) -> None:
        try:
            self._content[key] = self._encode(obj)
        except (OverflowError, UnicodeError):  # YAML can spell numbers and text that MessagePack cannot hold.
            self._content[key] = obj

    def __getitem__(self, key: Key) -> T:
        found = self._content[key]
        return self._decode(found) if isinstance(found, bytes) else found

    def cached(self, key: Key) -> T:
        """Like indexing, but a recent call's object is reused, so that results can be cached by its identity."""
        found = self._content[key]
        return self._decode_cached(found) if isinstance(found, bytes) else found

    def get(self, key: Key, default: None = None) -> T | None:  # type: ignore[override]
        found = self._content.get(key)
        return self._decode(found) if isinstance(found, bytes) else found

    def __delitem__(self, key: Key) -> None:
        del self._content[key]

    def __contains__(self, key: object) -> bool:
        return key in self._content

    def __iter__(self) -> Iterator[Key]:
        return iter(self._content)

    def __len__(self) -> int:
        return len(self._content)

    def keys_mentioning(self, text: str) -> Iterator[Key]:
        """The keys of the objects that may contain `text`. Nothing is decoded, so this is quick."""
        packed = text.encode(errors="replace")
        return (
            key
            for key, packed_object in self._content.items()
            if not isinstance(packed_object, bytes) or packed in packed_object
        )

    def copy(self) -> "Packed[T]":
        """Nothing is decoded, so this is quick."""
        copy = Packed(self._kind)
        copy._content = self._content.copy()
        return copy
