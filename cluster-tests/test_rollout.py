"""An operator follows docs/running.md and docs/installing.md. Each test starts where the one before it ended."""

import contextlib
import itertools
import json
import re

import pytest
import yaml

from dashboards import queries_without_data, unknown_metrics
from lab.background import repeating
from runbook import commands_of, follow, shell
from support.commands import CHECKOUT
from testbed import CONTROL_ADDRESS, NODES, control_plane, images
from testbed.processes import retry, run
from vipline import __version__
from workload import HOST_PORT, WEB, address_of, apply, ask, get, patiently, pod, service

pytestmark = pytest.mark.timeout(900)
NODE1, NODE2 = NODES
SYSTEM = "--namespace=kube-system"


def rules_on(node):
    listing = "nft list ruleset; iptables-legacy-save; ip rule; ip route show table all"
    return run(f"on-{node.name}", "sh", "-c", listing)


def owners():
    """For each node, the proxies that have rules there."""
    signs = {"vipline": "(?i)vipline", "kube-proxy": "KUBE-SVC-|chain service-"}
    return [{name for name, sign in signs.items() if re.search(sign, rules)} for rules in map(rules_on, NODES)]


def proxies():
    """The release and the mode that each node's proxy reports."""
    pages = [run(f"on-{node.name}", "python3", "-ISc", _FETCH_METRICS) for node in NODES]
    found = [re.search(r'^vipline_build_info\{mode="(.*)",version="(.*)"\}', page, re.MULTILINE) for page in pages]
    return [f"{match[2]} {match[1]}" if match else "kube-proxy" for match in found]


_FETCH_METRICS = """
import http.client
connection = http.client.HTTPConnection("127.0.0.1", 10249, timeout=60)
connection.request("GET", "/metrics")
print(connection.getresponse().read().decode())
"""


def log():
    return shell('k logs "$(proxy_pod)" -c vipline')


def refusals():
    """What the proxy could not do for lack of a privilege."""
    return re.findall(r"(?i)(?:warning|error): .*(?:permi|read-only|sysctl).*", log())


def with_image(image, pauses=True):
    """What turns the runbook's patch into that of another image."""
    edits = f"s|{images.VIPLINE}|{image}|" + ("" if pauses else "; s|minReadySeconds: .*|minReadySeconds: 0|")
    return "manifest kubeadm/swap", f"manifest kubeadm/swap | sed '{edits}'"


def test_the_check_of_a_node_changes_nothing(workload):
    with workload.losing_nothing():
        follow("Check a node")
    assert owners() == [{"kube-proxy"}] * 2


def test_a_bad_image_stops_at_the_first_node_and_is_undone(workload):
    def failed_probes():
        events = get("events", SYSTEM, "--field-selector=reason=Unhealthy")["items"]
        return sum(event["count"] for event in events if "kube-proxy" in event["involvedObject"]["name"])

    patch = commands_of("Roll out").splitlines()[0]
    with workload.losing_nothing():
        # This image starts and stays up, so nothing but the probe can tell that it is not vipline.
        shell(patch.replace(*with_image(images.IDLE)))
        # Four probes take longer than minReadySeconds, after which the next node would have had its turn.
        patiently(lambda: failed_probes() >= 4)
        status = get("daemonset/kube-proxy", SYSTEM)["status"]
        assert (status["updatedNumberScheduled"], status["numberReady"]) == (1, 1)
        follow("Roll back")
        workload.see_a_change_arrive()


def test_a_canary_takes_one_node(workload):
    with workload.losing_nothing():
        follow("Try it on one node")
        follow("Verify")
        workload.see_a_change_arrive()
    assert owners() == [{"vipline"}, {"kube-proxy"}]


def test_a_canary_is_widened_and_undone_and_the_clean_up_spares_the_other(workload):
    with workload.losing_nothing():
        follow("Widen it", NODE=NODE2.name)
        assert owners() == [{"vipline"}] * 2
        follow("Undo a canary", NODE=NODE2.name)
        workload.see_a_change_arrive()
    assert owners() == [{"vipline"}, {"kube-proxy"}]


