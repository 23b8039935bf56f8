"""`diff` on manifests as they are kept in git, by themselves or laid over a cluster."""

import json

import pytest
from click.testing import CliRunner

from support.commands import CLUSTER_FLAGS, write_manifests
from support.manifests import annotated, endpoint_slice, node, pod, pod_endpoint, service
from support.scripted_api import ScriptedApi
from vipline.cli.app import vipline

CART = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: cart}
spec:
  replicas: 2
  selector: {matchLabels: {app: cart}}
  template:
    metadata: {labels: {app: cart}}
    spec: {containers: [{name: cart, image: "cart:1", ports: [{name: grpc, containerPort: 7070}]}]}
---
apiVersion: v1
kind: Service
metadata: {name: cart}
spec: {type: ClusterIP, selector: {app: "cart"}, ports: [{name: api, port: 80, targetPort: grpc}]}
"""
BY_NUMBER = CART.replace("targetPort: grpc", "targetPort: 7070")
NODE_PORT = CART.replace("ClusterIP", "NodePort")
NO_POD = "now refuses all connections (no running Pod matches its selector app={})"
NO_PORT = "now refuses all connections (none of its Pods has a TCP port named {}, which is its targetPort)"
R, S = "10.244.2.31", "10.244.2.32"


def diff(*arguments):
    result = CliRunner().invoke(vipline, ["diff", *CLUSTER_FLAGS, *map(str, arguments)], catch_exceptions=False)
    return result.exit_code, result.stdout


def said(*arguments):
    """Each consequence, with a "!" if it breaks traffic."""
    status, text = diff("-o", "json", *arguments)
    found = [f"{'!' * consequence['breaks']}{consequence['text']}" for consequence in json.loads(text)["consequences"]]
    assert status == bool(found)
    return found


@pytest.fixture(autouse=True)
def _logging_stays_as_it_is(monkeypatch):
    monkeypatch.setattr("vipline.runtime.logs.configure", lambda *_, **__: None)


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        if isinstance(content, list):
            return write_manifests(tmp_path / f"{name}.json", content)
        (path := tmp_path / f"{name}.yaml").parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
        return path

    return save


@pytest.mark.parametrize(
    ("old", "edit", "desired"),
    [
        (CART, ("cart:1", "cart:2"), []),
        (CART, ("  replicas: 2\n", ""), []),
        (BY_NUMBER, ("name: grpc", "name: rpc"), []),
        (CART, ('app: "cart"', 'app: "crat"'), ["!" + NO_POD.format("crat")]),
        (CART, ("replicas: 2", "replicas: 0"), ["!" + NO_POD.format("cart")]),
        (CART, ("targetPort: grpc", "targetPort: http"), ["!" + NO_PORT.format("http")]),
        (CART, ("name: grpc", "name: rpc"), ["!" + NO_PORT.format("grpc")]),
        (CART, ("7070", "7071"), ["now sends to port 7071, not 7070"]),
        (
            BY_NUMBER,
            ("containerPort: 7070", "containerPort: 7071"),
            ["!sends to port 7070, which its Pods do not declare"],
        ),
        (
            BY_NUMBER,
            ("targetPort: 7070", "targetPort: 707"),
            ["!sends to port 707, which its Pods do not declare", "now sends to port 707, not 7070"],
        ),
        (CART, ("replicas: 2", "replicas: 1"), ["loses placeholder Pod default/cart-1; 1 remains"]),
        (CART, ("ClusterIP", "NodePort"), ["newly open to outside on a placeholder node port"]),
        (NODE_PORT, ("NodePort", "ClusterIP"), ["!no longer open to outside on a placeholder node port"]),
        (NODE_PORT, ("NodePort", "LoadBalancer"), ["newly open to outside on a placeholder load-balancer address"]),
        (
            CART,
            ("kind: Service", "kind: Secret"),
            ["!no longer answers on a placeholder cluster IP (the Service is deleted)"],
        ),
        (
            CART,
            ("port: 80", "port: 81"),
            ["!no longer answers on a placeholder cluster IP", "is new on a placeholder cluster IP, with 2 endpoints"],
        ),
    ],
)
def test_an_edit_is_seen_for_what_it_is(saved, old, edit, desired):
    assert edit[0] in old
    assert said("--from", saved("old", old), "-f", saved("new", old.replace(*edit))) == desired


@pytest.mark.parametrize("kind", ["StatefulSet", "DaemonSet", "ReplicaSet"])
@pytest.mark.parametrize("mode", ["nftables", "iptables", "ipvs", "userspace"])
def test_every_workload_and_mode_gives_the_same_words(saved, kind, mode):
    old = CART.replace("Deployment", kind)
    files = "--from", saved("old", old), "-f", saved("new", old.replace('"cart"', "crat"))
    assert said(*files, "--proxy-mode", mode) == ["!" + NO_POD.format("crat")]


def test_what_breaks_traffic_comes_first_and_can_alone_fail_the_check(saved):
    def shop(web_pod, node_port=None, db=(S,)):
        endpoints = [pod_endpoint("web-1", "10.244.0.12"), R, S]
        web = service("web", "10.96.0.1", protocols=["TCP"], node_port=node_port), endpoint_slice("web", endpoints)
        return [*web, web_pod, service("zone", "10.96.0.2", protocols=["UDP"]), endpoint_slice("zone", db, family=4)]

    old, failed = saved("old", shop(pod("web-1", "10.244.0.12"))), pod("web-1", "10.244.0.12", phase="Failed")
    harmless, harmful = saved("harmless", shop(failed, 30080)), saved("harmful", shop(failed, 30080, db=()))
    assert [diff("--from", old, "-f", new, "--fail-on=breakage")[0] for new in (harmless, harmful)] == [0, 1]
    assert diff("--from", old, "-f", harmful)[1].splitlines()[:3] == [
        "! default/zone:80/udp now refuses all connections (it has no endpoint)",
        "  default/web:80 loses 10.244.0.12 (terminal Pod); 2 remain",
        "  default/web:80 newly open to outside on 30080",
    ]


@pytest.mark.parametrize(
    ("fields", "desired"),
    [
        ({"loadBalancerSourceRanges": ["10.0.0.0/9"]}, ["!on 203.0.113.1:80 now admits only 10.0.0.0/9"]),
        ({"loadBalancerSourceRanges": ["10.0.0.0/7"]}, ["on 203.0.113.1:80 now admits only 10.0.0.0/7"]),
        ({"sessionAffinity": "ClientIP"}, ["now has session affinity for 10800 s"]),
        (
            {"externalTrafficPolicy": "Local"},
            [
                "!on 203.0.113.1:80 for outside clients now drops all connections (no endpoint on this node)",
                "on 203.0.113.1:80 now keeps the addresses of Pods",
            ],
        ),
    ],
)
def test_policies_are_put_in_words(saved, fields, desired):
    def web(**fields):
        fields = {"protocols": ["TCP"], "ingress": ["203.0.113.1"], "loadBalancerSourceRanges": ["10.0.0.0/8"]} | fields
        return [service("web", "10.96.0.1", **fields), endpoint_slice("web", [R])]

    found = said("--from", saved("old", web()), "-f", saved("new", web(**fields)))
    assert [it for it in found if "node port" not in it] == desired


def test_shares_are_shown(saved):
    web, web_slice = service("web", "10.96.0.1"), endpoint_slice("web", [pod_endpoint("canary", R), S])
    files = "--from", saved("old", [web, web_slice]), "-f", saved("new", [annotated(web, split="canary=10"), web_slice])
    assert said(*files) == [f"now shares connections as {S} 90%, {R} 10%"] * 2


def test_a_placeholder_is_plainly_one_and_is_never_rendered(saved):
    text = diff("--from", saved("old", "# nothing"), "-f", new := saved("new", CART), "--rules")[1]
    assert all(
        f" is a placeholder for {it}." in text for it in ("the cluster IP of default/cart", "Pod default/cart-1")
    )
    assert "default/cart" not in CliRunner().invoke(vipline, ["render", "-f", str(new)]).stdout


def test_a_cluster_ip_that_is_no_longer_given_is_kept_with_a_warning(saved, caplog):
    pinned = CART.replace("type: ClusterIP", "clusterIP: 10.96.0.7")
    assert said("--from", saved("old", pinned), "-f", saved("new", CART)) == []
    assert "default/cart loses its clusterIP" in caplog.text


def test_too_many_replicas_are_refused(saved, caplog):
    assert diff("--from", saved("old", CART), "-f", saved("new", CART.replace(": 2", ": 2000000000"))) == (2, "")
    assert "more replicas than the limit of 100,000" in caplog.text


def test_subdirectories_are_read_on_request(saved, tmp_path):
    saved("old/apps/cart/all", CART)
    saved("new/apps/cart/all", CART.replace('"cart"', "crat"))
    saved("new/.git/broken", "{")
    (tmp_path / "new/apps/loop").symlink_to(tmp_path / "new")
    directories = "--from", tmp_path / "old", "-f", tmp_path / "new"
    assert (said(*directories), said("-R", *directories)) == ([], ["!" + NO_POD.format("crat")])


def test_markdown_keeps_names_as_text(saved):
    name = json.dumps("```\n</details>@all")
    files = "--from", saved("old", CART), "-f", saved("new", CART.replace('"cart"', name))
    lines = diff(*files, "-o", "markdown")[1].splitlines()
    assert lines[0].startswith("**vipline:**")
    assert (lines[2], "@all" in lines[3], lines[4]) == ("````diff", True, "````")


def test_markdown_fits_in_a_comment(saved):
    many = [service(f"s{n}", f"10.96.{n // 250}.{n % 250 + 1}") for n in range(1000)]
    text = diff("--from", saved("old", many), "-f", saved("new", "# nothing"), "-o", "markdown", "--rules")[1]
    assert (len(text) < 65536, text.count(" more lines\n")) == (True, 2)


def cluster(*, with_pods):
    """What `kubectl get` gives once CART, as a NodePort, has been applied."""
    names, ports = (
        {"cart-7d9-abc": R, "cart-7d9-xyz": S},
        [{"name": "api", "port": 80, "targetPort": "grpc", "nodePort": 30080}],
    )
    containers = [{"ports": [{"name": "grpc", "containerPort": 7070}]}]
    cart_slice = endpoint_slice("cart", [pod_endpoint(*it) for it in names.items()]) | {
        "ports": [{"name": "api", "port": 7070}]
    }
    pods = [
        pod(name, address, labels={"app": "cart", "hash": "7d9"}, containers=containers)
        for name, address in names.items()
    ]
    cart = service("cart", "10.96.0.7", type="NodePort", ports=ports, selector={"app": "cart"})
    return [node(), cart, cart_slice, *pods * with_pods]


@pytest.mark.parametrize("with_pods", [True, False])
@pytest.mark.parametrize(
    ("edit", "desired"),
    [
        (("cart:1", "cart:2"), []),
        (('app: "cart"', 'app: "crat"'), ["!" + NO_POD.format("crat")]),
        (("name: grpc", "name: rpc"), ["!" + NO_PORT.format("grpc")]),
        (("7070", "7071"), ["now sends to port 7071, not 7070"]),
        (("replicas: 2", "replicas: 0"), ["!" + NO_POD.format("cart")]),
        (("replicas: 2", "replicas: 3"), ["gains placeholder Pod default/cart-0; 3 in all"]),
        (("NodePort", "ClusterIP"), ["!no longer open to outside on 30080"]),
    ],
)
def test_manifests_are_laid_over_a_dump(saved, with_pods, edit, desired):
    assert (
        said("-f", saved("dump", cluster(with_pods=with_pods)), "--overlay", saved("new", NODE_PORT.replace(*edit)))
        == desired
    )


def test_what_a_branch_no_longer_has_is_deleted_from_a_live_cluster(saved):
    deployment, cart = NODE_PORT.split("---")
    with ScriptedApi() as api:
        api.put(*cluster(with_pods=True))
        source = f"--master={api.url}", "--from", saved("old", NODE_PORT)
        assert said(*source, "--overlay", saved("new", cart)) == ["!" + NO_POD.format("cart")]
        assert (
            said(*source, "--overlay", saved("new", deployment))[0]
            == "!no longer answers on 10.96.0.7 (the Service is deleted)"
        )
