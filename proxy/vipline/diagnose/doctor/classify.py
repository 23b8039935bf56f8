"""From this node's probes and its clients' flows to the Pod, the node or the path that is at fault."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Set
from dataclasses import dataclass, field
from functools import cached_property

from vipline.diagnose.doctor.probes import HANG_SECONDS, Result, Target
from vipline.diagnose.doctor.services import kubectl, list_endpoints
from vipline.diagnose.traffic.flows import Counts
from vipline.report import plural
from vipline.report.diagnosis import EndpointProbe, Finding, Note, ProbeState
from vipline.resolve.health import Verdict
from vipline.resolve.names import Names
from vipline.wording import some

# A slow endpoint exceeds both thresholds, so that neither another zone nor a peer on this node makes one look slow.
_SLOW_FACTOR = 5
_SLOW_SECONDS = 0.05
# This many failed flows confirm a probe. Where a policy blocks the probe, it takes more, and healthy peers.
MIN_FAILED_FLOWS = 3
_MIN_FLOWS_WITHOUT_PROBE = 5
_FAILING_SHARE = 0.8
_HEALTHY_SHARE = 0.1
# A NetworkPolicy can cause these probe results too.
_UNREACHED = "silent", "node-silent", "rejected"
_POLICY_LIKE_VERDICTS = "suspect", "refusing", "silent"


@dataclass
class ProbeEvidence:
    own_node: str
    results: Mapping[Target, Result]
    names: Mapping[Target, Names]
    # For the nodes of silent endpoints, where their address is known.
    node_answers: Mapping[str, bool]
    # What is wrong with this node's route to an address.
    route_faults: Mapping[str, str] = field(default_factory=dict)
    # Without Kubernetes, no policy explains silence.
    is_from_files: bool = False
    # Whether this node has the rules of a program that enforces NetworkPolicies.
    has_policies: bool = False
    # These two cover every endpoint, probed or not.
    services: Mapping[Target, Collection[str]] = field(default_factory=dict)
    flows: Mapping[Target, Counts] = field(default_factory=dict)
    # The endpoints that fail a client whom their peers serve. A policy would deny that client all of them.
    singled_out: Set[Target] = frozenset()
    # The proxy's own verdicts. They remember failures whose conntrack entries its retries have deleted.
    verdicts: Mapping[Target, Verdict] = field(default_factory=dict)
    # Those of `verdicts` that new connections avoid.
    ejected: Set[Target] = frozenset()

    @cached_property
    def _nodes_reached(self) -> set[str | None]:
        return {self.names[target].node for target, result in self.results.items() if not _is_silent(result)}

    @cached_property
    def _by_port(self) -> Mapping[tuple[str, int, str], list[Target]]:
        groups = defaultdict(list)
        for target in self.services:
            groups[self._port_of(target)].append(target)
        return groups

    def _port_of(self, target: Target) -> tuple[str, int, str]:
        return min(self.services.get(target, [""])), target[0].port, target[1]

    def _peers(self, target: Target) -> list[Target]:
        """The other endpoints of the same Service and port, which should behave alike."""
        return [peer for peer in self._by_port.get(self._port_of(target), ()) if peer != target]

    def state(self, target: Target) -> ProbeState:
        result = self.results[target]
        node = self.names[target].node
        if server_state := self.server_state(target):
            return server_state
        if result.failure and result.failure.is_icmp_reject:
            return "rejected"
        if _is_silent(result):
            is_node_silent = self.node_answers.get(node or "") is False and node not in self._nodes_reached
            return "node-silent" if is_node_silent else "silent"
        if result.failure:
            return "refused"
        if result.passing_size and result.passing_size < result.full_size:
            return "mtu"
        usual = self._usual_seconds(target) if (result.seconds or 0) > _SLOW_SECONDS else None
        is_slow = usual and result.seconds and result.seconds > max(_SLOW_FACTOR * usual, usual + _SLOW_SECONDS)
        return "slow" if is_slow else "ok"

    def server_state(self, target: Target) -> ProbeState | None:
        """The state of an endpoint whose kernel accepts connections that its server does not serve.

        Some healthy servers ignore an end of input, or speak first and hang up. So a probe alone decides nothing:
        the peers must differ, or clients must be failing in the same way.
        """
        result = self.results[target]
        flows = self.flows.get(target, Counts())
        if result.behaviour in ("hangs", "closes"):
            peers_serve = any(self.results.get(peer, Result()).behaviour == "serves" for peer in self._peers(target))
            failed = flows.abandoned if result.behaviour == "hangs" else flows.reset
            if peers_serve or failed >= MIN_FAILED_FLOWS:
                return "hung" if result.behaviour == "hangs" else "closing"
        elif result.failure and (result.failure.is_silence or result.failure.is_icmp_reject) and flows.answered:
            peers = self._peer_flows(target)
            if _stands_out(flows.abandoned, flows.ended, peers.abandoned, peers.ended):
                return "hung"
            if _stands_out(flows.reset, flows.answered, peers.reset, peers.answered):
                return "closing"
        return None

    def _peer_flows(self, target: Target) -> Counts:
        total = Counts()
        for peer in self._peers(target):
            total.add(self.flows.get(peer, Counts()))
        return total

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
        verdict = self.verdicts.get(target)
        services = sorted(services)
        subject = f"{probed} of {some(services)}"
        if state == "ok" and (verdict is None or verdict.state in _POLICY_LIKE_VERDICTS):
            text = ""
            if verdict:
                text = (
                    f"answers this node, though {verdict.reason}. It has recovered, or a NetworkPolicy denies a client"
                )
            elif result.behaviour == "closes":
                text = "closes each connection at once: unless that is its protocol, it may be full"
            return probed, Note("endpoint", f"endpoint {subject} {text}", endpoint=probed.target) if text else None
        what, evidence, fix = self._describe(target, state, services[0])
        if state in _UNREACHED:
            reasons = self._why_no_policy_explains(target, state)
            if reasons is None:
                text = f"endpoint {subject} {what}. A NetworkPolicy may shut out this node and some of its clients"
                return probed, Note("endpoint", text, endpoint=probed.target)
            evidence = reasons + evidence
        if verdict:
            hiding = "New connections avoid it" if target in self.ejected else "Retries may hide this from clients"
            evidence.append(f"{hiding}: {verdict.reason}.")
        probed.is_finding = True
        check = "ejected" if target in self.ejected else "endpoint"
        return probed, Finding(check, f"Endpoint {subject} {what}", evidence, fix, services, probed.target)

    def _why_no_policy_explains(self, target: Target, state: ProbeState) -> list[str] | None:
        """Evidence that an unreached endpoint is a fault, which may be empty. None if a policy may be the cause."""
        flows = self.flows.get(target, Counts())
        node = self.names[target].node
        reasons = []
        is_policy_likely = state == "rejected" or (state == "silent" and self.has_policies)
        waiting = max(flows.waiting, flows.unanswered)
        if waiting and (target in self.singled_out or not is_policy_likely):
            reasons.append(f"{plural(waiting, 'connection')} got no reply to the SYN.")
        elif target in self.verdicts and not flows.answered and self._peer_flows(target).answered >= MIN_FAILED_FLOWS:
            reasons.append("It has answered no client here, and its peers have.")
        if node == self.own_node:
            reasons.append("It runs on this node, and a NetworkPolicy always admits a Pod's own node.")
        if fault := self.route_faults.get(target[0].address):
            reasons.append(fault)
        if state != "rejected" and (others := self._nodes_reached - {None, self.own_node}):
            reasons.append(f"Endpoints on {some(sorted(map(str, others)))} answer this node.")
        # A firewall may keep every node's own address silent.
        is_one_node = len(self.node_answers) == 1 or any(self.node_answers.values())
        needs_no_reason = (
            (state == "node-silent" and is_one_node)
            or (self.is_from_files and not node)
            or (target in self.verdicts and not is_policy_likely)
        )
        return reasons if reasons or needs_no_reason else None

    def _describe(self, target: Target, state: ProbeState, service: str) -> tuple[str, list[str], str]:
        """What the endpoint does, the evidence, and the fix."""
        endpoint = target[0]
        result = self.results[target]
        names = self.names[target]
        pod = f"{service.partition('/')[0]}/{names.pod}"
        look = kubectl(pod, "describe pod") if names.pod else list_endpoints(service)
        seen = [f"From this node, {result.failure.reason}."] if result.failure else []
        match state:
            case "ok":
                fix = f"{look}  # it comes back by itself once it passes"
                what = "is ejected" if target in self.ejected else "fails its health check"
                return f"{what}, though it accepts connections from this node now", [], fix
            case "hung" | "closing":
                what, evidence, cause = self._describe_server(target, state)
                return what, evidence, f"{kubectl(pod, 'logs') if names.pod else look}  # {cause}"
            case "refused":
                hint = f"it must listen on port {endpoint.port}, and not on 127.0.0.1 alone, or the targetPort is wrong"
                return "refuses connections", seen, f"{look}  # {hint}"
            case "rejected":
                fix = f"{look}  # compare its labels with its peers', and look at its node's firewall"
                return "is behind a firewall that rejects connections with ICMP", seen, fix
            case "mtu":
                sizes = (
                    f"Packets of {result.passing_size} bytes pass. Those of {result.full_size} vanish, with no error."
                )
                hint = f"then lower the Pod network's MTU to {result.passing_size} or less"
                return "is behind an MTU black hole", [sizes], f"ip route get {endpoint.address}  # {hint}"
            case "slow":
                own, usual = (1000 * (seconds or 0) for seconds in (result.seconds, self._usual_seconds(target)))
                times = f"It takes {own:.0f} ms, and its peers take {usual:.1f} ms."
                fix = f"{look}  # its backlog may be full, or its node or link overloaded"
                return "is much slower to connect than its peers", [times], fix
            case "node-silent":
                fix = shlex.join(["kubectl", "describe", "node", str(names.node)])
                return "never answers, and neither does its node", seen, fix
        is_node_up = self.node_answers.get(names.node or "") or (names.node and names.node in self._nodes_reached)
        fix = f"ip route get {endpoint.address}  # then compare: vipline doctor --all-nodes {shlex.quote(service)}"
        return "never answers" + ", though its node does" * bool(is_node_up), seen, fix

    def _describe_server(self, target: Target, state: ProbeState) -> tuple[str, list[str], str]:
        was_probed = bool(self.results[target].behaviour)
        flows = self.flows.get(target, Counts())
        peers = self._peer_flows(target)
        evidence = []
        if state == "hung":
            if was_probed:
                evidence.append(f"It did not react in {HANG_SECONDS:g} s when a probe closed its connection.")
            if flows.abandoned:
                gave_up = f"Clients closed {plural(flows.abandoned, 'connection')} that it never closed"
                evidence.append(f"{gave_up}. At its peers, that is {peers.abandoned:,} of {peers.answered:,}.")
            what = "is hung: its kernel accepts connections, and the server does not answer"
            return what, evidence, "restart it, and give it a readiness probe that needs a reply"
        if was_probed:
            evidence.append("It closed a probe's connection before the probe had sent anything.")
        if flows.reset:
            resets = f"{flows.reset:,} of its clients' connections were reset"
            evidence.append(f"{resets}. At its peers, that is {peers.reset:,} of {peers.answered:,}.")
        what = "accepts connections and closes them at once"
        return what, evidence, "it may be at its limit of connections, such as Redis's maxclients"


def _stands_out(failed: int, total: int, peers_failed: int, peers_total: int) -> bool:
    has_enough = min(failed, peers_total) >= _MIN_FLOWS_WITHOUT_PROBE
    return has_enough and failed >= _FAILING_SHARE * total and peers_failed <= _HEALTHY_SHARE * peers_total


def _is_silent(result: Result) -> bool:
    return result.failure is not None and result.failure.is_silence
