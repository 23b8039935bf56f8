"""A real kube-apiserver, etcd, kubectl and kube-proxy, from conda-forge, on the lab's node."""

import contextlib
import http.client
import json
import ssl

from support import conda_forge
from support.commands import CHECKOUT, CLUSTER_FLAGS
from support.manifests import node
from support.waiting import eventually

VERSION = "1.34.3"
PREFIX = CHECKOUT / ".cache" / f"kubernetes-{VERSION}"
_CLUSTER_SCOPED = ("Node", "ClusterRole", "ClusterRoleBinding", "Namespace")


def install():
    conda_forge.install(PREFIX, "kubectl", f"kubernetes-server={VERSION}", f"kubernetes-client={VERSION}", "etcd")


def path_of(obj, named=True):
    group = "/api/v1" if obj["apiVersion"] == "v1" else f"/apis/{obj['apiVersion']}"
    scope = "" if obj["kind"] in _CLUSTER_SCOPED else f"/namespaces/{obj['metadata'].get('namespace', 'default')}"
    return f"{group}{scope}/{obj['kind'].lower()}s" + f"/{obj['metadata']['name']}" * named


class Kubernetes:
    """The token `proxy` is the user system:kube-proxy, which has the stock role and no more."""

    def __init__(self, lab):
        install()
        self._lab = lab
        self._connection = None
        self.directory = lab.directory / "kubernetes"
        self.directory.mkdir()
        lab.sh(f"openssl genrsa -out {self.directory}/accounts.key 2048")
        (self.directory / "tokens.csv").write_text("admin,admin,admin,system:masters\nproxy,system:kube-proxy,proxy\n")
        self.spawn(PREFIX / "bin/etcd", f"--data-dir={self.directory}/etcd", "--unsafe-no-fsync")
        self.start_apiserver()
        self.ca_file = self.directory / "apiserver.crt"
        self.kubeconfig = self.write_kubeconfig("proxy")
        self.create(node())

    def spawn(self, *command):
        with open(self.directory / "log", "a") as log:
            return self._lab.spawn(*command, stdout=log, stderr=log)

    def start_apiserver(self):
        flags = {
            "etcd-servers": "http://127.0.0.1:2379",
            "cert-dir": self.directory,
            "advertise-address": "192.168.50.2",
            "token-auth-file": self.directory / "tokens.csv",
            "authorization-mode": "RBAC",
            "allow-privileged": "true",
            "disable-admission-plugins": "ServiceAccount",
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/14,fd00:96::/112",
            "service-account-issuer": "tests",
            "service-account-key-file": self.directory / "accounts.key",
            "service-account-signing-key-file": self.directory / "accounts.key",
        }
        self.apiserver = self.spawn(
            PREFIX / "bin/kube-apiserver", *(f"--{name}={value}" for name, value in flags.items())
        )
        eventually(self._is_up, seconds=180)

    def _is_up(self):
        with contextlib.suppress(OSError, AssertionError):
            return bool(
                self.call("GET", "/readyz") and self.call("GET", "/api/v1/namespaces/default/services/kubernetes")
            )

    def write_kubeconfig(self, token):
        path = self.directory / f"{token}.kubeconfig"
        cluster = {"server": "https://192.168.50.2:6443", "certificate-authority": str(self.ca_file)}
        path.write_text(json.dumps({
            "apiVersion": "v1", "kind": "Config", "current-context": "it",
            "clusters": [{"name": "it", "cluster": cluster}],
            "users": [{"name": "it", "user": {"token": token}}],
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        }))  # fmt: skip
        return path

    def kube_proxy(self, mode, *flags):
        common = f"--kubeconfig={self.kubeconfig}", "--conntrack-max-per-core=0", *CLUSTER_FLAGS
        return self.spawn(PREFIX / "bin/kube-proxy", f"--proxy-mode={mode}", *common, *flags)

    def call(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        for is_last_try in False, True:  # the server closes idle connections
            try:
                if self._connection is None:
                    self._connection = http.client.HTTPSConnection(
                        "127.0.0.1", 6443, context=ssl._create_unverified_context()
                    )
                    self._lab.callback(self._connection.close)
                    with self._lab.inside():
                        self._connection.connect()
                    self._connection.auto_open = False  # it would connect outside the namespace
                self._connection.request(
                    method, path, body and json.dumps(body), {"Authorization": "Bearer admin", "Content-Type": kind}
                )
                response = self._connection.getresponse()
                break
            except (OSError, http.client.HTTPException) as error:
                self._connection = None
                if is_last_try:
                    raise OSError from error
        text = response.read().decode()
        assert response.status < 300, f"{method} {path}: {text}"
        return text

    def create(self, *objects):
        for obj in objects:
            self.call("POST", path_of(obj, named=False), obj)
            if obj["kind"] == "Pod" or obj.get("status", {}).get("loadBalancer", {}).get("ingress"):
                self.call("PATCH", path_of(obj) + "/status", {"status": obj["status"]})

    def update(self, *objects):
        for obj in objects:
            self.call("PATCH", path_of(obj), obj)

    def delete(self, *objects):
        for obj in objects:
            self.call("DELETE", path_of(obj))
