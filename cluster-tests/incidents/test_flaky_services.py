"""Faults are planted, and `kubectl vipline` must name the culprit."""

import contextlib
import json
import subprocess

import pytest

from lab.background import repeating
from testbed import NODES
from testbed.processes import TIMEOUT_SECONDS, retry, run
from workload import WEB, address_of, apply, ask, pod, service

pytestmark = pytest.mark.timeout(900)
NODE1, NODE2, NODE3 = NODES


def plugin(*words):
    result = subprocess.run(["kubectl", "vipline", *words], capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    print(result.stdout, result.stderr)
    return result


def faults_found(name="web", other_checks=()):
    result = plugin("doctor", name, "-o", "json")
    found = json.loads(result.stdout)
    faults = [
        (fault["place"], fault["pods"], fault["fromNodes"]) for fault in found["faults"] if fault["place"] != "policy"
    ]
    assert ([finding["check"] for finding in found["findings"]], result.returncode == 1) == (
        list(other_checks),
        bool(faults),
    )
    return faults


@contextlib.contextmanager
def firewall(nodes, hook, rule):
    with contextlib.ExitStack() as stack:
        for node in nodes:
            table = f"table ip fault {{ chain it {{ type filter hook {hook} priority 0; {rule}; }}; }}"
            run(f"on-{node.name}", "nft", table)
            stack.callback(run, f"on-{node.name}", "nft", "delete table ip fault")
        yield


def test_a_healthy_cluster_has_no_finding():
    assert (faults_found(), plugin("doctor").returncode, plugin("status").returncode) == ([], 0, 0)
    assert ask(WEB, origin="client-node1")
    assert "web-node3 on node3" in plugin("connections", "web").stdout
    assert "node node2" in plugin("explain", "web", "--source", "client-node2").stdout


def test_clients_are_named_by_their_pods():
    with repeating(lambda: ask(WEB, origin="client-node2"), 0.1):
        report = json.loads(plugin("connections", "web", "--by", "client", "--seconds=5", "-o", "json").stdout)
        services = plugin("connections").stdout
    assert {client["client"] for client in report["clients"] if client["newPerSecond"]} == {"default/client-node2"}
    assert (report["warnings"], "default/web" in services) == ([], True)


def test_a_default_deny_policy_is_no_finding():
    """The bridge plug-in has no policies. As theirs would, this rule lets a Pod's own node through."""
    with firewall(NODES, "forward", 'iifname "eth0" ip daddr 10.244.0.0/16 ct state new drop'):
        assert faults_found() == []


def test_a_policy_that_rejects_with_icmp_is_no_finding():
    """kube-router's policies do."""
    with firewall(NODES, "forward", 'iifname "eth0" ip saddr != 10.244.0.0/16 tcp dport 8080 ct state new reject'):
        assert faults_found() == []


def test_a_rolling_update_is_no_finding():
    template = pod("rolling", "rolling", None, readinessProbe={"tcpSocket": {"port": 8080}, "periodSeconds": 1})
    spec = {
        "replicas": 3,
        "selector": {"matchLabels": {"app": "rolling"}},
        "template": {it: template[it] for it in ("metadata", "spec")},
    }
    deployment = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "rolling"}, "spec": spec}
    apply(deployment, service("rolling", "10.96.0.82", "rolling"))
    retry("kubectl", "rollout", "status", "deployment/rolling", "--timeout=10s")
    run("kubectl", "rollout", "restart", "deployment/rolling")
    assert [faults_found("rolling") for _ in range(3)] == [[]] * 3
    run("kubectl", "delete", "deployment,service", "rolling")


def test_a_pod_that_listens_on_loopback_only():
    broken = pod("web-loopback", "web", NODE2.name)
    command = broken["spec"]["containers"][0]["command"]
    command[2] = command[2].replace('("", 8080)', '("::1", 8080)')
    apply(broken)
    retry("kubectl", "wait", "--for=condition=Ready", "--timeout=10s", "pod/web-loopback")
    retry(
        "sh",
        "-c",
        "kubectl vipline status web -o json >/dev/null && kubectl vipline explain web | grep -q '+.*web-loopback'",
    )
    try:
        assert faults_found() == [("pod", ["web-loopback"], ["node1", "node2", "node3"])]
        assert "web-loopback on node2 refuses connections from all 3 nodes" in plugin("doctor", "web").stdout
    finally:
        run("kubectl", "delete", "pod", "web-loopback")


def test_a_missing_route():
    route = NODE3.pod_range, "via", NODE3.address
    run("on-node1", "ip", "route", "replace", NODE3.pod_range, "via", "192.168.77.99")
    try:
        assert faults_found() == [("path", ["web-node3"], ["node1"])]
    finally:
        run("on-node1", "ip", "route", "replace", *route)


def test_an_mtu_black_hole():
    with firewall([NODE3], "forward", f"ip saddr {NODE2.address} meta length > 1400 drop"):
        assert faults_found() == [("path", ["web-node3"], ["node2"])]


def test_a_slow_pod():
    with firewall(NODES, "output", f"ip daddr {address_of('web-node2')} tcp flags syn numgen inc mod 2 0 drop"):
        assert faults_found(other_checks=["firewall"]) == [("pod", ["web-node2"], ["node1", "node2", "node3"])]


def test_a_silent_node():
    run("ip", "link", "set", NODE3.name, "nomaster")
    try:
        found = json.loads(plugin("doctor", "web", "-o", "json", "--timeout=20").stdout)
    finally:
        run("ip", "link", "set", NODE3.name, "master", "lan")
    assert [(fault["place"], fault["node"]) for fault in found["faults"]] == [("node", "node3")]
    assert list(found["coverage"]["leftOut"].values()) == [["node3"]]
