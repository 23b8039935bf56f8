"""Against a real kube-apiserver, under the stock role."""

import asyncio
import json
import re
import subprocess

import pytest
import yaml

from lab import Lab
from lab.hammer import hammering
from lab.kubernetes import PREFIX, Kubernetes, path_of
from lab.network import V4
from lab.proxy import IPTABLES_NFT, NFTABLES
from support.commands import CHECKOUT, vipline
from support.manifests import endpoint, endpoint_slice, pod, serving
from support.tracking import frontend, settings, tracked
from support.waiting import eventually
from vipline.cli.serve import run
from vipline.kube.objects import Service
from vipline.sources.api import ApiSource
from vipline.sources.api.lister import Resource
from vipline.sources.api.reflector import Reflector

pytestmark = pytest.mark.xdist_group("real-api")


@pytest.fixture(scope="module")
def _cluster():
    with Lab() as lab:
        yield lab, Kubernetes(lab)


@pytest.fixture
def lab(_cluster):
    return _cluster[0]


@pytest.fixture
def api(_cluster):
    return _cluster[1]


@pytest.fixture
def start(lab, api):
    """The API server is on the node, so the proxy runs inside its namespace."""
    started = []

    def start(mode=NFTABLES, *flags, token="proxy"):
        started.append(lab.proxy(mode, *flags))
        with lab.inside():
            return started[-1].start([f"--kubeconfig={api.write_kubeconfig(token)}"])

    yield start
    for proxy in started:
        proxy.kill()
    assert vipline("cleanup", f"--netns={lab.name()}").returncode == 0


def test_changes_are_followed_through_an_outage(lab, api, start):
    web, doomed = serving("web", "10.96.0.11", [V4.r]), serving("doomed", "10.96.0.12", [V4.r])
    api.create(*web, *doomed)
    proxy = start()
    assert lab.reached("10.96.0.11") == {V4.r}
    api.apiserver.kill()
    eventually(lambda: "we keep trying" in proxy.log())
    assert lab.reached("10.96.0.12") == {V4.r}
    api.start_apiserver()
    api.update(endpoint_slice("web", [V4.s]))
    api.delete(doomed[0])
    eventually(lambda: (lab.reached("10.96.0.11"), V4.r in lab.reached("10.96.0.12")), ({V4.s}, False))
    assert lab.metric("vipline_api_last_contact_age_seconds") < 60


def test_one_connection_brings_compressed_lists(lab, api, start):
    bulky = serving("bulky", "10.96.0.16", [V4.r])
    bulky[0]["metadata"]["annotations"] = {"padding": "x" * 200_000}
    api.create(*bulky)
    start()
    assert lab.reached("10.96.0.16") == {V4.r}
    (received,) = re.findall(r"bytes_received:(\d+)", lab.sh(f"ss -tin state established dst {V4.node}:6443"))
    api.delete(*bulky)
    assert int(received) < 100_000


def test_the_servers_words_for_a_version_that_is_too_old_or_too_new_are_understood(lab, api):
    client = ApiSource(settings(kubeconfig=str(api.kubeconfig))).client

    async def follow_from(version):
        tracker = tracked()
        reflector = Reflector(client, Resource(Service, "/api/v1/services", {}), tracker)
        reflector._version, reflector._can_watch, reflector._list_at, reflector._check_at = version, True, None, 0
        async with client.session(set), asyncio.timeout(60):
            following = asyncio.create_task(reflector.follow())
            await reflector.listed.wait()
            following.cancel()
        return tracker.services()

    async def from_both():
        return [await follow_from(version) for version in ("1", "999999999")]

    with lab.inside():
        assert ["default/kubernetes" in services for services in asyncio.run(from_both())] == [True, True]


