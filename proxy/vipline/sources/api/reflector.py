"""Keeping a sink equal to one resource of the API: list once, then watch for as long as the server allows."""

import asyncio
import logging
import math
import random
import time

from vipline.errors import SourceError
from vipline.sources import Sink
from vipline.sources.api.backoff import Backoff, relist_window
from vipline.sources.api.client import ApiClient
from vipline.sources.api.failures import FAILURES, MalformedResponse, ReadTimeout, StatusError, Unreachable
from vipline.sources.api.lister import Lister, Resource, warn_unreadable
from vipline.sources.api.wire import EventSplitter, ObjectDecoder, Unreadable, WatchEvent, status_of, version_of

log = logging.getLogger(__name__)

# While a list is further off than this, we watch from the server's newest version, so that changes keep coming.
WATCH_AHEAD_SECONDS = 3.0
# A server sends bookmarks about once a minute, but nothing at all to a watch whose version it has not reached.
BOOKMARK_SECONDS = 70.0
# A watch can be refused by its first event, so it counts as working only after a moment, and as healthy later still.
_WORKING_SECONDS = 0.5
_HEALTHY_SECONDS = 10.0
_ABSENT_SECONDS = 60.0
# The counts of 5xx answers at which we dial again. If that does not help, the fault is every server's, and a new
# connection only interrupts the other watches, so it is done less often.
_FIRST_REDIALS = (3, 5, 8, 12)
_ERRORS_PER_REDIAL = 24
_MAX_RETRY_AFTER = 600.0
# A command that lists once waits this long in all for a server that says it is busy.
_LIST_ONCE_SECONDS = 30.0


