"""Reading the documents of a YAML or JSON file."""

import contextlib
import json
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from vipline.config.stream import Bytes, InputStream, display_name
from vipline.errors import SourceError


class ParsedDocument(NamedTuple):
    value: Any
    line: int


def _refuse(message: str) -> None:
    raise SourceError(message)


def read_documents(
    path: str, stop: threading.Event | None = None, on_duplicate: Callable[[str], None] = _refuse
) -> Iterator[ParsedDocument]:
    """Yield the documents that are not empty. A key that comes twice is an error, unless `on_duplicate` is given."""
    try:
        with contextlib.closing(InputStream(path, stop)) as stream:
            yield from parse_documents(stream, path.endswith(".json"), on_duplicate)
    except OSError as error:
        raise SourceError(f"{display_name(path)}: {error.strerror}") from None


def parse_documents(
    stream: Bytes, is_json: bool, on_duplicate: Callable[[str], None] = _refuse
) -> Iterator[ParsedDocument]:
    name = stream.name
    try:
        if is_json:
            yield ParsedDocument(_read_json(stream, on_duplicate), 1)
        else:
            # PyYAML costs start time and memory, so it is imported only for a file that needs it.
            from vipline.config.yaml_documents import read_yaml

            yield from map(ParsedDocument._make, read_yaml(stream, on_duplicate))
    except UnicodeDecodeError as error:
        raise SourceError(f"{name}: {error.reason} at byte {error.start}: save it as UTF-8") from None
    except RecursionError:
        raise SourceError(f"{name}: nested too deeply") from None
    except ValueError as error:
        raise SourceError(f"{name}: {error}") from None
    except MemoryError:
        raise SourceError(f"{name}: too large for the memory that this process may use") from None


def _read_json(stream: Bytes, on_duplicate: Callable[[str], None]) -> Any:
    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        """The parser holds the interpreter except while this runs, so signals and other threads depend on it."""
        stream.raise_if_stopped()
        made = dict(pairs)
        if len(made) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            on_duplicate(f"{stream.name}: the key {key!r} comes twice in one object")
        return made

    data = bytearray()
    while chunk := stream.read():
        data += chunk
    try:
        return json.loads(data, object_pairs_hook=make_object)
    except json.JSONDecodeError as error:
        raise SourceError(f"{stream.name}:{error.lineno}: not valid JSON: {error.msg}{stream.paste_hint()}") from None
