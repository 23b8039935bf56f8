"""The client of the control socket, with which a command asks the running proxy."""

import contextlib
import json
import socket
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar, get_args

import msgspec

from vipline.backend import FlowGroup
from vipline.control.admission import send_proof
from vipline.control.state import Batch, Everything, NodesQuestion, ProxyState, Question
from vipline.errors import Unavailable, ViplineError
from vipline.kernel import instance, netns
from vipline.kernel.unix_sockets import is_peer_trusted
from vipline.kube.objects import Node, Object
from vipline.model import Endpoint
from vipline.resolve.health import Verdict
from vipline.tracker import Inputs

# A proxy that is loading a large cluster can take a few seconds to answer.
_SILENCE_SECONDS = 20.0
_KINDS: Mapping[str, type[Object]] = {kind.kind: kind for kind in get_args(Object)}
_T = TypeVar("_T")


class CannotAsk(ViplineError):
    """A proxy runs here, but not one that we can ask."""


class Answer(NamedTuple):
    state: ProxyState
    inputs: Inputs
    # None if the answer is about every Service.
    question: Question | None = None


def ask(namespace: str, question: Question | None = None) -> Answer | None:
    """Without a question, it asks for everything. Returns None if no proxy runs in the network namespace."""
    answer = _ask(instance.CONTROL, namespace, _receive, question or Everything())
    return answer and answer._replace(question=question)


def ask_nodes(namespace: str, names: list[str]) -> Mapping[str, Node | None]:
    """The proxy reads them from its API server. None means that there is no such Node."""
    receive = partial(_receive_line, dict[str, Node | None])
    return _ask(instance.CONTROL, namespace, receive, NodesQuestion(names)) or {}


def ask_flows(namespace: str) -> Mapping[FlowGroup, int]:
    """The flows that the proxy's own process carries."""
    return dict(_ask(instance.FLOWS, namespace, partial(_receive_line, list[tuple[FlowGroup, int]])) or ())


def _ask(
    channel: instance.Name, namespace: str, receive: Callable[[socket.socket], _T], question: object = None
) -> _T | None:
    for name in sorted({holder.name for holder in channel.holders(namespace)}):
        with netns.inside(namespace):
            connection = socket.socket(socket.AF_UNIX)
        with connection, contextlib.suppress(ConnectionRefusedError):
            connection.settimeout(_SILENCE_SECONDS)
            try:
                connection.connect(name)
                if is_peer_trusted(connection):
                    send_proof(connection, namespace)
                    with contextlib.suppress(ConnectionError):
                        if question:
                            connection.sendall(json.dumps(msgspec.to_builtins(question)).encode() + b"\n")
                    _await_admission(connection)
                    return receive(connection)
            except (TimeoutError, BlockingIOError):
                raise Unavailable(f"the running proxy has not answered in {_SILENCE_SECONDS:g} s") from None
    if instance.is_running(namespace):
        raise CannotAsk(
            "the vipline that runs here cannot be asked: it is an older release (or `run --once`, or `cleanup`)"
        )
    return None


def _await_admission(connection: socket.socket) -> None:
    with contextlib.suppress(ConnectionResetError):
        if connection.recv(1, socket.MSG_PEEK):
            return
    raise CannotAsk("the vipline that runs here answers only in its own container, or to root with CAP_NET_ADMIN")


def _receive_line(kind: type[_T], connection: socket.socket) -> _T:
    with connection.makefile("rb") as lines:
        try:
            return msgspec.json.decode(lines.readline(), type=kind)
        except (msgspec.DecodeError, ConnectionResetError) as error:
            raise Unavailable(f"the running proxy's answer was cut short: {error}") from None


def _receive(connection: socket.socket) -> Answer:
    with connection.makefile("rb") as lines:
        try:
            state = msgspec.json.decode(lines.readline(), type=ProxyState)
            objects = []
            while (line := lines.readline()) != b"\n":
                batch = msgspec.json.decode(line, type=Batch)
                if kind := _KINDS.get(batch.kind):
                    objects.append((kind, msgspec.json.decode(batch.objects, type=list[kind])))  # type: ignore[valid-type]
        except (msgspec.DecodeError, ConnectionResetError) as error:
            raise Unavailable(f"the running proxy's answer was cut short, or is of another release: {error}") from None
    unhealthy: dict[str, dict[Endpoint, Verdict]] = {}
    for service, endpoint, verdict in state.verdicts:
        unhealthy.setdefault(service, {})[endpoint] = verdict
    return Answer(state, Inputs(objects, state.host.facts(), state.api_addresses, unhealthy, dict(state.refused)))