def test_the_swap_takes_every_node_and_ends_the_canary(workload):
    with workload.losing_nothing():
        follow("Roll out")
        workload.see_a_change_arrive()
    assert (owners(), proxies()) == ([{"vipline"}] * 2, [f"{__version__} iptables"] * 2)
    assert [daemonset["metadata"]["name"] for daemonset in get("daemonsets", SYSTEM)["items"]] == ["kube-proxy"]


def test_host_ports_hairpin_and_local_policies_work(workload):
    local = {"type": "NodePort", "externalTrafficPolicy": "Local", "internalTrafficPolicy": "Local"}
    apply(service("local", "10.96.0.82", "web", node_port=30082, **local))
    for node in NODES:
        server = f"web-{node.name}"
        assert ask(node.address, HOST_PORT)[0] == server
        patiently(lambda node=node: ask(node.address, 30082), [server, CONTROL_ADDRESS])
        # The only local endpoint is the client itself, which has to see another address than its own.
        answerer, seen = ask("10.96.0.82", origin=server)
        assert (answerer, seen == address_of(server)) == (server, False)


def test_kubeadm_leaves_the_proxy_alone_once_it_is_told_to(workload):
    def image_after_upgrade():
        control_plane.upgrade_kube_proxy()
        return get("daemonset/kube-proxy", SYSTEM)["spec"]["template"]["spec"]["containers"][0]["image"]

    assert images.KUBE_PROXY in control_plane.upgrade_kube_proxy("--dry-run")
    follow("Keep kubeadm from undoing it")
    assert image_after_upgrade() == images.VIPLINE


def test_a_rollback_gives_every_node_back(workload):
    with workload.losing_nothing():
        follow("Roll back")
        workload.see_a_change_arrive()
    assert (owners(), proxies()) == ([{"kube-proxy"}] * 2, ["kube-proxy"] * 2)


def test_the_chart_replaces_kube_proxy_in_nftables_mode(workload):
    with workload.losing_nothing():
        follow("Try the chart on one node", ("--set ", "--set minReadySeconds=0 --set "))
        assert proxies() == [f"{__version__} nftables", "kube-proxy"]
        follow("Give the chart every node")
        workload.see_a_change_arrive()
    assert (owners(), proxies()) == ([{"vipline"}] * 2, [f"{__version__} nftables"] * 2)


def test_kube_proxy_replaces_the_chart(workload):
    with workload.losing_nothing():
        follow("Go back from the chart")
        workload.see_a_change_arrive()
    assert (owners(), proxies()) == ([{"kube-proxy"}] * 2, ["kube-proxy"] * 2)


def test_the_first_release_is_upgraded_in_nftables_mode(workload):
    shell("""k get configmap kube-proxy -o yaml | sed 's/^    mode: ""$/    mode: nftables/' | k replace -f -""")
    with workload.losing_nothing():
        follow("Roll out", with_image(images.FIRST_RELEASE, pauses=False))
        assert proxies() == ["0.1.0 nftables"] * 2
        follow("Roll out", with_image(images.VIPLINE, pauses=False))
        workload.see_a_change_arrive()
    assert (owners(), proxies()) == ([{"vipline"}] * 2, [f"{__version__} nftables"] * 2)


@contextlib.contextmanager
def replacing_endpoints():
    """One more Pod of the streams' Service is replaced again and again. Its old address then answers nobody."""
    turns = itertools.count()

    def replace():
        turn = next(turns)
        server = pod(f"extra-{turn}", "web", NODES[turn % len(NODES)].name)
        # As any Pod should, it goes on serving for a while, here longer than a proxy takes to be replaced.
        server["spec"]["containers"][0]["lifecycle"] = {"preStop": {"sleep": {"seconds": 20}}}
        server["spec"]["terminationGracePeriodSeconds"] = 25
        server["metadata"]["labels"]["extra"] = "true"
        apply(server)
        retry("kubectl", "wait", "--for=condition=Ready", "--timeout=10s", f"pod/extra-{turn}")
        run("kubectl", "delete", "--wait=false", "--ignore-not-found", "pod", f"extra-{turn - 1}")

    replace()
    with repeating(replace, 4):
        yield
    run("kubectl", "delete", "pods", "--selector=extra")


