"""How many Events hundreds of nodes post about one mistake, before and after they all restart."""

import asyncio

from benchmark import measure
from support.manifests import annotated, endpoint, endpoint_slice, service
from support.scripted_api import ScriptedApi
from support.tracking import tracked
from vipline.config.settings import Settings
from vipline.daemon.monitoring.events import Events
from vipline.daemon.monitoring.owners import POLL_SECONDS
from vipline.sources.api import ApiSource


def events_for_a_mistake(clients: int) -> measure.Row:
    pods = [endpoint(f"10.244.{n}.1", nodeName=f"node-{n}") for n in range(min(clients, 100))]
    objects = annotated(service("web", "10.96.0.1"), scheduler="fastest"), endpoint_slice("web", pods)

    async def run_node(url: str, name: str) -> None:
        source = ApiSource(Settings(master=url, node_name=name))
        events = Events(source, name, tracked(*objects))
        events.synced(None)
        async with source.client.session(lambda _: None):
            await asyncio.wait([asyncio.create_task(events.run())], timeout=3 * POLL_SECONDS)

    async def run_all(url: str) -> None:
        await asyncio.gather(*(run_node(url, f"node-{n}") for n in range(clients)))

    with ScriptedApi() as api:
        counts = {}
        for name in "event_requests", "event_requests_after_a_restart":
            asyncio.run(run_all(api.url))
            counts[name] = len(api.seen("events", "create"))
    return {"clients": clients} | counts
