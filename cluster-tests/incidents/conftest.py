"""A cluster of three nodes, with vipline and its default settings in place of kube-proxy.

Run these as `CLUSTER_NODES=3 tools/cluster pytest cluster-tests/incidents`. Each test leaves the cluster healthy.
"""

import json

import pytest

from runbook import follow
from support.waiting import require
from testbed import NODES, ROOT
from testbed.processes import retry, run
from workload import WEB, apply, ask, nginx, patiently, pod, service


@pytest.fixture(scope="package")
def failures_under_kube_proxy():
    """Of connections to nginx while it is rolled and killed, before kube-proxy is replaced."""
    require(ROOT.exists() and len(NODES) == 3, "run CLUSTER_NODES=3 tools/cluster pytest cluster-tests/incidents")
    retry("kubectl", "get", "serviceaccount", "default")
    nginx.deploy()
    return nginx.failures_while_rolled_and_killed()


@pytest.fixture(scope="package", autouse=True)
def _cluster(failures_under_kube_proxy):
    run("kubectl", "--namespace=kube-system", "delete", "--cascade=foreground", "daemonset/kube-proxy")
    values = "mode=nftables,minReadySeconds=0,maxUnavailable=3"
    follow("Helm", ("--set ", f"--set {values} --set "))
    _put_coredns_on_every_node()
    apply(service("web", WEB, "web"), *(pod(f"web-{node.name}", "web", node.name) for node in NODES))
    apply(*(pod(f"client-{node.name}", "client", node.name) for node in NODES))
    retry("kubectl", "wait", "--for=condition=Ready", "--timeout=10s", "pods", "--all")
    for node in NODES:
        patiently(lambda node=node: ask(WEB, origin=node.name)[:1], [f"web-{NODES[-1].name}"])


def _put_coredns_on_every_node():
    apart = {"labelSelector": {"matchLabels": {"k8s-app": "kube-dns"}}, "topologyKey": "kubernetes.io/hostname"}
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    strategy = {"rollingUpdate": {"maxUnavailable": "100%"}}
    patch = {"spec": {"replicas": len(NODES), "strategy": strategy, "template": {"spec": {"affinity": affinity}}}}
    kubectl = "kubectl", "--namespace=kube-system"
    run(*kubectl, "patch", "deployment/coredns", "--patch", json.dumps(patch))
    retry(*kubectl, "rollout", "status", "deployment/coredns", "--timeout=10s")
    retry(*kubectl, "wait", "--for=condition=Ready", "--timeout=10s", "pods", "--selector=k8s-app=kube-dns")
