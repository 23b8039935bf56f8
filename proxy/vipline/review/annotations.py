"""Annotations that a change brings, and that will not do what they seem to."""

from collections.abc import Iterator

from vipline.impact.consequences import Consequence
from vipline.kube.objects import Service, key_of
from vipline.review.cluster import Cluster, PodsByLabel
from vipline.review.pods import sample_pod
from vipline.tracker import Tracker


def annotation_mistakes(before: Tracker, after: Tracker) -> Iterator[Consequence]:
    known = set(before.problems())
    for problem in after.problems():
        if problem.kind == "degraded" and problem not in known:
            yield Consequence(problem.service, "", f"has a note: {problem.message}")


def unread_weights(before: Cluster, after: Cluster) -> Iterator[Consequence]:
    """Workloads are for a cluster, whose proxies read no Pods unless they are told to."""
    for service in sorted(_with_weighted_pods(after) - _with_weighted_pods(before)):
        yield Consequence(service, "", "has a note: vipline/weight on its Pods is ignored without --watch-pods")


def _with_weighted_pods(cluster: Cluster) -> set[str]:
    pods = map(sample_pod, cluster.workloads())
    weighted = PodsByLabel({key_of(pod): pod for pod in pods if "vipline/weight" in (pod.metadata.annotations or ())})
    services = cluster.of(Service).items()
    return {
        "/".join(key) for key, service in services if service.spec and weighted.select(key[0], service.spec.selector)
    }
