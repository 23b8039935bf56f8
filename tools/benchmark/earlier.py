"""HEAD beside an earlier commit. Both are installed, and take turns, so that a machine's moods fall on both."""

import json
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from benchmark import floor, measure
from benchmark.clusters import KINDS, Objects, cluster, pod_addresses
from benchmark.scale import backlog
from lab import Lab, old_releases
from lab.proxy import Mode, Proxy
from support.commands import CHECKOUT
from support.manifests import endpoint_slice, node
from support.scripted_api import ScriptedApi

_TIMEOUT_SECONDS = 600
_CHANGES = 10
_BURST_SECONDS = 2


class _Case(NamedTuple):
    mode: str
    kind: str
    services: int
    endpoints: int
    objects: Objects

    @classmethod
    def parse(cls, text: str) -> "_Case":
        mode, size, kind = f"{text}:plain".split(":")[:3]
        services, endpoints = map(int, size.split("x"))
        return cls(mode, kind, services, endpoints, list(cluster(kind, services, endpoints)))


def beside_earlier(
    commit: str, cases: Sequence[str], rounds: int, flags: Sequence[str], repairs: bool
) -> Iterator[measure.Row]:
    """A case is as for `scale`. Each figure is the median of the rounds. The earlier commit never gets `flags`."""
    head = subprocess.check_output(["git", "-C", CHECKOUT, "rev-parse", "--short", "HEAD"], text=True).strip()
    earlier_program = old_releases.install(commit)
    program = old_releases.install(head)
    for text in cases:
        measure.progress(text)
        case = _Case.parse(text)
        sides = {"earlier": partial(_run, earlier_program, (), repairs), "this": partial(_run, program, (), repairs)}
        if case.mode == "nftables" and flags:
            sides["with_flags"] = partial(_run, program, flags, False)
        if (case.mode, case.kind) == ("nftables", "plain") and case.services > 1 and case.endpoints <= 100:
            sides["floor"] = partial(_floor, program[0])
        runs = [{side: run(case) for side, run in sides.items()} for _ in range(rounds)]
        for name in runs[0]["earlier"]:
            row = {side: statistics.median(run[side][name] for run in runs) for side in sides if name in runs[0][side]}
            row["ratio"] = row["this"] / row["earlier"]
            if "with_flags" in row:
                row["ratio_with_flags"] = row["with_flags"] / row["earlier"]
            yield {"case": text, "figure": name, **row}


def _floor(python: str, case: _Case) -> measure.Row:
    with Lab() as lab:
        paths = [lab.directory / f"{kind}.json" for kind in ("Service", "EndpointSlice")]
        for path in paths:
            path.write_text(json.dumps({"items": [obj for obj in case.objects if obj["kind"] == path.stem]}))
        with lab.inside():
            subprocess.run(["nft", "-f", "-"], input=floor.TABLE, text=True, check=True)
            started = time.monotonic()
            subprocess.run([python, "-I", floor.__file__, *paths], check=True)
            return {"start_s": time.monotonic() - started}


def _run(program: list[str], flags: Sequence[str], repairs: bool, case: _Case) -> measure.Row:
    with Lab() as lab, ScriptedApi() as api:
        api.put(node(), *case.objects, quietly=True)
        api.freeze()
        proxy = lab.proxy(Mode(*case.mode.split("-")), "-v=0", *flags)
        proxy.program = program
        started = time.monotonic()
        proxy.launch([f"--master={api.url}"])
        row = {"start_s": measure.start_seconds(lab, case.services, started, _TIMEOUT_SECONDS)}
        measure.seconds_until(lambda: "serving" in proxy.log(), started, _TIMEOUT_SECONDS, 0.05)
        time.sleep(2)
        row["steady_mb"] = measure.megabytes(proxy.process)
        row |= _cpu_for_a_change(api, proxy, case)
        if case.services == 1 or flags:
            return row
        row |= _one_more_endpoint(lab, api, partial(KINDS[case.kind], endpoints=case.endpoints), case.services)
        if case.kind == "plain":
            for command in "explain", "status":
                row |= _asking(command, [*program, command, "default/s7", f"--netns={lab.name()}"])
        if repairs:
            row["repair_s"] = _repair_seconds(lab, case.services)
        if case.mode.startswith("iptables"):
            row["lag_ms"] = backlog(lab, api, case.services, _BURST_SECONDS)
        return row


def _cpu_for_a_change(api: ScriptedApi, proxy: Proxy, case: _Case) -> measure.Row:
    """One endpoint of a Service gets another address. The figure has all that the process does meanwhile."""
    first_slice = next(obj for obj in case.objects if obj["kind"] == "EndpointSlice")
    changed, *others = first_slice["endpoints"]
    cpu = measure.cpu_seconds(proxy.process)
    kernel = measure.kernel_seconds(proxy.process)
    for address in pod_addresses(3_800_000, _CHANGES):
        api.put(first_slice | {"endpoints": [changed | {"addresses": [address]}, *others]})
        time.sleep(0.3)
    row = {"change_cpu_ms": 1000 * (measure.cpu_seconds(proxy.process) - cpu) / _CHANGES}
    if case.mode == "iptables-nft":
        row["change_cpu_in_kernel_ms"] = 1000 * (measure.kernel_seconds(proxy.process) - kernel) / _CHANGES
    return row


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
