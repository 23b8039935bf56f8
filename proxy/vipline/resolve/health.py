"""What to check for a Service, and what a pool makes of the verdicts."""

from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Literal

from msgspec import Struct

from vipline.model import Endpoint, Protocol
from vipline.resolve.annotations import Check
from vipline.resolve.candidates import Candidate

# silent: the address answers nobody here, which may be the work of a policy.
# unreachable: an active check gets no answer, which may be the same.
# failing: the endpoint refuses an active check, or answers it badly.
# dead: it is silent, and nothing but death explains that.
State = Literal["silent", "unreachable", "failing", "dead"]


class Verdict(Struct, frozen=True, gc=False):
    state: State
    reason: str
    # It has been dead for so long that its open connections will not recover.
    ends_connections: bool = False

    @property
    def spares_flows(self) -> bool:
        """Whether it may be only our probes that do not get through."""
        return self.state in ("silent", "unreachable")


# The verdicts on one Service's endpoints. Port 0 stands for the whole address, which may have left the slices.
Unhealthy = Mapping[Endpoint, Verdict]


class Member(Struct, frozen=True, gc=False):
    """One address in a checked Service's slices."""

    address: str
    # Where to knock to learn whether the address lives. A refusal does as well as a connection.
    port: int
    # Empty where the slice names no node.
    node: str
    # The API believes that it answers.
    is_serving: bool


class Probes(Struct, frozen=True, gc=False):
    check: Check
    members: tuple[Member, ...]
    # What an active check probes all the time, as `check` says...
    targets: tuple[Endpoint, ...] = ()
    # ...and the other ports of an `http` check and those of restricted addresses, which only have to accept.
    other_ports: tuple[Endpoint, ...] = ()


class PortEndpoints(Struct, frozen=True, gc=False):
    """The endpoints that this node may send one port's connections to."""

    protocol: Protocol
    endpoints: tuple[Endpoint, ...]


def probes_for(
    check: Check, candidates: Iterable[Candidate], ports: Iterable[PortEndpoints], restricted: Set[str] = frozenset()
) -> Probes:
    """Only TCP can be checked actively. A port of another protocol follows the results for its address.

    The `restricted` addresses get only TCP connections to their own ports: see `vipline.resolve.probe_targets`.
    """
    found: dict[str, Member] = {}
    for it in candidates:
        if it.endpoint.address not in found:
            is_serving = it.serving and (it.ready or it.terminating)
            probed_port = check.port if check.port and it.endpoint.address not in restricted else it.endpoint.port
            member = Member(it.endpoint.address, probed_port, it.node, is_serving)
            found[member.address] = member
    members = tuple([found[address] for address in sorted(found)])
    if check.kind == "passive":
        return Probes(check, members)
    ports = list(ports)
    tcp = [endpoint for port in ports if port.protocol == "tcp" for endpoint in port.endpoints]
    if not check.judges_whole_address:
        return Probes(check, members, tuple(sorted(set(tcp))))
    listed = [endpoint for port in ports for endpoint in port.endpoints] if check.port else tcp
    first_ports = {it.address: check.port or it.port for it in reversed(listed) if it.address not in restricted}
    targets = {Endpoint(address, port) for address, port in first_ports.items()}
    other_ports = {it for it in tcp if it.address in restricted or not check.port} - targets
    return Probes(check, members, tuple(sorted(targets)), tuple(sorted(other_ports)))


def verdicts_on(port: PortEndpoints, probes: Probes, unhealthy: Unhealthy) -> dict[Endpoint, Verdict]:
    """A death counts for every check. Mere silence is left to the active check, if there is one."""
    is_passive = probes.check.kind == "passive"
    of_address = {it.address: verdict for it, verdict in unhealthy.items() if not it.port}
    passing = {target.address for target in probes.targets if target not in unhealthy}
    failing = {target.address: unhealthy[target] for target in probes.targets if target.address not in passing}
    found = {}
    for endpoint in port.endpoints:
        verdict = of_address.get(endpoint.address)
        if verdict is None or not (is_passive or verdict.state == "dead"):
            of_port = unhealthy.get(endpoint) if port.protocol == "tcp" else None
            verdict = of_port or failing.get(endpoint.address)
        if verdict:
            found[endpoint] = verdict
    return found


def to_eject(pool: Sequence[Endpoint], verdicts: Unhealthy) -> tuple[Endpoint, ...]:
    """The worst go first, and never the last: when all fail, the check is more likely wrong than they are."""
    left = set(pool)
    for states in ("dead",), ("failing", "unreachable"):
        left = {it for it in left if it not in verdicts or verdicts[it].state not in states} or left
    # A policy may deny one client and our probes. The clients that it admits keep at least half of the pool.
    silent = sorted(it for it in left if it in verdicts and verdicts[it].state == "silent")
    if len(silent) < len(left):
        left.difference_update(silent[: len(left) // 2])
    return tuple(sorted(set(pool) - left))


def why_it_stays(endpoint: str, verdict: Verdict) -> str:
    rule = "at most half of a pool is ejected for silence" if verdict.state == "silent" else "no other endpoint passes"
    return f"endpoint {endpoint} stays, since {rule}, though {verdict.reason}"
