"""Building values from YAML, within limits.

PyYAML's parser takes the bytes, but we assemble its events: its own composer recurses without limit, which
crashes the process on deep nesting, and it cannot count what aliases expand to.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import yaml

from vipline.config.stream import Bytes
from vipline.errors import SourceError

MAX_NESTING = 100
# Aliases may add this many values, and a hundred more for each that is written out, up to the maximum.
FREE_ALIASED_VALUES = 1_000_000
ALIASED_PER_WRITTEN_VALUE = 100
MAX_ALIASED_VALUES = 50_000_000
# A long text counts as one more value for each of this many characters.
_CHARACTERS_PER_VALUE = 32

_MERGE_KEY = "<<"
_NO_KEY = object()
_SCALARS = yaml.SafeLoader("")
_TYPED_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("null", "bool", "int", "float")}
_MAX_TYPED_SCALAR = 64


def read_yaml(stream: Bytes, on_duplicate: Callable[[str], None]) -> Iterator[tuple[Any, int]]:
    """Yield each document that is not empty, with the number of its first line."""
    try:
        yield from _Assembler(stream.name, stream.lines_before + 1, on_duplicate).documents(stream)
    except yaml.MarkedYAMLError as error:
        line = stream.lines_before + 1 + (error.problem_mark.line if error.problem_mark else 0)
        tab = " (a tab? YAML is indented with spaces)" if "cannot start any token" in str(error.problem) else ""
        raise SourceError(f"{stream.name}:{line}: {error.problem}{stream.paste_hint() or tab}") from None
    except yaml.reader.ReaderError as error:
        raise SourceError(f"{stream.name}: {error.reason} at byte {error.position}: save it as UTF-8") from None


@lru_cache(4096)
def _plain_scalar(text: str) -> Any:
    """Timestamps stay text, as they do for Kubernetes."""
    tag = _SCALARS.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
    return _SCALARS.yaml_constructors[tag](_SCALARS, yaml.ScalarNode(tag, text)) if tag in _TYPED_TAGS else text


@dataclass(slots=True)
class _Open:
    """A collection whose end has not come yet."""

    value: Any
    anchor: str | None
    values_before: int
    key: Any = _NO_KEY
    # How many levels it has so far, itself and those that aliases bring included.
    depth: int = 1


class _Anchored(NamedTuple):
    value: Any
    values: int
    depth: int


class _Assembler:
    def __init__(self, name: str, first_line: int, on_duplicate: Callable[[str], None]) -> None:
        self._name = name
        self._first_line = first_line
        self._on_duplicate = on_duplicate
        self._open: list[_Open] = []
        self._anchors: dict[str, _Anchored] = {}
        self._keys: dict[str, str] = {}
        # The first counts every value, as if aliases were expanded. The second counts what is charged to aliases.
        self._values = self._aliased = 0
        self._written = 0

    def documents(self, stream: Bytes) -> Iterator[tuple[Any, int]]:
        line = 1
        parser: Any = yaml.CSafeLoader(stream)
        for event in iter(parser.get_event, None):
            kind = type(event)
            if not self._open:
                line = event.start_mark.line + self._first_line
            if kind is yaml.ScalarEvent:
                value = self._scalar(event)
            elif kind is yaml.MappingStartEvent or kind is yaml.SequenceStartEvent:
                self._start({} if kind is yaml.MappingStartEvent else [], event)
                continue
            elif kind is yaml.MappingEndEvent or kind is yaml.SequenceEndEvent:
                value = self._end(event)
            elif kind is yaml.AliasEvent:
                value = self._alias(event)
            else:
                continue
            if self._open:
                self._add(value, event)
            elif value is not None:
                yield value, line

    def _where(self, event: Any) -> str:
        return f"{self._name}:{event.start_mark.line + self._first_line}"

    def _scalar(self, event: Any) -> Any:
        value = event.value
        size = 1 + len(value) // _CHARACTERS_PER_VALUE
        is_key = self._open and self._open[-1].key is _NO_KEY and type(self._open[-1].value) is dict
        if is_key:
            value = self._keys.setdefault(value, value)
        elif (event.implicit[0] or event.tag in _TYPED_TAGS) and len(value) <= _MAX_TYPED_SCALAR:
            value = _plain_scalar(value)
        self._values += size
        self._written += 1
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, size, 0)
        return value

    def _start(self, value: Any, event: Any) -> None:
        self._check_depth(1, event)
        self._open.append(_Open(value, event.anchor, self._values))
        self._values += 1

    def _check_depth(self, depth: int, event: Any) -> None:
        """A value with this many levels is about to be put in the innermost open collection."""
        if len(self._open) + depth > MAX_NESTING:
            raise SourceError(f"{self._where(event)}: nested deeper than the limit of {MAX_NESTING}")
        if self._open:
            self._open[-1].depth = max(self._open[-1].depth, depth + 1)

    def _end(self, event: Any) -> Any:
        closed = self._open.pop()
        value = closed.value
        self._check_depth(closed.depth, event)
        if type(value) is dict and _MERGE_KEY in value:
            merged = value.pop(_MERGE_KEY)
            for other in merged if isinstance(merged, list) else [merged]:
                if not isinstance(other, dict):
                    raise SourceError(f"{self._where(event)}: only mappings can be merged with <<")
                self._count_aliased(len(other) * 10, event)  # Unlike an alias, a merge takes memory.
                value.update({key: item for key, item in other.items() if key not in value})
        if closed.anchor:
            self._anchors[closed.anchor] = _Anchored(value, self._values - closed.values_before, closed.depth)
        return value

    def _alias(self, event: Any) -> Any:
        if event.anchor not in self._anchors:
            raise SourceError(f"{self._where(event)}: no complete anchor &{event.anchor} comes before this alias")
        value, size, depth = self._anchors[event.anchor]
        self._check_depth(depth, event)
        self._values += size
        self._count_aliased(size, event)
        return value

    def _count_aliased(self, size: int, event: Any) -> None:
        self._aliased += size
        limit = min(FREE_ALIASED_VALUES + ALIASED_PER_WRITTEN_VALUE * self._written, MAX_ALIASED_VALUES)
        if self._aliased > limit:
            raise SourceError(f"{self._where(event)}: aliases expand past the limit of {limit:,} values")

    def _add(self, value: Any, event: Any) -> None:
        parent = self._open[-1]
        if type(parent.value) is list:
            parent.value.append(value)
        elif parent.key is not _NO_KEY:
            parent.value[parent.key] = value
            parent.key = _NO_KEY
        elif not isinstance(value, str):
            raise SourceError(f"{self._where(event)}: a key must be text (is this a template that was not rendered?)")
        else:
            if value in parent.value:
                self._on_duplicate(f"{self._where(event)}: the key {value!r} comes twice (is a --- missing?)")
            parent.key = value
