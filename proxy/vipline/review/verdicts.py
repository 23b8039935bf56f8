"""What comparing frontends cannot show: a Service that can never work, a port claimed twice, and what is unknown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence, Set

from vipline.impact.consequences import Consequence
from vipline.kube.objects import (
    Container,
    Endpoints,
    EndpointSlice,
    Key,
    Pod,
    Service,
    ServicePort,
    ServiceSpec,
    key_of,
)
from vipline.review.cluster import Cluster, Labels, PodsByLabel
from vipline.review.near_misses import NearMisses
from vipline.review.placeholders import cluster_ips
from vipline.review.pods import sample_pod
from vipline.review.workloads import AddressRequest, IngressBackends, OperatorResource
from vipline.tracker.store import owner_of
from vipline.wording import some

_ELSEWHERE = "no workload here has those labels, so an operator or another repository may make its Pods"


def verdicts(before: Cluster, after: Cluster, inferred: Set[Key] = frozenset()) -> list[Consequence]:
    """Both have their Pods, and no placeholders yet. Of `inferred` Pods, only some ports are known."""
    checker = _SelectorChecker(before, after, inferred)
    found = [consequence for key in sorted(after.of(Service)) for consequence in checker.check(key)]
    return [
        *found,
        *_changed_addresses(before, after),
        *_double_claims(before, after),
        *_lost_ingress_ports(before, after),
    ]


def _spec(cluster: Cluster, key: Key) -> ServiceSpec | None:
    service = cluster.of(Service).get(key)
    return service.spec if service and service.spec and service.spec.type != "ExternalName" else None


def _selector_text(labels: Labels | None) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted((labels or {}).items()))


def _protocol(port: ServicePort) -> str:
    return port.protocol or "TCP"


def _port_name(port: ServicePort) -> str:
    return f"{port.port}" if _protocol(port) == "TCP" else f"{port.port}/{_protocol(port).lower()}"


def _possible_pods(cluster: Cluster) -> dict[Key, Pod]:
    """A workload with no replicas counts, since an autoscaler may give it some."""
    return cluster.of(Pod) | {key_of(pod): pod for pod in map(sample_pod, cluster.workloads())}


class _SelectorChecker:
    def __init__(self, before: Cluster, after: Cluster, inferred: Set[Key]) -> None:
        self._before = before
        self._after = after
        self._inferred = inferred
        self._old_pods = PodsByLabel(before.of(Pod))
        self._new_pods = PodsByLabel(after.of(Pod))
        self._old_possible_pods = PodsByLabel(_possible_pods(before))
        self._new_possible_pods = PodsByLabel(_possible_pods(after))
        self._workloads = {key_of(sample_pod(workload)) for workload in after.workloads()}
        self._near_misses = NearMisses(after, self._new_possible_pods)
        owners = (owner_of(*item) for item in after.of(EndpointSlice).items())
        self._has_own_endpoints = {*owners, *after.of(Endpoints)}

    def check(self, key: Key) -> Iterator[Consequence]:
        old = _spec(self._before, key)
        new = _spec(self._after, key)
        name = "/".join(key)
        if not new:
            return
        if old and self._old_pods.select(key[0], old.selector):
            if "None" in cluster_ips(new) and new.selector and not self._new_pods.select(key[0], new.selector):
                text = f"is headless, and its name no longer resolves (no Pod matches {_selector_text(new.selector)})"
                yield Consequence(name, "", text, breaks=True)
        elif not self._new_possible_pods.select(key[0], new.selector):
            yield from self._without_pods(key, old, new)
        pods = [
            pod for pod in self._new_possible_pods.select(key[0], new.selector) if key_of(pod) not in self._inferred
        ]
        if pods and key not in self._has_own_endpoints:
            yield from self._new_ports(key, old, new, pods)
            if old:
                yield from _moved_target_ports(
                    key, old, new, self._old_possible_pods.select(key[0], old.selector), pods
                )
                yield from self._unmatched_workloads(key, old, pods)

    def _unmatched_workloads(self, key: Key, old: ServiceSpec, pods: Sequence[Pod]) -> Iterator[Consequence]:
        """A second workload that still matches, such as a Job with the same labels, may not serve at all."""
        matched = self._workloads.intersection(map(key_of, self._old_possible_pods.select(key[0], old.selector)))
        remaining = matched.intersection(map(key_of, pods))
        if remaining and remaining != matched:
            lost = some(name for _, name in sorted(matched - remaining))
            text = f"it no longer selects {lost}, and still selects {some(name for _, name in sorted(remaining))}"
            yield Consequence("/".join(key), "", f"cannot be judged: {text}", uncertain=True)

    def _without_pods(self, key: Key, old: ServiceSpec | None, new: ServiceSpec) -> Iterator[Consequence]:
        name = "/".join(key)
        selector = _selector_text(new.selector)
        if old and (old.selector or {}) == (new.selector or {}):
            targets = {(port.port, _protocol(port)): port.target_port or port.port for port in old.ports or ()}
            for port in new.ports or () if new.selector and key not in self._has_own_endpoints else ():
                now = port.target_port or port.port
                if (was := targets.get((port.port, _protocol(port)), now)) != now:
                    text = f"cannot be judged: its targetPort changes from {was} to {now}, and its Pods are not here"
                    yield Consequence(name, _port_name(port), text, uncertain=True)
            return
        was_foreign = old and old.selector and not self._old_possible_pods.select(key[0], old.selector)
        if old and was_foreign:
            text = f"its selector changes from {_selector_text(old.selector)} to {selector or 'none'}, and {_ELSEWHERE}"
            yield Consequence(name, "", f"cannot be judged: {text}", uncertain=True)
        elif new.selector and key not in self._has_own_endpoints:
            if not _operator(self._after, key, new.selector) and (meant := self._near_misses.find(key, new.selector)):
                yield Consequence(
                    name, "", f"can never work: its selector {selector} just misses {_selector_text(meant)}", True
                )
            else:
                yield Consequence(
                    name, "", f"cannot be judged: it selects {selector}, and {_ELSEWHERE}", uncertain=True
                )

    def _new_ports(
        self, key: Key, old: ServiceSpec | None, new: ServiceSpec, pods: Sequence[Pod]
    ) -> Iterator[Consequence]:
        """What happens to a port that was there already shows in its frontends."""
        known = {(port.port, _protocol(port)) for port in old.ports or ()} if old else set()
        containers = [container for pod in pods for container in _containers(pod)]
        for port in (port for port in new.ports or () if (port.port, _protocol(port)) not in known):
            target = port.target_port or port.port
            place = "/".join(key), _port_name(port)
            if _declares_target(pods, port):
                continue
            if isinstance(target, str):
                text = f"can never work: none of its Pods has a {_protocol(port)} port named {target}"
                yield Consequence(*place, text, breaks=True)
            elif any(container.ports for container in containers) and "None" not in cluster_ips(new):
                # If only a sidecar declares ports, the application may listen on any. So may one that works already.
                is_sure = not old and all(container.ports for pod in pods for container in _containers(pod)[:1])
                text = f"sends to port {target}, which its Pods do not declare"
                yield Consequence(*place, text, breaks=is_sure, uncertain=not is_sure)


def _declares_target(pods: Sequence[Pod], port: ServicePort) -> bool:
    declared = (declared for pod in pods for container in _containers(pod) for declared in container.ports or ())
    target = port.target_port or port.port
    return any(
        target in (exposed.name, exposed.container_port) and (exposed.protocol or "TCP") == _protocol(port)
        for exposed in declared
    )


def _moved_target_ports(
    key: Key, old: ServiceSpec, new: ServiceSpec, old_pods: Sequence[Pod], new_pods: Sequence[Pod]
) -> Iterator[Consequence]:
    """A move from a declared port to an undeclared one is a breakage, and shows in the frontends."""
    old_ports = {(port.port, _protocol(port)): port for port in old.ports or ()}
    for port in new.ports or ():
        old_port = old_ports.get((port.port, _protocol(port)), port)
        was = old_port.target_port or old_port.port
        now = port.target_port or port.port
        if was == now or isinstance(now, str) or _declares_target(new_pods, port):
            continue
        if not _declares_target(old_pods, old_port):
            text = f"cannot be judged: its targetPort changes from {was} to {now}, and its Pods declare neither"
            yield Consequence("/".join(key), _port_name(port), text, uncertain=True)


def _lost_ingress_ports(before: Cluster, after: Cluster) -> Iterator[Consequence]:
    for (namespace, ingress), backends in sorted(after.of(IngressBackends).items()):
        for service, port_name in sorted(set(backends.named_ports)):
            old = _spec(before, (namespace, service))
            new = _spec(after, (namespace, service))
            if old and new and all(port.name != port_name for port in new.ports or ()):
                for port in (port for port in old.ports or () if port.name == port_name):
                    text = f"is no longer named {port_name}, which Ingress {ingress} sends to"
                    yield Consequence(f"{namespace}/{service}", _port_name(port), text, breaks=True)


def _operator(cluster: Cluster, key: Key, selector: Labels | None) -> OperatorResource | None:
    """The custom resource that a selector names. Operators put its name, or `NAME-SUFFIX`, in their Pods' labels."""
    for value in filter(None, (selector or {}).values()):
        for name in value, value.rpartition("-")[0]:
            if resource := cluster.of(OperatorResource).get((key[0], name)):
                return resource
    return None


