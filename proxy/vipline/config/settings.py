"""Every setting, declared once. Flags, file fields, help and the table in the docs all come from here."""

from dataclasses import dataclass, fields
from typing import Literal

from vipline.addresses import Network
from vipline.config import values as of
from vipline.config.option import Option, Spelling, setting
from vipline.config.values import BindAddress

_IPTABLES = ("iptables",)
_IPVS = ("ipvs",)
_NFTABLES = ("nftables",)
_DETECTORS = of.choice("ClusterCIDR", "NodeCIDR", "BridgeInterface", "InterfaceNamePrefix")


# fmt: off
@dataclass(frozen=True, kw_only=True)
class Settings:
    """After defaults and validation. Durations are seconds."""

    mode: str = setting(
        "nftables", of.TEXT._replace(metavar="MODE"), "nftables, iptables, ipvs, userspace, or a plug-in's name.",
        "--proxy-mode", "mode")
    node_name: str = setting(
        "", of.NODE_NAME, "This node's name, if it is not the host name.",
        "--hostname-override", "hostnameOverride")
    bind_address: str = setting(
        "0.0.0.0", of.ADDRESS, "Overrides the node's primary address. Nothing is bound to it.",
        "--bind-address", "bindAddress")
    config: str = setting(
        "", of.PATH, "A KubeProxyConfiguration file. Flags override it, and a change to it ends the process.",
        "--config")

    files: tuple[str, ...] = setting(
        (), of.PATHS, "Read manifests from this file, directory or -, instead of the API. Repeatable.",
        "--filename")
    recursive: bool = setting(
        False, of.BOOLEAN, "Read subdirectories too, except hidden ones and links.",
        "--recursive")
    kubeconfig: str = setting(
        "", of.PATH, "Where the API server is, and how to log in. The default is the Pod's service account.",
        "--kubeconfig", "clientConnection.kubeconfig")
    context: str = setting(
        "", of.TEXT._replace(metavar="NAME"), "The kubeconfig's context to use, instead of its current one.",
        "--context")
    master: str = setting(
        "", of.TEXT._replace(metavar="URL"), "The API server's URL. Overrides the kubeconfig's, or the Pod's.",
        "--master")
    watch_pods: bool = setting(
        False, of.BOOLEAN, "Also watch Pods and all Nodes. Needs more than the system:node-proxier role.",
        "--watch-pods")

    once: bool = setting(
        False, of.BOOLEAN, "Sync once, and exit.",
        "--once")
    init_only: bool = setting(
        False, of.BOOLEAN, "Set the sysctls, and exit.",
        "--init-only")
    dry_run: bool = setting(
        False, of.BOOLEAN, "Print each plan instead of applying it.",
        "--dry-run")
    netns: str = setting(
        "", of.TEXT._replace(metavar="NAME"),
        "Work on this network namespace. The API is reached from the current one.",
        "--netns")
    cleanup_on_exit: bool = setting(
        False, of.BOOLEAN, "Remove the rules and restore the sysctls when stopped.",
        "--cleanup-on-exit")
    sync_period: float = setting(
        30.0, of.PERIOD, "Health checks fail once a change has waited twice this long.",
        Spelling("--iptables-sync-period", "iptables.syncPeriod", _IPTABLES),
        Spelling("--iptables-sync-period", "nftables.syncPeriod", _NFTABLES),
        Spelling("--ipvs-sync-period", "ipvs.syncPeriod", _IPVS))
    min_sync_period: float = setting(
        0.0, of.DURATION, "The shortest time between two writes.",
        Spelling("--iptables-min-sync-period", "iptables.minSyncPeriod", _IPTABLES),
        Spelling("--iptables-min-sync-period", "nftables.minSyncPeriod", _NFTABLES),
        Spelling("--ipvs-min-sync-period", "ipvs.minSyncPeriod", _IPVS))

    cluster_cidrs: tuple[Network, ...] = setting(
        (), of.CLUSTER_CIDRS, "The Pods' range, or one for each family.",
        "--cluster-cidr", "clusterCIDR")
    detect_local_mode: str = setting(
        "ClusterCIDR", _DETECTORS,
        "How traffic from Pods is recognized: ClusterCIDR, NodeCIDR, BridgeInterface or InterfaceNamePrefix.",
        "--detect-local-mode", "detectLocalMode")
    pod_bridge_interface: str = setting(
        "", of.INTERFACE, "The Pods' bridge, for BridgeInterface.",
        "--pod-bridge-interface", "detectLocal.bridgeInterface")
    pod_interface_name_prefix: str = setting(
        "", of.INTERFACE, "What the Pods' interfaces start with, for InterfaceNamePrefix.",
        "--pod-interface-name-prefix", "detectLocal.interfaceNamePrefix")
    node_port_addresses: tuple[Network | Literal["primary"], ...] | Literal["primary"] = setting(
        (), of.NODE_PORT_ADDRESSES,
        "Where node ports answer: any of CIDRs, primary, localhost and all. By default primary with nftables, "
        "else all.",
        "--nodeport-addresses", "nodePortAddresses")
    masquerade_all: bool = setting(
        False, of.BOOLEAN, "Masquerade Pods' traffic to ClusterIPs too.",
        Spelling("--masquerade-all", "iptables.masqueradeAll", _IPTABLES + _IPVS),
        Spelling("--masquerade-all", "nftables.masqueradeAll", _NFTABLES))
    masquerade_bit: int = setting(
        14, of.integer(0, 31), "The bit of the packet mark that asks for masquerade.",
        Spelling("--iptables-masquerade-bit", "iptables.masqueradeBit", _IPTABLES + _IPVS),
        Spelling("--iptables-masquerade-bit", "nftables.masqueradeBit", _NFTABLES), zero_is_kept=True)

    failover: bool = setting(
        True, of.BOOLEAN, "Retry failed connections on another endpoint, and steer new ones away from endpoints that "
        "refuse and from dead nodes.", "--failover")
    passive_health_checks: bool = setting(
        False, of.BOOLEAN, "Also eject silent endpoints, and move or reset the open flows to dead ones, as "
        "`vipline/health-check: passive` does for one Service.",
        "--passive-health-checks")
    annotations: bool = setting(True, of.BOOLEAN, "Obey the `vipline/` annotations.", "--annotations")
    annotation_namespaces: tuple[str, ...] = setting(
        (), of.NAMES, "Obey them only in these namespaces.", "--annotation-namespaces")
    health_check_addresses: tuple[Network, ...] = setting(
        (), of.NETWORKS, "`http` checks and `vipline/health-check-port` also apply to hand-written endpoints inside "
        "these.", "--health-check-addresses")
    max_annotated_size: int = setting(
        25_000, of.integer(1), "Past this many ports times addresses times endpoints, a Service's costly annotations "
        "are ignored.", "--max-annotated-size")
    max_namespace_annotated_size: int = setting(
        0, of.integer(), "The same limit for all Services of a namespace together. 0 means 2 times that of one.",
        "--max-namespace-annotated-size")
    max_node_annotated_size: int = setting(
        0, of.integer(), "The same limit for all Services together. 0 means 3 times that of one.",
        "--max-node-annotated-size")
    max_range_ports: int = setting(
        2048, of.integer(0, 65535), "The most ports in all the port ranges of one Service.", "--max-range-ports")
    port_range_addresses: tuple[Network, ...] = setting(
        (), of.NETWORKS, "Port ranges also cover the external and load-balancer addresses inside these.",
        "--port-range-addresses")

    iptables_localhost_node_ports: bool = setting(
        True, of.BOOLEAN, "Let node ports answer on 127.0.0.1, in iptables mode.",
        "--iptables-localhost-nodeports", "iptables.localhostNodePorts", zero_is_kept=True)
    iptables_variant: str = setting(
        "auto", of.choice("auto", "nft", "legacy"), "nft, legacy, or auto to follow the kubelet.",
        "--iptables-variant")

    ipvs_scheduler: str = setting(
        "rr", of.TEXT._replace(metavar="NAME"), "Any scheduler that the kernel has.",
        "--ipvs-scheduler", "ipvs.scheduler")
    ipvs_strict_arp: bool = setting(
        False, of.BOOLEAN, "Set arp_ignore=1 and arp_announce=2.",
        "--ipvs-strict-arp", "ipvs.strictARP")
    ipvs_exclude_cidrs: tuple[Network, ...] = setting(
        (), of.NETWORKS, "Never delete a virtual server in these ranges unless vipline made it.",
        "--ipvs-exclude-cidrs", "ipvs.excludeCIDRs")
    ipvs_tcp_timeout: float = setting(
        0.0, of.DURATION, "IPVS's timeout for idle TCP connections. 0 leaves it alone.",
        "--ipvs-tcp-timeout", "ipvs.tcpTimeout")
    ipvs_tcp_fin_timeout: float = setting(
        0.0, of.DURATION, "IPVS's timeout after a FIN. 0 leaves it alone.",
        "--ipvs-tcpfin-timeout", "ipvs.tcpFinTimeout")
    ipvs_udp_timeout: float = setting(
        0.0, of.DURATION, "IPVS's timeout for UDP. 0 leaves it alone.",
        "--ipvs-udp-timeout", "ipvs.udpTimeout")
    ipvs_drain_timeout: float = setting(
        900.0, of.DURATION, "How long a real server that left may keep its connections.",
        "--ipvs-drain-timeout")
    ipvs_steering_bit: int = setting(
        12, of.integer(0, 31),
        "The bit of the packet mark that brings a packet to IPVS. If masquerade has 12, then 12 means 15.",
        "--ipvs-steering-bit")
    ipvs_routing_table: int = setting(
        118, of.integer(1, 2**32 - 1), "The routing table that delivers those packets. It must be nobody else's.",
        "--ipvs-routing-table")

    userspace_max_connections: int = setting(
        16384, of.integer(1), "TCP connections that the relay holds. More are refused.",
        "--userspace-max-connections")
    userspace_max_udp_sessions: int = setting(
        65536, of.integer(1), "UDP sessions that the relay holds. More are dropped.",
        "--userspace-max-udp-sessions")
    userspace_udp_idle_timeout: float = setting(
        30.0, of.PERIOD, "How long the relay keeps a silent UDP session.",
        "--userspace-udp-idle-timeout")
    userspace_drain_timeout: float = setting(
        0.5, of.DURATION, "How long the relay lets connections finish when it is stopped.",
        "--userspace-drain-timeout")

    backend_options: tuple[tuple[str, str], ...] = setting(
        (), of.BACKEND_OPTIONS, "A setting of a plug-in's own. Repeatable.",
        "--backend-option")

    conntrack_max_per_core: int = setting(
        32768, of.integer(),
        "Conntrack entries for each core, up to 1,048,576 in all. 0 leaves the table's size alone.",
        "--conntrack-max-per-core", "conntrack.maxPerCore", zero_is_kept=True)
    conntrack_min: int = setting(
        131072, of.integer(), "The fewest conntrack entries, whatever the cores.",
        "--conntrack-min", "conntrack.min", zero_is_kept=True)
    conntrack_tcp_be_liberal: bool = setting(
        False, of.BOOLEAN, "Do not count TCP packets outside the window as invalid.",
        "--conntrack-tcp-be-liberal", "conntrack.tcpBeLiberal")
    conntrack_tcp_timeout_established: float = setting(
        86400.0, of.DURATION, "Timeout for idle TCP connections. 0 leaves it alone.",
        "--conntrack-tcp-timeout-established", "conntrack.tcpEstablishedTimeout", zero_is_kept=True)
    conntrack_tcp_timeout_close_wait: float = setting(
        3600.0, of.DURATION, "Timeout in CLOSE_WAIT. 0 leaves it alone.",
        "--conntrack-tcp-timeout-close-wait", "conntrack.tcpCloseWaitTimeout", zero_is_kept=True)
    conntrack_udp_timeout: float = setting(
        0.0, of.DURATION, "Timeout for unanswered UDP flows. 0 leaves it alone.",
        "--conntrack-udp-timeout", "conntrack.udpTimeout")
    conntrack_udp_timeout_stream: float = setting(
        0.0, of.DURATION, "Timeout for answered UDP flows. 0 leaves it alone.",
        "--conntrack-udp-timeout-stream", "conntrack.udpStreamTimeout")

    healthz_address: BindAddress | None = setting(
        BindAddress("0.0.0.0", 10256), of.BIND_ADDRESS,
        "Where /healthz and /livez listen. An empty flag turns them off.",
        "--healthz-bind-address", "healthzBindAddress")
    metrics_address: BindAddress | None = setting(
        BindAddress("127.0.0.1", 10249), of.BIND_ADDRESS, "Where /metrics listens. An empty flag turns it off.",
        "--metrics-bind-address", "metricsBindAddress")
    healthz_port: int = setting(
        10256, of.integer(0, 65535), "The port, if the health address has none. 0 turns the server off.",
        "--healthz-port")
    metrics_port: int = setting(
        10249, of.integer(0, 65535), "The port, if the metrics address has none. 0 turns the server off.",
        "--metrics-port")
    service_metrics: bool = setting(
        False, of.BOOLEAN, "Count new connections for each Service and port.",
        "--service-metrics")
    bind_address_hard_fail: bool = setting(
        False, of.BOOLEAN, "Exit if the health or metrics address cannot be bound, instead of trying again.",
        "--bind-address-hard-fail", "bindAddressHardFail")
    oom_score_adj: int = setting(
        -999, of.integer(-1000, 1000), "The process's OOM score adjustment.",
        "--oom-score-adj", "oomScoreAdj", zero_is_kept=True)
    feature_gates: tuple[tuple[str, bool], ...] = setting(
        (), of.FEATURE_GATES,
        "PreferSameTrafficDistribution=false ignores node hints, and AllowServiceExternalIPs=false ignores "
        "externalIPs. Other gates have no effect.",
        "--feature-gates", "featureGates")
    verbosity: int = setting(
        0, of.integer(), "2 or more logs every sync.",
        "--v", "logging.verbosity")
    logging_format: str = setting(
        "text", of.choice("text", "json"), "text or json.",
        "--logging-format", "logging.format")

    @property
    def ipvs_steering_mark(self) -> int:
        """The mask of the bit that IPVS mode really uses."""
        return 1 << (15 if self.ipvs_steering_bit == self.masquerade_bit == 12 else self.ipvs_steering_bit)
