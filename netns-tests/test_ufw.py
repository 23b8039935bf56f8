"""Beside Debian's own ufw, through its start, reload and stop."""

import shutil

import pytest

from lab import debian
from lab.doctor import findings, mend
from lab.network import V4, V6
from lab.proxy import IPTABLES_NFT, NFTABLES
from support.manifests import serving
from support.waiting import eventually

SERVICES = [
    *serving("four", "10.96.0.1", [V4.r], node_port=30080, protocols=["TCP"]),
    *serving("six", "fd00:96::1", [V6.r], node_port=30080, protocols=["TCP"]),
]
SERVED = [{V4.r}, {V6.r}] * 2
_PERMISSIVE = {"DEFAULT_INPUT_POLICY": "ACCEPT", "DEFAULT_FORWARD_POLICY": "ACCEPT"}


@pytest.fixture(scope="module")
def root():
    return debian.unpacked("bookworm", "ufw")


def configured(lab, root, **settings):
    """Returns a function that runs a verb of ufw's service on the node. The files are as its package sets them up."""
    data = lab.directory / "ufw"
    shutil.copytree(root / "usr/share/ufw/iptables", data / "etc/ufw")
    (data / "etc/ufw/ufw.conf").write_text("ENABLED=yes\n")
    (data / "etc/default").mkdir()
    # Its sysctls are left out, since not all that it may set belong to a network namespace.
    lines = "".join(f"{name}={value}\n" for name, value in (settings | {"IPT_SYSCTL": ""}).items())
    (data / "etc/default/ufw").write_text((root / "etc/default/ufw").read_text() + lines)
    (data / "lib").symlink_to(root / "lib")
    return lambda verb: lab.sh(f"{root}/lib/ufw/ufw-init --rootdir {data} --datadir {data} {verb}")


def node_ports(lab):
    return [lab.reached(at.node, 30080, origin="outside", times=2) for at in (V4, V6)]


def reached(lab):
    return [*(lab.reached(at.cluster + "1", times=2) for at in (V4, V6)), *node_ports(lab)]


def its_rules(lab):
    return [
        line for line in lab.sh("iptables-save -t filter; ip6tables-save -t filter").splitlines() if "-A ufw" in line
    ]


def test_services_and_open_connections_are_served_throughout(root, lab, mode):
    ufw, proxy = configured(lab, root, **_PERMISSIVE), lab.proxy(mode).start()
    proxy.serve(*SERVICES)
    connection = lab.flow("10.96.0.1", protocol="tcp")
    for verb in "start", "force-reload", "stop":
        ufw(verb)
        assert (reached(lab), connection()) == (SERVED, V4.r)
    assert "another program changed our rules" not in proxy.log()


@pytest.mark.modes(IPTABLES_NFT)
@pytest.mark.parametrize("flushes", ["no", "yes"])
def test_iptables_mode_gets_node_ports_past_its_policies_of_drop_and_leaves_its_rules(root, lab, mode, flushes):
    ufw, proxy = configured(lab, root, MANAGE_BUILTINS=flushes), lab.proxy(mode).start()
    proxy.serve(*SERVICES)
    for verb in "stop", "start", "force-reload":
        with proxy.paused():  # A repair waits for a script, but a loaded machine can make one outlast the wait.
            ufw(verb)
        eventually(lambda: node_ports(lab), SERVED[:2])
        eventually(proxy.agrees)
    theirs = its_rules(lab)
    proxy.stop()
    assert proxy.command("cleanup").returncode == 0
    assert its_rules(lab) == theirs != []


@pytest.mark.modes(NFTABLES)
def test_doctor_finds_its_policy_of_drop_and_the_fix_works(root, lab, mode):
    proxy = lab.proxy(mode).start()
    proxy.serve(*SERVICES[:2])
    configured(lab, root)("start")
    assert V4.r not in lab.reached("10.96.0.1", times=1)
    mend(proxy, findings(proxy)["firewall"])
    assert lab.reached("10.96.0.1", times=2) == node_ports(lab)[0] == {V4.r}
