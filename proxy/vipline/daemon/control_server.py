"""The server of the control socket, over which commands ask the running proxy."""

import asyncio
import collections
import contextlib
import itertools
import json
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, cast

import msgspec

from vipline import __version__
from vipline.backend import AnyBackend
from vipline.config.settings import Settings
from vipline.control import admission
from vipline.control.state import (
    Everything,
    Host,
    NodesQuestion,
    ProxyState,
    Question,
    SourceState,
    SyncState,
    pack_settings,
)
from vipline.daemon.history import History
from vipline.daemon.sync.observer import Observer, SyncReport
from vipline.kernel import instance
from vipline.kube.objects import Node, Object
from vipline.runtime.tasks import task_group
from vipline.runtime.worker import Worker
from vipline.sources import Source
from vipline.tracker import Inputs, Tracker, queries
from vipline.tracker.inputs import all_inputs, inputs_for

if TYPE_CHECKING:
    from vipline.sources.api import ApiSource

log = logging.getLogger(__name__)

# Encoding this many takes about a millisecond, after which a sync can have its turn.
_OBJECTS_PER_BATCH = 100
_CLIENT_SECONDS = 120.0
_QUESTION_SECONDS = 5.0
# Anybody can connect, and each connection costs a file descriptor until it is refused.
_MAX_UNPROVEN_CLIENTS = 32
# Each answer holds a copy of the store's index. At the limit the oldest is dropped, so that a new command gets in.
_MAX_ANSWERS = 16
_REPAIRS_KEPT = 20
_RETRY_SECONDS = 1.0
_MAX_QUESTION = 1 << 16
_AnyQuestion = Question | NodesQuestion | Everything
_QUESTIONS: msgspec.json.Decoder[_AnyQuestion] = msgspec.json.Decoder(_AnyQuestion)


class ControlServer(Observer):
    """Answers one question for each connection of an admitted command."""

    def __init__(self, settings: Settings, source: Source, tracker: Tracker, history: History) -> None:
        self._settings = settings
        self._source = source
        self._tracker = tracker
        self._history = history
        self._started = time.time()
        self._sync = SyncState()
        self._repairs: collections.deque[float] = collections.deque(maxlen=_REPAIRS_KEPT)

    def synced(self, report: SyncReport) -> None:
        self._sync = SyncState(time.time())
        if report.repaired:
            self._repairs.append(time.time())

    def failed(self, error: Exception, seconds: float) -> None:
        self._sync = SyncState(self._sync.last_success, self._sync.failures + 1, str(error))

    async def run(self) -> None:
        await _serve(instance.CONTROL, self._settings.netns, self._answer)

    async def _answer(self, client: socket.socket) -> None:
        question = await _receive_question(client)
        tracker = self._tracker
        if isinstance(question, Everything):
            inputs = all_inputs(tracker)
            await _send(client, _lines(self._state(inputs), inputs.objects))
        elif isinstance(question, NodesQuestion):
            await _send(client, [_encoded(await self._nodes(question.names))])
        elif question:
            services = (
                queries.services_at(tracker, question.destination) if question.destination else [question.service]
            )
            inputs = inputs_for(tracker, services)
            state = self._state(inputs)
            state.history = {service: state.history[service] for service in services if service in state.history}
            state.pod_addresses = queries.find_pod(tracker, question.pod) if question.pod else {}
            await _send(client, _lines(state, inputs.objects))

    async def _nodes(self, names: Sequence[str]) -> dict[str, Node | None]:
        if self._settings.files:
            return {}
        return await cast("ApiSource", self._source).read_nodes(names)

    def _state(self, inputs: Inputs) -> ProxyState:
        source = self._source.status
        verdicts = [(service, *entry) for service, unhealthy in inputs.unhealthy.items() for entry in unhealthy.items()]
        return ProxyState(
            version=__version__,
            started=self._started,
            time=time.time(),
            settings=pack_settings(self._settings),
            source=SourceState(source.description, source.last_contact, source.failure),
            sync=msgspec.structs.replace(self._sync, repairs=list(self._repairs)),
            host=Host.of(inputs.host),
            api_addresses=inputs.api_addresses,
            verdicts=verdicts,
            refused=list(inputs.refused.items()),
            history=self._history.events,
            service_count=self._tracker.service_count,
        )


