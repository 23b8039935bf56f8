import dataclasses
from ipaddress import ip_network

import pytest
import yaml

from support.manifests import node, serving
from support.tracking import frontend, tracked
from vipline.capabilities import Capabilities
from vipline.config.load import as_configuration, load_settings
from vipline.config.settings import Settings
from vipline.config.values import format_duration, parse_duration
from vipline.errors import ConfigError
from vipline.resolve.node import localhost_warning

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
        (None, {"ipvs_steering_bit": "14"}, "must differ from --iptables-masquerade-bit"),
        (None, {"ipvs_routing_table": "254"}, "those are default, main and local"),
        (None, {"oom_score_adj": "-1001"}, "from -1000 to 1000"),
        (None, {"cluster_cidr": "10.0.0.0/8,11.0.0.0/8"}, "one of each family"),
        (None, {"nodeport_addresses": "primary,10.0.0.0/8,primary"}, "has primary twice"),
        ("nodePortAddresses: [Localhost]", {}, "and of the keywords primary, localhost, all"),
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


@pytest.mark.parametrize("node_ports", ["primary", "localhost,primary,10.0.0.0/8", "all"])
def test_what_is_written_reads_back(load, node_ports):
    flags = {
        "proxy_mode": "ipvs",
        "nodeport_addresses": node_ports,
        "ipvs_sync_period": "1m5s",
        "ipvs_exclude_cidrs": "10.0.0.0/8",
        "feature_gates": "A=true",
    }
    settings = load(**flags).settings
    document = {name: it for name, it in as_configuration(settings).items() if name not in ("apiVersion", "kind")}
    again = load(yaml.safe_dump(document))
    assert (dataclasses.replace(again.settings, config=""), again.ignored) == (settings, [])


def networks(text):
    return None if text is None else tuple(map(ip_network, text.split()))


@pytest.mark.parametrize(
    ("written", "field", "ipv4", "ipv6", "on_loopback"),
    [
        ("primary", "primary", "192.168.50.2/32", None, False),
        ("10.0.0.0/8", "10.0.0.0/8", "10.0.0.0/8", None, False),
        ("all", "0.0.0.0/0 ::/0", None, None, True),
        ("localhost", "127.0.0.0/8 ::1/128", "127.0.0.0/8", "::1/128", True),
        ("primary, localhost", "127.0.0.0/8 ::1/128", "127.0.0.0/8 192.168.50.2/32", "::1/128", True),
        ("10.0.0.0/8, primary", "10.0.0.0/8", "10.0.0.0/8 192.168.50.2/32", None, False),
        ("primary, all", "0.0.0.0/0 ::/0", None, None, True),
    ],
)
def test_node_port_keywords_mix_with_each_other_and_with_ranges(load, written, field, ipv4, ipv6, on_loopback):
    settings = load(f"nodePortAddresses: [{written}]", hostname_override="node-1").settings
    keyword = ("primary",) if "primary" in written else ()
    assert settings.node_port_addresses == (field if field == "primary" else keyword + networks(field))
    capabilities = Capabilities(node_ports_default_to_primary=True, offers_loopback_node_ports=True)
    rules = tracked(node(addresses=["192.168.50.2"]), capabilities=capabilities, **vars(settings)).ruleset.families
    assert (rules[4].node_port_ranges, rules[6].node_port_ranges) == (networks(ipv4), networks(ipv6))
    assert (rules[4].loopback_node_ports, rules[6].loopback_node_ports) == (on_loopback, False)


def test_without_a_node_primary_adds_nothing_to_the_other_ranges(load):
    tracker = tracked(**vars(load(nodeport_addresses="primary,10.0.0.0/8").settings))
    assert [rules.node_port_ranges for rules in tracker.ruleset.families.values()] == [networks("10.0.0.0/8"), ()]
    assert "stay closed on its addresses" in tracker.node_warning


@pytest.mark.parametrize(
    ("written", "is_offered", "is_allowed", "warning"),
    [
        ("primary,localhost", False, True, "nftables mode cannot serve node ports on localhost"),
        ("127.0.0.1/32", False, True, "nftables mode cannot serve node ports on localhost"),
        ("localhost", True, False, "--iptables-localhost-nodeports is false"),
        ("localhost", True, True, "not on ::1"),
        ("127.0.0.0/8", True, True, "None"),
        ("all", False, True, "None"),
        ("primary", False, True, "None"),
    ],
)
def test_localhost_node_ports_that_will_not_answer_are_a_warning(load, written, is_offered, is_allowed, warning):
    settings = load(nodeport_addresses=written, iptables_localhost_nodeports=str(is_allowed)).settings
    assert warning in str(localhost_warning(settings, Capabilities(offers_loopback_node_ports=is_offered)))


@pytest.mark.parametrize("is_allowed", [True, False])
def test_the_gate_for_external_ips(load, is_allowed):
    settings, warnings, _ = load(f"featureGates: {{AllowServiceExternalIPs: {is_allowed}}}")
    web = serving("web", "10.96.0.1", ["10.244.2.31"], externalIPs=["198.51.100.7"], ingress=["203.0.113.7"])
    tracker = tracked(*web, **vars(settings))
    served = [bool(frontend(tracker, address)) for address in ("10.96.0.1", "203.0.113.7", "198.51.100.7")]
    assert (served, warnings) == ([True, True, is_allowed], [])
    assert ["AllowServiceExternalIPs is off" in problem.message for problem in tracker.problems()] == [True] * (
        not is_allowed
    )
