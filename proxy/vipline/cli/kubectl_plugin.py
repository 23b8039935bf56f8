"""`kubectl vipline`: the commands that take `--all-nodes`, with that flag implied."""

import sys

import click

from vipline.cli.app import vipline

_COMMANDS = "doctor", "status", "connections", "explain"
_FLAGS_WITH_VALUES = "-n", "--namespace", "--context", "--kubeconfig", "-l", "--selector"


def main() -> None:
    commands = {name: vipline.commands[name] for name in _COMMANDS}
    plugin = click.Group(
        commands=commands, help="Ask the proxies of all nodes.", context_settings=vipline.context_settings
    )
    plugin(_command_first(sys.argv[1:]), prog_name="kubectl vipline")


def _command_first(arguments: list[str]) -> list[str]:
    """kubectl's users put flags on either side of the command."""
    for index, argument in enumerate(arguments):
        is_flag_value = index > 0 and arguments[index - 1] in _FLAGS_WITH_VALUES
        if argument in _COMMANDS and not is_flag_value:
            return [argument, "--all-nodes", *arguments[:index], *arguments[index + 1 :]]
    return arguments
