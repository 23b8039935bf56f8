"""Which nodes differ from the others, or lag behind them."""

import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from vipline.fleet.fanout import Fleet, NodeCoverage, node_list
from vipline.report import Styled
from vipline.report.origin import RunningProxy
from vipline.report.status import KernelStatus
from vipline.wording import some

_SETTLE_SECONDS = 2.0


class _ServiceRevision(Struct):
    service: str
    agrees: bool | None
    revision: str = ""


class _StatusReply(Struct, rename="camel"):
    services: list[_ServiceRevision]
    kernel: KernelStatus
    running_proxy: RunningProxy | None = None


class _NodeStatus(NamedTuple):
    release: str
    errors: list[str]
    # Each Service's revision. None for a release that reports no revisions.
    revisions: dict[str, str] | None
    reads_source: bool = True


# Each node's revision of each Service.
_Revisions = Mapping[str, Mapping[str, str]]


class ClusterStatus(Struct):
    # Both map a description to the nodes that it applies to.
    releases: dict[str, list[str]]
    differences: dict[str, list[str]]
    coverage: NodeCoverage

    @property
    def exit_status(self) -> int:
        return 1 if self.differences else 0 if self.coverage.is_complete else 2

    def text(self) -> Iterator[Styled]:
        yield from (Styled(f"{release}: {node_list(nodes)}") for release, nodes in self.releases.items())
        yield from (Styled(f"On {node_list(nodes)}, {text}.", "red") for text, nodes in self.differences.items())
        yield from self.coverage.text()
        if self.coverage.answered and not self.differences:
            yield Styled("They know the same Services, and their kernels agree.", "green")


def _read(text: str) -> _NodeStatus:
    status = msgspec.json.decode(text, type=_StatusReply)
    proxy = status.running_proxy
    errors = []
    if status.kernel.agrees is False:
        differing = some(service.service for service in status.services if service.agrees is False)
        errors.append(f"the kernel's rules differ from {differing or 'those that Services share'}")
    if proxy is None:
        return _NodeStatus("no running proxy", ["no proxy answers in its Pod"], None)
    if proxy.source_failure:
        errors.append("the API server cannot be read")
    if proxy.sync_failure:
        errors.append("syncs fail")
    # Nodes that agree then share their strings, which matters with thousands of Services.
    revisions = {sys.intern(service.service): sys.intern(service.revision) for service in status.services}
    return _NodeStatus(
        f"vipline {proxy.version}, {proxy.mode} mode",
        errors,
        revisions if all(revisions.values()) else None,
        not proxy.source_failure,
    )


def compare_status(fleet: Fleet, service: str | None) -> ClusterStatus:
    command = ["status", "-o", "json", *(["--", service] if service else [])]
    nodes, coverage = fleet.ask(command, _read)
    releases = defaultdict[str, list[str]](list)
    differences = defaultdict[str, list[str]](list)
    for name, node in nodes.items():
        releases[node.release].append(name)
        for error in node.errors:
            differences[error].append(name)
    for name, difference in _revision_differences(fleet, command, nodes):
        differences[difference].append(name)
    return ClusterStatus(dict(releases), dict(differences), coverage)


def _revision_differences(
    fleet: Fleet, command: list[str], nodes: Mapping[str, _NodeStatus]
) -> Iterator[tuple[str, str]]:
    """Nodes are not asked at one instant, so a node lags only if it keeps a minority's revision when asked again."""
    first = _revisions(nodes)
    outliers = _outliers(first)
    if not outliers:
        return
    time.sleep(_SETTLE_SECONDS)
    reference_nodes = [name for name in first if name not in outliers][: len(outliers) + 1]
    second = _revisions(fleet.ask(command, _read, [*outliers, *reference_nodes]).by_node)
    for name, services in _outliers(second).items():
        lagging: list[str] = []
        disputed: list[str] = []
        for service in sorted(services & outliers.get(name, set())):
            if second[name].get(service) == first[name].get(service):
                (lagging if _majority(first, service) else disputed).append(service)
        if lagging:
            yield name, f"the proxy lags: it has another revision of {some(lagging)} than most"
        if disputed:
            yield name, f"the proxies disagree about {some(disputed)}, and no revision has a majority"


def _revisions(nodes: Mapping[str, _NodeStatus]) -> _Revisions:
    """A node that cannot read the API server is known to be stale, and must not outvote the current ones."""
    return {name: node.revisions for name, node in nodes.items() if node.revisions is not None and node.reads_source}


def _majority(revisions: _Revisions, service: str) -> set[str | None]:
    """The revision that more than half of the nodes have, if any. None stands for a missing Service."""
    counts = Counter(known.get(service) for known in revisions.values())
    return {revision for revision, count in counts.items() if 2 * count > len(revisions)}


def _outliers(revisions: _Revisions) -> dict[str, set[str]]:
    """For each node, the Services whose revision there is not the majority's. Revisions have no order."""
    outliers = defaultdict(set)
    for service in set[str]().union(*revisions.values()):
        majority = _majority(revisions, service)
        for name, known in revisions.items():
            if known.get(service) not in majority:
                outliers[name].add(service)
    return outliers
