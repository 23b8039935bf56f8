"""Commands without flags ask the running proxy, and nobody without privilege can stand in for it or in its way."""

import contextlib
import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from lab import old_releases
from lab.network import V4
from lab.proxy import NFTABLES
from support.commands import VIPLINE, vipline
from support.manifests import node, serving
from support.waiting import eventually
from vipline.control.admission import send_proof
from vipline.kernel import instance

WEB = serving("web", "10.96.0.1", [V4.a, V4.r], node_port=30080, externalTrafficPolicy="Local")
# It holds all of our names, and answers on the channel with something that is not ours.
_SQUATTER = """
import os, socket, sys
os.setuid(65534)
taken = [socket.socket(socket.AF_UNIX, kind) for kind in (socket.SOCK_DGRAM, socket.SOCK_DGRAM, socket.SOCK_STREAM)]
for sock, name in zip(taken, ("running", "ready", "control")):
    sock.bind("\\0vipline/" + name)
taken[2].listen()
print(flush=True)
while True:
    taken[2].accept()[0].sendall(b"{}\\n\\n")
"""
_EAVESDROPPER = """
import os, socket
os.setuid(65534)
sock = socket.socket(socket.AF_UNIX)
sock.connect("\\0vipline/control")
print(len(sock.recv(100)))
"""


@pytest.mark.flags("--masquerade-all", "--iptables-masquerade-bit=9", "--nodeport-addresses=192.168.50.0/24")
def test_the_answers_follow_the_running_proxys_settings(proxy):
    proxy.serve(*WEB)
    # The running proxy comes first, so this is never opened.
    proxy.environment["KUBECONFIG"] = "/nonexistent"
    status, diff = json.loads(proxy.ask("status", "-o", "json").stdout), proxy.ask("diff")
    assert (status["kernel"]["agrees"], status["runningProxy"]["mode"]) == (True, proxy.mode.name)
    assert diff.returncode == 0
    assert diff.stdout.startswith("From the running proxy: vipline")
    assert "with masquerade" in proxy.ask("explain", "10.96.0.1:80", "--source", V4.client).stdout


@pytest.mark.modes(NFTABLES)
def test_a_flag_that_names_a_source_is_obeyed(proxy):
    proxy.serve(*WEB)
    (empty := proxy.lab.directory / "other.json").write_text(json.dumps(node()))
    status = json.loads(proxy.ask("status", "-o", "json", "-f", empty).stdout)
    assert (status["services"], status["runningProxy"]) == ([], None)


@pytest.mark.modes(NFTABLES)
def test_the_answer_says_when_the_source_is_broken(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*WEB)
    proxy.manifests.write_text('{"kind": [}')
    eventually(lambda: "may be out of date" in proxy.ask("status").stdout)
    assert "default/web" in proxy.ask("status").stdout


@pytest.mark.modes(NFTABLES)
def test_a_proxy_that_has_never_reached_the_api_says_so(lab, mode):
    proxy = lab.proxy(mode).launch(["--master=http://127.0.0.1:1"])
    eventually(lambda: "cannot read" in proxy.log())
    answer = proxy.ask("diff")
    assert (answer.returncode, answer.stdout) == (2, "")
    assert "has not yet read all of" in answer.stderr


@pytest.mark.modes(NFTABLES)
def test_a_process_without_privilege_can_neither_pose_nor_listen_nor_block(lab, mode):
    with lab.inside():
        squatter = lab.enter_context(subprocess.Popen([sys.executable, "-c", _SQUATTER], stdout=subprocess.PIPE))
    lab.callback(squatter.kill)
    squatter.stdout.readline()
    assert vipline("ready", f"--netns={lab.name()}").returncode == 1
    proxy = lab.proxy(mode).start()
    proxy.serve(*WEB)
    assert "default/web" in proxy.ask("status").stdout
    assert "another vipline is running" in proxy.command("run").stderr
    squatter.kill()
    squatter.wait()
    assert "another vipline is running" in proxy.command("run").stderr
    proxy.stop()
    proxy.start()
    assert lab.sh(f"{sys.executable} -", stdin=_EAVESDROPPER) == "0\n"


