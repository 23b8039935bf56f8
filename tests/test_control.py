"""The control channel, over a real socket that has a name of its own."""

import asyncio
import contextlib
import os
import socket
from ipaddress import ip_network
from types import SimpleNamespace

import pytest

from support.manifests import annotated, service_cidr, serving
from support.tracking import settings, tracked
from support.waiting import eventually
from vipline.control import admission, client
from vipline.daemon import control_server
from vipline.daemon.control_server import ControlServer
from vipline.daemon.history import History
from vipline.kernel import instance
from vipline.model import Endpoint, FrontendKey, HostFacts
from vipline.resolve.health import Verdict
from vipline.sources import SourceStatus
from vipline.tracker.inputs import load_inputs

R, S = "10.244.2.31", "10.244.2.32"


@pytest.fixture(autouse=True)
def _own_name(monkeypatch):
    monkeypatch.setattr(
        instance, "CONTROL", instance.CONTROL._replace(text=b"\0vipline-test-" + os.urandom(8).hex().encode())
    )


def ask(tracker, command=lambda: client.ask("")):
    async def scenario():
        server = ControlServer(
            settings(), SimpleNamespace(status=SourceStatus("files", None, None)), tracker, History(tracker)
        )
        running = asyncio.create_task(server.run())
        await asyncio.sleep(0)
        try:
            return await asyncio.to_thread(command)
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running

    return asyncio.run(scenario())


def test_a_command_comes_to_the_proxys_own_result():
    web, web_slice = serving("web", "10.96.0.1", [R, S])
    many = [endpoint for number in range(150) for endpoint in serving(f"s{number}", f"10.96.1.{number}", [R])]
    host = HostFacts((4,), frozenset({"192.168.50.2"}), frozenset({ip_network("10.96.7.0/24")}))
    proxy = tracked(annotated(web, health_check="tcp"), web_slice, service_cidr("10.96.0.0/16"), *many, host=host)
    proxy.set_api_addresses({"10.96.0.6"})
    proxy.set_unhealthy("default/web", {Endpoint(R, 8080): Verdict("failing", "it refuses")})
    proxy.refuse([FrontendKey("10.96.1.7", "tcp", 80)], "no room")
    proxy.collect()
    command = tracked()
    load_inputs(command, ask(proxy).inputs)
    assert dict(command.ruleset.frontends) == dict(proxy.ruleset.frontends)
    assert (command.ruleset.host, command.ruleset.spared_addresses) == (host, {"10.96.0.6"})
    assert command.problems() == proxy.problems()
    assert {problem.kind for problem in command.problems()} == {"ejected", "skipped"}


def test_another_user_without_the_capability_gets_nothing(monkeypatch):
    stranger = SimpleNamespace(uid=os.geteuid() + 1, pid=os.getpid())
    monkeypatch.setattr(admission, "peer_of", lambda _: stranger)
    monkeypatch.setattr(client, "send_proof", lambda connection, _: connection.send(b"\n"))
    with pytest.raises(client.CannotAsk):
        ask(tracked(*serving("web", "10.96.0.1", [R])))


def connect(question):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(20)
    connection.connect(instance.CONTROL.text)
    connection.sendall(question)
    return connection


@pytest.mark.parametrize(
    "question",
    [b'{"type": "future"}', b"{", b"[]", b'{"type": "service", "pod": "\xff"}', b'{"x": ' + b"[" * 60_000],
    ids=["unknown", "malformed", "no object", "not UTF-8", "deep"],
)
def test_a_bad_question_gets_no_answer_and_the_next_one_does(question, caplog):
    def command():
        with connect(question + b"\n") as connection:
            assert connection.recv(1) == b""
        return client.ask("")

    assert ask(tracked(*serving("web", "10.96.0.1", [R])), command).state.service_count == 1
    assert not caplog.records


def test_a_bug_in_one_answer_does_not_end_the_proxy(monkeypatch, caplog):
    def command():
        with connect(b'{"type": "service"}\n') as connection:
            assert connection.recv(1) == b""
        return client.ask("")

    monkeypatch.setattr(control_server, "inputs_for", None)
    assert ask(tracked(), command).state.service_count == 0
    assert "a bug in answering a command" in caplog.text


def test_stalled_commands_are_dropped_oldest_first_and_hold_up_no_other(monkeypatch):
    def is_closed(connection):
        connection.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            return connection.recv(1) == b""
        return False

    def command():
        with contextlib.ExitStack() as stack:
            stalled = [stack.enter_context(connect(b"")) for _ in range(100)]
            assert client.ask("")
            # The last one to be dropped is closed a moment after the new command has got in.
            eventually(lambda: is_closed(stalled[84]))
            return [number for number, connection in enumerate(stalled) if not is_closed(connection)]

    monkeypatch.setattr(control_server, "_QUESTION_SECONDS", 60)
    assert ask(tracked(), command) == list(range(85, 100))
