"""The body of /configz, which shows kube-proxy's internal structure and not its file's."""

from typing import Any

from vipline.config.load import as_configuration
from vipline.config.settings import Settings
from vipline.config.values import format_duration

_NAMES = {"iptables": "IPTables", "ipvs": "IPVS", "nftables": "NFTables", "qps": "QPS", "oomScoreAdj": "OOMScoreAdj"}
_MOVED = {"apiVersion", "kind", "syncPeriod", "minSyncPeriod", "masqueradeAll", "clusterCIDR"}


def _capitalized(section: dict[str, Any]) -> dict[str, Any]:
    def rename(name: str) -> str:
        return _NAMES.get(name) or (
            name[:3].upper() + name[3:] if name[:3] in ("tcp", "udp") else name[0].upper() + name[1:]
        )

    return {
        rename(name): _capitalized(value) if isinstance(value, dict) and name != "logging" else value
        for name, value in section.items()
        if name not in _MOVED
    }


def configz(settings: Settings) -> dict[str, Any]:
    shown = _capitalized(as_configuration(settings))
    shown["HostnameOverride"] = settings.node_name
    shown["SyncPeriod"], shown["MinSyncPeriod"] = map(format_duration, (settings.sync_period, settings.min_sync_period))
    shown["DetectLocal"]["ClusterCIDRs"] = list(map(str, settings.cluster_cidrs)) or None
    shown["Linux"] = {name: shown.pop(name) for name in ("Conntrack", "OOMScoreAdj")}
    shown["Linux"]["MasqueradeAll"] = settings.masquerade_all
    return {"kubeproxy.config.k8s.io": shown}
