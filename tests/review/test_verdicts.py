"""What counts as breakage, and what cannot be judged."""

import pytest

from support.repositories import NO_POD, PLAIN, service, under, workload

PODS = {"deployment.yaml": workload()}


@pytest.mark.parametrize(
    "kind", ["argoproj.io/v1alpha1 Rollout", "v1 ReplicationController", "apps.kruise.io/v1alpha1 CloneSet"]
)
def test_any_object_with_a_pod_template_stands_for_its_pods(pull_request, kind):
    old = PLAIN | {"deployment.yaml": workload(kind)}
    assert pull_request(old, old | {"service.yaml": service(app="wbe")}).said == ["! " + NO_POD.format("wbe")]


def test_a_rollout_may_borrow_the_template_of_a_deployment(pull_request):
    rollout = "apiVersion: argoproj.io/v1alpha1\nkind: Rollout\nmetadata: {name: web}\n"
    new = {
        "deployment.yaml": workload().replace("replicas: 2", "replicas: 0"),
        "rollout.yaml": rollout + "spec: {replicas: 2, workloadRef: {kind: Deployment, name: web}}\n",
    }
    assert pull_request(PLAIN, PLAIN | new).status == 0


@pytest.mark.parametrize(
    ("new", "desired"),
    [
        (service(app="wbe"), "? default/web cannot be judged: its selector changes from app=web to app=wbe"),
        (service(port="port: 80, targetPort: 81"), "? default/web:80 cannot be judged: its targetPort changes from"),
    ],
)
def test_a_change_beside_an_operators_pods_is_flagged(pull_request, new, desired):
    status, (line,), _ = pull_request({"service.yaml": service()}, {"service.yaml": new})
    assert (status, line[: len(desired)]) == (0, desired)


@pytest.mark.parametrize(
    ("label", "selector", "is_typo"),
    [
        ("web", "wbe", True),
        ("web", "Web", True),
        ("frontend", "fronted", True),
        ("frontend", "frontand", True),
        ("front-end", "front_end", True),
        ("web-app", "web", True),
        ("web", "postgres", False),
        ("api-v1", "api-v2", False),
        ("shard-a", "shard-b", False),
    ],
)
def test_a_new_selector_is_a_typo_or_has_its_pods_elsewhere(pull_request, label, selector, is_typo):
    pods = {"deployment.yaml": workload(app=label)}
    status, said, _ = pull_request(pods, pods | {"service.yaml": service(app=selector)})
    desired = f"! default/web can never work: its selector app={selector} just misses app={label}"
    assert (status, said[0] == desired, said[0].startswith("?")) == (int(is_typo), is_typo, not is_typo)


@pytest.mark.parametrize(
    ("pods", "target", "desired"),
    [
        (workload(), "http", None),
        (workload(), 8080, None),
        (workload(ports="[]"), 8081, None),
        (workload(), "https", "! default/web:80 can never work: none of its Pods has a TCP port named https"),
        (workload(), 8081, "! default/web:80 sends to port 8081, which its Pods do not declare"),
        (workload(sidecar="{name: logs}"), 8081, "! default/web:80 sends to port 8081, which its Pods do not declare"),
        (
            workload(ports="[]", sidecar="{name: metrics, ports: [{containerPort: 9102}]}"),
            8081,
            "? default/web:80 sends to port 8081, which its Pods do not declare",
        ),
    ],
)
def test_the_target_port_of_a_new_service(pull_request, pods, target, desired):
    old = {"deployment.yaml": pods}
    said = pull_request(old, old | {"service.yaml": service(port=f"port: 80, targetPort: {target}")}).said
    assert next((line for line in said if line[0] in "!?"), None) == desired


def test_declaring_a_first_and_unrelated_port_is_harmless(pull_request):
    old, new = (PLAIN | {"deployment.yaml": workload(ports=ports)} for ports in ("[]", "[{containerPort: 9102}]"))
    assert pull_request(old, new) == (0, [], [])


def balanced(name="web", address="203.0.113.1", port="port: 80"):
    return service(name, port=f"{port}, targetPort: 8080", more=f"type: LoadBalancer\n  loadBalancerIP: {address}")


def test_a_changed_load_balancer_ip_is_breakage(pull_request):
    found = pull_request(PODS | {"web.yaml": balanced()}, PODS | {"web.yaml": balanced(address="203.0.113.2")})
    assert found[:2] == (1, ["! default/web its loadBalancerIP changes from 203.0.113.1 to 203.0.113.2"])


