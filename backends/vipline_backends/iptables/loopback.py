"""route_localnet, which node ports on localhost need, and the rule without which it must never be on.

With that sysctl on, the kernel routes a neighbour's packets to 127.0.0.1. The guard rule drops them.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from vipline.kernel.sysctl import is_sysctl_writable, read_sysctl, set_sysctl
from vipline_backends.iptables.plan import ROUTE_LOCALNET, FamilyPlan, Rewrite
from vipline_backends.iptables.syntax import DIRECT_LOOPBACK_GUARD, FILTER, INPUT, LOOPBACK_GUARD, ChainId, Chains
from vipline_backends.iptables.tables import Variant

# The kubelet and kube-proxy keep the same rule in this chain, with a comment.
KUBELETS_GUARD = ChainId(FILTER, "KUBE-FIREWALL")
_HOOK = ChainId(FILTER, "INPUT")
_COMMENT = re.compile(r'-m comment --comment (?:"[^"]*"|\S+) ')


class RouteLocalnet(NamedTuple):
    """The state of the sysctl. The defaults are for a plan that is made without a host, as by `render`."""

    is_on: bool = False
    is_writable: bool = True

    def after_plan(self, *, is_desired: bool, was_desired: bool) -> "RouteLocalnet":
        """Turn route_localnet off only if our own rules had needed it. If another program set it, it stays on."""
        return self._replace(is_on=is_desired) if self.is_writable and (is_desired or was_desired) else self


def is_on() -> bool:
    return bool(read_sysctl(ROUTE_LOCALNET))


def read_route_localnet() -> RouteLocalnet:
    return RouteLocalnet(is_on(), is_sysctl_writable(ROUTE_LOCALNET))


def turn_on() -> None:
    set_sysctl(ROUTE_LOCALNET, 1)


def turn_off() -> bool:
    """Turn the sysctl off for good. It is not restored at exit like our other sysctls, as the guard will be gone."""
    return set_sysctl(ROUTE_LOCALNET, 0, is_final=True)


def is_guarded(tables: Variant, guards: Iterable[ChainId]) -> bool:
    """Whether one of these chains holds the guard rule, and INPUT sends every packet there."""
    chains = set(guards).intersection(tables.chains(4))
    actual = tables.read(4, chains.__contains__).chains if chains else {}

    def has(chain: ChainId, rule: str) -> bool:
        return rule in (_COMMENT.sub("", listed) for listed in actual.get(chain, ()))

    return any(has(_HOOK, f"-j {chain.name}") and has(chain, LOOPBACK_GUARD) for chain in chains)


def add_guard(tables: Variant, *, alone: bool = False) -> None:
    """Add the guard rule without a sync. With `alone`, it replaces the other rules of its chain."""
    actual = tables.read(4, INPUT.__eq__).chains
    old = actual.get(INPUT)
    others = () if alone else tuple(rule for rule in old or () if rule != LOOPBACK_GUARD)
    rewrites = {
        INPUT: Rewrite(old, (LOOPBACK_GUARD, *others)),
        _HOOK: Rewrite(actual.get(_HOOK), (f"-j {INPUT.name}",)),
    }
    tables.write(FamilyPlan(4, {chain: rewrite for chain, rewrite in rewrites.items() if rewrite.old != rewrite.new}))


def add_direct_guard(tables: Variant, actual: Chains) -> bool:
    """Replace a flushed guard with one in the built-in chain, which pins none of our chains. True if it did so."""
    hooks = actual.get(_HOOK, ())
    is_in_place = f"-j {INPUT.name}" in hooks and LOOPBACK_GUARD in actual.get(INPUT, ())
    if is_in_place or DIRECT_LOOPBACK_GUARD in hooks or INPUT not in actual:
        return False
    tables.write(FamilyPlan(4, {_HOOK: Rewrite(None, (DIRECT_LOOPBACK_GUARD,))}))
    return True