class Reflector:
    def __init__(self, client: ApiClient, resource: Resource, sink: Sink) -> None:
        self.listed = asyncio.Event()
        self._client = client
        self._health = client.health
        self._resource = resource
        self._sink = sink
        self._lister = Lister(client, resource, sink)
        self._decoder = ObjectDecoder(resource.kind)
        self._failure_backoff = Backoff(0.2)
        self._expiry_backoff = Backoff(0.1)
        # The sink holds nothing newer than this version. It is empty where the server does not know ours.
        self._version = ""
        self._can_watch = False
        # When the next list is due. It is None while no event has been missed.
        self._list_at: float | None = 0.0
        # When to ask whether the server knows our version. It is None unless all is quiet since a failure.
        self._check_at: float | None = None
        self._malformed_version: str | None = None
        self._server_errors = 0

    async def list_once(self) -> None:
        deadline = time.monotonic() + _LIST_ONCE_SECONDS
        while True:
            try:
                await self._lister.list("")
                return
            except FAILURES as error:
                if self._skip_if_optional(error):
                    return
                if self._lister.drops_selector_after(error):
                    continue
                is_busy = isinstance(error, StatusError) and (error.code == 429 or error.retry_after)
                delay = self._backoff_after(error)
                if not is_busy or time.monotonic() + delay > deadline:
                    raise SourceError(self._health.explain(self._resource.name, error)) from None
            await asyncio.sleep(delay)

    async def follow(self) -> None:
        while True:
            try:
                await self._prepare_watch()
                started = time.monotonic()
                version = self._version
                await self._watch_until(self._list_at)
                if self._version != version:
                    self._failure_backoff.reset()
                # A watch ends at its timeout. One that ends at once must not be repeated at once.
                delay = 0 if time.monotonic() - started > 1 else self._failure_backoff.next()
            except FAILURES as error:
                if self._should_reconnect(error):
                    await self._client.reconnect()
                delay = 0 if self._lister.drops_selector_after(error) else self._after_failure(error)
            await asyncio.sleep(delay)

    def forget_version(self) -> None:
        """Another address may be another cluster's, where our version means nothing. Call it between two `follow`s."""
        self._version = ""
        self._check_at = None
        self._lister.restart()
        self._schedule_list()

    async def _prepare_watch(self) -> None:
        now = time.monotonic()
        if self._list_at is not None and self._list_at - now < WATCH_AHEAD_SECONDS:
            await asyncio.sleep(self._list_at - now)
            self._can_watch = False
            self._version = await self._lister.list(self._version)
            self._list_at = self._check_at = None
            self._health.recovered(self._resource.name)
            self.listed.set()
        elif not self._can_watch:
            self._version = await self._lister.newest_version(self._version)
        elif self._check_at is not None and self._check_at <= now:
            # After etcd is restored from a backup, only a list is told that our version is too new.
            await self._lister.newest_version(self._version)
            self._check_at = None
        self._can_watch = True

    async def _watch_until(self, deadline: float | None) -> None:
        timeout = asyncio.timeout(None if deadline is None else deadline - time.monotonic())
        try:
            async with timeout:
                await self._watch()
        except TimeoutError:
            if not timeout.expired():
                raise
        except MalformedResponse:
            # If the server garbles the same event again, only a list gets past it.
            if self._malformed_version == self._version:
                self._schedule_list()
            self._malformed_version = self._version
            raise

    async def _watch(self) -> None:
        query: dict[str, str | int] = {**self._lister.selectors, "watch": "true", "allowWatchBookmarks": "true"}
        query["resourceVersion"] = self._version
        if self._check_at is not None:
            query["timeoutSeconds"] = max(1, math.ceil(self._check_at - time.monotonic()))
        async with self._client.request("GET", self._resource.path, query) as response:
            loop = asyncio.get_running_loop()
            splitter = EventSplitter()
            timers = (
                loop.call_later(_WORKING_SECONDS, self._health.recovered, self._resource.name),
                loop.call_later(_HEALTHY_SECONDS, self._failure_backoff.reset),
                loop.call_later(_HEALTHY_SECONDS, self._expiry_backoff.reset),
            )
            try:
                while data := await response.read():
                    for event in splitter.feed(data):
                        self._deliver(event)
                splitter.end()
            finally:
                for timer in timers:
                    timer.cancel()
        self._health.recovered(self._resource.name)

    def _deliver(self, event: WatchEvent) -> None:
        if event.type == "ERROR":
            raise StatusError(status_of(event.object))
        version = version_of(event.object)
        if event.type == "DELETED":
            self._sink.delete(self._resource.kind, self._decoder.key(event.object))
        elif event.type != "BOOKMARK":
            if isinstance(obj := self._decoder.object(event.object), Unreadable):
                warn_unreadable(self._resource, obj)
            else:
                self._sink.put(obj)
        self._version = version or self._version
        self._check_at = None

    def _should_reconnect(self, error: Exception) -> bool:
        """Counts the 5xx answers since the resource was last read, and says when to try another connection."""
        if not self._health.is_failing(self._resource.name):
            self._server_errors = 0
        if not isinstance(error, StatusError) or error.code < 500 or error.is_too_new:
            return False
        self._server_errors += 1
        return self._server_errors in _FIRST_REDIALS or self._server_errors % _ERRORS_PER_REDIAL == 0

    def _after_failure(self, error: Exception) -> float:
        """Returns the delay. Only a resourceVersion that the server rejects causes a relist."""
        if self._skip_if_optional(error):
            self._schedule_list()
            return _ABSENT_SECONDS * random.uniform(1, 2)
        if isinstance(error, StatusError) and (error.is_too_old or error.is_too_new) and self._version:
            log.debug("%s will be listed again: %s", self._resource.name, error)
            if error.is_too_new or not self._can_watch:
                self._version = ""  # Not even a list can be asked for at our version.
            self._schedule_list()
            return max(self._expiry_backoff.next(), _retry_after(error))
        self._check_at = time.monotonic() + BOOKMARK_SECONDS
        was_cut = isinstance(error, ConnectionError) and not isinstance(error, Unreachable | ReadTimeout)
        self._health.failed(self._resource.name, error, is_routine=was_cut)
        return self._backoff_after(error)

    def _schedule_list(self) -> None:
        """When a server restarts, every node relists at once. The larger their lists, the wider they spread."""
        self._can_watch = False
        if self._list_at is None:
            self._list_at = time.monotonic() + random.uniform(0, relist_window(self._lister.last_size))

    def _backoff_after(self, error: Exception) -> float:
        if isinstance(error, Unreachable):
            return 0
        is_list_due = self._list_at is not None and self._list_at <= time.monotonic()
        max_delay = relist_window(self._lister.last_size) if is_list_due else 0
        return max(self._failure_backoff.next(max_delay), _retry_after(error))

    def _skip_if_optional(self, error: Exception) -> bool:
        """A server that is starting forbids everything for a moment, so 403 counts only before the first list."""
        if not isinstance(error, StatusError) or error.code not in ((404,) if self._lister.last_size else (403, 404)):
            return False
        name = self._resource.name
        if self._resource.when_refused == "fail" and not self.listed.is_set():
            raise SourceError(f"--watch-pods needs list and watch on {name}, which system:node-proxier lacks ({error})")
        if self._resource.when_refused != "skip":
            return False
        log.log(logging.DEBUG if self.listed.is_set() else logging.WARNING, "going on without %s: %s", name, error)
        self._health.recovered(name)
        self.listed.set()
        return True


def _retry_after(error: Exception) -> float:
    """A busy server tells every node the same time, so each adds a little."""
    if not isinstance(error, StatusError) or not error.retry_after:
        return 0
    return min(error.retry_after, _MAX_RETRY_AFTER) + random.random()
