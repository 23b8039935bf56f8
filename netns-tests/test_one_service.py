"""A change to a Service and a question about it cost only that Service's rules."""

import asyncio
import random

import pytest
from msgspec.structs import replace

from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, NFTABLES
from support.clusters import every_shape
from support.manifests import serving
from support.tracking import feed
from test_convergence import started


def neighbour(number, endpoints):
    """These addresses share a leaf of the tree."""
    return serving(f"s{number}", f"10.96.{4 * number}.1", [f"10.244.2.{n}" for n in endpoints], protocols=["TCP"])


@pytest.mark.modes(IPTABLES_NFT)
def test_a_change_leaves_the_other_rules_of_its_leaf_in_place(lab, mode):
    rng = random.Random(1)

    def untouched_rules():
        listing = lab.sh("nft --handle --stateless list table ip nat 2>/dev/null")
        return [line for line in listing.splitlines() if "10.96.12.1 " in line]

    async def live():
        objects = [it for number in range(7) for it in neighbour(number, range(30, 38))]
        async with started(lab, mode, objects) as (tracker, backend, loop):
            await loop.sync(look_for_drift=False)
            before = untouched_rules()
            for _ in range(30):
                for number in rng.sample([0, 1, 2, 4, 5, 6], rng.randint(1, 3)):
                    feed(tracker, neighbour(number, rng.sample(range(30, 42), rng.randint(0, 10)))[1])
                await loop.sync(look_for_drift=False)
                with lab.inside():
                    assert list(backend.plan(tracker.ruleset, backend.read()).lines()) == []
            assert len(before) > 8
            assert untouched_rules() == before

    asyncio.run(live())


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, IPTABLES_LEGACY)
def test_one_service_is_checked_by_itself_unless_something_is_wrong(lab, mode):
    async def live():
        objects = [*every_shape(), *neighbour(51, [31, 32]), *neighbour(52, [33])]
        async with started(lab, mode, objects) as running:
            tracker, backend, loop = running
            await loop.sync(look_for_drift=False)

            def lacking(service):
                own = {key: it for key, it in tracker.ruleset.frontends.items() if it.service == service}
                with lab.inside():
                    return backend.lacking(replace(tracker.ruleset, frontends=own))

            for service in tracker.services()[::4]:
                assert lacking(service) == [], service
            if mode == NFTABLES:
                return
            iptables = f"iptables-{mode.variant} -t nat"
            for edit in "-I", "-D":
                lab.sh(f"{iptables} {edit} VIPLINE-IP-001 -d 10.96.204.1 -p tcp --dport 80 -j DNAT --to 10.244.2.99")
                assert lacking("default/s51") == (None if edit == "-I" else [])
                assert lacking("default/s52") == []
            lab.sh(f"{iptables} -F VIPLINE-IP-01")
            assert lacking("default/s52") is None

    asyncio.run(live())
