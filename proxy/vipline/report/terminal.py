"""Results on standard output, and progress on a terminal."""

import contextlib
import io
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Protocol

import click
import msgspec

from vipline.report import Styled, Text
from vipline.runtime.logs import printable

_QUIET_SECONDS = 1.5

output_option = click.option(
    "-o", "--output", type=click.Choice(["text", "json"]), default="text", help="The form of the result."
)


class Report(Protocol):
    def text(self) -> Text: ...


def write(chunks: Iterable[str]) -> None:
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):  # An ASCII locale cannot encode every name.
            sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
        sys.stdout.writelines(chunks)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would complain
        raise click.exceptions.Exit(128 + signal.SIGPIPE) from None


def write_text(lines: Text) -> None:
    is_coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    write(f"{_coloured(line) if is_coloured else printable(line.text)}\n" for line in lines)


def _coloured(line: Styled) -> str:
    text = printable(line.text)
    style = line.style
    if style in ("bold", "dim"):
        return click.style(text, bold=style == "bold" or None, dim=style == "dim" or None)
    return click.style(text, fg=style) if style else text


def write_json(value: object, *, on_one_line: bool = False) -> None:
    import json

    # Not msgspec's encoder: this one escapes every character that a terminal might obey.
    write([json.dumps(msgspec.to_builtins(value), indent=None if on_one_line else 2), "\n"])


def show(report: Report, output: str, *, on_one_line: bool = False) -> None:
    if output == "json":
        write_json(report, on_one_line=on_one_line)
    else:
        write_text(report.text())


@contextlib.contextmanager
def progress(doing: str | Callable[[], str]) -> Iterator[None]:
    """Silent unless the work is slow and somebody is watching."""
    if not sys.stderr.isatty():
        yield
        return
    done = threading.Event()
    started = time.monotonic()

    def tick() -> None:
        if done.wait(_QUIET_SECONDS):
            return
        while not done.is_set():
            print(
                f"{doing if isinstance(doing, str) else doing()}... {time.monotonic() - started:.0f} s",
                end="\r",
                file=sys.stderr,
                flush=True,
            )
            done.wait(0.5)
        print("\x1b[K", end="", file=sys.stderr, flush=True)

    thread = threading.Thread(target=tick, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
