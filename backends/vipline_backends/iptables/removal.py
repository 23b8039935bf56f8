"""Removing our chains, or kube-proxy's, with the jumps to them."""

import contextlib
import logging
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from vipline.addresses import FAMILIES, Family
from vipline.errors import ViplineError
from vipline_backends.iptables import loopback
from vipline_backends.iptables.fixed import MARK_CHAIN_WAS_FOUND, NAT_SERVICES, POSTROUTING
from vipline_backends.iptables.plan import FamilyPlan, Rewrite
from vipline_backends.iptables.syntax import (
    ENTRY_CHAIN,
    ENTRY_RULES,
    INPUT,
    MARK_CHAIN,
    NAT,
    ChainId,
    is_ours,
    set_mark,
)
from vipline_backends.iptables.tables import Selector, Variant
from vipline_backends.iptables.variant import VARIANTS

log = logging.getLogger(__name__)

# Chains of kube-proxy's iptables and IPVS modes. KUBE-FIREWALL is the kubelet's too, and KUBE-MARK-MASQ is shared.
_KUBE_PROXY_CHAIN = re.compile(
    "KUBE-(SERVICES|EXTERNAL-SERVICES|POSTROUTING|FORWARD|NODEPORTS|NODE-PORT|LOAD-BALANCER|PROXY-FIREWALL"
    "|PROXY-CANARY|SOURCE-RANGES-FIREWALL|IPVS-FILTER|IPVS-OUT-FILTER|(SVC|SVL|EXT|FW|SEP|XLB)-[A-Z2-7]{16})"
)


def _is_kube_proxys(name: str) -> bool:
    return _KUBE_PROXY_CHAIN.fullmatch(name) is not None


class Owner(NamedTuple):
    name: str
    owns_name: Callable[[str], bool]
    # This chain masquerades what KUBE-MARK-MASQ has marked.
    masquerade_chain: ChainId


VIPLINE = Owner("vipline", is_ours, POSTROUTING)
KUBE_PROXY = Owner("kube-proxy", _is_kube_proxys, ChainId(NAT, "KUBE-POSTROUTING"))


class _OwnedChains(NamedTuple):
    """The owner's chains in one variant and family."""

    tables: Variant
    family: Family
    chains: set[ChainId]


@contextlib.contextmanager
def _opened() -> Iterator[list[Variant]]:
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(contextlib.closing(kind())) for kind in VARIANTS.values()]


