"""What is particular to IPVS mode."""

import subprocess

import pytest

from lab.network import V4
from lab.proxy import IPVS, NFTABLES
from lab.traffic import REFUSED
from support.manifests import serving
from support.waiting import SLOWDOWN, eventually

pytestmark = pytest.mark.modes(IPVS)


def web(*endpoints):
    return serving("web", "10.96.0.1", endpoints, protocols=["TCP"])


def weights(lab):
    lines = (line.split() for line in lab.sh("ipvsadm -Sn").splitlines() if line.startswith("-a -t 10.96.0.1:80"))
    return {words[4].partition(":")[0]: int(words[words.index("-w") + 1]) for words in lines}


def test_a_server_drains_through_a_restart_and_comes_back_at_full_weight(lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*web(V4.r, V4.s))
    flow = lab.flow("10.96.0.1", 80, "tcp")
    busy = flow()
    proxy.serve(*web(V4.a))
    eventually(lambda: weights(lab), {V4.a: 1, busy: 0})
    proxy.kill()
    proxy.start()
    assert (weights(lab), flow(), lab.reached("10.96.0.1")) == ({V4.a: 1, busy: 0}, busy, {V4.a})
    proxy.kill()
    proxy.write(*web(V4.a, busy))
    proxy.start()
    assert (weights(lab), flow()) == ({V4.a: 1, busy: 1}, busy)


@pytest.mark.flags(
    f"--ipvs-drain-timeout={SLOWDOWN:g}s",
    "--ipvs-scheduler=mh",
    "--ipvs-strict-arp",
    "--ipvs-tcp-timeout=10m",
    "--ipvs-udp-timeout=20s",
)
def test_the_settings_take_effect(proxy):
    lab = proxy.lab
    proxy.serve(*web(V4.r, V4.s))
    assert lab.reached("10.96.0.1") == {V4.r, V4.s}  # from one client, so the source port is in the hash
    assert " -s mh " in lab.sh("ipvsadm -Sn")
    assert lab.sh("ipvsadm -L --timeout").split()[-3:] == ["600", "120", "20"]
    assert [
        lab.sysctl(f"ipv4/{name}") for name in ("conf/all/arp_ignore", "conf/all/arp_announce", "vs/conntrack")
    ] == ["1", "2", "1"]
    flow = lab.flow("10.96.0.1", 80, "tcp")
    assert flow() in (V4.r, V4.s)
    proxy.serve(*web(V4.a))
    eventually(lambda: weights(lab), {V4.a: 1})


def test_an_unknown_scheduler_is_refused_by_name(lab, mode):
    result = lab.proxy(mode, "--ipvs-scheduler=fastest").command("run", "--once")
    assert (result.returncode, lab.sh("ipvsadm -Sn")) == (1, "")
    assert "no IPVS scheduler 'fastest'" in result.stderr


def test_the_hosts_own_ports_cannot_be_reached_through_a_service_address(proxy):
    proxy.serve(*serving("web", "10.96.0.1", [V4.r], externalIPs=["198.51.100.1"]))
    assert proxy.lab.reached("10.96.0.1", 8080, times=1) == {REFUSED}
    assert "198.51.100.1" not in proxy.lab.reached("198.51.100.1", 8080, times=1)


def test_kube_proxys_servers_are_taken_over_or_removed_and_a_strangers_stay(lab, mode):
    lab.sh(
        "ip link add kube-ipvs0 type dummy; for n in 1 2 3; do ip address add 10.96.0.$n dev kube-ipvs0; done;"
        " ipset create KUBE-NODE-PORT-TCP bitmap:port range 0-65535; ipset add KUBE-NODE-PORT-TCP 30001;"
        " ipset create KUBE-6-CLUSTER-IP hash:ip,port family inet6; ipset create THEIRS hash:ip;"
        f" for it in 10.96.0.1:80 10.96.0.2:80 10.96.0.3:80 {V4.node}:30001 {V4.node}:443; do ipvsadm -A -t $it; done;"
        f" ipvsadm -a -t 10.96.0.1:80 -r {V4.r}:8080 -m; sysctl -qw net.ipv4.vs.conntrack=1"
    )
    flow = lab.flow("10.96.0.1", 80, "tcp")
    assert flow() == V4.r
    proxy = lab.proxy(mode, "--ipvs-exclude-cidrs=10.96.0.3/32")
    proxy.write(*web(V4.r))
    proxy.start()
    servers = {line.split()[2] for line in lab.sh("ipvsadm -Sn").splitlines()}
    assert servers == {"10.96.0.1:80", "10.96.0.3:80", f"{V4.node}:443"}
    assert (lab.sh("ipset list -n"), "kube-ipvs0" in lab.sh("ip link"), flow()) == ("THEIRS\n", False, V4.r)


@pytest.mark.modes(NFTABLES)
def test_the_mode_works_or_else_refuses_in_one_line(lab, mode):
    has_ipvs = subprocess.run(["ip", "netns", "exec", lab.name(), "ipvsadm", "-L"], capture_output=True).returncode == 0
    before, result = lab.kernel_state(), lab.proxy(IPVS).command("run", "--once")
    refusal = "error: this kernel has no IPVS: load the ip_vs module, or use --proxy-mode nftables\n"
    assert (result.returncode, result.stderr, lab.kernel_state() == before) == (
        (0, "", False) if has_ipvs else (1, refusal, True)
    )