@pytest.mark.parametrize(
    ("address", "port", "claimed"),
    [
        ("203.0.113.1", "port: 80", "port 80/tcp of loadBalancerIP 203.0.113.1"),
        ("203.0.113.1", "port: 81", None),
        ("203.0.113.1", "port: 80, protocol: TCP, nodePort: 30081", "port 80/tcp of loadBalancerIP 203.0.113.1"),
        ("203.0.113.2", "port: 80, nodePort: 30080", "node port 30080/tcp"),
        ("203.0.113.1", "port: 80, protocol: UDP, nodePort: 30080", None),
    ],
)
def test_a_second_claim_is_breakage(pull_request, address, port, claimed):
    old = {"deployment.yaml": workload(ports="[]"), "web.yaml": balanced(port="port: 80, nodePort: 30080")}
    status, said, _ = pull_request(old, old | {"api.yaml": balanced("api", address, port)})
    desired = [f"! default/api:80 claims {claimed}, and so does default/web"] if claimed else []
    assert (status, [line for line in said if line.startswith("! default/api")]) == (len(desired), desired)


def test_two_environments_may_claim_the_same(pull_request):
    files = PODS | {"web.yaml": balanced(port="port: 80, nodePort: 30080")}
    assert pull_request(under("prod", files), under("prod", files) | under("test", files)).status == 0


def test_a_headless_service_that_loses_its_pods_is_breakage(pull_request):
    old, new = (PODS | {"web.yaml": service(app=app, more="clusterIP: None")} for app in ("web", "wbe"))
    desired = "! default/web is headless, and its name no longer resolves (no Pod matches app=wbe)"
    assert pull_request(old, new)[:2] == (1, [desired])


def test_one_of_two_workloads_stops_matching(pull_request):
    job = {"job.yaml": workload("batch/v1 Job")}
    said = pull_request(PLAIN | job, PLAIN | job | {"deployment.yaml": workload(app="wbe")}).said
    assert said[0] == "? default/web cannot be judged: it no longer selects Deployment web, and still selects Job web"


def test_a_target_port_that_moves_between_undeclared_ports(pull_request):
    old = PLAIN | {"deployment.yaml": workload(ports="[]")}
    status, said, _ = pull_request(old, old | {"service.yaml": service(port="port: 80, targetPort: 81")})
    desired = "? default/web:80 cannot be judged: its targetPort changes from 8080 to 81, and its Pods declare neither"
    assert (status, said[0]) == (0, desired)


@pytest.mark.parametrize(("backend", "status"), [("name: http", 1), ("number: 80", 0)])
def test_a_renamed_port_that_an_ingress_names(pull_request, backend, status):
    rule = f"{{http: {{paths: [{{backend: {{service: {{name: web, port: {{{backend}}}}}}}}}]}}}}"
    ingress = f"apiVersion: networking.k8s.io/v1\nkind: Ingress\nmetadata: {{name: shop}}\nspec: {{rules: [{rule}]}}"
    old, new = (
        PODS | {"ingress.yaml": ingress, "service.yaml": service(port=f"name: {name}, port: 80, targetPort: 8080")}
        for name in ("http", "www")
    )
    found = pull_request(old, new)
    lines = ["! default/web:80 is no longer named http, which Ingress shop sends to"] * status
    assert (found.status, [line for line in found.said if line[0] == "!"]) == (status, lines)


@pytest.mark.parametrize(
    ("argument", "status"), [("--port=9090", 0), ("--listen=0.0.0.0:9090", 0), ("--db=db:9090", 1), ("--port=19090", 1)]
)
def test_a_port_in_the_arguments_is_declared(pull_request, argument, status):
    old = PLAIN | {"deployment.yaml": workload(ports=f"[{{containerPort: 8080}}], args: ['{argument}']")}
    assert pull_request(old, old | {"service.yaml": service(port="port: 80, targetPort: 9090")}).status == status


def test_the_pods_of_a_rollouts_experiment_may_exist(pull_request):
    steps = "[{experiment: {templates: [{name: a, metadata: {labels: {app: web-test}}}]}}]"
    pods = {"rollout.yaml": workload("argoproj.io/v1alpha1 Rollout") + f"  strategy: {{canary: {{steps: {steps}}}}}"}
    status, said, _ = pull_request(pods, pods | {"service.yaml": service(app="web-test")})
    assert (status, [line for line in said if line[0] in "!?"]) == (0, [])


@pytest.mark.parametrize(("spec", "mark"), [("replicas: 2", "?"), ("endpoints: []", "!")])
def test_an_operator_may_take_over_the_pods(pull_request, spec, mark):
    resource = f"apiVersion: example.test/v1\nkind: Thing\nmetadata: {{name: web}}\nspec: {{{spec}}}"
    assert pull_request(PLAIN, {"service.yaml": service(), "thing.yaml": resource}).said[0][0] == mark


def test_an_operator_that_was_there_before_excuses_nothing(pull_request):
    resource = {"thing.yaml": "apiVersion: example.test/v1\nkind: Thing\nmetadata: {name: web}\nspec: {replicas: 2}"}
    assert pull_request(PLAIN | resource, {"service.yaml": service()} | resource).status == 1
