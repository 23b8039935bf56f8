"""`render`, `explain` and `status`, which change nothing."""

import sys
from typing import TYPE_CHECKING

import click

from vipline.addresses import parse_address
from vipline.cli.all_nodes import NodeSelection, finish, node_flags
from vipline.cli.flags import Command
from vipline.cli.subject import ALL_FLAGS, ASKS, SHOWN, repository_flags, show_with_origin, subject_or_preview
from vipline.config.settings import Settings
from vipline.errors import ConfigError, Unavailable
from vipline.report.terminal import output_option, progress, write, write_json

if TYPE_CHECKING:
    from vipline.report.explain import LocalHost
    from vipline.report.status import Status
    from vipline.subject import Subject
    from vipline.tracker import Tracker


@click.command(cls=Command, shown=SHOWN[:-1], epilog=ALL_FLAGS)
@click.option("--part", metavar="NAME", help="Print only this part: nftables, ipv4, ipv6, ipvs or routes.")
@output_option
def render(settings: Settings, part: str | None, output: str) -> None:
    """Print the whole ruleset, for the native tool to load.

    It needs no root, and no kernel support for the mode. Where a mode's rules go to several tools, the first
    part is printed as it is and a note names the others.

    \b
    Examples:
      vipline render -f manifests/ | sudo nft -f -
      vipline render -f manifests/ --proxy-mode iptables --part ipv6
    """
    from vipline.subject import Subject, load_offline

    with progress("Rendering"):
        backend, tracker = load_offline(Subject(settings))
        documents = backend.render(tracker.ruleset)
    chosen = [document for document in documents if part in (None, document.name)]
    if not chosen:
        parts = ", ".join(document.name for document in documents)
        raise ConfigError(f"{settings.mode} mode has no part {part!r}: choose from {parts}")
    if output == "json":
        write_json({"mode": settings.mode, "parts": [document._asdict() for document in chosen]})
        return
    write([chosen[0].text])
    for other in chosen[1:]:
        click.echo(f"note: --part {other.name} prints the rules for `{other.command}`", err=True)


@click.command(cls=Command, shown=SHOWN, epilog=ASKS)
@click.argument("target", metavar="ADDRESS:PORT[/PROTOCOL] | NAMESPACE/SERVICE")
@click.option("--source", metavar="ADDRESS | POD", help="The client. Without it, every origin is shown.")
@output_option
@repository_flags
@node_flags
def explain(
    settings: Settings,
    target: str,
    source: str | None,
    exclude: tuple[str, ...],
    allow_remote: bool,
    output: str,
    nodes: NodeSelection,
) -> None:
    """Say what happens to a connection, and why.

    \b
    Examples:
      sudo vipline explain 10.96.0.10:53/udp --source 10.244.1.7
      sudo vipline explain shop/web --source cart-6f9b4-w8k2d
      vipline explain shop/web --kubeconfig ~/.kube/config
    """
    from vipline.control.state import Question
    from vipline.diagnose.explain_source import pod_named, source_address
    from vipline.report import explain as reasons
    from vipline.subject import Subject, load_offline

    if (nodes.namespace or nodes.all_nodes) and ":" not in target:
        target = nodes.qualified(settings, target)
    asked = reasons.parse_target(target)
    pod = pod_named(source, asked)
    if nodes.all_nodes:
        from vipline.fleet.explain import explain_from

        words = [f"--output={output}", *([f"--source={source}"] if source and not pod else [])]
        write([explain_from(nodes.fleet(settings), pod, words, target)])
        return
    address = parse_address(source) if source else None
    question = Question(asked, pod=pod) if isinstance(asked, str) else Question(destination=asked, pod=pod)
    with progress("Reading"):
        subject = subject_or_preview(settings, exclude, allow_remote, question)
        remarks: list[str] = []
        if isinstance(subject, Subject):
            tracker = load_offline(subject, warn=False)[1]
            if pod:
                address, remarks = source_address(subject, [tracker], pod, asked)
            report = reasons.explain(tracker, asked, address, _host(settings, tracker, address))
        else:
            if pod:
                address, remarks = source_address(Subject(settings), subject.trackers.values(), pod, asked)
            report = reasons.explain_preview(*subject, asked, address)
            subject = Subject(settings)
    report.notes += remarks
    show_with_origin(report, subject, output)


def _host(settings: Settings, tracker: "Tracker", source: str | None) -> "LocalHost":
    """The Node's addresses count too, so that the question can be asked from another machine."""
    from vipline.kernel import host, netns, routing
    from vipline.report.explain import LocalHost

    listed = tracker.node.status.addresses or () if tracker.node and tracker.node.status else ()
    addresses = {parse_address(entry.address or "") for entry in listed}
    if sys.platform != "linux":
        return LocalHost(frozenset(filter(None, addresses)), None)
    with netns.inside(settings.netns):
        addresses.update(host.read_addresses())
        return LocalHost(frozenset(filter(None, addresses)), routing.interface_towards(source) if source else None)


@click.command(cls=Command, shown=SHOWN, epilog=ASKS)
@click.argument("service", metavar="[NAMESPACE/SERVICE]", required=False)
@output_option
@repository_flags
@node_flags
def status(
    settings: Settings,
    service: str | None,
    exclude: tuple[str, ...],
    allow_remote: bool,
    output: str,
    nodes: NodeSelection,
) -> None:
    """List the Services, and check the kernel against them.

    For one Service, it also shows the recent changes that the running proxy has made.

    \b
    Examples:
      sudo vipline status
      sudo vipline status shop/web
      sudo vipline status -f manifests/
    """
    service = service and nodes.qualified(settings, service)
    if nodes.all_nodes:
        from vipline.fleet.status import compare_status

        finish(compare_status(nodes.fleet(settings), service), output)

    from vipline.control.state import Question
    from vipline.report.status import narrow_status, preview_status
    from vipline.subject import Subject

    with progress("Comparing"):
        subject = subject_or_preview(settings, exclude, allow_remote, Question(service) if service else None)
        if isinstance(subject, Subject):
            report = _compared(subject)
        else:
            report = preview_status(settings.mode, *subject)
            subject = Subject(settings)
    if service:
        report = narrow_status(report, service, subject.state.history if subject.state else None)
    show_with_origin(report, subject, output)


def _compared(subject: "Subject") -> "Status":
    from vipline.diagnose.comparison import compare
    from vipline.report.plan import report_plan
    from vipline.report.status import report_status
    from vipline.subject import load_offline

    mode = subject.settings.mode
    try:
        comparison = compare(subject)
    except Unavailable as error:
        return report_status(mode, load_offline(subject, warn=False)[1], str(error))
    return report_status(mode, comparison.tracker, report_plan(mode, comparison.lines))
