"""The group of subcommands."""

import click

from vipline import __version__
from vipline.cli import connections, diff, doctor, preflight, read_only, serve
from vipline.cli.flags import CONTEXT
from vipline.cli.process import unblock_sighup


@click.group(context_settings=CONTEXT)
@click.version_option(__version__, message="vipline %(version)s")
def vipline() -> None:
    """A Service proxy for Linux: a drop-in replacement for kube-proxy.

    \b
    Try it, in throw-away network namespaces:
      vipline demo

    \b
    Shell completion (or zsh_source, fish_source):
      eval "$(_VIPLINE_COMPLETE=bash_source vipline)"
    """
    if click.get_current_context().invoked_subcommand != "run":
        unblock_sighup()


for command in (
    serve.run,
    serve.cleanup,
    preflight.preflight,
    serve.ready,
    serve.demo,
    diff.diff,
    read_only.render,
    read_only.explain,
    read_only.status,
    doctor.doctor,
    connections.connections,
):
    vipline.add_command(command)
