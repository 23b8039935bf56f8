"""What a command about one Service costs, when it asks the running proxy."""

import statistics
import subprocess
import time
from collections.abc import Iterator

from benchmark import measure
from benchmark.clusters import cluster
from lab import Lab, first_release
from lab.proxy import Mode
from support.commands import VIPLINE
from support.manifests import node
from support.scripted_api import ScriptedApi

_SERVICE = "default/s7"


def asking(mode: str, services: int, rounds: int) -> Iterator[measure.Row]:
    """Each release asks a proxy of its own release. Only this one can name a Service to `doctor` and `ready`."""
    releases = {
        "0.2.0": (first_release.install("0.2.0"), ["explain", "status"]),
        "this": (VIPLINE, ["explain", "status", "connections", "doctor", "ready"]),
    }
    for release, (program, commands) in releases.items():
        with Lab() as lab, ScriptedApi() as api:
            api.put(node(), *cluster("plain", services, 5), quietly=True)
            proxy = lab.proxy(Mode(*mode.split("-")), "-v=0")
            proxy.program = program
            proxy.start([f"--master={api.url}"])
            for command in commands:
                runs = [_run([*program, command, _SERVICE, f"--netns={lab.name()}"]) for _ in range(rounds)]
                medians = {name: statistics.median(it[name] for it in runs) for name in runs[0]}
                yield {"release": release, "command": command} | medians


def _run(command: list[str]) -> measure.Row:
    """`time` starts it, since a child's peak memory is never less than that of the process that it was forked from."""
    started = time.monotonic()
    done = subprocess.run(["time", "--format=%U %S %M", *command], capture_output=True, text=True, check=True)
    user, system, kilobytes = map(float, done.stderr.split()[-3:])
    return {"seconds": time.monotonic() - started, "cpu_s": user + system, "peak_mb": kilobytes / 1000}
