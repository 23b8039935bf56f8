import dataclasses
from ipaddress import ip_network

import pytest
import yaml

from vipline.config.load import as_configuration, load_settings
from vipline.config.settings import Settings
from vipline.config.values import format_duration, parse_duration
from vipline.errors import ConfigError

HEADER = "apiVersion: kubeproxy.config.k8s.io/v1alpha1\nkind: KubeProxyConfiguration\n"


@pytest.fixture
def load(tmp_path):
    def load(text=None, **flags):
        flags = {"--" + name.replace("_", "-"): value for name, value in flags.items()}
        if text is not None:
            (tmp_path / "config").write_text(HEADER + text)
            flags["--config"] = str(tmp_path / "config")
        return load_settings(flags)

    return load


@pytest.mark.parametrize(
    ("text", "seconds"), [("0s", 0), ("250ms", 0.25), ("1.5s", 1.5), ("1m30s", 90), ("24h0m0s", 86400)]
)
def test_go_durations(text, seconds):
    assert (parse_duration(text), format_duration(seconds)) == (seconds, text)


def test_a_file_of_zeros_and_nulls_means_the_defaults_in_iptables_mode(load):
    zeros = """
mode: ""
healthzBindAddress: ""
configSyncPeriod: 0s
detectLocalMode: ""
clientConnection: {qps: 0, burst: 0, contentType: ""}
conntrack: {maxPerCore: null, udpTimeout: 0s}
iptables: {syncPeriod: 0s, minSyncPeriod: 0s, localhostNodePorts: null}
ipvs: {scheduler: "", excludeCIDRs: null}
logging: {flushFrequency: 0, options: {json: {infoBufferSize: "0"}}}
winkernel:
"""
    settings, warnings, ignored = load(zeros)
    assert dataclasses.replace(settings, config="", node_name="") == Settings(mode="iptables")
    assert warnings == ignored == []


def test_where_zero_is_kept(load):
    settings = load(
        "oomScoreAdj: 0\niptables: {masqueradeBit: 0, localhostNodePorts: false}\n"
        "conntrack: {maxPerCore: 0, tcpCloseWaitTimeout: 0s}"
    ).settings
    assert (settings.oom_score_adj, settings.masquerade_bit, settings.conntrack_max_per_core) == (0, 0, 0)
    assert (settings.conntrack_tcp_timeout_close_wait, settings.iptables_localhost_node_ports) == (0, False)


@pytest.mark.parametrize(("mode", "expected"), [("iptables", (1, 11)), ("ipvs", (2, 11)), ("nftables", (3, 13))])
def test_each_mode_reads_its_own_section(load, mode, expected):
    text = "iptables: {syncPeriod: 1s, masqueradeBit: 11}\nipvs: {syncPeriod: 2s}\n"
    text += "nftables: {syncPeriod: 3s, masqueradeBit: 13}"
    settings = load(text, proxy_mode=mode).settings
    assert (settings.sync_period, settings.masquerade_bit) == expected


def test_a_flag_overrides_the_file(load):
    settings = load(
        "clusterCIDR: 10.0.0.0/8\nhostnameOverride: file\niptables: {masqueradeAll: true}",
        hostname_override=" Flag ",
        masquerade_all="false",
    ).settings
    assert (settings.node_name, settings.masquerade_all, settings.cluster_cidrs) == (
        "flag",
        False,
        (ip_network("10.0.0.0/8"),),
    )


def test_listening_addresses(load):
    def addresses(loaded):
        return str(loaded.settings.healthz_address), str(loaded.settings.metrics_address)

    assert addresses(load("bindAddress: '::'")) == ("[::]:10256", "[::1]:10249")
    assert addresses(load(healthz_bind_address="10.0.0.1", metrics_bind_address="[::]:9")) == (
        "10.0.0.1:10256",
        "[::]:9",
    )
    assert addresses(load(healthz_port="1", metrics_port="0")) == ("0.0.0.0:1", "None")


def test_what_is_unknown_or_inert_is_only_mentioned(load):
    _, warnings, ignored = load(
        "future: 1\nipvs: {bogus: 1}\nmode: ipvs\nmode: ipvs\nfeatureGates: {New: true}\nportRange: 1-2",
        kube_api_qps="50",
    )
    assert [word in " ".join(warnings) for word in ("'future'", "'ipvs.bogus'", "'mode' comes twice", "gate New")] == [
        True
    ] * 4
    assert ignored == ["--kube-api-qps", "portRange"]


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, {"iptables_sync_period": "0s"}, "must be greater than 0"),
        (None, {"iptables_sync_period": "30"}, "is not a duration"),
        (None, {"iptables_min_sync_period": "1m"}, "must not be longer"),
        (None, {"conntrack_udp_timeout": "-1s"}, "must not be negative"),
        (None, {"iptables_masquerade_bit": "32"}, "from 0 to 31"),
        (None, {"oom_score_adj": "-1001"}, "from -1000 to 1000"),
        (None, {"cluster_cidr": "10.0.0.0/8,11.0.0.0/8"}, "one of each family"),
        (None, {"nodeport_addresses": "primary,10.0.0.0/8"}, "cannot mix"),
        (None, {"metrics_bind_address": "localhost:80"}, "not an IP address"),
        (None, {"detect_local_mode": "BridgeInterface"}, "needs --pod-bridge-interface"),
        (None, {"pod_bridge_interface": 'a" drop'}, "not an interface name"),
        ("iptables: {masqueradeBit: '3'}", {}, "iptables.masqueradeBit: expected int, got str"),
        ("iptables: {syncPeriod: 30}", {}, "is not a duration"),
        ("ipvs: []", {}, "ipvs: expected a mapping"),
        ("kind: Other", {}, "expected one KubeProxyConfiguration"),
    ],
)
def test_mistakes_are_named(load, text, flags, message):
    with pytest.raises(ConfigError, match=message):
        load(text, **flags)


def test_what_is_written_reads_back(load):
    flags = {
        "proxy_mode": "ipvs",
        "nodeport_addresses": "primary",
        "ipvs_sync_period": "1m5s",
        "ipvs_exclude_cidrs": "10.0.0.0/8",
        "feature_gates": "A=true",
    }
    settings = load(**flags).settings
    document = {name: it for name, it in as_configuration(settings).items() if name not in ("apiVersion", "kind")}
    again = load(yaml.safe_dump(document))
    assert (dataclasses.replace(again.settings, config=""), again.ignored) == (settings, [])
