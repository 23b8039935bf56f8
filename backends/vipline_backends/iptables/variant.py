"""Which of the two variants of iptables this host uses."""

import os
from collections.abc import Mapping

from vipline.addresses import FAMILIES, Family
from vipline.kernel.nftables.messages import Nftables, Table
from vipline_backends.iptables.legacy.programs import find
from vipline_backends.iptables.legacy.raw import chain_names
from vipline_backends.iptables.legacy.tables import LegacyTables
from vipline_backends.iptables.nft.tables import NftTables
from vipline_backends.iptables.tables import Variant

VARIANTS: Mapping[str, type[Variant]] = {"nft": NftTables, "legacy": LegacyTables}
# The kubelet makes these chains in the mangle table of the variant that the host uses.
_HINTS = ("KUBE-IPTABLES-HINT", "KUBE-KUBELET-CANARY")


def _nft_has_hint(family: Family) -> bool:
    with Nftables() as nftables:
        return nftables.is_supported() and any(nftables.chain(Table(family, "mangle"), hint) for hint in _HINTS)


def _legacy_has_hint(family: Family) -> bool:
    return any(name in _HINTS for name in chain_names(family, "mangle"))


def choose_variant(setting: str) -> tuple[str, str]:
    """The variant, and the reason for it. Our own rules are ignored, or a wrong choice would persist."""
    if setting != "auto":
        return setting, "--iptables-variant says so"
    for variant, has_hint in ("nft", _nft_has_hint), ("legacy", _legacy_has_hint):
        if any(map(has_hint, FAMILIES)):
            return variant, "the kubelet's hint chain is there"
    is_legacy = "legacy" in os.path.realpath(find("iptables") or "iptables")
    return "legacy" if is_legacy else "nft", "there is no hint from a kubelet, and `iptables` is this one"
