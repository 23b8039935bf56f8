"""A Deployment of Debian's nginx with no preStop hook and no readiness probe, and a client that keeps connecting."""

import json
import subprocess
import time
from pathlib import Path

from testbed import NODES, images
from testbed.processes import TIMEOUT_SECONDS, retry, run
from workload import apply, get, pod

ADDRESS = "10.96.0.83"


def deploy():
    labels = {"app": "nginx"}
    containers = [{"name": "nginx", "image": images.NGINX}]
    template = {"metadata": {"labels": labels}, "spec": {"containers": containers}}
    spec = {"replicas": 3, "selector": {"matchLabels": labels}, "template": template}
    apply(
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "nginx"}, "spec": spec},
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": "nginx"},
            "spec": {"clusterIP": ADDRESS, "selector": labels, "ports": [{"port": 80}]},
        },
        pod("nginx-client", "nginx-client", NODES[0].name),
    )
    retry("kubectl", "wait", "--for=condition=Ready", "--timeout=10s", "pod/nginx-client")
    _await_rollout()


def _await_rollout():
    retry("kubectl", "rollout", "status", "deployment/nginx", "--timeout=10s")


def failures_while_rolled_and_killed():
    """The errors of the connections that were not established, by their names."""
    script = Path(__file__).with_name("connecting_client.py").read_text()
    command = "kubectl", "exec", "--stdin", "nginx-client", "--", "python3", "-c", script, ADDRESS
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
        assert client.stdout.readline() == "begun\n"
        run("kubectl", "rollout", "restart", "deployment/nginx")
        _await_rollout()
        pods = [item["metadata"] for item in get("pods", "--selector=app=nginx")["items"]]
        victim = next(metadata["name"] for metadata in pods if "deletionTimestamp" not in metadata)
        # The command dies with its container, and so fails.
        subprocess.run(["kubectl", "exec", victim, "--", "sh", "-c", "kill 1"], timeout=TIMEOUT_SECONDS, check=False)
        retry("kubectl", "wait", "--for=jsonpath={.status.containerStatuses[0].restartCount}=1", f"pod/{victim}")
        time.sleep(2)
        counts = json.loads(client.communicate("\n", timeout=TIMEOUT_SECONDS)[0])
    print(counts)
    assert counts.pop("connected") > 200
    return counts
