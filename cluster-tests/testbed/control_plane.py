"""The control plane runs as plain processes. Its certificates and its add-ons are kubeadm's own."""

import re
from pathlib import Path

import yaml

from lab.kubernetes import VERSION
from testbed import CONTROL_ADDRESS, KUBEADM_CONFIG, NODES, POD_RANGES, ROOT, SERVICE_RANGES, images
from testbed.processes import retry, run, spawn

PKI = ROOT / "pki"
_KUBEADM = "kubeadm.k8s.io/v1beta4"
_CONFIGURATION = [
    {
        "apiVersion": _KUBEADM,
        "kind": "InitConfiguration",
        "localAPIEndpoint": {"advertiseAddress": CONTROL_ADDRESS},
        "nodeRegistration": {"name": "control-plane", "criSocket": "unix:///run/containerd/containerd.sock"},
    },
    {
        "apiVersion": _KUBEADM,
        "kind": "ClusterConfiguration",
        "kubernetesVersion": f"v{VERSION}",
        "certificatesDir": str(PKI),
        "encryptionAlgorithm": "ECDSA-P256",
        "imageRepository": "localhost",
        "dns": {"imageTag": images.COREDNS_TAG},
        "networking": {"podSubnet": POD_RANGES, "serviceSubnet": SERVICE_RANGES},
    },
    # The size of the conntrack table is the machine's, and kube-proxy exits if it cannot set it.
    {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "conntrack": {"maxPerCore": 0},
    },
]


def _kubeadm(*words):
    return run("kubeadm", *words, f"--config={KUBEADM_CONFIG}")


def write_kubeconfig(path, user, group):
    path.write_text(_kubeadm("kubeconfig", "user", f"--client-name={user}", f"--org={group}"))


def _serve(program, flags):
    spawn(program, program, *(f"--{name}={value}" for name, value in flags.items()))


def start():
    """It does not wait, so the nodes can unpack their images meanwhile."""
    KUBEADM_CONFIG.write_text(yaml.safe_dump_all(_CONFIGURATION))
    _kubeadm("init", "phase", "certs", "all")
    write_kubeconfig(ROOT / "admin.conf", "admin", "system:masters")
    _serve("etcd", {"data-dir": ROOT / "etcd", "unsafe-no-fsync": "true"})
    flags = {
        "etcd-servers": "http://127.0.0.1:2379",
        "advertise-address": CONTROL_ADDRESS,
        "service-cluster-ip-range": SERVICE_RANGES,
        "allow-privileged": "true",
        "authorization-mode": "Node,RBAC",
        "client-ca-file": PKI / "ca.crt",
        "tls-cert-file": PKI / "apiserver.crt",
        "tls-private-key-file": PKI / "apiserver.key",
        "kubelet-client-certificate": PKI / "apiserver-kubelet-client.crt",
        "kubelet-client-key": PKI / "apiserver-kubelet-client.key",
        "kubelet-preferred-address-types": "InternalIP",
        "service-account-issuer": "https://kubernetes.default.svc",
        "service-account-key-file": PKI / "sa.pub",
        "service-account-signing-key-file": PKI / "sa.key",
    }
    _serve("kube-apiserver", flags)


def finish():
    """Returns once the nodes are ready, and Pods can look up Services."""
    retry("kubectl", "get", "--raw=/readyz")
    common = {"kubeconfig": ROOT / "admin.conf", "leader-elect": "false", "secure-port": 0, "kube-api-qps": 200}
    _serve("kube-scheduler", common)
    own = {"root-ca-file": PKI / "ca.crt", "flex-volume-plugin-dir": ROOT / "volume-plugins"}
    _serve("kube-controller-manager", common | own)
    retry("kubectl", "wait", "--for=condition=Ready", "--timeout=10s", *(f"node/{node.name}" for node in NODES))
    _kubeadm("init", "phase", "upload-config", "all", f"--kubeconfig={ROOT}/admin.conf")
    _kubeadm("init", "phase", "addon", "kube-proxy", f"--kubeconfig={ROOT}/admin.conf")
    # If CoreDNS started before the rules were in, its first call to the API would hang for half a minute.
    for node in NODES:
        retry("sh", "-c", f"on-{node.name} iptables-nft-save | grep -q default/kubernetes")
    # The `disable` of the cache plug-in is newer than conda-forge's CoreDNS.
    manifest = re.sub(r"(?m)^ +disable .*\n", "", _kubeadm("init", "phase", "addon", "coredns", "--print-manifest"))
    run("kubectl", "apply", "--filename=-", stdin=manifest)
    retry("kubectl", "--namespace=kube-system", "rollout", "status", "deployment/coredns", "--timeout=10s")


def _control_plane_objects():
    """An upgrade reads the Node that it runs on and the API server's static Pod, which this cluster lacks."""
    socket = {"kubeadm.alpha.kubernetes.io/cri-socket": "unix:///run/containerd/containerd.sock"}
    endpoint = {"kubeadm.kubernetes.io/kube-apiserver.advertise-address.endpoint": f"{CONTROL_ADDRESS}:6443"}
    labels = {"component": "kube-apiserver", "tier": "control-plane"}
    node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "control-plane", "annotations": socket}}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "kube-apiserver", "namespace": "kube-system", "labels": labels, "annotations": endpoint},
        "spec": {"nodeName": "control-plane", "containers": [{"name": "kube-apiserver", "image": images.PAUSE}]},
    }
    return yaml.safe_dump_all([node, pod])


def upgrade_kube_proxy(*flags):
    """The part of `kubeadm upgrade apply` that concerns the proxy."""
    upgrade = {"apiVersion": _KUBEADM, "kind": "UpgradeConfiguration", "apply": {"kubernetesVersion": f"v{VERSION}"}}
    (ROOT / "upgrade.yaml").write_text(yaml.safe_dump(upgrade))
    files = f"--config={ROOT}/upgrade.yaml", f"--kubeconfig={ROOT}/admin.conf"
    write_kubeconfig(Path("/etc/kubernetes/kubelet.conf"), "system:node:control-plane", "system:nodes")
    placeholders = _control_plane_objects()
    run("kubectl", "create", "--filename=-", stdin=placeholders)
    try:
        return run("kubeadm", "upgrade", "apply", "phase", "addon", "kube-proxy", *files, *flags)
    finally:
        run("kubectl", "delete", "--force", "--filename=-", stdin=placeholders)
