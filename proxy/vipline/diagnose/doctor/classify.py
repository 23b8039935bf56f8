"""From what this node measured of some endpoints to the Pod, the node or the path that is at fault."""

import shlex
import statistics
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from vipline.diagnose.doctor.probes import Result, Target
from vipline.diagnose.doctor.services import list_endpoints
from vipline.report import plural, some
from vipline.report.diagnosis import EndpointProbe, Finding, Note, ProbeState
from vipline.resolve.names import Names

# Both must hold, so that neither another zone nor a peer on this very node makes an endpoint look slow.
_SLOW_FACTOR = 5
_SLOW_SECONDS = 0.05


@dataclass
class Evidence:
    own_node: str
    results: Mapping[Target, Result]
    names: Mapping[Target, Names]
    # For the nodes of silent endpoints, where their address is known.
    node_answers: Mapping[str, bool]
    # Clients' connections that have had no reply.
    waiting: Mapping[Target, int]
    # What is wrong with this node's route to an address.
    route_faults: Mapping[str, str]
    # Without Kubernetes, no policy explains silence.
    is_from_files: bool

    def _nodes_reached(self) -> set[str | None]:
        return {self.names[it].node for it, result in self.results.items() if not _is_silent(result)}

    def state(self, target: Target) -> ProbeState:
        result = self.results[target]
        node = self.names[target].node
        if _is_silent(result):
            is_node_silent = self.node_answers.get(node or "") is False and node not in self._nodes_reached()
            return "node-silent" if is_node_silent else "silent"
        if result.failure:
            return "refused"
        if result.passing_size and result.passing_size < result.full_size:
            return "mtu"
        usual = self._usual_seconds(target) if (result.seconds or 0) > _SLOW_SECONDS else None
        is_slow = usual and result.seconds and result.seconds > max(_SLOW_FACTOR * usual, usual + _SLOW_SECONDS)
        return "slow" if is_slow else "ok"

    def _usual_seconds(self, target: Target) -> float | None:
        peers = [
            result.seconds
            for other, result in self.results.items()
            if result.seconds and other[0].address != target[0].address
        ]
        return statistics.median_low(peers) if peers else None

    def judge(self, target: Target, services: Collection[str]) -> tuple[EndpointProbe, Finding | Note | None]:
        endpoint, protocol = target
        result = self.results[target]
        names = self.names[target]
        state = self.state(target)
        milliseconds = result.seconds and round(1000 * result.seconds, 2)
        passing = result.passing_size if state == "mtu" else None
        probed = EndpointProbe(str(endpoint), protocol, state, names.pod, names.node, milliseconds, passing)
        if state == "ok":
            return probed, None
        services = sorted(services)
        what, evidence, fix = self._describe(target, state, services[0])
        subject = f"{probed} of {some(services)} {what}"
        if state in ("silent", "node-silent"):
            if not (reasons := self._why_silence_is_a_fault(target, state)):
                return probed, Note(
                    "endpoint",
                    f"endpoint {subject}. A NetworkPolicy may shut out this node alone",
                    endpoint=probed.target,
                )
            evidence = [*filter(None, reasons), *evidence]
        probed.is_finding = True
        return probed, Finding("endpoint", f"Endpoint {subject}", evidence, fix, services, probed.target)

    def _why_silence_is_a_fault(self, target: Target, state: ProbeState) -> list[str]:
        """An empty text is a reason that needs no words."""
        reasons = []
        if count := self.waiting.get(target):
            reasons.append(f"{plural(count, 'connection')} got no reply to the SYN.")
        if fault := self.route_faults.get(target[0].address):
            reasons.append(fault)
        if others := self._nodes_reached() - {None, self.own_node}:
            reasons.append(f"Endpoints on {some(sorted(map(str, others)))} answer this node.")
        # A firewall may keep every node's own address silent.
        is_one_node = len(self.node_answers) == 1 or any(self.node_answers.values())
        if (state == "node-silent" and is_one_node) or (self.is_from_files and not self.names[target].node):
            reasons.append("")
        return reasons

    def _describe(self, target: Target, state: ProbeState, service: str) -> tuple[str, list[str], str]:
        endpoint, _ = target
        result = self.results[target]
        names = self.names[target]
        seen = [f"From this node, {result.failure.reason}."] if result.failure else []
        pod = shlex.join(["kubectl", "-n", service.partition("/")[0], "describe", "pod", names.pod or ""])
        look = pod if names.pod else list_endpoints(service)
        if state == "refused":
            hint = f"it must listen on port {endpoint.port}, and not on 127.0.0.1 alone, or the targetPort is wrong"
            return "refuses connections", seen, f"{look}  # {hint}"
        if state == "mtu":
            sizes = f"Packets of {result.passing_size} bytes pass. Those of {result.full_size} vanish, with no error."
            fix = (
                f"ip route get {endpoint.address}  # then lower the Pod network's MTU to {result.passing_size} or less"
            )
            return "is behind an MTU black hole", [sizes], fix
        if state == "slow":
            own, usual = (1000 * (it or 0) for it in (result.seconds, self._usual_seconds(target)))
            fix = f"{look}  # its backlog may be full, or its node or link overloaded"
            return "is much slower to connect than its peers", [f"It takes {own:.0f} ms, and they {usual:.1f} ms."], fix
        if state == "node-silent":
            return (
                "never answers, and neither does its node",
                seen,
                shlex.join(["kubectl", "describe", "node", str(names.node)]),
            )
        is_node_up = self.node_answers.get(names.node or "") or (names.node and names.node in self._nodes_reached())
        fix = f"ip route get {endpoint.address}  # then compare: vipline doctor --all-nodes {shlex.quote(service)}"
        return "never answers" + ", though its node does" * bool(is_node_up), seen, fix


def _is_silent(result: Result) -> bool:
    return result.failure is not None and result.failure.is_silence
