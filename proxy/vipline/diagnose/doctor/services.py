"""Services that are not served as they ask, as far as their objects tell."""

import shlex
from collections import defaultdict

from vipline.diagnose.doctor.context import Context
from vipline.diagnose.traffic.frontends import endpoints_of
from vipline.model import Frontend, Kind
from vipline.report.diagnosis import Finding, Note, Results
from vipline.tracker import queries
from vipline.wording import some


def kubectl(service: str, verb: str, after: str = "") -> str:
    namespace, _, name = service.partition("/")
    return f"kubectl -n {shlex.quote(namespace)} {verb} {shlex.quote(name)}{after}"


def list_endpoints(service: str) -> str:
    namespace, _, name = service.partition("/")
    label = f"kubernetes.io/service-name={name}"
    return shlex.join(["kubectl", "-n", namespace, "describe", "endpointslices", "-l", label])


def check_selectors(context: Context) -> Results:
    """A port that has endpoints in one family has a selector and a targetPort that match."""
    ports: dict[tuple[str, str], list[Frontend]] = defaultdict(list)
    for frontend in context.frontends:
        if frontend.kind is Kind.CLUSTER_IP:
            ports[frontend.service, frontend.port_name].append(frontend)
    empty: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (service, _), frontends in ports.items():
        if not any(map(endpoints_of, frontends)):
            reasons = [queries.why_no_endpoint(context.tracker, frontend) for frontend in frontends]
            if all(reasons):
                empty[service, min(filter(None, reasons), key=lambda reason: "selector" in reason)] += (
                    str(frontend.key) for frontend in frontends
                )
    for (service, reason), keys in empty.items():
        evidence = [f"Connections to {some(keys)} are refused."]
        fix = kubectl(service, "edit service", "  # or start its Pods")
        yield Finding("no-endpoints", f"Service {service} has no endpoint: {reason}", evidence, fix, [service])


def check_load_balancers(context: Context) -> Results:
    waiting = []
    for name in [context.service] if context.service else context.tracker.services():
        service = context.tracker.find_service(name)
        if service and service.spec and service.spec.type == "LoadBalancer" and not service.spec.external_ips:
            status = service.status and service.status.load_balancer
            if not (status and status.ingress):
                waiting.append(name)
    if waiting:
        evidence = [
            "status.loadBalancer.ingress is empty. A Service proxy neither assigns nor announces addresses.",
            "A cloud's controller must do that or, on bare metal, something such as MetalLB or kube-vip.",
        ]
        fix = kubectl(waiting[0], "describe service", "  # with no Events, no such controller is at work")
        yield Finding("load-balancer", f"LoadBalancer Service {some(waiting)} has no address", evidence, fix, waiting)


def check_problems(context: Context) -> Results:
    others = set()
    for problem in context.tracker.problems():
        service = problem.service
        if context.service not in ("", service):
            continue
        if problem.kind in ("ejected", "steered"):
            continue  # `EndpointCheck` probes it.
        if problem.kind == "conflict":
            summary = f"Service {service} claims what another Service has"
            yield Finding("conflict", summary, [problem.message], kubectl(service, "edit service"), [service])
        elif context.service:
            yield Note("services", problem.message)
        else:
            others.add(service)
    if others:
        yield Note("services", f"`vipline status` has a warning about {some(sorted(others))}")
