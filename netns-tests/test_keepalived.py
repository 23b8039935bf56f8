"""The pair of load balancers of docs/recipes.md, with Debian's keepalived."""

import contextlib
import shlex
import sys
import tempfile
from pathlib import Path

import pytest

from lab import debian, traffic
from support.commands import CHECKOUT, VIPLINE
from support.waiting import eventually

ADDRESS, SERVERS = "192.168.1.80", "192.168.1.11, 192.168.1.12"
PAIR = {"node": "192.168.1.2", "remote": "192.168.1.3"}


@pytest.fixture(scope="module")
def keepalived():
    return debian.command(debian.unpacked("bookworm", "keepalived"), "usr/sbin/keepalived")


def test_the_address_goes_to_the_host_that_can_serve(keepalived, lab):
    lab.sh("ip link add switch up type bridge", "outside")
    for host, address in (PAIR | {"pod-a": "192.168.1.11", "pod-b": "192.168.1.12", "client": "192.168.1.100"}).items():
        lab.sh(f"ip link add {host} up master switch type veth peer name lan netns {lab.name(host)}", "outside")
        lab.sh(f"ip link set lan up; ip address add {address}/24 dev lan; sysctl -w net.ipv4.ip_forward=1", host)
    # keepalived runs no script that anybody but root could have changed.
    directory = Path(lab.enter_context(tempfile.TemporaryDirectory()))
    (directory / "vipline").write_text(f'#!/bin/sh\nexec {shlex.join([sys.executable, "-m", "vipline"])} "$@"\n')
    (directory / "vipline").chmod(0o755)
    text = (CHECKOUT / "examples/keepalived.conf").read_text()
    (directory / "conf").write_text(text.replace("eth0", "lan").replace("/usr/local/bin", str(directory)))

    def start_proxy(host):
        return lab.spawn(*VIPLINE, "run", "-f", CHECKOUT / "examples/lan.yaml", "--masquerade-all", host=host)

    proxies = {host: start_proxy(host) for host in PAIR}
    for host in PAIR:
        pid_files = f"--pid={directory}/{host}.pid", f"--vrrp_pid={directory}/{host}-vrrp.pid"
        daemon = lab.spawn(
            *keepalived, "--dont-fork", "--vrrp", "--no-syslog", f"--use-file={directory}/conf", *pid_files, host=host
        )
        lab.callback(lambda it=daemon: (it.terminate(), it.wait(10)))

    def serving():
        """The host that a server sees a new connection come from."""
        with contextlib.suppress(OSError), traffic.dial(lab, "client", ADDRESS, 80, "tcp") as sock:
            peer = traffic.exchange([sock], 0.5)[0].peer
            return next((host for host, address in PAIR.items() if address == peer), None)

    def moves_from(host):
        (other,) = PAIR.keys() - {host}
        eventually(serving, other, seconds=40)
        return other

    eventually(lambda: serving() in PAIR, seconds=40)
    first, flow = serving(), lab.flow(ADDRESS, protocol="tcp")
    server = flow()
    proxies[first].kill()
    second = moves_from(first)
    assert (flow(), lab.reached(ADDRESS)) == ("refused", {server})

    start_proxy(first)
    lab.sh(f"ip link set {second} down", "outside")
    moves_from(second)
    lab.sh(f"ip link set {second} up", "outside")

    cut = f"table ip cut {{ chain out {{ type filter hook postrouting priority 0; ip daddr {{ {SERVERS} }} drop; }}; }}"
    lab.sh("nft -f -", first, cut)
    moves_from(first)
