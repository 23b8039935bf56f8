"""Plans between two sets of objects, with no kernel: `diff --from` and `diff --overlay`."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set

from msgspec.structs import replace

from vipline.backend import load_backend
from vipline.config.settings import Settings
from vipline.impact.consequences import Consequence, consequences
from vipline.impact.facts import TrackerFacts
from vipline.kube.objects import Key, Pod, Service
from vipline.model import Change
from vipline.report.plan import PlanReport, combine_plans, report_plan
from vipline.review import overlay
from vipline.review.acceptance import accept
from vipline.review.annotations import annotation_mistakes, unread_weights
from vipline.review.cluster import Cluster
from vipline.review.placeholders import Placeholders, cluster_ips, fill_in_services
from vipline.review.pods import PodMaker
from vipline.review.preview import track
from vipline.review.repository.loading import LoadedRevisions, Options, load
from vipline.review.verdicts import taken_over_by_operators, verdicts
from vipline.subject import Subject, log_problems, read_source

log = logging.getLogger(__name__)


def plan_between(settings: Settings, old: Sequence[str], options: Options) -> PlanReport:
    """From the manifests at `old` to the source that the settings name."""
    placeholders = Placeholders()
    if not settings.files:
        before = _read_files(old, options)
        return _compare(settings, before, _read_source(Subject(settings), options), placeholders)
    loaded = load(settings.files, old, options)
    load_backend(settings.mode, settings)  # A wrong mode is an error even if nothing has changed.
    reports = {}
    for environment in (environment for environment in loaded.environments if environment.before != environment.after):
        before = Cluster(environment.before.values())
        report = _compare(settings, before, Cluster(environment.after.values()), placeholders)
        if environment.is_uncertain:
            report.consequences = [
                _as_uncertain(consequence) if consequence.breaks else consequence for consequence in report.consequences
            ]
        reports[environment.name] = report
    return _combine(settings, loaded, reports)


def _combine(settings: Settings, loaded: LoadedRevisions, reports: Mapping[str, PlanReport]) -> PlanReport:
    report = combine_plans(settings.mode, reports)
    report.remarks = loaded.coverage.warnings
    report.errors = loaded.coverage.errors
    report.unchecked = loaded.coverage.unchecked
    report.checked = sum(
        kind is Service for environment in loaded.environments for kind, _ in environment.before | environment.after
    )
    accept(report, loaded.acceptances)
    return report


def _compare(settings: Settings, before: Cluster, after: Cluster, placeholders: Placeholders) -> PlanReport:
    for key, service in after.of(Service).items():
        earlier = before.of(Service).get(key)
        if earlier and cluster_ips(earlier.spec) and not cluster_ips(service.spec):
            log.warning("Service %s loses its clusterIP: a cluster keeps it, but `run -f` would not", "/".join(key))
    maker = PodMaker(settings.node_name, placeholders)
    maker.fill_in(after, earlier=before)
    maker.fill_in(before)
    return _plan(settings, before, after, placeholders)


def _as_uncertain(consequence: Consequence, suffix: str = "") -> Consequence:
    return replace(consequence, text=consequence.text + suffix, breaks=False, uncertain=True)


def plan_overlay(subject: Subject, changed: Sequence[str], old: Sequence[str], options: Options) -> PlanReport:
    """From the cluster as it is, to the cluster once an environment of `changed` has been applied in place of `old`."""
    settings = subject.settings
    placeholders = Placeholders()
    cluster = _read_source(Subject(dataclasses.replace(settings, watch_pods=True), subject.answer), options)
    inferred = overlay.infer_pods(cluster)
    maker = PodMaker(settings.node_name, placeholders, inferred)
    maker.fill_in(cluster)
    loaded = load(changed, old, options)
    reports = {}
    for environment in loaded.environments:
        before = Cluster(cluster)
        after = overlay.apply(before, Cluster(environment.after.values()), Cluster(environment.before.values()), maker)
        maker.fill_in(after, earlier=before)
        overlay.drop_outdated_slices(before, after)
        still_inferred = {key for key in inferred if after.holds(before.of(Pod)[key])}
        reports[environment.name] = _plan(settings, before, after, placeholders, still_inferred)
    return _combine(settings, loaded, reports)


def _read_files(paths: Sequence[str], options: Options) -> Cluster:
    """Read all environments as one cluster."""
    loaded = load(paths, None, options)
    for warning in loaded.coverage.warnings:
        log.warning("%s", warning)
    return Cluster(
        obj for environment in loaded.environments if not environment.is_variant for obj in environment.after.values()
    )


def _read_source(subject: Subject, options: Options) -> Cluster:
    if subject.answer:
        return Cluster(obj for _, objects in subject.inputs().objects for obj in objects)
    if subject.settings.files:
        return _read_files(subject.settings.files, options._replace(staged=False))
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
    old = trackers[0].ruleset
    new = trackers[1].ruleset
    changes = [
        Change(old.frontends.get(key), new.frontends.get(key)) for key in sorted({*old.frontends, *new.frontends})
    ]
    backend.plan(old, None)
    plan = backend.plan_changes(new, [change for change in changes if change.old != change.new])
    facts = [
        TrackerFacts(tracker, {key: pod for key, pod in cluster.of(Pod).items() if key not in inferred}, placeholders)
        for tracker, cluster in zip(trackers, (before, after), strict=True)
    ]
    without_pods = {consequence.service for consequence in judged if not consequence.port}
    found = [*judged, *consequences(changes, facts[0], facts[1], unknown=without_pods)]
    found += annotation_mistakes(*trackers)
    found += () if settings.watch_pods else unread_weights(before, after)
    deleted = {"/".join(key) for key in before.of(Service).keys() - after.of(Service).keys()}
    found = _one_line_for_each(deleted, _allowing_for_operators(before, after, found))
    report = report_plan(settings.mode, plan.lines(), found, placeholders.addresses)
    report.checked = len(before.of(Service).keys() | after.of(Service).keys())
    return report


def _allowing_for_operators(before: Cluster, after: Cluster, found: Sequence[Consequence]) -> Iterator[Consequence]:
    resources = taken_over_by_operators(before, after)
    for consequence in found:
        resource = resources.get(consequence.service)
        if resource and consequence.breaks and "Pod matches" in consequence.text:
            yield _as_uncertain(
                consequence, f", unless {resource.resource_kind} {resource.metadata.name} makes its Pods"
            )
        else:
            yield consequence


def _one_line_for_each(deleted: Set[str], found: Iterable[Consequence]) -> list[Consequence]:
    """A deleted Service would otherwise have a line for each of its ports and addresses."""
    lines: list[Consequence] = []
    by_service: dict[str, list[Consequence]] = defaultdict(list)
    for consequence in found:
        (by_service[consequence.service] if consequence.service in deleted else lines).append(consequence)
    for service, group in by_service.items():
        if len({consequence.port for consequence in group}) == 1:
            lines.append(group[0])
        else:
            lines.append(Consequence(service, "", "no longer answers on any port (the Service is deleted)", True))
    return lines
