"""Delivering the objects of manifest files, and following the files."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable, Generator, Sequence

from vipline.errors import SourceError
from vipline.runtime.worker import Worker
from vipline.sources import Sink, SourceStatus
from vipline.sources.files.scanner import Scanner

log = logging.getLogger(__name__)

_CHECK_MILLISECONDS = 250
# This catches what inotify does not report: a network file system, or a link that points out of the directory.
_RESCAN_SECONDS = 30


class FileSource:
    def __init__(self, paths: Sequence[str], recursive: bool = False) -> None:
        self._stop = threading.Event()
        self._reload = threading.Event()
        self._scanner = Scanner(paths, self._stop, recursive)
        self._errors: list[str] = []
        self._description = ", ".join(paths)

    @property
    def status(self) -> SourceStatus:
        return SourceStatus(self._description, None, self._errors[0] if self._errors else None)

    def reload(self) -> None:
        """Soon read every file again, whether or not it looks changed, and log all that is wrong."""
        self._reload.set()

    async def load(self, sink: Sink) -> None:
        async with self._worker() as worker:
            await self._deliver_first(worker, sink)

    async def follow(self, sink: Sink, on_complete: Callable[[], None]) -> None:
        async with self._worker() as worker:
            await self._deliver_first(worker, sink)
            on_complete()
            triggers = self._scan_triggers()
            try:
                while await worker.call(next, triggers, False):
                    known = set(self._errors)
                    if self._reload.is_set():
                        self._reload.clear()
                        log.info("reading the files again")
                        await worker.call(self._scanner.forget_signatures)
                        known.clear()
                    await self._deliver(worker, sink)
                    for error in self._errors:
                        if error not in known:
                            log.error("%s; its last good objects stay", error)
            finally:
                worker.submit(triggers.close)

    @contextlib.asynccontextmanager
    async def _worker(self) -> AsyncIterator[Worker]:
        self._stop.clear()
        async with Worker("files") as worker:
            try:
                yield worker
            finally:
                self._stop.set()

    async def _deliver_first(self, worker: Worker, sink: Sink) -> None:
        """With no last good objects to fall back on, going on would remove the rules of a broken file."""
        for _ in range(8):
            await self._deliver(worker, sink)
            if not self._scanner.has_unfinished_files:
                break
            await asyncio.sleep(_CHECK_MILLISECONDS / 1000)
        if self._errors:
            more = f" (and {len(self._errors) - 1} more)" if len(self._errors) > 1 else ""
            raise SourceError(self._errors[0] + more)

    async def _deliver(self, worker: Worker, sink: Sink) -> None:
        changes, self._errors = await worker.call(self._scanner.scan)
        for (kind, key), obj in changes.items():
            if obj:
                sink.put(obj)
            else:
                sink.delete(kind, key)

    def _scan_triggers(self) -> Generator[bool, None, None]:
        """It blocks until the files may have changed, and ends when the source is stopped."""
        scanned = -float("inf")
        with contextlib.closing(self._changes()) as changes:
            for has_changed in changes:
                is_due = self._scanner.has_unfinished_files or time.monotonic() > scanned + _RESCAN_SECONDS
                if has_changed or is_due or self._reload.is_set():
                    scanned = time.monotonic()
                    yield True

    def _changes(self) -> Generator[bool, None, None]:
        """Several times a second, whether inotify has reported something, or may have missed it."""
        import watchfiles

        last_failure = ""
        while not self._stop.wait(0.05):
            directories = self._scanner.directories()
            try:
                if not directories:
                    raise FileNotFoundError
                batches = watchfiles.watch(
                    *(directory for directory, _ in directories),
                    watch_filter=None,
                    recursive=False,
                    debounce=_CHECK_MILLISECONDS,
                    stop_event=self._stop,
                    rust_timeout=_CHECK_MILLISECONDS,
                    yield_on_timeout=True,
                    ignore_permission_denied=True,
                )
                with contextlib.closing(batches):
                    for number, batch in enumerate(batches):
                        yield bool(batch) or number == 0
                        if self._scanner.directories() != directories:
                            break
            except Exception as error:  # For example, a file's name is not UTF-8, or inotify is at its limit.
                if not isinstance(error, FileNotFoundError) and str(error) != last_failure:
                    log.warning("cannot watch the files, so they are checked each second until that works: %s", error)
                    last_failure = str(error)
                if not self._stop.wait(1):
                    yield True
