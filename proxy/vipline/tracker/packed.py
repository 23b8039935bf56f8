"""Objects kept as MessagePack, which takes a quarter of the room. They are read only when their Service changes."""

from collections.abc import Callable, Iterator, MutableMapping
from functools import lru_cache
from typing import TypeVar

import msgspec

from vipline.kube.objects import Key
from vipline.resolve.candidates import MAX_KEPT_SLICES

T = TypeVar("T")
_ENCODER = msgspec.msgpack.Encoder()


class Packed(MutableMapping[Key, T]):
    def __init__(self, kind: type[T]) -> None:
        self._kind, self._decode = kind, msgspec.msgpack.Decoder(kind).decode
        self._decode_and_keep: Callable[[bytes], T] = lru_cache(MAX_KEPT_SLICES)(self._decode)
        self._content: dict[Key, bytes | T] = {}

    def __setitem__(self, key: Key, obj: T) -> None:
        try:
            self._content[key] = _ENCODER.encode(obj)
        except (OverflowError, UnicodeError):  # YAML can spell numbers and text that MessagePack cannot hold.
            self._content[key] = obj

    def __getitem__(self, key: Key) -> T:
        found = self._content[key]
        return self._decode(found) if isinstance(found, bytes) else found

    def kept(self, key: Key) -> T:
        """The very object of an earlier call, if that was recent. What is worked out from it can then be kept too."""
        found = self._content[key]
        return self._decode_and_keep(found) if isinstance(found, bytes) else found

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
        """It decodes nothing, and so is quick."""
        packed = text.encode(errors="replace")
        return (key for key, it in self._content.items() if not isinstance(it, bytes) or packed in it)

    def copy(self) -> "Packed[T]":
        """It decodes nothing, and so is quick."""
        copy = Packed(self._kind)
        copy._content = self._content.copy()
        return copy
