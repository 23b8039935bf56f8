"""In nftables mode the order of a pool's slots follows its history, and is never drift."""

import asyncio
import random

import pytest

from lab.proxy import NFTABLES
from support.manifests import annotated, endpoint_slice, service
from support.tracking import feed
from test_convergence import started


@pytest.mark.modes(NFTABLES)
@pytest.mark.parametrize("affinity", ["None", "ClientIP"])
def test_a_restart_finds_nothing_to_do_and_goes_on_from_the_kernels_order(lab, mode, affinity):
    rng = random.Random(1)
    web = service("web", "10.96.0.1", "fd00:96::1", node_port=30000, externalTrafficPolicy="Local")
    web["spec"]["sessionAffinity"] = affinity
    objects = {"web": web}

    def change_a_slice():
        number = rng.randrange(8)
        prefix = rng.choice(["10.244.1.", "10.244.2."]) if number % 2 else "fd00:244:2::"
        addresses = [f"{prefix}{last}" for last in rng.sample(range(1, 40), rng.randint(1, 8))]
        changed = endpoint_slice("web", addresses, name=f"web-{number}")
        objects[number] = annotated(changed, weight="200") if rng.random() < 0.1 else changed
        return objects[number]

    async def live():
        for life in range(4):
            async with started(lab, mode, objects.values()) as (tracker, backend, loop):
                if life:
                    tracker.collect()
                    with lab.inside():
                        assert list(backend.plan(tracker.ruleset, backend.read()).lines()) == []
                await loop.sync(look_for_drift=False)
                for _ in range(15):
                    feed(tracker, change_a_slice())
                    await loop.sync(look_for_drift=False)
                with lab.inside():
                    assert list(backend.lacking(tracker.ruleset)) == []

    asyncio.run(live())
