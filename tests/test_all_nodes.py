"""Asking a whole cluster through kubectl, and what is made of the answers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import vipline
from support.scripted_kubectl import KUBE_PROXY, OLD_RELEASE, diagnosis, install, printing
from vipline.fleet import fanout
from vipline.fleet.discovery import find_proxies
from vipline.fleet.kubectl import Kubectl

NODES = [f"node{n}" for n in range(1, 6)]
PODS = "web-a on node1", "web-b on node3", "web-c on node3"


def doctor(tmp_path, state, *flags, **others):
    """`state` gives what a node sees of a Pod."""
    scripts = {node: printing(diagnosis({pod: state(node, pod) or "ok" for pod in PODS})) for node in NODES}
    return vipline("doctor", "--all-nodes", "shop/web", *flags, env=install(tmp_path, scripts | others))


@pytest.mark.parametrize(
    ("state", "line"),
    [
        (
            lambda node, pod: "web-b" in pod and "refused!",
            "web-b on node3 refuses connections from all 5 nodes, so the fault is in the Pod",
        ),
        (
            lambda node, pod: node == "node2" and "node3" in pod and "silent",
            "node2 alone cannot reach the 2 endpoints on node3 (web-b, web-c), so the fault is in the path",
        ),
        (
            lambda node, pod: node != "node3" and "node3" in pod and "mtu!",
            "4 nodes (node1, node2, node4 and 1 more) cannot send full-sized packets to the 2 endpoints on node3 "
            "(web-b, web-c), so the fault is in the path: 1400 bytes pass",
        ),
        (
            lambda node, pod: "node3" in pod and "node-silent!",
            "node3 is unreachable from all 5 nodes, so the fault is in that node, which has web-b, web-c",
        ),
    ],
)
def test_the_cause_is_named(tmp_path, state, line):
    result = doctor(tmp_path, state)
    assert (result.returncode, result.stdout.splitlines()[1]) == (1, f"  {line}")
    assert result.stdout.startswith(f"shop/web: {1 if 'Pod' in line else 2} of 3 endpoints fail")


def test_a_policy_that_admits_only_a_pods_own_node_is_no_finding(tmp_path):
    result = doctor(tmp_path, lambda node, pod: node not in pod and "silent")
    assert (result.returncode, result.stdout.count("NetworkPolicy"), "\nNo findings. Checked" in result.stdout) == (
        0,
        2,
        True,
    )


def test_nodes_that_give_no_answer_are_listed_and_stop_nothing(tmp_path):
    crun = "echo 'executable file `vipline` not found in $PATH: No such file or directory' >&2; exit 255"
    dead = "echo 'Error from server: error dialing backend: dial tcp 192.0.2.3:10250: i/o timeout' >&2; exit 1"
    others = {
        "bare": None,
        "theirs": KUBE_PROXY,
        "crun": crun,
        "dead": dead,
        "old": OLD_RELEASE,
        "stuck": "exec sleep 30",
    }
    result = doctor(tmp_path, lambda *_: "ok", "--timeout=3", "-o", "json", **others)
    coverage = json.loads(result.stdout)["coverage"]
    assert (result.returncode, coverage["answered"]) == (2, NODES)
    assert coverage["leftOut"] == {
        "did not answer in time": ["stuck"],
        "have no proxy": ["bare"],
        "run a release that is too old for this": ["old"],
        "run kube-proxy": ["crun", "theirs"],
        "are unreachable, and may be down": ["dead"],
    }


def test_a_finding_that_many_share_is_printed_once_and_a_large_cluster_is_sampled(tmp_path):
    finding = {"check": "forwarding", "summary": "It is off", "evidence": [], "fix": "sysctl"}
    env = install(tmp_path, {f"node{n}": printing(diagnosis({}, [finding])) for n in range(130)})
    output = vipline("doctor", "--all-nodes", env=env).stdout
    assert (output.count("It is off"), "On 100 nodes (" in output, "30 were not asked" in output) == (1, True, True)
    assert "On 130 nodes (" in vipline("doctor", "--all-nodes", "--sample=0", env=env).stdout


def test_the_comparison_replaces_a_nodes_own_finding_by_its_endpoint_and_not_its_wording(tmp_path):
    own = {"check": "endpoint", "summary": "Reworded", "evidence": [], "fix": "", "endpoint": "10.244.0.0:80/tcp"}
    other = {"check": "firewall", "summary": "A 10.244.0.0:80/tcp (web-a on node1) rule", "evidence": [], "fix": ""}
    env = install(tmp_path, {"node1": printing(diagnosis({"web-a on node1": "refused!"}, [own, other]))})
    report = json.loads(vipline("doctor", "--all-nodes", "shop/web", "-o", "json", env=env).stdout)
    assert [finding["check"] for finding in report["findings"]] == ["firewall"]


@pytest.mark.parametrize("names", [("a", "z"), ("z", "a")])
def test_discovery_prefers_a_pod_that_is_not_terminating(tmp_path, monkeypatch, names):
    monkeypatch.setenv("PATH", install(tmp_path, {"node1": None})["PATH"])
    spec = {"nodeName": "node1", "hostNetwork": True, "containers": [{"name": "vipline"}]}
    terminating = {"metadata": {"name": names[0], "deletionTimestamp": "2026-01-01T00:00:00Z"}, "spec": spec}
    (tmp_path / "pods.json").write_text(
        json.dumps({"items": [terminating, {"metadata": {"name": names[1]}, "spec": spec}]})
    )
    assert find_proxies(Kubectl(), "")["node1"].pod == names[1]


def status(revision, agrees=True, source_failure=None):
    proxy = {"version": "9", "mode": "nftables", "node": "", "source": ""}
    proxy |= dict.fromkeys(["lastContact", "sourceFailure", "lastSync", "syncFailure"])
    proxy["sourceFailure"] = source_failure
    services = [{"service": "shop/web", "agrees": agrees, "revision": revision}]
    return printing({"services": services, "kernel": {"agrees": agrees, "detail": ""}, "runningProxy": proxy})


def changing(node, first, second):
    return f"if [ -e {node}.asked ]; then {status(second)}\nelse touch {node}.asked; {status(first)}\nfi"


@pytest.mark.parametrize(
    ("scripts", "differences"),
    [
        ({"a": changing("a", "2", "3"), "b": changing("b", "1", "2"), "c": changing("c", "1", "2")}, {}),
        (
            {"a": status("old"), "b": status("new")},
            {"the proxies disagree about shop/web, and no revision has a majority": ["a", "b"]},
        ),
        (
            {"a": status("new")} | dict.fromkeys("bc", status("old", source_failure="timeout")),
            {"the API server cannot be read": ["b", "c"]},
        ),
    ],
)
def test_status_never_calls_the_node_that_is_ahead_lagging(tmp_path, scripts, differences):
    result = vipline("status", "--all-nodes", "-o", "json", env=install(tmp_path, scripts))
    assert json.loads(result.stdout)["differences"] == differences


def test_status_names_the_nodes_that_differ_or_lag_but_not_one_that_catches_up(tmp_path):
    catching_up = f"if [ -e asked ]; then {status('new')}\nelse touch asked; {status('old')}\nfi"
    scripts = dict.fromkeys(NODES, status("new")) | {"a": status("old"), "b": status("new", False), "c": catching_up}
    result = vipline("status", "--all-nodes", "-o", "json", env=install(tmp_path, scripts))
    assert (result.returncode, json.loads(result.stdout)["differences"]) == (
        1,
        {
            "the kernel's rules differ from shop/web": ["b"],
            "the proxy lags: it has another revision of shop/web than most": ["a"],
        },
    )


@pytest.mark.parametrize(
    ("words", "service"), [(["connections", "web"], "shop/web"), (["-n", "doctor", "connections", "web"], "doctor/web")]
)
def test_the_plugin_asks_all_nodes_and_adds_up_their_flows(tmp_path, words, service):
    flows = {"endpoint": "10.244.0.1:80", "protocol": "tcp", "flows": 2, "states": {"ESTABLISHED": 2}, "pod": "web-a"}
    env = install(tmp_path, dict.fromkeys(NODES, printing({"endpoints": [flows]})))
    command = Path(sys.executable).with_name("kubectl-vipline"), "--context", "prod", *words, "-l", "pool=a"
    lines = subprocess.check_output(command, env=env, text=True).splitlines()
    assert (lines[1].split(), lines[3]) == (
        ["10.244.0.1:80/tcp", "web-a", "10", "100%", "10", "ESTABLISHED"],
        f"10 flows to {service}.",
    )
    calls = (tmp_path / "calls").read_text()
    assert (calls.count("--context=prod "), "--selector=pool=a" in calls) == (calls.count("\n"), True)


def test_a_dead_node_is_not_waited_for_and_a_slow_one_is(tmp_path, monkeypatch):
    slow = 'case "$*" in *true) ;; *) sleep 1; echo slow ;; esac'
    scripts = {"quick": "echo quick", "slow": slow, "just-died": "exec sleep 100", "lost": "touch asked"}
    monkeypatch.setenv("PATH", install(tmp_path, scripts)["PATH"])
    nodes = json.loads((tmp_path / "nodes.json").read_text())
    nodes["items"][-1]["status"] = {"conditions": [{"type": "Ready", "status": "Unknown"}]}
    (tmp_path / "nodes.json").write_text(json.dumps(nodes))
    monkeypatch.setattr(fanout, "_SUSPECT_SECONDS", 0.3)
    monkeypatch.setattr(fanout, "_PING_SECONDS", 1.5)
    _, coverage = fanout.Fleet(Kubectl(), find_proxies(Kubectl(), ""), 0, 4, 50).ask(["status"], str)
    assert (coverage.answered, coverage.left_out) == (["quick", "slow"], {fanout.UNREACHABLE: ["just-died", "lost"]})
    assert not (tmp_path / "asked").exists()


def test_shares_count_live_flows_and_a_partial_answer_is_no_success(tmp_path):
    gone = {"endpoint": "10.244.0.1:80", "protocol": "tcp", "flows": 86, "states": {"TIME_WAIT": 86}, "inPool": False}
    new = {"endpoint": "10.244.0.2:80", "protocol": "tcp", "flows": 14, "states": {"ESTABLISHED": 14}, "inPool": True}
    env = install(tmp_path, {"node1": printing({"endpoints": [gone, new]}), "node2": "echo broken >&2; exit 2"})
    result = vipline("connections", "--all-nodes", "shop/web", env=env)
    assert (result.returncode, [" ".join(line.split()) for line in result.stdout.splitlines()[1:3]]) == (
        2,
        ["10.244.0.2:80/tcp 14 100% 14 ESTABLISHED", "10.244.0.1:80/tcp (not in the pool) 86 0% 86 TIME_WAIT"],
    )


def test_clients_are_added_up_by_workload_or_left_as_addresses(tmp_path):
    def flows(*addresses, **counts):
        target = {"endpoint": "10.244.9.1:5432", "protocol": "tcp", "pod": "db-0"}
        return [{"client": address, "addresses": [address], **target, **counts} for address in addresses]

    def pod(namespace, name, address, owner):
        metadata = {"namespace": namespace, "name": name, "labels": {"pod-template-hash": "6f9b4"}}
        metadata["ownerReferences"] = [{"kind": "ReplicaSet", "name": owner, "controller": True}]
        return {"metadata": metadata, "spec": {}, "status": {"podIPs": [{"ip": address}]}}

    first = flows("10.244.1.1", "203.0.113.7", open=2, newPerSecond=1.5)
    second = [*flows("10.244.2.1", "203.0.113.7", open=1), *flows("10.244.2.2", unanswered=10)]
    env = install(tmp_path, {"node1": printing({"clients": first}), "node2": printing({"clients": second})})
    command = "connections", "--all-nodes", "shop/db", "--by", "client"
    unnamed = vipline(*command, env=env)
    assert (unnamed.returncode, "10.244.2.2" in unnamed.stdout, "not named" in unnamed.stdout) == (0, True, True)
    pods = [pod("shop", f"cart-6f9b4-{n}", f"10.244.{n}.1", "cart-6f9b4") for n in (1, 2)]
    pods.append(pod("batch", "report-x2kqp", "10.244.2.2", "report"))
    (tmp_path / "clients.json").write_text(json.dumps({"items": pods}))
    assert vipline(*command, env=env).stdout.splitlines()[:4] == [
        "CLIENT              ENDPOINT  OPEN  NEW/S  UNANSWERED  REFUSED  RESET",
        "batch/report-x2kqp  db-0         0    0.0          10        0      0",
        "203.0.113.7         db-0         3    1.5           0        0      0",
        "shop/cart (2 Pods)  db-0         3    1.5           0        0      0",
    ]


@pytest.mark.parametrize(("state", "culprits"), [("rejected", []), ("hung!", [("pod", ["web-a"])])])
def test_an_icmp_reject_is_a_policy_and_a_hang_is_the_pods_fault(tmp_path, state, culprits):
    result = doctor(tmp_path, lambda node, pod: "web-a" in pod and node in ("node2", "node3") and state, "-o", "json")
    faults = json.loads(result.stdout)["faults"]
    assert [(fault["place"], fault["pods"]) for fault in faults if fault["place"] != "policy"] == culprits
