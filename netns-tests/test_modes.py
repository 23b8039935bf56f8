"""Changing mode, and cleaning up."""

import pytest

from lab.hammer import hammering
from lab.network import V4
from lab.proxy import IPTABLES_LEGACY, IPTABLES_NFT, IPVS, NFTABLES, USERSPACE
from support.manifests import serving

WEB = serving("web", "10.96.0.1", [V4.r, V4.s])
FOREIGN = """
nft add table ip firewall
for iptables in iptables-nft iptables-legacy ip6tables-nft ip6tables-legacy; do
    printf '%s\n' '*mangle' ':KUBE-KUBELET-CANARY -' COMMIT \
        '*nat' ':KUBE-ROUTER-SNAT -' '-A POSTROUTING -j KUBE-ROUTER-SNAT' \
        '-A PREROUTING -p gre' '-A OUTPUT -p gre' COMMIT \
        '*filter' ':KUBE-FIREWALL -' '-A INPUT -j KUBE-FIREWALL' \
        '-A FORWARD -p gre' '-A OUTPUT -p gre' COMMIT | $iptables-restore
done
if [ -e /proc/net/ip_vs ]; then ipvsadm -A -t 10.96.0.200:80; ipvsadm -A -f 7; fi
"""


def test_cleanup_removes_all_that_is_ours_and_nothing_else(lab, mode):
    proxy = lab.proxy(mode)
    proxy.command("diff")  # loads the modules
    lab.sh(FOREIGN)
    before = lab.kernel_state()
    proxy.start().serve(*WEB)
    proxy.kill()
    assert lab.kernel_state() != before
    assert proxy.command("cleanup").returncode == 0
    assert lab.kernel_state() == before


@pytest.mark.modes(IPTABLES_NFT, IPTABLES_LEGACY, IPVS)
def test_changing_mode_fails_no_new_connection_and_leaves_nothing(lab, mode):
    first, second = lab.proxy(NFTABLES).start(), lab.proxy(mode)
    first.serve(*WEB)
    flow = lab.flow("10.96.0.1", 80, "tcp")
    before = flow()
    first.stop()
    with hammering(lab, "10.96.0.1") as seen:
        second.start()
    assert "table ip vipline {" not in lab.kernel_state()
    assert seen == {V4.r, V4.s}
    second.stop()
    first.start()
    assert not [word for word in ("VIPLINE-", "vipline-ipvs", "proto 118", "flag-3") if word in lab.kernel_state()]
    assert lab.reached("10.96.0.1") == {V4.r, V4.s}
    assert flow() == before


@pytest.mark.modes(NFTABLES)
def test_the_steering_of_a_killed_relay_is_removed(lab, mode):
    relay = lab.proxy(USERSPACE).start()
    relay.serve(*WEB)
    relay.kill()
    lab.proxy(mode).start()
    assert "169.254.86.76" not in lab.kernel_state()
    assert lab.reached("10.96.0.1") == {V4.r, V4.s}
