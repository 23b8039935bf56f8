"""vipline against itself, at sizes and rates that a real API server on the same machine cannot serve."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from benchmark import measure
from benchmark.clusters import KINDS, cluster, pod_addresses
from lab import Lab
from lab.proxy import Mode, Proxy
from support.commands import vipline
from support.manifests import endpoint_slice, node
from support.scripted_api import ScriptedApi

_TIMEOUT_SECONDS = 600
_BURST_RATE = 1000


def scale(cases: Sequence[str], changes: int, seconds: float, flags: Sequence[str]) -> Iterator[measure.Row]:
    """A case is MODE:SERVICESxENDPOINTS, and may end in the kind of cluster. `flags` go to the proxy."""
    for case in cases:
        mode, size, kind = f"{case}:plain".split(":")[:3]
        services, endpoints = map(int, size.split("x"))
        measure.progress(case)
        with Lab() as lab, ScriptedApi() as api:
            api.put(node(), *cluster(kind, services, endpoints), quietly=True)
            row = {
                "case": case,
                "addresses": sum(len(item["endpoints"]) for item in api.objects["endpointslices"].values()),
            }
            proxy = lab.proxy(Mode(*mode.split("-")), "-v=0", *flags)
            row |= _starts(lab, api, proxy, services)
            if services == 1:
                row |= _one_of_many(lab, api, endpoints, changes)
            else:
                originals = partial(KINDS[kind], endpoints=endpoints)
                row |= measure.change_milliseconds(lab, api.put, originals, services, changes, _TIMEOUT_SECONDS)
                time.sleep(1)
                row["replace_median_ms"] = measure.replacement_milliseconds(lab, api.put, originals, services, changes)
                time.sleep(1)
                row["scrape_ms"] = _scrape(lab)
                row["idle_percent"] = measure.idle_percent(proxy.process, seconds)
                row["backlog_ms"] = [backlog(lab, api, services, length) for length in (seconds / 4, seconds)]
            yield row


def _starts(lab: Lab, api: ScriptedApi, proxy: Proxy, services: int) -> measure.Row:
    source, row = [f"--master={api.url}"], {}
    api.freeze()
    for name in "start_s", "restart_s":
        proxy.kill()
        started = time.monotonic()
        proxy.launch(source)
        row[name] = measure.seconds_until(lambda: "serving" in proxy.log(), started, _TIMEOUT_SECONDS, 0.01)
        assert measure.answer(lab, services - 1, 5), proxy.log()
        time.sleep(1)
        row.setdefault("peak_mb", measure.megabytes(proxy.process, "VmHWM"))
        row.setdefault("steady_mb", measure.megabytes(proxy.process))
    started = time.monotonic()
    assert vipline("diff", *source, *proxy.flags, env=proxy.environment).returncode == 0
    return row | {"diff_s": time.monotonic() - started, "connect_ratio": measure.connect_ratio(lab, services)}


def _one_of_many(lab: Lab, api: ScriptedApi, endpoints: int, changes: int) -> measure.Row:
    """No packet can be aimed at one endpoint of thousands, so this is the sync's time, by the proxy's metrics."""
    name = 'kubeproxy_sync_partial_proxy_rules_duration_seconds_%s{ip_family="IPv4"}'
    for change in range(changes):
        api.put(endpoint_slice("s0", pod_addresses(3_000_000 + change, 1), name="extra", protocols=["TCP"]))
        time.sleep(0.3)
    return {"sync_mean_ms": 1000 * lab.metric(name % "sum") / lab.metric(name % "count")}


def _scrape(lab: Lab) -> float:
    started = time.monotonic()
    lab.metric("process_cpu_seconds_total")
    return 1000 * (time.monotonic() - started)


def backlog(lab: Lab, api: ScriptedApi, services: int, seconds: float) -> float:
    """How long the last of a steady stream of changes takes to arrive. It grows with `seconds` if we fall behind."""
    started, offset = time.monotonic(), len(api.history)
    for change in range(int(seconds * _BURST_RATE)):
        time.sleep(max(0, started + change / _BURST_RATE - time.monotonic()))
        number, (moved,) = change % services, pod_addresses(3_000_000 + offset + change, 1)
        api.put(endpoint_slice(f"s{number}", [moved], protocols=["TCP"]))
    return 1000 * (
        measure.seconds_until(lambda: measure.answer(lab, number, 0.02) == moved, time.monotonic(), _TIMEOUT_SECONDS)
        or _TIMEOUT_SECONDS
    )