def taken_over_by_operators(before: Cluster, after: Cluster) -> dict[str, OperatorResource]:
    """The Services that select a custom resource that the change adds, in place of the Pods that they had."""
    found = {}
    for key, service in after.of(Service).items():
        resource = _operator(after, key, service.spec.selector if service.spec else None)
        if resource and key_of(resource) not in before.of(OperatorResource):
            found["/".join(key)] = resource
    return found


def _containers(pod: Pod) -> list[Container]:
    sidecars = (
        (container for container in pod.spec.init_containers or () if container.restart_policy == "Always")
        if pod.spec
        else ()
    )
    return [*(pod.spec.containers or () if pod.spec else ()), *sidecars]


def _addresses(cluster: Cluster, key: Key) -> tuple[str, ...]:
    """Those that a Service asks its load balancer for or, in a cluster, those that it has."""
    if request := cluster.of(AddressRequest).get(key):
        return request.addresses
    status = cluster.of(Service)[key].status
    return (
        tuple(ingress.ip for ingress in status.load_balancer.ingress or () if ingress.ip)
        if status and status.load_balancer
        else ()
    )


def _changed_addresses(before: Cluster, after: Cluster) -> Iterator[Consequence]:
    for key in sorted(before.of(AddressRequest).keys() | after.of(AddressRequest).keys()):
        if not all((spec := _spec(cluster, key)) and spec.type == "LoadBalancer" for cluster in (before, after)):
            continue
        was = _addresses(before, key)
        now = _addresses(after, key)
        if {*was} - {*now} or not was:
            text = f"its loadBalancerIP changes from {', '.join(was) or 'any'} to {', '.join(now) or 'any'}"
            is_sure = bool(was and now)
            yield Consequence("/".join(key), "", text if is_sure else f"cannot be judged: {text}", is_sure, not is_sure)


