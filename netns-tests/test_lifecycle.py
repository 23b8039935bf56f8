"""Cancellation ends everything, at any moment, and each signal does what it should."""

import asyncio
import contextlib
import json
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from lab.background import repeating
from lab.proxy import NFTABLES
from support.commands import CHECKOUT
from support.manifests import serving
from support.scripted_api import ScriptedApi, silence, status
from support.waiting import eventually
from vipline.config.settings import Settings
from vipline.daemon import wiring
from vipline.daemon.monitoring.monitor import Monitoring
from vipline.kernel.instance import is_ready
from vipline.sources.api.reflector import Reflector

SITUATIONS = "idle", "mid-list", "backing-off", "connecting", "plugin", "files", "pipe"
WEB = serving("web", "10.96.0.1", ["10.244.2.31"])


@contextlib.contextmanager
def source_in(situation, directory):
    """The flags for a source that is, and stays, in that situation."""
    with ScriptedApi() as api, socket.create_server(("127.0.0.1", 0)) as mute:
        api.put(*WEB)
        api.faults["services", "list"] += {"mid-list": [silence] * 999, "backing-off": [status(503)] * 9999}.get(
            situation, []
        )
        server = f"https://127.0.0.1:{mute.getsockname()[1]}" if situation == "connecting" else api.url
        user = {"exec": {"command": "sleep", "args": ["600"]}} if situation == "plugin" else {}
        config = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": server, "insecure-skip-tls-verify": True}}],
            "users": [{"name": "it", "user": user}],
        }
        (directory / "kubeconfig").write_text(json.dumps(config))
        os.mkfifo(directory / "pipe")
        paths = {"files": directory / "manifests.json", "pipe": directory / "pipe"}
        yield (
            ["--filename", str(paths[situation])]
            if situation in paths
            else ["--kubeconfig", str(directory / "kubeconfig")]
        )


def resources():
    tasks = Path("/proc/self/task")
    children = "".join(path.read_text() for path in tasks.glob("*/children"))
    return len(asyncio.all_tasks()), len(list(tasks.iterdir())), len(os.listdir("/proc/self/fd")), children


async def cycle(settings, times):
    """Runs in a process of its own, where no test server's threads and sockets blur the count."""
    rng, counts = random.Random(1), []
    for number in range(times + 1):
        running = asyncio.create_task(
            wiring.run(settings, [lambda parts: Monitoring(settings, parts.source, parts.tracker, None).observers])
        )
        await asyncio.sleep(rng.choice([0, 0.002, 0.01, 0.03, 0.1]) * rng.random() if number else 1.5)
        running.cancel()
        await asyncio.wait([running], timeout=10)
        assert running.cancelled(), running
        if number in (0, times):
            await asyncio.sleep(1)
            counts.append(resources())
    assert counts[0] == counts[1], counts
    assert (counts[1][0], threading.active_count(), counts[1][3]) == (1, 1, ""), (counts, threading.enumerate())


@pytest.mark.parametrize(
    ("situation", "backend"), [*((it, "nftables") for it in SITUATIONS), ("idle", "userspace"), ("idle", "iptables")]
)
def test_a_hundred_cancellations_leave_nothing(lab, situation, backend):
    lab.proxy(NFTABLES).write(*WEB)
    with source_in(situation, lab.directory) as source:
        command = [sys.executable, "-W", "error", __file__, lab.name(), backend, *source]
        environment = os.environ | {"PYTHONPATH": f"{CHECKOUT}/tests:{CHECKOUT}/netns-tests"}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert (result.returncode, "Traceback" in result.stderr, "ResourceWarning" in result.stderr) == (0, False, False), (
        result.stderr[-3000:]
    )


@pytest.mark.parametrize("situation", SITUATIONS)
@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=lambda it: it.name)
def test_a_signal_ends_the_process_cleanly(lab, situation, how):
    running = lab.proxy(NFTABLES)
    with source_in(situation, lab.directory) as source:
        running.launch(source)
        eventually(lambda: lab.status("127.0.0.1", 10256, "/livez"), 200)
        running.process.send_signal(how)
        assert running.process.wait(10) == 0
    assert "Traceback" not in running.log()


def test_a_stop_does_not_wait_for_a_large_file_to_be_parsed(lab):
    """The file ends in a mistake, so a proxy that had parsed it all would exit with an error."""
    running = lab.proxy(NFTABLES)
    running.manifests.write_text("[" + "{}," * 10_000_000)
    running.launch()
    counters = Path(f"/proc/{running.process.pid}/io")
    eventually(lambda: int(counters.read_text().split()[1]) > running.manifests.stat().st_size)
    eventually(lambda: lab.status("127.0.0.1", 10256, "/livez"), 200)
    running.stop()


@pytest.mark.parametrize("situation", ["idle", "files"])
def test_sighup_is_harmless_from_the_first_line_to_the_last(lab, situation):
    running = lab.proxy(NFTABLES)
    with source_in(situation, lab.directory) as source:
        running.launch(source)
        status_file, deadline = Path(f"/proc/{running.process.pid}/status"), time.monotonic() + 60
        # Until our first line has run, the process is only a Python interpreter that is starting.
        while not re.search(r"Sig(Blk|Cgt):\s\w+[13579bdf]\n", status_file.read_text()):
            assert time.monotonic() < deadline
        with repeating(lambda: running.process.send_signal(signal.SIGHUP), 0.005):
            eventually(lambda: is_ready(lab.name()))
            eventually(lambda: ("reading the files again" if situation == "files" else "no effect") in running.log())
            running.stop()
    assert "Traceback" not in running.log()


@pytest.mark.parametrize("how", [signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS], ids=lambda it: it.name)
def test_a_fatal_signal_leaves_a_traceback(lab, how):
    running = lab.proxy(NFTABLES).start()
    resource.prlimit(running.process.pid, resource.RLIMIT_CORE, (0, 0))
    running.process.send_signal(how)
    assert running.process.wait(10) == -how
    assert re.search(r"Fatal Python error(.|\n)*daemon\.py", running.log())


def test_a_watcher_that_dies_takes_the_proxy_down(lab, monkeypatch):
    async def die(self):
        raise RuntimeError("the watcher's bug")

    monkeypatch.setattr(Reflector, "_watch", die)
    with ScriptedApi() as api, pytest.raises(RuntimeError, match="the watcher's bug"):
        asyncio.run(wiring.run(Settings(master=api.url, netns=lab.name())))


if __name__ == "__main__":
    namespace, backend, flag, path = sys.argv[1:]
    source = {"files": (path,)} if flag == "--filename" else {"kubeconfig": path}
    asyncio.run(cycle(Settings(mode=backend, netns=namespace, iptables_variant="nft", **source), 100))
