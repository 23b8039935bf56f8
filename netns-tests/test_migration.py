"""The two commands around a migration: `preflight` before it, and `cleanup --wait-for-kube-proxy` on the way back."""

import contextlib
import http.server
import json
import subprocess
import threading

import pytest

from lab.network import V4
from lab.others import iptables, leave_kube_proxy_rules
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, NFTABLES, USERSPACE
from support.commands import VIPLINE, vipline
from support.manifests import annotated, serving

WEB = serving("web", "10.96.0.1", [V4.r])
SYNC = "kubeproxy_sync_proxy_rules_last"
QUEUED = "".join(f'{SYNC}_queued_timestamp_seconds{{ip_family="IPv{it}"}} 1.7e+09\n' for it in (4, 6))
SYNCED_V4, SYNCED_V6 = (f'{SYNC}_timestamp_seconds{{ip_family="IPv{it}"}} 1.7e+09\n' for it in (4, 6))


def test_preflight_names_what_would_go_and_which_services_would_change_and_writes_nothing(lab):
    proxy = lab.proxy(NFTABLES)
    checked, its_slice = serving("checked", "10.96.0.3", [V4.r])
    edge = serving("edge", "10.96.0.2", [V4.r], node_port=30002)
    proxy.write(*WEB, *edge, annotated(checked, health_check="tcp"), its_slice)
    leave_kube_proxy_rules(lab, "nft", {"10.96.0.1": [V4.r]})
    before = lab.kernel_state()
    result = proxy.command("preflight", "-o", "json")
    report = json.loads(result.stdout)
    assert (result.returncode, report["obstacles"], report["kubeProxyMode"]) == (0, [], "iptables")
    assert ["IPv4 chains in iptables-nft" in removal for removal in report["removals"]] == [True]
    changes = {difference["text"]: difference["services"] for difference in report["differences"]}
    assert changes["Endpoints that fail a health check of vipline's would be ejected"] == ["default/checked"]
    lost = [names for text, names in changes.items() if "no longer answer on" in text and "127.0.0.1" in text]
    assert lost == [["default/edge"]]
    assert not [text for text, names in changes.items() if "default/web" in names]
    assert lab.kernel_state() == before


def test_preflight_finds_no_service_that_changes_if_the_mode_stays(lab):
    proxy = lab.proxy(IPTABLES_NFT)
    proxy.write(*WEB, *serving("edge", "10.96.0.2", [V4.r], node_port=30002, externalTrafficPolicy="Local"))
    result = proxy.command("preflight")
    assert (result.returncode, "default/" in result.stdout) == (0, False)
    assert result.stdout.startswith("Node node-1 can run vipline in iptables mode.\n")
    assert "nothing: kube-proxy has no rules here" in result.stdout


def test_preflight_and_the_log_warn_of_a_kernel_below_the_minimum(lab):
    proxy = lab.proxy(NFTABLES)
    assert "older than" not in proxy.command("preflight").stdout
    on_an_old_kernel = "setarch", "--uname-2.6", *VIPLINE
    for words in ["preflight"], ["run", "--once"]:
        command = *on_an_old_kernel, *words, "-f", proxy.manifests, *proxy.flags
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "is older than 5.13" in result.stdout + result.stderr


def test_preflight_says_why_a_node_cannot_run_the_mode(lab):
    proxy = lab.proxy(IPTABLES_LEGACY)
    for verb in "save", "restore":
        (lab.directory / f"iptables-legacy-{verb}").write_text(
            '#!/bin/sh\n[ "$1" != --version ] || echo iptables v1.4.21\n'
        )
        (lab.directory / f"iptables-legacy-{verb}").chmod(0o755)
    proxy.environment["PATH"] = str(lab.directory)
    result = proxy.command("preflight")
    assert result.returncode == 1, result.stdout + result.stderr
    assert result.stdout.startswith("Node node-1 cannot run vipline in iptables mode.\n")
    assert "iptables-legacy is version 1.4.21" in result.stdout.splitlines()[1]


