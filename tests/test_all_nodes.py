"""Asking a whole cluster through kubectl, and what is made of the answers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.commands import vipline
from support.scripted_kubectl import KUBE_PROXY, OLD_RELEASE, diagnosis, install, printing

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
            "node3 answers none of the 5 nodes, so the fault is in that node, which has web-b, web-c",
        ),
    ],
)
def test_the_culprit_is_named(tmp_path, state, line):
    result = doctor(tmp_path, state)
    assert (result.returncode, result.stdout.splitlines()[1]) == (1, f"  {line}")
    assert result.stdout.startswith(f"shop/web: {1 if 'Pod' in line else 2} of 3 endpoints fail")


def test_a_policy_that_admits_only_a_pods_own_node_is_no_finding(tmp_path):
    result = doctor(tmp_path, lambda node, pod: node not in pod and "silent")
    assert (result.returncode, result.stdout.count("NetworkPolicy"), result.stdout[-13:]) == (0, 2, "No findings.\n")


def test_nodes_that_give_no_answer_are_listed_and_stop_nothing(tmp_path):
    others = {"bare": None, "theirs": KUBE_PROXY, "old": OLD_RELEASE, "stuck": "exec sleep 30"}
    result = doctor(tmp_path, lambda *_: "ok", "--timeout=3", "-o", "json", **others)
    coverage = json.loads(result.stdout)["coverage"]
    assert (result.returncode, coverage["answered"]) == (2, NODES)
    assert coverage["leftOut"] == {
        "did not answer in time": ["stuck"],
        "have no proxy": ["bare"],
        "run a release that is too old for this": ["old"],
        "run kube-proxy": ["theirs"],
    }


def test_a_finding_that_many_share_is_printed_once_and_a_large_cluster_is_sampled(tmp_path):
    finding = {"check": "forwarding", "summary": "It is off", "evidence": [], "fix": "sysctl"}
    env = install(tmp_path, {f"node{n}": printing(diagnosis({}, [finding])) for n in range(130)})
    output = vipline("doctor", "--all-nodes", env=env).stdout
    assert (output.count("It is off"), "On 100 nodes (" in output, "30 were not asked" in output) == (1, True, True)
    assert "On 130 nodes (" in vipline("doctor", "--all-nodes", "--sample=0", env=env).stdout


def status(revision, agrees=True):
    proxy = {"version": "9", "mode": "nftables", "node": "", "source": ""}
    proxy |= dict.fromkeys(["lastContact", "sourceFailure", "lastSync", "syncFailure"])
    services = [{"service": "shop/web", "agrees": agrees, "revision": revision}]
    return printing({"services": services, "kernel": {"agrees": agrees, "detail": ""}, "runningProxy": proxy})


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