def test_another_proxys_cluster_ip_is_spared_and_not_served(api, lab):
    theirs = serving("theirs", "10.96.0.17", [V4.r], labels={"service.kubernetes.io/service-proxy-name": "other"})
    api.create(*theirs)
    tracker = tracked()
    with lab.inside():
        asyncio.run(ApiSource(settings(kubeconfig=str(api.kubeconfig))).load(tracker))
    api.delete(*theirs)
    tracker.collect()
    assert ("10.96.0.17" in tracker.ruleset.spared_addresses, frontend(tracker, "10.96.0.17")) == (True, None)


def test_pods_are_watched_only_with_a_role_that_allows_it(lab, api, start):
    with lab.inside():
        refused = vipline("run", "--watch-pods", f"--kubeconfig={api.kubeconfig}", timeout=30)
    assert refused.returncode == 1
    assert "--watch-pods needs list and watch on pods" in refused.stderr
    worker = pod("worker", V4.a, containers=[{"name": "it", "image": "it"}])
    api.create(
        worker, *serving("jobs", "10.96.0.13", [endpoint(V4.a, targetRef={"kind": "Pod", "name": "worker"}), V4.r])
    )
    start(NFTABLES, "--watch-pods", token="admin")
    assert lab.reached("10.96.0.13") == {V4.a, V4.r}
    api.call("PATCH", path_of(worker) + "/status", {"status": {"phase": "Failed"}})
    eventually(lambda: lab.reached("10.96.0.13"), {V4.r})


def test_events_tell_of_the_start_and_of_a_port_that_is_taken(lab, api, start):
    def reasons():
        return {
            event["reason"]
            for event in json.loads(api.call("GET", "/api/v1/events"))["items"]
            if event["reportingComponent"] == "kube-proxy"
        }

    edge = serving(
        "edge", "10.96.0.14", [V4.a], type="LoadBalancer", externalTrafficPolicy="Local", healthCheckNodePort=31999
    )
    api.create(*edge)
    with lab.listen("node", "0.0.0.0", 31999):
        start()
        eventually(lambda: reasons() >= {"Starting", "FailedToStartServiceHealthcheck"})
    api.delete(*edge)


@pytest.mark.parametrize("ours", [NFTABLES, IPTABLES_NFT], ids=str)
@pytest.mark.parametrize("theirs", ["iptables", "nftables"])
def test_migration_and_the_way_back_fail_no_connection(lab, api, start, theirs, ours):
    objects = serving("steady", "10.96.0.15", [V4.r, V4.s], node_port=30015)
    api.create(*objects)
    targets = "10.96.0.15", ("outside", V4.node, 30015), ("node", "10.96.0.15", 80)

    def start_kube_proxy():
        process = api.kube_proxy(theirs)
        eventually(
            lambda: (
                "steady"
                in lab.sh("nft list table ip kube-proxy 2>/dev/null || true; iptables-nft-save | grep KUBE-SVC || true")
            ),
            seconds=60,
        )
        return process

    kube_proxy = start_kube_proxy()
    flows = [lab.flow("10.96.0.15", 80, protocol) for protocol in ("tcp", "udp") for _ in range(4)]
    before = [flow() for flow in flows]
    with hammering(lab, *targets) as seen:
        kube_proxy.kill()
        kube_proxy.wait()
        proxy = start(ours)
        left = set(re.findall(r"KUBE-[A-Z-]+|chain service-", lab.kernel_state()))
        assert [flow() for flow in flows] == before

        proxy.stop()
        kube_proxy = start_kube_proxy()
        assert vipline("cleanup", "--keep-kube-proxy", f"--netns={lab.name()}").returncode == 0
        assert [flow() for flow in flows] == before
        assert lab.reached("10.96.0.15") == {V4.r, V4.s}
    kube_proxy.kill()
    api.delete(*objects)
    assert seen == set(before) | {V4.r, V4.s} == {V4.r, V4.s}
    assert left <= {"KUBE-FIREWALL", "KUBE-MARK-MASQ", *["KUBE-SERVICES"] * ("iptables" in str(ours))}
    assert "vipline" not in lab.kernel_state().lower()


