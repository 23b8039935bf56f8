"""What is in deploy/, as far as it can be judged without a cluster."""

import json
import re
import sys

import pytest
import yaml

from dashboards import alert_rules
from support.commands import CHECKOUT, vipline
from testbed.processes import run
from testbed.programs import helm, promtool
from vipline import __version__

DEPLOY = CHECKOUT / "deploy"
API = "apiServer.host=192.0.2.1"


def render(*values, namespace="net"):
    """The chart's objects by their kind. Of several, the last is kept."""
    flags = f"--namespace={namespace}", *(f"--set={value}" for value in values)
    text = run(helm(), "template", "proxy", DEPLOY / "chart", *flags)
    return {document["kind"]: document for document in yaml.safe_load_all(text) if document}


def pod_of(*values):
    return render(*values)["DaemonSet"]["spec"]["template"]["spec"]


def test_the_plain_manifests_are_what_the_chart_gives():
    assert run(sys.executable, CHECKOUT / "tools/manifests", "--check") == ""


def test_every_image_has_the_tag_of_this_release():
    files = [*DEPLOY.glob("*.yaml"), *DEPLOY.glob("kubeadm/*.yaml")]
    images = {image for path in files for image in re.findall(r"localhost/vipline[^\s\"]*", path.read_text())}
    assert images == {f"localhost/vipline:{__version__}"}
    chart = yaml.safe_load((DEPLOY / "chart/Chart.yaml").read_text())
    assert chart["version"] == chart["appVersion"] == __version__


def test_the_swap_has_the_probes_and_the_requests_of_the_chart():
    (patched,) = yaml.safe_load((DEPLOY / "kubeadm/swap.yaml").read_text())["spec"]["template"]["spec"]["containers"]
    (ours,) = pod_of(API)["containers"]
    for field in "image", "resources", "startupProbe", "readinessProbe":
        assert patched[field] == ours[field]


def test_the_values_become_settings_that_vipline_takes(tmp_path):
    values = r"clusterCIDR=10.244.0.0/16\,fd00:244::/56", "mode=iptables", "healthzPort=11256", "watchPods=true"
    metrics = "metrics.expose=true,metrics.port=11249,metrics.perService=true"
    (container,) = pod_of(API, *values, metrics, "extraArgs={--masquerade-all}")["containers"]
    arguments = [arg.replace("$(NODE_NAME)", "node1") for arg in container["args"]]
    result = vipline(*arguments, f"--write-config-to={tmp_path}/config")
    assert result.returncode == 0, result.stderr
    config = yaml.safe_load((tmp_path / "config").read_text())
    assert (config["mode"], config["clusterCIDR"]) == ("iptables", "10.244.0.0/16,fd00:244::/56")
    assert (config["healthzBindAddress"], config["metricsBindAddress"]) == ("0.0.0.0:11256", "0.0.0.0:11249")
    assert (config["iptables"]["masqueradeAll"], container["readinessProbe"]["httpGet"]["port"]) == (True, 11256)


def test_the_limits_and_eviction_become_flags_that_vipline_takes(tmp_path):
    lists = "limits.annotationNamespaces={a,b},limits.healthCheckAddresses={10.0.0.0/8}"
    sizes = "limits.maxAnnotatedSize=1,limits.maxNamespaceAnnotatedSize=2,limits.maxNodeAnnotatedSize=3000000"
    switches = "failover.evict=true,limits.annotations=false,limits.maxRangePorts=0"
    arguments = pod_of(API, lists, "limits.portRangeAddresses={fd00::/8}", sizes, switches)["containers"][0]["args"]
    assert arguments[len(pod_of(API)["containers"][0]["args"]) :] == [
        "--passive-health-checks",
        "--annotations=false",
        "--annotation-namespaces=a,b",
        "--health-check-addresses=10.0.0.0/8",
        "--port-range-addresses=fd00::/8",
        "--max-range-ports=0",
        "--max-annotated-size=1",
        "--max-namespace-annotated-size=2",
        "--max-node-annotated-size=3000000",
    ]
    result = vipline("run", *arguments[2:], f"--write-config-to={tmp_path}/config")
    assert result.returncode == 0, result.stderr


def test_failover_can_be_turned_off():
    assert pod_of(API, "failover.enabled=false")["containers"][0]["args"][-1] == "--failover=false"


