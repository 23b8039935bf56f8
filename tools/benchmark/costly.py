"""How long the costliest annotations that the limits allow hold up another Service's change."""

import time
from collections.abc import Iterator, Sequence

from benchmark import measure
from benchmark.clusters import Objects, address_of, plain, pod_addresses
from lab import Lab
from lab.proxy import Mode
from support.manifests import annotated, endpoint_slice, node, pod_endpoint, service
from support.scripted_api import ScriptedApi

_RANGE = {"port_range": "udp=10000-12047"}
# Each is a Service's annotations, its other fields, and its number of endpoints.
_CASES = {
    "range": (_RANGE, {}, 12),
    "hashed range": (_RANGE | {"scheduler": "source-hash"}, {}, 12),
    "split range": (_RANGE | {"split": "canary=7"}, {}, 12),
    "range with turns": (_RANGE | {"scheduler": "round-robin"}, {}, 4),
    "range with affinity": ({"port_range": "udp=10000-10999"}, {"sessionAffinity": "ClientIP"}, 3),
    "large hash": ({"scheduler": "source-hash"}, {"node_port": 30000, "externalIPs": ["203.0.113.1"]}, 5000),
}


def costly(modes: Sequence[str]) -> Iterator[measure.Row]:
    for mode, case in ((mode, case) for mode in modes for case in _CASES):
        with Lab() as lab, ScriptedApi() as api:
            api.put(node(), *plain(0, 1), quietly=True)
            lab.proxy(Mode(*mode.split("-")), "-v=0").start([f"--master={api.url}"])
            row = {"mode": mode, "case": case}
            for step, name in enumerate(("made_s", "changed_s")):
                api.put(*_objects(case, step))
                time.sleep(0.05)
                row[name] = max(_change_seconds(lab, api, 10 * step + attempt) for attempt in range(5))
                time.sleep(1)
            yield row


def _objects(case: str, step: int) -> Objects:
    """Each step replaces one endpoint."""
    annotations, fields, count = _CASES[case]
    addresses = pod_addresses(1000 + step, count)
    pods = [pod_endpoint(f"main-{it}" if place else "canary", it) for place, it in enumerate(addresses)]
    slices = (
        endpoint_slice("costly", pods[n : n + 100], name=f"c{n}", protocols=["UDP"]) for n in range(0, count, 100)
    )
    return [
        *slices,
        annotated(service("costly", address_of(1), protocols=["UDP"], port=10000, **fields), **annotations),
    ]


def _change_seconds(lab: Lab, api: ScriptedApi, number: int) -> float:
    (moved,), started = pod_addresses(100 + number, 1), time.monotonic()
    api.put(endpoint_slice("s0", [moved], protocols=["TCP"]))
    return measure.seconds_until(lambda: measure.answer(lab, 0, 0.02) == moved, started, 120) or 120
