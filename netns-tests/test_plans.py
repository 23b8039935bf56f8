"""`diff`, `render`, `status` and `run --dry-run` against the real kernel."""

import json
import subprocess

import pytest

from lab.network import V4, V6
from lab.proxy import USERSPACE
from support.commands import VIPLINE, write_manifests
from support.manifests import endpoint, endpoint_slice, node, service, service_cidr, serving
from support.waiting import eventually


def everything(*endpoints):
    fields = {"node_port": 30080, "ingress": ["203.0.113.1", "fd00:1b::1"], "externalTrafficPolicy": "Local"}
    ranges = ["192.168.50.0/24", "10.0.0.1/32", "fd00:50::/64"]
    return [
        node(),
        service_cidr("10.96.0.0/16"),
        service(
            "web", "10.96.0.1", "fd00:96::1", loadBalancerSourceRanges=ranges, sessionAffinity="ClientIP", **fields
        ),
        endpoint_slice("web", [V4.a, V4.r]),
        endpoint_slice("web", [V6.a, V6.r]),
        *serving("plain", "10.96.0.2", endpoints),
        *serving("empty", "10.96.0.3", []),
    ]


def planned(result):
    return [
        (change["service"], rule["sign"], rule["text"])
        for change in json.loads(result.stdout)["changes"]
        for rule in change["rules"]
    ]


def test_diff_writes_nothing_and_shows_just_what_run_then_does(lab, mode):
    proxy, pristine = lab.proxy(mode), lab.kernel_state()
    proxy.write(*everything(V4.r))
    assert proxy.command("diff").returncode == 1
    assert lab.kernel_state() == pristine
    assert lab.sysctl("ipv4/conf/all/route_localnet") == "0"
    proxy.start()
    assert proxy.command("diff").returncode == 0

    before, proxy.manifests = lab.kernel_state(), lab.directory / "proposal.json"
    proxy.write(*everything(V4.s))
    shown = planned(proxy.command("diff", "-o", "json"))
    assert lab.kernel_state() == before
    assert sorted((owner, sign, V4.r in text, V4.s in text) for owner, sign, text in shown) == [
        *[("default/plain", "+", False, True)] * 2,
        *[("default/plain", "-", True, False)] * 2,
    ]
    status = json.loads(proxy.command("status", "-o", "json").stdout)
    assert [it["service"] for it in status["services"] if not it["agrees"]] == ["default/plain"]

    proxy.manifests = lab.directory / "manifests.json"
    proxy.serve(*everything(V4.s))
    eventually(proxy.agrees)
    old, new = (set(before.replace(",", "\n").split("\n")), set(lab.kernel_state().replace(",", "\n").split("\n")))
    old, new = ({line.strip(" \t}").removeprefix("elements = { ") for line in lines} for lines in (old, new))
    assert [V4.r in line for line in old - new] == [V4.s in line for line in new - old] == [True, True]


@pytest.mark.beyond(USERSPACE, "serve without its process")
def test_diff_is_empty_after_run_once(lab, mode):
    proxy = lab.proxy(mode)
    for address in V4.r, V4.s:
        proxy.write(*everything(address))
        assert proxy.command("run", "--once").returncode == 0
        assert proxy.agrees()
    assert lab.reached("10.96.0.2") == {V4.s}


def test_what_render_prints_loads_with_the_native_tools(lab, mode):
    proxy = lab.proxy(mode)
    proxy.write(*everything(V4.r))
    for part in json.loads(proxy.command("render", "-o", "json").stdout)["parts"]:
        lab.sh(part["command"].replace("tables-restore", f"tables-{mode.variant}-restore"), stdin=part["text"])
    # With no host to look at, IPVS's node ports are rendered on the unspecified address.
    assert [line for line in planned(proxy.command("diff", "-o", "json")) if ":30080" not in line[2]] == []


def test_a_dry_run_prints_each_plan_beside_a_live_proxy(proxy):
    proxy.serve(*everything(V4.r))
    state, proposal = (proxy.lab.kernel_state(), write_manifests(proxy.lab.directory / "dry.json", everything(V4.r)))
    command = [*VIPLINE, "run", "--dry-run", "-o", "json", "-f", proposal, *proxy.flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as dry:
        try:
            assert json.loads(dry.stdout.readline())["changes"] == []
            write_manifests(proposal, everything(V4.s))
            assert V4.s in dry.stdout.readline()
        finally:
            dry.terminate()
    assert dry.returncode == 0
    assert proxy.lab.kernel_state() == state


def test_diff_says_what_changes_for_clients_in_the_same_words_in_every_mode(lab, mode):
    def cluster(web, db, ranges, local, *more, node_port=None):
        balanced = {"ingress": ["203.0.113.1"], "loadBalancerSourceRanges": ranges, "externalTrafficPolicy": "Local"}
        return (
            *serving("web", "10.96.0.1", web, protocols=["TCP"], node_port=node_port),
            *serving("db", "fd00:96::2", db, protocols=["UDP"], sessionAffinity="ClientIP"),
            *serving("shop", "10.96.0.3", [*local, V4.r], protocols=["TCP"], node_port=30003, **balanced),
            *more,
        )

    proxy = lab.proxy(mode)
    others = serving("old", "10.96.0.4", [], protocols=["TCP"]) + serving("idle", "10.96.0.5", [], protocols=["TCP"])
    proxy.write(*cluster([V4.r, V4.s], [V6.r], ["10.0.0.0/8"], [V4.a], *others))
    proxy.start()
    with proxy.paused():
        idle = serving("idle", "10.96.0.5", [V4.r], protocols=["TCP"])
        proxy.write(*cluster([V4.r, endpoint(V4.s, "unready")], [], ["10.0.0.0/9"], [], *idle, node_port=30080))
        lines = proxy.command("diff").stdout.partition("\n\n")[0].splitlines()
    assert lines == [
        "! default/db:80/udp now refuses all connections (it has no endpoint)",
        "! default/old:80 no longer answers on 10.96.0.4 (the Service is deleted)",
        "! default/shop:80 on 30003 for outside clients now drops all connections (no endpoint on this node)",
        "! default/shop:80 on 203.0.113.1:80 now admits only 10.0.0.0/9",
        "! default/shop:80 on 203.0.113.1:80 for outside clients now drops all connections (no endpoint on this node)",
        "  default/idle:80 now serves, with 1 endpoint",
        f"  default/shop:80 loses {V4.a}; 1 remains",
        f"  default/web:80 loses {V4.s} (not ready); 1 remains",
        "  default/web:80 newly open to outside on 30080",
    ]
