"""Every setting, after defaults and validation."""

from dataclasses import dataclass
from typing import Literal

from vipline.addresses import Network


@dataclass(frozen=True, kw_only=True)
class Settings:
    mode: str = "nftables"
    node_name: str = ""
    bind_address: str = "0.0.0.0"

    files: tuple[str, ...] = ()
    kubeconfig: str = ""
    master: str = ""
    watch_pods: bool = False

    once: bool = False
    dry_run: bool = False
    netns: str = ""
    cleanup_on_exit: bool = False
    sync_period: float = 30.0
    min_sync_period: float = 0.0

    cluster_cidrs: tuple[Network, ...] = ()
    detect_local_mode: Literal["ClusterCIDR", "NodeCIDR", "BridgeInterface", "InterfaceNamePrefix"] = (
        "ClusterCIDR"
    )
    pod_bridge_interface: str = ""
    pod_interface_name_prefix: str = ""
    node_port_addresses: tuple[Network, ...] | Literal["primary"] = ()
    masquerade_all: bool = False
    masquerade_bit: int = 14

    iptables_localhost_node_ports: bool = True
    iptables_variant: Literal["auto", "nft", "legacy"] = "auto"

    ipvs_scheduler: str = "rr"
    ipvs_strict_arp: bool = False
    ipvs_exclude_cidrs: tuple[Network, ...] = ()
    ipvs_tcp_timeout: float = 0.0
    ipvs_tcp_fin_timeout: float = 0.0
    ipvs_udp_timeout: float = 0.0
    ipvs_drain_timeout: float = 900.0

    userspace_max_connections: int = 16384
    userspace_max_udp_sessions: int = 16384
    userspace_udp_idle_timeout: float = 30.0
    userspace_drain_timeout: float = 0.5

    conntrack_max_per_core: int = 32768
    conntrack_min: int = 131072
    conntrack_tcp_be_liberal: bool = False
    conntrack_tcp_timeout_established: float = 86400.0
    conntrack_tcp_timeout_close_wait: float = 3600.0
    conntrack_udp_timeout: float = 0.0
    conntrack_udp_timeout_stream: float = 0.0
