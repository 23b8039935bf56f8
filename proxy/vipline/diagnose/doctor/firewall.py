"""Other programs' rules that drop, reject, translate or untrack Service traffic, or take our mark off it."""

import re
import shlex
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from vipline.diagnose.doctor.context import Context
from vipline.diagnose.doctor.marks import check_marks
from vipline.diagnose.doctor.rules.listing import nft_command
from vipline.diagnose.doctor.rules.model import CT_STATUSES, NFPROTO, BaseChain, ForeignTable, Packet
from vipline.diagnose.doctor.rules.programs import TOO_SLOW
from vipline.diagnose.doctor.rules.walk import RuleLocation, Walk
from vipline.diagnose.doctor.services import kubectl
from vipline.diagnose.doctor.traces import HookVisit, Trace, Tracer
from vipline.model import PROTOCOL_NAMES, Kind
from vipline.report.diagnosis import Finding, Note, Results

_NF_IP_PRI_CONNTRACK = -200
_NF_IP_PRI_NAT_DST = -100
# The search ends sooner once it has a finding to show.
_SECONDS = 30.0
_SECONDS_WITH_A_FINDING = 4.0
# The chains and tables that enforce NetworkPolicies. Their drops are intended.
_NETWORK_POLICY = re.compile("cali-|calico|KUBE-(ROUTER|POD-FW|NWPLCY)-|WEAVE-NPC|AZURE-NPM|ANTREA-|.*network-policies")
_FAMILIES = {"ip": [NFPROTO[4]], "ip6": [NFPROTO[6]]}

Effect = Literal["stopped", "translated", "untracked", "unmarked", "risk"]
_Chains = dict[tuple[str, int], list[tuple[ForeignTable, str, BaseChain]]]


@dataclass
class _Interference:
    """One foreign rule's effect on Service traffic, with the first traced packet that it matched."""

    effect: Effect
    place: RuleLocation
    trace: Trace
    packet: Packet
    services: set[str] = field(default_factory=set)


def check_rules(context: Context) -> Results:
    tables, warnings = context.foreign_tables
    yield from (Note("firewall", warning, TOO_SLOW in warning) for warning in warnings)
    chains = _base_chains(tables)
    cases: dict[object, _Interference] = {}
    started = time.monotonic()
    seconds = _SECONDS
    for count, trace in enumerate(Tracer(context) if chains else ()):
        if time.monotonic() > started + seconds:
            yield Note("firewall", f"other programs' rules were tried on the first {count:,} connections only", True)
            break
        frontend = trace.frontend
        for effect, place, packet in _follow(trace, chains, context.path.masquerade_mark):
            # Each port that another rule translates is a finding of its own.
            key = (
                effect,
                id(place.table),
                id(place.rule) if place.rule else place.path,
                effect == "translated" and frontend,
            )
            if key not in cases:
                cases[key] = _Interference(effect, place, trace, packet)
                seconds = _SECONDS_WITH_A_FINDING if isinstance(_classify(context, cases[key]), Finding) else seconds
            cases[key].services.update([frontend.service] if frontend else [])
    for result in *(_classify(context, case) for case in cases.values()), *check_marks(context, tables):
        yield result if context.has_footprint else _as_uncertain(result, context.settings.mode)


class DroppedConnection(NamedTuple):
    chain: str
    text: str
    accept_command: str


def dropped_connections(context: Context) -> Iterator[DroppedConnection]:
    """The traced connections that a firewall surely drops or rejects. NetworkPolicies are left out."""
    chains = _base_chains(context.foreign_tables.tables)
    deadline = time.monotonic() + _SECONDS
    for trace in Tracer(context) if chains else ():
        if time.monotonic() > deadline:
            return
        for effect, place, packet in _follow(trace, chains, context.path.masquerade_mark):
            if effect == "stopped" and not any(map(_NETWORK_POLICY.match, (place.table.name, *place.path))):
                command = _accept_command(context, _Interference(effect, place, trace, packet))
                yield DroppedConnection(f"chain {place.path[-1]} of {place.table}", trace.text, command)


