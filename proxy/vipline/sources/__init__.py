"""Where objects come from: the Kubernetes API, or manifest files."""

from collections.abc import Callable, Collection, Set
from typing import NamedTuple, Protocol

from vipline.config.settings import Settings
from vipline.kube.objects import Key, Object


class Sink(Protocol):
    """Takes objects, on the event loop's thread. Putting an object that is already there costs little."""

    def put(self, obj: Object) -> None: ...

    def holds(self, obj: Object) -> bool:
        """Whether an equal object is there, so that putting this one would change nothing."""

    def delete(self, kind: type[Object], key: Key) -> None: ...

    def retain(self, kind: type[Object], keys: Collection[Key]) -> None:
        """Delete every other object of this kind."""

    def set_api_addresses(self, addresses: Set[str]) -> None:
        """The addresses that the source connects to. No rule of ours will drop packets to them."""


class SourceStatus(NamedTuple):
    # The API server, or the paths of the manifests.
    description: str
    # The Unix time of the API server's last response, not counting errors. Files have none.
    last_contact: float | None
    # One line about the newest failure that still lasts.
    failure: str | None

    @property
    def is_reachable(self) -> bool:
        return self.last_contact is not None and self.failure is None


class Source(Protocol):
    @property
    def status(self) -> SourceStatus: ...

    async def load(self, sink: Sink) -> None:
        """Deliver every object once, or soon raise `SourceError`."""

    async def follow(self, sink: Sink, on_complete: Callable[[], None]) -> None:
        """Deliver every object, call `on_complete`, then deliver changes until cancelled.

        Transient failures are retried. `SourceError` is raised only for what an operator has to fix.
        """


def open_source(settings: Settings, read_only: bool = False) -> Source:
    """`read_only` is for a command that changes nothing."""
    if settings.files:
        from vipline.sources.files import FileSource

        return FileSource(settings.files, settings.recursive)
    from vipline.sources.api import ApiSource

    return ApiSource(settings, read_only)
