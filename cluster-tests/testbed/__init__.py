"""A throw-away Kubernetes cluster: kubelets, containerd, the bridge and portmap plug-ins, kube-proxy and CoreDNS.

The control plane and the command that `tools/cluster` was given share a network namespace, which has no route to the
machine's. The command finds kubectl, kubeadm and helm on its PATH, the logs in /run/cluster/logs, and
`on-node1 COMMAND` and `on-node2 COMMAND`, which run a command in a node's network namespace.

Each node is a user namespace whose root has no privilege on the machine, so even a privileged Pod cannot change the
machine's sysctls. A node has no cgroups of its own either, so the resource limits of Pods have no effect.
The nodes unpack their images under .cache, which therefore has to be on a disk's file system, such as ext4.

These variables change the cluster:

    CLUSTER_NODES=3          The number of nodes, up to 9. It is 2 otherwise
    CLUSTER_DUAL_STACK=1     Nodes, Pods and Services have IPv6 as a second family
    CLUSTER_VXLAN=1          Pods reach those of other nodes through VXLAN, laid out as by flannel
    CLUSTER_IMAGES="TAG..."  The nodes also get these images of tools/podman
"""

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/run/cluster")
CONTROL_ADDRESS = "192.168.77.1"
POD_RANGE, SERVICE_RANGE, DNS_ADDRESS = "10.244.0.0/16", "10.96.0.0/12", "10.96.0.10"
CONTROL_ADDRESS_6, POD_RANGE_6, SERVICE_RANGE_6 = "fd00:77::1", "fd00:244::/56", "fd00:96::/112"
KUBEADM_CONFIG = ROOT / "kubeadm.yaml"
IS_DUAL_STACK, HAS_VXLAN = bool(os.environ.get("CLUSTER_DUAL_STACK")), bool(os.environ.get("CLUSTER_VXLAN"))


def in_each_family(ipv4, ipv6):
    return [ipv4, ipv6] if IS_DUAL_STACK else [ipv4]


POD_RANGES = ",".join(in_each_family(POD_RANGE, POD_RANGE_6))
SERVICE_RANGES = ",".join(in_each_family(SERVICE_RANGE, SERVICE_RANGE_6))


class Node(NamedTuple):
    name: str
    address: str
    pod_range: str
    # Its root is this user of the machine.
    first_uid: int
    # These have one item for each family, of which `address` and `pod_range` are the first.
    addresses: list[str]
    pod_ranges: list[str]


def _node(number):
    addresses = in_each_family(f"192.168.77.1{number}", f"fd00:77::1{number}")
    pod_ranges = in_each_family(f"10.244.{number}.0/24", f"fd00:244:0:{number}::/64")
    return Node(f"node{number}", addresses[0], pod_ranges[0], 3_000_000 + number * 65536, addresses, pod_ranges)


NODES = [_node(index + 1) for index in range(int(os.environ.get("CLUSTER_NODES", 2)))]
