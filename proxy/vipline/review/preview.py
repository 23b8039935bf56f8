"""Manifests as they are kept in git, completed as a cluster would complete them, for `status` and `explain`."""

from typing import NamedTuple

from vipline.backend import AnyBackend, load_backend
from vipline.config.settings import Settings
from vipline.kube.objects import Endpoints, EndpointSlice, Object, Pod, Service
from vipline.review.cluster import Cluster
from vipline.review.placeholders import Placeholders, cluster_ips, fill_in_services, grant_requests
from vipline.review.pods import PodMaker
from vipline.review.repository.grouping import DEFAULT_ENVIRONMENT
from vipline.review.repository.loading import Options, load
from vipline.startup import tracker_for
from vipline.tracker import Tracker


class Preview(NamedTuple):
    # By the name of the environment.
    trackers: dict[str, Tracker]
    placeholders: dict[str, str]
    warnings: list[str]


def track(settings: Settings, backend: AnyBackend, cluster: Cluster) -> Tracker:
    tracker = tracker_for(settings, backend)
    for obj in cluster:
        if isinstance(obj, Object):
            tracker.put(obj)
    tracker.collect()
    return tracker


def read_manifests(settings: Settings, options: Options) -> Preview | list[Object]:
    """Files that `run -f` could be serving get no placeholders, since the kernel is to be checked against them."""
    loaded = load(settings.files, None, options._replace(follows_links=True))
    clusters = {environment.name: Cluster(environment.after.values()) for environment in loaded.environments}
    if len(clusters) < 2 and not loaded.coverage.warnings and not any(map(_needs_a_cluster, clusters.values())):
        return [obj for cluster in clusters.values() for obj in cluster if isinstance(obj, Object)]
    backend = load_backend(settings.mode, settings)
    placeholders = Placeholders()
    trackers = {}
    for name, cluster in (clusters or {DEFAULT_ENVIRONMENT: Cluster()}).items():
        PodMaker(settings.node_name, placeholders).fill_in(cluster)
        grant_requests(cluster)
        fill_in_services(cluster, Cluster(), placeholders)
        trackers[name] = track(settings, backend, cluster)
    return Preview(trackers, placeholders.addresses, loaded.coverage.warnings)


def _needs_a_cluster(cluster: Cluster) -> bool:
    specs = [
        service.spec for service in cluster.of(Service).values() if service.spec and service.spec.type != "ExternalName"
    ]
    addressed = [bool(ips) for spec in specs if "None" not in (ips := cluster_ips(spec))]
    if addressed and not any(addressed):
        return True
    has_endpoints = any(isinstance(manifest, EndpointSlice | Endpoints | Pod) for manifest in cluster)
    return bool(cluster.workloads()) and not (has_endpoints and all(addressed))
