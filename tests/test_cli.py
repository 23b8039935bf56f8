"""The commands that need no privilege, as a user meets them."""

import json
import os
import pty
import subprocess
import sys

import pytest

from support.commands import CHECKOUT, CLUSTER_FLAGS, VIPLINE, vipline, write_manifests
from support.manifests import endpoint, node, pod, service, serving
from vipline.cli.app import vipline as group

SHOP = CHECKOUT / "examples/shop.yaml"


@pytest.fixture
def old_and_new(tmp_path):
    return [
        write_manifests(tmp_path / f"{n}.json", serving("web", "10.96.0.1", [f"10.244.2.{n}"], protocols=["TCP"]))
        for n in (1, 2)
    ]


def test_diff_between_files_and_its_exit_status(old_and_new):
    old, new = old_and_new
    same, differs, broken = (vipline("diff", "--rules", "--from", old, "-f", it) for it in (old, new, "absent.yaml"))
    assert (same.returncode, same.stdout) == (0, "Checked 1 Service.\nNo changes (nftables).\n")
    assert (broken.returncode, broken.stdout, broken.stderr) == (
        2,
        "",
        "error: absent.yaml: No such file or directory\n",
    )
    assert (differs.returncode, differs.stdout.splitlines()) == (1, [
        "  default/web:80 loses 10.244.2.1 and gains 10.244.2.2; 1 in all",
        "",
        "Service default/web",
        "- element ip vipline endpoints-1 { 10.96.0.1 . tcp . 80 . 7680:0 : 10.244.2.1 . 8080 }",
        "+ element ip vipline endpoints-1 { 10.96.0.1 . tcp . 80 . 7680:0 : 10.244.2.2 . 8080 }",
        "",
        "Checked 1 Service.",
        "1 to add, 1 to remove, in 1 Service (nftables).",
    ])  # fmt: skip


def test_an_empty_pipe_is_not_taken_for_a_cluster_without_services():
    result = vipline("diff", "--from", SHOP, "-f", "-", input="")
    assert (result.returncode, "nothing came through the pipe" in result.stderr) == (2, True)


def test_pods_and_slices_give_the_same_rules():
    result = vipline(
        "diff", "--from", SHOP, "-f", "-", *CLUSTER_FLAGS, input=(CHECKOUT / "examples/shop-slices.yaml").read_text()
    )
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("environment", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal(old_and_new, environment, is_coloured):
    ours, theirs = pty.openpty()
    command = [*VIPLINE, "diff", "--rules", "--from", old_and_new[0], "-f", old_and_new[1]]
    subprocess.run(
        command, stdout=theirs, env=os.environ | {"TERM": "xterm", "NO_COLOR": ""} | environment, check=False
    )
    assert (b"\x1b[32m+ element" in os.read(ours, 10_000)) == is_coloured
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize("command", [["render"], ["run", "--version"]])
def test_a_closed_pipe_is_no_traceback(command):
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*VIPLINE, *command, "-f", SHOP], stdout=writing, stderr=subprocess.PIPE, check=False)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


def test_explain_gives_a_reason_for_each_endpoint_left_out(tmp_path):
    def zoned(address, zone):
        return endpoint(address, hints={"forZones": [{"name": zone}]})

    listed = [
        zoned("10.244.1.1", "zone-a"),
        zoned("10.244.2.2", "zone-b"),
        endpoint("10.244.1.3", "unready"),
        endpoint("10.244.1.4", "draining"),
        endpoint("10.244.1.5", targetRef={"name": "dead"}),
    ]
    web = serving("web", "10.96.0.1", listed, protocols=["TCP"], node_port=30080, externalTrafficPolicy="Local")
    path = write_manifests(tmp_path / "web.json", [node(), pod("dead", phase="Failed"), *web])
    (frontend,) = json.loads(vipline("explain", "192.168.50.2:30080", "-f", path, "-o", "json", *CLUSTER_FLAGS).stdout)[
        "frontends"
    ]
    assert (frontend["service"], frontend["policy"]) == ("default/web", "externalTrafficPolicy: Local")
    reasons = [[left["reason"] for left in decision["leftOut"]] for decision in frontend["decisions"]]
    common = ["not ready", "terminating", "terminal Pod"]
    assert reasons == [[*common, "other zone"], [*common, "other zone"], [*common, "other node"]]


@pytest.mark.parametrize("target", ["web", "10.96.0.1", "10.96.0.1:0", "10.96.0.1:80/quic", "shop/absent"])
def test_explain_refuses_what_it_cannot_name(target):
    result = vipline("explain", target, "-f", SHOP)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)


@pytest.mark.parametrize("output", ["text", "json"])
def test_status_lists_what_was_skipped_and_lets_no_control_character_through(tmp_path, output):
    path = write_manifests(tmp_path / "odd.json", [service("new\x1b[2J\x9b\n"), *serving("web", "10.96.0.1", [])])
    result = vipline("status", "-f", path, "-o", output, "--netns=vipline-absent")
    assert "it has no clusterIP yet" in result.stdout
    assert "The kernel was not read: there is no network namespace" in result.stdout
    assert (result.stdout + vipline("render", "-f", path).stderr).replace("\n", "").isprintable()


def test_flags_are_read_as_go_reads_them(tmp_path):
    flags = [
        "--masquerade_all",
        "--iptables-localhost-nodeports=false",
        "-v=3",
        "--nodeport-addresses=10.0.0.0/8",
        "--nodeport-addresses",
        "11.0.0.0/8",
    ]
    kube_proxy = [sys.executable, "-m", "vipline.cli.kube_proxy"]
    subprocess.run([*kube_proxy, *flags, f"--write-config-to={tmp_path}/config"], check=True)
    written = (tmp_path / "config").read_text()
    for text in (
        "masqueradeAll: true",
        "localhostNodePorts: false",
        "verbosity: 3",
        "- 10.0.0.0/8\n- 11.0.0.0/8",
        "mode: iptables",
    ):
        assert text in written
    assert subprocess.run([*kube_proxy, "stray"], capture_output=True, check=False).returncode == 1


def test_errors_can_be_json():
    result = vipline(
        "run", "--once", "--logging-format=json", "--proxy-mode=fast", "-f", SHOP, "--netns=vipline-absent"
    )
    assert (
        json.loads(result.stderr)["msg"] == "unknown proxy mode 'fast': choose from iptables, ipvs, nftables, userspace"
    )


def test_help_suggestions_and_completion():
    assert all("Example" in command.help for command in group.commands.values())
    assert "--proxy-mode" in vipline("diff", "--proxy-mod=ipvs").stderr
    asking = {"_VIPLINE_COMPLETE": "bash_complete", "COMP_WORDS": "vipline ex", "COMP_CWORD": "1"}
    assert vipline(env=os.environ | asking).stdout == "plain,explain\n"
