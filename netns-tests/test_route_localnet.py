"""Node ports on localhost need route_localnet, which must never let a neighbour reach what listens on loopback."""

import os
import subprocess

import pytest

from lab.network import V4
from lab.others import leave_kube_proxy_rules
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, NFTABLES, Mode
from lab.traffic import dial, exchange
from support.commands import VIPLINE
from support.manifests import serving
from support.waiting import eventually

pytestmark = pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY)
SYSCTL = "ipv4/conf/all/route_localnet"
ONCE, NO_LOCALHOST = ("run", "--once"), "--iptables-localhost-nodeports=false"
# A container's /proc/sys is read-only unless it is privileged.
READ_ONLY = "unshare", "--mount", "sh", "-c", 'mount --bind -o ro /proc/sys /proc/sys && exec "$@"', "sh"


@pytest.fixture
def lab(lab):
    """The host outside sends its packets for 127.0.0.1 to the node."""
    lab.sysctl(SYSCTL, 0)
    lab.sysctl(SYSCTL, 1, "outside")
    lab.sh("ip address flush dev lo", "outside")
    return lab


def state(lab):
    with dial(lab, "outside", "127.0.0.1", 8080, "tcp") as sock:
        is_open = exchange([sock], seconds=0.2)[0].who == "127.0.0.1"
    return "open" if is_open else "guarded" if lab.sysctl(SYSCTL) == "1" else "off"


def run(lab, mode, *words, prefix=()):
    proxy = lab.proxy(mode)
    command = [*prefix, *VIPLINE, *words, "-f", proxy.manifests, *proxy.flags]
    return subprocess.run(command, env=proxy.environment, capture_output=True, text=True, check=False)


def after(lab, mode, *words, prefix=()):
    result = run(lab, mode, *words, prefix=prefix)
    assert result.returncode == 0, result.stderr
    return state(lab)


def test_it_comes_with_the_first_sync_and_is_set_again_if_somebody_turns_it_off(lab, mode):
    proxy = lab.proxy(mode)
    os.mkfifo(lab.directory / "silent")
    proxy.launch(["-f", lab.directory / "silent"])
    eventually(lambda: lab.status("127.0.0.1", 10256, "/livez"), 200)
    assert state(lab) == "off"
    proxy.stop()
    proxy.start().serve(*serving("web", "10.96.0.1", [V4.r], node_port=30080))
    assert (lab.reached("127.0.0.1", 30080, origin="node"), state(lab)) == ({V4.r}, "guarded")
    with proxy.paused():
        lab.sysctl(SYSCTL, 0)
        assert proxy.command("diff").stdout.split("\n")[1] == "+ sysctl -w net.ipv4.conf.all.route_localnet=1"
    eventually(lambda: state(lab), "guarded")


def test_whatever_starts_next_leaves_it_guarded_or_off(lab, mode):
    other = Mode("iptables", "legacy" if mode.variant == "nft" else "nft")
    assert after(lab, mode, "run", "--init-only") == "guarded"
    assert after(lab, mode, *ONCE) == "guarded"
    assert "- sysctl -w" in run(lab, mode, "diff", NO_LOCALHOST).stdout
    assert after(lab, mode, *ONCE, NO_LOCALHOST) == "off"
    assert after(lab, mode, *ONCE) == "guarded"
    assert after(lab, other, *ONCE, NO_LOCALHOST) == "guarded"
    assert after(lab, NFTABLES, *ONCE) == "off"
    assert after(lab, mode, "run", "--init-only") == "guarded"
    proxy = lab.proxy(mode, "--cleanup-on-exit").start()
    proxy.stop()
    assert (state(lab), "VIPLINE" in lab.kernel_state()) == ("off", False)


def test_what_somebody_else_turned_on_is_guarded_and_stays_on(lab, mode):
    lab.sysctl(SYSCTL, 1)
    eventually(lambda: state(lab), "open")
    assert [after(lab, mode, *ONCE, NO_LOCALHOST) for _ in range(2)] == ["guarded"] * 2


@pytest.mark.parametrize(("has_guard", "desired"), [(True, "guarded"), (False, "off")])
def test_it_outlives_kube_proxy_only_behind_the_kubelets_guard(lab, mode, has_guard, desired):
    leave_kube_proxy_rules(lab, mode.variant, {"10.96.0.1": [V4.r]}, guard=has_guard)
    lab.sysctl(SYSCTL, 1)
    assert after(lab, NFTABLES, *ONCE) == desired


def test_a_read_only_sysctl_is_a_warning_and_keeps_its_guard(lab, mode):
    result = run(lab, mode, *ONCE, prefix=READ_ONLY)
    assert (result.returncode, result.stderr.count("cannot set net.ipv4.conf.all.route_localnet=1")) == (0, 1)
    assert after(lab, mode, "diff", prefix=READ_ONLY) == "off"
    lab.sysctl(SYSCTL, 1)
    assert after(lab, mode, *ONCE, NO_LOCALHOST, prefix=READ_ONLY) == "guarded"
    assert after(lab, mode, "cleanup", prefix=READ_ONLY) == "guarded"
    assert "VIPLINE-SERVICES" not in lab.kernel_state()
    assert (after(lab, mode, "cleanup"), "VIPLINE" in lab.kernel_state()) == ("off", False)
