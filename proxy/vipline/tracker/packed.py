"""Objects kept as MessagePack, which takes a quarter of the memory. They are read only when their Service changes."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import lru_cache
from typing import TypeVar

import msgspec

from vipline.kube.objects import Key
from vipline.resolve.candidates import MAX_CACHED_SLICES

T = TypeVar("T")
_ENCODER = msgspec.msgpack.Encoder()


class Packed(MutableMapping[Key, T]):
    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._decode_cached: Callable[[bytes], T] = lru_cache(MAX_CACHED_SLICES)(self._decode)
        self._content: dict[Key, bytes | T] = {}
        self._buffer = bytearray()

    def __setitem__(self, key: Key, obj: T) -> None:
        try:
            _ENCODER.encode_into(obj, self._buffer)  # What `encode` returns keeps up to half its size in spare room.
            self._content[key] = bytes(self._buffer)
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
