"""`--all-nodes`, and the flags that select nodes."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Protocol, cast

import click

from vipline.cli.flags import switch
from vipline.config.settings import Settings
from vipline.errors import ConfigError
from vipline.report.terminal import Report, show

if TYPE_CHECKING:
    from vipline.fleet.fanout import Fleet


class ClusterReport(Report, Protocol):
    @property
    def exit_status(self) -> int: ...


class NodeSelection(NamedTuple):
    """The flags that say which nodes to ask, and how."""

    all_nodes: bool
    namespace: str | None
    selector: str
    sample: int
    parallel: int
    timeout: float

    def qualified(self, settings: Settings, name: str) -> str:
        """Through kubectl, a bare name is in the namespace of its context."""
        from vipline.fleet.kubectl import Kubectl

        if "/" in name:
            return name
        namespace = self.namespace or (self.all_nodes and Kubectl(settings.kubeconfig, settings.context).namespace())
        return f"{namespace or 'default'}/{name}"

    def fleet(self, settings: Settings) -> "Fleet":
        from vipline.fleet.discovery import find_proxies
        from vipline.fleet.fanout import Fleet
        from vipline.fleet.kubectl import Kubectl

        if settings.files:
            raise ConfigError("--all-nodes asks the running proxies, and takes no manifests")
        kubectl = Kubectl(settings.kubeconfig, settings.context)
        return Fleet(kubectl, find_proxies(kubectl, self.selector), self.sample, self.parallel, self.timeout)


def node_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags of `NodeSelection`. The command receives them as `nodes`."""

    def number(flag: str, default: int, minimum: int, text: str) -> Callable[[Any], Any]:
        return click.option(
            flag, type=click.IntRange(minimum), default=default, show_default=True, metavar="N", help=text
        )

    @switch("--all-nodes", "Ask the proxies of the whole cluster through kubectl, and compare their answers.")
    @click.option("-n", "--namespace", metavar="NAME", help="The namespace of a Service that is named without one.")
    @click.option("-l", "--selector", default="", metavar="LABELS", help="Ask only the nodes with these labels.")
    @number("--sample", 100, 0, "Ask at most this many nodes, chosen at random. 0 asks all.")
    @number("--parallel", 16, 1, "Ask this many nodes at a time.")
    @number("--timeout", 60, 1, "Give each node this many seconds.")
    @functools.wraps(command)
    def with_nodes(**arguments: Any) -> None:
        nodes = NodeSelection(*(arguments.pop(name) for name in NodeSelection._fields))
        if nodes.selector and not nodes.all_nodes:
            raise ConfigError("--selector chooses among nodes, and needs --all-nodes")
        command(nodes=nodes, **arguments)

    return cast(Callable[..., None], with_nodes)


def finish(report: ClusterReport, output: str) -> NoReturn:
    show(report, output)
    raise click.exceptions.Exit(report.exit_status)
