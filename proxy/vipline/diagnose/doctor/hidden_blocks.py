"""Another program's ACCEPT that comes before our iptables chain, so that our rejects and drops are never reached."""

import dataclasses
from collections import defaultdict

from vipline.diagnose.doctor.context import Context
from vipline.diagnose.doctor.rules.model import ForeignRule, ForeignTable
from vipline.diagnose.doctor.rules.walk import RuleLocation, Walk
from vipline.diagnose.doctor.traces import Trace, Tracer
from vipline.report.diagnosis import Finding, Results

_FAMILIES = {"ip": 4, "ip6": 6}
_MAX_TRACES = 500


def check_hidden_blocks(context: Context) -> Results:
    for table in context.foreign_tables.tables:
        for chain in table.hooks if table.name == "filter" and table.family in _FAMILIES else ():
            rules = table.chains.get(chain, [])
            jumps = [at for at, rule in enumerate(rules) if rule.target.startswith(context.ownership.chain_prefixes)]
            if jumps and jumps[0] > 0:
                earlier = dataclasses.replace(table, chains=table.chains | {chain: rules[: jumps[0]]}, indexes={})
                yield from _check_chain(context, earlier, chain, rules[jumps[0]])


def _check_chain(context: Context, table: ForeignTable, chain: str, our_jump: ForeignRule) -> Results:
    """`table` has only the rules of `chain` that come before `our_jump`."""
    # A connection that we block never enters conntrack. One that is there untranslated has got past our rules.
    leaking: dict[str, set[str]] = defaultdict(set)
    for key, counts in context.traffic.flows.items():
        if key.endpoint is None and counts.waiting:
            leaking[key.service].add(key.client)
    accepting: dict[int, tuple[RuleLocation, Trace, set[str]]] = {}
    for _, trace in zip(range(_MAX_TRACES), Tracer(context).blocked(_FAMILIES[table.family]), strict=False):
        assert trace.frontend
        service = trace.frontend.service
        for visit in trace.legs[0]:
            if visit.hook == table.hooks[chain].name:
                walk = Walk(table, visit.after | {"mark": 0, "ct mark": 0})
                walk.through(chain)
                location = walk.accepted_at or (walk.maybe_accepted_at if service in leaking else None)
                if location:
                    accepting.setdefault(id(location.rule), (location, trace, set()))[2].add(service)
    for location, trace, services in accepting.values():
        assert location.rule
        yield Finding(
            "hidden-reject",
            f"An ACCEPT in chain {location.path[-1]} of {table} hides our reject, so clients hang and are not refused",
            [f"Rule: {location.rule.text}", f"It matches {trace.text}, before the jump to {our_jump.target}."],
            f"{our_jump.deletion}  # the proxy puts its jump back first. Make the plug-in append, or use nftables mode",
            sorted(services),
            clients=sorted(set[str]().union(*(leaking[service] for service in services))),
        )