def _claims(cluster: Cluster) -> dict[str, list[tuple[str, str]]]:
    """The Services and ports that ask for each node port, and for each port of a load balancer's address."""
    claims = defaultdict(list)
    for key in sorted(cluster.of(Service)):
        if not (spec := _spec(cluster, key)) or spec.type not in ("NodePort", "LoadBalancer"):
            continue
        if spec.health_check_node_port:
            claims[f"node port {spec.health_check_node_port}/tcp"].append(("/".join(key), ""))
        for port in spec.ports or ():
            claimant = "/".join(key), _port_name(port)
            protocol = _protocol(port).lower()
            if port.node_port:
                claims[f"node port {port.node_port}/{protocol}"].append(claimant)
            for address in _addresses(cluster, key):
                claims[f"port {port.port}/{protocol} of loadBalancerIP {address}"].append(claimant)
    return claims


def _double_claims(before: Cluster, after: Cluster) -> Iterator[Consequence]:
    """Only a new claim is reported, and not one that replaces an earlier conflicting claim."""
    earlier = _claims(before)
    for claimed, claimants in _claims(after).items():
        known = earlier.get(claimed, [])
        if len(claimants) > max(1, len(known)):
            first, *others = sorted(claimants, key=lambda claimant: claimant not in known)
            for claimant in (claimant for claimant in others if claimant not in known):
                yield Consequence(*claimant, f"claims {claimed}, and so does {first[0]}", breaks=True)
