"""What to probe for a Service, and what a pool makes of the verdicts on its endpoints."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Literal

from msgspec import Struct

from vipline.model import Endpoint, Protocol
from vipline.resolve.annotations import Check

# suspect: it has left a client unanswered. That only makes retries avoid it.
# refusing: it refuses clients, and accepts none. A policy's reject looks the same.
# silent: its address answers neither clients nor probes, which may be the work of a policy too.
# unreachable: an active check gets no answer, which may be the same.
# failing: it refuses an active check, or answers it badly.
# dead: it is silent, and nothing but the death of its node explains that.
VerdictState = Literal["suspect", "refusing", "silent", "unreachable", "failing", "dead"]
_OF_ACTIVE_CHECKS = "unreachable", "failing"


class Verdict(Struct, frozen=True, gc=False):
    state: VerdictState
    reason: str
    # It has been silent for so long that its open connections will not recover.
    ends_connections: bool = False
    # The one protocol that it is about, if it is not about all.
    protocol: Protocol | None = None


# The verdicts on one Service's endpoints. Port 0 stands for the whole address, which may have left the slices.
Unhealthy = Mapping[Endpoint, Verdict]


class Probes(Struct, frozen=True, gc=False):
    """An active check."""

    check: Check
    # What it probes all the time, as `check` says...
    targets: tuple[Endpoint, ...] = ()
    # ...and the other ports of an `http` check and those of restricted addresses, which only have to accept.
    other_ports: tuple[Endpoint, ...] = ()


class PortEndpoints(Struct, frozen=True, gc=False):
    """The endpoints that this node may send one port's connections to."""

    protocol: Protocol
    endpoints: tuple[Endpoint, ...]


def probes_for(check: Check, ports: Iterable[PortEndpoints], restricted: Set[str] = frozenset()) -> Probes:
    """Only TCP can be checked actively. A port of another protocol follows the results for its address.

    The `restricted` addresses get only TCP connections to their own ports: see `vipline.resolve.probe_targets`.
    """
    ports = list(ports)
    tcp = [endpoint for port in ports if port.protocol == "tcp" for endpoint in port.endpoints]
    if not check.judges_whole_address:
        return Probes(check, tuple(sorted(set(tcp))))
    listed = [endpoint for port in ports for endpoint in port.endpoints] if check.port else tcp
    first_ports = {
        endpoint.address: check.port or endpoint.port
        for endpoint in reversed(listed)
        if endpoint.address not in restricted
    }
    targets = {Endpoint(address, port) for address, port in first_ports.items()}
    other_ports = {endpoint for endpoint in tcp if endpoint.address in restricted or not check.port} - targets
    return Probes(check, tuple(sorted(targets)), tuple(sorted(other_ports)))


def verdicts_on(port: PortEndpoints, check: Check, probes: Probes | None, unhealthy: Unhealthy) -> Unhealthy:
    """The most severe verdict on each endpoint. Silence counts only where no active check contradicts it."""
    of_address = {target.address: verdict for target, verdict in unhealthy.items() if not target.port}
    failed = (
        {target: verdict for target, verdict in unhealthy.items() if verdict.state in _OF_ACTIVE_CHECKS}
        if probes
        else {}
    )
    targets = probes.targets if probes else ()
    passing = {target.address for target in targets if target not in failed}
    failing = {target.address: failed[target] for target in targets if target.address not in passing}
    found = {}
    for endpoint in port.endpoints:
        verdict = of_address.get(endpoint.address)
        if verdict and verdict.state != "dead" and check.kind != "passive":
            verdict = None
        if not verdict and port.protocol == "tcp":
            verdict = failed.get(endpoint)
        verdict = verdict or failing.get(endpoint.address)
        if not verdict and (seen := unhealthy.get(endpoint)) and seen.state not in _OF_ACTIVE_CHECKS:
            verdict = seen if seen.protocol in (None, port.protocol) else None
        if verdict:
            found[endpoint] = verdict
    return found


def is_eviction(verdict: Verdict, check: Check) -> bool:
    """Whether the verdict may move sticky clients and open flows. Any other only steers new flows."""
    return check.evicts and verdict.state not in ("suspect", "refusing")


def to_leave_out(pool: Sequence[Endpoint], verdicts: Unhealthy) -> tuple[Endpoint, ...]:
    """The endpoints to remove, worst first. A pool is never emptied: if all fail, the verdicts are probably wrong."""
    left = set(pool)
    for states in ("dead",), _OF_ACTIVE_CHECKS:
        left = {
            endpoint for endpoint in left if endpoint not in verdicts or verdicts[endpoint].state not in states
        } or left
    # A policy may deny one client and our probes. The clients that it admits keep at least half of the pool.
    doubtful = sorted(
        endpoint for endpoint in left if endpoint in verdicts and verdicts[endpoint].state in ("silent", "refusing")
    )
    if len(doubtful) < len(left):
        left.difference_update(doubtful[: len(left) // 2])
    return tuple(sorted(set(pool) - left))


def why_it_stays(endpoint: str, verdict: Verdict) -> str:
    rule = "at most half of a pool is ejected for silence" if verdict.state == "silent" else "no other endpoint passes"
    return f"endpoint {endpoint} stays, since {rule}, though {verdict.reason}"
