"""The commands of docs/recipes.md, as they are written there."""

import collections
import json
import os
import re
import shlex
import sys

import pytest

from lab import Lab
from lab.kubernetes import PREFIX, Kubernetes
from lab.network import V4
from lab.proxy import NFTABLES
from support.commands import CHECKOUT
from support.manifests import endpoint_slice, pod_endpoint, service
from support.waiting import eventually
from vipline.kernel.instance import is_ready

pytestmark = pytest.mark.xdist_group("recipes")
IP, CANARY = "10.96.0.10", "10.244.2.33"


def commands(title):
    """Each block of commands under this heading."""
    section = (CHECKOUT / "docs/recipes.md").read_text().partition(f"## {title}\n")[2].partition("\n## ")[0]
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="module")
def cluster():
    """The lab, and a function that runs a command of kubectl and waits until the proxy has acted on it."""
    with Lab() as lab:
        api = Kubernetes(lab)
        names = {"web-7c5d8-x2kqp": V4.r, "web-7c5d8-m9wzt": V4.s, "web-canary-66f4b-h7rd2": CANARY}
        api.create(service("web", IP), endpoint_slice("web", [pod_endpoint(*it) for it in names.items()]))
        with lab.inside():
            proxy = lab.proxy(NFTABLES).start([f"--kubeconfig={api.kubeconfig}"])

        def kubectl(command):
            syncs = proxy.log().count("synced")
            lab.sh(
                f"export PATH={PREFIX}/bin KUBECONFIG={api.write_kubeconfig('admin')} HOME={lab.directory}; {command}"
            )
            eventually(lambda: proxy.log().count("synced") > syncs)

        yield lab, kubectl


def percent_to_the_canary(lab):
    """Of 900 connections. It is off by more than 8 points less than once in a million runs."""
    return collections.Counter(lab.reached(IP, times=1).pop() for _ in range(900))[CANARY] / 9


def test_a_canary(cluster):
    lab, kubectl = cluster
    begin, end = commands("A canary")
    kubectl(begin)
    assert percent_to_the_canary(lab) == pytest.approx(10, abs=8)
    kubectl(end)
    assert percent_to_the_canary(lab) == pytest.approx(33.3, abs=8)


def test_a_media_server(cluster):
    lab, kubectl = cluster
    (begin,) = commands("A media server")
    media, media_slice = service("media", "10.96.0.11"), endpoint_slice("media", [V4.r, V4.s, CANARY])
    media["spec"]["ports"] = [
        {"name": name, "protocol": "UDP", "port": n} for name, n in (("sip", 5060), ("rtp", 10000))
    ]
    # The lab's Pods listen on port 8080, which is where port 10500 now leads.
    media_slice["ports"] = [{"name": name, "protocol": "UDP", "port": n} for name, n in (("sip", 8080), ("rtp", 7580))]
    (lab.directory / "media.json").write_text(
        json.dumps({"apiVersion": "v1", "kind": "List", "items": [media, media_slice]})
    )
    kubectl(f"kubectl apply -f {lab.directory}/media.json")
    kubectl(begin)
    lab.sh("ip route add local 172.20.0.0/24 dev lo", "outside")

    def by_client(port):
        how = {"port": port, "protocol": "udp", "origin": "outside", "times": 1}
        return [lab.reached("10.96.0.11", source=f"172.20.0.{n}", **how).pop() for n in range(1, 41)]

    eventually(lambda: by_client(10500) == by_client(5060))
    assert set(by_client(10500)) == {V4.r, V4.s, CANARY}


def test_draining_a_backend(cluster):
    lab, kubectl = cluster
    begin, end = commands("Draining a backend")
    flows = [lab.flow(IP, protocol=protocol) for protocol in ("tcp", "udp") for _ in range(40)]
    before = [flow() for flow in flows]
    assert V4.r in set(before[:40]) & set(before[40:])
    kubectl(begin)
    assert lab.reached(IP) | lab.reached(IP, protocol="udp") == {V4.s, CANARY}
    assert [flow() for flow in flows] == before
    kubectl(end)
    assert V4.r in lab.reached(IP, times=60)


def test_a_load_balancer_for_a_lan(lab):
    hosts = {"node": ("eth0", 2), "pod-a": ("lan", 11), "pod-b": ("lan", 12), "client": ("lan", 100)}
    lab.sh("ip link add switch up type bridge", "outside")
    for host, (device, number) in hosts.items():
        cable = f"{host} up master switch type veth peer name {device} netns {lab.name(host)}"
        lab.sh(f"ip link add {cable}", "outside")
        lab.sh(f"ip link set {device} up; ip address add 192.168.1.{number}/24 dev {device}", host)
    lab.sysctl("ipv4/ip_forward", 0)
    clients = [f"192.168.1.{number}" for number in range(101, 131)]
    lab.sh("\n".join(f"ip address add {client}/24 dev lan" for client in clients), "client")

    *preparations, run = commands("A load balancer for a LAN")[0].splitlines()
    lab.sh("\n".join(preparations))
    path = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"
    lab.spawn(*shlex.split(run), cwd=CHECKOUT, env=os.environ | {"PATH": path})
    eventually(lambda: is_ready(lab.name()), seconds=30)

    def answers():
        return {(it.who, it.peer) for source in clients for it in lab.ask("192.168.1.80", times=1, source=source)}

    assert answers() == {("192.168.1.11", "192.168.1.2"), ("192.168.1.12", "192.168.1.2")}
    refuse = "type filter hook input priority 0; tcp dport 8080 reject with tcp reset;"
    lab.sh("nft -f -", "pod-a", f"table ip closed {{ chain in {{ {refuse} }}; }}")
    eventually(answers, {("192.168.1.12", "192.168.1.2")}, seconds=30)
