"""The proxy itself: its source, its Node, its syncs, and what other proxies have left."""

import asyncio
import shlex
from collections.abc import Sequence

from vipline import __version__
from vipline.backend import Line, backend_names, load_backend
from vipline.daemon.other_proxy import find_other_proxy
from vipline.daemon.takeover import find_leftovers, removals
from vipline.diagnose.doctor.context import Context
from vipline.kube.objects import Node
from vipline.report import plural
from vipline.report.diagnosis import Finding, Note, Results
from vipline.report.origin import ago, timestamp
from vipline.tracker.inputs import all_inputs
from vipline.wording import some

RESTART = "kubectl -n kube-system delete pod POD  # or: systemctl restart vipline"
# One firewall reload causes one repair. Only repeated repairs are a finding.
_FIGHT_REPAIRS = 3
_FIGHT_SECONDS = 600


def _since(seconds: float | None) -> str:
    moment = timestamp(seconds)
    return ago(moment) if moment else "never"


def unreachable_api(evidence: list[str]) -> Finding:
    fix = "kubectl get --raw /readyz  # if that works, correct the proxy's --master, --kubeconfig or role"
    return Finding("source", "The API server cannot be read, so the rules are going stale", evidence, fix)


def check_source(context: Context) -> Results:
    if not context.state or not (source := context.state.source).failure:
        return
    if context.settings.files:
        files = shlex.join(word for path in context.settings.files for word in ("-f", path))
        fix = f"vipline render {files} >/dev/null  # edit the file until this passes"
        yield Finding("source", "A manifest cannot be read, so its last good objects stay", [source.failure], fix)
    else:
        yield unreachable_api([source.failure, f"Last heard: {_since(source.last_contact)}."])


def _names_other_nodes(context: Context) -> bool:
    return any(kind is Node and any(True for _ in objects) for kind, objects in all_inputs(context.tracker).objects)


def check_node(context: Context) -> Results:
    tracker = context.tracker
    name = context.settings.node_name
    if context.settings.files and tracker.node is None and not _names_other_nodes(context):
        return  # A plain host needs no Node.
    if tracker.node is None and (tracker.node_warning or (context.serves_others and not context.settings.files)):
        evidence = ["No endpoint counts as local, so Services with a Local policy drop their traffic."]
        evidence += filter(None, [tracker.node_warning])
        fix = "kubectl get nodes -o wide  # then give this node's name as --hostname-override"
        yield Finding("node-name", f"There is no Node named {name!r}", evidence, fix)
    elif (
        (node := tracker.node)
        and node.status
        and node.status.addresses
        and context.serves_others
        and not context.node_addresses
    ):
        yield Note("node-name", f"Node {name!r} has none of this host's addresses: check --hostname-override")


def check_syncs(context: Context) -> Results:
    if not (state := context.state):
        return
    if state.sync.failure:
        evidence = [state.sync.failure, f"Last success: {_since(state.sync.last_success)}."]
        summary = f"The proxy cannot write its rules: {plural(state.sync.failures, 'sync')} in a row failed"
        yield Finding("sync", summary, evidence, "vipline diff  # shows the writes that fail")
    for key, reason in state.refused:
        yield Finding("sync", f"The kernel refuses the rules of {key}", [reason], f"vipline explain {key}")
    repairs = [repair for repair in state.sync.repairs if repair > state.time - _FIGHT_SECONDS]
    if len(repairs) >= _FIGHT_REPAIRS:
        evidence = [
            f"The proxy has repaired them {len(repairs)} times, from {_since(repairs[0])} to {_since(repairs[-1])}."
        ]
        fix = "nft monitor | grep 'new generation'  # names the program: make it leave our rules alone"
        yield Finding("fight", "Another program keeps changing vipline's rules", evidence, fix)
    elif repairs:
        yield Note("fight", f"another program changed our rules {_since(repairs[-1])}, and the proxy repaired them")


def check_drift(lines: Sequence[Line]) -> Results:
    if lines:
        evidence = [f"{line.sign} {line.text}" for line in lines[:3]]
        summary = f"The kernel's rules differ from the Services, by {plural(len(lines), 'line')} of `vipline diff`"
        yield Finding("drift", summary, evidence, RESTART, sorted({line.service for line in lines if line.service}))


def check_lease(context: Context) -> Results:
    """Without a proxy to ask, the mode that left the tables is not known."""
    for mode in [context.settings.mode] if context.state else backend_names():
        try:
            lapsed = load_backend(mode, context.settings).lapsed_leases()
        except Exception as error:  # A plug-in may raise anything.
            yield Note("lease", f"the lease of mode {mode} was not checked: {error}")
            continue
        if lapsed:
            text = f"lease of {some(lapsed)} has lapsed, so a host port can take a Service's traffic"
            evidence = ["The proxy's log says why it cannot renew it."]
            yield Finding("lease", f"The {text}", evidence, RESTART) if context.state else Note("lease", f"the {text}")


def check_other_proxy(context: Context) -> Results:
    # Another release's HTTP replies may not be told from kube-proxy's.
    if not context.state or context.state.version != __version__:
        return
    if address := asyncio.run(find_other_proxy(context.settings)):
        evidence = [
            f"Another Service proxy, probably kube-proxy, answers at {address}.",
            "Its rules compete with vipline's, and vipline does not become ready until it has stopped.",
        ]
        fix = "kubectl -n kube-system get pods -o wide -l k8s-app=kube-proxy  # then keep one proxy off this node"
        yield Finding("two-proxies", "Two proxies run on this node", evidence, fix)


def check_leftovers(context: Context) -> Results:
    """Report the rules of kube-proxy and of other modes, which a restart of the proxy would remove."""
    found, failures = find_leftovers(context.settings, lambda mode: removals(mode, keep_mode=context.settings.mode))
    yield from (Note("stale-rules", failure.message) for failure in failures)
    if found:
        owners = some(
            sorted(
                {"kube-proxy" if leftover.removal == "kube-proxy" else "another mode of vipline" for leftover in found}
            )
        )
        evidence = [leftover.description for leftover in found]
        evidence.append("A start of the proxy removes them. If kube-proxy still runs here, stop it first.")
        yield Finding("stale-rules", f"Stale rules of {owners} can take Service traffic", evidence, RESTART)