# fmt: on


OPTIONS: dict[str, Option] = {field.name: field.metadata["option"] for field in fields(Settings) if field.metadata}

# kube-proxy's settings that mean nothing here. They are checked, accepted, and mentioned in the log.
INERT_OPTIONS = [
    Option(type, default, "No effect.", (Spelling(flag, field),))
    for flag, field, type, default in (
        ("--profiling", "enableProfiling", of.BOOLEAN, False),
        ("--kube-api-qps", "clientConnection.qps", of.NUMBER, 5),
        ("--kube-api-burst", "clientConnection.burst", of.integer(), 10),
        ("--kube-api-content-type", "clientConnection.contentType", of.TEXT, "application/vnd.kubernetes.protobuf"),
        ("", "clientConnection.acceptContentTypes", of.TEXT, ""),
        ("--config-sync-period", "configSyncPeriod", of.PERIOD, 900.0),
        ("--show-hidden-metrics-for-version", "showHiddenMetricsForVersion", of.TEXT, ""),
        ("--vmodule", "logging.vmodule", of.ANYTHING, None),
        ("--log-flush-frequency", "logging.flushFrequency", of.ANYTHING, "5s"),
        ("--log-text-split-stream", "logging.options.text.splitStream", of.BOOLEAN, False),
        ("--log-json-split-stream", "logging.options.json.splitStream", of.BOOLEAN, False),
        ("--log-text-info-buffer-size", "logging.options.text.infoBufferSize", of.ANYTHING, "0"),
        ("--log-json-info-buffer-size", "logging.options.json.infoBufferSize", of.ANYTHING, "0"),
        ("--boot-id-file", "", of.PATH, ""),
        ("--machine-id-file", "", of.PATH, ""),
        ("", "portRange", of.TEXT, ""),
        ("", "windowsRunAsService", of.BOOLEAN, False),
        ("", "winkernel.networkName", of.TEXT, ""),
        ("", "winkernel.sourceVip", of.TEXT, ""),
        ("", "winkernel.enableDSR", of.BOOLEAN, False),
        ("", "winkernel.rootHnsEndpointName", of.TEXT, ""),
        ("", "winkernel.forwardHealthCheckVip", of.BOOLEAN, False),
    )
]
