"""The consequences of a plan that starts from what the kernel holds."""

from collections.abc import Collection, Iterator, Sequence, Set
from itertools import groupby

from msgspec.structs import replace

from vipline.impact.consequences import Consequence, Facts, consequences
from vipline.impact.facts import TrackerFacts
from vipline.model import Change, Frontend, FrontendKey, PortRange
from vipline.tracker import Tracker

_MIN_RANGE = 8


class _KernelFacts(Facts):
    is_from_kernel = True


def _as_ranges(leaving: Sequence[Frontend]) -> Iterator[tuple[FrontendKey, Frontend]]:
    """The kernel stores a port range as single ports, so report a long run of removed ports as one range."""
    for _, pairs in groupby(enumerate(leaving), lambda pair: (pair[1].key[:2], pair[1].key.port - pair[0])):
        run = [frontend for _, frontend in pairs]
        if len(run) >= _MIN_RANGE:
            span = PortRange(run[0].key.port, run[-1].key.port, listed=0)
            yield from ((frontend.key, replace(frontend, port_range=span)) for frontend in run)


def consequences_in_kernel(
    tracker: Tracker, actual: Collection[Frontend] | None, services: Set[str]
) -> list[Consequence]:
    """`actual` is `Snapshot.frontends`, and `services` are those whose rules the plan changes."""
    desired = {key: frontend for key, frontend in tracker.ruleset.frontends.items() if frontend.service in services}
    before = {frontend.key: frontend for frontend in actual or () if frontend.service in services}
    for key in before.keys() & desired.keys():  # The kernel does not hold the names of ports.
        it = desired[key]
        before[key] = replace(before[key], kind=it.kind, port_name=it.port_name, port_range=it.port_range)
    before |= _as_ranges([before[key] for key in sorted(before.keys() - desired.keys())])
    changes = [Change(before.get(key), desired.get(key)) for key in before.keys() | desired.keys()]
    found = [] if actual is None else consequences(changes, _KernelFacts(), TrackerFacts(tracker))
    text = "has its rules changed" + ("" if actual is None else ", and keeps its addresses and endpoints")
    return found + [
        Consequence(service, "", text) for service in sorted(services - {consequence.service for consequence in found})
    ]
