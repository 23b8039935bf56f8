"""Services that are not served as they ask, as far as their objects tell."""

import shlex
from collections import defaultdict

from vipline.diagnose.doctor.context import Context, endpoints_of
from vipline.model import Frontend, Kind
from vipline.report import some
from vipline.report.diagnosis import Finding, Note, Results
from vipline.tracker import queries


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
            reasons = [queries.why_no_endpoint(context.tracker, it) for it in frontends]
            if all(reasons):
                empty[service, min(filter(None, reasons), key=lambda it: "selector" in it)] += (
                    str(frontend.key) for frontend in frontends
                )
    for (service, reason), keys in empty.items():
        evidence = [f"Connections to {some(keys)} are refused."]
        fix = kubectl(service, "edit service", "  # or start its Pods")
        yield Finding("no-endpoints", f"Service {service} has no endpoint: {reason}", evidence, fix, [service])


def check_problems(context: Context) -> Results:
    others = set()
    for problem in context.tracker.problems():
        service = problem.service
        if context.service not in ("", service):
            continue
        if problem.kind == "ejected":
            fix = f"vipline doctor {shlex.quote(service)}  # it comes back by itself once it answers"
            if context.service:
                yield Note("ejected", problem.message)
                continue
            yield Finding("ejected", f"Service {service} has an ejected endpoint", [problem.message], fix, [service])
        elif problem.kind == "conflict":
            summary = f"Service {service} claims what another Service has"
            yield Finding("conflict", summary, [problem.message], kubectl(service, "edit service"), [service])
        elif context.service:
            yield Note("services", problem.message)
        else:
            others.add(service)
    if others:
        yield Note("services", f"`vipline status` has a warning about {some(sorted(others))}")
