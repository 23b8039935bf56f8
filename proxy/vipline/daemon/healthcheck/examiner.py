"""Asking an address, or a node and its endpoints, whether anybody is there."""

import random
from collections.abc import Collection, Sequence

from vipline.daemon.healthcheck.decisions import Findings
from vipline.daemon.healthcheck.senses import CLOSED_PORT, Senses, insist
from vipline.daemon.healthcheck.uplink import Uplink
from vipline.model import Endpoint
from vipline.resolve.health import Member

_MAX_SAMPLED = 3


def targets_at(members: Sequence[Member]) -> list[Endpoint]:
    """Where to knock for one address. Its Services come in no order, and one tenant's port must not hide another's."""
    ports = list({it.port for it in members})
    chosen = random.sample(ports, min(len(ports), _MAX_SAMPLED))
    return [Endpoint(members[0].address, port) for port in (*chosen, CLOSED_PORT)] if members else []


def sample(members: Sequence[Member], most: int = _MAX_SAMPLED) -> list[Endpoint]:
    """Where to knock for some of a node's endpoints."""
    targets = list({Endpoint(it.address, it.port) for it in members})
    return random.sample(targets, min(len(targets), most))


async def examine(
    senses: Senses, uplink: Uplink | None, targets: Sequence[Endpoint], addresses: Collection[str]
) -> Findings:
    """Knock at the targets, and see whether any of the addresses answers a client meanwhile.

    The uplink must be steady both before and after, or it may have come back or gone between the knocks and the look.
    """
    before = await senses.answered(addresses)
    if uplink and not await uplink.is_steady():
        return Findings(is_cut_off=True)
    if await insist(senses, targets):
        return Findings(answers_probes=True)
    if uplink and not await uplink.is_steady():
        return Findings(is_cut_off=True)
    after = await senses.answered(addresses)
    return Findings(answers_clients=not after <= before, has_answered_datagrams=any(it.is_datagram for it in before))