_OWN_CONTAINER = "unshare", "--mount", "--pid", "--kill-child", "--mount-proc"


def with_capabilities(*names):
    return "setpriv", "--inh-caps=-all", "--bounding-set=" + ",".join(["-all", *(f"+{name}" for name in names)])


@pytest.mark.modes(NFTABLES)
def test_an_answer_needs_net_admin_or_the_proxys_own_container(lab, mode):
    def is_answered(*prefix):
        with lab.inside():
            result = subprocess.run([*prefix, *VIPLINE, "status"], capture_output=True, text=True, check=False)
        assert ("default/web" in result.stdout) != ("answers only in its own container" in result.stderr), result
        return "default/web" in result.stdout

    proxy = lab.proxy(mode)
    proxy.program = [*_OWN_CONTAINER, *VIPLINE]
    proxy.start().serve(*WEB)
    pid = Path(f"/proc/{proxy.process.pid}/task/{proxy.process.pid}/children").read_text().strip()
    # A container gets these by default.
    ordinary = "net_raw", "dac_override"
    assert not is_answered(*_OWN_CONTAINER, *with_capabilities(*ordinary))
    assert is_answered(*_OWN_CONTAINER, *with_capabilities(*ordinary, "net_admin"))
    assert is_answered("nsenter", f"--target={pid}", "--mount", "--pid", *with_capabilities(*ordinary))
    assert is_answered()
    assert "default/web" in proxy.ask("status").stdout


@pytest.mark.modes(NFTABLES)
def test_net_admin_in_another_namespace_or_a_wrong_proof_gets_no_answer(lab, mode):
    def answer_to(send):
        with lab.inside(), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(20)
            connection.connect(instance.CONTROL.text)
            send(connection)
            with contextlib.suppress(ConnectionError):
                connection.sendall(b'{"type": "everything"}\n')
                return connection.recv(1)
            return b""

    proxy = lab.proxy(mode)
    proxy.program = [*_OWN_CONTAINER, *VIPLINE]
    proxy.start()
    assert answer_to(lambda sock: send_proof(sock, lab.name())) == b"{"
    assert answer_to(lambda sock: send_proof(sock, lab.name("pod-a"))) == b""
    assert answer_to(lambda sock: sock.send(b"\n")) == b""
    with open(__file__) as file:
        assert answer_to(lambda sock: socket.send_fds(sock, [b"\n"], [file.fileno()])) == b""
    assert answer_to(lambda sock: send_proof(sock, lab.name())) == b"{"


@pytest.mark.modes(NFTABLES)
def test_releases_exclude_each_other_and_an_old_one_is_named(lab, mode):
    old, new = lab.proxy(mode), lab.proxy(mode)
    old.program = old_releases.install()
    old.start()
    assert "another vipline is running" in new.command("run").stderr
    assert "it is an older release" in new.ask("status").stderr
    old.stop()
    new.start()
    command = [*old.program, "run", "-f", old.manifests, *old.flags]
    assert "another vipline is running" in subprocess.run(command, capture_output=True, text=True, check=False).stderr


@pytest.mark.modes(NFTABLES)
def test_status_of_one_service_shows_its_recent_changes(proxy):
    proxy.serve(*serving("recent", "10.96.0.9", [V4.r, V4.s], protocols=["TCP"]), *WEB)
    proxy.serve(*serving("recent", "10.96.0.9", [V4.r], protocols=["TCP"]), *WEB)
    status = json.loads(proxy.ask("status", "default/recent", "-o", "json").stdout)
    assert [service["service"] for service in status["services"]] == ["default/recent"]
    assert status["history"][-1]["text"] == f"default/recent:80 loses {V4.s} (on node-2); 1 remains"
    assert f"{status['history'][-1]['time']}  default/recent:80 loses" in proxy.ask("status", "recent").stdout
    assert proxy.ask("status", "default/absent").returncode == 2
