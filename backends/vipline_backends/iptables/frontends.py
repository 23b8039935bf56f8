"""One frontend's rules.

The nat table cannot drop or reject. It leaves such packets untranslated, and the filter table stops them.
"""

import base64
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

from vipline.model import Block, Endpoint, FamilyRules, Forward, Frontend, Origin, Outcome, PodInterface
from vipline_backends.iptables.syntax import PREFIX, Rules, cidr, comment, words
from vipline_backends.kit.rules import masquerade_flags, masquerade_tests, outside_differs
from vipline_backends.kit.slots import slots

# More would slow the lookups of the leaf's other frontends.
_MOST_ENDPOINTS_IN_LEAF = 8


class FrontendRules(NamedTuple):
    nat: Rules
    filter: Rules
    # The frontend's own chain in the nat table, if it needs one.
    chain_name: str = ""
    chain: Rules = ()


class _Rule(NamedTuple):
    """In the order that iptables-save uses. The destination comes after `source`, the port after `interface`."""

    action: str
    source: str = ""
    interface: str = ""
    matches: str = ""


def _digest(text: str) -> str:
    return base64.b32encode(hashlib.sha256(text.encode(errors="backslashreplace")).digest()[:10]).decode()


class Translator:
    def __init__(self, family_rules: FamilyRules, mark: int, is_ipv4: bool) -> None:
        self._detector = family_rules.pod_detector
        self._mark = f"-j MARK --set-xmark {mark:#x}/{mark:#x}"
        self._host_length = 32 if is_ipv4 else 128
        self._reject = f"-j REJECT --reject-with icmp{'' if is_ipv4 else '6'}-port-unreachable"
        self._whole_address = "255.255.255.255" if is_ipv4 else ":".join(["ffff"] * 8)

    def close_other_ports(self, cluster_ip: str, service: str) -> str:
        return f"-d {cluster_ip}/{self._host_length} {comment(service)} {self._reject}"

    def translate(self, frontend: Frontend) -> FrontendRules:
        key, inner, differs = frontend.key, frontend.pod, outside_differs(frontend)
        destination = "" if key.is_node_port else f"-d {key.address}/{self._host_length}"
        port, note = f"-p {key.protocol} -m {key.protocol} --dport {key.port}", comment(frontend.service)
        sources = frontend.allowed_sources

        def spell(rules: list[_Rule], destination: str, port: str) -> Rules:
            return tuple(
                words(rule.source, destination, rule.interface, port, "" if index else note, rule.matches, rule.action)
                for index, rule in enumerate(rules)
            )

        blocks = []
        if inner is Block.REJECT:
            allowed = [""] if sources is None else [f"-s {cidr(network)}" for network in sources]
            blocks = [_Rule(self._reject, source) for source in allowed]
        if sources is not None or Block.DROP in (inner, frontend.outside):
            blocks.append(_Rule("-j DROP"))
        blocking = spell(blocks, destination, port)

        steps = list(self._steps(frontend, differs))
        is_plain = isinstance(inner, Block) or (len(inner.endpoints) <= _MOST_ENDPOINTS_IN_LEAF and not inner.affinity)
        if is_plain and not differs and sources is None:
            return FrontendRules(spell(steps, destination, port), blocking)
        name = f"{PREFIX}SVC-{_digest(str(key))}"
        entries = [_Rule(f"-g {name}")]
        if sources is not None:
            entries = [*(_Rule(f"-g {name}", f"-s {cidr(network)}") for network in sources), _Rule("-j ACCEPT")]
        return FrontendRules(spell(entries, destination, port), blocking, name, spell(steps, "", f"-p {key.protocol}"))

    def _steps(self, frontend: Frontend, differs: bool) -> Iterator[_Rule]:
        for origins in masquerade_tests(*masquerade_flags(frontend), detects_pods=self._detector is not None):
            yield _Rule(self._mark, *self._origin_test(origins))
        if differs:
            yield from self._outcome(frontend.outside, *self._origin_test((Origin.OUTSIDE,)))
        yield from self._outcome(frontend.pod, "", "", "")

    def _origin_test(self, origins: tuple[Origin, ...]) -> tuple[str, str, str]:
        if len(origins) == len(Origin):
            return "", "", ""
        negation, detector = "" if Origin.POD in origins else "! ", self._detector
        local = {(Origin.NODE,): "-m addrtype --src-type LOCAL", (Origin.OUTSIDE,): "-m addrtype ! --src-type LOCAL"}
        matches = local.get(origins[:1], "") if len(origins) == 1 else ""
        if isinstance(detector, PodInterface):
            return "", f"{negation}-i {detector.name}{'+' if detector.is_prefix else ''}", matches
        return f"{negation}-s {cidr(detector)}" if detector else "", "", matches

    def _outcome(self, outcome: Outcome, source: str, interface: str, test: str) -> Iterator[_Rule]:
        if not isinstance(outcome, Forward):
            yield _Rule("-j ACCEPT", source, interface, test)  # so that no node port takes it instead
            return
        if outcome.affinity:
            for endpoint in outcome.endpoints:
                recall = self._recent(outcome, endpoint, f"--update --seconds {outcome.affinity.seconds} --reap")
                yield _Rule(f"-j DNAT --to-destination {endpoint}", source, interface, words(test, recall))
        # From the last slot down, so that a rule's chance does not depend on how many there are.
        for count, endpoint in reversed(list(enumerate(slots(outcome.endpoints), 1))):
            remember = self._recent(outcome, endpoint, "--set")
            yield _Rule(
                f"-j DNAT --to-destination {endpoint}", source, interface, words(test, _one_in(count), remember)
            )

    def _recent(self, outcome: Forward, endpoint: Endpoint, verb: str) -> str:
        if not outcome.affinity:
            return ""
        name = PREFIX + _digest(f"{outcome.affinity.group} {endpoint}")
        return f"-m recent {verb} --name {name} --mask {self._whole_address} --rsource"


def _one_in(count: int) -> str:
    """The kernel keeps a probability as a share of 2**31."""
    return f"-m statistic --mode random --probability {round(2**31 / count) / 2**31:.11f}" if count > 1 else ""
