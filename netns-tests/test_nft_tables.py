"""The tables that we write over netlink, judged by libnftables and by nft of three releases."""

import json
import shlex
import subprocess
import sys

import pytest

from lab import Lab, debian
from lab.background import repeating
from lab.hammer import hammering
from lab.network import V4
from lab.proxy import NFTABLES, USERSPACE
from support.clusters import every_shape
from support.manifests import service_cidr, serving
from support.tracking import settings, tracked
from support.waiting import eventually
from vipline.errors import Unavailable
from vipline.kernel.nftables import expressions as bytecode
from vipline.kernel.nftables.messages import Nftables, Table
from vipline_backends.ipvs.layout import IpvsLayout
from vipline_backends.kit.nft import requests, statements
from vipline_backends.kit.nft.objects import Chain, Set
from vipline_backends.kit.nft.tables import Tables
from vipline_backends.nftables import NftablesBackend
from vipline_backends.nftables.layout import DnatLayout
from vipline_backends.userspace.layout import RelayLayout

STICKY = serving("sticky", "10.96.0.2", [f"10.244.2.{n}" for n in range(40, 70)], sessionAffinity="ClientIP")
LOAD = (
    "import nftables, sys; status, _, errors = nftables.Nftables().cmd(sys.stdin.read()); sys.exit(status and errors)"
)
each_layout = pytest.mark.parametrize(
    "layout", [DnatLayout, IpvsLayout, RelayLayout], ids=lambda layout: layout.table_name
)


@pytest.fixture(scope="module")
def nft():
    """The commands of nft 0.9.8, of this machine's own, and of 1.1.3."""
    others = {
        suite: debian.command(debian.unpacked(suite, "nftables"), "usr/sbin/nft") for suite in ("bullseye", "trixie")
    }
    return {"own": "nft", **{suite: shlex.join(command) for suite, command in others.items()}}


@pytest.fixture
def tables(layout, request):
    """The table of IPVS mode needs no IPVS, so these tests use the kit alone."""
    chosen = settings(**getattr(request, "param", {}))
    it = Tables(lambda family: layout(chosen, family))
    it.desired = tracked(
        *every_shape(), service_cidr("10.96.0.0/16", "fd00:96::/112"), **getattr(request, "param", {})
    ).ruleset
    yield it
    it.close()


def write(lab, tables):
    """Returns the lines that were written."""
    with lab.inside():
        plan = tables.plan(tables.desired, tables.read())
        tables.apply(plan)
    return [line.text for line in plan.lines()]


def kernel_objects(lab):
    """The bytecode of every rule, and every declaration and element, in an order of their own."""
    chains, listing = {}, lab.sh("nft --debug=netlink --stateless list ruleset")
    for line in listing.partition("\ntable ")[0].splitlines():
        if line.startswith("ip") and len(words := line.split()) > 2:
            chains.setdefault(" ".join(words[:3]), []).append(rule := [])
        elif line.startswith("  ["):
            rule.append(line)
    objects = [body for item in json.loads(lab.sh("nft --json list ruleset"))["nftables"][1:] for body in item.values()]
    for item in objects:
        del item["handle"]
        item.get("elem", []).sort(key=json.dumps)
    return chains, sorted(objects, key=json.dumps)


@each_layout
@pytest.mark.parametrize(
    "tables",
    [{}, {"detect_local_mode": "InterfaceNamePrefix", "pod_interface_name_prefix": "pod", "masquerade_bit": 31}],
    ids=["cidr", "interface"],
    indirect=True,
)
def test_libnftables_makes_of_our_text_what_we_write_ourselves(lab, tables):
    write(lab, tables)
    with Lab() as other, other.inside():
        text = tables.plan(tables.desired, None).script().text
        subprocess.run([sys.executable, "-c", LOAD], input=text, text=True, check=True)
        theirs = kernel_objects(other)
    assert len(theirs[0]) > 30
    assert kernel_objects(lab) == theirs


@each_layout
def test_every_nft_lists_the_tables_and_a_saved_ruleset_loads_again(lab, tables, nft):
    write(lab, tables)
    assert "map frontend-shapes" in lab.sh(f"{nft['bullseye']} list ruleset")
    for command in nft["own"], nft["trixie"]:
        saved = lab.sh(f"{command} list ruleset")
        lab.sh(f"{command} -f -", stdin=f"flush ruleset\n{saved}")
        assert write(lab, tables) == []
        lab.sh(f"{command} -f -", stdin=saved)
        assert {text.split()[0] for text in write(lab, tables)} == {"rule"}
        assert write(lab, tables) == []


