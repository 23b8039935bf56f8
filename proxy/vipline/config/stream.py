"""The bytes of a file or pipe, read within a limit and until told to stop."""

import contextlib
import io
import os
import re
import select
import stat
import threading
from concurrent.futures import CancelledError
from typing import Protocol

from vipline.errors import SourceError

MAX_BYTES = 1 << 30
_POLL_MILLISECONDS = 100
NO_BREAK_SPACE_HINT = "there is a no-break space, U+00A0: replace it with an ordinary one"
_PASTE_SIGNS = {
    rb"(?m)^(\xef\xbb\xbf)?(```|~~~)": "there is a Markdown code fence: keep only the lines inside it",
    rb"(?m)(^ *-?|:)\xc2\xa0": NO_BREAK_SPACE_HINT,
}


def display_name(path: str) -> str:
    return "standard input" if path == "-" else path


class Bytes(Protocol):
    """What a parser reads."""

    name: str
    # The lines of the file that come before these bytes.
    lines_before: int

    def read(self, size: int = ...) -> bytes: ...

    def raise_if_stopped(self) -> None: ...

    def paste_hint(self) -> str:
        """For the message of a syntax error. It is empty unless the text shows signs of having been pasted."""


def _paste_hint(text: bytes) -> str:
    return next((f" ({hint})" for pattern, hint in _PASTE_SIGNS.items() if re.search(pattern, text)), "")


class Content(io.BytesIO):
    """Bytes that have been read already."""

    def __init__(self, name: str, data: bytes, lines_before: int = 0) -> None:
        super().__init__(data)
        self.name = name
        self.lines_before = lines_before

    def raise_if_stopped(self) -> None:
        """Only commands read whole files, and KeyboardInterrupt stops those."""

    def paste_hint(self) -> str:
        return _paste_hint(self.getvalue())


def read_whole(path: str) -> bytes:
    try:
        with contextlib.closing(InputStream(path, None)) as stream:
            return b"".join(iter(stream.read, b""))
    except OSError as error:
        raise SourceError(f"{display_name(path)}: {error.strerror}") from None


class InputStream:
    """Once `stop` is set, it raises `CancelledError`."""

    lines_before = 0

    def __init__(self, path: str, stop: threading.Event | None) -> None:
        self.name = display_name(path)
        self._stop = stop or threading.Event()
        # Without O_NONBLOCK, opening a named pipe would wait for its writer, out of the reach of `stop`.
        self._descriptor = os.dup(0) if path == "-" else os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._readable = select.poll()
        self._readable.register(self._descriptor, select.POLLIN)
        self._total = 0
        self._first_read = self._last_read = b""

    def close(self) -> None:
        os.close(self._descriptor)

    def raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    def read(self, size: int = 1 << 20) -> bytes:
        status = os.fstat(self._descriptor)
        if max(status.st_size, self._total) > MAX_BYTES:
            raise SourceError(f"{self.name}: larger than the limit of {MAX_BYTES >> 20} MiB")
        self.raise_if_stopped()
        while not self._readable.poll(_POLL_MILLISECONDS):
            self.raise_if_stopped()
        data = os.read(self._descriptor, size)
        self._total += len(data)
        if not self._total and stat.S_ISFIFO(status.st_mode):
            raise SourceError(f"{self.name}: nothing came through the pipe (did the command before it fail?)")
        self._first_read = self._first_read or data
        self._last_read = data or self._last_read
        return data

    def paste_hint(self) -> str:
        return _paste_hint(self._first_read + b"\n" + self._last_read)
