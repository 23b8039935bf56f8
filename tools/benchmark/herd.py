"""Hundreds of API clients, and a scripted server that restarts under them.

One process stands in for every node, and must not delay them by its own work. So it speaks plain HTTP/1.1, and the
lists are a hundredth of their real size, while the clients count each byte of them a hundred times.
"""

import asyncio
import bisect
import json
import logging
import multiprocessing
import time
from collections.abc import Collection, Iterator, Sequence, Set
from multiprocessing.connection import Connection

from benchmark import measure
from support.manifests import endpoint_slice, node, service
from support.scripted_api import ScriptedApi
from vipline.config.settings import Settings
from vipline.kube.objects import Key, Object
from vipline.sources.api import ApiSource, backoff

# These are about the bytes of JSON that kube-apiserver sends for a Service, and for its slice of five endpoints.
_SERVICE_BYTES, _SLICE_BYTES = 1000, 2000
_SCALE = 100
_TIMEOUT_SECONDS = 300
_RESOURCES = "services", "endpointslices", "nodes", "servicecidrs"
_MISSED = "made-during-the-outage"


class _Node:
    """A sink that keeps nothing, since one process stands in for every node."""

    def __init__(self) -> None:
        self.is_listed, self.is_current = asyncio.Event(), asyncio.Event()

    def holds(self, obj: Object) -> bool:
        return obj.metadata.name != _MISSED

    def put(self, obj: Object) -> None:
        if obj.metadata.name == _MISSED:
            self.is_current.set()

    def delete(self, kind: type[Object], key: Key) -> None:
        pass

    def retain(self, kind: type[Object], keys: Collection[Key]) -> None:
        pass

    def set_api_addresses(self, addresses: Set[str]) -> None:
        pass


def herd(clients: int, sizes: Sequence[int], outage: float) -> Iterator[measure.Row]:
    for services in sizes:
        measure.progress(f"{clients} clients, {services} Services")
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(
            target=lambda end=theirs: asyncio.run(_nodes(clients, end))
        )
        process.start()
        try:
            yield {"clients": clients, "services": services} | _restart(clients, services, outage, ours)
        finally:
            process.kill()
            process.join()


async def _nodes(clients: int, pipe: Connection) -> None:
    """It is sent the server's URL. Once every node is current, it reports the time and the failed requests."""
    logging.getLogger("vipline").setLevel(logging.ERROR)
    backoff.RELIST_SECONDS_PER_BYTE *= _SCALE
    settings = Settings(master=pipe.recv(), node_name="node-1")
    nodes = {_Node(): ApiSource(settings) for _ in range(clients)}
    async with asyncio.TaskGroup() as tasks:
        for sink, source in nodes.items():
            tasks.create_task(source.follow(sink, sink.is_listed.set))
            await sink.is_listed.wait()
        for sink in nodes:
            await sink.is_current.wait()
        pipe.send((time.monotonic(), sum(source.client.request_counts["<error>", "GET"] for source in nodes.values())))


def _server(services: int, port: int = 0) -> ScriptedApi:
    api = ScriptedApi(port=port)
    api.put(node(), quietly=True)
    for obj, size in (service("it", "10.96.0.1"), _SERVICE_BYTES), (endpoint_slice("it", []), _SLICE_BYTES):
        api.put(obj | {"padding": "x" * (services * size // _SCALE - len(json.dumps(obj)))}, quietly=True)
    return api


def _restart(clients: int, services: int, outage: float, nodes: Connection) -> measure.Row:
    with _server(services) as api:
        api.freeze()
        nodes.send(api.url)
        _await_watches(api, clients)
    time.sleep(outage)
    api = _server(services, api.server_port)
    api.put(endpoint_slice("it", [], name=_MISSED))
    api.forget_history()
    api.freeze()
    with api:
        came_back = time.monotonic()
        assert nodes.poll(_TIMEOUT_SECONDS), "the clients did not become current"
        all_current, failed_requests = nodes.recv()
        _await_watches(api, clients)
    timed = zip(api.request_times, api.requests, strict=True)
    slice_lists = [at for at, request in timed if request[:2] == ("endpointslices", "list")]
    return {
        "attempts_each_while_down": failed_requests / clients,
        "requests_each": len(api.requests) / clients,
        "slice_lists_each": len(slice_lists) / clients,
        "busiest_second_requests_percent": _busiest_second(api.request_times),
        "busiest_second_slice_lists_percent": _busiest_second(slice_lists),
        "all_current_s": all_current - came_back,
    }


def _await_watches(api: ScriptedApi, clients: int) -> None:
    def is_done() -> bool:
        return all(
            min(len(api.watches[resource]), len(api.seen(resource, "list"))) >= clients for resource in _RESOURCES
        )

    assert measure.seconds_until(is_done, time.monotonic(), _TIMEOUT_SECONDS, 0.2) is not None, (
        "the clients do not watch"
    )


def _busiest_second(times: Sequence[float]) -> float:
    """The largest share of `times` that falls within any one second."""
    return 100 * max(bisect.bisect(times, at + 1) - index for index, at in enumerate(times)) / len(times)