def test_the_api_server_accepts_what_is_in_deploy(api):
    objects = [
        document for path in (CHECKOUT / "deploy").glob("*.yaml") for document in yaml.safe_load_all(path.read_text())
    ]
    accepted = [
        json.loads(api.call("POST", path_of(document, named=False) + "?dryRun=All&fieldValidation=Strict", document))
        for document in objects
    ]
    assert {document["kind"] for document in accepted} == {
        "ServiceAccount",
        "ClusterRoleBinding",
        "DaemonSet",
        "ConfigMap",
        "Pod",
    }


def test_every_flag_and_field_of_the_real_kube_proxy_is_known(api, tmp_path):
    usage = subprocess.run([PREFIX / "bin/kube-proxy", "--help"], capture_output=True, text=True, check=True).stdout
    theirs = set(re.findall(r"^ +(?:-\w, )?(--[a-z-]+)", usage, re.MULTILINE))
    assert len(theirs) > 50
    assert theirs - {flag for parameter in run.params for flag in parameter.opts} == {"--help"}

    subprocess.run([PREFIX / "bin/kube-proxy", f"--write-config-to={tmp_path}/theirs"], capture_output=True, check=True)
    result = vipline("run", f"--config={tmp_path}/theirs", f"--write-config-to={tmp_path}/ours")
    assert (result.returncode, "warning" in result.stderr, "without effect" in result.stderr) == (0, False, False)
    written = yaml.safe_load((tmp_path / "theirs").read_text())
    vipline("run", f"--write-config-to={tmp_path}/defaults")
    defaults = yaml.safe_load((tmp_path / "defaults").read_text())
    for field in (
        "conntrack",
        "clientConnection",
        "healthzBindAddress",
        "metricsBindAddress",
        "oomScoreAdj",
        "bindAddress",
    ):
        assert defaults[field] == written[field]


def test_beside_the_real_kube_proxy_it_is_ready_only_once_that_has_stopped(lab, api):
    kube_proxy = api.kube_proxy("nftables")
    eventually(lambda: lab.status("127.0.0.1", 10256, "/livez"), 200, seconds=60)
    proxy = lab.proxy(NFTABLES)
    with lab.inside():
        proxy.launch([f"--kubeconfig={api.write_kubeconfig('proxy')}"])
    eventually(lambda: "two proxies run on this node" in proxy.log() and "serving" in proxy.log(), seconds=30)
    assert vipline("ready", f"--netns={lab.name()}").returncode == 1
    kube_proxy.kill()
    kube_proxy.wait()
    eventually(lambda: vipline("ready", f"--netns={lab.name()}").returncode, 0)
    proxy.stop()
    assert vipline("cleanup", f"--netns={lab.name()}").returncode == 0


def test_dashboards_find_kube_proxys_metrics_with_their_buckets(lab, api, start):
    def series():
        text = getattr(lab.get("127.0.0.1", 10249, "/metrics"), "text", "")
        found = re.findall(r"^(kubeproxy_\w+)(?:\{(.*)\})? ", text, re.MULTILINE)
        return {(name, re.sub(r'le="(.*?)"', lambda bound: str(float(bound[1])), labels)) for name, labels in found}

    kube_proxy = api.kube_proxy("nftables")
    eventually(
        lambda: ("kubeproxy_sync_proxy_rules_duration_seconds_count", 'ip_family="IPv6"') in series(), seconds=60
    )
    theirs = series()
    kube_proxy.kill()
    kube_proxy.wait()
    start()
    # Either proxy shows the series of partial syncs only after one, and kube-proxy may have had one as it started.
    change = serving("change", "10.96.0.99", [V4.r])
    api.create(*change)
    eventually(lambda: ("kubeproxy_sync_partial_proxy_rules_duration_seconds_count", 'ip_family="IPv6"') in series())
    api.delete(*change)
    assert theirs - series() == set()
