"""A node and its neighbours, in network namespaces that have no link to the machine's own.

    outside 192.168.50.100 --+          +-- pod-a 10.244.1.11, pod-b 10.244.1.12, client 10.244.1.20
                             +-- node --+
                      192.168.50.2      +-- remote: 10.244.2.0/24 and 10.128.0.0/10

Every address has an IPv6 twin.
"""

import contextlib
import itertools
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from vipline.kernel import netns


class Addresses(NamedTuple):
    node: str
    outside: str
    client: str
    a: str
    b: str
    r: str  # r and s are on another node
    s: str
    cluster: str  # these three are prefixes
    external: str
    balancer: str


V4 = Addresses(
    "192.168.50.2",
    "192.168.50.100",
    "10.244.1.20",
    "10.244.1.11",
    "10.244.1.12",
    "10.244.2.31",
    "10.244.2.32",
    "10.96.0.",
    "198.51.100.",
    "203.0.113.",
)
V6 = Addresses(
    "fd00:50::2",
    "fd00:50::100",
    "fd00:244:1::20",
    "fd00:244:1::11",
    "fd00:244:1::12",
    "fd00:244:2::31",
    "fd00:244:2::32",
    "fd00:96::",
    "fd00:e::",
    "fd00:1b::",
)
_POD_GATEWAYS = "10.244.1.1", "fd00:244:1::1"
# Each neighbour's link: the node's end of it, the node's addresses there, and its own.
_LINKS = {
    "outside": ("uplink", (V4.node, V6.node), (V4.outside, V6.outside)),
    "remote": ("fabric", ("192.168.60.2", "fd00:60::2"), ("192.168.60.3", "fd00:60::3")),
    "pod-a": ("pod-a", _POD_GATEWAYS, (V4.a, V6.a)),
    "pod-b": ("pod-b", _POD_GATEWAYS, (V4.b, V6.b)),
    "client": ("pod-client", _POD_GATEWAYS, (V4.client, V6.client)),
}
_REMOTE_RANGES = {"10.244.2.0/24": "192.168.60.3", "10.128.0.0/10": "192.168.60.3", "fd00:244:2::/64": "fd00:60::3"}
_SYSCTLS = {
    "ipv6/conf/default/accept_dad": 0,
    "ipv4/icmp_ratemask": 0,
    "ipv6/icmp/ratemask": 255,
    "ipv4/conf/all/rp_filter": 0,
    "ipv4/conf/default/rp_filter": 0,
    "ipv6/ip_nonlocal_bind": 1,
}
HOSTS = ("node", *_LINKS)
_serial = itertools.count()


class Network(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        self._prefix = f"vipline-{os.getpid()}-{next(_serial)}"

    def name(self, host="node"):
        return f"{self._prefix}-{host}"

    def inside(self, host="node"):
        return netns.inside(self.name(host))

    def sh(self, script, host="node", stdin=None):
        with self.inside(host):
            result = subprocess.run(["sh", "-ec", script], input=stdin, capture_output=True, text=True, check=False)
        assert result.returncode == 0, f"{script}: {result.stderr}"
        return result.stdout

    def spawn(self, *command, host="node", **options):
        """Start a process. It ends with the network."""
        with self.inside(host):
            process = subprocess.Popen(command, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def sysctl(self, name, value=None, host="node"):
        with self.inside(host):
            path = Path("/proc/sys/net", name)
            return path.read_text().strip() if value is None else path.write_text(str(value))

    def wire(self):
        for verb in "add", "delete":
            commands = "\n".join(f"netns {verb} {self.name(host)}" for host in HOSTS)
            run = subprocess.run if verb == "add" else lambda *a, **k: self.callback(subprocess.run, *a, **k)
            run(["ip", "-force", "-batch", "-"], input=commands, text=True, check=True)
        for host, (name, value) in itertools.product(HOSTS, _SYSCTLS.items()):
            self.sysctl(name, value, host)
        self.sysctl("ipv4/ip_forward", 1)
        self.sysctl("ipv6/conf/all/forwarding", 1)
        commands = {host: ["link set lo up"] for host in HOSTS}
        for host, (device, near, far) in _LINKS.items():
            commands["node"].append(f"link add {device} up type veth peer name eth0 netns {self.name(host)}")
            commands[host].append("link set eth0 up")
            for ours, theirs in zip(near, far, strict=True):
                commands["node"] += [f"address add {ours} dev {device}", f"route add {theirs} dev {device}"]
                commands[host] += [
                    f"address add {theirs} dev eth0",
                    f"route add {ours} dev eth0",
                    f"route add default via {ours}",
                ]
        commands["node"] += [f"route add default via {V4.outside}", f"route add default via {V6.outside}"]
        for network, gateway in _REMOTE_RANGES.items():
            commands["node"].append(f"route add {network} via {gateway}")
            commands["remote"].append(f"route add local {network} dev lo")
        for host in HOSTS:
            self.sh("ip -batch -", host, "\n".join(commands[host]))