class Remover:
    """Removes one owner's chains from the given variants. `successor` is `Backend.successor`."""

    def __init__(self, owner: Owner, variants: Sequence[str], successor: str, masquerade_mark: int) -> None:
        self._owner = owner
        self._variants = variants
        self._successor = successor
        self._mark = masquerade_mark
        self._spares_guard = False

    def describe(self) -> list[str]:
        with _opened() as variants:
            return [
                f"{self._owner.name}'s {len(chains):,} IPv{family} chain{'s' * (len(chains) > 1)}"
                f" in iptables-{tables.variant}, such as {_example_name(chains)}"
                for tables, family, chains in self._find(variants)
            ]

    def remove(self) -> None:
        """Unhook the chains everywhere first, since deleting them is slow. One failure does not stop the rest."""
        with _opened() as variants:
            # Protect loopback before our guard rule goes. kube-proxy's guard stays, so that check can come last.
            if self._owner is VIPLINE:
                self._protect_loopback(variants, self._find(variants))
            failures: list[Exception] = []
            for tables, family in self._variants_and_families(variants):
                with _collecting_errors(failures):
                    # Every built-in chain's jump to KUBE-SERVICES is kube-proxy's, even while we have that chain.
                    tables.unhook(family, self._selector(family, owns_entry_chain=self._owner is KUBE_PROXY))
            owned_chains = self._find(variants)
            for owned in owned_chains:
                with _collecting_errors(failures):
                    self._delete(owned)
            if self._owner is KUBE_PROXY:
                self._protect_loopback(variants, owned_chains)
            if failures:
                raise failures[0]

    def _variants_and_families(self, variants: list[Variant]) -> list[tuple[Variant, Family]]:
        return [(tables, family) for tables in variants if tables.variant in self._variants for family in FAMILIES]

    def _find(self, variants: list[Variant]) -> list[_OwnedChains]:
        owned_chains = []
        for tables, family in self._variants_and_families(variants):
            listed = tables.chains(family)
            chains = {chain for chain in listed if self._owner.owns_name(chain.name)} - {ENTRY_CHAIN}
            if ENTRY_CHAIN in listed and self._entry_chain_owner(tables, family, listed) is self._owner:
                chains.add(ENTRY_CHAIN)
            if chains:
                owned_chains.append(_OwnedChains(tables, family, chains))
        return owned_chains

    def _entry_chain_owner(self, tables: Variant, family: Family, listed: Collection[ChainId]) -> Owner:
        """A removal of kube-proxy's rules can only empty the chain while ours jump to it. It then goes with ours."""
        if NAT_SERVICES not in listed:
            return KUBE_PROXY
        rules = tables.read(family, ENTRY_CHAIN.__eq__).chains.get(ENTRY_CHAIN)
        is_abandoned = not rules and self._successor != KUBE_PROXY.name
        return VIPLINE if rules == ENTRY_RULES or is_abandoned else KUBE_PROXY

    def _protect_loopback(self, variants: list[Variant], owned_chains: list[_OwnedChains]) -> None:
        """route_localnet may stay on only if some guard stays too. Whoever has one may be relying on the sysctl."""
        first = next((owned.tables for owned in owned_chains if owned.family == 4), None)
        if first is None or not loopback.is_on():
            return
        for tables in variants:
            keeps_ours = self._owner is not VIPLINE or tables.variant not in self._variants
            if loopback.is_guarded(tables, [loopback.KUBELETS_GUARD, *[INPUT] * keeps_ours]):
                return
        if not loopback.turn_off() and self._owner is VIPLINE:
            log.warning("chain %s stays, to block other hosts from 127.0.0.0/8 while route_localnet is on", INPUT.name)
            loopback.add_guard(first, alone=True)
            self._spares_guard = True

    def _selector(self, family: Family, *, owns_entry_chain: bool) -> Selector:
        def is_selected(chain: ChainId) -> bool:
            if chain == ENTRY_CHAIN:
                return owns_entry_chain
            return self._owner.owns_name(chain.name) and not (self._spares_guard and family == 4 and chain == INPUT)

        return is_selected

    def _delete(self, owned: _OwnedChains) -> None:
        tables, family, chains = owned
        tables.delete(
            family, self._selector(family, owns_entry_chain=ENTRY_CHAIN in chains), with_hooks=not self._successor
        )
        if self._owner.masquerade_chain not in chains:
            return
        if self._successor not in ("", KUBE_PROXY.name):
            self._hand_over_mark_chain(owned)
        elif not self._successor and self._owner is VIPLINE and MARK_CHAIN_WAS_FOUND not in chains:
            # We made KUBE-MARK-MASQ, and no proxy follows us. It goes unless another program's rule jumps to it.
            actual = tables.read(family, MARK_CHAIN.__eq__)
            if actual.chains.keys() == {MARK_CHAIN} and not actual.pinned:
                tables.delete(family, MARK_CHAIN.__eq__, with_hooks=True)

    def _hand_over_mark_chain(self, owned: _OwnedChains) -> None:
        """Make KUBE-MARK-MASQ set our masquerade bit, which may differ from the last proxy's."""
        old = owned.tables.read(owned.family, MARK_CHAIN.__eq__).chains.get(MARK_CHAIN)
        new = (set_mark(self._mark),)
        if old != new:
            owned.tables.write(FamilyPlan(owned.family, {MARK_CHAIN: Rewrite(old, new)}))


def _example_name(chains: set[ChainId]) -> str:
    return min((chain.name for chain in chains), key=lambda name: (name.partition("-")[2] != "SERVICES", name))


@contextlib.contextmanager
def _collecting_errors(failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except (ViplineError, OSError) as error:
        failures.append(error)
