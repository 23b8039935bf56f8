"""The container image, built by podman and run with real packets."""

import contextlib
import os
import subprocess

import pytest

from lab.kubernetes import Kubernetes
from lab.network import V4
from support.commands import CHECKOUT, write_manifests
from support.manifests import serving
from support.waiting import eventually

pytestmark = [pytest.mark.xdist_group("image"), pytest.mark.timeout(1800)]
IMAGE = "localhost/vipline"
PROBE = "import socket; s = socket.create_connection(('10.96.0.1', 80), 5); s.send(b'?'); print(s.recv(99).decode())"
KUBEADM_CONFIG = """
apiVersion: kubeproxy.config.k8s.io/v1alpha1
kind: KubeProxyConfiguration
bindAddress: 0.0.0.0
clientConnection: {burst: 0, contentType: "", kubeconfig: /var/lib/kube-proxy/kubeconfig.conf, qps: 0}
clusterCIDR: 10.244.0.0/16
conntrack: {maxPerCore: null, min: null}
iptables: {localhostNodePorts: null, masqueradeBit: null, minSyncPeriod: 0s, syncPeriod: 0s}
mode: ""
oomScoreAdj: null
"""
ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"
KUBEADM_KUBECONFIG = f"""
apiVersion: v1
kind: Config
current-context: default
contexts: [{{name: default, context: {{cluster: default, namespace: default, user: default}}}}]
clusters: [{{name: default, cluster: {{certificate-authority: {ACCOUNT}/ca.crt, server: "https://{V4.node}:6443"}}}}]
users: [{{name: default, user: {{tokenFile: {ACCOUNT}/token}}}}]
"""


def podman(*words, check=True):
    result = subprocess.run([CHECKOUT / "tools/podman", *map(str, words)], capture_output=True, text=True, check=False)
    assert not check or result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module", autouse=True)
def _image():
    subprocess.run([CHECKOUT / "tools/image"], check=True)


def options(lab, host):
    limits = "--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"
    return "--read-only", f"--network=ns:/run/netns/{lab.name(host)}", *limits


@contextlib.contextmanager
def container(lab, host, *words):
    name = f"vipline-test-{os.getpid()}"
    podman("run", "--detach", "--replace", f"--name={name}", *options(lab, host), *words)
    try:
        eventually(lambda: podman("exec", name, "vipline", "ready", check=False).returncode, 0, seconds=40)
        yield name
    finally:
        print(podman("logs", name).stderr)
        podman("rm", "--force", "--time=0", name)


def test_it_stands_in_for_kube_proxy_in_kubeadms_daemon_set(lab):
    api = Kubernetes(lab)
    api.create(*serving("web", "10.96.0.11", [V4.r]))
    files = {
        "config/config.conf": KUBEADM_CONFIG,
        "config/kubeconfig.conf": KUBEADM_KUBECONFIG,
        "account/ca.crt": api.ca_file.read_text(),
        "account/token": "proxy",
    }
    for name, text in files.items():
        (lab.directory / name).parent.mkdir(exist_ok=True)
        (lab.directory / name).write_text(text)
    mounts = (
        f"--volume={lab.directory}/config:/var/lib/kube-proxy:ro",
        f"--volume={lab.directory}/account:{ACCOUNT}:ro",
    )
    privileges = "--cap-add=NET_ADMIN,NET_RAW", "--security-opt=unmask=/proc/sys"
    command = (
        "--entrypoint=/usr/local/bin/kube-proxy",
        IMAGE,
        "--config=/var/lib/kube-proxy/config.conf",
        "--hostname-override=node-1",
    )
    with container(lab, "node", *mounts, *privileges, *command):
        assert lab.reached("10.96.0.11") == {V4.r}
        assert lab.get("127.0.0.1", 10249, "/proxyMode").text == "iptables"
        assert lab.status(V4.node, 10256, "/healthz", origin="outside") == 200


@pytest.mark.parametrize(
    ("flags", "capabilities"),
    [
        ([], "NET_ADMIN"),
        (["--proxy-mode=userspace"], "NET_ADMIN"),
        (["--proxy-mode=iptables"], "NET_ADMIN"),
        (["--proxy-mode=iptables"], "NET_ADMIN,NET_RAW"),
    ],
    ids=["nftables", "userspace", "iptables-nft", "iptables-legacy"],
)
def test_a_sidecar_serves_an_unprivileged_application_and_leaves_no_trace(lab, flags, capabilities):
    def state():
        return lab.sh(
            "nft list ruleset; iptables-legacy-save | grep -e -A || true; ip route show table all | grep -v fe80",
            "client",
        )

    if "NET_RAW" in capabilities:
        lab.sh("iptables-legacy -t mangle -N KUBE-IPTABLES-HINT", "client")
    (lab.directory / "services").mkdir()
    write_manifests(lab.directory / "services/web.json", serving("web", "10.96.0.1", [V4.r]))
    application = "run", "--rm", *options(lab, "client"), "--cap-drop=ALL", "--user=65534"
    assert podman(*application, IMAGE, "ready", check=False).stdout == "not ready\n"
    before, privileges = state(), ("--cap-drop=ALL", f"--cap-add={capabilities}")
    command = IMAGE, "run", "-f", "/etc/vipline", "--cleanup-on-exit", *flags
    with container(lab, "client", f"--volume={lab.directory}/services:/etc/vipline:ro", *privileges, *command) as name:
        assert podman(*application, "--entrypoint=python3", IMAGE, "-c", PROBE).stdout.split()[:2] == [V4.r, "8080"]
        assert ("VIPLINE" in lab.sh("iptables-legacy-save", "client")) == ("NET_RAW" in capabilities)
        podman("stop", "--time=20", name)
        assert podman("inspect", "--format={{.State.ExitCode}}", name).stdout == "0\n"
    assert state() == before


@pytest.mark.parametrize("also_stdout", [True, False])
def test_go_runner_starts_it_as_kops_does_and_passes_a_stop_on(lab, also_stdout):
    write_manifests(lab.directory / "web.json", serving("web", "10.96.0.1", [V4.r]))
    runner = "--entrypoint=/go-runner", IMAGE, "--log-file=/host/kube-proxy.log", *["--also-stdout"] * also_stdout
    flags = "--cluster-cidr=10.244.0.0/16", "--oom-score-adj=-998", "--v=2"
    command = *runner, "/usr/local/bin/kube-proxy", *flags, "-f", "/host/web.json"
    with container(lab, "node", f"--volume={lab.directory}:/host", "--cap-add=NET_ADMIN", *command) as name:
        assert lab.reached("10.96.0.1") == {V4.r}
        eventually(lambda: "serving" in (lab.directory / "kube-proxy.log").read_text())
        eventually(lambda: "serving" in podman("logs", name).stdout, also_stdout)
        podman("stop", "--time=20", name)
        assert podman("inspect", "--format={{.State.ExitCode}}", name).stdout == "0\n"


def test_it_has_bytecode_and_no_compiler_and_says_when_it_lacks_privilege(lab):
    run = "run", "--rm", *options(lab, "client")
    listing = podman(
        *run, "--entrypoint=sh", IMAGE, "-c", "command -v cc gcc; find /opt/vipline -name 'tracker.*.pyc'"
    ).stdout
    assert len(listing.splitlines()) == listing.count(".pyc") == 1
    refusal = podman(*run, IMAGE, "run", "--once", "-f", "/dev/null", check=False).stderr
    assert refusal == "error: no permission to program the network: run as root, or with CAP_NET_ADMIN\n"