async def serve_flows(namespace: str, backend: AnyBackend) -> None:
    """Serve the flow counts of a backend that relays traffic. Counting is costly, so only this socket does it."""

    async def answer(client: socket.socket) -> None:
        async with Worker("flows") as worker:
            counts = await worker.call(backend.count_flows)
        await asyncio.get_running_loop().sock_sendall(client, _encoded(list(counts.items())) + b"\n")

    if backend.traffic_path().kind == "relayed":
        await _serve(instance.FLOWS, namespace, answer)


async def _serve(channel: instance.Name, namespace: str, answer: Callable[[socket.socket], Awaitable[None]]) -> None:
    unproven = asyncio.Semaphore(_MAX_UNPROVEN_CLIENTS)
    # Of the answers in progress, the oldest first.
    deadlines: list[asyncio.Timeout] = []

    async def admits(client: socket.socket) -> bool:
        if admission.is_in_our_container(client):
            return True
        if unproven.locked():
            return False
        async with unproven:
            return await admission.proves_net_admin(client)

    async def answer_in_time(client: socket.socket) -> None:
        client.setblocking(False)
        async with asyncio.timeout(_CLIENT_SECONDS) as deadline:
            if not await admits(client):
                return
            if len(deadlines) >= _MAX_ANSWERS and not (oldest := deadlines.pop(0)).expired():
                oldest.reschedule(0)
            deadlines.append(deadline)
            try:
                await answer(client)
            finally:
                if deadline in deadlines:
                    deadlines.remove(deadline)

    async def handle(client: socket.socket) -> None:
        try:
            with client, contextlib.suppress(OSError):
                await answer_in_time(client)
        except Exception:  # Traffic does not depend on a command's answer.
            log.exception("a bug in answering a command: please report it")

    loop = asyncio.get_running_loop()
    with instance.bind(channel, namespace) as listener:
        listener.listen(socket.SOMAXCONN)
        listener.setblocking(False)
        async with task_group() as tasks:
            while True:
                try:
                    client, _ = await loop.sock_accept(listener)
                except OSError as error:
                    log.debug("cannot accept a command's connection for now: %s", error.strerror)
                    await asyncio.sleep(_RETRY_SECONDS)
                    continue
                tasks.create_task(handle(client))
                await asyncio.sleep(0)  # Accepting never waits while there is a backlog.


async def _receive_question(client: socket.socket) -> _AnyQuestion | None:
    """None if it is malformed or unknown. The newline that came with the proof may precede it."""
    received = b""
    async with asyncio.timeout(_QUESTION_SECONDS):
        while not received.endswith(b"\n"):
            chunk = await asyncio.get_running_loop().sock_recv(client, _MAX_QUESTION)
            received = (received + chunk).lstrip()
            if not chunk or len(received) > _MAX_QUESTION:
                return None
    try:
        return _QUESTIONS.decode(received)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


async def _send(client: socket.socket, lines: Iterable[bytes]) -> None:
    for line in lines:
        await asyncio.get_running_loop().sock_sendall(client, line + b"\n")
        await asyncio.sleep(0)


def _lines(state: ProxyState, objects: Sequence[tuple[type[Object], Iterable[Object]]]) -> Iterator[bytes]:
    yield _encoded(state)
    for kind, listed in objects:
        remaining = iter(listed)
        while batch := list(itertools.islice(remaining, _OBJECTS_PER_BATCH)):
            yield _encoded({"kind": kind.kind, "objects": batch})
    yield b""


def _encoded(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # A path or a message can hold bytes that are not UTF-8.
        return json.dumps(msgspec.to_builtins(value), ensure_ascii=False).encode(errors="replace")
