"""Making a sink equal to one list of a resource."""

import asyncio
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from vipline.kube.objects import Key, Object, key_of
from vipline.sources import Sink
from vipline.sources.api.client import ApiClient, Query
from vipline.sources.api.failures import StatusError
from vipline.sources.api.wire import ObjectDecoder, PageReader, Unreadable

log = logging.getLogger(__name__)

_PAGE_SIZE = 500


class Resource(NamedTuple):
    kind: type[Object]
    path: str
    selectors: Mapping[str, str]
    # This says what to do if the first list is forbidden or unknown: try again, go on without it, or give up.
    when_refused: Literal["retry", "skip", "fail"] = "retry"
    # These only save traffic, and are left out for a server that does not know them.
    optional_selectors: Mapping[str, str] = {}

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def warn_unreadable(resource: Resource, obj: Unreadable) -> None:
    log.warning("%s %s is left as it was: %s", resource.kind.kind, "/".join(obj.key), obj.reason)


def _not_older_than(version: str) -> dict[str, str | int]:
    """The server can answer this from its cache. Without a version, it has to make sure of the newest state."""
    return {"resourceVersion": version, "resourceVersionMatch": "NotOlderThan"} if version else {}


@dataclass
class _Progress:
    """What has been read of a list. It outlasts a failed request, so that the next goes on from the same page."""

    next_page: str | None = None
    pages: int = 0
    size: int = 0
    keys: set[Key] = field(default_factory=set)
    changed: dict[Key, Object] = field(default_factory=dict)


class Lister:
    def __init__(self, client: ApiClient, resource: Resource, sink: Sink) -> None:
        self.last_size = 0  # This counts bytes of JSON.
        self.selectors = {**resource.selectors, **resource.optional_selectors}
        self._client = client
        self._resource = resource
        self._sink = sink
        self._decoder = ObjectDecoder(resource.kind)
        self._progress = _Progress()
        self._is_first = self._asks_for_pages = True

    def restart(self) -> None:
        self._progress = _Progress()

    def drops_selector_after(self, error: Exception) -> bool:
        """Whether the server may have refused an optional selector. If so, later requests go without."""
        if not isinstance(error, StatusError) or error.code != 400 or self.selectors == self._resource.selectors:
            return False
        log.info("asking for all %s, since the server takes no selector for them: %s", self._resource.name, error)
        self.selectors = dict(self._resource.selectors)
        self.restart()
        return True

    async def list(self, version: str) -> str:
        """Returns the version of the list, which is not older than `version`.

        Nothing is synced before the first lists are complete, so their objects go to the sink as they are decoded.
        A later list changes the sink all at once, or not at all, and until then holds only what differs.
        """
        while True:
            if not self._progress.next_page:
                self._progress = _Progress()
                if self._is_first:
                    self._sink.retain(self._resource.kind, ())  # An earlier attempt may have left some.
            try:
                listed = await self._read_page(self._query(version))
            except StatusError as error:
                if not self._progress.next_page or not (error.is_too_old or error.code == 400):
                    raise
                # The token is no longer taken, and the next might not last either.
                self._progress.next_page = None
                self._asks_for_pages = False
                continue
            if not self._progress.next_page:
                break
        progress = self._progress
        self._progress = _Progress()
        if self._is_first:
            # A server with a cache ignores the limit of a first list. Later, a limit could make it bypass the cache.
            self._is_first = False
            self._asks_for_pages = self._asks_for_pages and progress.pages > 1
        else:
            for obj in progress.changed.values():
                self._sink.put(obj)
            self._sink.retain(self._resource.kind, progress.keys)
        self.last_size = progress.size
        return listed

    async def newest_version(self, version: str) -> str:
        """Ask for a single object, to learn the server's version. It refuses if it has not reached `version`."""
        page = PageReader(self._decoder)
        query = {**self.selectors, **_not_older_than(version), "limit": 1}
        async with self._client.request("GET", self._resource.path, query) as response:
            while data := await response.read():
                page.feed(data)
        page.end()
        return page.metadata.version or ""

    def _query(self, version: str) -> Query:
        if self._progress.next_page:
            return {"continue": self._progress.next_page, "limit": _PAGE_SIZE}
        # Version 0 allows any state that the server has cached, however old, so only the first list may use it.
        query = {"resourceVersion": "0"} if self._is_first else _not_older_than(version)
        return {**query, "limit": _PAGE_SIZE} if self._asks_for_pages or not query else query

    async def _read_page(self, query: Query) -> str:
        page = PageReader(self._decoder)
        size = 0
        async with self._client.request("GET", self._resource.path, {**self.selectors, **query}) as response:
            while data := await response.read():
                size += len(data)
                self._take(page.feed(data))
                await asyncio.sleep(0)  # A long list must not hold up other changes.
        self._take(page.end())
        self._progress.next_page = page.metadata.next_page
        self._progress.pages += 1
        self._progress.size += size
        return page.metadata.version or ""

    def _take(self, items: Iterable[Object | Unreadable]) -> None:
        progress = self._progress
        for obj in items:
            if isinstance(obj, Unreadable):
                warn_unreadable(self._resource, obj)
                progress.keys.add(obj.key)
            elif self._is_first:
                self._sink.put(obj)
            else:
                progress.keys.add(key := key_of(obj))
                if not self._sink.holds(obj):
                    progress.changed[key] = obj
