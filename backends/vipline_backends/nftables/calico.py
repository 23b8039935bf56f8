"""Calico picks its own data plane by looking for kube-proxy's nftables table, which we remove in every mode."""

import logging

from vipline.kernel.nftables.messages import existing_tables

log = logging.getLogger(__name__)


def warn_if_calico_may_switch() -> None:
    """Its setting is in the API, where we may not read it. Only its table shows that it uses nftables now."""
    if existing_tables("calico"):
        log.warning(
            "Calico uses nftables on this node. If its nftablesMode is Auto, it may switch to iptables when it finds "
            "no table of kube-proxy's: set nftablesMode to Enabled in the FelixConfiguration"
        )