@pytest.mark.modes(NFTABLES)
def test_affinity_survives_a_saved_ruleset(proxy, nft):
    proxy.serve(*STICKY)
    chosen = proxy.lab.reached("10.96.0.2", times=1)
    assert "map affinity" in proxy.lab.sh(f"{nft['bullseye']} list ruleset")
    for first_line in "flush ruleset\n", "":
        proxy.lab.sh("nft -f -", stdin=first_line + proxy.lab.sh("nft list ruleset"))
        eventually(proxy.agrees)
        assert proxy.lab.reached("10.96.0.2") == chosen


@pytest.mark.modes(NFTABLES, USERSPACE)
def test_sets_from_a_newer_nft_are_never_read(lab, mode, nft):
    sets = "set a { typeof ip saddr . tcp dport; }; map b { type ipv4_addr : ipv4_addr . inet_service; };"
    proxy = lab.proxy(mode).start()
    for table in "theirs", "vipline", "vipline-userspace":
        lab.sh(f"{nft['trixie']} add table ip {table} '{{ {sets} }}'")
    proxy.kill()
    proxy.start().serve(*serving("web", "10.96.0.1", [V4.r]))
    assert lab.reached("10.96.0.1") == {V4.r}


@pytest.mark.modes(NFTABLES)
def test_what_somebody_adds_to_our_table_costs_no_traffic_and_no_affinity(proxy):
    lab = proxy.lab
    proxy.serve(*STICKY)
    chosen = lab.reached("10.96.0.2", times=1)
    additions = """
        add counter ip vipline debug
        add set ip vipline ranges { type ipv4_addr; flags interval; elements = { 10.0.0.0/8 }; }
        add chain ip vipline tracing { type filter hook prerouting priority -350; }
        add chain ip vipline helper
        add map ip vipline ways { type inet_service : verdict; elements = { 1 : jump helper }; }
        add rule ip vipline tracing ip saddr @ranges tcp dport { 80, 443 } counter name debug tcp dport vmap @ways
        insert rule ip vipline services tcp dport 81 jump { counter; }
        insert rule ip vipline translate counter
    """
    with proxy.paused():
        lab.sh("nft -f -", stdin=additions)
        shown = proxy.command("diff").stdout
    with hammering(lab, "10.96.0.2") as seen:
        eventually(proxy.agrees)
    assert seen | lab.reached("10.96.0.2") == chosen
    assert "- rule ip vipline translate counter\n" in shown
    assert "- rule ip vipline tracing handle " in shown
    assert "counter debug" in lab.sh("nft list table ip vipline; nft delete counter ip vipline debug")


@pytest.mark.parametrize("layout", [DnatLayout])
def test_a_read_is_whole_and_bounded_while_a_neighbour_commits(lab, tables, monkeypatch):
    """Its table comes first in the listing of chains, and each of its commits shifts ours."""
    theirs, chains = Table(4, "theirs"), [Chain(f"chain{n}") for n in range(400)]
    with lab.inside():
        neighbour = lab.enter_context(Nftables())
    neighbour.commit([requests.new_table(theirs), *(requests.new_chain(theirs, chain) for chain in chains)])
    write(lab, tables)
    listings, rules = [], Nftables.rules
    monkeypatch.setattr(Nftables, "rules", lambda *it: listings.append(it[1].family) or rules(*it))

    def shift_chains():
        neighbour.commit([requests.delete_chain(theirs, chain.name) for chain in chains[:40]])
        neighbour.commit([requests.new_chain(theirs, chain) for chain in chains[:40]])

    def change_a_set():
        neighbour.commit([requests.new_set(theirs, Set("it", tables.planners[4].structure.sets["rejected"].key_type))])
        neighbour.commit([requests.delete_set(theirs, "it")])

    for commit, most_listings in (shift_chains, 3), (change_a_set, 1):
        for _ in range(3):
            with repeating(commit, 0.001), lab.inside():
                actual = tables.read()
            lines = {line.text for line in tables.plan(tables.desired, actual).lines()}
            assert lines <= {"chain ip vipline layout-3"}  # It is empty, so writing it again does no harm.
            assert 1 <= listings.count(4) <= most_listings
            assert not tables.drifted()
            listings.clear()


def test_a_missing_expression_is_named_at_start(lab, monkeypatch):
    """The kernel is asked for an expression of another name, and so the refusal is its own."""
    compile_rule = statements.compile_rule
    monkeypatch.setitem(bytecode._ATTRIBUTES, "absent", bytecode._ATTRIBUTES["numgen"])
    monkeypatch.setattr(
        "vipline_backends.kit.nft.requests.compile_rule",
        lambda rule: [
            expression._replace(name="absent") if expression.name == "numgen" else expression
            for expression in compile_rule(rule)
        ],
    )
    backend = NftablesBackend(settings())
    with lab.inside(), pytest.raises(Unavailable, match=r"lacks the numgen expression \(module nft_numgen\) \(No such"):
        backend.check()
    backend.stop()
    assert lab.sh("nft list ruleset") == ""
