"""Naming the firewall chains that may drop Service traffic, in a mode that does not open the firewall."""

import logging
from collections.abc import Iterator

from vipline.addresses import FAMILIES
from vipline.backend import AnyBackend
from vipline.kernel import xtables
from vipline.kernel.netlink import text_of
from vipline.kernel.nftables import messages
from vipline.kernel.nftables.expressions import VERDICT_CODES

log = logging.getLogger(__name__)

_HOOKS = "input", "forward"


def warn_of_drop_policies(backend: AnyBackend) -> None:
    """Call it in the network namespace that the backend programs."""
    if backend.footprint is None or backend.footprint.accepting_chains:
        return
    try:
        chains = [*_nftables_chains(), *_legacy_chains()]
    except OSError as error:
        log.warning("cannot check whether a firewall's policy drops Service traffic: %s", error)
        return
    for chain in chains:
        log.warning(
            "%s has the policy drop, and %s mode does not open firewalls: node ports and load balancers' health checks "
            "fail unless that chain accepts them. `vipline doctor` checks this, and gives the rule to add",
            chain,
            backend.settings.mode,
        )


def _nftables_chains() -> Iterator[str]:
    with messages.Nftables() as nftables:
        for family in ("ip", "ip6", "inet") if nftables.is_supported() else ():
            for chain in nftables.dump_family(messages.NFT_MSG_GETCHAIN, messages.NFPROTO_BY_NAME[family]):
                drops = chain.get(messages.NFTA_CHAIN_POLICY) == VERDICT_CODES["drop"].to_bytes(4)
                if drops and messages.hook_of(chain)[0] in _HOOKS:
                    table_name = text_of(chain[messages.NFTA_TABLE_NAME])
                    yield f"chain {text_of(chain[messages.NFTA_CHAIN_NAME])} of table {family} {table_name}"


def _legacy_chains() -> Iterator[str]:
    for family in FAMILIES:
        table = xtables.fetch(family, "filter")
        for hook in _HOOKS:
            if xtables.has_drop_policy(table, messages.HOOKS.index(hook)):
                yield f"chain {hook.upper()} of iptables-legacy's IPv{family} filter table"
