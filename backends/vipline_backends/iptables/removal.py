"""Removing our chains, or kube-proxy's, with the jumps to them."""

import itertools
import re
from collections.abc import Callable, Collection, Iterable

from vipline.addresses import FAMILIES, Family
from vipline.kernel.sysctl import set_sysctl
from vipline_backends.iptables.fixed import MARTIAN_GUARD, ROUTE_LOCALNET
from vipline_backends.iptables.plan import FamilyPlan, Rewrite
from vipline_backends.iptables.programs import Programs
from vipline_backends.iptables.syntax import BUILT_IN, FILTER, MARK_MASQUERADE, NAT, PREFIX, ChainId, Chains, target_of
from vipline_backends.iptables.variant import legacy_tables, nft_chains
from vipline_backends.kit.nft import wire
from vipline_backends.kit.nft.objects import Table

VARIANTS = ("nft", "legacy")
_OUR_INPUT, _KUBELETS_GUARD = ChainId(FILTER, f"{PREFIX}INPUT"), ChainId(FILTER, "KUBE-FIREWALL")
# Of its iptables and IPVS modes. KUBE-FIREWALL is the kubelet's too, and other KUBE- chains are other programs'.
_KUBE_PROXY_CHAIN = re.compile(
    "KUBE-(SERVICES|EXTERNAL-SERVICES|POSTROUTING|FORWARD|NODEPORTS|NODE-PORT|LOAD-BALANCER|PROXY-FIREWALL"
    "|PROXY-CANARY|SOURCE-RANGES-FIREWALL|IPVS-FILTER|IPVS-OUT-FILTER|(SVC|SVL|EXT|FW|SEP|XLB)-[A-Z2-7]{16})"
)


def is_ours(name: str) -> bool:
    return name.startswith(PREFIX)


def is_kube_proxys(name: str) -> bool:
    return _KUBE_PROXY_CHAIN.fullmatch(name) is not None


def remove_chains(
    is_doomed: Callable[[str], bool], variants: Iterable[str] = VARIANTS, *, closes_loopback: bool = False
) -> None:
    for variant, family in itertools.product(variants, FAMILIES):
        if not (legacy_tables(family) if variant == "legacy" else any(is_doomed(it.name) for it in nft_chains(family))):
            continue
        programs = Programs(variant, family)
        held = programs.save()
        if closes_loopback and MARTIAN_GUARD in held.get(_OUR_INPUT, ()) and _KUBELETS_GUARD not in held:
            set_sysctl(ROUTE_LOCALNET, 0)
        if rewrites := _removal(held, is_doomed):
            programs.restore(FamilyPlan(family, rewrites).script())
            if variant == "nft":
                _remove_emptied_hooks(family, rewrites)


def _remove_emptied_hooks(family: Family, rewritten: Collection[ChainId]) -> None:
    """iptables-nft makes a table and a built-in chain for the first rule, and keeps them after the last."""
    drops = nft_chains(family)
    for table in {chain.table for chain in rewritten}:
        hooks = (it.name for it in rewritten if it.table == table and it.name in BUILT_IN and not drops.get(it))
        wire.delete_if_empty(Table(family, table), hooks)


def _removal(held: Chains, is_doomed: Callable[[str], bool]) -> dict[ChainId, Rewrite]:
    doomed = {chain for chain in held if is_doomed(chain.name)}
    rewrites: dict[ChainId, Rewrite] = {}
    still_used: set[ChainId] = set()
    for chain in held.keys() - doomed:
        targets = {rule: ChainId(chain.table, target_of(rule)) for rule in held[chain]}
        jumps = tuple(rule for rule in held[chain] if targets[rule] in doomed and chain.name in BUILT_IN)
        still_used.update(target for rule, target in targets.items() if rule not in jumps)
        if jumps:
            rewrites[chain] = Rewrite(jumps, None)
    for chain in doomed:
        if chain not in still_used or held[chain]:
            rewrites[chain] = Rewrite(held[chain], () if chain in still_used else None)
    shared = ChainId(NAT, MARK_MASQUERADE)
    has_other_owner = any(is_ours(chain.name) or is_kube_proxys(chain.name) for chain in held.keys() - doomed)
    if doomed and shared in held and shared not in still_used and not has_other_owner:
        rewrites[shared] = Rewrite(held[shared], None)
    return rewrites
