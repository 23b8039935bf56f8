"""`vipline connections`."""

import time
from typing import TYPE_CHECKING, Literal

import click

from vipline.cli.all_nodes import NodeSelection, node_flags
from vipline.cli.flags import Command, switch
from vipline.cli.subject import ASKS, SHOWN, choose_subject, show_with_origin
from vipline.config.settings import Settings
from vipline.errors import ConfigError
from vipline.report.terminal import output_option, progress, show, write

if TYPE_CHECKING:
    from vipline.report.connections import View


@click.command(cls=Command, shown=SHOWN, epilog=ASKS)
@click.argument("service", metavar="[NAMESPACE/SERVICE]", required=False)
@click.option(
    "--by",
    type=click.Choice(["endpoint", "client"]),
    help="Count flows by endpoint and state (the default), or watch them by client, with their failures.",
)
@click.option(
    "--seconds", type=click.IntRange(1, 30), default=3, show_default=True, metavar="N", help="Watch for this long."
)
@switch("--watch", "Report again and again, until interrupted. With -o json, each report is one line.")
@output_option
@node_flags
def connections(
    settings: Settings,
    service: str | None,
    by: Literal["endpoint", "client"] | None,
    seconds: int,
    watch: bool,
    output: str,
    nodes: NodeSelection,
) -> None:
    """Show who talks to a Service, and which connections fail.

    Without a Service, it lists those that have the most failures.

    \b
    Examples:
      kubectl vipline connections shop/db --by client
      kubectl vipline connections --watch
      sudo vipline connections shop/web
    """
    from vipline.fleet.client_names import ClientNamer
    from vipline.fleet.kubectl import Kubectl

    if by and not service:
        raise ConfigError(f"--by {by} needs a Service: `connections` without one lists them")
    service = service and nodes.qualified(settings, service)
    view: View = (by or "endpoint") if service else "service"
    kubectl = Kubectl(settings.kubeconfig, settings.context)
    namer = ClientNamer(kubectl, (service or "").partition("/")[0])
    fleet = nodes.fleet(settings) if nodes.all_nodes else None
    while True:
        exit_status = 0
        if fleet:
            from vipline.fleet.connections import count_connections

            total = count_connections(fleet, service, view, seconds)
            namer.name_clients(total)
            show(total, output, on_one_line=watch)
            exit_status = total.exit_status
        else:
            from vipline.control.state import Question
            from vipline.diagnose.connections import report_connections

            with progress("Counting"):
                subject = choose_subject(settings, Question(service) if service else None)
                report = report_connections(subject, service, view, seconds)
                if not subject.settings.files and kubectl.is_configured():
                    namer.name_clients(report)
            show_with_origin(report, subject, output, on_one_line=watch)
        if not watch:
            raise click.exceptions.Exit(exit_status)
        if output == "text":
            write(["\n"])
        if view == "endpoint" or exit_status:
            time.sleep(seconds)
