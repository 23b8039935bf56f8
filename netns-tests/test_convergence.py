"""Whatever happens, the kernel ends as a fresh build would have it. The sync loop runs in this process."""

import asyncio
import contextlib
import random
import re
from ipaddress import ip_network

import pytest

from lab import Lab
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, NFTABLES
from support.clusters import every_shape, mutate
from support.manifests import serving
from support.slots import without_slot_order
from support.tracking import feed, settings, tracked
from support.waiting import SLOWDOWN
from vipline.backend import WriteFailed, load_backend
from vipline.daemon.sync.loop import SyncLoop
from vipline.kernel.host import read_host
from vipline.runtime.worker import Worker
from vipline.startup import enter_and_check, tracker_for
from vipline_backends.kit.nft import elements

EDITS = (
    "nft flush ruleset",
    "nft flush chain ip vipline services",
    "nft flush map ip vipline endpoints-1",
    "nft flush map ip vipline-userspace frontend-shapes",
    "nft flush set ip vipline-ipvs steered",
    "iptables-nft -t nat -F VIPLINE-IP-001",
    "iptables-legacy -t nat -F",
    "ipvsadm -C",
)


@pytest.fixture(autouse=True)
def _own_lock(monkeypatch, tmp_path):
    monkeypatch.setenv("XTABLES_LOCKFILE", str(tmp_path / "xtables.lock"))


@contextlib.asynccontextmanager
async def started(lab, mode, objects, **fields):
    chosen = settings(
        mode=mode.name, iptables_variant=mode.variant or "auto", netns=lab.name(), ipvs_drain_timeout=0, **fields
    )
    backend = load_backend(mode.name, chosen)
    async with Worker("kernel", stop_timeout=60) as worker:
        try:
            await worker.call(enter_and_check, chosen, backend)
            tracker = tracker_for(chosen, backend)
            tracker.set_host(await worker.call(read_host))
            await worker.call(backend.start)
            for obj in objects:
                feed(tracker, obj)
            yield tracker, backend, SyncLoop(chosen, tracker, backend, worker, [])
        finally:
            worker.submit(backend.stop)


def unordered(state):
    """Neither nft nor ipvsadm lists things in an order that depends on them alone."""
    return sorted(filter(None, (part.strip() for part in re.split(r"elements = \{|[\n,}]", state))))


def fail_sometimes(backend, rng):
    """Before a write, or after it, which is what a lost answer or a kill looks like."""
    apply, failures = backend.apply, iter(lambda: rng.random(), None)

    def unreliable(plan):
        luck = next(failures)
        if luck > 0.1:
            apply(plan)
        if luck < 0.2:
            raise WriteFailed("injected")

    backend.apply = unreliable


@pytest.mark.parametrize("seed", range(3 if SLOWDOWN == 1 else 1))
def test_random_objects_failures_edits_and_restarts_end_as_a_fresh_build(lab, mode, seed):
    rng, cluster = random.Random(seed), {}

    async def live():
        for lives_left in reversed(range(3)):
            async with started(lab, mode, cluster.values()) as (tracker, backend, loop):
                fail_sometimes(backend, rng)
                for _ in range(25):
                    for _ in range(rng.randint(1, 3)):
                        feed(tracker, *mutate(rng, cluster))
                    if rng.random() < 0.15:
                        lab.sh(f"{rng.choice(EDITS)} 2>/dev/null || true")
                    with contextlib.suppress(WriteFailed):
                        await loop.sync(look_for_drift=rng.random() < 0.5)
                if not lives_left:
                    del backend.apply
                    await loop.once()
                    await loop.sync(look_for_drift=True)
                    assert tracker.problems() == tracked(*cluster.values()).problems()
                    return lab.kernel_state()
            feed(tracked(), *mutate(rng, cluster))
        raise AssertionError

    async def build_afresh():
        with Lab() as other:
            async with started(other, mode, cluster.values()) as (_, _, loop):
                await loop.once()
                return other.kernel_state()

    def ours(state):
        return [
            line
            for line in without_slot_order(unordered(state))
            if not re.match(r"(table ip6? (nat|filter)|chain [A-Z]+ |type .* hook)", line)
        ]

    assert ours(asyncio.run(live())) == ours(asyncio.run(build_afresh()))


@pytest.mark.parametrize(
    "fields",
    [
        {"node_port_addresses": (ip_network("10.0.0.0/8"), ip_network("192.168.50.2/32"), ip_network("fd00::/8"))},
        {"cluster_cidrs": (), "masquerade_bit": 31},
        {
            "detect_local_mode": "BridgeInterface",
            "pod_bridge_interface": "cni0",
            "masquerade_all": True,
            "masquerade_bit": 0,
        },
    ],
    ids=["cidr", "no-detector", "bridge"],
)
def test_every_shape_of_frontend_loads_and_reads_back_as_it_was_written(lab, mode, fields):
    async def load():
        async with started(lab, mode, every_shape(), **fields) as (tracker, backend, loop):
            await loop.sync(look_for_drift=False)
            with lab.inside():
                return list(backend.plan(tracker.ruleset, backend.read()).lines())

    assert asyncio.run(load()) == []


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY)
def test_a_frontend_that_the_kernel_refuses_is_named_and_the_rest_is_applied(lab, mode, monkeypatch):
    """No valid object is refused, so the translation of one is spoilt. The refusal is the real kernel's."""
    from vipline_backends.iptables import frontends

    pack_key, comment = elements.pack_key, frontends.comment
    monkeypatch.setattr(elements, "pack_key", lambda key: bytes(4) * (key.address == "10.96.0.7") + pack_key(key))
    junk = " -m absent" if mode == IPTABLES_LEGACY else " -m udp --dport 1"
    monkeypatch.setattr(frontends, "comment", lambda name: comment(name) + junk * (name == "default/s7"))
    objects = [
        endpoint
        for n in range(1, 20)
        for endpoint in serving(f"s{n}", f"10.96.0.{n}", ["10.244.2.31"], protocols=["TCP"])
    ]

    async def load():
        async with started(lab, mode, objects) as (tracker, _, loop):
            await loop.once()
            return tracker.problems()

    assert [(it.service, "is left out" in it.message) for it in asyncio.run(load())] == [("default/s7", True)]
    assert lab.reached("10.96.0.6") == lab.reached("10.96.0.8") == {"10.244.2.31"}


@pytest.mark.modes(NFTABLES)
def test_a_hundred_thousand_services_leave_nothing_behind(lab, mode):
    import gc
    import sys

    def pair(n):
        address, pool = (
            f"10.{96 + (n >> 16)}.{n >> 8 & 255}.{n & 255}",
            [f"10.128.{n & 255}.{k}" for k in range(1, 2 + n % 4)],
        )
        return serving(f"s{n}", address, pool, protocols=["TCP"], sessionAffinity="ClientIP" if n % 10 else "None")

    async def churn():
        levels = []
        async with started(lab, mode, ()) as (tracker, _, loop):
            for n in range(100_000):
                for obj in pair(n):
                    feed(tracker, obj)
                for obj in pair(n - 100) if n >= 100 else ():
                    feed(tracker, obj, is_present=False)
                if n % 100 == 99:
                    await loop.sync(look_for_drift=False)
                if n in (9_999, 99_999):
                    gc.collect()
                    levels.append((sys.getallocatedblocks(), len(unordered(lab.kernel_state()))))
        return levels

    (early_blocks, early_objects), (late_blocks, late_objects) = asyncio.run(churn())
    assert late_objects == early_objects
    assert late_blocks - early_blocks < 5000