def enforces_policies(context: Context) -> bool:
    """Whether this node has the rules of a known enforcer of NetworkPolicies."""
    names = (name for table in context.foreign_tables.tables for name in (table.name, *table.chains))
    return any(map(_NETWORK_POLICY.match, names))


def _as_uncertain(result: Finding | Note, mode: str) -> Note:
    """Downgrade to a note. The rule may be the proxy's own, and deleting it could take every Service down."""
    if isinstance(result, Note):
        return result
    return Note(result.check, f"{result.summary}, but that may be the proxy: {mode} mode does not say what it owns")


def _base_chains(tables: Sequence[ForeignTable]) -> _Chains:
    """Base chains by hook and family, in the kernel's order. A table that only ever accepts is left out."""
    chains: _Chains = defaultdict(list)
    for table in tables:
        rules = [rule for listed in table.reachable().values() for rule in listed]
        acts = any(
            rule.verdict in ("drop", "reject", "dnat", "redirect") or rule.untracks or rule.assignments
            for rule in rules
        )
        for name, hook in table.hooks.items():
            for family in _FAMILIES.get(table.family, NFPROTO.values()) if acts or hook.drops_by_policy else ():
                chains[hook.name, family].append((table, name, hook))
    return {key: sorted(listed, key=lambda entry: _priority(entry[2])) for key, listed in chains.items()}


def _priority(hook: BaseChain) -> int:
    """All nat chains of a hook run together, whatever their own priority."""
    return _NF_IP_PRI_NAT_DST if hook.is_nat and hook.name in ("prerouting", "output") else hook.priority


def _follow(trace: Trace, chains: _Chains, our_mark: int) -> Iterator[tuple[Effect, RuleLocation, Packet]]:
    """Walk a trace through the chains. Continue past a drop, so that one run finds every firewall in the way."""
    marks: Packet = {"ct mark": 0}
    for number, leg in enumerate(trace.legs):
        marks["mark"] = 0
        for stage in leg:
            # Only a connection's first packet meets the nat chains, and only before it is translated.
            meets_nat = number == 0 and trace.frontend is not None and stage is leg[leg[0].hook == "ingress"]
            for hook, walk in _walks(stage, chains, marks, our_mark, meets_nat):
                if walk.end:
                    is_translated = walk.end.rule and walk.end.rule.verdict in ("dnat", "redirect")
                    yield "translated" if is_translated else "stopped", walk.end, walk.packet
                elif walk.risk:
                    yield "risk", walk.risk, walk.packet
                # The relay's own connections need no tracking, and neither does a health check.
                if walk.untracked_at and hook.priority < _NF_IP_PRI_CONNTRACK and trace.frontend and number < 2:
                    yield "untracked", walk.untracked_at, walk.packet
                if walk.unmarked_at and (stage.hook != "postrouting" or hook.priority < -_NF_IP_PRI_NAT_DST):
                    yield "unmarked", walk.unmarked_at, walk.packet


def _walks(
    stage: HookVisit, chains: _Chains, marks: Packet, our_mark: int, meets_nat: bool
) -> Iterator[tuple[BaseChain, Walk]]:
    """Walk the packet through each base chain of one hook, updating `marks`."""

    def add_our_mark() -> None:
        if marks["mark"] is not None:
            marks["mark"] |= stage.mark

    is_after_nat = False
    for table, name, hook in chains.get((stage.hook, stage.before["nfproto"]), ()):
        if (hook.is_nat and not meets_nat) or (hook.name == "ingress" and stage.before["iifname"] not in hook.devices):
            continue
        if not is_after_nat and _priority(hook) > _NF_IP_PRI_NAT_DST:
            is_after_nat = True
            add_our_mark()
        walk = Walk(table, (stage.after if is_after_nat else stage.before) | marks, our_mark)
        walk.through(name)
        marks.update({mark: walk.packet[mark] for mark in marks})
        yield hook, walk
    if not is_after_nat:
        add_our_mark()


