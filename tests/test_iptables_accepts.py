"""Where the jump to our ACCEPT rules goes among other programs' rules."""

import pytest

from vipline_backends.iptables.accepts import position

CHAINS = {"FIREWALL": ["-p tcp -j ACCEPT", "-j DROP"], "ALLOW-LIST": ["-s 10.0.0.0/8 -j RETURN", "-j DROP"]}


@pytest.mark.parametrize(
    ("rules", "count"),
    [
        ([], 0),
        (["-i eth0 -j DROP", "-j VIPLINE-FORWARD"], 0),
        (["-j KUBE-ROUTER-FORWARD", "-j ufw-before-forward", "-j FORWARD_ZONES"], 1),
        (["-j DOCKER-USER", "-i eth0 -j DROP", "-j cali-FORWARD", "-j ACCEPT"], 3),
        (["-j REJECT --reject-with icmp-host-prohibited", "-j POLICY"], 0),
        (["-j POLICY", "[reject]", "-j LATER"], 1),
        (["-j POLICY", "-j FIREWALL", "-j LATER"], 1),
        (["-o pod0 -j FIREWALL"], 1),
        (["-j ALLOW-LIST"], 1),
    ],
)
def test_it_follows_policy_engines_and_precedes_a_catch_all(rules, count):
    assert position(rules, lambda name: CHAINS.get(name, [])) == count
