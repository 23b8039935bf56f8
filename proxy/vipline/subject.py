"""What a command reports on, and the one way in which it is loaded into a tracker."""

import dataclasses
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from vipline import __version__
from vipline.backend import AnyBackend, load_backend
from vipline.config.settings import Settings
from vipline.control import client
from vipline.control.state import ProxyState, Question, unpack_settings
from vipline.errors import ConfigError, Unavailable
from vipline.kernel import netns
from vipline.kernel.host import read_host
from vipline.kube.objects import Object
from vipline.sources import Sink, open_source
from vipline.startup import tracker_for
from vipline.tracker import Delta, Inputs, Tracker
from vipline.tracker.inputs import load_inputs

if TYPE_CHECKING:
    from vipline.sources.api import ApiSource

log = logging.getLogger(__name__)

_T = TypeVar("_T")


class Subject(NamedTuple):
    """What a command reports on: what the running proxy knows or, without an answer, the source in the settings."""

    settings: Settings
    answer: client.Answer | None = None
    # The objects of the source, if they have been read already. A pipe cannot be read again.
    objects: Sequence[Object] | None = None

    @property
    def state(self) -> ProxyState | None:
        return self.answer.state if self.answer else None

    @property
    def question(self) -> Question | None:
        return self.answer.question if self.answer else None

    def inputs(self) -> Inputs:
        assert self.answer
        state = self.answer.state
        if not state.sync.has_begun:
            reason = state.source.failure or "try again in a moment"
            raise Unavailable(f"the running proxy has not yet read all of {state.source.description}: {reason}")
        return self.answer.inputs


def qualified(name: str, namespace: str = "default") -> str:
    return name if "/" in name else f"{namespace}/{name}"


def require_service(tracker: Tracker, service: str) -> None:
    if service not in tracker.services():
        raise ConfigError(f"there is no Service {service}: `vipline status` lists them")


def ask_again(subject: Subject, question: Question | None) -> Subject:
    again = ask_running_proxy(subject.settings, question)
    if not again.answer:
        raise Unavailable("the running proxy has just stopped")
    return again


def ask_running_proxy(settings: Settings, question: Question | None = None) -> Subject:
    """The settings are used only where no proxy runs that can be asked."""
    try:
        answer = client.ask(settings.netns, question)
    except client.CannotAsk as error:
        log.warning("%s. This is not its answer: give the flags that it was started with", error)
        return Subject(settings)
    return subject_of(answer, settings) if answer else Subject(settings)


def subject_of(answer: client.Answer, settings: Settings) -> Subject:
    if answer.state.version != __version__:
        log.warning(
            "the running proxy is vipline %s, and this command is %s: rules may differ for that reason alone",
            answer.state.version,
            __version__,
        )
    return Subject(dataclasses.replace(unpack_settings(answer.state.settings), netns=settings.netns), answer)


def read_source(settings: Settings, sink: Sink) -> None:
    import asyncio

    asyncio.run(open_source(settings, read_only=True).load(sink))


def load(subject: Subject, tracker: Tracker, *, on_host: bool) -> Delta:
    """Fill an empty tracker. A running proxy's answer has the host's facts, whatever `on_host` says."""
    if subject.answer:
        return load_inputs(tracker, subject.inputs())
    if subject.objects is None:
        read_source(subject.settings, tracker)
    for obj in subject.objects or ():
        tracker.put(obj)
    if on_host:
        with netns.inside(subject.settings.netns):
            tracker.set_host(read_host(tracker.route_ranges))
    return tracker.collect()


def log_problems(tracker: Tracker) -> None:
    for problem in tracker.problems():
        log.warning("Service %s: %s", problem.service, problem.message)


def load_offline(subject: Subject, warn: bool = True) -> tuple[AnyBackend, Tracker]:
    """Resolve the Services without reading the kernel. With no running proxy, the host is assumed dual-stack."""
    backend = load_backend(subject.settings.mode, subject.settings)
    tracker = tracker_for(subject.settings, backend)
    load(subject, tracker, on_host=False)
    if warn:
        log_problems(tracker)
    return backend, tracker


def read_api(settings: Settings, read: Callable[["ApiSource"], Awaitable[_T]]) -> _T:
    """Read from the API server once, for an object that the proxy does not watch."""
    import asyncio

    from vipline.sources.api import ApiSource

    async def in_session() -> _T:
        source = ApiSource(settings, read_only=True)
        await source.client.credentials.current()
        async with source.client.session(lambda _: None):
            return await read(source)

    return asyncio.run(in_session())
