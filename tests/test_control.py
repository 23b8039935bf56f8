"""The control channel, over a real socket that has a name of its own."""

import asyncio
import contextlib
import os
from ipaddress import ip_network
from types import SimpleNamespace

import pytest

from support.manifests import annotated, service_cidr, serving
from support.tracking import settings, tracked
from vipline.control import admission, client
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


def ask(tracker):
    async def scenario():
        server = ControlServer(
            settings(), SimpleNamespace(status=SourceStatus("files", None, None)), tracker, History(tracker)
        )
        running = asyncio.create_task(server.run())
        await asyncio.sleep(0)
        try:
            return await asyncio.to_thread(client.ask, "")
        finally:
            running.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await running

    return asyncio.run(scenario())


def test_a_command_comes_to_the_proxys_own_result():
    web, piece = serving("web", "10.96.0.1", [R, S])
    many = [it for number in range(150) for it in serving(f"s{number}", f"10.96.1.{number}", [R])]
    host = HostFacts((4,), frozenset({"192.168.50.2"}), frozenset({ip_network("10.96.7.0/24")}))
    proxy = tracked(annotated(web, health_check="tcp"), piece, service_cidr("10.96.0.0/16"), *many, host=host)
    proxy.set_api_addresses({"10.96.0.6"})
    proxy.set_unhealthy("default/web", {Endpoint(R, 8080): Verdict("failing", "it refuses")})
    proxy.refuse([FrontendKey("10.96.1.7", "tcp", 80)], "no room")
    proxy.collect()
    command = tracked()
    load_inputs(command, ask(proxy).inputs)
    assert dict(command.ruleset.frontends) == dict(proxy.ruleset.frontends)
    assert (command.ruleset.host, command.ruleset.spared_addresses) == (host, {"10.96.0.6"})
    assert command.problems() == proxy.problems()
    assert {it.kind for it in command.problems()} == {"ejected", "skipped"}


def test_another_user_without_the_capability_gets_nothing(monkeypatch):
    stranger = SimpleNamespace(uid=os.geteuid() + 1, pid=os.getpid())
    monkeypatch.setattr(admission, "peer_of", lambda _: stranger)
    monkeypatch.setattr(client, "send_proof", lambda connection, _: connection.send(b"\n"))
    with pytest.raises(client.CannotAsk):
        ask(tracked(*serving("web", "10.96.0.1", [R])))