def test_a_rollback_from_nftables_mode_loses_nothing_while_endpoints_are_replaced(workload):
    revisions = get("controllerrevisions", SYSTEM, "--selector=k8s-app=kube-proxy")["items"]
    revision = max(entry["revision"] for entry in revisions if images.KUBE_PROXY in json.dumps(entry["data"]))
    with workload.counting() as failures, replacing_endpoints():
        follow("Roll back", ("rollout undo", f"rollout undo --to-revision={revision}"))
    # An open connection ends with its Pod, whatever the proxy.
    assert {key: failed for key, failed in failures.items() if key[1] != "open connection"} == {}
    assert owners() == [{"kube-proxy"}] * 2


def test_a_cluster_with_no_proxy_gets_one_from_the_plain_manifest(workload):
    shell("k delete daemonset kube-proxy --cascade=foreground")
    for node in NODES:
        run(f"on-{node.name}", "vipline", "cleanup")
    assert (owners(), ask(WEB, origin=NODE1.name)) == ([set()] * 2, [])
    follow("With a plain manifest")
    with workload.losing_nothing():
        workload.see_a_change_arrive()
    assert proxies() == [f"{__version__} nftables"] * 2
    assert refusals() == []


def test_a_node_that_loses_all_its_rules_gets_ours_back(workload):
    with workload.counting() as failures:
        run(f"on-{NODE1.name}", "nft", "flush", "ruleset")
        patiently(owners, [{"vipline"}] * 2)
    # Attempts that met the gap have failed, but the count ends only once every stream is answered again.
    assert {node for node, _ in failures} <= {NODE1.name}
    assert "another program changed our rules" in log()


def test_the_chart_runs_iptables_mode_without_privilege(workload):
    metrics = "metrics.expose=true,metrics.perService=true"
    with workload.losing_nothing():
        shell("manifest daemonset | k delete --cascade=foreground -f -")
        follow("Helm", ("--set ", f"--set mode=iptables,minReadySeconds=0,{metrics} --set "))
        workload.see_a_change_arrive()
    assert proxies() == [f"{__version__} iptables"] * 2
    assert refusals() == []


def test_the_alerts_and_the_dashboard_ask_for_what_is_exported(workload, tmp_path):
    targets = [f"{node.address}:10249" for node in NODES]
    apply(service("nobody", "10.96.0.83", "nobody"))

    def unknown_after_a_failure():
        ask("10.96.0.83", origin=NODE1.name)
        return unknown_metrics(targets[0])

    patiently(unknown_after_a_failure, set())
    assert queries_without_data(targets, tmp_path) == []


def test_the_chart_runs_userspace_mode_without_privilege(workload):
    with workload.losing_nothing():
        follow("Helm", ("--set ", "--set mode=userspace,minReadySeconds=0,maxUnavailable=2 --set "))
        workload.see_a_change_arrive()
    assert proxies() == [f"{__version__} userspace"] * 2


def test_a_sidecar_has_its_rules_in_before_the_application_starts(workload):
    text = (CHECKOUT / "deploy/sidecar.yaml").read_text()
    for example, node in zip(("192.0.2.10", "192.0.2.11"), NODES, strict=True):
        text = text.replace(example, address_of(f"web-{node.name}"))
    services, pod = yaml.safe_load_all(text.replace("        ports: [{port: 5432}]", "        ports: [{port: 8080}]"))
    # It makes one attempt, at once, and is not started again.
    script = "import socket; it = socket.create_connection(('10.96.0.20', 5432)); it.send(b'\\n'); print(it.recv(99))"
    pod["spec"]["containers"][0] |= {"image": images.TOOLBOX, "command": ["python3", "-c", script]}
    pod["spec"]["restartPolicy"] = "Never"
    apply(services, pod)
    patiently(lambda: "terminated" in json.dumps(get("pod/app-with-vipline")["status"].get("containerStatuses")))
    assert "web-node" in retry("kubectl", "logs", "app-with-vipline", "--container=app")