def _classify(context: Context, case: _Interference) -> Finding | Note:
    table, path, rule = case.place
    frontend = case.trace.frontend
    services = sorted(case.services)
    where = f"chain {path[-1]} of {table}"
    what = ("the reply to " if case.packet["ct direction"] else "") + case.trace.text
    evidence = [
        f"Rule: {rule.text}" if rule else "No rule accepts it, and the chain's policy is drop.",
        f"It matches {what}.",
    ]
    evidence += [f"Reached through {' > '.join(path)}."] if len(path) > 1 else []
    if case.effect in ("stopped", "risk") and any(map(_NETWORK_POLICY.match, (table.name, *path))):
        return Note("firewall", f"{table} enforces NetworkPolicies, and what those drop is not judged")
    if case.effect == "risk":
        return Note("firewall", f"{where} may drop Service traffic: the rule has a match that doctor cannot evaluate")
    if case.effect == "stopped":
        summary = (
            f"C{where[1:]} {rule.verdict if rule else 'drop'}s {'Service traffic' if frontend else 'health checks'}"
        )
        fix = rule.deletion if rule and rule.is_specific else _accept_command(context, case)
        return Finding("firewall", summary, evidence, fix, services)
    assert rule
    assert frontend
    if case.effect == "untracked":
        summary = f"NOTRACK in {where} takes Service traffic past conntrack, so it is not translated"
        return Finding("notrack", summary, evidence, rule.deletion, services)
    if case.effect == "unmarked":
        summary = f"C{where[1:]} clears our mark {context.path.masquerade_mark:#x}, so connections are not masqueraded"
        return Finding("mark", summary, evidence, rule.deletion, services)
    key = frontend.key
    if frontend.kind is Kind.NODE_PORT:
        summary = f"Node port {key.port}/{key.protocol} of {frontend.service} is also a host port, in {where}"
        fix = kubectl(frontend.service, "edit service", "  # choose another nodePort, or another host port")
        return Finding("node-port", summary, evidence, fix, services)
    # A mesh redirects all that it sees, and k3s publishes a load balancer's port as a host port.
    if (rule.verdict == "redirect" and not rule.is_specific) or key.address in context.addresses:
        return Note("firewall", f"{where} also translates Service traffic, as a mesh or a host port does")
    return Finding("firewall", f"C{where[1:]} also translates {key}", evidence, rule.deletion, services)


def _accept_command(context: Context, case: _Interference) -> str:
    """Deleting a firewall's catch-all would open the node, so this accepts the least that Services need."""
    table, path, _ = case.place
    packet = case.packet
    protocol = PROTOCOL_NAMES[packet["l4proto"]]
    port = packet["dport"]
    steering = context.path.steering_mark
    if packet["ct status"] & CT_STATUSES["dnat"]:
        native = "ct status dnat"
        option = "-m conntrack --ctstate DNAT"
    elif packet["ct direction"] and table.hooks[path[0]].priority > _NF_IP_PRI_CONNTRACK:
        native = "ct state established,related"
        option = "-m conntrack --ctstate ESTABLISHED,RELATED"
    elif packet["ct direction"]:
        native = f"{protocol} sport {packet['sport']}"
        option = f"-p {protocol} --sport {packet['sport']}"
    elif (packet["mark"] or 0) & steering and table.hooks[path[0]].name == "input":
        native = f"meta mark and {steering:#x} eq {steering:#x}"
        option = f"-m mark --mark {steering:#x}/{steering:#x}"
    else:
        native = f"{protocol} dport {port}"
        option = f"-p {protocol} --dport {port}"
    if table.program:
        return shlex.join([table.program, "-t", table.name, "-I", path[0], *option.split(), "-j", "ACCEPT"])
    return nft_command("insert", table, path[0], f"{native} accept")
