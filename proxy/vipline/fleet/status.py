"""Which nodes differ from the others, or lag behind them."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from vipline.fleet.asking import Coverage, Fleet, named
from vipline.report import Styled, some
from vipline.report.origin import RunningProxy
from vipline.report.status import KernelStatus

_SETTLE_SECONDS = 2.0


class _Service(Struct):
    service: str
    agrees: bool | None
    revision: str = ""


class _Status(Struct, rename="camel"):
    services: list[_Service]
    kernel: KernelStatus
    running_proxy: RunningProxy | None = None


class _Node(NamedTuple):
    release: str
    troubles: list[str]
    # By Service. It is None for a release that gives none.
    revisions: dict[str, str] | None


class ClusterStatus(Struct):
    # Each of these is a text, with the nodes that it holds for.
    releases: dict[str, list[str]]
    differences: dict[str, list[str]]
    coverage: Coverage

    @property
    def exit_status(self) -> int:
        return 1 if self.differences else 0 if self.coverage.is_whole else 2

    def text(self) -> Iterator[Styled]:
        yield from (Styled(f"{release}: {named(nodes)}") for release, nodes in self.releases.items())
        yield from (Styled(f"On {named(nodes)}, {text}.", "red") for text, nodes in self.differences.items())
        yield from self.coverage.text()
        if self.coverage.answered and not self.differences:
            yield Styled("They know the same Services, and their kernels agree.", "green")


def _read(text: str) -> _Node:
    status = msgspec.json.decode(text, type=_Status)
    proxy, troubles = status.running_proxy, []
    if status.kernel.agrees is False:
        differing = some(it.service for it in status.services if it.agrees is False)
        troubles.append(f"the kernel's rules differ from {differing or 'those that Services share'}")
    if proxy is None:
        return _Node("no running proxy", ["no proxy answers in its Pod"], None)
    if proxy.source_failure:
        troubles.append("the API server cannot be read")
    if proxy.sync_failure:
        troubles.append("syncs fail")
    # Nodes that agree then share their strings, which matters with thousands of Services.
    revisions = {sys.intern(it.service): sys.intern(it.revision) for it in status.services}
    return _Node(
        f"vipline {proxy.version}, {proxy.mode} mode", troubles, revisions if all(revisions.values()) else None
    )


def compare_status(fleet: Fleet, service: str | None) -> ClusterStatus:
    """Nodes are not asked at one instant. So one lags only if it still has the same odd revision when asked again."""
    words = ["status", "-o", "json", *(["--", service] if service else [])]
    nodes, coverage = fleet.ask(words, _read)
    releases, differences = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, node in nodes.items():
        releases[node.release].append(name)
        for trouble in node.troubles:
            differences[trouble].append(name)
    known = {name: it.revisions for name, it in nodes.items() if it.revisions is not None}
    if odd := _odd_services(known):
        time.sleep(_SETTLE_SECONDS)
        witnesses = [name for name in known if name not in odd][: len(odd) + 1]
        again = {name: it.revisions or {} for name, it in fleet.ask(words, _read, [*odd, *witnesses]).by_node.items()}
        for name, services in _odd_services(again).items():
            if stale := sorted(
                it for it in services & odd.get(name, set()) if again[name].get(it) == known[name].get(it)
            ):
                differences[f"the proxy lags: it has another revision of {some(stale)} than most"].append(name)
    return ClusterStatus(dict(releases), dict(differences), coverage)


def _odd_services(revisions: Mapping[str, Mapping[str, str]]) -> dict[str, set[str]]:
    """By node, those of which it has another revision than the commonest, or none."""
    odd = defaultdict(set)
    for service in {service for known in revisions.values() for service in known}:
        ((usual, count),) = Counter(it.get(service) for it in revisions.values()).most_common(1)
        for name in (
            (name for name, it in revisions.items() if it.get(service) != usual) if count < len(revisions) else ()
        ):
            odd[name].add(service)
    return odd
