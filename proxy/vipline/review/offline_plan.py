"""Plans between two sets of objects, with no kernel: `diff --from` and `diff --overlay`."""

import dataclasses
import logging
from collections.abc import Sequence, Set

from msgspec.structs import replace

from vipline.backend import load_backend
from vipline.config.settings import Settings
from vipline.impact.consequences import consequences
from vipline.impact.facts import TrackerFacts
from vipline.kube.objects import Key, Pod, Service
from vipline.model import Change
from vipline.report.plan import PlanReport, combine_plans, report_plan
from vipline.review import overlay
from vipline.review.annotations import annotation_mistakes, unread_weights
from vipline.review.cluster import Cluster
from vipline.review.placeholders import Placeholders, cluster_ips, fill_in_services
from vipline.review.pods import PodMaker
from vipline.review.repository.loading import Options, load
from vipline.review.repository.pairing import Environment
from vipline.review.stand_ins import track
from vipline.review.verdicts import verdicts
from vipline.subject import Subject, log_problems, read_source

log = logging.getLogger(__name__)


def plan_between(settings: Settings, old: Sequence[str], options: Options) -> PlanReport:
    """From the manifests at `old` to the source that the settings name."""
    if not settings.files:
        before, after = _read_files(old, options), _read_source(Subject(settings), options)
        return _compare(settings, before, after, Placeholders())
    pairing, placeholders = load(settings.files, old, options), Placeholders()
    reports = {
        it.name: _excused(it, _compare(settings, Cluster(it.before.values()), Cluster(it.after.values()), placeholders))
        for it in pairing.environments
        if it.before != it.after
    }
    load_backend(settings.mode, settings)  # A wrong mode is an error even if nothing has changed.
    return combine_plans(settings.mode, reports, pairing.remarks)


def _compare(settings: Settings, before: Cluster, after: Cluster, placeholders: Placeholders) -> PlanReport:
    for key, service in after.of(Service).items():
        earlier = before.of(Service).get(key)
        if earlier and cluster_ips(earlier.spec) and not cluster_ips(service.spec):
            log.warning("Service %s loses its clusterIP: a cluster keeps it, but `run -f` would not", "/".join(key))
    maker = PodMaker(settings.node_name, placeholders)
    maker.fill_in(after, earlier=before)
    maker.fill_in(before)
    return _plan(settings, before, after, placeholders)


def _excused(environment: Environment, report: PlanReport) -> PlanReport:
    """A change that repairs a build is not to blame for all that the build then shows."""
    if not environment.has_known_past:
        report.consequences = [
            replace(it, breaks=False, uncertain=True) if it.breaks else it for it in report.consequences
        ]
    return report


def plan_overlay(subject: Subject, changed: Sequence[str], old: Sequence[str], options: Options) -> PlanReport:
    """From the cluster as it is, to the cluster once an environment of `changed` has been applied in place of `old`."""
    settings, placeholders = subject.settings, Placeholders()
    cluster = _read_source(Subject(dataclasses.replace(settings, watch_pods=True), subject.answer), options)
    inferred = overlay.infer_pods(cluster)
    maker = PodMaker(settings.node_name, placeholders, inferred)
    maker.fill_in(cluster)
    pairing, reports = load(changed, old, options), {}
    for environment in pairing.environments:
        before = Cluster(cluster)
        after = overlay.lay_over(
            before, Cluster(environment.after.values()), Cluster(environment.before.values()), maker
        )
        maker.fill_in(after, earlier=before)
        overlay.drop_outdated_slices(before, after)
        still_inferred = {it for it in inferred if after.holds(before.of(Pod)[it])}
        reports[environment.name] = _plan(settings, before, after, placeholders, still_inferred)
    return combine_plans(settings.mode, reports, pairing.remarks)


def _read_files(paths: Sequence[str], options: Options) -> Cluster:
    """For manifests that are set beside one cluster, or stand for it."""
    pairing = load(paths, None, options)
    for remark in pairing.remarks:
        log.warning("%s", remark)
    return Cluster(obj for it in pairing.environments for obj in it.after.values())


def _read_source(subject: Subject, options: Options) -> Cluster:
    if subject.answer:
        return Cluster(obj for _, objects in subject.inputs().objects for obj in objects)
    if subject.settings.files:
        return _read_files(subject.settings.files, options)
    cluster = Cluster()
    read_source(subject.settings, cluster)
    return cluster


def _plan(
    settings: Settings, before: Cluster, after: Cluster, placeholders: Placeholders, inferred: Set[Key] = frozenset()
) -> PlanReport:
    """Of `inferred` Pods, only some ports are known."""
    judged = verdicts(before, after, inferred)
    fill_in_services(before, after, placeholders)
    backend = load_backend(settings.mode, settings)
    trackers = [track(settings, backend, cluster) for cluster in (before, after)]
    log_problems(trackers[1])
    old, new = (tracker.ruleset for tracker in trackers)
    keys = sorted({*old.frontends, *new.frontends})
    pairs = [Change(old.frontends.get(key), new.frontends.get(key)) for key in keys]
    backend.plan(old, None)
    plan = backend.plan_changes(new, [change for change in pairs if change.old != change.new])
    was, now = (
        TrackerFacts(tracker, {key: it for key, it in cluster.of(Pod).items() if key not in inferred}, placeholders)
        for tracker, cluster in zip(trackers, (before, after), strict=True)
    )
    found = [*judged, *consequences(pairs, was, now, unknown={it.service for it in judged if not it.port})]
    found += annotation_mistakes(*trackers)
    found += () if settings.watch_pods else unread_weights(before, after)
    return report_plan(settings.mode, plan.lines(), found, placeholders.addresses)
