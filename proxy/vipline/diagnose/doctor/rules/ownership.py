"""Which tables and chains are a proxy's. `diff` checks ours, and kube-proxy's are a finding whatever they hold."""

import contextlib
import re
from collections.abc import Iterable
from typing import NamedTuple

from vipline.backend import Footprint, backend_names, load_backend
from vipline.config.settings import Settings

_KUBE_PROXY = Footprint(nftables_tables=["kube-proxy"], accepting_chains=["KUBE-FORWARD"])
_KUBE_PROXY_CHAINS = (
    "KUBE-(SERVICES|EXTERNAL-SERVICES|NODEPORTS|NODE-PORT|LOAD-BALANCER|POSTROUTING|MARK-MASQ|FORWARD"
    "|PROXY-FIREWALL|SOURCE-RANGES-FIREWALL|IPVS-.*|(SVC|SVL|EXT|FW|SEP|XLB)-.*)"
)


class Ownership(NamedTuple):
    tables: frozenset[str]
    # Matches the whole name of each chain that is left unread.
    unread_chains: re.Pattern[str]
    accepting_chains: frozenset[str]
    routing_protocols: frozenset[int]
    # How the names of vipline's chains start.
    chain_prefixes: tuple[str, ...]

    @classmethod
    def of(cls, footprints: Iterable[Footprint]) -> "Ownership":
        known = [_KUBE_PROXY, *footprints]
        accepting = frozenset(name for footprint in known for name in footprint.accepting_chains)
        owned = [
            _KUBE_PROXY_CHAINS,
            *(f"{re.escape(prefix)}.*" for footprint in known for prefix in footprint.chain_prefixes),
        ]
        return cls(
            frozenset(name for footprint in known for name in footprint.nftables_tables),
            re.compile(f"(?!({'|'.join(map(re.escape, accepting))})$)({'|'.join(owned)})"),
            accepting,
            frozenset(number for footprint in known for number in footprint.routing_protocols),
            tuple(prefix for footprint in known for prefix in footprint.chain_prefixes),
        )


def installed_ownership(settings: Settings) -> Ownership:
    footprints = []
    for mode in backend_names():
        with contextlib.suppress(Exception, SystemExit):  # The check for stale rules reports a broken plug-in.
            footprints.append(load_backend(mode, settings).footprint)
    return Ownership.of(filter(None, footprints))