@pytest.mark.parametrize(
    ("values", "is_privileged"),
    [
        (API, False),
        (f"{API},mode=ipvs", True),
        (f"{API},privileged=true", True),
        ("kubeProxyConfigMap=kube-proxy", True),
        ("kubeProxyConfigMap=kube-proxy,mode=iptables", False),
    ],
)
def test_either_the_proxy_or_an_init_container_is_privileged(values, is_privileged):
    pod = pod_of(values)
    assert pod["containers"][0]["securityContext"].get("privileged", False) == is_privileged
    assert [init["args"][-1] for init in pod.get("initContainers", ())] == ["--init-only"] * (not is_privileged)


def test_pods_may_be_read_only_if_they_are_watched():
    assert "ClusterRole" not in render(API)
    assert [rule["resources"] for rule in render(API, "watchPods=true")["ClusterRole"]["rules"]] == [["pods"]]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("mode=nftables", "set apiServer.host or kubeProxyConfigMap"),
        (f"{API},kubeProxyConfigMap=kube-proxy", "not both"),
        (f"{API},clusterCidr=10.244.0.0/16", "clusterCidr"),
        ("apiServer.host=https://192.0.2.1", "host"),
        (f"{API},metrics.asKubeProxy=true", "kube-system"),
        (f"{API},metrics.port=70000", "port"),
        (f"{API},failover=false", "failover"),
        (f"{API},limits.healthCheckAddresses={{10.0.0.1}}", "healthCheckAddresses"),
        (f"{API},limits.maxAnnotatedSize=0", "maxAnnotatedSize"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, message):
    with pytest.raises(RuntimeError) as refusal:
        render(values)
    assert message in str(refusal.value).partition("\n")[2]


def test_the_operators_objects_have_the_alerts_and_find_the_port():
    objects = render(API, "metrics.podMonitor=true,metrics.prometheusRule=true")
    assert objects["PrometheusRule"]["spec"]["groups"][0]["rules"] == alert_rules()
    template, monitor = objects["DaemonSet"]["spec"]["template"], objects["PodMonitor"]["spec"]
    assert monitor["selector"]["matchLabels"] == template["metadata"]["labels"]
    assert monitor["podMetricsEndpoints"][0]["port"] == template["spec"]["containers"][0]["ports"][0]["name"]


def test_one_value_keeps_the_job_kube_proxy_and_changes_no_selector():
    spec = render(API, "metrics.asKubeProxy=true", namespace="kube-system")["DaemonSet"]["spec"]
    assert spec["selector"] == render(API)["DaemonSet"]["spec"]["selector"]
    assert spec["template"]["metadata"]["labels"]["k8s-app"] == "kube-proxy"
    assert "--metrics-bind-address=0.0.0.0:10249" in spec["template"]["spec"]["containers"][0]["args"]
    objects = render(API, "metrics.asKubeProxy=true,metrics.podMonitor=true")
    (endpoint,) = objects["PodMonitor"]["spec"]["podMetricsEndpoints"]
    assert {"targetLabel": "job", "replacement": "kube-proxy"} in endpoint["relabelings"]
    assert "k8s-app" not in objects["DaemonSet"]["spec"]["template"]["metadata"]["labels"]


@pytest.mark.parametrize(
    ("values", "has_modules"), [(API, False), (f"{API},mode=ipvs", True), ("kubeProxyConfigMap=kube-proxy", True)]
)
def test_a_proxy_that_may_use_ipvs_gets_the_hosts_modules(values, has_modules):
    pod = pod_of(values)
    assert ({"name": "modules", "hostPath": {"path": "/lib/modules"}} in pod["volumes"]) == has_modules
    assert ("/lib/modules" in [mount["mountPath"] for mount in pod["containers"][0]["volumeMounts"]]) == has_modules


def test_each_alert_fires_when_it_should_and_is_documented():
    cases = CHECKOUT / "cluster-tests/alert_cases.yaml"
    assert "SUCCESS" in run(promtool(), "test", "rules", cases)
    checks = [case for test in yaml.safe_load(cases.read_text())["tests"] for case in test["alert_rule_test"]]
    firing = {check["alertname"] for check in checks if "exp_alerts" in check}
    documented = set(re.findall(r"`(Vipline\w+)`", (CHECKOUT / "docs/monitoring.md").read_text()))
    assert firing == documented == {rule["alert"] for rule in alert_rules()}


def test_the_dashboards_panels_do_not_overlap():
    places = [panel["gridPos"] for panel in json.loads((DEPLOY / "dashboard.json").read_text())["panels"]]
    cells = [(place["x"] + x, place["y"] + y) for place in places for x in range(place["w"]) for y in range(place["h"])]
    assert len(cells) == len(set(cells))
