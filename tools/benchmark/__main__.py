"""The command line of tools/bench. Each row goes to standard output as one line of JSON."""

import json
import resource
from collections.abc import Iterable
from typing import TextIO

import click

from benchmark.all_nodes import all_nodes
from benchmark.busy_node import busy_node
from benchmark.compare import compare
from benchmark.costly import costly
from benchmark.disturbed import MODES, disturbed
from benchmark.earlier import beside_earlier
from benchmark.herd import herd
from benchmark.ipvs_load import ipvs_load
from benchmark.measure import Row
from benchmark.mistakes import events_for_a_mistake
from benchmark.plot import plot
from benchmark.relay import relay
from benchmark.scale import scale


def emit(rows: Iterable[Row]) -> list[Row]:
    kept = []
    for row in rows:
        kept.append(json.loads(json.dumps(row), parse_float=lambda text: round(float(text), 2)))
        click.echo(json.dumps(kept[-1]))
    return kept


@click.group()
def bench() -> None:
    """Measure vipline, in throw-away network namespaces."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)


@bench.command("compare", help="Beside kube-proxy, against a real API server.")
@click.argument("proxies", nargs=-1, metavar="[PROGRAM:MODE]...")
@click.option("--services", multiple=True, type=int, default=[100, 1000, 10_000], show_default=True)
@click.option("--changes", default=20, show_default=True)
@click.option("--timeout", "--patience", default=600.0, show_default=True, help="Seconds to wait for a proxy.")
@click.option("--plot", "picture", type=click.Path(), help="Draw the result in this SVG or PNG file.")
def _compare(
    proxies: tuple[str, ...], services: tuple[int, ...], changes: int, timeout: float, picture: str | None
) -> None:
    rows = emit(compare(services, proxies or ("vipline:nftables", "kube-proxy:nftables"), changes, timeout))
    if picture:
        plot(rows, picture)


@bench.command("plot", help="Draw saved rows of `compare`.")
@click.argument("rows", type=click.File())
@click.argument("picture", type=click.Path())
def _plot(rows: TextIO, picture: str) -> None:
    plot([json.loads(line) for line in rows], picture)


@bench.command(
    "scale",
    help="Against itself, from a scripted API server. A case is like nftables:10000x5, "
    "and may end in :mixed, :weighted, :hashed or :turns.",
)
@click.argument("cases", nargs=-1, required=True)
@click.option("--changes", default=30, show_default=True)
@click.option("--seconds", default=8.0, show_default=True, help="Of idling, and of 1,000 changes a second.")
@click.option("--flag", "flags", multiple=True, help="A flag for the proxy, such as --flag=--service-metrics.")
def _scale(cases: tuple[str, ...], changes: int, seconds: float, flags: tuple[str, ...]) -> None:
    emit(scale(cases, changes, seconds, flags))


@bench.command("disturbed", help="Changes during scrapes, relists and conntrack clean-up, and repairs.")
@click.option("--mode", type=click.Choice(MODES), default="nftables", show_default=True)
@click.option("--services", default=10_000, show_default=True)
@click.option("--flows", type=click.IntRange(2, 110_000), default=100_000, show_default=True)
@click.option("--changes", default=30, show_default=True)
def _disturbed(mode: str, services: int, flows: int, changes: int) -> None:
    emit(disturbed(mode, services, flows, changes))


@bench.command("herd", help="How the requests of many nodes spread out when the API server restarts, and their Events.")
@click.option("--clients", default=300, show_default=True)
@click.option("--services", multiple=True, type=int, default=[100, 1000, 10_000], show_default=True)
@click.option("--outage", default=20.0, show_default=True, help="Seconds for which the server is down.")
def _herd(clients: int, services: tuple[int, ...], outage: float) -> None:
    emit(herd(clients, services, outage))
    emit([events_for_a_mistake(clients)])


@bench.command("earlier", help="Beside an earlier release or commit, in turns. The cases are as for `scale`.")
@click.argument("commit")
@click.argument("cases", nargs=-1, required=True)
@click.option("--rounds", default=3, show_default=True)
@click.option("--flag", "flags", multiple=True, help="Also measure this commit with this flag, in nftables mode.")
@click.option("--repair", is_flag=True, help="Also measure the repair after a flush.")
def _earlier(commit: str, cases: tuple[str, ...], rounds: int, flags: tuple[str, ...], repair: bool) -> None:
    emit(beside_earlier(commit, cases, rounds, flags, repair))


@bench.command("costly", help="How long one Service's annotations can hold up another's change.")
@click.argument("modes", nargs=-1, required=True)
def _costly(modes: tuple[str, ...]) -> None:
    emit(costly(modes))


@bench.command("all-nodes", help="`doctor --all-nodes`, with a scripted kubectl.")
@click.option("--nodes", default=1000, show_default=True)
@click.option("--seconds", default=1, show_default=True, help="That each node takes to answer.")
def _all_nodes(nodes: int, seconds: int) -> None:
    emit(all_nodes(nodes, seconds))


@bench.command("busy-node", help="iptables mode beside a busy firewall, and while it takes over from kube-proxy.")
@click.option("--variant", type=click.Choice(["nft", "legacy"]), default="nft", show_default=True)
@click.option("--services", default=10_000, show_default=True)
@click.option("--rate", default=10.0, show_default=True, help="The firewall's commits, or the changes, in a second.")
@click.option("--changes", default=30, show_default=True)
def _busy_node(variant: str, services: int, rate: float, changes: int) -> None:
    emit(busy_node(variant, services, rate, changes))


@bench.command("relay", help="The userspace mode beside HAProxy.")
@click.option("--seconds", default=10.0, show_default=True, help="Of opening connections, in each of three rounds.")
def _relay(seconds: float) -> None:
    emit(relay(seconds))


@bench.command("ipvs-load", help="Loading IPVS, beside ipvsadm -R.")
@click.option("--services", default=1000, show_default=True)
def _ipvs_load(services: int) -> None:
    emit(ipvs_load(services))


bench(prog_name="tools/bench")
