"""Plans between two sets of objects, with no kernel: `diff --from` and `diff --overlay`."""

import asyncio
import dataclasses
import logging
from collections.abc import Sequence, Set
from typing import NamedTuple

from vipline.backend import AnyBackend, Line, load_backend
from vipline.config.settings import Settings
from vipline.daemon.wiring import tracker_for
from vipline.inspection.subject import Subject, log_problems, read_source
from vipline.kube.objects import Key, Pod, Service
from vipline.kube.workloads import Workload
from vipline.model import Change
from vipline.preview import overlay
from vipline.preview.cluster import Cluster
from vipline.preview.consequences import Consequence, consequences
from vipline.preview.facts import TrackerFacts
from vipline.preview.placeholders import Placeholders, cluster_ips, fill_in_services
from vipline.preview.pods import PodMaker
from vipline.sources.files import FileSource
from vipline.tracker import Tracker

log = logging.getLogger(__name__)


class OfflinePlan(NamedTuple):
    lines: Sequence[Line]
    consequences: Sequence[Consequence]
    placeholders: Placeholders


def plan_between(settings: Settings, old: Sequence[str]) -> OfflinePlan:
    """From the manifests at `old` to the source that the settings name."""
    before, after, placeholders = _read(settings, old), _read_source(Subject(settings)), Placeholders()
    for key, service in after.of(Service).items():
        earlier = before.of(Service).get(key)
        if earlier and cluster_ips(earlier.spec) and not cluster_ips(service.spec):
            log.warning("Service %s loses its clusterIP: a cluster keeps it, but `run -f` would not", "/".join(key))
    maker = PodMaker(settings.node_name, placeholders)
    maker.fill_in(after, earlier=before)
    maker.fill_in(before)
    return _plan(settings, before, after, placeholders)


def plan_overlay(subject: Subject, changed: Sequence[str], old: Sequence[str], recursive: bool) -> OfflinePlan:
    """From the cluster as it is, to the cluster once `changed` has been applied in place of `old`."""
    settings, placeholders = dataclasses.replace(subject.settings, recursive=recursive), Placeholders()
    before = _read_source(Subject(dataclasses.replace(settings, watch_pods=True), subject.answer))
    inferred = overlay.infer_pods(before)
    maker = PodMaker(settings.node_name, placeholders, inferred)
    maker.fill_in(before)
    after = overlay.lay_over(before, _read(settings, changed), _read(settings, old), maker)
    maker.fill_in(after, earlier=before)
    overlay.drop_outdated_slices(before, after)
    return _plan(settings, before, after, placeholders, {it for it in inferred if after.holds(before.of(Pod)[it])})


def _read(settings: Settings, paths: Sequence[str]) -> Cluster:
    cluster = Cluster()
    asyncio.run(FileSource(paths, settings.recursive, reads_workloads=True).load(cluster))
    return cluster


def _read_source(subject: Subject) -> Cluster:
    if subject.answer:
        return Cluster(obj for _, objects in subject.inputs().objects for obj in objects)
    if subject.settings.files:
        return _read(subject.settings, subject.settings.files)
    cluster = Cluster()
    read_source(subject.settings, cluster)
    return cluster


def _plan(
    settings: Settings, before: Cluster, after: Cluster, placeholders: Placeholders, inferred: Set[Key] = frozenset()
) -> OfflinePlan:
    """Of `inferred` Pods, only some ports are known."""
    fill_in_services(before, after, placeholders)
    backend = load_backend(settings.mode, settings)
    trackers = [_track(settings, backend, cluster) for cluster in (before, after)]
    log_problems(trackers[1])
    old, new = (tracker.ruleset for tracker in trackers)
    keys = sorted({*old.frontends, *new.frontends})
    pairs = [Change(old.frontends.get(key), new.frontends.get(key)) for key in keys]
    backend.plan(old, None)
    plan = backend.plan_changes(new, [change for change in pairs if change.old != change.new])
    facts = (
        TrackerFacts(tracker, {key: it for key, it in cluster.of(Pod).items() if key not in inferred}, placeholders)
        for tracker, cluster in zip(trackers, (before, after), strict=True)
    )
    return OfflinePlan(list(plan.lines()), consequences(pairs, *facts), placeholders)


def _track(settings: Settings, backend: AnyBackend, cluster: Cluster) -> Tracker:
    tracker = tracker_for(settings, backend)
    for obj in cluster:
        if not isinstance(obj, Workload):
            tracker.put(obj)
    tracker.collect()
    return tracker
