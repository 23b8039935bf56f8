"""`vipline preflight`."""

import click

from vipline.cli.flags import Command
from vipline.cli.subject import ALL_FLAGS, SHOWN
from vipline.config.settings import Settings
from vipline.report.terminal import output_option, progress, show


@click.command(cls=Command, shown=SHOWN, epilog=ALL_FLAGS)
@output_option
def preflight(settings: Settings, output: str) -> None:
    """Say what replacing kube-proxy would change on this node.

    It tells whether the node can run the mode, which of kube-proxy's rules would be removed, and which Services would
    behave differently. It writes nothing. The exit status is 0 if the node can run it, 1 if not and 2 for an error.

    \b
    Examples:
      sudo vipline preflight --config /var/lib/kube-proxy/config.conf
      sudo vipline preflight --kubeconfig kubeconfig --proxy-mode nftables
    """
    from vipline.diagnose.preflight import inspect_node

    with progress("Looking"):
        report = inspect_node(settings)
    show(report, output)
    raise click.exceptions.Exit(bool(report.obstacles))
