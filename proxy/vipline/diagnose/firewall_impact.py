"""Service traffic that passes the node's firewall now, and would not in the mode that `preflight` is asked about."""

import dataclasses
import re

from vipline.backend import AnyBackend, TrafficPath
from vipline.config.settings import Settings
from vipline.diagnose.doctor.context import Context
from vipline.diagnose.doctor.firewall import DroppedConnection, dropped_connections
from vipline.diagnose.doctor.rules.ownership import installed_ownership
from vipline.kernel import netns
from vipline.kernel.netlink import NETLINK_ROUTE, Netlink
from vipline.kernel.routing import Router
from vipline.tracker import Tracker

# With KUBE-FORWARD, these filter chains of kube-proxy's iptables and IPVS modes accept traffic past a drop policy.
_KUBE_PROXY_INPUT_ACCEPTS = "KUBE-NODEPORTS", "KUBE-NODE-PORT"


def newly_dropped(settings: Settings, backend: AnyBackend, tracker: Tracker, path_now: TrafficPath) -> list[str]:
    """One error for each firewall chain that only the present proxy's ACCEPT rules get traffic past."""
    if backend.footprint is None or backend.footprint.accepting_chains:
        return []
    ownership = installed_ownership(settings)
    accepting = ownership.accepting_chains.union(_KUBE_PROXY_INPUT_ACCEPTS)
    unread = re.compile(f"(?!({'|'.join(_KUBE_PROXY_INPUT_ACCEPTS)})$){ownership.unread_chains.pattern}")
    with netns.inside(settings.netns), Netlink(NETLINK_ROUTE) as netlink:
        now = Context(dataclasses.replace(settings, netns=""), path_now, tracker, None, Router(netlink), True)
        now.ownership = ownership._replace(accepting_chains=accepting, unread_chains=unread)
        dropped_now = {dropped.text for dropped in dropped_connections(now)}
        after = dataclasses.replace(now, path=backend.traffic_path())
        after.ownership = now.ownership
        for table in after.foreign_tables.tables:
            for name in accepting.intersection(table.chains):
                table.chains[name] = []
        by_chain: dict[str, DroppedConnection] = {}
        for dropped in dropped_connections(after):
            if dropped.text not in dropped_now:
                by_chain.setdefault(dropped.chain, dropped)
    return [
        f"{chain} would drop {dropped.text}, since {settings.mode} mode does not open firewalls. "
        f"Use --proxy-mode iptables, or first run: {dropped.accept_command}"
        for chain, dropped in by_chain.items()
    ]