@contextlib.contextmanager
def metrics_on_the_node(lab, page):
    """`page` is a list of one text, which the test may replace."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = page[0].encode()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with lab.inside():
        server = http.server.HTTPServer(("127.0.0.1", 10249), Handler)
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield
        finally:
            server.shutdown()


@pytest.mark.modes(NFTABLES, IPTABLES_NFT, USERSPACE)
def test_the_clean_up_waits_for_every_family_and_leaves_kube_proxys_rules(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*WEB)
    command = [*VIPLINE, "cleanup", "--wait-for-kube-proxy=2m", "-v=1", f"--netns={lab.name()}"]
    cleanup = lab.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=proxy.environment))
    lab.callback(cleanup.kill)

    def waits_since(reason):
        return any(f"waiting, since {reason}" in line for line in cleanup.stderr) and lab.reached("10.96.0.1") == {V4.r}

    assert waits_since("vipline is still running")
    proxy.stop()
    assert waits_since("kube-proxy's metrics cannot be read at 127.0.0.1:10249: Connection refused")
    with metrics_on_the_node(lab, page := [QUEUED]):
        assert waits_since("kube-proxy has not synced yet")
        page[0] += SYNCED_V4
        assert waits_since("kube-proxy has not synced IPv6 yet")
        leave_kube_proxy_rules(lab, "nft", {"10.96.0.1": [V4.s]})
        page[0] += SYNCED_V6
        assert cleanup.stderr.read().endswith("nothing of vipline's is left\n")
    assert (cleanup.wait(), lab.reached("10.96.0.1")) == (0, {V4.s})
    assert "vipline" not in lab.kernel_state().lower()


@pytest.mark.parametrize(
    ("page", "reason"),
    [
        (f"{SYNC}_timestamp_seconds 0\n", "kube-proxy has not synced yet"),
        (f"{SYNCED_V4}vipline_build_info 1\n", "the metrics are vipline's"),
        ("<html>Something else</html>\n", "kube-proxy's metrics cannot be read"),
    ],
    ids=["older kube-proxy", "vipline", "another program"],
)
def test_a_clean_up_that_gives_up_fails_and_removes_nothing(lab, page, reason):
    proxy = lab.proxy(NFTABLES)
    proxy.write(*WEB)
    proxy.command("run", "--once")
    with metrics_on_the_node(lab, [page]):
        result = proxy.ask("cleanup", "--wait-for-kube-proxy=100ms")
    assert (result.returncode, "error: nothing was removed" in result.stderr) == (1, True)
    assert reason in result.stderr
    assert lab.reached("10.96.0.1") == {V4.r}


@pytest.mark.parametrize("flags", [["--wait-for-kube-proxy=soon"], ["--wait-for-kube-proxy=1s", "--metrics-port=0"]])
def test_a_wait_that_makes_no_sense_is_refused(lab, flags):
    result = vipline("cleanup", f"--netns={lab.name()}", *flags)
    assert (result.returncode, result.stderr.startswith("error: --wait-for-kube-proxy")) == (1, True), result.stderr


@pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY)
def test_a_drop_policy_fails_preflight_where_it_would_cut_traffic_and_is_named_at_start(lab, mode):
    program = iptables(lab, mode.variant)
    lab.sh(f"{program} -P FORWARD DROP; {program} -A FORWARD -s 10.244.1.0/24 -j ACCEPT")
    old, new = lab.proxy(mode), lab.proxy(NFTABLES)
    old.write(*serving("edge", "10.96.0.2", [V4.r], node_port=30002))
    assert new.command("preflight").returncode == 0  # Nothing passes now either.
    assert "policy drop" not in old.command("run", "--once").stderr
    assert lab.reached(V4.node, 30002, origin="outside", times=1) == {V4.r}
    assert old.command("preflight").returncode == 0
    result = new.command("preflight", "-o", "json")
    (error,) = json.loads(result.stdout)["obstacles"]
    assert (result.returncode, error.startswith("chain FORWARD of")) == (1, True)
    lab.sh(error.partition("first run: ")[2])
    assert new.command("preflight").returncode == 0
    assert new.command("run", "--once").stderr.count("chain FORWARD of") == 1
    assert lab.reached(V4.node, 30002, origin="outside", times=1) == {V4.r}
