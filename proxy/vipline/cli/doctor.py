"""`vipline doctor`."""

import click

from vipline.cli.all_nodes import NodeSelection, finish, node_flags
from vipline.cli.flags import Command, switch, were_settings_given
from vipline.cli.subject import ASKS, SHOWN, show_with_origin
from vipline.config.settings import Settings
from vipline.report.terminal import output_option, progress


@click.command(cls=Command, shown=SHOWN, epilog=ASKS)
@click.argument("service", metavar="[NAMESPACE/SERVICE]", required=False)
@switch("--probe", "Connect to every TCP endpoint, and not only to those whose clients seem to fail.")
@output_option
@node_flags
def doctor(settings: Settings, service: str | None, probe: bool, output: str, nodes: NodeSelection) -> None:
    """Say what harms Service traffic, and how to fix it.

    With a Service, it looks at that one alone and probes its endpoints. It exits with 0 if it finds nothing, 1 if it
    finds something, and 2 on an error or if it ran out of time.

    \b
    Examples:
      sudo vipline doctor
      kubectl -n kube-system exec POD -- vipline doctor shop/web -o json
      vipline doctor --all-nodes shop/web
    """
    service = service and nodes.qualified(settings, service)
    if nodes.all_nodes:
        from vipline.fleet.doctor import diagnose

        finish(diagnose(nodes.fleet(settings), service, probe), output)

    from vipline.diagnose.doctor.runner import Doctor

    runner = Doctor(settings, probes_all=probe, service=service or "")
    with progress("Examining"):
        diagnosis = runner.run(asks_proxy=not were_settings_given())
    show_with_origin(diagnosis, runner.subject, output)
    click.get_current_context().exit(diagnosis.exit_status)
