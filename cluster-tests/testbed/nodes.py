"""A node's files, and its namespaces."""

import json
import os
import shutil
from pathlib import Path

from support.waiting import eventually
from testbed import CONTROL_ADDRESS, DNS_ADDRESS, ROOT, control_plane, images, network
from testbed.processes import TIMEOUT_SECONDS, run, spawn

_PATH = f"{ROOT}/kubernetes/bin:{ROOT}/debian/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def _write_files(node, directory):
    for name in "lib", "log", "cni", "mounts":
        (directory / name).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("node-init"), directory)
    control_plane.write_kubeconfig(directory / "kubelet.conf", f"system:node:{node.name}", "system:nodes")
    addresses = {"type": "host-local", "ranges": [[{"subnet": subnet}] for subnet in node.pod_ranges]}
    bridge = {"bridge": "cni0", "isDefaultGateway": True, "hairpinMode": True, "mtu": network.POD_MTU}
    plugins = [
        {"type": "bridge", **bridge, "ipam": addresses},
        {"type": "portmap", "capabilities": {"portMappings": True}},
    ]
    (directory / "cni/pods.conflist").write_text(
        json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": plugins})
    )
    (directory / "containerd.toml").write_text(f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        sandbox_image = "{images.PAUSE}"
        cni = {{conf_dir = "{directory}/cni", bin_dir = "{ROOT}/debian/usr/lib/cni"}}
        # A user namespace allows none of these.
        disable_apparmor = true
        disable_cgroup = true
        restrict_oom_score_adj = true
    """)
    # Nothing listens there, so a name outside the cluster fails at once.
    (directory / "resolv.conf").write_text(f"nameserver {CONTROL_ADDRESS}\n")
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "authentication": {"x509": {"clientCAFile": str(control_plane.PKI / "ca.crt")}},
        "authorization": {"mode": "AlwaysAllow"},
        "clusterDNS": [DNS_ADDRESS],
        "clusterDomain": "cluster.local",
        "resolvConf": str(directory / "resolv.conf"),
        "volumePluginDir": "/var/lib/volume-plugins",
        # The rest keeps it from managing the machine's cgroups, memory and disk.
        "featureGates": {"KubeletInUserNamespace": True},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "localStorageCapacityIsolation": False,
        "failSwapOn": False,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    (directory / "kubelet.json").write_text(json.dumps(kubelet))
    (directory / "network").write_text(network.of_node(node))
    run("chown", "--recursive", f"{node.first_uid}:{node.first_uid}", directory)


def _await_own_namespace(process, kind):
    ours = os.readlink(f"/proc/self/ns/{kind}")
    eventually(lambda: os.readlink(f"/proc/{process.pid}/ns/{kind}") != ours, seconds=TIMEOUT_SECONDS)


def start(node):
    directory = ROOT / node.name
    _write_files(node, directory)
    # The other namespaces are made once the users are mapped, or their files in /proc would belong to nobody.
    users = spawn(f"{node.name}-users", "unshare", "--user", "sleep", "infinity")
    _await_own_namespace(users, "user")
    for name in "uid_map", "gid_map":
        Path(f"/proc/{users.pid}/{name}").write_text(f"0 {node.first_uid} 65536")
    enter = "nsenter", f"--target={users.pid}", "--user"
    unshare = "unshare", "--net", "--uts", "--ipc", "--mount", "--pid", "--fork", "--mount-proc"
    command = "bash", directory / "node-init", node.name, ",".join(node.addresses)
    process = spawn(node.name, *enter, *unshare, *command, env={"PATH": _PATH})
    _await_own_namespace(process, "net")
    run("ip", "link", "add", node.name, "up", "master", "lan", "type", "veth", "peer", "eth0", "netns", process.pid)
    shortcut = ROOT / "bin" / f"on-{node.name}"
    shortcut.write_text(f'#!/bin/sh\nexec nsenter --target={process.pid} --net "$@"\n')
    shortcut.chmod(0o755)
