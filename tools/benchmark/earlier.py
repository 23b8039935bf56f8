"""HEAD beside an earlier commit. Both are installed, and take turns, so that a machine's moods fall on both."""

import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import partial

from benchmark import measure
from benchmark.clusters import KINDS, cluster, pod_addresses
from lab import Lab, first_release
from lab.proxy import Mode, Proxy
from support.commands import CHECKOUT
from support.manifests import endpoint_slice, node
from support.scripted_api import ScriptedApi

_TIMEOUT_SECONDS, _CHANGES = 600, 20


def beside_earlier(commit: str, cases: Sequence[str], rounds: int) -> Iterator[measure.Row]:
    """A case is as for `scale`. Each figure is the median of the rounds, for the earlier commit and for this."""
    head = subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "--short", "HEAD"], text=True).strip()
    programs = first_release.install(commit), first_release.install(head)
    for case in cases:
        measure.progress(case)
        runs = [[_run(program, case) for program in programs] for _ in range(rounds)]
        for name in runs[0][0]:
            earlier, this = (statistics.median(run[side][name] for run in runs) for side in (0, 1))
            yield {"case": case, "figure": name, "earlier": earlier, "this": this, "ratio": this / earlier}


def _run(program: list[str], case: str) -> measure.Row:
    mode, size, kind = f"{case}:plain".split(":")[:3]
    services, endpoints = map(int, size.split("x"))
    with Lab() as lab, ScriptedApi() as api:
        api.put(node(), *cluster(kind, services, endpoints), quietly=True)
        api.freeze()
        proxy = lab.proxy(Mode(*mode.split("-")), "-v=0")
        proxy.program, started = program, time.monotonic()
        proxy.launch([f"--master={api.url}"])
        row = {"start_s": measure.start_seconds(lab, services, started, _TIMEOUT_SECONDS)}
        measure.seconds_until(lambda: "serving" in proxy.log(), started, _TIMEOUT_SECONDS, 0.05)
        time.sleep(3)
        row["steady_mb"] = measure.megabytes(proxy.process)
        if services == 1:
            return row | {"change_cpu_ms": _cpu_for_one_of_many(api, proxy, endpoints)}
        originals = partial(KINDS[kind], endpoints=endpoints)
        row |= _one_more_endpoint(lab, api, originals, services)
        if kind == "plain":
            for command in "explain", "status":
                row |= _asking(command, [*program, command, "default/s7", f"--netns={lab.name()}"])
            row["repair_s"] = _repair_seconds(lab, services)
        return row


def _cpu_for_one_of_many(api: ScriptedApi, proxy: Proxy, endpoints: int) -> float:
    """One endpoint of a full slice gets another address."""
    before = measure.cpu_seconds(proxy.process)
    for change in range(_CHANGES):
        addresses = [*pod_addresses(3_000_000 + change, 1), *pod_addresses(1, min(endpoints, 100) - 1)]
        api.put(endpoint_slice("s0", addresses, protocols=["TCP"]))
        time.sleep(0.3)
    return 1000 * (measure.cpu_seconds(proxy.process) - before) / _CHANGES


def _one_more_endpoint(lab: Lab, api: ScriptedApi, originals: partial, services: int) -> measure.Row:
    """The pool gets all new addresses, and one more of them, which is what changes a frontend's chain."""
    times = []
    for number in range(min(_CHANGES, services)):
        moved = pod_addresses(3_900_000 + 100 * number, len(originals(number)[1]["endpoints"]) + 1)
        started = time.monotonic()
        api.put(endpoint_slice(f"s{number}", moved, protocols=["TCP"]))
        times.append(measure.seconds_until(lambda n=number, it=moved: measure.answer(lab, n, 0.02) in it, started, 60))
        time.sleep(0.1)
    return {"change_ms": 1000 * statistics.median(times)}


def _asking(name: str, command: list[str]) -> measure.Row:
    """`time` starts it, since a child's peak memory is never less than that of the process that it was forked from."""
    started = time.monotonic()
    done = subprocess.run(["time", "--format=%M", *command], capture_output=True, text=True, check=True)
    return {f"{name}_s": time.monotonic() - started, f"{name}_mb": int(done.stderr.split()[-1]) / 1000}


def _repair_seconds(lab: Lab, services: int) -> float | None:
    lab.sh("nft flush ruleset; iptables-legacy -t nat -F")
    return measure.start_seconds(lab, services, time.monotonic(), _TIMEOUT_SECONDS)
